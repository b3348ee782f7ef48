"""Finding modes: look for a place that is denser than the atlas expects, and climb from it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, select, take
from jaxmcmc.core.random import Seed, Stream, stream_in_loop
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Target
from jaxmcmc.hmc.metric import Metric
from jaxmcmc.importance.batches import batch_width
from jaxmcmc.importance.weights import usable
from jaxmcmc.modes.atlas import MOST_MODES, MOST_TAIL, Atlas, Mode
from jaxmcmc.modes.climb import MOST_STEPS, climb
from jaxmcmc.tracing.batching import in_batches

_RAYS = (2_000, 4_000, 25_000, 200_000, 1_400_000, 10**7)
"""By dimension, how many it takes to find a far mode that is ten times narrower."""
THOROUGH_SIZE = len(_RAYS)

_RADII = 16
"""Points on each ray."""
_SHORT_TRIP = 12
_MOST_WORK = 2**35
_FAR_WIDTHS, _FAR_UNITS = 1000.0, 200.0
_FAINT, _STRONG = 0.03, 0.25
"""Surprises: the least that is worth a climb, and the most that counts as explained."""


def thorough_rays(target: Target) -> int:
    """Enough to hit a basin that fills a tenth of the view in each dimension, if affordable."""
    assert target.density is not None
    work = _RADII * (target.density.trace.work + 8 * target.size) + target.size**2
    if target.size > THOROUGH_SIZE:
        return _MOST_WORK // 32 // work
    return min(_RAYS[target.size - 1], _MOST_WORK // work)


class _Search(Struct):
    atlas: Atlas
    heights: jax.Array
    """The log density at each row, until it is visited."""
    turn: jax.Array
    left: jax.Array
    trip: jax.Array
    """Batches of rays: in all, and for the next scout."""
    misses: jax.Array
    """Since the last new mode: visits to rows, and scouts to whom the atlas was a poor guide."""
    bar: jax.Array
    """The surprise that a climb takes. It rises above rare ones that led nowhere."""


def search(
    target: Target, atlas: Atlas, seed: Seed, rows: jax.Array, visits: Any, rays: Any, patience: Any
) -> Atlas:
    """Climb from the first `visits` unconstrained `rows`, then from surprises among rows and rays.

    Each kind is given up after `patience` misses in a row, and the `rays` once they are used up.
    """
    size, dtype = target.size, target.dtype
    width = batch_width(target, size, 1024 if size <= THOROUGH_SIZE else None)
    heights = usable(in_batches(target.evaluate, width)(rows).logdensity)
    inside = heights[:, None] > -jnp.inf
    ends = jnp.max(jnp.where(inside, jnp.stack([rows, -rows]), -jnp.inf), axis=1)
    region = (ends[0] - ends[1]) / 2, (ends[0] + ends[1]) / 5
    patience = jnp.asarray(patience, jnp.int32)
    batches = (jnp.asarray(rays, jnp.int32) + width - 1) // width

    def take_turn(state: _Search) -> _Search:
        atlas, own = state.atlas, Stream(seed, state.turn, dtype).fork()
        surprises = _surprise(atlas, state.heights, jax.vmap(atlas.log_density)(rows))
        leads = jnp.where((surprises > _STRONG) | (atlas.count == 0), state.heights, -jnp.inf)
        row = jnp.where(state.turn < visits, state.turn, jnp.argmax(leads))
        hopeful = state.misses < patience
        idle = (state.left <= 0) | (atlas.count == 0) | ~hopeful[1]
        visiting = hopeful[0] & (leads[row] > -jnp.inf) & (idle | (state.turn % 2 == 0))
        visiting |= state.turn < visits
        # Near a home that is far from normal, a narrow basin is either large or beyond hope.
        home = _home(atlas, own)
        trip = jnp.minimum(state.trip, jnp.where(home.tail < MOST_TAIL, longest, _SHORT_TRIP))
        trip = jnp.where(visiting | idle, 0, trip)
        surprise, x, explained = _scout(target, atlas, home, region, own, trip, width)
        surprise, x = select(visiting, (jnp.ones_like(surprise), rows[row]), (surprise, x))

        def explore() -> tuple[Atlas, jax.Array]:
            # Starting narrow keeps the climb within the basin that it starts in.
            metric = Metric.identity(size, dtype).replace(scale=home.metric.scale / 50)
            return climb(target, atlas, Mode.of(x, metric), own)

        climbing = surprise > state.bar
        atlas, found = lax.cond(climbing, explore, lambda: (atlas, jnp.asarray(False)))
        poor = ~visiting & (explained < jnp.where(surprise > _STRONG, 0.8, 0.1))
        missed = jnp.stack([visiting & (state.turn >= visits), poor])
        misled = climbing & ~found & ~visiting & ~poor
        return _Search(
            atlas,
            state.heights.at[row].add(jnp.where(visiting, -jnp.inf, 0)),
            jnp.where(idle & ~visiting, last_turn, state.turn + 1),
            state.left - trip,
            jnp.minimum(state.trip + jnp.where(poor, 0, trip), longest),
            jnp.where(found, 0, state.misses + missed.astype(jnp.int32)),
            jnp.where(misled, jnp.minimum(1.2 * surprise, 0.9), state.bar),
        )

    # Where rays are costly, scouts go on long trips only while the atlas proves a good guide.
    longest = batches // jnp.maximum(patience, 1) + 1
    trip = longest if size < THOROUGH_SIZE else longest // 8 + 1
    last_turn, bar = 6 * MOST_MODES, jnp.asarray(_FAINT, dtype)
    first = _Search(atlas, heights, jnp.int32(0), batches, trip, jnp.zeros(2, jnp.int32), bar)
    return lax.while_loop(lambda s: (s.turn < last_turn) & (patience > 0), take_turn, first).atlas


def _surprise(atlas: Atlas, actual: jax.Array, expected: jax.Array) -> jax.Array:
    """How much of the fall from the summit that the atlas expects does not happen."""
    return usable((actual - expected) / (atlas.summit + atlas.modes.centre.shape[1] - expected))


def _home(atlas: Atlas, seed: Seed) -> Mode:
    """A mode to look from: mostly a wide one, from which the others' basins look smallest."""
    modes = atlas.modes
    gumbels = -jnp.log(-Stream(seed, MOST_STEPS, modes.centre.dtype).log_uniform((MOST_MODES + 1,)))
    luck = gumbels[1:] + jnp.where(gumbels[0] > 1.5, 0, modes.log_volume)
    return take(modes, jnp.argmax(jnp.where(modes.log_mass > -jnp.inf, luck, -jnp.inf)))


def _scout(
    target: Target,
    atlas: Atlas,
    home: Mode,
    region: tuple[jax.Array, jax.Array],
    seed: Seed,
    batches: jax.Array,
    width: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The greatest surprise on rays from `home`, its place, and the share of points explained.

    A narrow mode's basin is tiny, so this is brute force. The points of a ray share their random
    numbers, and along it each known mode is a parabola, so a point costs little but the density.
    """
    size, dtype = target.size, target.dtype

    def aim(number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A ray's direction and radii. Most aim at the region; some take the shape of home."""
        stream = stream_in_loop(seed, number, dtype)
        normals = lax.optimization_barrier(stream.normal((size,)))
        aimed = region[0] + region[1] * normals - home.centre
        step = jnp.where(number & 3 == 0, home.metric.unwhiten(normals), aimed)
        unit, length = lax.rsqrt(home.metric.whitened_square(step)), jnp.linalg.norm(step)
        near, far = (2 + size**0.5) * unit, 3 * jnp.linalg.norm(aimed) / length
        beyond = jnp.maximum(_FAR_WIDTHS * unit, _FAR_UNITS / length)
        far = jnp.maximum(far, jnp.where(number & 7 < 2, beyond, 4 * near))
        shares = (jnp.arange(_RADII, dtype=dtype) + (number >> 3 & 7).astype(dtype) / 8) / _RADII
        return step, lax.optimization_barrier(near * jnp.exp(shares * jnp.log(far / near)))

    def look(number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        step, radii = aim(number)

        def add(index: jax.Array, expected: jax.Array) -> jax.Array:
            mode = take(atlas.modes, index)
            height, slope = jax.value_and_grad(mode.log_prob)(home.centre)
            bend = mode.metric.whitened_square(step) / 2
            along = mode.log_mass + height + radii * (jnp.sum(slope * step) - radii * bend)
            return jnp.maximum(expected, along)

        expected = lax.fori_loop(0, atlas.count, add, jnp.full_like(radii, -jnp.inf))
        actual = lax.map(lambda r: target.evaluate(home.centre + r * step).logdensity, radii)
        surprises = _surprise(atlas, actual, expected)
        explained = jnp.mean(jnp.abs(surprises) < _STRONG, dtype=dtype)
        # Where the atlas fits the tails badly, all is surprising. A peak along the ray says more.
        beside = jnp.maximum(actual[:-2], actual[2:])
        peaks = jnp.minimum(jnp.pad(_surprise(atlas, actual[1:-1], beside), 1), jnp.abs(surprises))
        surprises = lax.optimization_barrier(jnp.where(peaks > _FAINT, 1 + peaks, surprises))
        best = jnp.max(surprises)
        return best, home.centre + jnp.max(jnp.where(surprises == best, radii, 0)) * step, explained

    def survey(index: jax.Array, state: PyTree) -> PyTree:
        # The climb and the choice of home use the steps before these.
        numbers = MOST_STEPS + 1 + index * width + lax.iota(jnp.int32, width)
        surprises, places, explained = in_batches(look, width)(numbers)
        best = take((surprises, places), jnp.argmax(surprises))
        return *select(best[0] > state[0], best, state[:2]), jnp.mean(explained)

    first = jnp.asarray(-jnp.inf, dtype), home.centre, jnp.ones((), dtype)
    return lax.fori_loop(0, batches, survey, first)
