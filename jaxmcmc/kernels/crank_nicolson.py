"""Metropolis moves that need no gradient, because they follow a fit to the target.

Each proposal is reversible for a mixture q of Student-t laws, so it is accepted by the ratio of
p / q. One is a draw of q. The other picks a component by its share of q at x, and takes a
preconditioned Crank-Nicolson step for that law (Cotter et al. 2013; Grumitt et al. 2024).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, select, take
from jaxmcmc.core.random import Seed, Stream, stream_in_loop
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Tuner, accept
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.crank_nicolson_adaptation import FitTuner, FitTuning
from jaxmcmc.kernels.walk import RandomWalk
from jaxmcmc.kernels.walk_adaptation import DENSE_LIMIT, WalkTuner


class CrankNicolson(Kernel):
    """Fits a mixture of Student-t laws during warm-up, and proposes by it, with no gradient.

    It spends computing to save evaluations of the density, so it is the default for a `blackbox`.
    """

    def check(self, target: Target) -> None:
        super().check(target)
        if target.size > DENSE_LIMIT:
            raise ValueError(
                f"CrankNicolson fits at most {DENSE_LIMIT} dimensions, and there are "
                f"{target.size:,}. Use a gradient, or mc.RandomWalk()."
            )

    def init(self, target: Target) -> FitTuning:
        return FitTuning.initial(target)

    def tuner(self, target: Target) -> Tuner:
        return FitTuner(self, WalkTuner(RandomWalk()))

    def reporter(self, target: Target) -> Reporter:
        return _FitReporter()

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> Seed:
        return stream.fork()

    def move(
        self, target: Target, noise: Seed, point: Point, tuning: FitTuning
    ) -> tuple[Point, Info]:
        def once(index: jax.Array, state: PyTree) -> PyTree:
            (point, here, total), stream = state, stream_in_loop(noise, index, target.dtype)
            x, log_uniform, independent = _propose(stream, tuning, *here)
            there = tuning.fit.whiten(x)
            back, forth = jax.nn.logsumexp(jnp.stack([here[1], there[1]]), axis=1)
            point, info = accept(log_uniform, point, target.evaluate(x), back - forth)
            counts = jnp.stack(
                [info.accepted, info.faults["nan"], info.faults["infinite"], independent]
            )
            return point, select(info.accepted, there, here), total + counts.astype(target.dtype)

        first = point, tuning.fit.whiten(point.x), jnp.zeros(4, target.dtype)
        point, _, counts = lax.fori_loop(0, tuning.repeats, once, first)
        rate = counts[0] / tuning.repeats.astype(target.dtype)
        faults = {"nan": counts[1] > 0, "infinite": counts[2] > 0}
        stats = {"acceptance_rate": rate, "n_steps": tuning.repeats}
        return point, Info(rate, faults, stats, feedback=counts[3])


def _propose(
    stream: Stream, tuning: FitTuning, whitened: jax.Array, terms: jax.Array
) -> tuple[jax.Array, Any, Any]:
    """From `fit.whiten(x)`. Also the accept step's log uniform, and whether it is a draw of q."""
    fit, size = tuning.fit, whitened.shape[1]
    uniforms, normals = stream.uniform((4,)), stream.normal((size + fit.most_freedom + size,))
    (kind, pick, jitter, toss), normals = lax.optimization_barrier((uniforms, normals))
    independent = kind < tuning.independence_rate
    shares = jnp.cumsum(jax.nn.softmax(jnp.where(independent, fit.log_weights, terms)))
    component = jnp.sum(shares[:-1] < pick)
    z, centre, root = take((jnp.where(independent, 0, whitened), fit.centres, fit.roots), component)

    # A Student-t is a normal whose variance is drawn: from its prior, or given z.
    freedom = jnp.asarray(fit.freedom, z.dtype)[component]
    counted = jnp.arange(len(normals) - size) < freedom + jnp.where(independent, 0, size)
    variance = (freedom + jnp.sum(z**2)) / jnp.sum(jnp.where(counted, normals[size:] ** 2, 0))
    sine = jnp.where(independent, 1, jnp.minimum(tuning.step_size * 2 * jitter, 1))
    z = jnp.sqrt(1 - sine**2) * z + sine * jnp.sqrt(variance) * normals[:size]
    return centre + jnp.sum(root * z, axis=1), jnp.log(toss), independent


class _FitReporter(Reporter):
    def describe(self, tuning: FitTuning) -> str:
        return (
            f"CrankNicolson: no gradient, {tuning.repeats} proposal{'s' * int(tuning.repeats > 1)} "
            f"for each draw; {tuning.independence_rate:.0%} are draws of a fitted Student-t "
            f"mixture, and the rest steps of {tuning.step_size:.2g}"
        )
