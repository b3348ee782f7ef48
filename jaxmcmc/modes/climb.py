"""From any point to a normal that fits the mode above it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.random import Seed, stream_in_loop
from jaxmcmc.core.target import Target
from jaxmcmc.hmc.fisher import fit_metric
from jaxmcmc.importance.batches import batch_width
from jaxmcmc.importance.weights import normalise, usable
from jaxmcmc.modes.atlas import MOST_TAIL, Atlas, Mode
from jaxmcmc.tracing.batching import in_batches

MOST_STEPS = 24
_NEGLIGIBLE = 25.0
"""A log mass this far below the greatest does not matter."""
_STRIDES = (0.0, 1 / 256, 1 / 32, 1 / 8, 1 / 3, 1.0, 3.0, 10.0)


def climb(target: Target, atlas: Atlas, start: Mode, seed: Seed) -> tuple[Atlas, jax.Array]:
    """Fit a normal to the scores at its own draws, and take its Newton step, until it settles.

    Returns the atlas with the mass that it had not explained, and whether that is a separate mode.
    """
    size, dtype = target.size, target.dtype
    pairs = max(32, 2 * len(start.metric.basis) + 8)
    width = batch_width(target, size)

    def refit(state: PyTree) -> PyTree:
        step, patience, mode, *_ = state
        normals = lax.optimization_barrier(stream_in_loop(seed, step, dtype).normal((pairs, size)))
        normals = jnp.concatenate([normals, -normals])
        points = in_batches(lambda z: target.evaluate(mode.place(z), True), width)(normals)
        sound = jnp.isfinite(points.logdensity) & jnp.all(jnp.isfinite(points.gradient), axis=1)
        count = jnp.sum(sound, dtype=dtype)
        both = jnp.where(sound[:, None], jnp.stack([points.x - mode.centre, points.gradient]), 0)
        shift, slope = means = jnp.sum(both, axis=1) / jnp.maximum(count, 1)
        x, score = jnp.where(sound[:, None], both - means[:, None], 0) * lax.rsqrt(count + 1)
        growth = jnp.where(count == len(sound), 25, 1.2).astype(dtype)  # beside a wall, hardly any
        metric = fit_metric(x, score, count, growth, mode.metric)

        newton = metric.whiten_gradient(slope)
        line = jnp.outer(jnp.asarray(_STRIDES, dtype), metric.unwhiten(newton))
        line += (mode.centre + shift)[None]
        remaining = jnp.mean(newton**2)
        best = jnp.argmax(usable(in_batches(target.evaluate, width)(line).logdensity))
        # The last steps head for the mean, not for the peak, which may hold little of the mass.
        fitted = Mode.of(line[jnp.where(remaining < 1, _STRIDES.index(1), best)], metric)
        change = jnp.abs(fitted.log_volume - mode.log_volume) / math.sqrt(size)
        # Only a normal mode settles exactly. Any other wavers, so it gets a few steps once close.
        settled = (remaining < 0.01 / size) & (change < 0.01) | (count == 0)
        close = (remaining < 1) & (change < 0.6)
        patience = jnp.where(settled, 0, patience - close.astype(jnp.int32))
        log_weights = points.logdensity + jnp.sum(normals**2, axis=1) / 2 + mode.log_volume
        return step + 1, patience, fitted, points.x, points.logdensity, log_weights

    def climbing(state: PyTree) -> Any:
        return (state[0] < MOST_STEPS) & (state[1] > 0)

    rows = jnp.zeros((2 * pairs, size), dtype)
    first = (jnp.int32(0), jnp.int32(3), start, rows, rows[:, 0], rows[:, 0])
    _, patience, mode, rows, actual, log_weights = lax.while_loop(climbing, refit, first)

    excess = actual - jax.vmap(atlas.log_density)(rows)
    weights, log_total = normalise(log_weights)
    unexplained = jnp.where(excess > 0, -jnp.expm1(-excess), 0)
    share = jnp.sum(weights * unexplained) / jnp.sum(weights)
    log_mass = jnp.where(share > 0.4, log_total + jnp.log(share / len(rows)), -jnp.inf)
    apart = jnp.mean(excess, where=jnp.isfinite(actual)) > 3 + size
    masses = atlas.modes.log_mass
    matters = log_mass > jnp.max(masses) - _NEGLIGIBLE
    # A negligible mode is kept too, if it is real, or it would surprise the search for ever.
    kept = (log_mass > jnp.min(masses)) & (matters | apart & (patience == 0))
    # The worse the normal fits, the more the weights of its own draws vary.
    misfit = len(rows) * jnp.sum(weights**2) / jnp.sum(weights) ** 2 - 1
    mode = mode.replace(log_mass=log_mass, tail=jnp.clip(misfit, 0, MOST_TAIL))
    atlas = lax.cond(kept, atlas.including, lambda _: atlas, mode)
    return atlas, kept & matters & apart
