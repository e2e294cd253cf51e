"""Divides each rank's step into compute, communication and waiting, and finds a rank that holds the others up."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from benchsuite.results.modes import Delay, Distributed
from benchsuite.runner.messages import RankSteps

Array = NDArray[np.float64]
# A straggler computes for at least this share of the step longer than the others.
LEAST_SHARE = 0.05
# It does so by at least this share in each process, because a process can be slow by chance.
LEAST_SHARE_IN_EACH = 0.03
# Its delay is this many times the standard error from step to step, and the scatter among the other ranks.
STEP_ERRORS, RANK_SCATTERS = 3.0, 5.0
LEAST_STEPS = 3
# gloo's threads take the core from a rank for up to this long, and often from the same rank in every step.
LEAST_MS_WITH_GLOO = 1.0
# Turns a median absolute deviation into a standard deviation, and that of a mean into that of a median.
MAD_TO_SD, MEDIAN_TO_MEAN = 1.4826, 1.25


def _over_others(values: Array) -> Array:
    """Each value minus the median of the other values in its row."""
    count, ordered = values.shape[-1], np.sort(values, axis=-1)
    places = np.argsort(np.argsort(values, axis=-1), axis=-1)
    middles = (np.take_along_axis(ordered, at + (places <= at), axis=-1) for at in ((count - 2) // 2, (count - 1) // 2))
    return np.asarray(values - sum(middles) / 2)


def _parts(processes: Sequence[Sequence[RankSteps]]) -> tuple[list[str], Array]:
    """The milliseconds by process, part and rank."""
    names = list(dict.fromkeys(name for process in processes for rank in process for name in rank.parts_ms))
    table = [[[rank.parts_ms.get(name, 0.0) for name in names] for rank in process] for process in processes]
    return names, np.array(table, dtype=np.float64).reshape(len(processes), len(processes[0]), -1).transpose(0, 2, 1)


def _stands_out(excess_ms: Array, step_ms: float) -> int | None:
    """`excess_ms` has a row for each process, and a column for each rank."""
    typical = np.median(excess_ms, axis=0)
    rank = int(np.argmax(typical))
    others = np.delete(typical, rank)
    # From the faster half, because all ranks of one node may be slow together.
    faster = np.sort(others)[: (len(others) + 1) // 2]
    scatter = MAD_TO_SD * float(np.median(faster[-1] - faster))
    is_large = typical[rank] >= max(LEAST_SHARE * step_ms, RANK_SCATTERS * scatter)
    return rank if is_large and excess_ms[:, rank].min() >= LEAST_SHARE_IN_EACH * step_ms else None


def _straggler(
    processes: Sequence[Sequence[RankSteps]], exposed_ms: Sequence[Array], step_ms: float
) -> tuple[int, Delay] | None:
    """A rank that computes longer waits less. One layer's delay shows even if the ranks' speeds vary as a whole."""
    by_step = [_over_others(-exposed) for exposed in exposed_ms]
    pooled = np.concatenate(by_step)
    whole_ms = np.median(pooled, axis=0)
    error_ms = MEDIAN_TO_MEAN * MAD_TO_SD * np.median(np.abs(pooled - whole_ms), axis=0) / np.sqrt(len(pooled))
    names, parts_ms = _parts(processes)
    excess_ms = _over_others(parts_ms)
    # Leave out what a part owes to the speed of its whole rank: the median ratio of the parts to their peers.
    peers_ms = parts_ms - excess_ms
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where(peers_ms > 0, parts_ms / peers_ms, 1.0)
    own_ms = (
        np.minimum(excess_ms, parts_ms - peers_ms * np.median(ratios, axis=1, keepdims=True)) if names else excess_ms
    )
    typical_ms = np.median(own_ms, axis=0)

    rank = _stands_out(np.array([np.median(each, axis=0) for each in by_step]), step_ms)
    if rank is not None and whole_ms[rank] < STEP_ERRORS * error_ms[rank]:
        rank = None
    if rank is None and names:
        rank = _stands_out(own_ms[:, int(np.argmax(typical_ms.max(axis=1)))], step_ms)
        # Ranks with different work, such as the stages of a pipeline, may still take equally long.
        rank = rank if rank is not None and whole_ms[rank] > 0 else None
    if rank is None:
        return None
    delay = Delay(ms=round(float(whole_ms[rank]), 6))
    if names and typical_ms[(part := int(np.argmax(typical_ms[:, rank]))), rank] >= delay.ms / 3:
        layer_ms = float(np.median(excess_ms[:, part, rank]))
        delay = replace(delay, layer=names[part], layer_ms=round(layer_ms, 6))
    return rank, delay


def limits(processes: Sequence[Sequence[RankSteps]]) -> list[str]:
    is_short = len(processes[0]) > 1 and sum(len(process[0].step_ms) for process in processes) < LEAST_STEPS
    return [f"With fewer than {LEAST_STEPS} steps, no straggler can be named."] * is_short


def with_split(distributed: Distributed, processes: Sequence[Sequence[RankSteps]]) -> Distributed:
    """`processes` has the same steps of all ranks, for each time that the job was started.

    The rank that spends the least time in collectives waits for nobody, so its time is that of the communication.
    """
    exposed_ms = [np.array([rank.exposed_ms for rank in process]).T for process in processes]
    pooled = np.concatenate(exposed_ms)
    step_ms = float(np.median(np.concatenate([np.mean([r.step_ms for r in each], axis=0) for each in processes])))
    # Differences within a step are free of the noise that all ranks share.
    relative_ms = np.median(pooled - pooled.mean(axis=1, keepdims=True), axis=0)
    waiting_ms = relative_ms - relative_ms.min()
    communication_ms = max(float(np.median(pooled.mean(axis=1)) - waiting_ms.mean()), 0.0)
    ranks = [
        replace(
            rank,
            compute_ms=round(max(step_ms - communication_ms - float(waiting), 0.0), 6),
            communication_ms=round(communication_ms, 6),
            waiting_ms=round(float(waiting), 6),
        )
        for rank, waiting in zip(distributed.ranks, waiting_ms, strict=True)
    ]
    found = _straggler(processes, exposed_ms, step_ms) if len(ranks) > 1 and len(pooled) >= LEAST_STEPS else None
    if found and distributed.backend == "gloo" and max(found[1].ms, found[1].layer_ms or 0) < LEAST_MS_WITH_GLOO:
        found = None
    straggler, delay = found or (None, None)
    return replace(distributed, ranks=ranks, straggler=straggler, delay=delay)
