"""What `tune` found. docs/tune.md defines each field."""

from dataclasses import dataclass, field

TIME_IS_UP = "the budget had too little time left for it"


@dataclass(frozen=True, kw_only=True)
class Change:
    """`speedup` is the time without it divided by the time with it. `how` has its lines of PyTorch or of the shell."""

    name: str
    speedup: float
    how: str
    caution: str | None = None
    # The other changes that were not there when `speedup` was measured.
    measured_without: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Tried:
    """One candidate, on top of the changes in `added_to`. `rejected` is the reason, or null if it was kept."""

    name: str
    speedup: float | None
    ci95: tuple[float, float] | None
    rejected: str | None
    added_to: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Gain:
    """The time that all layers of one kind save in a step."""

    kind: str
    ms: float


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A combination of changes, measured against the unchanged run. With no change, only `speedup` is set, to 1."""

    speedup: float = 1.0
    ci95: tuple[float, float] | None = None
    flags: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    pairs: int = 0
    # Each of these pairs has the unchanged run first.
    step_ms: tuple[float, float] | None = None
    peak_bytes: tuple[int, int] | None = None
    # Of compiling or exporting for the first time, and the steps that repay that.
    compile_s: float | None = None
    repaid_after_steps: int | None = None
    # Whether the same seed gives other random numbers, as in dropout or in augmentations.
    other_random_numbers: bool = False
    # What was compared with the unchanged run.
    checked: str | None = None
    gains: list[Gain] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Tuning(Answer):
    """The answer that keeps the precision, and all else."""

    tried: list[Tried]
    lower_precision: Answer | None
    seconds: float
    notes: list[str] = field(default_factory=list)
