"""The leapfrog step, with momentum and force in whitened space."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import matmul
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point, Target
from jaxmcmc.hmc.metric import DiagonalMetric, Metric

DIVERGENCE = 1000.0
"""An energy error above this is a divergence."""


class IntegratorState(Struct):
    point: Point
    momentum: jax.Array
    force: jax.Array
    kinetic: jax.Array

    @property
    def energy(self) -> jax.Array:
        return self.kinetic - self.point.logdensity


class Coefficients(NamedTuple):
    """The coefficients of one step. Any two keep it reversible and volume preserving."""

    drift: Any
    kick: Any

    @classmethod
    def leapfrog(cls, size: Any) -> Coefficients:
        return cls(size, size / 2)

    @classmethod
    def rotation(cls, size: Any) -> Coefficients:
        """Exact for a standard normal with any mean: the step turns (z, p) through `size`."""
        return cls(jnp.sin(size), jnp.tan(size / 2))

    def error_from_forces(self, start: IntegratorState, end: IntegratorState) -> jax.Array:
        """The energy error of any number of these steps, if the trapezoid rule held for the forces.

        A step gains kick h.(f + f') + kick^2 (f'^2 - f^2) / 2 of kinetic energy, where h is the
        halfway momentum, and its forces do the work drift h.(f + f') / 2. So the sum telescopes.
        """
        heating = end.kinetic - start.kinetic
        steepening = matmul(end.force - start.force, end.force + start.force)
        ratio = self.drift / (2 * self.kick)
        return (1 - ratio) * heating + ratio * self.kick**2 / 2 * steepening


class Leapfrog(NamedTuple):
    target: Target
    metric: Metric | DiagonalMetric

    def start(self, point: Point, momentum: jax.Array) -> IntegratorState:
        return IntegratorState(point, momentum, self._force(point), matmul(momentum, momentum) / 2)

    def step(self, state: IntegratorState, coefficients: Coefficients) -> IntegratorState:
        drift, kick = coefficients
        halfway = state.momentum + kick * state.force
        x = state.point.x + self.metric.unwhiten(drift * halfway)
        point = self.target.evaluate(x, gradient=state.point.gradient is not None)
        force = self._force(point)
        momentum = halfway + kick * force
        return IntegratorState(point, momentum, force, matmul(momentum, momentum) / 2)

    def _force(self, point: Point) -> jax.Array:
        if point.gradient is None:
            return jnp.zeros_like(point.x)
        return self.metric.whiten_gradient(finite_gradient(point))


def finite_gradient(point: Point) -> jax.Array:
    """The gradient, with zero where there is none: any force that depends on x alone is exact."""
    if point.gradient is None:
        return jnp.zeros_like(point.x)
    return jnp.where(jnp.isfinite(point.gradient), point.gradient, 0)
