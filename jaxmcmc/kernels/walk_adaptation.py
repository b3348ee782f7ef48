"""Tuning a random walk: find each coordinate's scale, then learn a covariance over all chains."""

import math

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree, matmul, select
from jaxmcmc.core.moments import Moments, shrunk
from jaxmcmc.core.random import Stream
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Tuner, WarmupSchedule, Window

DENSE_LIMIT = 100
"""Above this many dimensions a walk mixes too slowly to learn correlations."""

_SEARCH_SWEEPS = 60
_HUMP = 0.95


class WalkTuning(Struct):
    root: jax.Array
    """A square root of the steps' covariance: lower triangular, or a diagonal alone."""
    learnt: jax.Array

    def unwhiten(self, white: jax.Array) -> jax.Array:
        return matmul(self.root, white) if self.root.ndim == 2 else self.root * white


def initial_tuning(target: Target) -> WalkTuning:
    scales = jnp.full(target.size, _optimal_size(target), target.dtype)
    return WalkTuning(_from_diagonal(scales), jnp.asarray(False))


def two_humped(stream: Stream, size: int) -> jax.Array:
    """A step with unit covariance that is rarely short, since short steps waste an evaluation.

    In one dimension this is the Bactrian step of Yang and Rodríguez (2013).
    """
    if size > 10:  # a Gaussian's length is concentrated already
        return stream.normal((size,))
    direction = stream.normal((size,)) if size > 1 else stream.uniform((1,)) - 0.5
    length = _HUMP * math.sqrt(size) + math.sqrt(1 - _HUMP**2) * stream.normal()
    return direction * (length * jax.lax.rsqrt(jnp.sum(direction**2)))


class Shared(Struct):
    root: jax.Array
    """A square root of the estimated covariance."""
    log_size: jax.Array
    """The steps' size, relative to `root`."""
    searching: jax.Array
    """How many steps are planned to move one coordinate at a time; zero once they are done."""
    older: Moments
    newer: Moments
    prior: jax.Array
    """The covariance that the estimate is shrunk toward."""


class Scratch(Struct):
    step: jax.Array
    trials: jax.Array
    """Each coordinate's next trial step, with its sign."""
    log_scales: jax.Array
    """A running average of the trials' logs."""
    log_size: jax.Array


class WalkTuner(Tuner):
    def steps(self, target: Target, chains: int) -> int:
        size = target.size
        correlations = 200 * size**2 // chains if _is_dense(size) else 0
        return _SEARCH_SWEEPS * size + max(540, 200 * size, correlations)

    def round_length(self, target: Target) -> int:
        return min(max(60, 10 * target.size), 500)

    def start(self, target: Target, tuning: WalkTuning, schedule: WarmupSchedule) -> Shared:
        sweeps = jnp.minimum(_SEARCH_SWEEPS, schedule.total // (3 * target.size))
        searching = jnp.where(tuning.learnt | (sweeps < 8), 0, sweeps * target.size)
        size = jnp.asarray(_optimal_size(target), target.dtype)
        root = tuning.root / size
        empty = Moments(0 * size, jnp.zeros(target.size, target.dtype), 0 * root)
        return Shared(root, jnp.log(size), searching, empty, empty, _square(root))

    def scratch(self, target: Target, shared: Shared) -> Scratch:
        ones = jnp.ones(target.size, target.dtype)
        return Scratch(jnp.int32(0), ones, 0 * ones, shared.log_size)

    def noise(self, target: Target, stream: Stream, shared: Shared) -> PyTree:
        tuning = WalkTuning(shared.root, jnp.asarray(True))
        return self.kernel.noise(target, stream, tuning), stream.uniform()

    def explore(
        self, target: Target, noise: PyTree, point: Point, shared: Shared, scratch: Scratch
    ) -> tuple[Point, Info, Scratch, PyTree]:
        (step, log_uniform), jitter = noise
        searching = shared.searching > 0
        turn = searching & (jnp.arange(target.size) == scratch.step % target.size)
        trial = jnp.where(turn, scratch.trials * (0.5 + jitter), 0)
        step = jnp.where(searching, trial, step * jnp.exp(scratch.log_size))
        point, info = self.kernel.move(target, (step, log_uniform), point, None)

        # Growing on success and turning back on failure finds any scale, or a distant mode, in a
        # number of steps that is logarithmic in its size.
        trials = scratch.trials * jnp.where(turn, jnp.where(info.accepted, 3, -0.5), 1)
        change = jnp.log(jnp.sum(jnp.abs(trial))) - scratch.log_scales
        log_scales = scratch.log_scales + jnp.where(turn, change / 4, 0)
        gain = jnp.where(searching, 0, 3 * (10 + scratch.step.astype(target.dtype)) ** -0.7)
        log_size = scratch.log_size + gain * (
            info.accepted.astype(target.dtype) - (0.234 + 0.066 / target.size)
        )
        return point, info, Scratch(scratch.step + 1, trials, log_scales, log_size), point.x

    def pool(
        self, target: Target, shared: Shared, scratch: Scratch, window: Window
    ) -> tuple[Shared, Scratch]:
        # Trial steps settle at about twice the conditional standard deviation.
        root = _from_diagonal(jnp.exp(jnp.mean(scratch.log_scales, axis=0)) / 2)
        waiting = jnp.where(window.done < shared.searching, shared.searching, 0)
        searched = shared.replace(root=root, prior=_square(root), searching=waiting)
        learnt = _learn(target, shared.replace(log_size=jnp.mean(scratch.log_size)), window)
        shared = select(shared.searching > 0, searched, learnt)
        return shared, scratch.replace(log_size=jnp.full_like(scratch.log_size, shared.log_size))

    def finish(self, target: Target, shared: Shared) -> WalkTuning:
        return WalkTuning(shared.root * jnp.exp(shared.log_size), jnp.asarray(True))


def _learn(target: Target, shared: Shared, window: Window) -> Shared:
    """Fold a round into the covariance, forgetting all but the last half to three quarters."""
    size, length = target.size, window.accepted.shape[1]
    rows = window.seen[:, :: max(1, min(size // 2, length // 8))].reshape(-1, size)
    # A well-tuned walk makes about one independent draw in `size` accepted steps.
    effective = jnp.sum(window.accepted, dtype=target.dtype) / size
    newer = shared.newer.merge(Moments.of(rows, effective, _is_dense(size)))
    pooled = shared.older.merge(newer)
    covariance = shrunk(pooled.covariance, pooled.weight, shared.prior)
    root = jnp.linalg.cholesky(covariance) if _is_dense(size) else jnp.sqrt(covariance)
    shared = shared.replace(root=select(jnp.all(jnp.isfinite(root)), root, shared.root))

    def halvings_left(done: jax.Array) -> jax.Array:
        return jnp.ceil(jnp.log2(window.total.astype(float) / done.astype(float)) - 1e-3)

    halved = halvings_left(window.done) > halvings_left(window.done + length)
    # What the steps' size implies about the covariance is the safest thing to fall back on.
    excess = jnp.minimum(shared.log_size - math.log(_optimal_size(target)), 0)
    prior = _square(shared.root * jnp.exp(excess))
    turned = shared.replace(older=newer, newer=newer.replace(weight=0 * effective), prior=prior)
    return select(halved, turned, shared.replace(newer=newer))


def _optimal_size(target: Target) -> float:
    return 2.38 / math.sqrt(target.size)


def _is_dense(size: int) -> bool:
    return 1 < size <= DENSE_LIMIT


def _from_diagonal(scales: jax.Array) -> jax.Array:
    return jnp.diag(scales) if _is_dense(len(scales)) else scales


def _square(root: jax.Array) -> jax.Array:
    return matmul(root, root.T) if root.ndim == 2 else root**2
