"""The table of torch's private names is complete, and a missing name costs only what its row says."""

import ast
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from operator import is_
from pathlib import Path

import pytest
import torch
from commands import QUICK, ROOT, python_path

from benchsuite.profiler.capture.torch_private import table
from benchsuite.profiler.capture.torch_private.hooks import patch_of
from benchsuite.profiler.capture.torch_private.table import TABLE, Row

HERE = Path(__file__).parent
ROWS = {name: value for name, value in vars(table).items() if isinstance(value, Row)}
NAMES = {name.partition("@")[0] for row in TABLE for name in row.names}
WORDS = {word for name in NAMES for word in re.split("[.:/]", name)}
PATCHED = {name.rpartition(".")[2] for row in TABLE for name in row.patches}
OF_PYTHON = {"_replace", "_asdict", "_fields", "_make", "_getframe", "_current_frames", "_run_exitfuncs", "_exit"}


def test_this_torch_has_every_name():
    assert [name for row in TABLE for name in row.missing()] == []


def test_each_form_of_name_can_be_missing():
    gone = ["torch._C._gone", "torch._gone.name", "nn/modules/module.py:_module", "gone.py:_modules", "torch.gone"]
    row = Row("all is lost", uses=f"torch._C.{{_gone,Graph}} {' '.join(gone[1:])}@2.0 torch.later@99.0")
    assert (row.missing(), row.is_available) == (gone, False)
    with pytest.raises(table.MissingInTorch, match=r"has no torch._C._gone, .*\. Without it, all is lost\.$"):
        row.require()


def test_each_patch_is_undone():
    def attributes():
        names = (name.rpartition(".") for row in TABLE for name in row.patches)
        return [vars(table.find(owner)).get(name) for owner, _, name in names]

    before = attributes()
    with ExitStack() as stack:
        for row in TABLE:
            for name in row.patches:
                stack.enter_context(patch_of(row, name).wrapped(lambda run: lambda: run))
        assert not any(map(is_, attributes(), before))
    assert all(map(is_, attributes(), before))


def is_private(word):
    return word.startswith("_") and not word.endswith("__") and word != "_"


def dotted(node, roots):
    """The full name of an attribute that is reached from torch, or None."""
    if isinstance(node, ast.Name):
        return roots.get(node.id)
    owner = dotted(node.value, roots) if isinstance(node, ast.Attribute) else None
    return owner and f"{owner}.{node.attr}"


def is_listed(name):
    """It is in the table, or on the way to a name there, or a public attribute of one."""
    parts = name.split(".")
    ends = range(max(at for at, part in enumerate(parts) if is_private(part)) + 1, len(parts) + 1)
    return any(".".join(parts[:end]) in NAMES for end in ends) or any(each.startswith(f"{name}.") for each in NAMES)


def imported_from_torch(node):
    """The variable that each import sets, with the name of its value, and then the name of what it imports."""
    if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "torch":
        for alias in node.names:
            yield alias.asname or alias.name, f"{node.module}.{alias.name}", f"{node.module}.{alias.name}"
    elif isinstance(node, ast.Import):
        for alias in node.names:
            if alias.name.partition(".")[0] == "torch":
                yield alias.asname or "torch", alias.name if alias.asname else "torch", alias.name


def unlisted(source, own=frozenset()):
    """The private names of torch that the source uses, and the attributes that it patches, if the table lacks them."""
    nodes = list(ast.walk(ast.parse(source))) if "torch" in source else []
    imports = [each for node in nodes for each in imported_from_torch(node)]
    if not imports:
        return set()
    roots, full, words = {variable: value for variable, value, _ in imports}, {name for *_, name in imports}, set()
    for node in nodes:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and dotted(node.value, roots):
            roots[node.target.id] = dotted(node.value, roots)
    found = set()
    for node in nodes:
        if name := dotted(node, roots):
            full.add(name.removesuffix(".__file__"))
        elif isinstance(node, ast.Attribute) and node.attr not in own:
            words.add(node.attr)
        elif isinstance(node, ast.Call):
            function = ast.unparse(node.func).rpartition(".")[2]
            texts = [each.value for each in node.args if isinstance(getattr(each, "value", None), str)]
            if function in ("getattr", "hasattr", "setattr", "attrgetter", "methodcaller", "get"):
                words.update(set(texts) - own)
            elif function in ("import_module", "find"):
                full.update(text for text in texts if text.startswith("torch."))
            elif function == "Patch" and dotted(node.args[0], roots):
                found.update(set(texts) - PATCHED)
    found |= {name for name in full if any(map(is_private, name.split("."))) and not is_listed(name)}
    return found | (set(filter(is_private, words)) - WORDS - OF_PYTHON)


def attributes_defined(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                targets = getattr(member, "targets", [getattr(member, "target", member)])
                yield from (getattr(each, "name", getattr(each, "id", None)) for each in targets)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def test_the_source_uses_no_private_name_that_the_table_lacks():
    files = [file for folder in ("benchsuite", "models") for file in (ROOT / folder).rglob("*.py")]
    sources = {file.relative_to(ROOT): file.read_text() for file in files}
    own = {name for source in sources.values() for name in attributes_defined(source)}
    assert {str(file): names for file, source in sources.items() if (names := unlisted(source, own))} == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("torch._C._new()", "torch._C._new"),
        ("torch._C._autograd.public", "torch._C._autograd.public"),
        ("from torch._dynamo.utils import new", "torch._dynamo.utils.new"),
        ("import torch._new", "torch._new"),
        ("_C: Any = torch._C\n_C._profiler_enabled()", "torch._C._profiler_enabled"),
        ("module._new_hooks", "_new_hooks"),
        ("getattr(module, '_new', None)", "_new"),
        ("import_module('torch._new')", "torch._new"),
        ("Patch(torch.Tensor, 'item')", "item"),
    ],
)
def test_a_new_use_is_found(source, name):
    assert unlisted(f"import torch\n{source}") == {name}


BY_OPERATOR = {"flops", "lines", "flow"}
BY_LAYER = {"calls", "forward", "backward", "loss", "optimizer", "data", "regions", "operators", *BY_OPERATOR}
MEMORY = {"memory", "backward memory", "peak"}
# For each row: the scenarios beside `training`, and the values that are lost. All other values must stay as they are.
COSTS = {
    "MODULE_TREE": ([], {"step", "params", *BY_LAYER, *MEMORY}),
    "MODULE_CALLS": ([], BY_LAYER | MEMORY),
    "DATA_PARALLEL": (["data_parallel"], {"data_parallel"}),
    "TORCHSCRIPT": (["torchscript"], {"torchscript"}),
    "GRAPH_MODULES": (["exported"], {"exported"}),
    "BACKWARD": (["evaluation"], {"backward", "loss", "backward memory", *BY_OPERATOR}),
    "CHECKPOINTS": (["no_checkpoint"], {"backward", "loss", "backward memory", *BY_OPERATOR}),
    "RANGES": ([], {"regions", "optimizer"}),
    "OPTIMIZER": ([], {"optimizer"}),
    "LOADERS": ([], {"data"}),
    "CUDA_GRAPHS": ([], set()),
    "DISPATCH": ([], BY_OPERATOR),
    "TENSORS": ([], BY_OPERATOR | MEMORY),
    "NEEDED_GRADIENTS": (["attention"], {"attention"}),
    "CONTROL_FLOW": (["cond"], {"cond"}),
    "AOTI_CALLS": (["exported"], set()),
    "TRACING": ([], {"operators", "lines", *MEMORY}),
    "ADDRESSES": ([], {"peak"}),
    "LIGHT_TRACES": ([], set()),
    "CUSTOM_OPERATORS": ([], set()),
    "QUIET_ALLOCATOR": ([], set()),
    "EVENT_LISTS": (["torchprof"], {"torchprof"}),
    "COMPILED_CODE": (["compiled"], {"compiled", "compiled layers", "graph breaks"}),
    "COMPILER_COUNTS": (["compiler_counts"], {"compiler_counts"}),
    "GRAPH_BREAKS": (["compiled"], {"graph breaks"}),
    "GENERATED_CODE": (["compiled"], {"compiled layers"}),
    "COMPILE_CALLBACKS": (["compiled"], {"compiled layers"}),
    "KERNEL_LABELS": (["compiled"], {"compiled layers"}),
    "COLLECTIVES": (["ranks"], {"ranks"}),
    "COLLECTIVE_COUNTS": (["collective_count"], {"collective_count"}),
}
# A profile on a CPU needs none of these, so it loses nothing and says nothing.
NOT_NEEDED = [
    "PUBLIC_BACKWARD",
    "SCRIPTS",
    "TRANSFORMS",
    "JOIN",
    "KERNEL_TRACES",
    "GPUS_IN_USE",
    "ACCURACY",
    "RECORDING",
    "FREEZING",
    "CHECKPOINT_FILES",
    "AOTI_PACKAGES",
    "FAKE_TENSORS",
    "FAKE_GPU",
    "FAKE_RANKS",
    "FAKE_RESIZING",
]


def cases():
    """Code asks a whole row, so one name stands for it. Set BENCHSUITE_EVERY_NAME to try them all."""
    for row in [*COSTS, *NOT_NEEDED]:
        own = [name for name in ROWS[row].names if sum(name in other.names for other in TABLE) == 1]
        for name in own if "BENCHSUITE_EVERY_NAME" in os.environ else own[:1]:
            yield row, name


@pytest.fixture(scope="module")
def without():
    """Returns the values of some scenarios, and what was said, while torch lacks a name."""
    env = {**os.environ, "PYTHONPATH": python_path(ROOT, ROOT / "tests"), "OMP_NUM_THREADS": "1"}
    env |= {"CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    command = [sys.executable, HERE / "profile_without.py"]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        @cache
        def ask(name, *scenarios):
            print(json.dumps([name, scenarios]), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline(), parse_float=lambda text: round(float(text), 2))
            assert "error" not in answer, answer["error"]
            return answer["values"], answer["said"]

        yield ask


def test_every_row_is_tried():
    assert sorted([*COSTS, *NOT_NEEDED]) == sorted(ROWS)


@pytest.mark.slow
@pytest.mark.parametrize(("row", "name"), list(cases()))
def test_a_missing_name_costs_only_what_its_row_says(without, row, name):
    scenarios, lost = COSTS.get(row, ([], set()))
    whole, said = without(None, "training", *scenarios)
    assert (said, [key for key, value in whole.items() if value is None]) == ([], [])
    values, said = without(name, "training", *scenarios)
    assert {key: values.get(key) for key in whole} == whole | dict.fromkeys(lost)
    loss = f"torch {torch.__version__} has no {name.partition('@')[0]}. Without it, {ROWS[row].lost}."
    assert [text for text in said if not text.endswith(loss)] == []
    assert bool(said) == (row in COSTS)


SCRIPT = """
import sys, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
call = torch.compile(model, backend="eager") if "compile" in sys.argv else model
while True:
    call(torch.ones(3, 4)).sum().backward()
    optimizer.step()
"""


def test_a_script_without_a_profile_needs_only_the_modules_private_names(shell):
    needed = [ROWS[name] for name in ("MODULE_TREE", "MODULE_CALLS", "SCRIPTS", "PUBLIC_BACKWARD", "COMPILER_COUNTS")]
    gone = [name for row in TABLE if row not in needed for name in row.names]
    (shell.folder / "train.py").write_text(SCRIPT)
    (shell.folder / "sitecustomize.py").write_text(f"import renamed_torch; renamed_torch.hide(*{gone})")
    flags = ["run", "train.py", *QUICK, "--env", f"PYTHONPATH={python_path(shell.folder, HERE)}"]
    shell(*flags, "--json", "out.json")
    [result] = json.loads((shell.folder / "out.json").read_text())
    assert (result["status"], result["spec"]["test"], result["spec"]["batch_size"]) == ("ok", "train", 3)
    refused = shell(*flags, "--", "compile", expect=1)
    assert "has no torch._C._dynamo.eval_frame._FrameAction" in " ".join(refused.stderr.split())
