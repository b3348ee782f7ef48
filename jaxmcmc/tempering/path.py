"""The path reference^(1 - beta) * target^beta, from a law that can be drawn from to the target."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.random import Stream
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.core.target import Target
from jaxmcmc.dist.product import Product


class WideNormal(Struct):
    """Independent normals on the unconstrained scale, as a law of natural values."""

    frame: Target
    centre: jax.Array
    scale: jax.Array

    def noise(self, stream: Stream) -> jax.Array:
        return stream.normal(self.centre.shape)

    def draw(self, noise: jax.Array) -> PyTree:
        return self.frame.constrain(self.centre + self.scale * noise)[0]

    def log_prob(self, value: PyTree) -> jax.Array:
        x = self.frame.unconstrain(value)
        z, log_jacobian = (x - self.centre) / self.scale, self.frame.constrain(x)[1]
        free = -jnp.sum(z**2 / 2 + jnp.log(self.scale * math.sqrt(2 * math.pi)))
        return free if log_jacobian is None else free - log_jacobian


Reference = Product | WideNormal


class Tempered(Struct):
    """A density on the path. It is on the natural scale, so no kernel's Jacobian is tempered."""

    density: Any
    reference: Reference
    beta: jax.Array
    structure: Any = static()

    def __call__(self, *arguments: PyTree) -> jax.Array:
        position = self.structure.unflatten(jax.tree.leaves(arguments))
        lp = self.density(position)
        rest = (1 - self.beta) * self.reference.log_prob(position).astype(lp.dtype)
        return self.beta * lp + jnp.where(self.beta < 1, rest, 0)


def tempered(target: Target, reference: Reference, beta: jax.Array) -> Target:
    """The target at a `beta` above 0."""
    return target.replace(density=Tempered(target.density, reference, beta, target.whole.structure))


def log_density_ratio(
    target: Target, reference: Reference, value: PyTree
) -> tuple[jax.Array, jax.Array]:
    """log(target / reference), -inf where the target's density is not finite; and that density."""
    lp = target.lp_inside(value)
    ratio = lp - reference.log_prob(value).astype(lp.dtype)
    return jnp.where(jnp.isfinite(lp) & ~jnp.isnan(ratio), ratio, -jnp.inf), lp
