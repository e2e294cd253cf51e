"""One run: clean timing in several processes, one after another, and then the profile."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from benchsuite.machine import host, libraries, nvidia, processor
from benchsuite.machine.disturbance import Watch
from benchsuite.machine.finding import warnings_in
from benchsuite.machine.sensors import Readings
from benchsuite.results.result import LayerSamples, Machine, Result
from benchsuite.results.spec import RunSpec
from benchsuite.results.store import new_result
from benchsuite.results.warnings import Code, RunWarning, as_fields
from benchsuite.runner import messages
from benchsuite.runner.launch import batch_search, gpu_use, summary
from benchsuite.runner.launch.pool import Pool, RunError, Server, Worker
from benchsuite.runner.loop import LEAST_STEPS, LEAST_WARMUP_STEPS
from benchsuite.runner.worker import heap, stress

LEAST_PROFILE_STEPS, MOST_PROFILE_STEPS = 2, 50
# Of its budget, what each process spends on its layers' times.
SAMPLING_SHARE = 0.25
# Of the free memory, what the search for a batch size may use. The rest is for the profile, and for the machine.
HOST_SHARE = 0.9
MEASUREMENTS = ("timing", "memory", "gpu", "profile", "layer_samples", "operator_samples")


@dataclass(frozen=True, kw_only=True)
class RunContext:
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


def measure(spec: RunSpec, context: RunContext, pool: Pool, progress: Callable[[str], None] = lambda _: None) -> Result:
    """Whatever the model does, the answer is a result. Raises only `Stopped`."""
    run = _Run(spec, context, progress)
    started = time.monotonic()
    try:
        run.execute(pool)
    except RunError as error:
        run.fail(error)
    except TimeoutError:
        run.fail(RunError("timeout", f"not done within {run.limit}, while {run.activity}"))
    with suppress(OSError):
        if not run.result.failed and context.log.stat().st_size == 0:
            context.log.unlink()
    return replace(run.result, duration_s=time.monotonic() - started, **as_fields(run.warnings))


class _Run:
    """`result` holds at each moment what is known so far, so that a failure loses none of it."""

    def __init__(self, spec: RunSpec, context: RunContext, progress: Callable[[str], None]) -> None:
        self.result = new_result(spec, "ok")
        self.warnings: list[RunWarning] = []
        self.activity = ""
        self.limit = f"{spec.timeout_s:g} s"
        self._spec, self._context, self._progress = spec, context, progress
        self._watch = Watch()
        self._profiling = spec.profile != "none"
        self._samples: dict[messages.Parts, list[messages.PartTimes]] = {"layers": [], "operators": []}
        self._readings: list[Readings] = []

    def _now(self, activity: str) -> None:
        self.activity = activity
        self._progress(activity)

    def _describe_host(self) -> None:
        self.result = replace(self.result, machine=host.describe(self._spec.env, self._context.git_commit))

    def _learn(self, **facts: Any) -> Machine:
        self.result = summary.with_machine(self.result, **facts)
        assert self.result.machine is not None
        return self.result.machine

    def _warn(self, code: Code, text: str) -> None:
        self.warnings.append(RunWarning(code, text))

    def execute(self, pool: Pool) -> None:
        spec, context = self._spec, self._context
        self._now("importing")
        server = pool.server(spec.env)
        self._learn(
            **vars(server.preload(None if context.model_file else spec.model, context.log, self._describe_host))
        )
        deadline = time.monotonic() + spec.timeout_s + (spec.stress_s or 0)
        if context.ends_by < deadline:
            deadline, self.limit = context.ends_by, "the Slurm job's time limit (--time)"
        if spec.auto_batch:
            self._find_batch_size(server, deadline)
        processes = []
        for number in range(1, spec.processes + 1):
            with server.worker(context.log, deadline) as worker:
                processes.append(self._time(worker, f"process {number} of {spec.processes}"))
                if number == spec.processes:
                    self._summarise(processes)
                    self._stress(worker)
                else:  # Layers that hang must leave the later processes their time.
                    worker.deadline -= (deadline - time.monotonic()) * (1 - 0.5 / spec.processes)
                if self._profiling and number == spec.processes and not context.samples_only:
                    with self._optional("There is no profile"):
                        self._profile(worker, median(processes[-1].measured_ms))
                if self._profiling:
                    with self._optional(f"Profiling ended in process {number}"):
                        self._sample(worker, median(processes[0].measured_ms))
        if spec.accuracy:  # Last, or it would fill the compiler's cache before the compiling is timed.
            with server.worker(context.log, deadline) as worker:
                self._check_accuracy(worker)

    def _open(self, worker: Worker, spec: RunSpec) -> None:
        context = self._context
        request = messages.Open(spec, context.device or spec.device, context.model_file, context.model_copy)
        self._learn(**vars(worker.ask(request)))

    def _find_batch_size(self, server: Server, deadline: float) -> None:
        spec, ceilings = self._spec, []
        host_bytes = int(HOST_SHARE * host.free_memory_bytes())

        def trial(size: int) -> float:
            self._now(f"trying a batch of {size:,}")
            with server.worker(self._context.log, deadline) as worker:
                self._open(worker, replace(spec, batch_size=size))
                ceilings.append(worker.ask(messages.LimitMemory(host_bytes)))
                worker.ask(messages.Build())
                # The second step is the first with the optimizer's state.
                return worker.ask(messages.RunSteps(2))[-1]

        def longest_step_ms() -> float:
            """The run itself is to take at most half of the time that is left."""
            each = (spec.warmup or LEAST_WARMUP_STEPS) + (spec.steps or LEAST_STEPS) + LEAST_PROFILE_STEPS
            steps = spec.processes * each + 2 * LEAST_PROFILE_STEPS + 4
            return 1000 * (deadline - (spec.stress_s or 0) - time.monotonic()) / 2 / steps

        found, error = batch_search.search(trial, spec.batch_size, longest_step_ms)
        self._spec = replace(spec, batch_size=found.fitted[-1])
        self.result = replace(self.result, spec=self._spec, batch_search=replace(found, memory_bytes=ceilings[0]))
        if found.limit == "time":
            self._warn("batch_search", f"A larger batch may fit, but would not be done within {self.limit}.")
        elif found.limit == "error":
            size = found.too_large[0]
            self._warn("batch_search", f"A batch of {size:,} failed, perhaps not for lack of memory: {error}")

    def _time(self, worker: Worker, process: str) -> messages.Timed:
        self._now(f"building in {process}")
        self._open(worker, self._spec)
        built = worker.ask(messages.Build())
        self.result = summary.with_build(self.result, built)
        self.warnings += built.warnings
        self._now(f"timing in {process}")
        gpu = self._learn().device_uuid if self._spec.device_type == "cuda" else None
        self._watch.start()
        timed, readings = gpu_use.time_with_sensors(worker.ask, gpu) if gpu else (worker.ask(messages.Time()), None)
        self._watch.stop(timed.cpu_s)
        if gpu and readings is not None:
            self._readings.append(readings)
            self.warnings += warnings_in(nvidia.at_work(gpu))
        return timed

    def _stress(self, worker: Worker) -> None:
        if self._spec.stress_s:
            self._now("under stress")
            record = worker.ask(messages.RunStress(self._spec.stress_s))
            self.result = replace(self.result, stress=record)
            self.warnings += stress.warnings(record)

    def _check_accuracy(self, worker: Worker) -> None:
        self._now("checking accuracy")
        self._open(worker, self._spec)
        accuracy = worker.ask(messages.CheckAccuracy())
        self.result = replace(self.result, accuracy=accuracy)
        if not accuracy.passed:
            raise RunError("failed", f"fail_accuracy: {accuracy.summary}")
        if accuracy.unjudged > accuracy.judged:
            self._warn("accuracy", "The accuracy check is weak: rounding alone can change most tensors by over 50%.")

    def _summarise(self, processes: list[messages.Timed]) -> None:
        timing = summary.timing(processes, self._spec)
        self.result = replace(
            self.result, timing=timing, memory=summary.memory(processes), compilation=summary.compilation(processes)
        )
        machine = self._learn()
        findings = [*self._watch.findings(), processor.governor(), processor.threads(machine.threads or 1)]
        if self._readings:
            use = gpu_use.from_sensors(processes, self._readings, self._spec.batch_size)
            self.result = replace(self.result, gpu=use)
            findings += nvidia.throttling(use.throttled_by or ())
        # With --env PYTHONPATH the workers may have other libraries than this process sees.
        findings += libraries.conflicts() if "PYTHONPATH" not in self._spec.env else []
        self.warnings += [*summary.warnings(processes), *warnings_in(findings)]
        if machine.slurm:
            later = host.slurm_job()
            if machine.slurm.shared_node or (later and later.shared_node):
                self._learn(slurm=replace(machine.slurm, shared_node=True))
                self._warn("shared_node", "Other jobs shared the node. Use --exclusive for steadier times.")

    @contextmanager
    def _optional(self, loss: str) -> Iterator[None]:
        """The clean figures stand even if profiling fails: its passes need more memory and time than a step."""
        try:
            yield
        except (RunError, TimeoutError) as error:
            cause = str(error) or f"not done within {self.limit}"
            self._warn("incomplete_profile", f"{loss}: {cause} (log: {self._context.log})")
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
            worker.ask(messages.HoldHeap())
        steps = self._profiled_steps(step_ms, SAMPLING_SHARE)

        def sampled(parts: messages.Parts) -> LayerSamples | None:
            worker.ask(messages.Sample(parts, steps))
            times, warnings = worker.ask(messages.TypicalTimes(parts))
            self._samples[parts].append(times)
            self.warnings += warnings
            return summary.layer_samples(self._samples[parts], steps)

        self.result = replace(self.result, layer_samples=sampled("layers"))
        if spec.compile or spec.profile == "operators":
            self.result = replace(self.result, operator_samples=sampled("operators"))

    def _profile(self, worker: Worker, step_ms: float) -> None:
        self._now("profiling")
        trace = self._context.trace if self._spec.profile == "operators" else None
        # Each profiled step comes with a clean one, and together they get about one budget.
        request = messages.MakeProfile(self._profiled_steps(step_ms, 0.5), str(trace) if trace else None)
        profile, warnings = worker.ask(request)
        trace_file = trace.name if trace and profile.outside_operators is not None else None
        self.result = replace(self.result, profile=profile, trace_file=trace_file)
        self.warnings += warnings
        if (use := self.result.gpu) and (timing := self.result.timing):
            self.result = replace(self.result, gpu=gpu_use.with_profile(use, profile, timing.median_ms))

    def fail(self, error: RunError) -> None:
        log = "" if error.status == "unsupported" else f" (log: {self._context.log})"
        # The speed of a run that then gave a wrong answer, or broke under stress, is no figure to keep.
        unmeasured: dict[str, Any] = dict.fromkeys(MEASUREMENTS)
        self.result = replace(self.result, status=error.status, error=f"{error}{log}", **unmeasured)
        if log:
            with suppress(OSError), self._context.log.open("a") as output:
                output.write(f"{error.status}: {error}\n")
