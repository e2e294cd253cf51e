"""Counts the samples in a script's steps. A count that is not clear is None, and never a guess."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from torch import nn

from benchsuite.runner.worker.script.observed import Call, Observed

# If this share of the steps has one batch size, it is the script's. The others are the ends of epochs.
USUAL_SHARE = 0.7
# Their models take the batch in the first dimension.
_BATCH_FIRST_LIBRARIES = ("transformers.", "timm.", "torchvision.", "diffusers.")


def _learning_calls(step: Observed) -> list[Call]:
    """Without an evaluation or a teacher, if the step trains."""
    with_grad = [call for call in step.calls if call.with_grad]
    return [call for call in with_grad if call.training] or with_grad or step.calls


def _loaded_sizes(step: Observed) -> list[int | None] | None:
    """The batch size of each batch from the step's DataLoader. None if the step uses several loaders."""
    loaders = [sizes for key, sizes in step.batches.items() if len(step.batches) == 1 or key not in step.evaluated]
    return None if len(loaders) > 1 else next(iter(loaders), [])


def loaded_size(step: Observed) -> int | None:
    return next(iter(_loaded_sizes(step) or ()), None)


def batch_dimension(steps: Sequence[Observed], root: nn.Module) -> int | None:
    """Which of the first two dimensions of the model's input is the batch. The best evidence comes first."""
    modules = list(root.modules())
    inputs = [(step, calls[0]) for step in steps if (calls := _learning_calls(step)) and len(calls[0].shape) > 1]
    for step, call in inputs:
        for sizes in (_loaded_sizes(step) or (), step.batch_sizes_inside):
            if len(found := [at for at in (0, 1) if call.shape[at] in sizes]) == 1:
                return found[0]
    if not inputs or not all(getattr(module, "batch_first", True) for module in modules):
        return None
    call, kinds = inputs[0][1], [type(module) for module in modules]
    is_sequence = len(call.shape) in (3, 5) or (len(call.shape) == 2 and call.is_integer)
    if not is_sequence or any(kind.__module__.startswith(_BATCH_FIRST_LIBRARIES) for kind in kinds):
        return 0
    # A table of positions has a row for each token of a sequence.
    positions = {module.num_embeddings for module in modules if isinstance(module, nn.Embedding)}
    if len(found := [at for at in (0, 1) if call.shape[at] not in positions]) == 1:
        return found[0]
    has_attention = any("Attention" in kind.__name__ or "Attn" in kind.__name__ for kind in kinds)
    return 0 if has_attention and call.shape[0] < call.shape[1] else None


def samples_in(step: Observed, dimension: int | None) -> int | None:
    calls, loaded = _learning_calls(step), _loaded_sizes(step)
    if not calls or loaded is None:
        return None
    own = [call for call in calls if call.model == calls[0].model]
    size = loaded[0] if loaded else None
    if size and all(size in (call.shape[:2] if dimension is None else call.shape[dimension:][:1]) for call in own):
        return size * min(len(loaded), len(own))
    if size and len(loaded) == 1 and sum(sum(call.shape[dimension or 0 :][:1]) for call in own) == size:
        return size  # One batch, in pieces.
    if len(own) != max(step.backward_passes, 1) or any(len(call.shape) < 2 for call in own):
        return None
    if len(own) > 1 and own[1].in_closure:  # An optimizer such as LBFGS evaluates one batch several times.
        if not all(call.repeats_input for call in own[1:]):
            return None
        own = own[:1]
    elif any(call.repeats_input for call in own[1:]):
        return None
    if dimension is None and any(call.shape[0] != call.shape[1] for call in own):
        return None
    sizes = [call.shape[dimension or 0] for call in own]
    if step.backward_passes and any(call.shape and not {*sizes} & {*call.shape[:2]} for call in calls):
        return None  # Another model gets another batch.
    return None if size and sum(sizes) > size * len(loaded) else sum(sizes)


def counted(steps: Sequence[Observed], dimension: int | None) -> tuple[int | None, float | None]:
    """Return the batch size, and the mean number of samples in a step."""
    counts = [count for step in steps if (count := samples_in(step, dimension))]
    if not counts or len(counts) < len(steps):
        return None, None
    [(usual, times)] = Counter(counts).most_common(1)
    return usual if times >= USUAL_SHARE * len(counts) else round(fmean(counts)), fmean(counts)
