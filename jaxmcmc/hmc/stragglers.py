"""Telling a chain that is lost from one that has found another mode."""

import math

import jax
import jax.numpy as jnp

from jaxmcmc.core.struct import Struct
from jaxmcmc.hmc.fisher import fisher_scales


class Standing(Struct):
    """Each chain's place after a round."""

    height: jax.Array
    """The mean log density over the round's second half."""
    leader: jax.Array
    climbing: jax.Array
    """1 if it rose by more than chance explains, -1 if it fell by as much, and otherwise 0."""
    behind: jax.Array
    """Whether its surroundings hold negligible mass beside the leader's."""
    lost: jax.Array
    """Whether it is behind and not catching up."""


def standing(x: jax.Array, score: jax.Array, logdensity: jax.Array, before: jax.Array) -> Standing:
    """From one round, shaped (chain, step, ...), and each chain's height in the round `before`."""
    size, length = x.shape[-1], x.shape[1]
    height = jnp.mean(logdensity[:, length // 2 :], axis=1)
    # Height alone would condemn a wide, low mode, so weigh it by a rough volume: at least what the
    # chain has covered, and at most what the curvature allows.
    limits = jnp.asarray([10, 1e8], x.dtype)[:, None, None]
    scales = fisher_scales(jnp.var(x, axis=1)[None], jnp.var(score, axis=1)[None], limits)
    masses = height[None] + jnp.sum(jnp.log(jnp.maximum(scales, jnp.finfo(x.dtype).tiny)), axis=2)
    least, most = jnp.where(jnp.isfinite(masses), masses, -jnp.inf)
    leader = jnp.argmax(least)
    gap = jnp.minimum(height[leader] - height, least[leader] - most)
    margin = 15 + 3 * math.sqrt(size)
    behind = gap > margin
    if len(height) >= 16:
        # Of many chains the leader is an extreme one, as deep in a funnel, and the rest trail it.
        behind &= height < _foot(height, height[leader], margin / 2)
    climb = height - jnp.mean(logdensity[:, : max(1, length // 2)], axis=1)
    climbing = jnp.where(jnp.abs(climb) > 3 + 3 * math.sqrt(size), jnp.sign(climb), 0)
    return Standing(height, leader, climbing, behind, behind & (gap > 4 * (height - before)))


def _foot(heights: jax.Array, top: jax.Array, step: float) -> jax.Array:
    """The lowest of the heights that steps of at most `step` lead down to from `top`."""

    def lower(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return jnp.min(jnp.where(heights >= state[0] - step, heights, state[0])), state[0]

    return jax.lax.while_loop(lambda state: state[0] < state[1], lower, (top, top + jnp.inf))[0]
