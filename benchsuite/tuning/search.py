"""Adds candidates one by one, takes out those that no longer help, and confirms the rest in fresh pairs."""

import shlex
import time
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from math import ceil, prod, sqrt
from pathlib import Path
from statistics import geometric_mean, stdev

from benchsuite.analysis.environment import hardware
from benchsuite.profiler.advice.candidates import Candidate, candidates_for
from benchsuite.profiler.advice.findings import ProfiledRun
from benchsuite.results.result import Result
from benchsuite.results.spec import EXPORTERS, RunSpec
from benchsuite.results.tuning import TIME_IS_UP, Answer, Change, Tried, Tuning
from benchsuite.runner.launch.measure import News, RunContext
from benchsuite.runner.launch.pool import Pool
from benchsuite.runner.messages import RunError
from benchsuite.tuning.checking import Checker
from benchsuite.tuning.trials import Combination, Trial, Trials, flags_of

# A change must give this speed-up. One pair decides if it is beyond one of the other two.
MIN_SPEEDUP, CLEAR_GAIN, CLEAR_LOSS = 1.02, 1.10, 0.97
MAX_QUICK_PAIRS = 5
# Two pairs can agree by chance, so they are taken to differ at least this much.
PAIR_NOISE = 0.02
# No further quick pair starts after this long.
MAX_QUICK_S = 18.0
# A small gain needs more pairs to confirm it.
CONFIRMING_PAIRS, PAIRS_FOR_SMALL_GAIN, SMALL_GAIN = 5, 8, 1.15
# The shares of the budget: for the first answer if a second may follow, and of each answer for confirming it.
FIRST_SHARE, CONFIRMING_SHARE = 0.65, 0.25
# Once a change has won, the search leaves the time of so many quick pairs for confirming, or half of the budget.
RESERVED_PAIRS = 4
# The check runs the steps of about this time, but at least and at most so many.
CHECKED_MS, MIN_CHECKED_STEPS, MAX_CHECKED_STEPS = 2000, 3, 8
MAX_GAINS = 4
# If layers seem to save more than this times the step's saving, their work has only moved to other layers.
MAX_GAINED = 1.25
ADDS_NOTHING, UNCONFIRMED = "it adds nothing", "the budget ended before it was confirmed"
# The candidates of these groups change the graph, so a compiled model must be compiled again.
_IN_GRAPH = ("compiler", "channels-last", "precision")
# A later change may do their work. Nothing takes over that of the optimizer or the loader.
_REPLACEABLE = ("allocator", "huge pages", "channels-last", "threads", "cudnn.benchmark")


def is_decided(speedups: list[float], seconds: float) -> bool:
    mean = geometric_mean(speedups)
    if len(speedups) >= MAX_QUICK_PAIRS or not CLEAR_LOSS < mean < CLEAR_GAIN:
        return True
    if len(speedups) == 1:
        return False
    return seconds > MAX_QUICK_S or abs(mean - MIN_SPEEDUP) > max(stdev(speedups), PAIR_NOISE) / sqrt(len(speedups))


def adds_nothing(speedups: list[float]) -> bool:
    """Pairs that disagree prove nothing, and are no reason to give up a change that had won."""
    error = stdev(speedups) / sqrt(len(speedups)) if len(speedups) > 1 else 0.0
    return geometric_mean(speedups) < MIN_SPEEDUP - max(error - PAIR_NOISE, 0.0)


def _with(kept: Combination, candidate: Candidate) -> Combination:
    replaced = {candidate.group, *candidate.replaces}
    return (*(each for each in kept if each.group not in replaced), candidate)


def _is_compiled(combination: Combination) -> bool:
    return any(each.group == "compiler" for each in combination)


def _is_exported(combination: Combination) -> bool:
    return any(each.settings.get("backend") in EXPORTERS for each in combination)


def _is_lowered(combination: Combination) -> bool:
    return any(each.lowers_precision for each in combination)


def _graph_of(combination: Combination) -> frozenset[str]:
    return frozenset(each.name for each in combination if each.group in _IN_GRAPH and _is_compiled(combination))


class Search:
    def __init__(self, trials: Trials, unchanged: Result, budget_s: float, progress: Callable[[str], None]) -> None:
        assert unchanged.timing is not None
        self._trials, self._budget_s, self._progress = trials, budget_s, progress
        steps = min(max(int(CHECKED_MS / unchanged.timing.step_ms), MIN_CHECKED_STEPS), MAX_CHECKED_STEPS)
        self._checker = Checker(trials, steps, unchanged.spec)
        self._ends_s = trials.started_s + budget_s
        self._tried: list[Tried] = []
        # What each candidate added in its latest trial, and where; and how long each graph first took to compile.
        self._added: dict[str, float] = {}
        self._added_in: dict[str, Combination] = {}
        self._compile_s: dict[frozenset[str], float] = {frozenset(): 0.0}
        # The best combination that runs in torch, from which a lower precision starts.
        self._in_torch: Combination = ()
        # The first answer, whose changes stay kept whatever the second one drops.
        self._first: Combination = ()
        self._reserved_s = 0.0
        self._notes: list[str] = []

    def _say(self, text: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - self._trials.started_s), 60)
        self._progress(News(f"[{minutes}:{seconds:02}] {text}"))

    def _compare(self, old: Combination, new: Combination, deadline: float) -> Trial:
        trial = self._trials.compare(old, new, is_decided, deadline)
        if trial.compile_s and _is_compiled(new):
            self._compile_s.setdefault(_graph_of(new), trial.compile_s)
        return trial

    def _note(self, candidate: Candidate, old: Combination, trial: Trial, rejected: str | None) -> None:
        names = [each.name for each in old]
        tried = Tried(name=candidate.name, speedup=trial.speedup, ci95=trial.ci95, rejected=rejected, added_to=names)
        self._tried.append(tried)
        speedup = f"{trial.speedup:.2f}×" if trial.speedup else None
        self._say(f"{candidate.name}: {', '.join(filter(None, [speedup, rejected]))}")

    def _last_trial_of(self, candidate: Candidate) -> int:
        return max(at for at, each in enumerate(self._tried) if each.name == candidate.name)

    def _reject(self, candidate: Candidate, reason: str) -> None:
        """After it had been kept."""
        at = self._last_trial_of(candidate)
        self._tried[at] = replace(self._tried[at], rejected=reason)

    def _climb(self, kept: Combination, candidates: Sequence[Candidate], ends_s: float) -> Combination:
        usable_groups = set[str]()
        for candidate in candidates:
            if candidate.is_fallback and candidate.group in usable_groups:
                continue
            self._progress(f"trying {candidate.name}")
            is_last, now = candidate is candidates[-1], time.monotonic()
            combination, ends_s = _with(kept, candidate), min(ends_s, self._ends_s - self._reserved_s)
            trial = self._compare(kept, combination, ends_s if is_last else now + 0.8 * (ends_s - now))
            if trial.speedup is None:
                rejected = trial.failure
            elif trial.speedup < MIN_SPEEDUP:
                rejected = "it is slower" if trial.speedup < CLEAR_LOSS else ADDS_NOTHING
            else:
                self._progress(f"checking {candidate.name}")
                rejected = self._checker.check(combination, self._ends_s).failure
            self._note(candidate, kept, trial, rejected)
            if trial.speedup and (trial.speedup < MIN_SPEEDUP or not rejected):
                usable_groups.add(candidate.group)
            if trial.speedup and not rejected:
                replaced = [each for each in kept if each not in combination]
                for each in replaced:
                    self._reject(each, f"{candidate.name} then took its place")
                self._added[candidate.name] = trial.speedup * prod(self._added[each.name] for each in replaced)
                kept = self._added_in[candidate.name] = combination
                pair_s = (trial.seconds - (trial.compile_s or 0)) / len(trial.speedups)
                self._reserved_s = min(RESERVED_PAIRS * pair_s, self._budget_s / 2)
                self._in_torch = self._in_torch if _is_exported(kept) else kept
        return kept

    def _prune(self, kept: Combination, groups: Container[str], ends_s: float, *, may_compile: bool) -> Combination:
        """Measure again what each change of these groups adds, now that the later ones are there too."""
        ends_s = min(ends_s, self._ends_s - self._reserved_s)
        for candidate in [each for each in kept[:-1] if each.group in groups]:
            rest = tuple(each for each in kept if each is not candidate)
            is_new = _graph_of(rest) not in self._compile_s
            needed_s = 2 * self._compile_s.get(_graph_of(kept), 0.0) if is_new else 0.0
            if (is_new and not may_compile) or time.monotonic() + needed_s > ends_s:
                continue
            self._progress(f"trying without {candidate.name}")
            if (trial := self._compare(rest, kept, ends_s)).speedup is None:
                continue
            if trial.speedup >= MIN_SPEEDUP:
                self._added[candidate.name], self._added_in[candidate.name] = trial.speedup, kept
            elif adds_nothing(trial.speedups) and not self._checker.check(rest, self._ends_s).failure:
                if candidate not in self._first:
                    self._tried.pop(self._last_trial_of(candidate))
                self._note(candidate, rest, trial, f"{ADDS_NOTHING} to the other changes")
                kept = rest
        return kept

    def _confirm(self, kept: Combination) -> Answer | None:
        """The best of many is partly luck, so only pairs that chose nothing count."""
        expected = prod(self._added[each.name] for each in kept)
        wanted = CONFIRMING_PAIRS if expected >= SMALL_GAIN else PAIRS_FOR_SMALL_GAIN
        self._progress("confirming")
        trial = self._trials.compare((), kept, lambda speedups, _: len(speedups) >= wanted, self._ends_s, careful=True)
        if trial.speedup and trial.ci95 and trial.speedup >= MIN_SPEEDUP and trial.ci95[0] > 1:
            self._say(f"confirmed: {trial.speedup:.2f}×")
            return self._answer(kept, trial)
        reason = UNCONFIRMED if trial.failure in (None, TIME_IS_UP) else trial.failure
        if trial.ci95:
            reason = (
                f"{len(trial.speedups)} fresh pairs did not confirm it: {trial.ci95[0]:.2f}× to {trial.ci95[1]:.2f}×"
            )
        for candidate in (each for each in kept if each not in self._first):
            self._reject(candidate, reason)
        if reason == UNCONFIRMED or (trial.ci95 and len(trial.speedups) < wanted):
            self._notes.append(f"These flags seemed faster, and `ab` can measure them: {shlex.join(flags_of(kept))}")
        self._say(f"not confirmed: {reason}")
        return None

    def _answer(self, kept: Combination, trial: Trial) -> Answer:
        assert trial.speedup and trial.step_ms
        compile_s = self._compile_s.get(_graph_of(kept)) or (trial.compile_s if _is_compiled(kept) else None)
        groups, reference = {each.group for each in kept}, self._checker.reference
        is_random = reference and (
            (reference.has_dropout and groups & {*_IN_GRAPH})
            or (reference.model_is_random and groups & {"compiler", "precision"})
            or (reference.data_is_random and "loader" in groups)
        )
        added = {kept[0].name: trial.speedup} if len(kept) == 1 else self._added
        saved_ms = trial.step_ms[0] - trial.step_ms[1]
        # Compiling is repaid only by what it adds to the other changes.
        by_compiling = max((added[each.name] for each in kept if each.group == "compiler"), default=1.0)
        repaying_ms = min(trial.step_ms[1] * (by_compiling - 1), saved_ms)
        gains = [gain for gain in trial.gains[:MAX_GAINS] if gain.ms > saved_ms / 20]
        return Answer(
            speedup=trial.speedup,
            ci95=trial.ci95,
            flags=flags_of(kept),
            changes=[
                Change(
                    name=each.name,
                    speedup=added[each.name],
                    how=each.how,
                    caution=each.caution,
                    measured_without=[other.name for other in kept if other not in self._added_in[each.name]],
                )
                for each in kept
            ],
            pairs=len(trial.speedups),
            step_ms=trial.step_ms,
            peak_bytes=trial.peak_bytes,
            compile_s=compile_s,
            repaid_after_steps=ceil(1000 * compile_s / repaying_ms) if compile_s and repaying_ms > 0 else None,
            other_random_numbers=bool(is_random),
            checked=self._checker.check(kept, self._ends_s).checked,
            gains=gains if sum(gain.ms for gain in gains) <= MAX_GAINED * saved_ms else [],
        )

    def _lower_precision(
        self, lowering: Sequence[Candidate], others: Sequence[Candidate], first: Answer
    ) -> Answer | None:
        now = time.monotonic()
        ends_s = now + (1 - CONFIRMING_SHARE * 1.5) * (self._ends_s - now)
        kept = self._climb(self._in_torch, lowering, ends_s)
        if not _is_lowered(kept):
            return None
        can_compile = ends_s - time.monotonic() > 3 * max(self._compile_s.values())
        if can_compile and not _is_compiled(kept):  # These may pay only once the products are faster.
            groups = {each.group for each in kept}
            again = (each for each in others if each.group in _IN_GRAPH and each.group not in groups)
            kept = self._climb(
                kept, [each for each in again if not (each.is_fallback or _is_exported((each,)))], ends_s
            )
        kept = self._prune(kept, ["compiler"], ends_s, may_compile=False)
        found = self._confirm(kept)
        if found and found.speedup < MIN_SPEEDUP * first.speedup:
            self._reject(next(each for each in kept if each.lowers_precision), "it is no faster than the first answer")
            return None
        return found

    def _keep_export(self, kept: Combination) -> Iterator[str]:
        if not (folder := self._trials.spec.keep_export) or self._trials.spec.backend in EXPORTERS:
            return
        if not _is_exported(kept):
            yield f"No exported model won, so {folder} was not made."
            return
        try:
            self._trials.keep_export(kept, folder)
        except (RunError, OSError) as error:
            yield f"The exported model could not be kept: {error}"
        else:
            yield f"The exported model is in {folder}. It takes the tensors of the model's call, by position."

    def run(self, candidates: Sequence[Candidate]) -> Tuning:
        lowering = [each for each in candidates if each.lowers_precision]
        others = [each for each in candidates if not each.lowers_precision]
        started_s, first_s = self._trials.started_s, self._budget_s * (FIRST_SHARE if lowering else 1)
        ends_s = started_s + (1 - CONFIRMING_SHARE) * first_s
        kept = self._prune(self._climb((), others, ends_s), _REPLACEABLE, ends_s, may_compile=True)
        first = self._confirm(kept) if kept else None
        self._first = kept if first else ()
        if not _is_exported(kept):
            self._in_torch = self._first
        elif self._in_torch:
            flags = shlex.join(flags_of(self._in_torch))
            self._notes.append(f"Without an export, these flags seemed best, and `ab` can measure them: {flags}")
        lower = self._lower_precision(lowering, others, first or Answer()) if lowering else None
        notes = [*self._keep_export(self._first), *self._notes]
        if any(each.rejected in (TIME_IS_UP, UNCONFIRMED) for each in self._tried):
            notes.append("The budget ended before every candidate was measured. A larger --budget may find more.")
        seconds = time.monotonic() - started_s
        return Tuning(**vars(first or Answer()), tried=self._tried, lower_precision=lower, seconds=seconds, notes=notes)


def tune(
    spec: RunSpec,
    unchanged: Result,
    context: RunContext,
    pool: Pool,
    journal: Path,
    started_s: float,
    budget_s: float,
    progress: Callable[[str], None],
) -> Tuning:
    """`unchanged` is the result of `spec`. The budget began at `started_s`, and `journal` lets the search resume."""
    if unchanged.profile is None:
        note = "The unchanged run has no profile, from which the candidates are chosen. See its warnings."
        return Tuning(
            tried=[], lower_precision=None, seconds=time.monotonic() - started_s, notes=[note, *unchanged.warnings]
        )
    file, root = context.setup.model_file, unchanged.profile.layers[0]
    code = file and sha256(Path(file).read_bytes()).hexdigest(), unchanged.source, root.params, root.forward_flops
    key = repr((code, hardware(unchanged), unchanged.machine and unchanged.machine.packages))
    with Trials(spec, context, pool, journal, key, started_s) as trials:
        return Search(trials, unchanged, budget_s, progress).run(
            candidates_for(ProfiledRun(unchanged.profile, unchanged))
        )
