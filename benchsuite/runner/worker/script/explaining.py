"""Says what a script's slow steps did, and which lines have the time outside its layers."""

from collections import defaultdict
from statistics import median
from time import perf_counter

from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.scopes import LOSS, UNATTRIBUTED
from benchsuite.results.modes import Cause, Work, slow_steps
from benchsuite.results.profile import Line
from benchsuite.runner.worker.script.model import ScriptModel
from benchsuite.runner.worker.script.sampling import Place, StackSampler
from benchsuite.runner.worker.stopwatch import Stopwatch

MOST_CAUSES = MOST_LINES = 5
# A cause is named if it has this share of the time that slow steps add. So is a line, of the time outside the layers.
LEAST_SHARE = 0.05
# These take longer in a slow step only because of its input, or because the machine was busy.
_USUAL_WORK = ("forward", "backward", "optimizer")


def causes_of_slow_steps(model: ScriptModel, first: int, count: int) -> list[Cause]:
    """Run the script's steps with these numbers again."""
    while model.process.steps < first - 1:
        model.invoke()
    sampler, stopwatch, times_ms = StackSampler(model), Stopwatch(model.invoke, model.device), []
    with sampler.running():
        steps = [sampler.during(lambda: times_ms.append(stopwatch())) for _ in range(count)]
    slow = set(slow_steps(times_ms))
    usual: dict[Place, float] = defaultdict(float)
    for at in set(range(count)) - slow:
        for place, ms in steps[at].items():
            usual[place] += ms / (count - len(slow))
    # The time that each kind of work on each line added to each slow step.
    added: dict[tuple[Work, str], dict[int, float]] = defaultdict(dict)
    texts = {}
    for at in slow:
        for place, ms in steps[at].items():
            work: Work = "the usual work" if place.work in _USUAL_WORK else place.work
            key = work, "" if place.work in _USUAL_WORK else place.where
            added[key][at] = added[key].get(at, 0.0) + ms - usual[place]
            texts[key] = place.text if key[1] else ""
    total_ms, causes = sum(times_ms[at] - median(times_ms) for at in slow), []
    for (work, where), by_step in added.items():
        large = [ms for at, ms in by_step.items() if ms >= LEAST_SHARE * (times_ms[at] - median(times_ms))]
        if sum(large) >= LEAST_SHARE * total_ms:
            each_ms = sum(large) / len(large)
            causes.append(Cause(work=work, where=where, text=texts[work, where], share=len(large) / count, ms=each_ms))
    return sorted(causes, key=lambda cause: -cause.share * cause.ms)[:MOST_CAUSES]


def lines_outside_layers(model: ScriptModel, most_steps: int, seconds: float) -> list[Line]:
    """The host's time in the loss and in the unattributed rest, per step."""
    tracker = Tracker(model.tree())
    sampler = StackSampler(
        model, lambda: tracker.scopes[tracker.scope_id or tracker.top_id].layer in (UNATTRIBUTED, LOSS)
    )
    spent_ms: dict[tuple[str, str], float] = defaultdict(float)
    steps, ends_s = 0, perf_counter() + seconds
    with tracker.attached(), sampler.running():
        while steps < most_steps and (steps < 2 or perf_counter() < ends_s):
            tracker.begin_step()
            for place, ms in sampler.during(model.invoke).items():
                spent_ms[place.where or place.work, place.text] += ms
            tracker.end_step()
            steps += 1
    least_ms = LEAST_SHARE * sum(spent_ms.values())
    lines = (Line(where=where, text=text, ms=ms / steps) for (where, text), ms in spent_ms.items() if ms >= least_ms)
    return sorted(lines, key=lambda line: -line.ms)[:MOST_LINES]
