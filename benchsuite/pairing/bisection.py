"""Finds the first commit or version that made a step slower, or that broke the run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import exp, log, log2, sqrt
from statistics import fmean
from time import monotonic

import numpy as np

from benchsuite.analysis.estimate import Estimate
from benchsuite.analysis.paired import LOOKS, estimate, is_decided, is_suspect
from benchsuite.errors import BenchsuiteError
from benchsuite.pairing.trials import Failure, Subject, Trial, Trials
from benchsuite.results.comparison import KindChange, LayerChange
from benchsuite.results.result import Pair
from benchsuite.versions.cache import CacheFull

# The assumed chance that one answer is wrong.
ERROR = 0.03
# The assumed chance that a version fails if its neighbour was skipped.
NEAR_SKIPPED = 0.6
# From this probability on, the suspect is compared with its parent. That comparison decides.
LIKELY = 0.75
# The doubt that is left at that probability.
RESIDUAL_BITS = 0.5
# After this many suspects that were not confirmed, the change is taken to be gradual.
MOST_CLEARED = 3
# A version is good or bad once its ratio is this many standard errors from the middle between the two ends.
CLEAR_ERRORS, MOST_STEP_PAIRS, LEAST_PAIR_SD = 2.5, 8, 0.005
# The limits of a comparison that needs a verdict. It gets the second look even if that takes longer.
MOST_PAIRS, MOST_S = 30, 150
# The result has a note if its ratio is a smaller part of the change between the two ends.
LEAST_EXPLAINED = 0.7
# A trial that is quicker than this was read from the cache.
RESUMED_S = 0.2


class Search:
    """`parents` has each version after the good one, parents first. The last is the bad one."""

    def __init__(self, parents: Mapping[str, Sequence[str]]) -> None:
        self.skipped: list[str] = []
        self._parents, self._names = parents, list(parents)
        self._place = {name: at for at, name in enumerate(parents)}
        # A version is bad if it contains the first bad one.
        self._contains = np.eye(len(parents), dtype=bool)
        for at, name in enumerate(parents):
            for parent in filter(self._place.__contains__, parents[name]):
                self._contains[at] |= self._contains[self._place[parent]]
        self._chances = np.full(len(parents), 1 / len(parents))

    def _weigh(self, factors: "np.typing.NDArray[np.float64]") -> None:
        self._chances *= factors
        self._chances /= self._chances.sum()

    def observe(self, name: str, *, is_bad: bool) -> None:
        self._weigh(np.where(self._contains[self._place[name]] == is_bad, 1 - ERROR, ERROR))

    def clear(self, names: Sequence[str]) -> None:
        """A direct comparison, which counts as two answers, showed that the change is not in these versions."""
        self._weigh(np.where(np.isin(self._names, names), ERROR**2, 1.0))

    def suspects(self) -> tuple[list[str], float]:
        """The likeliest version with those that no test can tell from it, and their probability."""
        best = int(self._chances.argmax())
        alike = np.ones(len(self._names), dtype=bool)
        for name, row in zip(self._names, self._contains, strict=True):
            if name not in self.skipped:
                alike &= row == row[best]
        return [self._names[at] for at in np.flatnonzero(alike)], float(self._chances[alike].sum())

    def answers_left(self) -> int:
        """How many more versions will probably be measured. Each answer halves the doubt."""
        if self.suspects()[1] >= LIKELY:
            return 0
        chances = self._chances[self._chances > 0]
        return max(round(float(-(chances * np.log2(chances)).sum()) - RESIDUAL_BITS), 1)

    def around(self, suspects: Sequence[str], good: str) -> tuple[str, str]:
        """The nearest versions before and from the suspects on that have not been skipped."""
        before = self._parents[suspects[0]][0]
        while before in self.skipped:
            before = self._parents[before][0] if before in self._parents else good
        later = np.flatnonzero(self._contains[:, self._place[suspects[0]]])
        return before, next(self._names[at] for at in later if self._names[at] not in self.skipped)

    def next(self) -> str | None:
        """The version whose answer is least certain."""
        bad = np.array([self._chances[row].sum() for row in self._contains])
        value = np.minimum(bad, 1 - bad)
        value[-1] = 0
        for name in filter(self._place.__contains__, self.skipped):
            value *= 1 - NEAR_SKIPPED ** np.abs(np.arange(len(value)) - self._place[name])
        return self._names[int(value.argmax())] if value.max() > 1e-12 else None


@dataclass(frozen=True, kw_only=True)
class Bisection:
    """What `bisect --json` writes. docs/regressions/bisect.md defines each field."""

    first_bad: str | None = None
    range: tuple[str, str] | None = None
    ratio: float | None = None
    ci95: tuple[float, float] | None = None
    layers: list[LayerChange] = field(default_factory=list)
    kinds: list[KindChange] = field(default_factory=list)
    error: str | None = None
    candidates: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def short(version: str) -> str:
    return version[:12] if len(version) in (40, 64) else version


def _described(trial: Trial) -> Bisection:
    if not (found := trial.comparison):
        return Bisection(error=trial.failure.error if trial.failure else None)
    return Bisection(ratio=found.ratio, ci95=found.ci95, layers=found.layers, kinds=found.kinds, notes=found.notes)


class _Bisector:
    def __init__(self, subject: Subject, trials: Trials, note: Callable[[str], None]) -> None:
        self._subject, self._trials, self._note = subject, trials, note
        self._skipped: dict[str, str] = {}
        # How long each version of the search took.
        self._seconds: list[float] = []

    def _has_verdict(self, pairs: list[Pair], seconds: float) -> bool:
        threshold = self._subject.threshold
        is_over = seconds > MOST_S or len(pairs) >= MOST_PAIRS or not is_suspect(pairs, threshold)
        return is_decided(pairs, threshold, 1) or (is_over and len(pairs) >= LOOKS[1])

    def run(self, parents: Mapping[str, Sequence[str]]) -> Bisection:
        good, bad = self._subject.good, self._subject.bad
        self._note(f"Comparing the two ends, {short(good)} and {short(bad)}.")
        started_s = monotonic()
        ends = self._trials.run(good, bad, is_enough=self._has_verdict)
        self._ends_s = monotonic() - started_s
        if ends.failure and (
            failure := ends.failure if ends.failure.version == good else self._trials.run(good).failure
        ):
            raise BenchsuiteError(f"--good {short(good)} does not run: {failure.error}")
        if ends.comparison and ends.comparison.verdict != "slower":
            faster = "--bad is faster than --good." if ends.comparison.verdict == "faster" else None
            note = (
                faster
                or f"--bad is not clearly slower than --good, at a threshold of {100 * self._subject.threshold:g}%."
            )
            return replace(_described(ends), layers=[], kinds=[], notes=[note])
        self._note(f"{short(bad)}: {_outcome(ends)}. Searching {len(parents):,} version(s).")
        return replace(self._search(Search(parents), ends, len(parents)), skipped=self._skipped)

    def _search(self, search: Search, ends: Trial, count: int) -> Bisection:
        good, cleared, answers = self._subject.good, 0, 0
        while cleared < MOST_CLEARED and answers < 10 + 4 * log2(count):
            (suspects, chance), name = search.suspects(), search.next()
            if name and chance < LIKELY:
                self._note(self._progress(answers, search, name))
                started_s = monotonic()
                is_bad = self._is_bad(name, ends, search)
                self._seconds.append(monotonic() - started_s)
                if is_bad is not None:
                    search.observe(name, is_bad=is_bad)
                    answers += 1
                continue
            old, new = search.around(suspects, good)
            self._note(f"Checking {short(new)} against {short(old)}.")
            is_enough = self._has_verdict if ends.step else None
            trial = ends if (old, new) == ends.versions else self._trials.run(old, new, is_enough=is_enough)
            if trial.failure and not _fails_alike(trial.failure, ends):
                self._skip(trial.failure, search)
            elif (
                trial.failure.version == new
                if trial.failure
                else trial.comparison and trial.comparison.verdict == "slower"
            ):
                return _found(trial, ends, suspects)
            else:
                self._note(f"{short(new)} is not the cause.")
                search.clear(suspects)
                cleared += 1
        note = "No single version could be confirmed. The change may be gradual, or the machine too noisy."
        return replace(_described(ends), range=(good, self._subject.bad), notes=[note, *_described(ends).notes])

    def _progress(self, answers: int, search: Search, name: str) -> str:
        """The last check takes about as long as that of the ends. A trial from before an interruption takes no time."""
        left, measured_s = search.answers_left(), [seconds for seconds in self._seconds if seconds > RESUMED_S]
        text = f"[{answers + 1} of about {answers + left}] Measuring {short(name)}."
        if not (measured_s or self._ends_s > RESUMED_S):
            return text
        each_s = fmean(measured_s or [self._ends_s])
        minutes, seconds = divmod(round(left * each_s + max(self._ends_s, each_s)), 60)
        return f"{text} About {minutes}:{seconds:02} left."

    def _skip(self, failure: Failure, search: Search) -> None:
        if failure.version in (self._subject.good, self._subject.bad):
            raise BenchsuiteError(f"{short(failure.version)} does not behave as it did at first: {failure.error}")
        self._note(f"{short(failure.version)}: skipped: {failure.error}")
        self._skipped[failure.version] = failure.error
        search.skipped.append(failure.version)

    def _is_bad(self, name: str, ends: Trial, search: Search) -> bool | None:
        """None if it is skipped."""
        if step := ends.step:
            trial = self._trials.run(self._subject.good, name, is_enough=lambda pairs, _: _is_on_a_side(pairs, step))
        else:
            trial = self._trials.run(name)
        if trial.failure and not _fails_alike(trial.failure, ends):
            self._skip(trial.failure, search)
            return None
        is_bad = trial.step.log_ratio > step.log_ratio / 2 if trial.step and step else bool(trial.failure)
        self._note(f"{short(name)}: {'bad' if is_bad else 'good'}, {_outcome(trial)}")
        return is_bad


def _fails_alike(failure: Failure, ends: Trial) -> bool:
    return ends.failure is not None and failure.kind == ends.failure.kind


def _is_on_a_side(pairs: list[Pair], ends: Estimate) -> bool:
    """Two or three pairs say little about their own scatter, so that of the ends is a lower limit."""
    step = estimate(pairs)
    assert step is not None
    error = max(step.error, max(ends.error * sqrt(ends.freedom + 1), LEAST_PAIR_SD) / sqrt(len(pairs)))
    return len(pairs) >= MOST_STEP_PAIRS or abs(step.log_ratio - ends.log_ratio / 2) > CLEAR_ERRORS * error


def _outcome(trial: Trial) -> str:
    return (
        f"ratio {exp(trial.step.log_ratio):.3f}" if trial.step else trial.failure.error if trial.failure else "it runs"
    )


def _found(trial: Trial, ends: Trial, suspects: list[str]) -> Bisection:
    found = _described(trial)
    notes = list(found.notes)
    if trial.step and ends.step and log(trial.step.ratio) < LEAST_EXPLAINED * ends.step.log_ratio:
        notes.append(f"The two ends have a ratio of {ends.step.ratio:.3f}, so other versions may add to the slowdown.")
    old, new = trial.versions
    return replace(
        found, first_bad=suspects[0] if len(suspects) == 1 else None, range=(old, new), candidates=suspects, notes=notes
    )


def bisect(subject: Subject, parents: Mapping[str, Sequence[str]], note: Callable[[str], None]) -> Bisection:
    """`parents` is as for `Search`. Only an interruption or a full disk leaves measurements to resume from."""
    with Trials(subject, note) as trials:
        try:
            found = _Bisector(subject, trials, note).run(parents)
        except BenchsuiteError as error:
            if not isinstance(error, CacheFull):
                trials.forget()
            raise
        trials.forget()
    return found
