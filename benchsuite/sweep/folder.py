"""A sweep's folder. `SweepFolder` defines every path in it, and keeps at most one result for each entry."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
from filelock import FileLock, Timeout

from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.machine.holder import Holder, is_held
from benchsuite.results import packed, store
from benchsuite.results.atomic import write_atomically
from benchsuite.results.result import Result
from benchsuite.results.spec import upgrade_spec
from benchsuite.results.store import PLAN, read_checked
from benchsuite.sweep.plan import Plan, masked_plan


class Busy(BenchsuiteError):
    """Another process is running or watching the sweep."""


def _encoded(plan: Plan) -> bytes:
    """Unlike msgspec, json keeps the bytes of a path or a variable that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(plan), separators=(",", ":")).encode()


def _with_upgraded_spec(stored: dict[str, Any]) -> dict[str, Any]:
    upgrade_spec(stored.get("spec"))  # That of an entry, or of a side of `ab`.
    return stored


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.code = self.path / "code"
        self.user_code = self.code / "user"
        # The paths in `code` that benchsuite put there.
        self.code_list = self.code / ".files"
        # The plan with its secrets, for as long as a run may need them.
        self.private_plan = self.path / "plan.private"
        self.slurm = self.path / "slurm"
        self.arrays = self.slurm / "arrays"
        self.comparison = self.path / "comparison.md"
        self.report = self.path / "report.html"
        self.cancel_request = self.path / "cancel"
        self.pruned = self.path / "pruned"
        self._lock = self.path / ".lock"

    @classmethod
    def create(cls, results_dir: Path, plan: Plan) -> Self:
        folder = cls(results_dir / plan.id)
        (folder.path / "logs").mkdir(parents=True)
        if (public := masked_plan(plan)) != plan:
            write_atomically(folder.private_plan, _encoded(plan), mode=0o600)
        write_atomically(folder.path / PLAN, _encoded(public))
        folder.plan = plan
        return folder

    @classmethod
    def all_in(cls, results_dir: Path) -> list[Self]:
        """Oldest first."""
        return sorted((cls(plan.parent) for plan in results_dir.glob(f"*/{PLAN}")), key=cls._age)

    def _age(self) -> tuple[str, bool, float]:
        """A renamed copy comes before its original. The time in an id has whole seconds, so the mtime breaks ties."""
        named, began = re.fullmatch(r"([0-9]{8}-[0-9]{6})-[0-9a-f]+", self.path.name), ""
        with suppress(UsageError, OSError):
            began = named[1] if named else f"{self.created:%Y%m%d-%H%M%S}"
        return began, bool(named), (self.path / PLAN).stat().st_mtime

    @classmethod
    def find(cls, name: str, results_dir: Path) -> Self:
        """Find a sweep by its path, by its id, or as `latest`."""
        if name == "latest":
            if not (sweeps := cls.all_in(results_dir)):
                raise UsageError(f"There is no sweep in {results_dir}. Name another place with --results-dir.")
            return sweeps[-1]
        for path in (Path(name).expanduser(), results_dir / name):
            if (path / PLAN).is_file():
                return cls(path)
        raise UsageError(f"{name} is not a sweep's folder: it holds no {PLAN}.")

    @cached_property
    def plan(self) -> Plan:
        try:
            try:
                content = self.private_plan.read_bytes()
            except (FileNotFoundError, PermissionError):
                content = (self.path / PLAN).read_bytes()
            return msgspec.convert(json.loads(content, object_hook=_with_upgraded_spec), Plan)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise UsageError(f"{self.path / PLAN} is damaged, or from a newer benchsuite: {error}") from None

    @property
    def created(self) -> datetime:
        try:
            return datetime.fromisoformat(self.plan.created_at).astimezone(UTC)
        except (ValueError, OverflowError) as error:
            raise UsageError(f"{self.path / PLAN} is damaged: {error}") from None

    @property
    def is_packed(self) -> bool:
        return (self.path / packed.ARCHIVE).exists()

    def _stem(self, index: int) -> str:
        spec = self.plan.entries[index].spec
        words = f"{Path(spec.model).name[-60:]}-{'script' if spec.auto_test else spec.test}-{spec.device}"
        return f"{index:04}-{re.sub(r'[^A-Za-z0-9_-]', '_', words)}"

    def result_path(self, index: int) -> Path:
        return self.path / f"{self._stem(index)}.json"

    def trace_path(self, index: int) -> Path:
        return self.path / f"{self._stem(index)}.trace.json"

    def prof_path(self, index: int) -> Path:
        return self.path / f"{self._stem(index)}.prof"

    def comparison_path(self, index: int) -> Path:
        """Only `ab --slurm` writes these."""
        return self.path / f"{self._stem(index)}.comparison"

    def log_path(self, index: int) -> Path:
        return self.path / "logs" / f"{self._stem(index)}.log"

    def start_note_path(self, index: int) -> Path:
        """This file exists while the entry runs. A job records its machine there, in case it is killed."""
        return self.path / "logs" / f"{self._stem(index)}.started"

    def trials_path(self, index: int) -> Path:
        """The trials of a `tune` that has not ended."""
        return self.path / "logs" / f"{self._stem(index)}.trials"

    def job_log_path(self, job_id: str) -> Path:
        return self.slurm / f"{job_id}_0_log.out"

    def model_copy_path(self, model_file: str) -> Path:
        return self.user_code / Path(model_file).relative_to("/")

    @cached_property
    def _index_of(self) -> dict[str, int]:
        return {self.result_path(index).name: index for index in range(len(self.plan.entries))}

    def finished(self) -> set[int]:
        names = {*os.listdir(self.path), *packed.names(self.path)}  # noqa: PTH208
        return {self._index_of[name] for name in self._index_of.keys() & names}

    def unfinished(self) -> list[int]:
        finished = self.finished()
        return [index for index in range(len(self.plan.entries)) if index not in finished]

    def result(self, index: int) -> Result:
        """Raises UsageError if the file is damaged, cannot be read, or is from a newer release."""
        if not (results := read_checked(self.result_path(index))):
            raise UsageError(f"{self.result_path(index)} holds no result.")
        return results[0]

    def results(self, skipped: Callable[[str], None] = lambda _: None) -> dict[int, Result]:
        """A result that cannot be read is reported to `skipped`."""
        results = {}
        for index in sorted(self.finished()):
            try:
                results[index] = self.result(index)
            except UsageError as error:
                skipped(str(error))
        return results

    def report_is_current(self) -> bool:
        stamps = (self.result_path(index).stat().st_mtime_ns for index in self.finished())
        return self.report.is_file() and self.report.stat().st_mtime_ns > max(stamps, default=0)

    def _described(self, index: int, result: Result) -> Result:
        return replace(result, tags=self.plan.tags, source=result.source or self.plan.entries[index].source)

    def store(self, index: int, result: Result) -> None:
        """Store the result that a run produced. It replaces an inferred result."""
        store.write(self.result_path(index), self._described(index, result))
        if result.tuning:
            self.trials_path(index).unlink(missing_ok=True)
        self.start_note_path(index).unlink(missing_ok=True)

    def store_inferred(self, index: int, result: Result) -> None:
        """Store a result for a run that could not store its own. This never replaces a result."""
        with suppress(FileExistsError):
            store.write(self.result_path(index), self._described(index, result), replace=False)

    def set_aside(self, index: int) -> None:
        """Prepare for another attempt. The earlier result moves to logs/, and the new attempt appends to the log."""
        path = self.result_path(index)
        self.start_note_path(index).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            path.rename(self.path / "logs" / f"{path.stem}.{store.new_id()}.attempt")

    @contextmanager
    def locked(self, wait_s: float = 0) -> Iterator[None]:
        """Only one process may start runs or infer results. The system releases the lock if that process dies."""
        lock = FileLock(self._lock)
        try:
            lock.acquire(timeout=wait_s)
        except Timeout:
            holder = Holder.of(self._lock) or ""
            raise Busy(
                f"Another benchsuite process is still running or watching {self.path}. {holder}".strip()
            ) from None
        try:
            Holder.note(self._lock, "")
            yield
        finally:
            Holder.forget(self._lock)
            lock.release()

    @property
    def is_locked(self) -> bool:
        return is_held(self._lock)

    @property
    def stopped_holder(self) -> Holder | None:
        holder = Holder.of(self._lock)
        return holder if holder and holder.is_stopped and self.is_locked else None
