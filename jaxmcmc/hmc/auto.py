"""The default sampler."""

from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, computed_once, select
from jaxmcmc.core.random import Seed, Stream, rough_uniforms
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Tuner
from jaxmcmc.hmc.auto_tuning import AutoTuner, AutoTuning
from jaxmcmc.hmc.base import GradientKernel
from jaxmcmc.hmc.independence import SPARE_NORMALS
from jaxmcmc.hmc.integrator import Coefficients, IntegratorState, Leapfrog
from jaxmcmc.hmc.trajectory import MAX_LEAPFROGS, accept_end, info_of, refine
from jaxmcmc.hmc.tuning import Feedback
from jaxmcmc.tracing.flattening import flattenable_loop


class _Progress(NamedTuple):
    point: Point
    energy: jax.Array
    feedback: jax.Array
    moves: jax.Array
    trajectories: jax.Array
    independent: jax.Array
    """Whether the last move was an independence proposal."""


class Auto(GradientKernel):
    """Whitens the target, then uses the cheapest mix of exact moves that warm-up shows to work.

    The moves are trajectories that solve the Gaussian part exactly and refine their steps where
    the density is stiff, and heavy-tailed independence proposals. Where gradients are missing or
    useless, the trajectories shorten into a random walk.
    """

    step_size: Any = field(default=None, init=False, repr=False)
    target_acceptance: Any = field(default=0.92, kw_only=True)
    search: bool = static(default=True, kw_only=True)
    """Whether `sample` first looks for other modes."""

    uses_gradient = False  # it does where it can, but it does not need one
    flattens = True

    def __post_init__(self) -> None:
        if self.step_size is not None:
            raise TypeError("Auto tunes its own step size. To set one, use mc.HMC or mc.NUTS.")
        super().__post_init__()

    def init(self, target: Target) -> AutoTuning:
        return AutoTuning.untuned(target, type(self).__name__)

    def tuner(self, target: Target) -> Tuner:
        return AutoTuner(self)

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> tuple[Seed, Seed]:
        """A chain's own seed, and one that picks the moves, so that all chains do the same work."""
        return stream.fork(), stream.fork(common=True)

    def transition(
        self, target: Target, noise: tuple[Seed, Seed], point: Point, tuning: AutoTuning
    ) -> tuple[Point, Info]:
        def move(progress: _Progress) -> _Progress:
            # The barriers keep each hash in one piece: XLA would hoist parts and repeat the rest.
            (own, common), index = computed_once((noise, progress.moves))
            choices = rough_uniforms(common, index, 3, target.dtype)
            normals = Stream(own, index, target.dtype).normal((target.size + SPARE_NORMALS + 2,))
            choices, normals = computed_once(choices), lax.optimization_barrier(normals)
            independent = ~progress.independent & (choices[0] < tuning.independence_rate)
            point, energy, feedback = _move(
                target, tuning, progress.point, independent, _steps(tuning, *choices[1:]), normals
            )
            done = progress.trajectories + (~independent).astype(jnp.int32)
            return _Progress(
                point, energy, progress.feedback + feedback, index + 1, done, independent
            )

        zero, nothing = jnp.int32(0), Feedback().pack(target.dtype)
        first = _Progress(point, point.lp, nothing, zero, zero, jnp.asarray(False))
        last = flattenable_loop(lambda now: now.trajectories < tuning.repeats, move, first)
        return last.point, info_of(last.point, last.energy, last.feedback)


def _move(
    target: Target,
    tuning: AutoTuning,
    point: Point,
    independent: jax.Array,
    length: tuple[jax.Array, jax.Array],
    normals: jax.Array,
) -> tuple[Point, jax.Array, jax.Array]:
    """A trajectory or an independence proposal: the next point, its energy and the feedback."""
    leapfrog, zero = Leapfrog(target, tuning.metric), jnp.zeros((), target.dtype)
    log_uniform = -(normals[-1] ** 2 + normals[-2] ** 2) / 2  # so that one hash is compiled

    def with_momentum() -> tuple[IntegratorState, jax.Array]:
        return leapfrog.start(point, normals[: target.size]), zero

    def at_proposal() -> tuple[IntegratorState, jax.Array]:
        # A step from rest, under no force, evaluates the density where it starts. So the two moves
        # share one compiled copy of the density, which is most of what a first call waits for.
        x, hastings = tuning.proposal.propose(tuning.metric, point.x, normals[:-2])
        rest = jnp.zeros_like(x)
        return IntegratorState(point.replace(x=x), rest, rest, zero), hastings

    start, hastings = lax.cond(independent, at_proposal, with_momentum)
    steps, most = select(independent, (1, 0), (length[1], tuning.refinements))
    refined = refine(leapfrog, start, Coefficients.rotation, length[0], steps, most, log_uniform)
    path = refined.path._replace(stopped=refined.path.stopped & ~independent)
    cooling = jnp.where(refined.reversible, start.kinetic - path.end.kinetic, -jnp.inf)
    correction = jnp.where(independent, hastings, cooling)
    moved, feedback = accept_end(log_uniform, point, path, correction, refined.coarse_errors)
    of_trajectory = feedback._replace(refinements=refined.level, evaluations=refined.evaluations)
    of_proposal = Feedback(independent=1, independent_accepted=feedback.accepted, evaluations=1)
    packed = jnp.where(
        independent, of_proposal.pack(target.dtype), of_trajectory.pack(target.dtype)
    )
    return moved, jnp.where(feedback.accepted, path.end.energy, start.energy), packed


def _steps(tuning: AutoTuning, jitter: jax.Array, toss: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The size and number of a trajectory's steps."""
    duration = tuning.duration(jitter) * jnp.where(toss < tuning.brief, toss / tuning.brief / 2, 1)
    steps = jnp.clip(jnp.ceil(duration / tuning.step_size), 1, MAX_LEAPFROGS)
    return jnp.minimum(duration / steps, tuning.step_size), steps.astype(jnp.int32)
