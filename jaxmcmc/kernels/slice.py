"""Slice sampling along lines (Neal 2003) and ellipses (Murray, Adams and MacKay 2010)."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, as_array, select
from jaxmcmc.core.random import Seed, Stream
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Window
from jaxmcmc.dist import MultivariateNormal, Normal
from jaxmcmc.dist.product import as_product
from jaxmcmc.kernels.base import Kernel, NaturalKernel
from jaxmcmc.kernels.slice_adaptation import Axes
from jaxmcmc.tracing.staging import Staged, stage

Path = Callable[[jax.Array], tuple[Point, jax.Array]]
"""From a distance to the point there, and how far its log density exceeds the start's.

Given an array of distances, it stands for that many independent paths.
"""

_WIDTH = 4.0
_MOST_WIDTHS = 32
_MOST_SHRINKS = 200


class Slice(Kernel):
    """A slice step along each of the axes that warm-up learns. It needs no gradient."""

    ragged = True

    def evaluations(self, target: Target) -> int:
        return 5 * target.size

    def init(self, target: Target) -> Axes:
        return Axes.initial(target.size, target.dtype)

    def adapt(self, target: Target, tuning: Axes, window: Window) -> Axes:
        return tuning.learn(window.seen.x)

    def noise(self, target: Target, stream: Stream, tuning: Axes) -> Seed:
        return stream.seed((target.size,))

    def move(self, target: Target, noise: Seed, point: Point, tuning: Axes) -> tuple[Point, Info]:
        def along(start: Point, turn: PyTree) -> tuple[Point, PyTree]:
            direction = _WIDTH * tuning.direction(turn[0])

            def path(distance: jax.Array) -> tuple[Point, jax.Array]:
                there = target.evaluate(start.x + distance * direction)
                return there, there.logdensity - start.logdensity

            return slice_line(path, start, turn[1])

        point, faults = lax.scan(along, point, (jnp.arange(target.size), noise))
        return point, Info(None, jax.tree.map(jnp.any, faults), {})


class EllipticalSlice(NaturalKernel):
    """For a density that is a Gaussian `prior` times a likelihood. It has nothing to tune.

    `logdensity` is the whole posterior, the prior included, so any `prior` leaves it invariant.
    `prior` is a `Normal` or `MultivariateNormal`, a pytree of them, or, in a Gibbs block, a
    function that returns one from the other blocks' values in the position.
    """

    prior: Any
    ragged = True

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        name = "EllipticalSlice's prior"

        def gaussians(prior: Any) -> list[Normal]:
            parts = as_product(prior, target.template, name).parts
            return [_gaussian(part, target.dtype) for part in parts]

        if callable(self.prior) and not hasattr(self.prior, "log_prob"):
            position = target.position_template
            return self.replace(
                prior=stage(self.prior, position, name=name, data=data, then=gaussians)
            )
        return self.replace(prior=gaussians(self.prior))

    def check(self, target: Target) -> None:
        Kernel.check(self, target)
        for leaf, constraint in target.moving_leaves:
            if constraint.free_shape(leaf.shape) != leaf.shape:
                raise ValueError(
                    f"No ellipse stays within the constraint of {leaf.name!r}. Use mc.Slice()."
                )

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        normals = [stream.normal(leaf.shape) for leaf, _ in target.moving_leaves]
        return normals, stream.log_uniform(), stream.uniform(), stream.seed()

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        (normals, depth, turn, seed), priors = noise, self.prior
        if isinstance(priors, Staged):  # it must not see the value that it is to move
            priors = priors(target.position(jax.tree.map(jnp.ones_like, point.x)))
        leaves, structure = jax.tree.flatten(point.x)
        centred = [x - prior.loc for prior, x in zip(priors, leaves)]
        others = [prior.unwhiten(normal) for prior, normal in zip(priors, normals)]
        whites = [prior.whiten(x) for prior, x in zip(priors, leaves)]
        gain = sum(jnp.sum(normal**2 - white**2) for white, normal in zip(whites, normals)) / 2
        overlap = sum(jnp.sum(normal * white) for white, normal in zip(whites, normals))

        def path(angle: jax.Array) -> tuple[Point, jax.Array]:
            cos, sin = jnp.cos(angle), jnp.sin(angle)
            moved = (p.loc + cos * x + sin * y for p, x, y in zip(priors, centred, others))
            value = jax.tree.unflatten(structure, moved)
            lp = target.lp_inside(value)
            return Point(value, lp), lp - point.lp + sin * (sin * gain + cos * overlap)

        angle = 2 * math.pi * turn
        moved, faults = _shrink(path, point, depth, angle - 2 * math.pi, angle, angle, seed)
        return moved, Info(None, faults | {"invalid": ~jnp.isfinite(gain)}, {})


def slice_line(path: Path, start: Point, seed: Seed) -> tuple[Point, dict[str, jax.Array]]:
    """Step out from an interval of length 1, then shrink it."""
    shape, dtype = start.lp.shape, start.lp.dtype
    stream = Stream(seed, 0, dtype)
    depth, offset, share, first = stream.log_uniform(shape), *stream.uniform((3, *shape))

    def step_out(side: PyTree) -> jax.Array:
        end, way, budget = side

        def extend(state: PyTree) -> PyTree:
            end, budget = state
            inside = (budget > 0) & _in_slice(path(end)[1], depth)
            return jnp.where(inside, end + way, end), jnp.where(inside, budget - 1, 0)

        return lax.while_loop(lambda state: jnp.any(state[1] > 0), extend, (end, budget))[0]

    # Splitting the limit at random keeps the move reversible.
    left = jnp.floor(_MOST_WIDTHS * share)
    ends, budgets = jnp.stack([-offset, 1 - offset]), jnp.stack([left, _MOST_WIDTHS - 1 - left])
    low, high = lax.map(step_out, (ends, jnp.asarray([-1, 1], dtype), budgets))
    return _shrink(path, start, depth, low, high, low + first * (high - low), seed)


def _shrink(
    path: Path, start: Point, depth: Any, low: Any, high: Any, distance: Any, seed: Seed
) -> tuple[Point, dict[str, jax.Array]]:
    """Try ever nearer distances until one is in the slice."""

    def attempt(state: PyTree) -> PyTree:
        tries, waiting, _, (low, high, distance), faults = state
        there, rise = path(distance)
        met = {"nan": jnp.isnan(there.lp), "infinite": there.lp == jnp.inf}
        faults = {name: faults[name] | jnp.any(waiting & hit) for name, hit in met.items()}
        waiting &= ~_in_slice(rise, depth)
        low, high = jnp.where(distance < 0, distance, low), jnp.where(distance < 0, high, distance)
        nearer = low + (high - low) * Stream(seed, tries, low.dtype).uniform(low.shape)
        # A path that has its point stays there while the others go on.
        return tries + 1, waiting, there, (low, high, jnp.where(waiting, nearer, distance)), faults

    def unfinished(state: PyTree) -> jax.Array:
        return (state[0] < _MOST_SHRINKS) & jnp.any(state[1])

    faults = dict.fromkeys(("nan", "infinite"), jnp.asarray(False))
    state = (jnp.int32(1), jnp.ones(low.shape, bool), start, (low, high, distance), faults)
    _, waiting, point, _, faults = lax.while_loop(unfinished, attempt, state)
    return select(waiting, start, point), faults


def _in_slice(rise: jax.Array, depth: jax.Array) -> jax.Array:
    return (rise > depth) & (rise < jnp.inf)


def _gaussian(prior: Any, dtype: Any) -> Normal:
    prior = prior.factored() if isinstance(prior, MultivariateNormal) else prior
    if not isinstance(prior, Normal):
        raise TypeError(
            "EllipticalSlice's prior must be an mc.dist.Normal or mc.dist.MultivariateNormal."
        )
    return jax.tree.map(lambda x: as_array(x, dtype), prior)
