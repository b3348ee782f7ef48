"""One transition of MALA, HMC or the default sampler: some trajectories, and perhaps leaps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.random import Seed, Stream
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, accept
from jaxmcmc.hmc.independence import propose_leap
from jaxmcmc.hmc.integrator import Coefficients, IntegratorState, Leapfrog
from jaxmcmc.hmc.trajectory import travel
from jaxmcmc.hmc.tuning import MAX_STEPS, Tuning


class Style(NamedTuple):
    """What sets one kernel's trajectories apart from another's."""

    mixed: bool = False
    """Whether to solve the Gaussian part exactly, and to use retries and leaps."""
    steps: int | None = None
    """A fixed number of steps in place of a random duration."""
    warming: bool = False
    """Whether to retry regardless, and let a large gain excuse an energy error. It is not exact."""


class Report(NamedTuple):
    """Sums over a step's trajectories and leaps. Loops carry it as one vector, to compile less."""

    accepted: Any = 0
    first_acceptance: Any = 0
    """The probability for the coarsest trajectory."""
    smooth_acceptance: Any = 0
    """The same, if the density had no walls or jumps."""
    level: Any = 0
    leaps: Any = 0
    leapt: Any = 0
    evaluations: Any = 0
    diverging: Any = 0
    nan: Any = 0
    infinite: Any = 0

    def pack(self, dtype: Any) -> jax.Array:
        return jnp.stack([jnp.asarray(each, dtype) for each in self])


def noise(stream: Stream) -> tuple[Seed, Seed]:
    """A chain's own seed, and one that picks the moves, so that all chains do the same work."""
    return stream.fork(), stream.fork(common=True)


def transition(
    target: Target,
    seeds: tuple[Seed, Seed],
    point: Point,
    tuning: Tuning,
    style: Style,
    idle: jax.Array | None = None,
) -> tuple[Point, Info, jax.Array]:
    """Also returns the packed `Report`. A chain that is `idle` takes no steps and stays put."""

    def move(state: PyTree) -> PyTree:
        point, _, total, index, done, leapt = state
        # The barriers keep each hash in one piece: XLA would hoist parts and repeat the rest.
        (own, common), index = lax.optimization_barrier((seeds, index))
        # Drawn apart from the chain's own, these stay scalars in a batch.
        choices = Stream(common, index, target.dtype).uniform((3,))
        uniforms = Stream(own, 2 * index, target.dtype).uniform((4,))
        normals = Stream(own, 2 * index + 1, target.dtype).normal((target.size + 1,))
        choices, uniforms, normals = lax.optimization_barrier((choices, uniforms, normals))
        leaping = ~leapt & (choices[0] < tuning.leaps) if style.mixed else jnp.asarray(False)
        point, energy, report = _move(
            target, choices, uniforms, normals, point, tuning, style, leaping, idle
        )
        return (
            point,
            energy,
            total + report,
            index + 1,
            done + (~leaping).astype(jnp.int32),
            leaping,
        )

    zero = jnp.int32(0)
    state = (point, point.lp, Report().pack(target.dtype), zero, zero, jnp.asarray(False))
    if style.mixed or style.warming:
        point, energy, total, *_ = lax.while_loop(lambda s: s[4] < tuning.repeats, move, state)
    else:
        point, energy, total, *_ = move(state)
    report = Report(*total)
    accepted = report.accepted / tuning.repeats.astype(target.dtype)
    faults = {name: getattr(report, name) > 0 for name in ("diverging", "nan", "infinite")}
    stats = {
        "acceptance_rate": accepted,
        "diverging": faults["diverging"],
        "energy": energy,
        "n_steps": report.evaluations.astype(jnp.int32),
    }
    return point, Info(accepted, faults, stats), total


def _move(
    target: Target,
    choices: jax.Array,
    uniforms: jax.Array,
    normals: jax.Array,
    point: Point,
    tuning: Tuning,
    style: Style,
    leaping: jax.Array,
    idle: jax.Array | None,
) -> tuple[Point, jax.Array, jax.Array]:
    dynamics, log_uniform = Leapfrog(target, tuning.metric), jnp.log(uniforms[0])
    zero = jnp.zeros((), target.dtype)

    def push() -> tuple[IntegratorState, jax.Array]:
        return dynamics.start(point, normals[:-1]), zero

    def leap() -> tuple[IntegratorState, jax.Array]:
        # One step from rest, under no force, evaluates the density just where it starts.
        x, log_correction = propose_leap(tuning, point.x, normals, uniforms[1:])
        return IntegratorState(
            point.replace(x=x), jnp.zeros_like(x), jnp.zeros_like(x), zero
        ), log_correction

    def forgive(end: IntegratorState) -> Any:
        excess = end.point.logdensity - point.logdensity - 2 * target.size - 10
        return jnp.where((excess > 0) & (excess < jnp.inf), excess, 0) if style.warming else 0

    start, leap_correction = lax.cond(leaping, leap, push) if style.mixed else push()
    size, steps = _steps(tuning, style, choices[1], choices[2])
    retries = tuning.retries if style.mixed or style.warming else jnp.int32(0)
    steps, retries = jnp.where(leaping, 1, steps), jnp.where(leaping, 0, retries)
    if idle is not None:
        steps, log_uniform = jnp.where(idle, 0, steps), jnp.where(idle, jnp.inf, log_uniform)
    stride_of = Coefficients.rotation if style.mixed else Coefficients.leapfrog
    outcome = travel(dynamics, start, stride_of, size, steps, retries, log_uniform, forgive)
    end, unstable = outcome.path.end, outcome.path.unstable
    correction = start.kinetic - end.kinetic + forgive(end)
    correction = jnp.where(outcome.reversible & ~unstable, correction, -jnp.inf)
    moved, info = accept(
        log_uniform, point, end.point, jnp.where(leaping, leap_correction, correction)
    )

    # At equilibrium this has the mean of the acceptance probability, and less noise.
    errors = jnp.maximum(jnp.abs(outcome.first_errors) - forgive(end), 0)
    first, smooth = 2 * jax.nn.sigmoid(-jnp.stack([errors[0], jnp.min(errors)]))
    report = Report(
        accepted=info.accepted,
        first_acceptance=first,
        smooth_acceptance=smooth,
        level=outcome.level,
        evaluations=outcome.evaluations,
        diverging=unstable,
        # A divergence or a leap may overflow far from the draws, which is no fault of the density.
        nan=info.faults["nan"] & ~unstable,
        infinite=info.faults["infinite"] & ~unstable,
    )
    leapt = Report(leaps=1, leapt=info.accepted, evaluations=1)
    packed = jnp.where(leaping, leapt.pack(target.dtype), report.pack(target.dtype))
    return moved, jnp.where(info.accepted, end.energy, start.energy), packed


def _steps(
    tuning: Tuning, style: Style, jitter: jax.Array, toss: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The size and number of a trajectory's steps."""
    if style.steps is not None:
        return tuning.step_size, jnp.int32(style.steps)
    duration = tuning.shortest + jitter * (tuning.longest - tuning.shortest)
    if not style.mixed:
        steps = jnp.clip(jnp.round(duration / tuning.step_size), 1, MAX_STEPS)
        return tuning.step_size, steps.astype(jnp.int32)
    duration *= jnp.where(toss < tuning.brief, toss / tuning.brief / 2, 1)
    steps = jnp.clip(jnp.ceil(duration / tuning.step_size), 1, MAX_STEPS)
    return jnp.minimum(duration / steps, tuning.step_size), steps.astype(jnp.int32)
