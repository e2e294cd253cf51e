"""The memory of a run, why it ran out, and a prediction."""

from collections.abc import Iterator

from benchsuite.document.blocks import Block, Facts, Folded, Notes, Only, Paragraph, Preformatted, Section
from benchsuite.document.text import as_text
from benchsuite.profiler.render.peak import heading, kinds_table, moment, parts_table
from benchsuite.results.memory import FailedAllocation, Growth, Peak, Prediction, Remedy
from benchsuite.results.result import Result
from benchsuite.results.spec import place_and_size
from benchsuite.results.units import printable, scaled

PAGE_PARTS = 2000


def _bytes(size: float | None) -> str:
    return scaled(size, "B")


def leak_line(growth: Growth) -> str:
    where = f", made at {growth.where}" if growth.where else ", in neither tensors nor Python's objects"
    return f"{_bytes(growth.bytes_per_step)} more stay alive after each step{where}"


def _other_peaks(result: Result, peak: Peak) -> Iterator[str]:
    """Say how the run's other peaks follow from this one."""
    memory, rise = result.memory, result.profile.peak_bytes if result.profile else None
    if rise is not None:
        yield f"The step itself adds {_bytes(rise)} to its lowest level."
    if memory and memory.device_peak_bytes and memory.device_reserved_bytes:
        allocated, reserved = _bytes(memory.device_peak_bytes), _bytes(memory.device_reserved_bytes)
        yield f"In all measured steps, the allocator's peak was {allocated}, and it reserved {reserved}."
    elif memory and memory.cpu_peak_bytes is not None and result.spec.device_type == "cpu":
        more = memory.cpu_peak_bytes - peak.bytes
        size = f"The resident peak is {_bytes(memory.cpu_peak_bytes)}: {_bytes(abs(more))}"
        if more >= 0:
            yield f"{size} more, in malloc's free blocks, code and Python's objects."
        else:
            yield f"{size} less, in pages that were never written, or made after the timed steps."


def _failure_facts(failure: FailedAllocation, peak: Peak) -> dict[str, str | list[str]]:
    size = _bytes(failure.requested_bytes) if failure.requested_bytes else "memory"
    request = " ".join(filter(None, [size, failure.operator and f"for {failure.operator}", moment(peak)]))
    facts: dict[str, str | list[str]] = {"Asked for": f"{request}, at {failure.where}" if failure.where else request}
    facts["Alive"] = _bytes(peak.bytes) + (f" of {_bytes(failure.capacity_bytes)}" if failure.capacity_bytes else "")
    if failure.fragmented_bytes is not None:
        facts["Fragmented"] = (
            f"{_bytes(failure.fragmented_bytes)} are reserved and free, but in blocks that are too small"
        )
    if failure.largest_batch is not None:
        batch = f"a batch of {failure.largest_batch:,}" if failure.largest_batch else "no batch"
        facts["Would fit"] = f"{batch}, by prediction. `benchsuite memory --limit SIZE` finds other remedies"
    return facts


def memory_section(result: Result) -> Section | None:
    """The layers in full are only on the page."""
    if not (peak := result.peak):
        return None
    parts = Only(["html"], Folded("Each layer", [parts_table(peak, PAGE_PARTS)]))
    if failure := result.failed_allocation:
        return Section("Out of memory", [Facts(_failure_facts(failure, peak)), kinds_table(peak), parts])
    blocks: list[Block] = [kinds_table(peak), Paragraph(" ".join(_other_peaks(result, peak)), "muted"), parts]
    return Section(heading(peak), blocks)


def prediction_label(prediction: Prediction) -> str:
    words = [
        prediction.model,
        prediction.test,
        place_and_size(prediction.device, prediction.batch_size, prediction.precision),
    ]
    if prediction.seq_len:
        words.append(f"seq_len={prediction.seq_len}")
    if prediction.ranks:
        words.append(
            f"on each of {prediction.ranks} ranks{f' with {prediction.parallel}' if prediction.parallel else ''}"
        )
    return printable(" ".join(words))


def prediction_text(prediction: Prediction) -> str:
    low, high = map(_bytes, prediction.range_bytes)
    allocated, reserved, total = prediction.allocated_bytes, prediction.reserved_bytes, prediction.total_bytes
    on_gpu = prediction.device == "cuda"
    answer = f"{prediction_label(prediction)}: needs {_bytes(total)} ({low} to {high})"
    facts: dict[str, str | list[str]] = {"Allocated": f"{_bytes(allocated)} at the peak, {moment(prediction.peak)}"}
    if on_gpu:
        facts["Reserved"] = f"{_bytes(reserved)} by the caching allocator"
    elif reserved > allocated:
        facts["Building"] = f"{_bytes(reserved)} before the first step"
    facts["Context" if on_gpu else "Imports"] = f"about {_bytes(total - reserved)} more"
    return as_text(
        Section("", [Paragraph(answer), Facts(facts)]), kinds_table(prediction.peak), Notes(prediction.notes)
    )


def _remedy(remedy: Remedy, prediction: Prediction) -> Section:
    extra = "its extra FLOPs cannot be counted"
    if remedy.extra_flops is not None:
        share = remedy.extra_flops / prediction.flops if prediction.flops else 0
        extra = f"{share:.1%} more FLOPs" if remedy.extra_flops else "no more FLOPs"
    same = "the same" if remedy.same_gradients else "other"
    title = f"{remedy.name[0].upper()}{remedy.name[1:]}: needs {_bytes(remedy.total_bytes)}; {extra}"
    title += f"; {same} {'gradients' if prediction.test == 'train' else 'outputs'}"
    return Section("", [Paragraph(title), Preformatted("\n".join(f"    {line}" for line in remedy.how.splitlines()))])


def limit_text(prediction: Prediction, why_no_batch: str | None) -> str:
    assert prediction.limit_bytes is not None
    verdict = {True: "It fits", False: "It does not fit", None: "It is not known whether it fits"}[prediction.fits]
    text = f"{verdict} in {_bytes(prediction.limit_bytes)}."
    if prediction.range_bytes[0] <= prediction.limit_bytes < prediction.range_bytes[1]:
        text += " The limit is within the range, so this is not certain."
    if prediction.largest_batch is None:
        text += f" The largest batch is not known: {why_no_batch}."
    else:
        text += (
            f" The largest batch is {prediction.largest_batch:,}." if prediction.largest_batch else " No batch fits."
        )
    if prediction.remedies == [] and not prediction.fits:
        text += " No remedy was found that fits."
    return as_text(Paragraph(text), *(_remedy(remedy, prediction) for remedy in prediction.remedies or ()))
