"""Adds to a run that ran out of memory what was alive then, and the largest batch that would fit."""

import time
from contextlib import suppress
from dataclasses import replace

from benchsuite.machine import host
from benchsuite.results.modes import Stress
from benchsuite.runner.launch.handle import Handle, Run
from benchsuite.runner.launch.pool import Pool
from benchsuite.runner.launch.prediction import Predictor
from benchsuite.runner.messages import RunError, WorkerCalls, WorkloadCalls

# The share of free memory that a worker may use, if it should get an error and not be killed. The rest is for the
# profile and the system.
HOST_SHARE = 0.9
# The steps are run again for twice the time that the run had taken, but at most for this long.
MAX_STEPS_S = 120.0
# The second try is stopped after so many times the time of the run, and so many seconds more.
PATIENCE, PATIENCE_S = 5, 15.0
MAX_PREDICTION_S = 60.0
UNEXPLAINED = "What filled the memory is not known"


def usable_host_bytes() -> int:
    return int(HOST_SHARE * host.free_memory_bytes())


def explain(run: Run, pool: Pool, elapsed_s: float, deadline: float) -> None:
    """In a new worker, which follows each tensor. The first one had nothing attached, and may have been killed."""
    if run.spec.ranks:
        run.warn("not_measured", f"{UNEXPLAINED} for ranks. `benchsuite memory` with the same flags predicts it.")
        return
    try:
        first = run.first_server(pool)
        run.preload(first, lambda: None)
        server = run.model_server(first)
        with run.processes(server, min(deadline, time.monotonic() + PATIENCE * elapsed_s + PATIENCE_S)) as processes:
            worker, host_bytes = Handle(run, processes), usable_host_bytes()
            worker.open()
            if run.spec.device_type == "cpu":
                host_bytes = worker.ask(WorkerCalls.limit_memory, host_bytes) or host_bytes
            found = worker.ask(WorkloadCalls.explain_out_of_memory, min(2 * elapsed_s, MAX_STEPS_S))
    except (RunError, TimeoutError) as error:
        run.warn("not_measured", f"{UNEXPLAINED}. A second try ended otherwise: {str(error) or 'it took too long'}")
        return
    if found.growth:
        stress = run.result.stress or Stress(seconds=0.0, stretches=[])
        run.result = replace(run.result, stress=replace(stress, growth=found.growth))
    if not (failure := found.failure):
        run.warn("not_measured", f"{UNEXPLAINED}, because a second try did not run out of memory.")
        return
    if run.spec.device_type == "cpu" and failure.capacity_bytes is None:
        failure = replace(failure, capacity_bytes=host_bytes)
    if not found.growth:  # With a leak, no batch fits for ever.
        size = largest_batch(run, pool, failure.capacity_bytes, deadline, too_large=True)
        failure = replace(failure, largest_batch=size)
    run.result = replace(run.result, peak=found.peak, failed_allocation=failure)


def largest_batch(
    run: Run, pool: Pool, capacity_bytes: int | None, deadline: float, *, too_large: bool = False
) -> int | None:
    """By prediction. If the run's own batch is known to be `too_large`, a prediction that disagrees gives None."""
    if capacity_bytes is None:
        return None
    with suppress(RunError, TimeoutError):
        ends_by = min(time.monotonic() + MAX_PREDICTION_S, deadline)
        predictor = Predictor(run.spec, run.setup, run.log, pool, ends_by)
        if not too_large or predictor.predicted().reserved_bytes > capacity_bytes:
            return predictor.largest_batch(capacity_bytes, lambda predicted: predicted.reserved_bytes)
    return None
