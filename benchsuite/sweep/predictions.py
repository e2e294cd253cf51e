"""Predicts the memory of planned runs: for `benchsuite memory`, and for the request of a Slurm job."""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.masking import masked
from benchsuite.results.memory import Prediction
from benchsuite.results.spec import COLLECTIVES
from benchsuite.results.store import new_id
from benchsuite.runner.launch.pool import Pool
from benchsuite.runner.launch.prediction import Predictor
from benchsuite.runner.launch.remedies import remedies
from benchsuite.runner.messages import RunError, Setup
from benchsuite.sandbox.leftovers import temporary_folder
from benchsuite.settings.table import Settings
from benchsuite.sweep import memory
from benchsuite.sweep.plan import Entry
from benchsuite.sweep.planning import check_ranks, entries_for, models_of
from benchsuite.zoo.loading import pins
from benchsuite.zoo.registry import kind_of, metadata_of

# The requests of a sweep's jobs are not worth a longer wait on a login node.
MAX_REQUEST_S = 60.0


class Failure(NamedTuple):
    label: str
    cause: str


def _config_of(model: str, folder: Path) -> str | None:
    """For a repository that is not installed, this is the user's own config.json, or else only that file is fetched."""
    if not model.startswith("hf:"):
        return None
    with suppress(BenchsuiteError):
        pins.require_config(model)
        return None
    if own := pins.local_config(model):
        return str(own)
    from benchsuite.zoo.named.hub import Repository

    return str(Repository(pins.split(model)[1]).fetch("config.json", folder))


@contextmanager
def _predictor(entry: Entry, pool: Pool, logs: Path | None, ends_by: float = math.inf) -> Iterator[Predictor]:
    """Raises BenchsuiteError. The log of a failure is kept in `logs`."""
    if cause := entry.failure or entry.unsupported:
        raise BenchsuiteError(cause)
    with temporary_folder() as folder:
        log, config = folder / "log", _config_of(entry.spec.model, folder)
        setup = Setup(model_file=entry.model_file, working_folder=entry.working_folder, config_file=config)
        try:
            yield Predictor(entry.spec, setup, log, pool, ends_by)
        except TimeoutError:
            raise BenchsuiteError(f"a prediction was not done within {entry.spec.timeout_s:g} s") from None
        except RunError as error:
            if logs is None or error.status == "unsupported" or not log.exists():
                raise BenchsuiteError(error.cause) from None
            logs.mkdir(parents=True, exist_ok=True)
            kept = shutil.copy(log, logs / f"memory-{new_id()}.log")
            raise BenchsuiteError(f"{error.cause} (log: {kept})") from None


def _within(predictor: Predictor, prediction: Prediction, limit_bytes: int) -> tuple[Prediction, str | None]:
    """Also returns why the largest batch is not known."""
    batch, why_no_batch, fits = None, None, prediction.total_bytes <= limit_bytes
    if predictor.predicted().grows:
        why_no_batch = "the memory grows with each step"
        return replace(prediction, limit_bytes=limit_bytes, fits=None if fits else False), why_no_batch
    try:
        batch = predictor.largest_batch(limit_bytes)
    except RunError as error:
        why_no_batch = error.cause.rstrip(".")
    found = [] if fits else remedies(predictor, limit_bytes)
    return replace(prediction, limit_bytes=limit_bytes, fits=fits, largest_batch=batch, remedies=found), why_no_batch


def predict_entries(
    settings: Settings, given: Settings, limit_bytes: int | None, logs: Path, show: Callable[[Prediction], None]
) -> Iterator[Failure | tuple[Prediction, str | None]]:
    """`show` gets each prediction at once, before the searches that a limit needs."""
    if "auto" in given.get("bs", ()):
        raise UsageError("--bs auto is for `run`. To predict the largest batch, give --limit SIZE.")
    if COLLECTIVES in (models := models_of(settings)):
        raise UsageError(f"{COLLECTIVES} has no model whose memory could be predicted.")
    entries = entries_for(models, settings | {"weights": "random", "data": "synthetic"}, given, needs_install=False)
    check_ranks(entries, on_slurm=True)
    with Pool() as pool:
        for entry in entries:
            try:
                with _predictor(entry, pool, logs) as predictor:
                    prediction = predictor.prediction()
                    show(prediction := replace(prediction, notes=list(map(masked, prediction.notes))))
                    yield _within(predictor, prediction, limit_bytes) if limit_bytes else (prediction, None)
            except BenchsuiteError as error:
                yield Failure(entry.spec.label, masked(str(error)))


def with_predicted_requests(entries: Sequence[Entry]) -> list[Entry]:
    """Where a model's metadata does not say what its job needs. The user's own code is never run on a login node."""
    changed, ends_by = list(entries), time.monotonic() + MAX_REQUEST_S
    with Pool() as pool:
        for index, entry in enumerate(entries):
            if (
                not entry.runs
                or entry.model_file
                or entry.ab
                or entry.tune_s
                or kind_of(entry.spec.model)
                or time.monotonic() > ends_by
            ):
                continue
            if memory.needs_prediction(entry.spec, about := metadata_of(entry.spec.model)):
                # After a failure, the request from its metadata stands.
                with suppress(BenchsuiteError), _predictor(entry, pool, None, ends_by) as predictor:
                    request_gb = memory.predicted_request_gb(entry.spec, about, predictor.prediction())
                    changed[index] = replace(entry, memory_gb=entry.spec.ranks_per_node * request_gb)
    return changed
