"""One run: clean timing in several processes, one after another, and then the profile."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import msgspec

from benchsuite.machine import host, nvidia
from benchsuite.machine.disturbance import Watch
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Machine, Result
from benchsuite.results.spec import RunSpec
from benchsuite.results.store import new_result
from benchsuite.runner import heap, summary
from benchsuite.runner.channel import Message
from benchsuite.runner.pool import Pool, RunError, Worker

LEAST_PROFILE_STEPS, MOST_PROFILE_STEPS = 2, 50
# Of its budget, what each process spends on its layers' times.
SAMPLING_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class Setting:
    """Where a run takes place, as opposed to what it does."""

    log: Path
    trace: Path
    device: str | None = None
    model_file: str | None = None
    model_copy: str | None = None
    git_commit: str | None = None
    # When its Slurm job is about to be killed, on the monotonic clock.
    ends_by: float = math.inf


def measure(spec: RunSpec, setting: Setting, pool: Pool, progress: Callable[[str], None] = lambda _: None) -> Result:
    """Whatever the model does, the answer is a result. Raises only `Stopped`."""
    run = _Run(spec, setting, progress)
    started = time.monotonic()
    try:
        run.execute(pool)
    except RunError as error:
        run.fail(error)
    except TimeoutError:
        run.fail(RunError("timeout", f"not done within {run.limit}, while {run.activity}"))
    with suppress(OSError):
        if not run.result.failed and setting.log.stat().st_size == 0:
            setting.log.unlink()
    return replace(run.result, duration_s=time.monotonic() - started, warnings=list(dict.fromkeys(run.warnings)))


class _Run:
    """`result` holds at each moment what is known so far, so that a failure loses none of it."""

    def __init__(self, spec: RunSpec, setting: Setting, progress: Callable[[str], None]) -> None:
        self.result = new_result(spec, "ok")
        self.warnings: list[str] = []
        self.activity = ""
        self.limit = f"{spec.timeout_s:g} s"
        self._spec, self._setting, self._progress = spec, setting, progress
        self._watch = Watch()
        self._profiling = spec.profile != "none"
        self._layers: list[Message] = []

    def _now(self, activity: str) -> None:
        self.activity = activity
        self._progress(activity)

    def _describe_host(self) -> None:
        self.result = replace(self.result, machine=host.describe(self._spec.env, self._setting.git_commit))

    def _learn(self, **facts: Any) -> Machine:
        assert self.result.machine is not None
        machine = replace(self.result.machine, **facts)
        self.result = replace(self.result, machine=machine)
        return machine

    def execute(self, pool: Pool) -> None:
        spec, setting = self._spec, self._setting
        self._now("importing")
        server = pool.server(spec.env)
        self._learn(**server.preload(None if setting.model_file else spec.model, setting.log, self._describe_host))
        deadline = time.monotonic() + spec.timeout_s
        if setting.ends_by < deadline:
            deadline, self.limit = setting.ends_by, "the Slurm job's time limit (--time)"
        processes = []
        for number in range(1, spec.processes + 1):
            with server.worker(setting.log, deadline) as worker:
                processes.append(self._time(worker, f"process {number} of {spec.processes}"))
                if number == spec.processes:
                    self._summarise(processes)
                else:  # Layers that hang must leave the later processes their time.
                    worker.deadline -= (deadline - time.monotonic()) * (1 - 0.5 / spec.processes)
                if self._profiling and number == spec.processes:
                    with self._optional("There is no profile"):
                        self._profile(worker, median(processes[-1]["measured_ms"]))
                if self._profiling:
                    with self._optional(f"Profiling ended in process {number}"):
                        self._sample_layers(worker, median(processes[0]["measured_ms"]))

    def _time(self, worker: Worker, process: str) -> Message:
        spec, setting = self._spec, self._setting
        self._now(f"building in {process}")
        self._learn(**worker.ask("open", spec=asdict(spec), device=setting.device or spec.device))
        built = worker.ask("build", file=setting.model_file, copy=setting.model_copy)
        machine = self._learn(**built["machine"])
        self.result = replace(self.result, **built["used"])
        self.warnings += built["warnings"]
        self._now(f"timing in {process}")
        self._watch.start()
        timed = worker.ask("time")
        self._watch.stop(timed["cpu_s"])
        if spec.device_type == "cuda" and machine.device_uuid:
            self.warnings += nvidia.gpu_warnings(machine.device_uuid)
        return timed | {"build_ms": built["build_ms"]}

    def _summarise(self, processes: list[Message]) -> None:
        timing = summary.timing(processes, self._spec.batch_size)
        self.result = replace(self.result, timing=timing, memory=summary.memory(processes))
        self.warnings += summary.warnings(processes) + self._watch.warnings()
        machine = self._learn()
        if machine.threads and machine.threads > (cores := host.usable_cores()):
            self.warnings.append(f"{machine.threads} threads share {cores:g} cores. Use fewer --threads.")
        if machine.slurm:
            later = host.slurm_job()
            if machine.slurm.shared_node or (later and later.shared_node):
                self._learn(slurm=replace(machine.slurm, shared_node=True))
                self.warnings.append("Other jobs shared the node. Use --exclusive for steadier figures.")

    @contextmanager
    def _optional(self, loss: str) -> Iterator[None]:
        """The clean figures stand even if profiling fails: its passes need more memory and time than a step."""
        try:
            yield
        except (RunError, TimeoutError) as error:
            cause = str(error) or f"not done within {self.limit}"
            self.warnings.append(f"{loss}: {cause} (log: {self._setting.log})")
            self._profiling = False

    def _profiled_steps(self, step_ms: float, share_of_budget: float) -> int:
        spec = self._spec
        affordable = int(1000 * share_of_budget * spec.budget_s / step_ms)
        return min(max(affordable, LEAST_PROFILE_STEPS), MOST_PROFILE_STEPS, spec.steps or MOST_PROFILE_STEPS)

    def _sample_layers(self, worker: Worker, step_ms: float) -> None:
        """Last of all, since the heap cannot be let go again."""
        self._now("sampling layers")
        if not heap.is_chosen(self._spec.env):
            worker.ask("hold_heap")
        steps = self._profiled_steps(step_ms, SAMPLING_SHARE)
        worker.ask("sample_layers", steps=steps)
        self._layers.append(worker.ask("layers")["layers"])
        self.result = replace(self.result, layer_samples=summary.layer_samples(self._layers, steps))

    def _profile(self, worker: Worker, step_ms: float) -> None:
        self._now("profiling")
        trace = self._setting.trace if self._spec.profile == "operators" else None
        # Each profiled step comes with a clean one, and together they get about one budget.
        reply = worker.ask("profile", steps=self._profiled_steps(step_ms, 0.5), trace_file=trace and str(trace))
        profile = msgspec.convert(reply["profile"], ProfileRecord)
        self.result = replace(self.result, profile=profile, trace_file=trace.name if trace else None)

    def fail(self, error: RunError) -> None:
        log = "" if error.status == "unsupported" else f" (log: {self._setting.log})"
        self.result = replace(self.result, status=error.status, error=f"{error}{log}")
        if log:
            with suppress(OSError), self._setting.log.open("a") as output:
                output.write(f"{error.status}: {error}\n")
