"""Finds the least change of each kind with which a run fits a limit. Each is tried on fake tensors."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil
from textwrap import fill

from benchsuite.results.memory import Remedy
from benchsuite.results.spec import RunSpec
from benchsuite.runner.launch.prediction import Predictor, largest
from benchsuite.runner.messages import Changes, Predicted, RunError

MAX_RANKS = 1024
_FULL_PRECISIONS = ("fp32", "tf32", "torch_default")
_CHECKPOINT = """from functools import partial
from torch.utils.checkpoint import checkpoint
{loop}
    block = model.get_submodule(name)
    block.forward = partial(checkpoint, block.forward, use_reentrant=False)"""
_ACCUMULATE = """# Only for a loss that is a mean over the samples. A contrastive loss is not.
optimizer.zero_grad()
for x, y in zip(inputs.split({size}), targets.split({size})):
    (loss_fn(model(x), y) * len(x) / len(inputs)).backward()
optimizer.step()"""
_SPLIT = "outputs = [model(x) for x in inputs.split({size})]"
_AUTOCAST = '{model}.forward = torch.autocast("{device}", torch.bfloat16)({model}.forward)'
_SHARD = """# With torchrun, on {ranks} GPUs, before the optimizer is made:
from torch.distributed.fsdp import fully_shard
{loop}
    fully_shard(model.get_submodule(name))
fully_shard(model)"""


@dataclass(frozen=True)
class _Variant:
    """The run with some remedies applied. It takes `repeats` of its steps to do the samples of one."""

    spec: RunSpec
    changes: Changes
    names: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    same_gradients: bool = True
    repeats: float = 1

    def plus(self, name: str, lines: str, **fields: object) -> "_Variant":
        return replace(self, names=(*self.names, name), lines=(*self.lines, lines), **fields)  # type: ignore[arg-type]


def _loop_over(paths: list[str]) -> str:
    return fill(
        f"for name in {paths!r}:", 100, subsequent_indent=" " * 13, break_long_words=False, break_on_hyphens=False
    )


class _Search:
    """Each of its kinds returns the least change that fits, or else its greatest. None if it does not apply."""

    def __init__(self, predictor: Predictor, limit_bytes: int) -> None:
        self._predictor, self._limit_bytes, self._base = predictor, limit_bytes, predictor.predicted()
        self._trains = self._base.labels.test == "train"

    def _predicted(self, variant: _Variant) -> Predicted:
        return self._predictor.predicted(variant.spec, variant.changes)

    def _with_whole_batch(self, predicted: Predicted) -> Predicted:
        """The lines that split a batch keep all of it."""
        whole, part = (each.peak.by_kind().get("inputs", 0) for each in (self._base, predicted))
        if predicted.labels.batch_size == self._base.labels.batch_size or whole <= part:
            return predicted
        peak = replace(predicted.peak, bytes=predicted.peak.bytes + whole - part)
        return replace(predicted, peak=peak, reserved_bytes=predicted.reserved_bytes + whole - part)

    def _total_of(self, predicted: Predicted) -> int:
        return self._predictor.total_bytes(self._with_whole_batch(predicted))

    def total_bytes(self, variant: _Variant) -> int:
        return self._total_of(self._predicted(variant))

    def checkpoint(self, variant: _Variant) -> _Variant | None:
        """The blocks that keep the most come first."""
        blocks, parts = self._base.blocks, [part for part in self._base.peak.parts if part.kind == "activations"]
        if not (self._trains and blocks):
            return None
        kept = {path: sum(part.bytes for part in parts if f"{part.layer}.".startswith(f"{path}.")) for path in blocks}
        ordered = sorted(blocks, key=lambda path: -kept[path])

        def leaving(count: int) -> _Variant:
            paths = [path for path in blocks if path in ordered[: len(ordered) - count + 1]]
            changes = replace(variant.changes, checkpointed=tuple(blocks[path] for path in paths))
            lines = _CHECKPOINT.format(loop=_loop_over(paths))
            return variant.plus(f"checkpoint {len(paths)} of {len(blocks)} blocks", lines, changes=changes)

        return leaving(
            largest(lambda count: self.total_bytes(leaving(count)), self._limit_bytes, 1, 1, len(blocks)) or 1
        )

    def accumulate(self, variant: _Variant) -> _Variant | None:
        whole = self._base.labels.batch_size or 1
        if whole == 1:
            return None
        changes = replace(variant.changes, keeps_gradients=self._trains)
        most = self._predictor.largest_batch(
            self._limit_bytes, self._total_of, (variant.spec, changes), ceil(whole / 2)
        )
        count = ceil(whole / max(most, 1))
        spec, changes = self._predictor.with_batch(size := ceil(whole / count), variant.spec, changes)
        return variant.plus(
            f"{'accumulate the gradients of' if self._trains else 'split the batch into'} {count} batches of {size}",
            (_ACCUMULATE if self._trains else _SPLIT).format(size=size),
            spec=spec,
            changes=changes,
            same_gradients=variant.same_gradients and not self._base.mixes_samples,
            repeats=whole / size,
        )

    def lower_precision(self, variant: _Variant) -> _Variant | None:
        spec, models = variant.spec, self._base.models
        if self._base.labels.precision not in _FULL_PRECISIONS:
            return None
        if spec.kind == "model" and not self._trains:
            lines = "model.to(torch.bfloat16)  # And the same for each input of floats."
            return variant.plus("cast to bf16", lines, spec=replace(spec, precision="bf16"), same_gradients=False)
        if spec.kind == "model":
            lines = f'with torch.autocast("{spec.device}", torch.bfloat16):\n    loss = loss_fn(model(x), y)'
            return variant.plus(
                "autocast to bf16", lines, spec=replace(spec, precision="amp_bf16"), same_gradients=False
            )
        names = (f"model.get_submodule({path!r})" if path else "model" for path in models)
        lines = "\n".join(_AUTOCAST.format(model=name, device=spec.device) for name in names)
        changes = replace(variant.changes, autocast=tuple(models.values()))
        return variant.plus("autocast to bf16", lines, changes=changes, same_gradients=False)

    def shard(self, variant: _Variant) -> _Variant | None:
        """Each rank has a batch of the same size, so the gradients are those of more samples."""
        spec = variant.spec
        if not (self._trains and spec.kind == "model" and spec.device == "cuda"):
            return None

        def on(ranks: int) -> _Variant:
            lines = _SHARD.format(ranks=ranks, loop=_loop_over(self._predicted(sharded(ranks)).shards))
            return variant.plus(
                f"shard over {ranks} GPUs with FSDP", lines, spec=sharded(ranks).spec, same_gradients=False
            )

        def sharded(ranks: int) -> _Variant:
            return replace(variant, spec=replace(spec, ranks=ranks, parallel="fsdp"))

        if self.total_bytes(sharded(MAX_RANKS)) > self._limit_bytes:
            return None
        ranks = max(spec.ranks or 2, 2)
        while ranks < MAX_RANKS and self.total_bytes(sharded(ranks)) > self._limit_bytes:
            ranks = min(2 * ranks, MAX_RANKS)
        return on(ranks)

    def remedy(self, variant: _Variant) -> Remedy:
        found, before = self._with_whole_batch(self._predicted(variant)), self._base.flops
        return Remedy(
            name=", and ".join(variant.names),
            allocated_bytes=found.peak.bytes,
            reserved_bytes=found.reserved_bytes,
            total_bytes=self.total_bytes(variant),
            extra_flops=None
            if found.flops is None or before is None
            else max(round(found.flops * variant.repeats) - before, 0),
            same_gradients=variant.same_gradients,
            how="\n".join(variant.lines),
        )

    def fitting(self, plain: _Variant) -> Iterator[_Variant]:
        """Each kind alone. If none fits on one device, the kinds are added to each other while they help."""

        def tried(kind: Callable[[_Variant], _Variant | None], start: _Variant) -> _Variant | None:
            with suppress(RunError):  # The model does not work with this change.
                if (variant := kind(start)) and self.total_bytes(variant) < self.total_bytes(start):
                    return variant
            return None

        alone = filter(None, (tried(kind, plain) for kind in (self.accumulate, self.checkpoint, self.lower_precision)))
        fitting = [variant for variant in alone if self.total_bytes(variant) <= self._limit_bytes]
        yield from fitting
        if sharded := tried(self.shard, plain):
            yield sharded
        combined = plain
        for kind in (self.accumulate, self.checkpoint, self.lower_precision, self.shard):
            if fitting or (sharded and kind == self.shard and combined == plain):
                return
            combined = tried(kind, combined) or combined
            if self.total_bytes(combined) <= self._limit_bytes:
                yield combined
                return


def remedies(predictor: Predictor, limit_bytes: int) -> list[Remedy]:
    """The cheapest first: those for one device, then those that keep the gradients, then by their extra FLOPs."""
    search = _Search(predictor, limit_bytes)
    found = [(variant, search.remedy(variant)) for variant in search.fitting(_Variant(predictor.spec, Changes()))]
    found.sort(key=lambda each: (each[0].spec.ranks or 1, not each[1].same_gradients, each[1].extra_flops or 0))
    return [remedy for _, remedy in found]
