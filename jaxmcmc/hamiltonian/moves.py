"""One transition of MALA, HMC or the default sampler: some trajectories, and perhaps leaps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, select
from jaxmcmc.core.kernel import Info, accept
from jaxmcmc.core.noise import Seed, Stream
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point, Target
from jaxmcmc.hamiltonian.dynamics import Dynamics, Phase, Stride
from jaxmcmc.hamiltonian.leaps import propose_leap
from jaxmcmc.hamiltonian.trajectory import travel
from jaxmcmc.hamiltonian.tuning import MAX_STEPS, Tuning


class Style(NamedTuple):
    """What sets one kernel's trajectories apart from another's."""

    mixed: bool = False
    """Whether to solve the Gaussian part exactly, and to use retries and leaps."""
    steps: int | None = None
    """A fixed number of steps in place of a random duration."""
    warming: bool = False
    """Whether to retry regardless, and let a large gain excuse an energy error. It is not exact."""


class Report(Struct):
    """Sums over a step's trajectories and leaps."""

    accepted: Any
    first_acceptance: Any
    """The probability for the coarsest trajectory."""
    smooth_acceptance: Any
    """The same, if the density had no walls or jumps."""
    level: Any
    leaps: Any
    leapt: Any
    evaluations: Any
    diverging: Any
    nan: Any
    infinite: Any
    energy: Any

    @classmethod
    def empty(cls, target: Target) -> "Report":
        zero, no = jnp.zeros((), target.dtype), jnp.asarray(False)
        return cls(zero, zero, zero, zero, zero, zero, jnp.int32(0), no, no, no, zero)

    def pack(self) -> jax.Array:
        """As one vector, which compiles to far less than so many scalars."""
        return jnp.stack([x.astype(self.energy.dtype) for x in jax.tree.leaves(self)])

    @classmethod
    def unpack(cls, packed: jax.Array) -> "Report":
        return cls(*packed)


def noise(stream: Stream) -> tuple[Seed, Seed]:
    """A chain's own seed, and one that picks the moves, so that all chains do the same work."""
    return stream.seed(), stream.common_seed()


def transition(
    target: Target, seeds: tuple[Seed, Seed], point: Point, tuning: Tuning, style: Style
) -> tuple[Point, Info, Report]:
    # The first 3 uniforms are common to all chains. Hashing them with the rest saves compiling.
    seed = jax.tree.map(lambda own, common: jnp.where(jnp.arange(7) < 3, common, own), *seeds)

    def move(state: PyTree) -> PyTree:
        point, total, index, done, leapt = state
        uniforms = Stream(seed, 2 * index, target.dtype).uniform((7,))
        normals = Stream(seeds[0], 2 * index + 1, target.dtype).normal((target.size + 1,))
        leaping = ~leapt & (uniforms[0] < tuning.leaps) if style.mixed else jnp.asarray(False)
        point, report = _move(target, uniforms, normals, point, tuning, style, leaping)
        total = jax.tree.map(jnp.add, total, report).replace(energy=report.energy)
        return point, total, index + 1, done + (~leaping).astype(jnp.int32), leaping

    state = (point, Report.empty(target), jnp.int32(0), jnp.int32(0), jnp.asarray(False))
    if style.mixed or style.warming:
        point, report, *_ = lax.while_loop(lambda state: state[3] < tuning.repeats, move, state)
    else:
        point, report, *_ = move(state)
    accepted = report.accepted / jnp.maximum(tuning.repeats, 1).astype(target.dtype)
    faults = {"diverging": report.diverging, "nan": report.nan, "infinite": report.infinite}
    stats = {"diverging": report.diverging, "n_steps": report.evaluations, "energy": report.energy}
    return point, Info(accepted, faults, stats | {"acceptance_rate": accepted}), report


def _move(
    target: Target,
    uniforms: jax.Array,
    normals: jax.Array,
    point: Point,
    tuning: Tuning,
    style: Style,
    leaping: jax.Array,
) -> tuple[Point, Report]:
    dynamics, log_uniform = Dynamics(target, tuning.metric), jnp.log(uniforms[3])
    zero = jnp.zeros((), target.dtype)

    def push() -> tuple[Phase, jax.Array]:
        return dynamics.launch(point, normals[:-1]), zero

    def leap() -> tuple[Phase, jax.Array]:
        # One step from rest, under no force, evaluates the density just where it starts.
        x, log_correction = propose_leap(tuning, point.x, normals, uniforms[4:])
        return Phase(point.replace(x=x), jnp.zeros_like(x), jnp.zeros_like(x), zero), log_correction

    def forgive(end: Phase) -> Any:
        excess = end.point.logdensity - point.logdensity - 2 * target.size - 10
        return jnp.where((excess > 0) & (excess < jnp.inf), excess, 0) if style.warming else 0

    start, leap_correction = lax.cond(leaping, leap, push) if style.mixed else push()
    size, steps = _steps(tuning, style, uniforms[1], uniforms[2])
    retries = tuning.retries if style.mixed or style.warming else jnp.int32(0)
    steps, retries = jnp.where(leaping, 1, steps), jnp.where(leaping, 0, retries)
    stride_of = Stride.rotation if style.mixed else Stride.leapfrog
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
    took = info.accepted.astype(target.dtype)
    report = Report(
        accepted=took,
        first_acceptance=first,
        smooth_acceptance=smooth,
        level=outcome.level.astype(target.dtype),
        leaps=zero,
        leapt=zero,
        evaluations=outcome.evaluations,
        diverging=unstable,
        # A divergence or a leap may overflow far from the draws, which is no fault of the density.
        nan=info.faults["nan"] & ~unstable,
        infinite=info.faults["infinite"] & ~unstable,
        energy=jnp.where(info.accepted, end.energy, start.energy),
    )
    leapt = Report.empty(target).replace(leaps=zero + 1, leapt=took, evaluations=jnp.int32(1))
    return moved, select(leaping, leapt, report)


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
