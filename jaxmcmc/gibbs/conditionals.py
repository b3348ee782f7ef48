"""Gibbs blocks that are drawn straight from their conditional distribution."""

from typing import Any

import jax

from jaxmcmc.core.arrays import PyTree, select
from jaxmcmc.core.random import Stream, key_template
from jaxmcmc.core.struct import is_valid
from jaxmcmc.core.target import Point, Target, conform, is_whole
from jaxmcmc.core.transition import Info, cast, integer_leaves
from jaxmcmc.dist.product import Product, as_product
from jaxmcmc.kernels.base import Kernel, NaturalKernel
from jaxmcmc.tracing.staging import stage


class Direct(NaturalKernel):
    """A kernel that neither reads nor leaves behind the joint density at its point."""

    def locate(self, target: Target, value: PyTree, lp: Any = None) -> Point:
        return Point(value)

    def _take(self, target: Target, point: Point, value: PyTree, valid: Any) -> tuple[Point, Info]:
        """An invalid draw is counted and dropped, so that one fault does not spread."""
        if (whole := is_whole(value, target.template)) is not None:
            valid = valid & whole
        value = cast(value, target)
        valid = valid & target.contains(value)
        return Point(select(valid, value, point.x)), Info(None, {"invalid": ~valid}, {})


class Exact(Direct):
    """A draw that needs no density and is always accepted."""

    fn: Any

    uses_density = False

    def check(self, target: Target) -> None:
        pass


class Conditional(Exact):
    """`fn(position)` returns the block's distribution given the rest of the position."""

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        name = f"the Conditional for {target.label}"

        def law(result: Any) -> Product:
            if isinstance(result, jax.Array):
                raise TypeError(
                    f"What {name} returns must be a distribution, such as mc.dist.Normal(0, 1), "
                    "not an array. To return the drawn value itself, use Draw."
                )
            return as_product(result, target.template, f"What {name} returns")

        return Conditional(stage(self.fn, target.position_template, name=name, data=data, then=law))

    def integers(self, target: Target) -> set[int]:
        return integer_leaves(target, self.fn.output.template)

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        return self.fn.output.noise(stream)

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        law = self.fn(target.position(point.x))
        return self._take(target, point, law.draw(noise), is_valid(law))


class Draw(Exact):
    """`fn(key, position)` returns a draw of the block given the rest of the position."""

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        name = f"the Draw for {target.label}"

        def value(result: Any) -> PyTree:
            if hasattr(result, "log_prob"):
                raise TypeError(
                    f"In place of a value, {name} gave a distribution. Use Conditional."
                )
            return conform(result, target.template, name)

        arguments = key_template(), target.position_template
        return Draw(stage(self.fn, *arguments, name=name, data=data, then=value))

    def integers(self, target: Target) -> set[int]:
        return integer_leaves(target, self.fn.output)

    def move(
        self, target: Target, noise: jax.Array, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        return self._take(target, point, self.fn(noise, target.position(point.x)), True)
