"""Number the scalars of a pytree, and find them by name, for tables and plots."""

import bisect
import difflib
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxmcmc.core.names import element_name

type Names = str | Sequence[str] | None
type Labels = Sequence[tuple[str, ...] | None]
"""For each axis of a leaf, what its places are called; None for their indices."""


class Elements:
    """The scalars of named leaves, numbered in order. Names are made only when asked for."""

    def __init__(
        self,
        shapes: list[tuple[str, tuple[int, ...]]],
        labels: Callable[[str, tuple[int, ...]], Labels],
    ) -> None:
        self._shapes, self._labels = shapes, list(itertools.starmap(labels, shapes))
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
        shown = (labels[i] if labels else i for i, labels in zip(index, self._labels[leaf]))
        return element_name(self._shapes[leaf][0], tuple(shown))

    def offsets(self) -> np.ndarray:
        """Each scalar's place within its own leaf."""
        return np.arange(len(self)) - np.repeat(self._starts[:-1], np.diff(self._starts))

    def by_leaf(self, values: np.ndarray) -> list[np.ndarray]:
        """A value for each scalar, as an array for each leaf."""
        pieces = np.split(values, self._starts[1:-1])
        return [x.reshape(shape) for x, (_, shape) in zip(pieces, self._shapes)]

    def select(self, names: Names) -> np.ndarray:
        """The numbers that the names cover, each once; all of them for None."""
        if names is None:
            return np.arange(len(self))
        listed = [names] if isinstance(names, str) else names
        numbers = np.concatenate([np.arange(0), *(self.find(name).ravel() for name in listed)])
        return numbers[np.sort(np.unique(numbers, return_index=True)[1])]

    def find(self, name: str) -> np.ndarray:
        """The numbers of a leaf (`w`), part of one (`w[1]`) or a scalar (`w[1, 2]`), so shaped."""
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, not {name!r}")
        stems = [name, *(name[:i] for i in range(len(name)) if name[i] + name[-1] == "[]")]
        if (stem := max(self._leaves.keys() & stems, key=len, default=None)) is None:
            nearest = difflib.get_close_matches(stems[-1], self._leaves, n=8, cutoff=0)
            raise ValueError(f"there is no variable {stems[-1]!r}; the nearest names are {nearest}")
        leaf = self._leaves[stem]
        shape, labels = self._shapes[leaf][1], self._labels[leaf]
        index = _read(name[len(stem) + 1 : -1].split(","), shape, labels) if stem != name else []
        if index is None:
            known = "".join(f" and labels such as {each[0]!r}" for each in labels if each)
            raise ValueError(
                f"there is no element {name!r}, since {stem!r} has shape {shape}{known}"
            )
        rest = shape[len(index) :]
        first = sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index))
        return self._starts[leaf] + first + np.arange(math.prod(rest)).reshape(rest)


def _read(words: list[str], shape: tuple[int, ...], labels: Labels) -> list[int] | None:
    """The index that these words spell. A label comes before a number, and may hold commas."""
    if not words or not shape:
        return None if words else []
    for count in range(1, len(words) + 1):
        word = ",".join(words[:count]).strip()
        place = _places(labels[0]).get(word, int(word) if word.isdecimal() else shape[0])
        rest = _read(words[count:], shape[1:], labels[1:]) if place < shape[0] else None
        if rest is not None:
            return [place, *rest]
    return None


@functools.lru_cache(8)
def _places(labels: tuple[str, ...] | None) -> dict[str, int]:
    return {label.strip(): place for place, label in enumerate(labels or ())}
