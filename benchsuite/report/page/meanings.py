"""What the words and the columns of the page mean. Each is shown where it is used."""

from collections.abc import Iterable

MEANINGS = {
    "slower": "The step takes longer by at least the threshold, and noise cannot explain that.",
    "faster": "The step takes less time by at least the threshold, and noise cannot explain that.",
    "same": "Any change is smaller than the threshold.",
    "inconclusive": "The noise is too large to tell whether the step changed by the threshold. More --processes or"
    " `benchsuite ab` can tell.",
    "incomparable": "The two runs did different work, or ran on different kinds of machine.",
    "broken": "It ran in the baseline, and does not run now.",
    "fixed": "It did not run before, and runs now.",
    "added": "It has no baseline yet.",
    "missing": "Only the baseline has it.",
    "unsupported": "It cannot run with these settings or on this machine. That is no failure.",
    "Own ms": "The layer's time without the layers that it called.",
    "Host ms": "The time that the host spent in the layer, mostly to launch its kernels.",
    "Peak": "The most memory that the layer added while it ran, in forward or in backward. It includes the layers"
    " that it called, but not its weights.",
    "Own peak": "The same without the layers that it called.",
    "Saved": "The tensors that the layer keeps from forward until backward needs them.",
    "Bound": "What limits the layer: the speed of arithmetic (compute), the speed of memory (memory), or the cost of"
    " Python and of calling operators (overhead).",
}


def of(words: Iterable[str | None]) -> list[tuple[str, str]]:
    used = set(words)
    return [(word, meaning) for word, meaning in MEANINGS.items() if word in used]
