"""The flags of `run`, and the runs that they describe. Each is also a key of benchsuite.toml and of a sweep file."""

from argparse import SUPPRESS, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from benchsuite.cli import parsing
from benchsuite.cli.comparing import add_threshold
from benchsuite.cli.parsing import Parser, one_of, several, whole
from benchsuite.cli.query_flags import add_query_flags
from benchsuite.errors import UsageError
from benchsuite.results.spec import Backend, CompileMode, Metric, Precision, RunSpec, Test

if TYPE_CHECKING:
    from benchsuite.sweep.plan import Axes

MODEL_HELP = "a zoo model, timm:NAME, torchvision:NAME, hf:REPO or FILE.py:FUNCTION"


def _batch_size(text: str) -> int | str:
    return text if text == "auto" else whole(1, 2**31)(text)


def _supported(choices: Sequence[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ArgumentTypeError(f"{text!r} is not supported. Use {' or '.join(choices)}")
        return text

    return parse


def add_models_dir(add: Callable[..., object]) -> None:
    add("--models-dir", metavar="DIR", help="a private zoo, whose models are added to the built-in ones")


def models_dir_of(settings: Mapping[str, Any]) -> Path | None:
    return Path(settings["models_dir"]).expanduser().absolute() if settings.get("models_dir") else None


def add_workload_flags(add: Callable[..., object]) -> None:
    add("-d", "--device", type=several(parsing.device), help="cpu (default), cuda, cuda:N, xpu or mps")
    add("-t", "--test", type=several(one_of(get_args(Test))), help="eval or train (default: eval; both for a suite)")
    add("--bs", "--batch-size", type=several(_batch_size), metavar="N|auto", help="auto: the largest that fits")
    add("--precision", type=several(one_of(get_args(Precision))), help=f"{', '.join(get_args(Precision))}")
    add("--amp", action="store_true", help="the same as --precision amp")
    add("--compile", action=BooleanOptionalAction, help="run under torch.compile; a mode may follow")
    modes = get_args(CompileMode)
    add("--compile-mode", "--inductor-compile-mode", type=one_of(modes), metavar="MODE", help=", ".join(modes))
    add("--dynamic-shapes", action="store_true", help="compile for any shape")
    add("--backend", type=_supported(get_args(Backend)), help="compile with inductor (default) or cudagraph")
    add("--inductor", action="store_true", help="the same as --compile")
    add("--torchdynamo", type=_supported(["inductor"]), metavar="inductor", help="the same as --compile")
    add("--channels-last", action=BooleanOptionalAction, help="use the channels-last memory format")
    add("--weights", metavar="W", help="auto (default: the best installed), pretrained, random, or a file")
    add("--data", metavar="D", help="auto (default), standard, synthetic, or your images, audio or text")
    add("--seed", type=whole(0, 2**32), metavar="N", help="for random weights and the choice of data (default 0)")
    add_models_dir(add)


def add_process_flags(add: Callable[..., object]) -> None:
    add("--warmup", type=whole(0, 10**6), metavar="N", help="steps to discard (default: until the times settle)")
    add("--threads", type=whole(1, 4096), metavar="N", help="CPU threads (default: torch's, or the job's CPUs)")
    add("--timeout", dest="timeout_s", type=parsing.seconds, metavar="S", help="seconds per run (default 1800)")
    add("--env", type=parsing.variable, action="append", metavar="NAME=VALUE", help="set a variable for the workers")


def run_parser() -> Parser:
    """A flag that is not given is absent from the namespace, so that files can supply it."""
    parser = Parser("run", argument_default=SUPPRESS, usage="%(prog)s [MODEL ... | --all | --suite NAME] [flags]")
    switch = BooleanOptionalAction
    parser.add_argument("models", nargs="*", metavar="MODEL", help=MODEL_HELP)

    add = parser.add_argument_group("what to run (lists are parted by commas, and multiply)").add_argument
    add("--all", action="store_true", help="every model of the zoo")
    add("--suite", metavar="NAME", help="smoke, core, large, or a domain")
    add("--skip", nargs="+", action="extend", metavar="MODEL", help="leave these out")
    add("--sweep", metavar="FILE", help="read models and flags from a TOML file")
    add("--list", action="store_true", help="list the zoo instead")
    add_workload_flags(add)

    add = parser.add_argument_group("how to measure").add_argument
    add("--processes", type=whole(1, 1000), metavar="N", help=f"worker processes (default {RunSpec.processes})")
    add("--steps", type=whole(1, 10**6), metavar="N", help="steps per process (default: until tight, or the budget)")
    add("--budget", dest="budget_s", type=parsing.seconds, metavar="S", help="seconds per process (default 2.5)")
    add_process_flags(add)
    add("--profile", action=switch, help="add operators and a trace to the layers' profile, or measure timing only")
    add("--stacks", action="store_true", help="add the Python lines that issued the operators")
    add("--flow", action="store_true", help="add which layers feed which")
    add("--accuracy", action=switch, help="also check outputs and gradients against a higher precision")
    add("--stress", dest="stress_s", type=parsing.seconds, metavar="S", help="then keep stepping for so many seconds")

    add = parser.add_argument_group("output").add_argument
    add("--results-dir", metavar="DIR", help="where results are stored (default: results)")
    add("--json", metavar="FILE", help="also write the list of results here")
    add("--profile-folder", metavar="DIR", help="--profile, with a copy of each trace put here")
    add("--metrics", type=several(one_of(get_args(Metric))), help=f"lines to print: {', '.join(get_args(Metric))}")
    add("--baseline", metavar="PATH|latest", help="compare with these results, or each benchmark's previous ok one")
    add_threshold(add)
    add("--dry-run", action="store_true", help="print the plan, and run nothing")

    add_query_flags(parser.add_argument_group("questions for the profile (each adds the passes it needs)").add_argument)

    add = parser.add_argument_group("Slurm").add_argument
    add("--slurm", action=switch, help="submit each run as a job")
    for name in ("partition", "account", "qos", "constraint"):
        add(f"--{name}", type=parsing.line, help=f"sbatch's --{name}")
    add("--gpus", type=parsing.gpus, metavar="[TYPE:]N", help="GPUs per job (default: one for -d cuda)")
    add("--cpus", type=whole(1, 4096), metavar="N", help="CPUs per job (default: the model's need)")
    add("--mem", type=parsing.memory, metavar="SIZE", help="memory per job, such as 16G (default: the model's need)")
    add("--time", dest="time_s", type=parsing.duration, metavar="T", help="limit per job (default: the model's need)")
    add("--exclusive", action=switch, help="share no node")
    add("--array-parallelism", type=whole(1, 10**6), metavar="N", help="at most this many jobs at once")
    add("--setup", action="append", metavar="LINE", help="a shell line for each job to run first")
    add("--sbatch", type=parsing.sbatch_option, action="append", metavar="OPTION[=VALUE]", help="any other option")
    add("--deadline", dest="deadline_s", type=parsing.duration, metavar="T", help="give up after (default 24h)")
    add("--wait", action=switch, help="wait for the jobs (default), or return at once")
    return parser


def fields_of(record: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: settings[field.name] for field in fields(record) if field.name in settings}


def axes_of(models: Sequence[str], settings: Mapping[str, Any], default_tests: Sequence[Test]) -> "Axes":
    from benchsuite.sweep.plan import Axes

    return Axes(
        models=models,
        tests=settings.get("test", default_tests),
        devices=settings.get("device", ["cpu"]),
        batch_sizes=settings.get("bs", []),
        precisions=settings.get("precision", ["fp32"]),
        models_dir=models_dir_of(settings),
    )


def template_of(settings: Mapping[str, Any]) -> RunSpec:
    """Every setting that is no axis."""
    shared = {key: value for key, value in settings.items() if key not in ("test", "device", "precision")}
    shared["profile"] = {None: "layers", True: "operators", False: "none"}[settings.get("profile")]
    template = RunSpec(**fields_of(RunSpec, shared | {"model": ""}))
    if template.backend == "cudagraph" and template.compile_mode != "default":
        raise UsageError(f"{template.compile_mode} is a mode of inductor, and cannot go with --backend cudagraph.")
    if template.profile == "none" and {"flops", "model_flops"} & set(template.metrics or ()):
        raise UsageError("--metrics: FLOPs are counted by the profile, so they cannot go with --no-profile.")
    for name in ("stacks", "flow", "call_graph"):
        if template.profile == "none" and getattr(template, name):
            raise UsageError(f"--{name.replace('_', '-')} is a pass of the profile, so it cannot go with --no-profile.")
    return template
