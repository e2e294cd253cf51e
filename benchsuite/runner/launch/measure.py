"""One run: clean timing in several processes, one after another, and then the profile."""

import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchsuite.errors import one_line
from benchsuite.machine import host, libraries, nvidia, processor
from benchsuite.machine.finding import warnings_in
from benchsuite.machine.processor import Watch
from benchsuite.machine.sensors import Readings
from benchsuite.results.modes import Stress
from benchsuite.results.result import LayerSamples, Probes, Result, Timing
from benchsuite.results.soundness import checked
from benchsuite.results.spec import EXPORTERS, RunSpec, hides_layers
from benchsuite.results.units import rounded
from benchsuite.results.warnings import as_fields
from benchsuite.runner import messages
from benchsuite.runner.launch import batch_search, logs, out_of_memory, script_steps, summary
from benchsuite.runner.launch.handle import Handle, Run
from benchsuite.runner.launch.pool import Pool, Stopped
from benchsuite.runner.loop import LEAST_STEPS, LEAST_WARMUP_STEPS
from benchsuite.runner.messages import ModelCalls, RunError, ScriptCalls, Setup, Timed, WorkerCalls, WorkloadCalls
from benchsuite.runner.worker import heap

MIN_PROFILE_STEPS, MAX_PROFILE_STEPS = 2, 50
# Without --budget, the shares below are of this many seconds.
USUAL_BUDGET_S = 1.0
# Without --processes and --budget, a run has one more process if the first was built and timed in this many seconds.
SHORT_PROCESS_S = 2.5
# Each profiled step is paired with a clean step. Together they take about one budget.
PROFILING_SHARE = 0.5
# The share of its budget that each process spends on timing the layers.
SAMPLING_SHARE = 0.25
# The share of its budget that each process spends on more steps, with probes between them.
PROBING_SHARE = 0.2
# Probes would see only a few moments of a longer step.
LONGEST_PROBED_STEP_MS = 250.0
STRESS_PERIODS = 10
# After a stress test, a leak's line is looked for during this share of its time, within these limits.
LEAK_SHARE, MIN_LEAK_S, MAX_LEAK_S = 0.2, 1.0, 20.0
# The lines of a script are looked for if this share of its step is outside its layers, its loader and its optimizer.
UNATTRIBUTED_SHARE = 0.05
# The least steps in which a process divides each rank's time, unless --steps is lower.
MIN_RANK_STEPS = 5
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
    "peak",
)


class News(str):
    """Progress that stays on the screen. Any other text only says what is happening now."""


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """Where a run takes place. `RunSpec` says what it does."""

    log: Path
    trace: Path
    device: str | None = None
    setup: Setup = field(default_factory=Setup)
    git_commit: str | None = None
    # The time.monotonic() just before Slurm kills the job.
    ends_by: float = math.inf
    # Record `layer_samples`, but no profile.
    samples_only: bool = False


def measure(spec: RunSpec, context: RunContext, pool: Pool, progress: Callable[[str], None] = lambda _: None) -> Result:
    """Always returns a result, even if the model fails. Raises only `Stopped`."""
    run = Run(
        spec=spec,
        log=context.log,
        setup=context.setup,
        device=context.device,
        trace=context.trace if spec.profile == "operators" else None,
        git_commit=context.git_commit,
    )
    measurement, started = _Measurement(run, context, progress), time.monotonic()
    try:
        measurement.execute(pool)
    except RunError as error:
        if error.status == "oom":
            measurement.end_out_of_memory(error, pool, time.monotonic() - started)
        else:
            _fail(run, error)
    except TimeoutError as error:
        cause = f"not done within {measurement.limit}, while {measurement.activity}{_where(error)}"
        _fail(run, RunError("timeout", cause))
    except Stopped:
        raise
    except Exception as error:
        logs.append(run.log, traceback.format_exc())
        _fail(run, RunError("failed", f"benchsuite failed while {measurement.activity}: {one_line(error)}"))
    if not run.result.failed and (refusal := run.refused_write()):
        run.warn("writes", refusal)
    for file in [context.trace] if run.result.failed else [context.trace, context.log]:
        with suppress(OSError):
            if file.stat().st_size == 0:
                file.unlink()
    return checked(replace(run.result, duration_s=time.monotonic() - started, **as_fields(run.warnings)))


def _where(error: TimeoutError) -> str:
    """Ranks say which of them the others waited for."""
    return f": {error}" if error.args else ""


def _fail(run: Run, error: RunError) -> None:
    log = "" if error.status == "unsupported" else f" (log: {run.log})"
    # Drop the measurements of a run that later failed its accuracy check or its stress test.
    unmeasured: dict[str, Any] = dict.fromkeys(MEASUREMENTS)
    refusal = run.refused_write()
    cause = f"{error.cause.rstrip('.')}. {refusal}" if refusal else error.cause
    run.result = replace(run.result, status=error.status, error=f"{cause}{log}", **unmeasured)
    if log:
        logs.append(run.log, f"{error.status}: {error}\n")


class _Measurement:
    def __init__(self, run: Run, context: RunContext, progress: Callable[[str], None]) -> None:
        self.activity = ""
        self.limit = f"{run.spec.timeout_s:g} s"
        self._run, self._context, self._progress = run, context, progress
        self._deadline = context.ends_by
        # Known once a script has come to its end.
        self._available_steps: int | None = None
        self._forget_processes()

    def _forget_processes(self) -> None:
        self._run.warnings.clear()
        self._watch = Watch()
        self._profiling = self._run.spec.profile != "none"
        # These have one item for each process.
        self._processes: list[Timed] = []
        self._samples: dict[messages.Parts, list[messages.PartTimes]] = {"layers": [], "operators": []}
        self._readings: list[Readings] = []
        self._probes: list[tuple[float, dict[str, float]]] = []
        self._rank_steps: list[list[messages.RankSteps]] = []

    def _begin(self, activity: str) -> None:
        self.activity = activity
        self._progress(activity)

    def _store(self, **fields: Any) -> None:
        self._run.result = replace(self._run.result, **fields)

    @contextmanager
    def _worker(self) -> Iterator[Handle]:
        with self._run.processes(self._server, self._deadline) as processes:
            yield Handle(self._run, processes)

    def execute(self, pool: Pool) -> None:
        run, spec = self._run, self._run.spec
        self._begin("importing")
        run.preload(first := run.first_server(pool))
        self._server = run.model_server(first)
        self._deadline = time.monotonic() + spec.timeout_s + (spec.stress_s or 0)
        if self._context.ends_by < self._deadline:
            self._deadline, self.limit = self._context.ends_by, "the Slurm job's time limit (--time)"
        if spec.auto_batch:
            self._find_batch_size(pool)
        if spec.backend in EXPORTERS:
            self._export()
        self._measure_until_it_fits()
        if spec.accuracy:  # This is last, or it would fill the compiler's cache before compiling is timed.
            self._check_accuracy()

    def end_out_of_memory(self, error: RunError, pool: Pool, elapsed_s: float) -> None:
        """Keep what the processes so far have measured, and find what filled the memory."""
        run, processes = self._run, self._processes
        timing = run.result.timing or (self._timing() if processes else None)
        _fail(run, error)
        self._store(partial_timing=timing, memory=summary.memory(processes) if processes else None)
        if not self._context.samples_only:
            self._begin("finding what filled the memory")
            out_of_memory.explain(run, pool, elapsed_s, self._deadline)

    def _measure(self) -> None:
        spec, wants_profile = self._run.spec, not self._context.samples_only
        count, may_add = spec.least_processes, not (spec.processes or spec.budget_s or spec.steps)
        while (number := len(self._processes) + 1) <= count:
            started_s, which = time.monotonic(), "1" if number == 1 and may_add else f"{number} of {count}"
            with self._worker() as worker:
                self._begin(f"building in process {which}")
                worker.build()
                self._begin(f"timing in process {which}")
                step_ms = self._time(worker)
                count += number == 1 and may_add and time.monotonic() - started_s < SHORT_PROCESS_S
                if spec.ranks:
                    self._time_ranks(worker, step_ms)
                if number == count:
                    self._summarise()
                    self._stress(worker)
                else:  # If timing the layers hangs, the later processes must still have time.
                    worker.processes.deadline -= (self._deadline - time.monotonic()) * (1 - 0.5 / count)
                if self._profiling and number == count and wants_profile:
                    with self._optional("There is no profile"):
                        self._profile(worker, step_ms)
                if self._profiling:
                    with self._optional(f"Profiling ended in process {number}"):
                        self._sample(worker)
                if number == count:
                    self._find_leak(worker)
        if self._profiling and wants_profile:
            self._explain_script()

    def _measure_until_it_fits(self) -> None:
        """A script starts again if it has too few steps, or if they must end at another model."""
        run, asked, why_few = self._run, self._run.spec, ""
        while True:
            try:
                self._measure()
                break
            except RunError as error:
                if error.main_call:
                    run.use_main_call(error.main_call)
                    run.spec, self._available_steps = asked, None
                elif error.script_steps and not self._available_steps:
                    self._available_steps, why_few = error.script_steps, error.cause
                    early_batches = run.script.early_batches if run.script else 0
                    run.spec = script_steps.fitted(asked, error.script_steps, early_batches, MAX_PROFILE_STEPS)
                else:
                    raise
            self._forget_processes()
        if self._available_steps:
            run.warn("script", f"{why_few}. Only those were used. More would give steadier times.")

    def _time(self, worker: Handle) -> float:
        """Returns the median milliseconds of this process's steps."""
        self._watch.start()
        gpu, tell, spec = worker.gpu, self._tell_first_timing, self._run.spec
        if self._processes and not (spec.budget_s or spec.ranks or self._run.runs_own_code):
            self._run.warm_ms = min(median(process.measured_ms) for process in self._processes)
        timed, readings = worker.time_with_sensors(gpu, tell) if gpu else (worker.time(tell), None)
        self._watch.stop(timed.cpu_s)
        self._processes.append(timed)
        if gpu and readings is not None:
            self._readings.append(readings)
            self._run.warnings += warnings_in(nvidia.at_work(gpu))
        return median(timed.measured_ms)

    def _tell_first_timing(self, warmup_ms: list[float]) -> None:
        """The first half of the warm-up may have compiled, or filled caches."""
        if not self._processes and (later_ms := warmup_ms[(len(warmup_ms) + 1) // 2 :]):
            step_ms = (fmean if self._run.script else median)(later_ms)
            self._progress(
                News(f"First timing: about {rounded(step_ms, step_ms)} ms for a step, at the end of the warm-up.")
            )

    def _time_ranks(self, worker: Handle, step_ms: float) -> None:
        self._begin("timing each rank")
        min_steps = min(MIN_RANK_STEPS, self._run.spec.steps or MIN_RANK_STEPS)
        replies = worker.ask_each_rank(WorkloadCalls.time_rank, max(self._profiled_steps(step_ms, 1.0), min_steps))
        if failure := next((reply.failure for reply in replies if reply.failure), None):
            self._run.warn("not_measured", f"The ranks' steps could not be divided in each process. {failure}")
        else:
            self._rank_steps.append(replies)

    def _is_uneven(self) -> bool:
        """The steps of the zoo's models are all alike, so their slow steps are the machine's."""
        return bool(self._run.script or self._run.setup.model_file) and summary.are_uneven(self._processes)

    def _timing(self) -> Timing:
        is_script = bool(self._run.script)
        return summary.timing(
            self._processes, "mean" if is_script or self._is_uneven() else "median", is_script=is_script
        )

    def _summarise(self) -> None:
        run, processes, timing = self._run, self._processes, self._timing()
        if (
            timing.samples_per_step
            and not run.spec.batch_size
            and len({each.labels.batch_size for each in processes}) > 1
        ):
            self._store(
                spec=replace(run.result.spec, batch_size=round(timing.samples_per_step / (run.spec.ranks or 1)))
            )
        self._store(
            timing=timing,
            memory=summary.memory(processes),
            compilation=summary.compilation(processes),
            supplied=processes[0].supplied,
        )
        if run.spec.ranks:
            self._summarise_ranks()
        machine = run.update_machine()
        threads = processor.threads(machine.threads or 1, run.spec.ranks_per_node)
        run.warnings += summary.warnings(processes)
        run.warnings += warnings_in([*self._watch.findings(), processor.governor(), threads])
        if self._readings:
            run.add_gpu_use(processes, self._readings)
        if not (run.spec.interpreter or "PYTHONPATH" in run.spec.env):  # Else the workers have other libraries.
            run.warnings += warnings_in(libraries.conflicts())
        if self._is_uneven():
            run.warnings.append(script_steps.uneven_warning(timing))
        if machine.slurm:
            later = host.slurm_job()
            if machine.slurm.shared_node or (later and later.shared_node):
                run.update_machine(slurm=replace(machine.slurm, shared_node=True))
                run.warn("shared_node", "Other jobs shared the node. Use --exclusive for steadier times.")

    def _summarise_ranks(self) -> None:
        from benchsuite.runner.launch.straggler import limits, with_split  # It imports numpy.

        assert self._run.built is not None
        found = summary.distributed(self._processes, self._run.built)
        collectives = list(summary.collectives(self._rank_steps))
        if self._rank_steps and not collectives:
            found = with_split(found, self._rank_steps)
            for text in limits(self._rank_steps):
                self._run.warn("not_measured", text)
        self._store(distributed=found, collectives=collectives or None)

    def _stress(self, worker: Handle) -> None:
        """Each period is stored at once, because a leak may end the worker."""
        if not (seconds := self._run.spec.stress_s):
            return
        self._begin("running the stress test")
        started, stress = time.monotonic(), Stress(seconds=0.0, stretches=[])
        for number in range(1, STRESS_PERIODS + 1):
            left_s = started + seconds * number / STRESS_PERIODS - time.monotonic()
            if left_s > 0 or not stress.stretches:
                periods = [*stress.stretches, worker.ask(WorkloadCalls.stress, left_s)]
                self._store(stress=(stress := Stress(seconds=time.monotonic() - started, stretches=periods)))
        self._run.warnings += summary.stress_warnings(stress)

    def _find_leak(self, worker: Handle) -> None:
        if not (stress := self._run.result.stress):
            return
        self._begin("looking for a leak")
        found = None
        with self._optional("No leak could be looked for", may_restart=False):
            found = worker.ask(WorkloadCalls.find_growth, min(max(LEAK_SHARE * stress.seconds, MIN_LEAK_S), MAX_LEAK_S))
        self._store(stress=replace(stress, growth=summary.leak(stress, found)))

    @contextmanager
    def _optional(self, consequence: str, *, may_restart: bool = True) -> Iterator[None]:
        """Keep the timing if profiling fails. The profiler's passes need more memory and time than a clean step."""
        try:
            yield
        except Stopped:
            raise
        except Exception as error:
            if isinstance(error, RunError):
                if may_restart and (error.main_call or (error.script_steps and not self._available_steps)):
                    raise  # The run starts again.
                cause = error.cause
            elif isinstance(error, TimeoutError):
                cause = f"not done within {self.limit}{_where(error)}"
            else:
                cause = one_line(error)
            self._run.warn("incomplete_profile", f"{consequence}: {cause} (log: {self._run.log})")
            self._profiling = False

    def _profiled_steps(self, step_ms: float, share_of_budget: float, least: int = MIN_PROFILE_STEPS) -> int:
        spec, script = self._run.spec, self._run.script
        affordable = int(1000 * share_of_budget * (spec.budget_s or USUAL_BUDGET_S) / step_ms)
        most = min(MAX_PROFILE_STEPS, spec.steps or MAX_PROFILE_STEPS)
        workers = min((script and script.loader_workers) or 1, most)  # The waits for their batches repeat.
        return min(workers * math.ceil(max(affordable, least) / workers), most - most % workers)

    def _profile(self, worker: Handle, step_ms: float) -> None:
        self._begin("profiling")
        timing = self._run.result.timing
        assert timing is not None
        has_slow_steps = timing.statistic == "mean" and script_steps.has_slow_steps(self._processes)
        # A rank cannot repeat a slow step, because the others would not.
        slow_ms = script_steps.slow_step_ms(timing) if has_slow_steps and not self._run.spec.ranks else None
        worker.profile(self._profiled_steps(step_ms, PROFILING_SHARE), timing.step_ms, slow_ms)
        if timing.statistic == "mean" and (profile := self._run.result.profile):
            self._store(profile=summary.with_step_of(timing, profile, has_slow_steps=has_slow_steps))

    def _sample(self, worker: Handle) -> None:
        """This must come last, because `hold_heap` cannot be undone."""
        spec, step_ms = self._run.spec, median(self._processes[0].measured_ms)
        self._begin("sampling layers")
        if not heap.is_chosen(spec.env):
            worker.ask(WorkerCalls.hold_heap)
        steps = self._profiled_steps(step_ms, SAMPLING_SHARE)

        def sampled(parts: messages.Parts) -> LayerSamples | None:
            worker.ask(WorkloadCalls.sample, parts, steps)
            times, warnings = worker.ask(WorkloadCalls.typical_times, parts)
            self._samples[parts].append(times)
            self._run.warnings += warnings
            return summary.layer_samples(self._samples[parts], steps)

        self._store(layer_samples=sampled("layers"))
        if hides_layers(spec) or (spec.profile == "operators" and spec.backend not in EXPORTERS):
            self._store(operator_samples=sampled("operators"))
        if step_ms <= LONGEST_PROBED_STEP_MS and not self._context.samples_only:
            self._probe(worker, self._profiled_steps(step_ms, PROBING_SHARE, least=1))

    def _probe(self, worker: Handle, steps: int) -> None:
        self._probes.append(worker.ask(WorkloadCalls.probe, steps))
        step_ms, times = zip(*self._probes, strict=True)
        probe_ms = {name: [process[name] for process in times] for name in times[0]}
        self._store(probes=Probes(step_ms=list(step_ms), probe_ms=probe_ms))

    def _explain_script(self) -> None:
        """In one more process, which repeats the steps that were measured. A slow step may come only once."""
        run, first = self._run, self._processes[0]
        script, profile = run.result.script, run.result.profile
        if not script:
            return
        outside_ms = profile and (profile.unattributed_ms if profile.device == "cpu" else profile.host_outside_ms)
        wants_lines = profile and (outside_ms or 0) > UNATTRIBUTED_SHARE * profile.step_ms
        is_uneven = script_steps.has_slow_steps(self._processes)
        if not (is_uneven or wants_lines):
            return
        self._begin("looking at the script's stack")
        with self._optional("The script's lines are not known", may_restart=False), self._worker() as worker:
            worker.open()
            worker.ask(WorkloadCalls.build)
            if is_uneven:
                causes = worker.ask(ScriptCalls.explain_slow_steps, first.first_step, len(first.measured_ms))
                self._store(script=replace(script, slow_steps=causes))
            else:
                worker.warm_up()
            if profile and wants_lines:
                seconds = math.inf if run.spec.ranks else run.spec.longest_s / 2  # Ranks must stop together.
                lines = worker.ask(ScriptCalls.find_lines, 2 * profile.steps, seconds)
                self._store(profile=replace(profile, unattributed_lines=lines))

    def _export(self) -> None:
        """In a process of its own, whose memory does not count."""
        self._begin("exporting")
        with self._worker() as worker:
            worker.open()
            worker.ask(WorkloadCalls.build)
            if self._run.spec.keep_export:
                worker.keep_export(self._run.spec.keep_export)

    def _check_accuracy(self) -> None:
        self._begin("checking accuracy")
        with self._worker() as worker:
            worker.open()
            accuracy = worker.ask(ModelCalls.check_accuracy)
        self._store(accuracy=accuracy)
        if not accuracy.passed:
            raise RunError("failed", f"fail_accuracy: {accuracy.summary}")
        if accuracy.unjudged > accuracy.judged:
            text = "The accuracy check is weak: rounding alone can change most tensors by over 50%."
            self._run.warn("accuracy", text)

    def _find_batch_size(self, pool: Pool) -> None:
        run, spec, memory_limits = self._run, self._run.spec, []
        host_bytes = out_of_memory.usable_host_bytes()

        def trial(size: int) -> float:
            self._begin(f"trying a batch of {size:,}")
            with self._worker() as worker:
                worker.open(replace(spec, batch_size=size))
                memory_limits.append(worker.ask(WorkerCalls.limit_memory, host_bytes))
                worker.ask(WorkloadCalls.build)
                return worker.run_steps(2)[-1]  # The second step is the first with the optimizer's state.

        def longest_step_ms() -> float:
            """The run itself should take at most half of the time that is left."""
            each = (spec.warmup or LEAST_WARMUP_STEPS) + (spec.steps or LEAST_STEPS) + MIN_PROFILE_STEPS
            steps = spec.least_processes * each + 2 * MIN_PROFILE_STEPS + 4
            return 1000 * (self._deadline - (spec.stress_s or 0) - time.monotonic()) / 2 / steps

        def predicted() -> int | None:
            self._begin("predicting the largest batch")
            return out_of_memory.largest_batch(run, pool, memory_limits[0], self._deadline)

        on_host = spec.device_type == "cpu"
        found, error = batch_search.search(trial, spec.batch_size or 1, longest_step_ms, predicted, on_host=on_host)
        run.spec = replace(spec, batch_size=found.fitted[-1])
        self._store(spec=run.spec, batch_search=replace(found, memory_bytes=memory_limits[0]))
        if found.limit == "time":
            run.warn("batch_search", f"A larger batch may fit, but would not finish within {self.limit}.")
        elif found.limit == "host_memory":
            text = "The host ran out of memory, and the device may hold a larger batch. In a Slurm job, raise --mem."
            run.warn("batch_search", text)
        elif found.limit == "error":
            size = found.too_large[0]
            run.warn("batch_search", f"A batch of {size:,} failed, perhaps not for lack of memory: {error}")
