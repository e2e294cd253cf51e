"""The measurements of `bisect`. Each is noted in the cache, so that the same command resumes after an interruption."""

import hashlib
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from benchsuite import __version__
from benchsuite.analysis.estimate import Estimate
from benchsuite.analysis.paired import conclude, estimate
from benchsuite.errors import UsageError
from benchsuite.results.atomic import write_atomically
from benchsuite.results.comparison import Comparison
from benchsuite.results.result import Pair
from benchsuite.results.spec import RunSpec
from benchsuite.runner.launch.interleaving import IsEnough, interleaved
from benchsuite.runner.launch.pool import Pool
from benchsuite.runner.launch.side import Side, SideFailed
from benchsuite.versions import cache
from benchsuite.versions.builds import BuildFailed
from benchsuite.versions.choosing import Version, Versions, check_imports
from benchsuite.versions.code import NotKept
from benchsuite.versions.installs import InstallFailed

# Besides the good end, this many versions stay built. The last comparison usually needs two of them again.
MOST_BUILT = 4


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What is bisected: the commits of `repository`, or the versions of `package`."""

    spec: RunSpec
    model_file: str | None
    good: str
    bad: str
    threshold: float
    least_pairs: int
    repository: Path | None = None
    build: str | None = None
    package: str | None = None

    def version(self, name: str) -> Version:
        if self.package:
            return Version(pins=(f"{self.package}=={name}",), python=self.spec.interpreter)
        return Version(repository=self.repository, commit=name, build=self.build, python=self.spec.interpreter)


@dataclass(frozen=True)
class Failure:
    version: str
    error: str

    @property
    def kind(self) -> str:
        """The error without what differs between two checkouts: paths and numbers."""
        return re.sub(r"\S*/\S*|[0-9a-f]{7,}|[0-9]+", "", self.error)


@dataclass(frozen=True)
class Trial:
    versions: tuple[str, ...]
    failure: Failure | None = None
    comparison: Comparison | None = None
    step: Estimate | None = None


class _Unusable(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Trials(ExitStack):
    def __init__(self, subject: Subject, note: Callable[[str], None]) -> None:
        super().__init__()
        self._subject, self._note = subject, note
        self._name = hashlib.sha256(repr((__version__, subject)).encode()).hexdigest()[:32]
        self._built: dict[str, Versions] = {}
        self._done: list[Trial] = []
        self._noted: list[Trial] = []
        with suppress(OSError, msgspec.DecodeError), cache.using("bisections", self._name) as folder:
            self._noted = msgspec.json.decode((folder / "trials").read_bytes(), type=list[Trial]) if folder else []
        if self._noted:
            note(f"Resuming after {len(self._noted)} measurement(s).")
        self._log = self.enter_context(cache.scratch()) / "log"
        self._pool = self.enter_context(Pool())

    def forget(self) -> None:
        cache.remove(cache.folder_of("bisections") / self._name)

    def run(self, *versions: str, is_enough: IsEnough | None = None) -> Trial:
        """Compare two versions in pairs. Without `is_enough`, only see whether each of them runs."""
        noted = self._noted[len(self._done) : len(self._done) + 1]
        if noted and noted[0].versions == versions:
            self._done += noted
            return noted[0]
        self._noted = []
        try:
            trial = self._measure(versions, is_enough)
        except _Unusable as error:
            trial = Trial(versions, error.failure)
        self._done.append(trial)
        folder = cache.add("bisections", self._name, lambda _: None)
        write_atomically(folder / "trials", msgspec.json.encode(self._done))
        return trial

    def _side(self, name: str) -> Side:
        subject = self._subject
        versions = self._built.pop(name) if name in self._built else self.enter_context(Versions(self._note))
        self._built[name] = versions
        for old in [other for other in self._built if other != subject.good][:-MOST_BUILT]:
            self._built.pop(old).close()
        try:
            setup = versions.setup(subject.version(name), subject.spec, subject.model_file)
        except (BuildFailed, InstallFailed, NotKept, UsageError) as error:
            if name in (subject.good, subject.bad) and not isinstance(error, BuildFailed):
                raise
            raise _Unusable(Failure(name, str(error))) from None
        return Side(name=name, spec=subject.spec, log=self._log, setup=setup)

    def _measure(self, versions: tuple[str, ...], is_enough: IsEnough | None) -> Trial:
        sides, pairs = list(map(self._side, versions)), list[Pair]()
        try:
            with interleaved(sides, self._pool) as interleaver, interleaver.devices_locked(self._note):
                if is_enough is None:
                    interleaver.try_out()
                else:
                    min_pairs = self._subject.least_pairs
                    pairs = interleaver.measure(lambda pairs, s: len(pairs) >= min_pairs and is_enough(pairs, s))
        except SideFailed as failure:
            raise _Unusable(Failure(failure.side.name, f"{failure.error.status}: {failure.error.cause}")) from None
        for side in sides:
            check_imports(self._subject.repository, side.setup, side.imported)
        if not pairs:
            return Trial(versions)
        found = conclude(sides[0].result, sides[1].result, pairs, self._subject.threshold, sequential=True)
        return Trial(versions, None, replace(found, pairs=None, layer_times=None), estimate(pairs))
