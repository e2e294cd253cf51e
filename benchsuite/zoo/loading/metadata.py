"""Reads a model's metadata.toml, which lets a sweep be planned without importing the model."""

import tomllib
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from math import ceil
from pathlib import Path
from typing import Any, get_args

from benchsuite.errors import UsageError, did_you_mean
from benchsuite.results.spec import Test

MAX_FILE_BYTES = 2**20
# The most GiB or minutes that a model may ask for.
MAX_AMOUNT = 10**6
# The memory of a Slurm job for a model that does not set memory_gb.
UNDECLARED_MEMORY_GB = 6
# What every model of a library needs, where that is more than requirements.txt asks for.
LIBRARY_NEEDS = {"transformers": ["transformers>=5.5"]}


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """`memory_gb` and `minutes` are what a whole run needs at the CPU's default batch size, on `cpus` cores."""

    description: str
    domain: str
    library: str
    workload_version: int | None
    batch_size: dict[str, dict[Test, int]]
    parameters: int | None = None
    suites: list[str] = field(default_factory=list)
    cpus: int = 4
    memory_gb: float | dict[Test, float] | None = None
    minutes: int = 10
    # The MiB of one sample's inputs and target. The host holds a whole batch, even for a GPU.
    sample_mb: float = 1.0
    # Requirements such as "transformers>=5.3". With another version, the model is `unsupported`.
    needs: list[str] = field(default_factory=list)

    @property
    def requirements(self) -> list[str]:
        return [*self.needs, *LIBRARY_NEEDS.get(self.library, ())]

    @property
    def tests(self) -> list[Test]:
        return sorted(self.batch_size["cpu"])

    def default_batch_size(self, test: Test, device: str) -> int | None:
        """None if the model does not have this test."""
        return self.batch_size["cpu" if device.startswith("cpu") else "accelerator"].get(test)

    def memory_need_gb(self, test: Test) -> float:
        need = self.memory_gb or UNDECLARED_MEMORY_GB
        return need.get(test, max(need.values())) if isinstance(need, dict) else need


def of_unknown_model(description: str, library: str, on_cpu: int = 1, on_accelerator: int = 1) -> Metadata:
    return Metadata(
        description=description,
        domain="custom",
        library=library,
        workload_version=None,
        batch_size={
            "cpu": dict.fromkeys(get_args(Test), on_cpu),
            "accelerator": dict.fromkeys(get_args(Test), on_accelerator),
        },
        minutes=30,
    )


OF_USER_MODEL = of_unknown_model("A module from the user's own file", "torch")
# Its batch sizes are known only once it is built.
OF_TORCHBENCH_MODEL = of_unknown_model("A model that was written for TorchBench", "TorchBench")
OF_COLLECTIVES = Metadata(
    description="The bandwidth of torch.distributed's collectives",
    domain="communication",
    library="torch",
    workload_version=1,
    batch_size={"cpu": {"eval": 1}, "accelerator": {"eval": 1}},
    cpus=1,
    memory_gb=0.5,
)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= MAX_AMOUNT


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


def _is_per_test(value: Any, is_valid: Callable[[Any], bool] = _is_count) -> bool:
    tests = isinstance(value, dict) and bool(value) and value.keys() <= set(get_args(Test))
    return tests and all(map(is_valid, value.values()))


def _is_per_device(value: Any) -> bool:
    devices = isinstance(value, dict) and value.keys() == {"cpu", "accelerator"}
    return devices and all(map(_is_per_test, value.values())) and value["cpu"].keys() == value["accelerator"].keys()


_AMOUNT = f"a number above 0 and at most {MAX_AMOUNT:,}"
# Validated here, because a worker must read this file with only the standard library.
_EXPECTED = {
    **dict.fromkeys(["description", "domain", "library"], (_is_text, "text")),
    **dict.fromkeys(["workload_version", "parameters", "cpus"], (_is_count, "a whole number above 0")),
    **dict.fromkeys(["minutes", "sample_mb"], (_is_amount, _AMOUNT)),
    "suites": (_is_texts, "a list of names"),
    "needs": (_is_texts, 'a list such as ["transformers>=5.3"]'),
    "memory_gb": (
        lambda value: _is_amount(value) or _is_per_test(value, _is_amount),
        _AMOUNT + ", or like { train = 8, eval = 0.5 }",
    ),
    "batch_size": (_is_per_device, "cpu and accelerator, each like { train = 8, eval = 2 } and with the same tests"),
}


def _with_whole_numbers(value: Any, depth: int = 3) -> Any:
    """TOML reads 8.0 and 25.6e6 as floats."""
    if isinstance(value, dict) and depth:
        return {key: _with_whole_numbers(item, depth - 1) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_metadata(folder: Path) -> Metadata:
    path = folder / "metadata.toml"
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over 1 MiB.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}") from None
    table = _with_whole_numbers(table)
    for key, value in table.items():
        if key not in _EXPECTED:
            raise UsageError(f"{path}: unknown key {key!r}.{did_you_mean(key, _EXPECTED)}")
        is_valid, expected = _EXPECTED[key]
        if not is_valid(value):
            raise UsageError(f"{path}: {key} must be {expected}, not {value!r}.")
    required = [item.name for item in fields(Metadata) if item.default is item.default_factory is MISSING]
    if missing := [key for key in required if key not in table]:
        raise UsageError(f"{path} is missing {', '.join(missing)}.")
    if "minutes" in table:
        table["minutes"] = ceil(table["minutes"])
    return Metadata(**table)
