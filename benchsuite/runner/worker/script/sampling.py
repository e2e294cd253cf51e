"""Finds what a script's steps do, by looking at its Python stack many times in each step."""

import gc
import linecache
import re
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from types import FrameType
from typing import NamedTuple

import torch

from benchsuite.masking import masked_source
from benchsuite.profiler.capture.torch_private.hooks import hidden_from_dynamo
from benchsuite.results.modes import Work
from benchsuite.runner.worker.script.model import ScriptModel
from benchsuite.runner.worker.script.process import frames_above, is_users_file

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
