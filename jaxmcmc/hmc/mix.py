"""Choosing the moves: step size, duration, leaps and repeats. Cost is counted, never timed."""

import math

import jax
import jax.numpy as jnp

from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Target
from jaxmcmc.hmc.moves import Report
from jaxmcmc.hmc.trajectory import REFINEMENT
from jaxmcmc.hmc.tuning import MAX_STEPS, Tuning
from jaxmcmc.tracing.staging import traces_in

_LARGEST_STEP = 1.9


class Controls(Struct):
    """What the choice of moves carries from round to round."""

    rejection: jax.Array
    """The share of trajectories that the step size aims to lose."""
    passing: jax.Array
    """The share of trajectories that no wall or jump stops."""
    reach: jax.Array
    """How much walls and jumps shorten the trajectories."""
    retried: jax.Array
    cost: jax.Array
    """Retries, and evaluations of the density, for each trajectory."""
    leaps: jax.Array
    leapt: jax.Array
    """Recent leaps, and how many were accepted."""
    steady: jax.Array
    """Whether the last round changed the step size and the reach only a little."""

    @classmethod
    def initial(cls, rejection: jax.Array) -> Controls:
        one = jnp.ones_like(rejection)
        return cls(rejection, one, one, one, one, 0 * one, 0 * one, jnp.asarray(False))


def steer(
    controls: Controls,
    step_size: jax.Array,
    totals: Report,
    count: jax.Array,
    age: jax.Array,
    diverged: jax.Array,
) -> tuple[Controls, jax.Array]:
    """New controls and step size, from the `totals` of a round of `count` trajectories."""
    stricter = jnp.maximum(0.8 * controls.rejection, jnp.minimum(controls.rejection, 0.02))
    rejection = jnp.where(diverged & (age > 2), stricter, controls.rejection)
    trust = count / (count + 4 * age)
    # Small rejection rates grow with the square of the step.
    change = jnp.log((rejection + 0.01) / (1.01 - totals.smooth_acceptance / count)) / 2
    change = trust * (change - math.log(REFINEMENT) * jnp.maximum(totals.level / count - 0.5, 0))
    new_size = jnp.minimum(step_size * jnp.exp(change), _LARGEST_STEP)
    # What the forces do not explain is lost to walls and jumps, which only shorter paths avoid.
    passing = (totals.first_acceptance + 0.02 * count) / (totals.smooth_acceptance + 0.02 * count)
    reach = jnp.minimum(controls.reach * (passing / 0.4) ** trust, 1)
    shifts = jnp.stack([new_size / step_size, reach / controls.reach])
    steady = jnp.all((shifts > 0.75) & (shifts < 1.33))
    cost = (totals.evaluations - totals.leaps) / count
    leaps, leapt = 0.85 * controls.leaps + totals.leaps, 0.85 * controls.leapt + totals.leapt
    passing, retried = jnp.minimum(passing, 1), totals.level / count
    return Controls(rejection, passing, reach, retried, cost, leaps, leapt, steady), new_size


def choose_durations(
    tuning: Tuning, controls: Controls, width: jax.Array, age: jax.Array
) -> Tuning:
    """A quarter turn forgets a whitened Gaussian coordinate; a larger `width` takes longer."""
    quarter = controls.reach * math.pi / 2
    # Small steps mean a density far from Gaussian, whose tails turn more slowly than its bulk.
    tails = 0.7 * jnp.clip(_LARGEST_STEP - tuning.step_size, 0, 0.8)
    affordable = tuning.step_size * jnp.minimum(16 * age, MAX_STEPS)
    longest = jnp.minimum(quarter * (1.6 * width - 0.4 + tails), affordable)
    shortest = jnp.minimum(0.8 * quarter, longest / 1.5)
    brief = jnp.minimum(1.5 * (1 - controls.passing), 0.35)
    return tuning.replace(shortest=shortest, longest=longest, brief=brief)


def choose_mix(
    target: Target,
    tuning: Tuning,
    controls: Controls,
    rate: jax.Array,
    width: jax.Array,
    age: jax.Array,
    chains: int,
) -> Tuning:
    """How often to leap, and how many trajectories make a draw, given their mixing `rate`."""
    # What a draw costs besides its moves, in evaluations: storing it, and its share of the set-up.
    work = target.size + sum(trace.work for trace in traces_in(target))
    overhead = 0.3 + 6000 / (400 + work) * min(1, 16 / chains)

    # Leaps free a chain from the tails. Where one step already turns a quarter, few are needed.
    wanted = jnp.clip(controls.cost - 1.2 + (overhead - 1) / 2, 0.1, 1)
    wanted = jnp.where(controls.reach < 1, 1, wanted) * float(target.context is None)
    success = (controls.leapt + 0.1) / (controls.leaps + 0.2)
    leaps = wanted * jnp.clip(3 * success * (controls.cost + 1), 0.02, 1)

    # Where one step turns a quarter, theory knows the rate better than a short history does.
    gaussian = (controls.cost < 1.5) & (controls.reach == 1)
    rate = jnp.maximum(
        rate, jnp.where(gaussian, -jnp.log1p(-0.85 * controls.passing / width**2), 0)
    )
    # This maximises tanh(rate * repeats / 2), the ESS of a draw, over its cost.
    cost = controls.cost + leaps
    best = jnp.maximum(2 * jnp.cbrt(0.75 * rate * overhead / cost), 0.9) / rate
    # Paths that have shrunk to nothing, as around an undeclared integer, gain nothing by repeats.
    useful = (age > 2) & (controls.reach > 1e-6)
    most = jnp.where(
        useful, jnp.clip(MAX_STEPS / cost, 1, 2 * tuning.repeats.astype(cost.dtype)), 1
    )
    return tuning.replace(leaps=leaps, repeats=jnp.clip(jnp.round(best), 1, most).astype(jnp.int32))
