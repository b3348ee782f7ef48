"""The default move of `smc`: Hamiltonian trajectories that the whole population takes in step.

A chain has to learn its target slowly, and to guard each step. A population shows the target's
shape at once, and one move of it measures the acceptance rate, so nothing here needs a warm-up.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, matmul, take
from jaxmcmc.core.random import Seed, Stream
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, accept
from jaxmcmc.engine.job import Job
from jaxmcmc.hmc.fisher import fisher_scales, fit_metric
from jaxmcmc.hmc.integrator import DIVERGENCE, Coefficients, Leapfrog, finite_gradient
from jaxmcmc.hmc.metric import DiagonalMetric, Metric
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.tempering.population import PopulationTuner
from jaxmcmc.tracing.gradient import why_no_gradient

_MOST_STEPS = 48
_ALWAYS_DENSE = 12
"""Up to this many dimensions, correlations cost too little to be worth avoiding."""
_JITTER = 0.3
"""The standard deviation of the log of a step size."""
_DIVERGENCE_LOSS = 10
"""How many rejections a divergence counts as, since it may mean that a region is out of reach."""
_REJECTIONS, _WALK_REJECTIONS = 0.25, 0.6
"""The rates to aim for, near the optima of HMC and of a random walk in few dimensions."""
_LONGEST_STEP = 1.6
"""A quarter turn, which makes an independent draw of a standard normal."""
_UNEVEN = 0.8
"""The log mean less the mean log of the squared force. It is under 0.2 for a normal law."""


class Tuning(Struct):
    """Lengths are in whitened units."""

    metric: Metric
    dense: jax.Array
    """Whether the metric's correlations are worth their cost."""
    fits: jax.Array
    step_size: jax.Array
    duration: jax.Array
    room: jax.Array
    """The share of the duration that the support's boundary allows."""
    uneven: jax.Array
    """Whether the target is far narrower at some particles than at others, as a funnel is."""


class PopulationHMC(Kernel):
    """Without a gradient, a trajectory is one step of a random walk."""

    def init(self, target: Target) -> Tuning:
        one, no = jnp.ones((), target.dtype), jnp.asarray(False)
        metric = Metric.identity(target.size, target.dtype)
        return Tuning(metric, no, jnp.int32(0), one * target.size**-0.25, one, one, no)

    def locate(self, target: Target, value: PyTree, lp: object = None) -> Point:
        return target.evaluate(target.unconstrain(value), gradient=not why_no_gradient(target))

    def noise(self, target: Target, stream: Stream, tuning: Tuning) -> PyTree:
        return lax.optimization_barrier((stream.normal((target.size + 1,)), stream.log_uniform()))

    def move(self, target: Target, noise: Any, point: Point, tuning: Tuning) -> tuple[Point, Info]:
        def under(metric: Metric | DiagonalMetric) -> tuple[Point, Info]:
            return _trajectory(Leapfrog(target, metric), noise, point, tuning)

        if target.size <= _ALWAYS_DENSE:
            return under(tuning.metric)
        diagonal = DiagonalMetric(tuning.metric.scale)
        return lax.cond(tuning.dense, lambda: under(tuning.metric), lambda: under(diagonal))


def _trajectory(leapfrog: Leapfrog, noise: Any, point: Point, tuning: Tuning) -> tuple[Point, Info]:
    """The log step size is normal about a mean that the start sets, hence a Hastings term."""
    normals, log_uniform = noise
    start, jitter = leapfrog.start(point, normals[:-1]), normals[-1]
    duration, most = tuning.duration * tuning.room, 1 if point.gradient is None else _MOST_STEPS
    steps = jnp.clip(jnp.ceil(duration / tuning.step_size), 1, most)

    def mean_shortening(force: jax.Array) -> jax.Array:
        """A force beyond a standard normal's shows that the target is narrow there."""
        return jnp.log(jnp.maximum(matmul(force, force) / (1.5 * len(force) + 4), 1)) / 2

    # Any such kick and drift solve a standard normal exactly.
    shortening = _JITTER * jitter + mean_shortening(start.force)
    kick = jnp.tan(jnp.minimum(duration / steps, tuning.step_size) / 2) * jnp.exp(-shortening)
    coefficients = Coefficients(drift=2 * kick / (1 + kick**2), kick=kick)

    def step(_: int, state: Any) -> Any:
        return leapfrog.step(state, coefficients)

    # The last step is apart, so that XLA drops the density's value from the others.
    end = step(0, lax.fori_loop(1, steps.astype(jnp.int32), step, start))
    heating, rise = end.kinetic - start.kinetic, end.point.logdensity - point.logdensity
    diverging = ~(heating < DIVERGENCE + jnp.fmax(rise, 0))
    jitter_back = (shortening - mean_shortening(end.force)) / _JITTER
    moved, info = accept(log_uniform, point, end.point, (jitter**2 - jitter_back**2) / 2 - heating)
    outside = ~jnp.isfinite(end.point.lp) & ~diverging
    loss = jnp.where(outside, 0, -jnp.expm1(jnp.minimum(rise - heating, 0)))
    stats = {
        "outside": outside,
        "loss": jnp.where(diverging, _DIVERGENCE_LOSS, loss),
        "steepness": 1 + matmul(start.force, start.force),
    }
    faults = {kind: fault & ~diverging for kind, fault in info.faults.items()}
    return moved, Info(info.accepted, faults, stats)


class HMCTuner(PopulationTuner):
    def fit(self, job: Job, seed: Seed, points: Point, tuning: Tuning) -> Tuning:
        """Whiten by a sample of the particles."""
        particles, size = points.x.shape
        count = min(particles, max(256, 4 * len(tuning.metric.basis)))
        sample = take(points, slice(0, particles // count * count, particles // count))
        both = jnp.stack([sample.x, finite_gradient(sample)])
        x, score = rows = (both - jnp.mean(both, axis=1, keepdims=True)) / math.sqrt(count)
        variances = jnp.sum(rows**2, axis=1)

        # Where the scores say nothing, as on a flat support, the draws' own spread is the scale.
        def correlated() -> tuple[Metric, jax.Array]:
            metric = fit_metric(x, score, jnp.asarray(count, x.dtype), 1, tuning.metric)
            return metric, jnp.max(jnp.abs(jnp.log(metric.stretch))) > 0.3 + math.sqrt(size / count)

        def diagonal() -> tuple[Metric, jax.Array]:
            scale = fisher_scales(variances[0], variances[1], 1)
            scale = jnp.where(scale > 0, scale, tuning.metric.scale)
            return tuning.metric.replace(scale=scale), tuning.dense

        # A large fit costs more than a move, so correlations that were absent are seldom sought.
        if size <= _ALWAYS_DENSE:
            metric, dense = correlated()[0], jnp.asarray(True)
        else:
            due = tuning.dense | (tuning.fits % (2 + size // _ALWAYS_DENSE) == 0)
            metric, dense = lax.cond(due, correlated, diagonal)
        # A quarter turn, or up to twice that where the draws are wider than the metric.
        expected = jnp.where(dense, metric.variances, metric.scale**2)
        width = jnp.exp(jnp.mean(jnp.log(variances[0] / expected)) / 2)
        duration = math.pi / 2 * jnp.clip(jnp.nan_to_num(width), 1, 2)
        return tuning.replace(metric=metric, dense=dense, duration=duration, fits=tuning.fits + 1)

    def adapt(self, points: Point, tuning: Tuning, infos: Info) -> Tuning:
        """Shorten the steps if energy errors cost too much, and the paths if half end outside."""
        stats, steepness = infos.stats, infos.stats["steepness"]
        columns = stats["loss"], stats["outside"].astype(steepness.dtype), steepness
        loss, outside, mean, mean_log = jnp.mean(jnp.stack([*columns, jnp.log(steepness)]), axis=1)
        wanted = (_WALK_REJECTIONS if points.gradient is None else _REJECTIONS) * (1 - outside)
        change = jnp.clip(((wanted + 0.02) / (loss + 0.02)) ** 0.4, 0.3, 1.3)
        return tuning.replace(
            step_size=jnp.minimum(tuning.step_size * change, _LONGEST_STEP),
            room=jnp.minimum(tuning.room * (1.05 - outside) / 0.55, 1),
            uneven=jnp.log(mean) - mean_log > _UNEVEN,
        )

    def uneven(self, tuning: Tuning) -> jax.Array:
        return tuning.uneven
