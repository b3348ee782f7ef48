"""Telling a chain that is lost from one that has found another mode."""

import math

import jax
import jax.numpy as jnp

from jaxmcmc.adaptation.fisher import fisher_scales
from jaxmcmc.core.struct import Struct


class Standing(Struct):
    """Each chain's place after a round."""

    height: jax.Array
    """The mean log density over the round's second half."""
    leader: jax.Array
    climbing: jax.Array
    behind: jax.Array
    """Whether its surroundings hold negligible mass beside the leader's."""
    lost: jax.Array
    """Whether it is behind and not catching up."""


def standing(x: jax.Array, score: jax.Array, logdensity: jax.Array, before: jax.Array) -> Standing:
    """From one round, shaped (chain, step, ...), and each chain's height in the round `before`."""
    size, length = x.shape[-1], x.shape[1]
    height = jnp.mean(logdensity[:, length // 2 :], axis=1)
    # Height alone would condemn a wide, low mode, so weigh it by a rough volume.
    scales = fisher_scales(jnp.var(x, axis=1), jnp.var(score, axis=1), 10)
    mass = height + jnp.sum(jnp.log(jnp.maximum(scales, jnp.finfo(x.dtype).tiny)), axis=1)
    mass = jnp.where(jnp.isfinite(mass), mass, -jnp.inf)
    leader = jnp.argmax(mass)
    gap = jnp.minimum(height[leader] - height, mass[leader] - mass)
    behind = gap > 15 + 3 * math.sqrt(size)
    climb = height - jnp.mean(logdensity[:, : max(1, length // 2)], axis=1)
    climbing = climb > 3 + 3 * math.sqrt(size)
    return Standing(height, leader, climbing, behind, behind & (gap > 4 * (height - before)))
