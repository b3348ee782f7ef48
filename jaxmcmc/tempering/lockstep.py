"""The default move of `smc`: Hamiltonian trajectories that the whole population takes in step.

A chain has to learn its target slowly, and to guard each step. A population shows the target's
shape at once, and one move of it measures the acceptance rate, so nothing here needs a warm-up.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, matmul, take
from jaxmcmc.core.random import Stream
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, accept
from jaxmcmc.hmc.fisher import fisher_scales, fit_metric
from jaxmcmc.hmc.integrator import DIVERGENCE, finite_gradient
from jaxmcmc.hmc.metric import DiagonalMetric, Metric
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.tracing.gradient import why_no_gradient

_MOST_STEPS = 48
_ALWAYS_DENSE = 12
"""Up to this many dimensions, correlations cost too little to be worth avoiding."""
_JITTER = 0.3
"""The standard deviation of the log of a step size."""
_DIVERGENCE_LOSS = 10
"""How many refusals a divergence counts as, since it may mean that a region is out of reach."""
_QUARTER_TURN = math.pi / 2


class Pace(Struct):
    """Lengths are in whitened units."""

    metric: Metric
    dense: jax.Array
    """Whether the metric's correlations are worth their cost."""
    fits: jax.Array
    step_size: jax.Array
    duration: jax.Array
    reach: jax.Array
    """The share of the duration that walls leave room for."""
    uneven: jax.Array
    """Whether the target is far narrower at some particles than at others, as a funnel is."""


class Lockstep(Kernel):
    """Without a gradient, a trajectory is one step of a random walk."""

    def init(self, target: Target) -> Pace:
        one = jnp.ones((), target.dtype)
        metric = Metric.identity(target.size, target.dtype)
        no = jnp.asarray(False)
        return Pace(metric, no, jnp.int32(0), one * target.size**-0.25, one, one, no)

    def locate(self, target: Target, value: PyTree, lp: object = None) -> Point:
        return target.evaluate(target.unconstrain(value), gradient=not why_no_gradient(target))

    def noise(self, target: Target, stream: Stream, tuning: Pace) -> PyTree:
        return lax.optimization_barrier((stream.normal((target.size + 1,)), stream.log_uniform()))

    def move(self, target: Target, noise: PyTree, point: Point, tuning: Pace) -> tuple[Point, Info]:
        def under(metric: Metric | DiagonalMetric) -> tuple[Point, Info]:
            return self._trajectory(target, noise, point, tuning, metric)

        if target.size <= _ALWAYS_DENSE:
            return under(tuning.metric)
        diagonal = DiagonalMetric(tuning.metric.scale)
        return lax.cond(tuning.dense, lambda: under(tuning.metric), lambda: under(diagonal))

    def _trajectory(
        self,
        target: Target,
        noise: PyTree,
        point: Point,
        tuning: Pace,
        metric: Metric | DiagonalMetric,
    ) -> tuple[Point, Info]:
        (momentum, jitter), guided = (noise[0][:-1], noise[0][-1]), point.gradient is not None
        duration = tuning.duration * tuning.reach
        steps = jnp.clip(jnp.ceil(duration / tuning.step_size), 1, _MOST_STEPS if guided else 1)

        def caution(force_squared: jax.Array) -> jax.Array:
            """Where the force is unusually strong, the target is narrow, and steps are shorter."""
            return jnp.log(jnp.maximum(force_squared / (1.5 * target.size + 4), 1)) / 2

        # Any such kick and drift solve a standard normal exactly.
        force = metric.whiten_gradient(finite_gradient(point))
        start_squared = matmul(force, force)
        shortening = _JITTER * jitter + caution(start_squared)
        kick = jnp.tan(jnp.minimum(duration / steps, tuning.step_size) / 2) * jnp.exp(-shortening)
        drift = 2 * kick / (1 + kick**2)

        def advance(x: jax.Array, momentum: jax.Array) -> tuple[Point, jax.Array]:
            ahead = target.evaluate(x + metric.unwhiten(drift * momentum), guided)
            return ahead, metric.whiten_gradient(finite_gradient(ahead))

        def step(_: int, state: PyTree) -> PyTree:
            ahead, force = advance(*state)
            return ahead.x, state[1] + 2 * kick * force

        # Only the end needs the density's value, so the steps before it are cheaper.
        first = point.x, momentum + kick * force
        x, last = lax.fori_loop(1, steps.astype(jnp.int32), step, first)
        end, force = advance(x, last)
        # Behind the barrier is a plain sum, which XLA does several times faster than a fused one.
        heating = jnp.sum(lax.optimization_barrier((last + kick * force) ** 2 - momentum**2)) / 2
        diverging = ~(heating < DIVERGENCE + jnp.fmax(end.logdensity - point.logdensity, 0))
        jitter_back = (shortening - caution(matmul(force, force))) / _JITTER
        moved, info = accept(noise[1], point, end, (jitter**2 - jitter_back**2) / 2 - heating)
        faults = {kind: fault & ~diverging for kind, fault in info.faults.items()}
        walled = ~jnp.isfinite(end.lp) & ~diverging
        gain = end.logdensity - point.logdensity - heating
        loss = jnp.where(walled, 0, -jnp.expm1(jnp.minimum(gain, 0)))
        stats = {"walled": walled, "loss": jnp.where(diverging, _DIVERGENCE_LOSS, loss)}
        return moved, Info(info.accepted, faults, stats | {"steepness": 1 + start_squared})

    def fit(self, points: Point, pace: Pace) -> Pace:
        """Whiten by a sample of the particles."""
        particles, size = points.x.shape
        count = min(particles, max(256, 4 * len(pace.metric.basis)))
        sample = take(points, slice(0, particles // count * count, particles // count))
        both = jnp.stack([sample.x, finite_gradient(sample)])
        x, score = rows = (both - jnp.mean(both, axis=1, keepdims=True)) / math.sqrt(count)
        variances = jnp.sum(rows**2, axis=1)

        # Where the scores say nothing, as between walls, the draws' own spread is the scale.
        def correlated() -> tuple[Metric, jax.Array]:
            metric = fit_metric(x, score, jnp.asarray(count, x.dtype), 1, pace.metric)
            return metric, jnp.max(jnp.abs(jnp.log(metric.stretch))) > 0.3 + math.sqrt(size / count)

        def diagonal() -> tuple[Metric, jax.Array]:
            scale = fisher_scales(variances[0], variances[1], 1)
            scale = jnp.where(scale > 0, scale, pace.metric.scale)
            return pace.metric.replace(scale=scale), pace.dense

        # A large fit costs more than a move, so correlations that were absent are seldom sought.
        if size <= _ALWAYS_DENSE:
            metric, dense = correlated()[0], jnp.asarray(True)
        else:
            due = pace.dense | (pace.fits % (2 + size // 12) == 0)
            metric, dense = lax.cond(due, correlated, diagonal)
        expected = jnp.where(dense, metric.variances, metric.scale**2)
        width = jnp.exp(jnp.mean(jnp.log(variances[0] / expected)) / 2)
        duration = _QUARTER_TURN * jnp.clip(jnp.nan_to_num(width), 1, 2)
        return pace.replace(metric=metric, dense=dense, duration=duration, fits=pace.fits + 1)

    def steer(self, points: Point, pace: Pace, infos: Info) -> Pace:
        """After a move. Smaller steps lose less to energy errors, and shorter paths to walls."""
        stats, steepness = infos.stats, infos.stats["steepness"]
        columns = stats["loss"], stats["walled"].astype(steepness.dtype), steepness
        loss, walled, mean, mean_log = jnp.mean(jnp.stack([*columns, jnp.log(steepness)]), axis=1)
        wanted = (0.6 if points.gradient is None else 0.25) * (1 - walled)
        change = jnp.clip(((wanted + 0.02) / (loss + 0.02)) ** 0.4, 0.3, 1.3)
        reach = jnp.minimum(pace.reach * (1.05 - walled) / 0.55, 1)
        step_size = jnp.minimum(pace.step_size * change, 1.6)
        uneven = jnp.log(mean) - mean_log > 0.8  # under 0.2 for a normal law
        return pace.replace(step_size=step_size, reach=reach, uneven=uneven)
