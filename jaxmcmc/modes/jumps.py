"""Correcting a population's weights of narrow modes, which tempering lowers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.random import Seed, stream_in_loop
from jaxmcmc.core.target import Target
from jaxmcmc.modes.mixture import Jump, Mixture
from jaxmcmc.modes.search import THOROUGH_SIZE, search, thorough_rays
from jaxmcmc.tracing.batching import in_batches

_TRIES, _ROUNDS = 7, 4


class _Round(NamedTuple):
    number: jax.Array
    values: PyTree
    moved: jax.Array
    log_weights: jax.Array


def jump_between_modes(
    target: Target, seeds: tuple[Seed, Seed], sample: PyTree, values: PyTree, width: int
) -> tuple[PyTree, jax.Array | None]:
    """Search from the `sample`, and jump. Also returns the last round's `Jump.log_weights`."""
    if (known := Mixture.empty(target)) is None:
        return values, None
    particles, rows = len(jax.tree.leaves(values)[0]), jax.vmap(target.unconstrain)(sample)
    # Search thoroughly where that can succeed, and else in proportion to the job. A fit costs
    # about as much as size² particles' moves.
    rays = thorough_rays(target)
    rays = rays if target.size <= THOROUGH_SIZE else min(rays, 2 * particles)
    patience = min(1 + particles // target.size**2, 12)
    mixture = search(target, known, seeds[0], rows, 0, rays, patience)

    def jump_all(last: _Round) -> _Round:
        def jump(particle: jax.Array, value: PyTree) -> Jump:
            stream = stream_in_loop(seeds[1], particle * _ROUNDS + last.number, target.dtype)
            return mixture.jump(target, stream, value, _TRIES)

        batched = in_batches(jump, max(1, width // _TRIES))
        values, _, moved, log_weights = batched(jnp.arange(particles, dtype="int32"), last.values)
        return _Round(last.number + 1, values, jnp.mean(moved, dtype=target.dtype), log_weights)

    def worthwhile(last: _Round) -> jax.Array:
        # The bridge needs a round that began with the weights corrected.
        return (last.moved > 0.05) & (last.number < jnp.where(last.moved > 0.95, 2, _ROUNDS))

    blank = jnp.full((particles, _TRIES + 1), jnp.nan, target.dtype)
    first = _Round(jnp.int32(0), values, (mixture.count > 0).astype(target.dtype), blank)
    last = jax.lax.while_loop(worthwhile, jump_all, first)
    return last.values, last.log_weights
