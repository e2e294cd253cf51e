"""Prints, as JSON, the signs that each of torch's operators is a product, and what the profiler does with it.

It runs in its own process, where no other library has registered operators. The signs come only from torch.
"""

import ast
import inspect
import json
import pkgutil
import re
import sys
import textwrap
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch
from torch._decomp import decomposition_table
from torch.utils.flop_counter import flop_registry

from benchsuite.profiler.capture import flops
from benchsuite.profiler.capture.torch_private import dispatcher

DEFINES_OPERATORS = re.compile(r"""custom_op\(\s*["']|Library\([^)]*"(DEF|FRAGMENT)"|\(HigherOrderOperator\):""")
NAME = re.compile(
    r"mm(_|$)|(^|add)mv_?$|matmul|gemm|dot$|addr_?$|(^|_)q?(bi|tri)?linear(_|$)|conv(?!ert)|att(entio)?n|rnn(_|$)|lstm|gru"
    r"|transformer",
    re.IGNORECASE,
)
OPERANDS = [{"mat2"}, {"batch2"}, {"query", "key"}, {"weight", "stride"}, {"weight", "groups"}, {"hx", "input"}]
PRODUCT_CALLS = {"mm", "bmm", "mv", "dot", "matmul", "addmm", "linear", "convolution", "einsum", "outer"}
PACKED = re.compile(r"PackedParams|CellParams|OpContext")


def import_what_defines_operators():
    root = Path(torch.__file__).parent
    for path in root.rglob("*.py"):
        parts = path.relative_to(root.parent).with_suffix("").parts
        # The packages in _vendor need libraries that torch does not install.
        if {"testing", "_vendor"}.isdisjoint(parts) and DEFINES_OPERATORS.search(path.read_text()):
            import_module(".".join(parts).removesuffix(".__init__"))
    for module in pkgutil.iter_modules(torch._higher_order_ops.__path__):
        import_module(f"torch._higher_order_ops.{module.name}")
    for name in ("torchvision", "torchaudio"):
        import_module(name)
    for name, register in vars(torch.sparse.semi_structured).items():
        if re.fullmatch(r"_ensure_\w+_registered", name):
            register()


def multiplies(function):
    with suppress(OSError, TypeError):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
            called = isinstance(node, ast.Call) and getattr(node.func, "attr", None)
            if isinstance(node, ast.MatMult) or called in PRODUCT_CALLS:
                return True
    return False


def signs(name, operator):
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else []
    found = {
        "name": NAME.search(name.partition("::")[2]),
        "operands": any(operands <= {each.name for each in arguments} for operands in OPERANDS),
        "packed weights": any(PACKED.search(str(each.type)) or "packed_" in each.name for each in arguments),
        "torch counts it": getattr(operator, "overloadpacket", operator) in flop_registry,
        "its decomposition multiplies": operator in decomposition_table and multiplies(decomposition_table[operator]),
    }
    return {sign for sign, is_there in found.items() if is_there}


def treatment(name, operator):
    if name in flops.FORMULAS or name in flops.COUNTED_INSIDE:
        return "counted"
    if dispatcher.is_composite(operator):
        return "composite"
    return "zero" if flops.has_no_products(name, operator) else "uncounted"


def operators():
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        namespace, _, short = name.partition("::")
        with suppress(AttributeError):  # A kernel was registered, but no schema.
            yield name, getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
    for name, operator in torch._ops._higher_order_ops.items():
        yield f"higher_order::{name}", operator


if __name__ == "__main__":
    import_what_defines_operators()
    planted = torch.library.Library("aten", "FRAGMENT")
    for schema in sys.argv[1:]:
        planted.define(schema)
    rows = []
    for name, operator in operators():
        arguments = [each.name for each in operator._schema.arguments] if hasattr(operator, "_schema") else None
        rows.append([name, sorted(signs(name, operator)), treatment(name, operator), arguments])
    print(json.dumps(rows))
