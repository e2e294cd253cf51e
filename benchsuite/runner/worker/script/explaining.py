"""Says what a script's slow steps did, and which lines have the time outside its layers."""

import gc
import linecache
import re
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter
from types import FrameType
from typing import NamedTuple

import torch

from benchsuite.masking import masked_source
from benchsuite.profiler.capture.lines import is_users_file
from benchsuite.profiler.capture.torch_private.hooks import hidden_from_dynamo
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.scopes import LOSS, UNATTRIBUTED
from benchsuite.results.modes import Cause, Work, added_by_slow_steps, slow_steps
from benchsuite.results.profile import Line
from benchsuite.runner.worker.script.model import ScriptModel
from benchsuite.runner.worker.script.process import frames_above
from benchsuite.runner.worker.stopwatch import Stopwatch

INTERVAL_S = 0.002
# The first that matches the module of any running function says what the script is doing.
_WORK_OF_MODULES: dict[Work, re.Pattern[str]] = {
    "compiling": re.compile(r"torch\._dynamo\.convert_frame|torch\._inductor\.compile_fx"),
    "checkpoint": re.compile(r"torch\.serialization|safetensors|torch\.distributed\.checkpoint"),
    "data loading": re.compile(r"torch\.utils\.data"),
    "logging": re.compile(r"(logging|tqdm|rich|wandb|mlflow|tensorboardX?|torch\.utils\.tensorboard)(\.|$)"),
    "optimizer": re.compile(r"torch\.optim\.(?!optimizer)"),
    "backward": re.compile(r"torch\.autograd\.graph"),
    "forward": re.compile(r"torch\.nn\.modules\.module"),
}
_FORWARDING = re.compile(r"(benchsuite|torch|runpy|contextlib)(\.|$)")
MOST_CAUSES = MOST_LINES = 5
# A cause is named if it has this share of the time that slow steps add. So is a line, of the time outside the layers.
LEAST_SHARE = 0.05
# These take longer in a slow step only because of its input, or because the machine was busy.
_USUAL_WORK = ("forward", "backward", "optimizer")


class Place(NamedTuple):
    work: Work
    where: str
    text: str


class StackSampler:
    """A timer's signal handler runs when a long call returns, still at that call's line. So it gets all that time."""

    def __init__(self, model: ScriptModel, wanted: Callable[[], bool] = lambda: True) -> None:
        self._model, self._wanted = model, wanted
        # The functions of the script's loop are those that are running when a step ends.
        self._loop = {frame.f_code for frame in model.process.frames}
        self._spent_ms: dict[Place, float] = defaultdict(float)
        self._since_s = self._collecting_since_s = 0.0
        self._is_busy = False

    @contextmanager
    def running(self) -> Iterator[None]:
        earlier = signal.signal(signal.SIGALRM, self._sample)
        signal.siginterrupt(signal.SIGALRM, False)
        gc.callbacks.append(self._see_collection)
        signal.setitimer(signal.ITIMER_REAL, INTERVAL_S, INTERVAL_S)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            gc.callbacks.remove(self._see_collection)
            signal.signal(signal.SIGALRM, earlier)

    def during(self, step: Callable[[], object]) -> dict[Place, float]:
        """The milliseconds at each place in one step."""
        self._spent_ms, self._since_s = defaultdict(float), perf_counter()
        step()
        return self._spent_ms

    @hidden_from_dynamo(callees=True)
    def _see_collection(self, phase: str, _: object) -> None:
        if phase == "start":
            self._collecting_since_s = perf_counter()
        elif self._model.process.is_running_here and not self._is_busy:
            elapsed_s = perf_counter() - self._collecting_since_s
            self._since_s += elapsed_s
            if self._wanted():
                self._spent_ms[Place("garbage collection", "", "")] += 1000 * elapsed_s
        if phase == "stop":
            self._collecting_since_s = 0.0

    @hidden_from_dynamo(callees=True)
    def _sample(self, _: int, frame: FrameType | None) -> None:
        in_collection = self._collecting_since_s or (frame and frame.f_code is self._see_collection.__code__)
        if self._is_busy or in_collection:
            return
        self._is_busy, elapsed_s = True, perf_counter() - self._since_s
        self._since_s += elapsed_s
        if self._model.process.is_running_here and self._wanted():
            self._spent_ms[self._place(list(frames_above(frame)))] += 1000 * elapsed_s
        self._is_busy = False

    def _place(self, frames: list[FrameType]) -> Place:
        """The line is in the loop. If a library has the loop, the user's own code below it is better."""
        modules = [str(frame.f_globals.get("__name__")) for frame in frames]
        own = [frame for frame, module in zip(frames, modules, strict=True) if not _FORWARDING.match(module)]
        if not own:
            return Place("other", "", "")
        depth = next((at for at, frame in enumerate(own) if frame.f_code in self._loop), len(own) - 1)
        frame = next((frame for frame in own[depth::-1] if is_users_file(frame.f_code.co_filename)), own[depth])
        file, number = frame.f_code.co_filename, frame.f_lineno or 0
        text = masked_source(linecache.getline(file, number).strip())
        if next(module for module in [*modules, ""] if module != "logging").startswith("torch."):
            modules = [module for module in modules if module != "logging"]  # torch only asks for the level of its log.
        return Place(self._work(set(modules), text), f"{Path(file).name}:{number}", text)

    def _work(self, modules: set[str], text: str) -> Work:
        work: Work = next(
            (work for work, pattern in _WORK_OF_MODULES.items() if any(map(pattern.match, modules))), "other"
        )
        in_optimizer = "torch.optim.optimizer" in modules
        if self._model.labels.test == "train" and work == "forward" and not torch.is_grad_enabled():
            return "evaluation"
        if work == "other":
            return "logging" if text.startswith("print(") else "optimizer" if in_optimizer else "other"
        return work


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
    total_ms, causes = added_by_slow_steps(times_ms), []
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
