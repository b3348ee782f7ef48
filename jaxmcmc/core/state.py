"""The state that a chain goes on from."""

from typing import Any

import numpy as np

from jaxmcmc.core.arrays import PyTree, repeat
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point


class State(Struct):
    """One chain's state. In a `Result`, every array has a leading chain axis."""

    position: PyTree
    point: Point
    """The position in the kernel's coordinates, with its cached density."""
    tuning: PyTree
    valid: Any
    """False if the chain was started, under a trace, where it cannot be."""

    @classmethod
    def of_chains(cls, positions: PyTree, points: Point, tuning: PyTree, valid: Any) -> State:
        return cls(positions, points, repeat(tuning, len(valid)), valid)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.valid)
