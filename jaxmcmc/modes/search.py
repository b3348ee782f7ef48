"""Finding modes: pick a start, climb from it, and keep the mass that the atlas did not know of."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.adaptation.fisher import fit_metric
from jaxmcmc.core.arrays import PyTree, select, take
from jaxmcmc.core.noise import Seed, Stream
from jaxmcmc.core.target import Target
from jaxmcmc.hamiltonian.metric import Metric
from jaxmcmc.importance.weights import normalise, usable
from jaxmcmc.modes.atlas import Atlas, Mode

MOST_EFFORT = 2**23
THOROUGH_SIZE = 5
"""Up to this many dimensions, that effort finds a far mode that is ten times narrower."""

_CLIMBS = 24
_STRIDES = (0.0, 1 / 256, 1 / 32, 1 / 8, 1 / 3, 1.0, 3.0, 10.0)
_WIDTHS, _UNITS = (3.0, 1000.0), (2.0, 200.0)
"""How far scouts go from a known mode: half of them in its own widths, and half in plain units."""


def search(
    target: Target,
    atlas: Atlas,
    seed: Seed,
    starts: jax.Array,
    visits: Any,
    scouts: Any,
    effort: int = MOST_EFFORT,
) -> Atlas:
    """Climb from the first `visits` unconstrained `starts`, and then from what `scouts` find.

    Each scout computes about `effort` numbers at most.
    """

    def expedition(index: jax.Array, atlas: Atlas) -> Atlas:
        stream = Stream(seed, index, target.dtype)
        home = take(atlas.modes, (stream.uniform() * atlas.count.astype(target.dtype)).astype(int))
        scouting = (index >= visits) & (atlas.count > 0)
        route, fallback = stream.seed(), starts[index % len(starts)]
        x = lax.cond(scouting, lambda: _scout(target, atlas, home, route, effort), lambda: fallback)
        # Starting narrow keeps the climb within the basin that it starts in.
        metric = Metric.identity(target.size, target.dtype).replace(scale=home.metric.scale / 50)
        start = Mode(x, metric, home.log_mass)
        return atlas.including(_climb(target, atlas, start, stream.seed()))

    return lax.fori_loop(0, visits + scouts, expedition, atlas)


def surprises(target: Target, atlas: Atlas, rows: jax.Array) -> jax.Array:
    """How much of the fall from the summit that the atlas expects at each row does not happen."""
    summit = jnp.max(jax.vmap(lambda mode: mode.log_mass - mode.log_volume)(atlas.modes))
    actual, expected = jax.vmap(target.evaluate)(rows).logdensity, atlas.log_density(rows)
    return usable((actual - expected) / (summit + target.size - expected))


def _scout(target: Target, atlas: Atlas, home: Mode, seed: Seed, effort: int) -> jax.Array:
    """Of many points at about one distance from `home`, the one that the atlas explains worst.

    A narrow mode's basin is a tiny share of that shell, and a climb from each point would be slow.
    """
    size, dtype = target.size, target.dtype
    assert target.density is not None
    trace = target.density.trace
    batch = min(256, max(4, 2**20 // max(trace.largest, size)))
    affordable = min(
        effort // (trace.work + 30 * size + size**2), 64 * 4 ** min(size, THOROUGH_SIZE)
    )
    kind, distance, luck = Stream(seed, 0, dtype).uniform((3,))
    near, far = jnp.log(jnp.asarray([_UNITS, _WIDTHS], dtype))[(kind < 0.5).astype(int)]

    def survey(index: jax.Array, best: PyTree) -> PyTree:
        stream = Stream(seed, index + 1, dtype)
        radii = jnp.exp(near + distance * (far - near) + stream.uniform((batch, 1)) / 2)
        steps = stream.normal((batch, size))
        steps *= radii * lax.rsqrt(jnp.sum(steps**2, axis=1, keepdims=True))
        rows = jnp.where(kind < 0.5, home.place(steps), home.centre[None] + steps)
        surprise = surprises(target, atlas, rows)
        # Where the atlas fits the tails badly, surprise misleads, so some scouts ignore it.
        surprise = jnp.where((luck < 0.2) & (surprise > -jnp.inf), 0, surprise)
        top = jnp.argmax(surprise)
        return select(surprise[top] > best[0], (surprise[top], rows[top]), best)

    batches = jnp.where(luck < 0.2, 1, max(1, affordable // batch))
    return lax.fori_loop(0, batches, survey, (jnp.asarray(-jnp.inf, dtype), home.centre))[1]


def _climb(target: Target, atlas: Atlas, start: Mode, seed: Seed) -> Mode:
    """Fit a normal to the scores at its own draws, and take its Newton step, until it settles."""
    size, dtype = target.size, target.dtype
    pairs = max(32, 2 * len(start.metric.basis) + 8)

    def evaluate(rows: jax.Array, gradient: bool) -> Any:
        return jax.vmap(lambda x: target.evaluate(x, gradient))(rows)

    def refit(state: PyTree) -> PyTree:
        step, patience, mode, *_ = state
        normals = Stream(seed, step, dtype).normal((pairs, size))
        points = evaluate(mode.place(jnp.concatenate([normals, -normals])), True)
        sound = jnp.isfinite(points.logdensity) & jnp.all(jnp.isfinite(points.gradient), axis=1)
        count = jnp.sum(sound, dtype=dtype)

        def centred(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
            mean = jnp.sum(jnp.where(sound[:, None], rows, 0), axis=0) / jnp.maximum(count, 1)
            return mean, jnp.where(sound[:, None], rows - mean[None], 0) / jnp.sqrt(count + 1)

        (shift, x), (slope, score) = centred(points.x - mode.centre[None]), centred(points.gradient)
        growth = jnp.where(jnp.all(sound), 25, 1.2).astype(dtype)  # beside a wall, hardly any
        metric = fit_metric(x, score, count, growth, mode.metric)
        newton = metric.pull(slope)
        line = jnp.outer(jnp.asarray(_STRIDES, dtype), metric.colour(newton))
        line += (mode.centre + shift)[None]
        remaining = jnp.mean(newton**2)
        best = jnp.argmax(usable(evaluate(line, False).logdensity))
        # The last steps head for the mean, not for the peak, which may hold little of the mass.
        fitted = Mode(
            line[jnp.where(remaining < 1, _STRIDES.index(1), best)], metric, mode.log_mass
        )
        change = jnp.abs(fitted.log_volume - mode.log_volume) / math.sqrt(size)
        # Only a normal mode settles exactly. Any other wavers, so it gets a few steps once close.
        settled = (remaining < 0.05) & (change < 0.15) | (count == 0)
        patience = jnp.where(
            settled, 0, patience - ((remaining < 1) & (change < 0.6)).astype(np.int32)
        )
        return step + 1, patience, fitted, mode, points.x, points.logdensity

    rows = jnp.zeros((2 * pairs, size), dtype)
    first = (jnp.int32(0), jnp.int32(3), start, start, rows, rows[:, 0])
    *_, mode, rows, actual = lax.while_loop(lambda s: (s[0] < _CLIMBS) & (s[1] > 0), refit, first)

    log_weights = actual - mode.log_prob(rows) - math.log(len(rows))
    unexplained = jnp.log1p(-jnp.exp(jnp.minimum(atlas.log_density(rows) - actual, 0)))
    whole, new = normalise(log_weights)[1], normalise(log_weights + unexplained)[1]
    return mode.replace(log_mass=jnp.where(new > whole - 1, new, -jnp.inf))
