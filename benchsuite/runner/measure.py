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

from benchsuite.machine import host, libraries, nvidia, processor
from benchsuite.machine.disturbance import Watch
from benchsuite.machine.finding import warnings_in
from benchsuite.results.modes import Accuracy, Stress
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import LayerSamples, Machine, Result
from benchsuite.results.spec import RunSpec, asks_for_cuda_graphs
from benchsuite.results.store import new_result
from benchsuite.runner import batch_search, gpu_use, heap, stress, summary
from benchsuite.runner.channel import Message
from benchsuite.runner.loop import LEAST_STEPS, LEAST_WARMUP_STEPS
from benchsuite.runner.pool import Pool, RunError, Server, Worker

LEAST_PROFILE_STEPS, MOST_PROFILE_STEPS = 2, 50
# Of its budget, what each process spends on its layers' times.
SAMPLING_SHARE = 0.25
# Of the free memory, what the search for a batch size may use. The rest is for the profile, and for the machine.
HOST_SHARE = 0.9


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
    # The layers' samples, without a profile.
    samples_only: bool = False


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
        self._samples: dict[str, list[Message]] = {"layers": [], "operators": []}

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
        deadline = time.monotonic() + spec.timeout_s + (spec.stress_s or 0)
        if setting.ends_by < deadline:
            deadline, self.limit = setting.ends_by, "the Slurm job's time limit (--time)"
        if spec.auto_batch:
            self._find_batch_size(server, deadline)
        processes = []
        for number in range(1, spec.processes + 1):
            with server.worker(setting.log, deadline) as worker:
                processes.append(self._time(worker, f"process {number} of {spec.processes}"))
                if number == spec.processes:
                    self._summarise(processes)
                    self._stress(worker)
                else:  # Layers that hang must leave the later processes their time.
                    worker.deadline -= (deadline - time.monotonic()) * (1 - 0.5 / spec.processes)
                if self._profiling and number == spec.processes and not setting.samples_only:
                    with self._optional("There is no profile"):
                        self._profile(worker, median(processes[-1]["measured_ms"]))
                if self._profiling:
                    with self._optional(f"Profiling ended in process {number}"):
                        self._sample(worker, median(processes[0]["measured_ms"]))
        if spec.accuracy:  # Last, or it would fill the compiler's cache before the compiling is timed.
            with server.worker(setting.log, deadline) as worker:
                self._check_accuracy(worker)

    def _open(self, worker: Worker, spec: RunSpec) -> None:
        self._learn(**worker.ask("open", spec=asdict(spec), device=self._setting.device or spec.device))

    def _with_model(self, worker: Worker, action: str) -> Message:
        return worker.ask(action, file=self._setting.model_file, copy=self._setting.model_copy)

    def _find_batch_size(self, server: Server, deadline: float) -> None:
        spec, ceilings = self._spec, []
        host_bytes = int(HOST_SHARE * host.free_memory_bytes())

        def trial(size: int) -> float:
            self._now(f"trying a batch of {size:,}")
            with server.worker(self._setting.log, deadline) as worker:
                self._open(worker, replace(spec, batch_size=size))
                ceilings.append(worker.ask("limit_memory", host_bytes=host_bytes)["memory_bytes"])
                self._with_model(worker, "build")
                # The second step is the first with the optimizer's state.
                return float(worker.ask("step", steps=2)["measured_ms"][-1])

        def longest_step_ms() -> float:
            """The run itself is to take at most half of the time that is left."""
            each = (spec.warmup or LEAST_WARMUP_STEPS) + (spec.steps or LEAST_STEPS) + LEAST_PROFILE_STEPS
            steps = spec.processes * each + 2 * LEAST_PROFILE_STEPS + 4
            return 1000 * (deadline - (spec.stress_s or 0) - time.monotonic()) / 2 / steps

        found, error = batch_search.search(trial, spec.batch_size, longest_step_ms)
        self._spec = replace(spec, batch_size=found.fitted[-1])
        self.result = replace(self.result, spec=self._spec, batch_search=replace(found, memory_bytes=ceilings[0]))
        if found.limit == "time":
            self.warnings.append(f"A larger batch may fit, but would not be done within {self.limit}.")
        elif found.limit == "error":
            self.warnings.append(f"A batch of {found.too_large[0]:,} failed, perhaps not for lack of memory: {error}")

    def _time(self, worker: Worker, process: str) -> Message:
        self._now(f"building in {process}")
        self._open(worker, self._spec)
        built = self._with_model(worker, "build")
        machine = self._learn(**built["machine"])
        self.result = replace(self.result, **built["used"])
        self.warnings += built["warnings"]
        self._now(f"timing in {process}")
        gpu = machine.device_uuid if self._spec.device_type == "cuda" else None
        self._watch.start()
        timed = gpu_use.time_with_sensors(worker.ask, gpu) if gpu else worker.ask("time")
        self._watch.stop(timed["cpu_s"])
        if gpu:
            self.warnings += warnings_in(nvidia.at_work(gpu))
        return timed | {"build_ms": built["build_ms"]}

    def _stress(self, worker: Worker) -> None:
        if self._spec.stress_s:
            self._now("under stress")
            record = msgspec.convert(worker.ask("stress", seconds=self._spec.stress_s)["stress"], Stress)
            self.result = replace(self.result, stress=record)
            self.warnings += stress.warnings(record)

    def _check_accuracy(self, worker: Worker) -> None:
        self._now("checking accuracy")
        self._open(worker, self._spec)
        accuracy = msgspec.convert(self._with_model(worker, "check_accuracy")["accuracy"], Accuracy)
        self.result = replace(self.result, accuracy=accuracy)
        if not accuracy.passed:
            raise RunError("failed", f"fail_accuracy: {accuracy.summary}")
        if accuracy.unjudged > accuracy.judged:
            self.warnings.append("The accuracy check says little: rounding alone may move most tensors by over half.")

    def _summarise(self, processes: list[Message]) -> None:
        timing = summary.timing(processes, self._spec.batch_size)
        self.result = replace(
            self.result, timing=timing, memory=summary.memory(processes), compilation=summary.compilation(processes)
        )
        machine = self._learn()
        findings = [*self._watch.findings(), processor.governor(), processor.threads(machine.threads or 1)]
        if "readings" in processes[0]:
            use = gpu_use.from_sensors(processes, self._spec.batch_size)
            self.result = replace(self.result, gpu=use)
            findings += nvidia.throttling(use.throttled_by or ())
            graphs_asked_for = asks_for_cuda_graphs(self._spec.backend, self._spec.compile_mode)
            if graphs_asked_for and any(process["graph_pool_bytes"] is None for process in processes):
                self.warnings.append(f"No CUDA graph was replayed. torch's reason may be in {self._setting.log}.")
        # With --env PYTHONPATH the workers may have other libraries than this process sees.
        findings += libraries.conflicts() if "PYTHONPATH" not in self._spec.env else []
        self.warnings += summary.warnings(processes) + warnings_in(findings)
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

    def _sample(self, worker: Worker, step_ms: float) -> None:
        """Last of all, since the heap cannot be let go again."""
        spec = self._spec
        self._now("sampling layers")
        if not heap.is_chosen(spec.env):
            worker.ask("hold_heap")
        steps = self._profiled_steps(step_ms, SAMPLING_SHARE)

        def sampled(of: str) -> LayerSamples | None:
            worker.ask("sample", of=of, steps=steps)
            typical = worker.ask("typical", of=of)
            self._samples[of].append(typical["times"])
            self.warnings += typical["warnings"]
            return summary.layer_samples(self._samples[of], steps)

        self.result = replace(self.result, layer_samples=sampled("layers"))
        if spec.compile or spec.profile == "operators":
            self.result = replace(self.result, operator_samples=sampled("operators"))

    def _profile(self, worker: Worker, step_ms: float) -> None:
        self._now("profiling")
        trace = self._setting.trace if self._spec.profile == "operators" else None
        # Each profiled step comes with a clean one, and together they get about one budget.
        reply = worker.ask("profile", steps=self._profiled_steps(step_ms, 0.5), trace_file=trace and str(trace))
        profile = msgspec.convert(reply["profile"], ProfileRecord)
        self.result = replace(self.result, profile=profile, trace_file=trace.name if trace else None)
        self.warnings += reply["warnings"]
        if (use := self.result.gpu) and (timing := self.result.timing):
            self.result = replace(self.result, gpu=gpu_use.with_profile(use, profile, timing.median_ms))

    def fail(self, error: RunError) -> None:
        log = "" if error.status == "unsupported" else f" (log: {self._setting.log})"
        # The speed of a run that then gave a wrong answer, or broke under stress, is no figure to keep.
        unmeasured: Message = dict.fromkeys(["timing", "memory", "gpu", "profile", "layer_samples", "operator_samples"])
        self.result = replace(self.result, status=error.status, error=f"{error}{log}", **unmeasured)
        if log:
            with suppress(OSError), self._setting.log.open("a") as output:
                output.write(f"{error.status}: {error}\n")
