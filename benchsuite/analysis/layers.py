"""Layers' times as a matrix, with a row for each replicate."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations
from typing import Self

import numpy as np
from numpy.typing import NDArray

from benchsuite.analysis.estimate import Array
from benchsuite.results.profile import FUSED, ProfileRecord
from benchsuite.results.result import LayerSamples, Result

# This share of the step is added to every time. Then a missing time has a logarithm, and timer ticks do not matter.
NEGLIGIBLE_SHARE = 2e-4


def overlapping(old_ms: Array, new_ms: Array) -> NDArray[np.bool_]:
    """For each row, whether most of one side's time is in layers that the other has too."""
    shares = [np.sum(one * (other > 0), axis=-1) / one.sum(axis=-1) for one, other in permutations((old_ms, new_ms))]
    return np.asarray(np.maximum(*shares) > 0.5)


def has_hidden_layers(result: Result) -> bool:
    """Whether its compiled code is one row, as it also is in results from before kernels were followed."""
    return result.spec.compile and not (result.profile and any(layer.compiled for layer in result.profile.layers))


@lru_cache(256)
def _groups(kinds: tuple[str, ...]) -> dict[str, NDArray[np.intp]]:
    columns: dict[str, list[int]] = {}
    for number, kind in enumerate(kinds):
        columns.setdefault(kind, []).append(number)
    return {kind: np.array(members) for kind, members in columns.items() if len(members) > 1}


@dataclass(frozen=True)
class LayerTimes:
    paths: Sequence[str]
    kinds: Sequence[str]
    ms: Array

    @classmethod
    def of_samples(cls, samples: LayerSamples) -> Self:
        return cls(samples.paths, samples.kinds, np.array(samples.self_ms))

    @classmethod
    def of_profile(cls, profile: ProfileRecord) -> Self | None:
        rows = [(layer.path, layer.type, ms) for layer in profile.layers if (ms := layer.self_ms or 0.0) > 0]
        outside = {name: ms for name, ms in profile.outside_parts.items() if name != "device idle"}
        if not rows:
            return None
        rows += [(f"({name})", f"({name})", ms) for name, ms in outside.items() if ms > 0]
        paths, kinds, times_ms = zip(*rows, strict=True)
        return cls(paths, kinds, np.array([times_ms]))

    @classmethod
    def of_operators(cls, profile: ProfileRecord) -> Self | None:
        """Sum a profile's times by operator, and treat each operator as a layer."""
        spent_ms: dict[str, float] = defaultdict(float)
        for rows in (*(layer.operators or () for layer in profile.layers), *(profile.outside_operators or {}).values()):
            for operator in rows:
                if operator.ms:
                    spent_ms[operator.name] += operator.ms
        return cls(list(spent_ms), list(spent_ms), np.array([list(spent_ms.values())])) if spent_ms else None

    @classmethod
    def stacked(cls, parts: Sequence[Self]) -> Self:
        """All the rows, over all the paths. A layer that a part lacks gets a time of 0 there."""
        if all(part.paths is parts[0].paths for part in parts):
            return cls(parts[0].paths, parts[-1].kinds, np.concatenate([part.ms for part in parts]))
        layouts = {id(part.paths): part for part in parts}
        kinds = {path: kind for part in layouts.values() for path, kind in zip(part.paths, part.kinds, strict=True)}
        kinds |= {
            path: kind
            for part in layouts.values()
            for path, kind in zip(part.paths, part.kinds, strict=True)
            if kind.endswith(FUSED)
        }
        column = {path: number for number, path in enumerate(kinds)}
        columns = {key: np.array([column[path] for path in part.paths]) for key, part in layouts.items()}
        ms = np.zeros((sum(len(part.ms) for part in parts), len(kinds)))
        row = 0
        for part in parts:
            ms[row : row + len(part.ms), columns[id(part.paths)]] = part.ms
            row += len(part.ms)
        return cls(list(kinds), list(kinds.values()), ms)

    def folded(self, old_rows: int) -> Self:
        """A layer that only one side has is added to its nearest parent that has fused kernels on the other side."""
        fused = {path: at for at, path in enumerate(self.paths) if self.kinds[at].endswith(FUSED)}
        if not fused:
            return self
        ms, kept = self.ms.copy(), []
        sides = [np.asarray(rows.any(axis=0)) for rows in np.split(self.ms, [old_rows])]
        for at, path in enumerate(self.paths):
            names = path.split(".") if path and path not in fused and not path.startswith("(") else []
            parents = (fused.get(".".join(names[:count])) for count in reversed(range(len(names))))
            lacking = [side for side in sides if not side[at]]
            owner = next((each for each in parents if each is not None and lacking and lacking[0][each]), None)
            if owner is None:
                kept.append(at)
            else:
                ms[:, owner] += ms[:, at]
        return type(self)([self.paths[at] for at in kept], [self.kinds[at] for at in kept], ms[:, kept])

    def rows(self, which: slice | list[int]) -> Self:
        return type(self)(self.paths, self.kinds, self.ms[which])

    def renamings(self) -> list[int]:
        """The rows in which most layers have different names than in the previous row."""
        return [1 + int(row) for row in np.flatnonzero(~overlapping(self.ms[:-1], self.ms[1:]))]

    def groups(self) -> dict[str, NDArray[np.intp]]:
        """The columns of each kind that has several."""
        return _groups(tuple(self.kinds))

    def logs(self, step_ms: float) -> Array:
        """A column for each layer, and then one for each of `groups`."""
        sums = [self.ms[:, members].sum(axis=1) for members in self.groups().values()]
        return np.log(np.column_stack([self.ms, *sums]) + NEGLIGIBLE_SHARE * step_ms)
