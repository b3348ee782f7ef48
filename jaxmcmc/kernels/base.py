"""The classes that kernels derive from."""

from collections.abc import Callable
from typing import Any

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Transition
from jaxmcmc.engine.bind import Sampler


class Kernel(Transition):
    """A Markov transition: settings alone, with no target. Subclasses must define `move`.

    `point.x` is one unconstrained vector, whatever the position's structure and constraints.
    """

    def bind(
        self,
        logdensity: Callable[..., Any] | None,
        data: PyTree = None,
        constraints: PyTree = None,
    ) -> Sampler:
        """A `Sampler` with `init`, `warmup`, `step` and `refresh`, for loops of your own."""
        return Sampler(self, logdensity, data, constraints)


class NaturalKernel(Kernel):
    """A kernel whose `point.x` is the natural value itself, which may hold integers."""

    def check(self, target: Target) -> None:
        target.require_density(type(self).__name__)

    def locate(self, target: Target, value: PyTree, lp: Any = None) -> Point:
        return Point(value, target.lp(value) if lp is None else lp)

    def value(self, target: Target, x: PyTree) -> PyTree:
        return x
