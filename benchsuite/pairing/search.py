"""Chooses the versions that `bisect` tests. Any answer may be wrong, so it keeps a probability for each version."""

from collections.abc import Mapping, Sequence

import numpy as np

# The assumed chance that one answer is wrong.
ERROR = 0.03
# The assumed chance that a version fails if its neighbour was skipped.
NEAR_SKIPPED = 0.6


class Search:
    """`parents` has each version after the good one, parents first. The last is the bad one."""

    def __init__(self, parents: Mapping[str, Sequence[str]]) -> None:
        self.skipped: list[str] = []
        self._parents, self._names = parents, list(parents)
        self._place = {name: at for at, name in enumerate(parents)}
        # A version is bad if it contains the first bad one.
        self._contains = np.eye(len(parents), dtype=bool)
        for at, name in enumerate(parents):
            for parent in filter(self._place.__contains__, parents[name]):
                self._contains[at] |= self._contains[self._place[parent]]
        self._chances = np.full(len(parents), 1 / len(parents))

    def _weigh(self, factors: "np.typing.NDArray[np.float64]") -> None:
        self._chances *= factors
        self._chances /= self._chances.sum()

    def observe(self, name: str, *, is_bad: bool) -> None:
        self._weigh(np.where(self._contains[self._place[name]] == is_bad, 1 - ERROR, ERROR))

    def clear(self, names: Sequence[str]) -> None:
        """A direct comparison, which counts as two answers, showed that the change is not in these versions."""
        self._weigh(np.where(np.isin(self._names, names), ERROR**2, 1.0))

    def suspects(self) -> tuple[list[str], float]:
        """The likeliest version with those that no test can tell from it, and their probability."""
        best = int(self._chances.argmax())
        alike = np.ones(len(self._names), dtype=bool)
        for name, row in zip(self._names, self._contains, strict=True):
            if name not in self.skipped:
                alike &= row == row[best]
        return [self._names[at] for at in np.flatnonzero(alike)], float(self._chances[alike].sum())

    def around(self, suspects: Sequence[str], good: str) -> tuple[str, str]:
        """The nearest versions before and from the suspects on that have not been skipped."""
        before = self._parents[suspects[0]][0]
        while before in self.skipped:
            before = self._parents[before][0] if before in self._parents else good
        later = np.flatnonzero(self._contains[:, self._place[suspects[0]]])
        return before, next(self._names[at] for at in later if self._names[at] not in self.skipped)

    def next(self) -> str | None:
        """The version whose answer is least certain."""
        bad = np.array([self._chances[row].sum() for row in self._contains])
        value = np.minimum(bad, 1 - bad)
        value[-1] = 0
        for name in filter(self._place.__contains__, self.skipped):
            value *= 1 - NEAR_SKIPPED ** np.abs(np.arange(len(value)) - self._place[name])
        return self._names[int(value.argmax())] if value.max() > 1e-12 else None
