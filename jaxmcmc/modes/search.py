"""Finding modes: look for a place that is denser than the mixture expects, and fit a normal."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, select, take
from jaxmcmc.core.random import Seed, Stream, stream_in_loop
from jaxmcmc.core.target import Target
from jaxmcmc.hmc.metric import Metric
from jaxmcmc.importance.batches import batch_width
from jaxmcmc.importance.weights import usable
from jaxmcmc.modes.laplace import MOST_STEPS, fit_mode
from jaxmcmc.modes.mixture import MOST_MODES, MOST_TAIL, Mixture, Mode
from jaxmcmc.modes.rays import FAR_UNITS, FAR_WIDTHS
from jaxmcmc.tracing.batching import in_batches

_RAYS = (2_000, 4_000, 25_000, 200_000, 1_400_000, 10**7)
"""By dimension, how many it takes to find a far mode that is ten times narrower."""
THOROUGH_SIZE = len(_RAYS)

_RADII = 16
"""Points on each ray."""
_WIDEST = 1024
"""Rays in a batch."""
_SHORT_SCAN = 12
"""In batches of rays."""
_MOST_WORK = 2**35
"""A few seconds' worth of numbers."""
_FAINT, _STRONG = 0.03, 0.25
"""Values of `_excess`: the least that is worth a fit, and the most that counts as explained."""
_NARROWING = 50
"""A fit starts this much narrower than a known mode, to stay within the basin that it starts in."""


def thorough_rays(target: Target) -> int:
    """Enough to hit a basin that fills a tenth of the view in each dimension, if affordable."""
    assert target.density is not None
    work = _RADII * (target.density.trace.work + 8 * target.size) + target.size**2
    if target.size > THOROUGH_SIZE:
        return _MOST_WORK // 32 // work
    return min(_RAYS[target.size - 1], _MOST_WORK // work)


class _Search(NamedTuple):
    mixture: Mixture
    log_densities: jax.Array
    """At each row, until a fit has started from it."""
    turn: jax.Array
    left: jax.Array
    scan: jax.Array
    """Batches of rays: in all, and for the next scan."""
    misses: jax.Array
    """Since the last new mode: fits from rows, and scans that the mixture predicted poorly."""
    threshold: jax.Array
    """The excess that is worth a fit. It rises above rare ones that led nowhere."""


def search(
    target: Target, known: Mixture, seed: Seed, rows: Any, starts: Any, rays: Any, patience: Any
) -> Mixture:
    """Fit from the first `starts` unconstrained `rows`, then from excesses among rows and rays.

    Each kind is given up after `patience` misses in a row, and the `rays` once they are used up.
    """
    size, dtype = target.size, target.dtype
    width = min(batch_width(target, size, _WIDEST if size <= THOROUGH_SIZE else 128), _WIDEST)
    log_densities = usable(in_batches(target.evaluate, width)(rows).logdensity)
    inside = log_densities[:, None] > -jnp.inf
    ends = jnp.max(jnp.where(inside, jnp.stack([rows, -rows]), -jnp.inf), axis=1)
    region = (ends[0] - ends[1]) / 2, (ends[0] + ends[1]) / 5  # the rows' centre and scale
    patience = jnp.asarray(patience, jnp.int32)
    batches = (jnp.asarray(rays, jnp.int32) + width - 1) // width

    def take_turn(state: _Search) -> _Search:
        mixture, own = state.mixture, Stream(seed, state.turn, dtype).fork()
        excesses = _excess(mixture, state.log_densities, jax.vmap(mixture.log_density)(rows))
        leads = jnp.where(
            (excesses > _STRONG) | (mixture.count == 0), state.log_densities, -jnp.inf
        )
        row = jnp.where(state.turn < starts, state.turn, jnp.argmax(leads))
        hopeful = state.misses < patience
        idle = (state.left <= 0) | (mixture.count == 0) | ~hopeful[1]
        from_row = hopeful[0] & (leads[row] > -jnp.inf) & (idle | (state.turn & 1 == 0))
        from_row |= state.turn < starts
        # Near a mode that is far from normal, a narrow basin is either large or beyond hope.
        origin = _choose_origin(mixture, own)
        scan = jnp.minimum(state.scan, jnp.where(origin.tail < MOST_TAIL, longest, _SHORT_SCAN))
        scan = jnp.where(from_row | idle, 0, scan)
        excess, x, explained = _scan_rays(target, mixture, origin, region, own, scan, width)
        excess, x = select(from_row, (jnp.ones_like(excess), rows[row]), (excess, x))

        def fit() -> tuple[Mixture, jax.Array]:
            metric = Metric.identity(size, dtype).replace(scale=origin.metric.scale / _NARROWING)
            return fit_mode(target, mixture, Mode.of(x, metric), own)

        fitting = excess > state.threshold
        mixture, found = lax.cond(fitting, fit, lambda: (mixture, jnp.asarray(False)))
        poor = ~from_row & (explained < jnp.where(excess > _STRONG, 0.8, 0.1))
        missed = jnp.stack([from_row & (state.turn >= starts), poor])
        misled = fitting & ~found & ~from_row & ~poor
        return _Search(
            mixture,
            jnp.where(from_row & (jnp.arange(len(rows)) == row), -jnp.inf, state.log_densities),
            jnp.where(idle & ~from_row, last_turn, state.turn + 1),
            state.left - scan,
            jnp.minimum(state.scan + jnp.where(poor, 0, scan), longest),
            jnp.where(found, 0, state.misses + missed.astype(jnp.int32)),
            jnp.where(misled, jnp.minimum(1.2 * excess, 0.9), state.threshold),
        )

    # Where rays are costly, scans grow long only while the mixture predicts them well.
    longest = batches // jnp.maximum(patience, 1) + 1
    scan = longest if size < THOROUGH_SIZE else longest // 8 + 1
    last_turn, faint = 6 * MOST_MODES, jnp.asarray(_FAINT, dtype)
    first = _Search(known, log_densities, jnp.int32(0), batches, scan, jnp.zeros(2, "int32"), faint)
    return lax.while_loop(lambda s: (s.turn < last_turn) & (patience > 0), take_turn, first).mixture


def _excess(mixture: Mixture, actual: jax.Array, expected: jax.Array) -> jax.Array:
    """How much of the fall from the peak that the mixture expects does not happen."""
    return usable((actual - expected) / (mixture.peak + mixture.modes.centre.shape[1] - expected))


def _choose_origin(mixture: Mixture, seed: Seed) -> Mode:
    """Mostly in proportion to volume, since from a wide mode the others' basins look smallest."""
    modes = mixture.modes
    uniforms = stream_in_loop(seed, MOST_STEPS, modes.centre.dtype).uniform((MOST_MODES + 1,))
    gumbels = lax.optimization_barrier(-jnp.log(-jnp.log(uniforms)))
    luck = gumbels[1:] + jnp.where(gumbels[0] > 1.5, 0, modes.log_volume)  # 1 in 5 are uniform
    return take(modes, jnp.argmax(jnp.where(modes.log_mass > -jnp.inf, luck, -jnp.inf)))


def _scan_rays(
    target: Target,
    mixture: Mixture,
    origin: Mode,
    region: tuple[jax.Array, jax.Array],
    seed: Seed,
    batches: jax.Array,
    width: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The greatest excess on rays from `origin`, its place, and the share of points explained.

    A narrow mode's basin is tiny, so this is brute force. The points of a ray share their random
    numbers, and along it each known mode is a parabola, so a point costs little but the density.
    """
    size, dtype = target.size, target.dtype

    def aim(number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A ray's direction and radii. Most aim at the region; some take the origin's shape."""
        stream = stream_in_loop(seed, number, dtype)
        normals = lax.optimization_barrier(stream.normal((size,)))
        aimed = region[0] + region[1] * normals - origin.centre
        step = jnp.where(number & 3 == 0, origin.metric.unwhiten(normals), aimed)
        unit, length = lax.rsqrt(origin.metric.whitened_square(step)), jnp.linalg.norm(step)
        near, far = (2 + size**0.5) * unit, 3 * jnp.linalg.norm(aimed) / length
        beyond = jnp.maximum(FAR_WIDTHS * unit, FAR_UNITS / length)
        far = jnp.maximum(far, jnp.where(number & 7 < 2, beyond, 4 * near))
        shares = (jnp.arange(_RADII, dtype=dtype) + (number >> 3 & 7).astype(dtype) / 8) / _RADII
        return step, lax.optimization_barrier(near * jnp.exp(shares * jnp.log(far / near)))

    def look(number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        step, radii = aim(number)

        def add(index: jax.Array, expected: jax.Array) -> jax.Array:
            mode = take(mixture.modes, index)
            height, gradient = jax.value_and_grad(mode.log_prob)(origin.centre)
            curvature = mode.metric.whitened_square(step) / 2
            along = mode.log_mass + height + radii * (jnp.sum(gradient * step) - radii * curvature)
            return jnp.maximum(expected, along)

        expected = lax.fori_loop(0, mixture.count, add, jnp.full_like(radii, -jnp.inf))
        actual = lax.map(lambda r: target.evaluate(origin.centre + r * step).logdensity, radii)
        excesses = _excess(mixture, actual, expected)
        explained = jnp.mean(jnp.abs(excesses) < _STRONG, dtype=dtype)
        # Where the mixture fits the tails badly, all is in excess. A peak on the ray says more.
        beside = jnp.maximum(actual[:-2], actual[2:])
        peaks = jnp.minimum(jnp.pad(_excess(mixture, actual[1:-1], beside), 1), jnp.abs(excesses))
        excesses = lax.optimization_barrier(jnp.where(peaks > _FAINT, 1 + peaks, excesses))
        best = jnp.max(excesses)
        return (
            best,
            origin.centre + jnp.max(jnp.where(excesses == best, radii, 0)) * step,
            explained,
        )

    def scan(index: jax.Array, state: PyTree) -> PyTree:
        # The fit and the choice of origin use the steps before these.
        numbers = MOST_STEPS + 1 + index * width + lax.iota(jnp.int32, width)
        excesses, places, explained = in_batches(look, width)(numbers)
        best = take((excesses, places), jnp.argmax(excesses))
        return *select(best[0] > state[0], best, state[:2]), jnp.mean(explained)

    first = jnp.asarray(-jnp.inf, dtype), origin.centre, jnp.ones((), dtype)
    return lax.fori_loop(0, batches, scan, first)
