"""One transition of MALA, HMC or the default sampler: some trajectories, and perhaps leaps."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, matmul, select
from jaxmcmc.core.kernel import Info, accept
from jaxmcmc.core.noise import Seed, Stream
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point, Target
from jaxmcmc.hamiltonian.dynamics import Dynamics, Phase, Stride
from jaxmcmc.hamiltonian.metric import Metric
from jaxmcmc.hamiltonian.trajectory import travel

MAX_STEPS = 1024
"""In one trajectory, before any retry."""

RETRIES = 4
_CAUCHY_SHARE = 0.15


class Tuning(Struct):
    """What warm-up learns for a gradient kernel. Lengths are in whitened units."""

    metric: Metric
    step_size: jax.Array
    shortest: jax.Array
    longest: jax.Array
    """Trajectories last for a time that is uniform between `shortest` and this."""
    repeats: jax.Array
    """Trajectories in each step."""
    leaps: jax.Array
    """The chance that an independence proposal comes before a trajectory."""
    centre: jax.Array
    spread: jax.Array
    """The leaps' scale in each coordinate, relative to the metric's."""
    learnt: jax.Array

    @classmethod
    def initial(cls, target: Target) -> "Tuning":
        ones, no = jnp.ones(target.size, target.dtype), jnp.asarray(False)
        size, quarter_turn = ones[0] * target.size**-0.25, ones[0] * math.pi / 2
        times = (0.8 * quarter_turn, 1.2 * quarter_turn)
        return cls(
            Metric.identity(target.size, target.dtype),
            size,
            *times,
            jnp.int32(1),
            0 * size,
            0 * ones,
            ones,
            no,
        )


class Style(NamedTuple):
    """What sets one kernel's trajectories apart from another's."""

    mixed: bool = False
    """Whether to solve the Gaussian part exactly, and to use repeats and leaps."""
    steps: int | None = None
    """A fixed number of steps in place of a random duration."""
    retries: int = 0
    forgiving: bool = False
    """For warm-up: whether a large gain in density excuses an energy error. It is not exact."""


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
        """As one vector, which compiles to far less than ten scalars."""
        return jnp.stack([x.astype(self.energy.dtype) for x in jax.tree.leaves(self)])

    @classmethod
    def unpack(cls, packed: jax.Array) -> "Report":
        return cls(*packed)


def transition(
    target: Target, seed: Seed, point: Point, tuning: Tuning, style: Style
) -> tuple[Point, Info, Report]:
    def move(state: PyTree) -> PyTree:
        point, total, index, done, leapt = state
        stream = Stream(seed, index, target.dtype)
        draws = stream.uniform((5,))
        leaping = ~leapt & (draws[0] < tuning.leaps) if style.mixed else jnp.asarray(False)
        normal = stream.normal((target.size + 1,))
        point, report = _move(target, draws[1:], normal, point, tuning, style, leaping)
        total = jax.tree.map(jnp.add, total, report).replace(energy=report.energy)
        return point, total, index + 1, done + (~leaping).astype(jnp.int32), leaping

    state = (point, Report.empty(target), jnp.int32(0), jnp.int32(0), jnp.asarray(False))
    if style.mixed:
        point, report, *_ = lax.while_loop(lambda state: state[3] < tuning.repeats, move, state)
    else:
        point, report, *_ = move(state)
    accepted = report.accepted / tuning.repeats.astype(target.dtype)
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
    leaping: Any,
) -> tuple[Point, Report]:
    dynamics = Dynamics(target, tuning.metric)
    normal, jitter, log_uniform = normals[:-1], uniforms[0], jnp.log(uniforms[1])
    size, steps = _steps(tuning, style, jitter)

    def push() -> tuple[Phase, jax.Array]:
        return dynamics.launch(point, normal), 0 * jitter

    def leap() -> tuple[Phase, jax.Array]:
        # One step from rest, under no force, evaluates the density just where it starts.
        x, log_correction = _propose_leap(tuning, point.x, normals, uniforms)
        return Phase(point.replace(x=x), 0 * normal, 0 * normal, 0 * jitter), log_correction

    def forgive(end: Phase) -> Any:
        gain = end.point.logdensity - point.logdensity
        return (
            jnp.where(gain < jnp.inf, jnp.maximum(gain - 2 * target.size - 10, 0), 0)
            if style.forgiving
            else 0
        )

    start, leap_correction = lax.cond(leaping, leap, push) if style.mixed else push()
    stride_of = Stride.rotation if style.mixed else Stride.leapfrog
    steps, retries = jnp.where(leaping, 1, steps), jnp.where(leaping, 0, style.retries)
    outcome = travel(dynamics, start, stride_of, size, steps, retries, log_uniform, forgive)
    path, end = outcome.path, outcome.path.end
    valid = outcome.reversible & ~path.unstable
    correction = jnp.where(valid, start.kinetic - end.kinetic + forgive(end), -jnp.inf)
    moved, info = accept(
        log_uniform, point, end.point, jnp.where(leaping, leap_correction, correction)
    )

    # At equilibrium this has the mean of the acceptance probability, and less noise.
    errors = jnp.maximum(jnp.abs(outcome.first_errors) - forgive(end), 0)
    first, smooth = 2 * jax.nn.sigmoid(-jnp.stack([errors[0], jnp.min(errors)]))
    took, level = info.accepted.astype(target.dtype), outcome.level.astype(target.dtype)
    # A divergence or a leap may overflow far from the draws, which says nothing about the density.
    nan, infinite = (info.faults[name] & ~path.unstable for name in ("nan", "infinite"))
    energy = jnp.where(info.accepted, end.energy, start.energy)
    report = Report(
        took,
        first,
        smooth,
        level,
        0 * took,
        0 * took,
        outcome.evaluations,
        path.unstable,
        nan,
        infinite,
        energy,
    )
    leapt = jax.tree.map(jnp.zeros_like, report).replace(
        leaps=0 * took + 1, leapt=took, evaluations=report.evaluations
    )
    return moved, select(leaping, leapt, report)


def _steps(tuning: Tuning, style: Style, jitter: jax.Array) -> tuple[jax.Array, Any]:
    """The size and number of a trajectory's steps."""
    if style.steps is not None:
        return tuning.step_size, jnp.int32(style.steps)
    duration = tuning.shortest + jitter * (tuning.longest - tuning.shortest)
    if style.mixed:
        steps = jnp.clip(jnp.ceil(duration / tuning.step_size), 1, MAX_STEPS)
        return jnp.minimum(duration / steps, tuning.step_size), steps.astype(jnp.int32)
    steps = jnp.clip(jnp.round(duration / tuning.step_size), 1, MAX_STEPS)
    return tuning.step_size, steps.astype(jnp.int32)


def _propose_leap(
    tuning: Tuning, x: jax.Array, normals: jax.Array, uniforms: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A draw from a fitted Student-t, and its Hastings term.

    Most draws have 4 degrees of freedom. The rest are Cauchy, to cover any heavier tail.
    """
    size = len(x)
    chi_square = -2 * jnp.log(uniforms[2] * uniforms[3])
    there = normals[:-1] * jnp.where(
        uniforms[0] < _CAUCHY_SHARE, 1 / normals[-1], 2 * lax.rsqrt(chi_square)
    )
    squares = jnp.stack(
        [tuning.metric.whitened_square((x - tuning.centre) / tuning.spread), matmul(there, there)]
    )

    def log_student(df: int) -> jax.Array:
        constant = math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df)
        return constant - (df + size) / 2 * jnp.log1p(squares / df)

    back, forth = jnp.logaddexp(
        log_student(1) + math.log(_CAUCHY_SHARE / (1 - _CAUCHY_SHARE)), log_student(4)
    )
    return tuning.centre + tuning.spread * tuning.metric.colour(there), back - forth
