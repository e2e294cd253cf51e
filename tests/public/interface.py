"""Lists the public names, signatures and flags of the benchsuite that is imported, one fact on each line.

To record a release, run this from that release's checkout: `PYTHONPATH=. python interface.py > COMMIT.txt`.
"""

import argparse
import dataclasses
import inspect
from contextlib import suppress
from importlib import import_module
from unittest.mock import patch

import benchsuite
from benchsuite import cli

COMPAT = ("torchprof", "tfprof", "decorate", "callgraph")
# As docs/adding-models.md lists them.
FOR_MODEL_AUTHORS = {
    "assets": ["hub", "published"],
    "datasets": ["IMAGENETTE", "WIKITEXT_2", "LIBRISPEECH"],
    "model": ["Model"],
    "timm": ["Classifier"],
    "torchaudio": ["SpeechRecognizer"],
    "torchtext": ["WordLanguageModel"],
    "torchvision": ["Classifier"],
    "transformers": ["MaskedLanguageModel", "CausalLanguageModel", "SequenceToSequenceModel"],
}
# Each is offered to every flag that checks its value.
VALUES = """
    0 1 0.1 1,2 5% 1.5M 16G 30m 1-12:00:00 2026-01-31 A=b a100:2 auto cpu cuda cuda:1 xpu mps eval train eval,train fp32
    tf32 fp16 bf16 amp amp_fp16 amp_bf16 torch_default default reduce-overhead max-autotune max-autotune-no-cudagraphs
    inductor cudagraph cpu_peak_mem gpu_peak_mem ttfb flops model_flops none tree type operator line stack flow text
    trace json csv html pprof prof md torchbench
""".split()  # noqa: SIM905


def parameters_of(name, function):
    """A parameter that is added with a default adds lines. One that is added without changes the `needs` line."""
    parameters = list(inspect.signature(function).parameters.values())
    required = (one for one in parameters if one.default is one.empty and "VAR" not in one.kind.name)
    yield f"{name} needs ({', '.join(one.name for one in required)})"
    for position, one in enumerate(parameters):
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {one.name} at {position}"
        if one.kind != one.POSITIONAL_ONLY:
            yield f"{name} takes {one}".partition(":")[0].partition("=")[0]
        if one.default is not one.empty:
            yield f"{name} has {one.name}={one.default!r}"


def facts_of(name, value, *, made_by_users=True):
    yield name
    if inspect.isfunction(value) or (inspect.isclass(value) and made_by_users):
        yield from parameters_of(name, value)
    if not inspect.isclass(value):
        return
    members = {field.name: None for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else {}
    for base in reversed(value.__mro__):
        if base.__module__.startswith("benchsuite"):
            members |= dict.fromkeys(vars(base).get("__annotations__", ())) | dict(vars(base))
    for member, item in members.items():
        if not member.startswith("_") or (member in ("__enter__", "__exit__", "__call__", "__str__")):
            yield from facts_of(f"{name}.{member}", item if inspect.isfunction(item) else None)


def python_facts():
    for name in benchsuite.__all__:
        yield from facts_of(f"benchsuite.{name}", getattr(benchsuite, name), made_by_users=name != "Profile")
    for method in ("query", "advise", "call_graph"):
        returned = inspect.signature(getattr(benchsuite.Profile, method)).return_annotation
        yield from facts_of(f"benchsuite.Profile.{method}()", returned, made_by_users=False)
    modules = {f"compat.{name}": None for name in COMPAT} | {f"zoo.{k}": v for k, v in FOR_MODEL_AUTHORS.items()}
    for path, names in modules.items():
        module = import_module(f"benchsuite.{path}")
        for name in names or module.__all__:
            yield from facts_of(f"benchsuite.{path}.{name}", getattr(module, name))


def parser_of(command):
    with patch.object(argparse.ArgumentParser, "parse_known_intermixed_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        with suppress(SystemExit), patch("signal.signal"):
            cli.main([command])
    return parse.call_args.args[0]


def flag_facts():
    for command in cli.COMMANDS:
        actions = parser_of(command)._actions
        for position, action in enumerate(action for action in actions if not action.option_strings):
            yield f"{command} argument {position} takes {action.nargs or 1} value(s)"
            for narrower in {"?": (1,), "*": (1, "?", "+")}.get(action.nargs, ()):
                yield f"{command} argument {position} takes {narrower} value(s)"
        for action in actions:
            for flag in action.option_strings:
                yield f"{command} {flag} takes {1 if action.nargs is None else action.nargs} value(s)"
            accepted = []
            for value in VALUES if action.type else ():
                with suppress(argparse.ArgumentTypeError):
                    action.type(value)
                    accepted.append(f"{command} {action.option_strings[-1]} accepts {value}")
            yield from accepted if len(accepted) < len(VALUES) else ()


def facts():
    return sorted({*python_facts(), *flag_facts()})


if __name__ == "__main__":
    print("\n".join(facts()))
