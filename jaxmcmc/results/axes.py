"""What a model calls the axes of its variables, and the places along them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

type Dims = Mapping[str, Sequence[str | None]]


class Axes(NamedTuple):
    """It is hashable, as a static field must be."""

    dims: Mapping[str, tuple[str | None, ...]] = frozendict()
    """For each variable, the name of each axis of one draw."""
    coords: Mapping[str, tuple[Any, ...]] = frozendict()

    @classmethod
    def of(cls, dims: Dims, coords: Mapping[str, Any]) -> Axes:
        return cls(*(frozendict({k: tuple(x) for k, x in each.items()}) for each in (dims, coords)))

    def fits(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether the variable has its dims still. The user's `keep` may have reshaped it."""
        dims = self.dims.get(name, ())
        labelled = ((self.coords[x], n) for x, n in zip(dims, shape) if x and x in self.coords)
        return len(dims) <= len(shape) and all(len(labels) == n for labels, n in labelled)

    def labels(self, name: str, shape: tuple[int, ...]) -> list[tuple[str, ...] | None]:
        """For each axis, the text of its coordinates, if they tell its places apart."""
        dims = [*self.dims.get(name, ()) * self.fits(name, shape), *[None] * len(shape)]
        texts = (tuple(map(str, self.coords.get(axis or "", ()))) for axis in dims)
        return [x if len(set(x)) == size else None for size, x in zip(shape, texts)]

    def as_json(self) -> list[Any]:
        """A label that is neither text nor an integer, such as a date, becomes text."""

        def plain(label: Any) -> int | str:
            return int(label) if isinstance(label, int | np.integer) else str(label)

        return [dict(self.dims), {name: list(map(plain, x)) for name, x in self.coords.items()}]
