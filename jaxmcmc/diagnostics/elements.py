"""Number the scalars of a pytree, and find them by name, for tables and plots."""

import bisect
import difflib
import itertools
import math
import re

import numpy as np

from jaxmcmc.core.names import element_name


class Elements:
    """The scalars of named leaves, numbered in order. Names are made only when asked for."""

    def __init__(self, shapes: list[tuple[str, tuple[int, ...]]]) -> None:
        self._shapes = shapes
        self._leaves = {name: leaf for leaf, (name, _) in enumerate(shapes)}
        self._starts = [0, *itertools.accumulate(math.prod(shape) for _, shape in shapes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, number: int) -> tuple[int, tuple[int, ...]]:
        """Which leaf holds this scalar, and at which index."""
        leaf = bisect.bisect_right(self._starts, number) - 1
        index = np.unravel_index(number - self._starts[leaf], self._shapes[leaf][1])
        return leaf, tuple(map(int, index))

    def name(self, number: int) -> str:
        leaf, index = self.locate(number)
        return element_name(self._shapes[leaf][0], index)

    def offsets(self) -> np.ndarray:
        """Each scalar's place within its own leaf."""
        return np.arange(len(self)) - np.repeat(self._starts[:-1], np.diff(self._starts))

    def find(self, name: str) -> np.ndarray:
        """The numbers of a leaf (`w`), part of one (`w[1]`) or a scalar (`w[1, 2]`), so shaped."""
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, not {name!r}")
        stem, index = name, []
        if name not in self._leaves and (match := re.fullmatch(r"(.*)\[(\d+(, *\d+)*)\]", name)):
            stem, index = match[1], [int(i) for i in match[2].split(",")]
        if stem not in self._leaves:
            nearest = difflib.get_close_matches(stem, self._leaves, n=8, cutoff=0)
            raise ValueError(f"there is no variable {stem!r}; the nearest names are {nearest}")
        leaf = self._leaves[stem]
        shape = self._shapes[leaf][1]
        if len(index) > len(shape) or any(i >= size for i, size in zip(index, shape)):
            raise ValueError(f"there is no element {name!r}, since {stem!r} has shape {shape}")
        rest = shape[len(index) :]
        first = sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index))
        return self._starts[leaf] + first + np.arange(math.prod(rest)).reshape(rest)
