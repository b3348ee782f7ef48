"""A Laplace fit that needs no Hessian: from any point to a normal for the mode above it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.random import Seed, stream_in_loop
from jaxmcmc.core.target import Target
from jaxmcmc.hmc.fisher import fit_metric
from jaxmcmc.importance.batches import batch_width
from jaxmcmc.importance.weights import normalise, usable
from jaxmcmc.modes.mixture import MOST_TAIL, Mixture, Mode
from jaxmcmc.tracing.batching import in_batches

MOST_STEPS = 24
_NEGLIGIBLE = 25.0
"""A log mass this far below the greatest does not matter."""
_LINE = (0.0, 1 / 256, 1 / 32, 1 / 8, 1 / 3, 1.0, 3.0, 10.0)
"""The multiples of a Newton step that the line search tries."""
_NEW_SHARE = 0.4
"""The least share of a fit's mass that the mixture must leave unexplained."""


class _Fit(NamedTuple):
    step: jax.Array
    patience: jax.Array
    """Steps left once it is close."""
    mode: Mode
    rows: jax.Array
    log_densities: jax.Array
    log_weights: jax.Array
    """Of the last step's draws."""


def fit_mode(
    target: Target, mixture: Mixture, start: Mode, seed: Seed
) -> tuple[Mixture, jax.Array]:
    """Fit a normal to the scores at its own draws, and take its Newton step, until it settles.

    Returns the mixture with the mass that it had not explained, and whether that is a new mode.
    """
    size, dtype = target.size, target.dtype
    pairs = max(32, 2 * len(start.metric.basis) + 8)
    width = batch_width(target, size)

    def refit(fit: _Fit) -> _Fit:
        step, patience, mode, *_ = fit
        normals = lax.optimization_barrier(stream_in_loop(seed, step, dtype).normal((pairs, size)))
        normals = jnp.concatenate([normals, -normals])
        points = in_batches(lambda z: target.evaluate(mode.place(z), True), width)(normals)
        sound = jnp.isfinite(points.logdensity) & jnp.all(jnp.isfinite(points.gradient), axis=1)
        count = jnp.sum(sound, dtype=dtype)
        both = jnp.where(sound[:, None], jnp.stack([points.x - mode.centre, points.gradient]), 0)
        shift, gradient = means = jnp.sum(both, axis=1) / jnp.maximum(count, 1)
        x, score = jnp.where(sound[:, None], both - means[:, None], 0) * lax.rsqrt(count + 1)
        growth = jnp.where(count == len(sound), 25, 1.2).astype(dtype)  # little near a boundary
        metric = fit_metric(x, score, count, growth, mode.metric)

        newton = metric.whiten_gradient(gradient)
        line = jnp.outer(jnp.asarray(_LINE, dtype), metric.unwhiten(newton))
        line += (mode.centre + shift)[None]
        remaining = jnp.mean(newton**2)
        best = jnp.argmax(usable(in_batches(target.evaluate, width)(line).logdensity))
        # The last steps head for the mean, not for the peak, which may hold little of the mass.
        fitted = Mode.of(line[jnp.where(remaining < 1, _LINE.index(1), best)], metric)
        change = jnp.abs(fitted.log_volume - mode.log_volume) / math.sqrt(size)
        # Only a normal mode settles exactly. Any other wavers, so it gets a few steps once close.
        settled = (remaining < 0.01 / size) & (change < 0.01) | (count == 0)
        close = (remaining < 1) & (change < 0.6)
        patience = jnp.where(settled, 0, patience - close.astype(jnp.int32))
        log_weights = points.logdensity + jnp.sum(normals**2, axis=1) / 2 + mode.log_volume
        return _Fit(step + 1, patience, fitted, points.x, points.logdensity, log_weights)

    def unsettled(fit: _Fit) -> jax.Array:
        return (fit.step < MOST_STEPS) & (fit.patience > 0)

    rows = jnp.zeros((2 * pairs, size), dtype)
    first = _Fit(jnp.int32(0), jnp.int32(3), start, rows, rows[:, 0], rows[:, 0])
    _, patience, mode, rows, actual, log_weights = lax.while_loop(unsettled, refit, first)

    excess = actual - jax.vmap(mixture.log_density)(rows)
    weights, log_total = normalise(log_weights)
    unexplained = jnp.where(excess > 0, -jnp.expm1(-excess), 0)
    share = jnp.sum(weights * unexplained) / jnp.sum(weights)
    log_mass = jnp.where(share > _NEW_SHARE, log_total + jnp.log(share / len(rows)), -jnp.inf)
    apart = jnp.mean(excess, where=jnp.isfinite(actual)) > 3 + size
    masses = mixture.modes.log_mass
    matters = log_mass > jnp.max(masses) - _NEGLIGIBLE
    # A negligible mode is kept too, if it is real, or the search would find it again and again.
    kept = (log_mass > jnp.min(masses)) & (matters | apart & (patience == 0))
    # The worse the normal fits, the more the weights of its own draws vary.
    misfit = len(rows) * jnp.sum(weights**2) / jnp.sum(weights) ** 2 - 1
    mode = mode.replace(log_mass=log_mass, tail=jnp.clip(misfit, 0, MOST_TAIL))
    return lax.cond(kept, mixture.including, lambda _: mixture, mode), kept & matters & apart
