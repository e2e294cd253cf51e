"""One run: clean timing in several processes, one after another, and then the profile."""

import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from benchsuite.errors import one_line
from benchsuite.machine import host, libraries, nvidia, processor
from benchsuite.machine.disturbance import Watch
from benchsuite.machine.finding import warnings_in
from benchsuite.machine.sensors import Readings
from benchsuite.results.masked import remember_secrets
from benchsuite.results.result import LayerSamples, Machine, Probes, Result
from benchsuite.results.spec import COLLECTIVES, EXPORTERS, RunSpec, hides_layers
from benchsuite.results.store import new_result
from benchsuite.results.warnings import Code, RunWarning, as_fields
from benchsuite.runner import messages
from benchsuite.runner.launch import batch_search, gpu_use, logs, script_steps, summary
from benchsuite.runner.launch.pool import Pool, RunError, Server, Stopped
from benchsuite.runner.launch.ranks.group import AnyWorker, RankGroup, sandbox_for, worker_for
from benchsuite.runner.loop import LEAST_STEPS, LEAST_WARMUP_STEPS
from benchsuite.runner.worker import heap, stress

LEAST_PROFILE_STEPS, MOST_PROFILE_STEPS = 2, 50
# The share of its budget that each process spends on timing the layers.
SAMPLING_SHARE = 0.25
# The share of its budget that each process spends on more steps, with probes between them.
PROBING_SHARE = 0.2
# Probes would see only a few moments of a longer step.
LONGEST_PROBED_STEP_MS = 250.0
# The share of free memory that the batch size search may use. The rest is for the profile and the system.
HOST_SHARE = 0.9
# The lines of a script are looked for if this share of its step is outside its layers, its loader and its optimizer.
UNATTRIBUTED_SHARE = 0.05
# The least steps in which a process divides each rank's time, unless --steps is lower.
LEAST_RANK_STEPS = 5
MEASUREMENTS = (
    "timing",
    "memory",
    "gpu",
    "profile",
    "layer_samples",
    "operator_samples",
    "probes",
    "distributed",
    "collectives",
)


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """Where a run takes place. `RunSpec` says what it does."""

    log: Path
    trace: Path
    device: str | None = None
    model_file: str | None = None
    model_copy: str | None = None
    working_folder: str | None = None
    git_commit: str | None = None
    # The time.monotonic() just before Slurm kills the job.
    ends_by: float = math.inf
    # Record `layer_samples`, but no profile.
    samples_only: bool = False


def measure(spec: RunSpec, context: RunContext, pool: Pool, progress: Callable[[str], None] = lambda _: None) -> Result:
    """Always returns a result, even if the model fails. Raises only `Stopped`."""
    remember_secrets(spec)
    run = _Run(spec, context, progress)
    started = time.monotonic()
    try:
        run.execute(pool)
    except RunError as error:
        run.fail(error)
    except TimeoutError as error:
        run.fail(RunError("timeout", f"not done within {run.limit}, while {run.activity}{_where(error)}"))
    except Stopped:
        raise
    except Exception as error:
        logs.append(context.log, traceback.format_exc())
        run.fail(RunError("failed", f"benchsuite failed while {run.activity}: {one_line(error)}"))
    if run.runs_own_code and not run.result.failed and (refusal := logs.refused_write(context.log)):
        run.warnings.append(RunWarning("writes", refusal))
    for file in [context.trace] if run.result.failed else [context.trace, context.log]:
        with suppress(OSError):
            if file.stat().st_size == 0:
                file.unlink()
    return replace(run.result, duration_s=time.monotonic() - started, **as_fields(run.warnings))


def _where(error: TimeoutError) -> str:
    """Ranks say which of them the others waited for."""
    return f": {error}" if error.args else ""


class _Run:
    """`result` is updated as the run proceeds, so a failure loses nothing that is already known."""

    def __init__(self, spec: RunSpec, context: RunContext, progress: Callable[[str], None]) -> None:
        self.result = new_result(spec, "ok")
        self.warnings: list[RunWarning] = []
        self.activity = ""
        self.runs_own_code = spec.kind == "script" or bool(context.model_file)
        self.limit = f"{spec.timeout_s:g} s"
        self._spec, self._context, self._progress = spec, context, progress
        self._seen: messages.Seen | None = None
        self._forget_processes()

    def _forget_processes(self) -> None:
        self.warnings.clear()
        self._watch = Watch()
        self._profiling = self._spec.profile != "none"
        self._samples: dict[messages.Parts, list[messages.PartTimes]] = {"layers": [], "operators": []}
        self._readings: list[Readings] = []
        self._probes: list[tuple[float, dict[str, float]]] = []
        self._rank_steps: list[list[messages.RankSteps]] = []
        self._collectives: list[list[tuple[str, int, float]]] = []

    def _begin(self, activity: str) -> None:
        self.activity = activity
        self._progress(activity)

    def _describe_host(self) -> None:
        self.result = replace(self.result, machine=host.describe(self._spec.env, self._context.git_commit))

    def _update_machine(self, **facts: Any) -> Machine:
        self.result = summary.with_machine(self.result, **facts)
        assert self.result.machine is not None
        return self.result.machine

    def _warn(self, code: Code, text: str) -> None:
        self.warnings.append(RunWarning(code, text))

    def execute(self, pool: Pool) -> None:
        spec, context = self._spec, self._context
        self._begin("importing")
        first = pool.server(spec.env, for_script=spec.kind == "script")
        self._update_machine(**vars(first.preload(context.log, self._describe_host)))
        server = first if self.runs_own_code else first.for_model(spec.model, context.log)
        deadline = time.monotonic() + spec.timeout_s + (spec.stress_s or 0)
        if context.ends_by < deadline:
            deadline, self.limit = context.ends_by, "the Slurm job's time limit (--time)"
        if spec.auto_batch:
            self._find_batch_size(server, deadline)
        if spec.backend in EXPORTERS:  # In a process of its own, whose memory does not count.
            self._begin("exporting")
            with self._worker(server, deadline) as worker:
                self._open(worker, self._spec)
                worker.ask(messages.Build())
        try:
            self._measure(server, deadline)
        except RunError as error:
            if error.script_steps is None:
                raise
            early = self._seen.early_batches if self._seen else 0
            self._spec = script_steps.fitted(spec, error.script_steps, early, MOST_PROFILE_STEPS)
            self._forget_processes()
            self._warn("script", f"The script has only {error.script_steps:,} steps. More would give steadier times.")
            self._measure(server, deadline)
        if spec.accuracy:  # This is last, or it would fill the compiler's cache before compiling is timed.
            with self._worker(server, deadline) as worker:
                self._check_accuracy(worker)

    def _measure(self, server: Server, deadline: float) -> None:
        spec, context, processes = self._spec, self._context, []
        for number in range(1, spec.processes + 1):
            with self._worker(server, deadline) as worker:
                processes.append(self._time(worker, f"process {number} of {spec.processes}"))
                if isinstance(worker, RankGroup):
                    self._look_at_ranks(worker, median(processes[-1].measured_ms))
                if number == spec.processes:
                    self._summarise(processes)
                    self._stress(worker)
                else:  # If timing the layers hangs, the later processes must still have time.
                    worker.deadline -= (deadline - time.monotonic()) * (1 - 0.5 / spec.processes)
                if self._profiling and number == spec.processes and not context.samples_only:
                    with self._optional("There is no profile"):
                        self._profile(worker, median(processes[-1].measured_ms))
                if self._profiling:
                    with self._optional(f"Profiling ended in process {number}"):
                        self._sample(worker, median(processes[0].measured_ms))
        if self.result.script and self._profiling and not context.samples_only:
            self._explain(server, deadline, processes)

    def _explain(self, server: Server, deadline: float, processes: list[messages.Timed]) -> None:
        """In one more process, which repeats the steps that were measured. A slow step may come only once."""
        script, profile, first = self.result.script, self.result.profile, processes[0]
        outside_ms = profile and (profile.unattributed_ms if profile.device == "cpu" else profile.host_outside_ms)
        wants_lines = profile and (outside_ms or 0) > UNATTRIBUTED_SHARE * profile.step_ms
        if not (script and ((is_uneven := script_steps.has_slow_steps(processes)) or wants_lines)):
            return
        self._begin("looking at the script's stack")
        self._seen = None
        starting = self._worker(server, deadline)
        with self._optional("The script's lines are not known"), starting as worker:
            self._open(worker, self._spec)
            worker.ask(messages.Build())
            if is_uneven:
                causes = worker.ask(messages.ExplainSlowSteps(first.first_step, len(first.measured_ms)))
                self.result = replace(self.result, script=replace(script, slow_steps=causes))
            else:
                worker.ask(messages.WarmUp())
            if profile and wants_lines:
                seconds = math.inf if self._spec.ranks else self._spec.budget_s / 2  # Ranks must stop together.
                lines = worker.ask(messages.FindLines(2 * profile.steps, seconds))
                self.result = replace(self.result, profile=replace(profile, unattributed_lines=lines))

    def _worker(self, server: Server, deadline: float) -> AbstractContextManager[AnyWorker]:
        spec, context = self._spec, self._context
        traces = [context.trace] if spec.profile == "operators" else []
        sandbox = sandbox_for(spec, context.log, *traces) if self.runs_own_code else None
        return worker_for(spec, server, context.log, deadline, sandbox)

    def _open(self, worker: AnyWorker, spec: RunSpec) -> None:
        context = self._context
        files = context.model_file, context.model_copy
        request = messages.Open(spec, context.device or spec.device, *files, working_folder=context.working_folder)
        identity = worker.ask(request)
        if not self.result.timing:  # A script may have chosen another GPU.
            self._update_machine(**vars(identity))

    def _find_batch_size(self, server: Server, deadline: float) -> None:
        spec, memory_limits = self._spec, []
        host_bytes = int(HOST_SHARE * host.free_memory_bytes())

        def trial(size: int) -> float:
            self._begin(f"trying a batch of {size:,}")
            with self._worker(server, deadline) as worker:
                self._open(worker, replace(spec, batch_size=size))
                memory_limits.append(worker.ask(messages.LimitMemory(host_bytes)))
                worker.ask(messages.Build())
                # The second step is the first with the optimizer's state.
                return worker.ask(messages.RunSteps(2))[-1]

        def longest_step_ms() -> float:
            """The run itself should take at most half of the time that is left."""
            each = (spec.warmup or LEAST_WARMUP_STEPS) + (spec.steps or LEAST_STEPS) + LEAST_PROFILE_STEPS
            steps = spec.processes * each + 2 * LEAST_PROFILE_STEPS + 4
            return 1000 * (deadline - (spec.stress_s or 0) - time.monotonic()) / 2 / steps

        found, error = batch_search.search(
            trial, spec.batch_size or 1, longest_step_ms, on_host=spec.device_type == "cpu"
        )
        self._spec = replace(spec, batch_size=found.fitted[-1])
        self.result = replace(self.result, spec=self._spec, batch_search=replace(found, memory_bytes=memory_limits[0]))
        if found.limit == "time":
            self._warn("batch_search", f"A larger batch may fit, but would not finish within {self.limit}.")
        elif found.limit == "host_memory":
            text = "The host ran out of memory, and the device may hold a larger batch. In a Slurm job, raise --mem."
            self._warn("batch_search", text)
        elif found.limit == "error":
            size = found.too_large[0]
            self._warn("batch_search", f"A batch of {size:,} failed, perhaps not for lack of memory: {error}")

    def _time(self, worker: AnyWorker, process: str) -> messages.Timed:
        self._begin(f"building in {process}")
        self._open(worker, self._spec)
        self._built = built = worker.ask(messages.Build())
        self.result = summary.with_build(self.result, built)
        self.warnings += built.warnings
        self._seen = built.script
        self._begin(f"timing in {process}")
        gpu = self._update_machine().device_uuid if self.result.spec.device_type == "cuda" else None
        self._watch.start()
        timed, readings = gpu_use.time_with_sensors(worker.ask, gpu) if gpu else (worker.ask(messages.Time()), None)
        self._watch.stop(timed.cpu_s)
        if timed.script:
            self.result = summary.with_labels(self.result, timed.script)
        if gpu and readings is not None:
            self._readings.append(readings)
            self.warnings += warnings_in(nvidia.at_work(gpu))
        return timed

    def _look_at_ranks(self, group: RankGroup, step_ms: float) -> None:
        if self._spec.model == COLLECTIVES:
            self._begin("timing the collectives")
            self._collectives.append(group.ask(messages.TimeCollectives(self._spec.budget_s)))
            return
        self._begin("timing each rank")
        steps = max(self._profiled_steps(step_ms, 1.0), min(LEAST_RANK_STEPS, self._spec.steps or LEAST_RANK_STEPS))
        group.send(request := messages.SampleRank(steps))
        replies = group.replies_to(request)
        if failure := next((reply.failure for reply in replies if reply.failure), None):
            self._warn("not_measured", f"The ranks' steps could not be divided in each process. {failure}")
        else:
            self._rank_steps.append(replies)

    def _summarise_ranks(self, processes: list[messages.Timed]) -> None:
        if not (found := summary.distributed(processes, self._built)):
            return
        from benchsuite.runner.launch.ranks.straggler import limits, with_split  # It imports numpy.

        if self._rank_steps:
            found = with_split(found, self._rank_steps)
            self.warnings += (RunWarning("not_measured", text) for text in limits(self._rank_steps))
        collectives = list(summary.collectives(self._collectives, len(found.ranks)))
        self.result = replace(self.result, distributed=found, collectives=collectives or None)

    def _stress(self, worker: AnyWorker) -> None:
        if self._spec.stress_s:
            self._begin("running the stress test")
            record = worker.ask(messages.RunStress(self._spec.stress_s))
            self.result = replace(self.result, stress=record)
            self.warnings += stress.warnings(record)

    def _check_accuracy(self, worker: AnyWorker) -> None:
        self._begin("checking accuracy")
        self._open(worker, self._spec)
        accuracy = worker.ask(messages.CheckAccuracy())
        self.result = replace(self.result, accuracy=accuracy)
        if not accuracy.passed:
            raise RunError("failed", f"fail_accuracy: {accuracy.summary}")
        if accuracy.unjudged > accuracy.judged:
            self._warn("accuracy", "The accuracy check is weak: rounding alone can change most tensors by over 50%.")

    def _summarise(self, processes: list[messages.Timed]) -> None:
        timing = summary.timing(processes, self.result.spec)
        self.result = replace(
            self.result, timing=timing, memory=summary.memory(processes), compilation=summary.compilation(processes)
        )
        self.result = replace(self.result, supplied=processes[0].supplied)
        self._summarise_ranks(processes)
        machine = self._update_machine()
        threads = processor.threads(machine.threads or 1, self._spec.ranks_per_node)
        findings = [*self._watch.findings(), processor.governor(), threads]
        if self._readings:
            use = gpu_use.from_sensors(processes, self._readings, self.result.spec.batch_size)
            self.result = replace(self.result, gpu=use)
            findings += nvidia.throttling(use.throttled_by or ())
        # With --env PYTHONPATH the workers may have other libraries than this process sees.
        findings += libraries.conflicts() if "PYTHONPATH" not in self._spec.env else []
        self.warnings += [*summary.warnings(processes), *warnings_in(findings)]
        self.warnings += script_steps.warnings(timing) if self.result.script else ()
        if machine.slurm:
            later = host.slurm_job()
            if machine.slurm.shared_node or (later and later.shared_node):
                self._update_machine(slurm=replace(machine.slurm, shared_node=True))
                self._warn("shared_node", "Other jobs shared the node. Use --exclusive for steadier times.")

    @contextmanager
    def _optional(self, consequence: str) -> Iterator[None]:
        """Keep the timing if profiling fails. The profiler's passes need more memory and time than a clean step."""
        try:
            yield
        except Stopped:
            raise
        except Exception as error:
            if isinstance(error, RunError) and error.script_steps and self._seen and self._spec.steps is None:
                raise  # The run starts again with fewer steps.
            cause = str(error) if isinstance(error, RunError) else one_line(error)
            cause = f"not done within {self.limit}{_where(error)}" if isinstance(error, TimeoutError) else cause
            self._warn("incomplete_profile", f"{consequence}: {cause} (log: {self._context.log})")
            self._profiling = False

    def _profiled_steps(self, step_ms: float, share_of_budget: float) -> int:
        spec = self._spec
        affordable = int(1000 * share_of_budget * spec.budget_s / step_ms)
        most = min(MOST_PROFILE_STEPS, spec.steps or MOST_PROFILE_STEPS)
        workers = min((self._seen and self._seen.loader_workers) or 1, most)  # The waits for their batches repeat.
        return min(workers * math.ceil(max(affordable, LEAST_PROFILE_STEPS) / workers), most - most % workers)

    def _sample(self, worker: AnyWorker, step_ms: float) -> None:
        """This must come last, because `HoldHeap` cannot be undone."""
        spec = self._spec
        self._begin("sampling layers")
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
        if hides_layers(spec) or (spec.profile == "operators" and spec.backend not in EXPORTERS):
            self.result = replace(self.result, operator_samples=sampled("operators"))
        if step_ms <= LONGEST_PROBED_STEP_MS and not self._context.samples_only:
            self._probe(worker, self._profiled_steps(step_ms, PROBING_SHARE))

    def _probe(self, worker: AnyWorker, steps: int) -> None:
        self._probes.append(worker.ask(messages.RunProbes(steps)))
        step_ms, times = zip(*self._probes, strict=True)
        probe_ms = {name: [process[name] for process in times] for name in times[0]}
        self.result = replace(self.result, probes=Probes(step_ms=list(step_ms), probe_ms=probe_ms))

    def _profile(self, worker: AnyWorker, step_ms: float) -> None:
        self._begin("profiling")
        trace = self._context.trace if self._spec.profile == "operators" else None
        # Each profiled step is paired with a clean step. Together they take about one budget.
        request = messages.MakeProfile(self._profiled_steps(step_ms, 0.5), str(trace) if trace else None)
        profile, warnings = worker.ask(request)
        trace_file = trace.name if trace and trace.exists() and trace.stat().st_size else None
        self.result = replace(self.result, profile=summary.shortened(profile), trace_file=trace_file)
        self.warnings += warnings
        if (use := self.result.gpu) and (timing := self.result.timing):
            self.result = replace(self.result, gpu=gpu_use.with_profile(use, profile, timing.median_ms))

    def fail(self, error: RunError) -> None:
        log = "" if error.status == "unsupported" else f" (log: {self._context.log})"
        # Drop the measurements of a run that later failed its accuracy check or its stress test.
        unmeasured: dict[str, Any] = dict.fromkeys(MEASUREMENTS)
        refusal = logs.refused_write(self._context.log) if self.runs_own_code else None
        cause = f"{str(error).rstrip('.')}. {refusal}" if refusal else str(error)
        self.result = replace(self.result, status=error.status, error=f"{cause}{log}", **unmeasured)
        if log:
            logs.append(self._context.log, f"{error.status}: {error}\n")
