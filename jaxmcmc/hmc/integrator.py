"""The leapfrog step, with momentum and force in whitened space."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import matmul, template_of
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Leaf, Point, Target
from jaxmcmc.hmc.metric import Metric, Scales

DIVERGENCE = 1000.0
"""An energy error above this is a divergence."""


class Phase(Struct):
    point: Point
    momentum: jax.Array
    force: jax.Array
    kinetic: jax.Array

    @property
    def energy(self) -> jax.Array:
        return self.kinetic - self.point.logdensity


class Stride(NamedTuple):
    """The coefficients of one step. Any two keep it reversible and volume preserving."""

    drift: Any
    kick: Any

    @classmethod
    def leapfrog(cls, size: Any) -> Stride:
        return cls(size, size / 2)

    @classmethod
    def rotation(cls, size: Any) -> Stride:
        """Exact for a standard normal with any mean: the step turns (z, p) through `size`."""
        return cls(jnp.sin(size), jnp.tan(size / 2))


class Dynamics(NamedTuple):
    target: Target
    metric: Metric | Scales

    def launch(self, point: Point, momentum: jax.Array) -> Phase:
        return Phase(point, momentum, self._force(point), matmul(momentum, momentum) / 2)

    def step(self, phase: Phase, stride: Stride) -> tuple[Phase, jax.Array]:
        """The next phase, and the gain in log density that the two forces account for."""
        halfway = phase.momentum + stride.kick * phase.force
        x = phase.point.x + self.metric.colour(stride.drift * halfway)
        point = self.target.evaluate(x, gradient=phase.point.gradient is not None)
        force = self._force(point)
        momentum = halfway + stride.kick * force
        work = stride.drift / 2 * matmul(halfway, phase.force + force)
        return Phase(point, momentum, force, matmul(momentum, momentum) / 2), work

    def _force(self, point: Point) -> jax.Array:
        return jnp.zeros_like(point.x) if point.gradient is None else self.metric.pull(slope(point))


def slope(point: Point) -> jax.Array:
    """The gradient, with zero where there is none: any force that depends on x alone is exact."""
    if point.gradient is None:
        return jnp.zeros_like(point.x)
    return jnp.where(jnp.isfinite(point.gradient), point.gradient, 0)


def why_no_gradient(target: Target) -> str | None:
    """JAX's reason, if it cannot differentiate the density with respect to the moving leaves."""
    leaves, structure = jax.tree.flatten(target.density)
    return _try_gradient(
        structure, tuple(template_of(leaves)), target.leaves, target.moving.indices
    )


@functools.lru_cache(64)
def _try_gradient(
    structure: Any, inputs: tuple[Any, ...], leaves: tuple[Leaf, ...], moving: tuple[int, ...]
) -> str | None:
    def gradient(inputs: tuple[Any, ...], position: list[jax.Array]) -> Any:
        return jax.grad(structure.unflatten(inputs), moving)(*position)

    try:
        jax.eval_shape(gradient, inputs, [leaf.template for leaf in leaves])
    except (NotImplementedError, TypeError, ValueError) as error:
        return str(error)
    return None
