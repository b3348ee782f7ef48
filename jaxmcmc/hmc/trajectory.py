"""Trajectories of a set length, and step-size refinement where the density is stiff.

A trajectory is *unstable* if its energy ranges over more than a tolerance, and the forces alone
say so too: a jump or a wall in the density is no reason to take smaller steps. Refinement runs an
unstable trajectory again with steps a third as long. The first stable one is proposed, and it is
valid only if every coarser one would be unstable from its end too. Then the reverse move picks
the same steps, so the chain stays exact (as in Bou-Rabee, Carpenter, Kleppe and Marsden).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import branch, select
from jaxmcmc.core.backend import leapfrog_unroll, policy
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, accept
from jaxmcmc.hierarchy.target import Hierarchical
from jaxmcmc.hmc.integrator import DIVERGENCE, Coefficients, IntegratorState, Leapfrog
from jaxmcmc.hmc.tuning import Feedback
from jaxmcmc.tracing.callbacks import OPAQUE
from jaxmcmc.tracing.flattening import flattenable_loop

MAX_LEAPFROGS = 1024
"""In one trajectory, however fine its steps."""

REFINEMENT, MAX_REFINEMENTS = 3, 4

UNSTABLE = 3.0
"""An energy error that leaves a trajectory a 5% chance."""

_SUSPICION = 4.0  # the forces need account for only this fraction of an error, inverted


class Trajectory(NamedTuple):
    """Errors come in pairs: in the energy, and as the forces see it."""

    end: IntegratorState
    steps: jax.Array
    errors: jax.Array
    lowest: jax.Array
    highest: jax.Array
    stopped: jax.Array
    """Whether the errors ranged over more than the tolerance."""

    @classmethod
    def at(cls, start: IntegratorState) -> Trajectory:
        zeros = jnp.zeros(2, start.kinetic.dtype)
        return cls(start, jnp.int32(0), zeros, zeros, zeros, jnp.asarray(False))

    @property
    def energy_range(self) -> jax.Array:
        return jnp.minimum(*(self.highest - self.lowest))


def unroll_for(target: Target) -> int:
    """How many leapfrog steps one turn of a trajectory's loop takes."""
    traces = target.traces
    if isinstance(target, Hierarchical) and not target.hierarchy.fuses:
        return 1
    if any(each.primitives & {"scan", *OPAQUE} for each in traces):
        return 1
    work, operations = sum(each.work for each in traces), sum(each.operations for each in traces)
    return leapfrog_unroll(target.size, target.size + work, operations)


def integrate(
    leapfrog: Leapfrog,
    start: IntegratorState,
    coefficients: Coefficients,
    steps: Any,
    unroll: int,
    tolerance: Any = DIVERGENCE,
) -> Trajectory:
    """Stops early if the errors pass the tolerance, or the path leaves the support.

    It looks only between turns, which are of equal length so that the reverse path looks at the
    same places. To that end `steps` is rounded up. A turn's spare steps have a size of zero.
    """
    turns = (steps + unroll - 1) // unroll
    each = 1 if unroll == 1 else (steps + turns - 1) // turns

    def going(path: Trajectory) -> jax.Array:
        return (path.steps < steps) & ~path.stopped & jnp.isfinite(path.end.point.logdensity)

    def extend(path: Trajectory) -> Trajectory:
        end = leapfrog.step(path.end, coefficients)
        for index in range(1, unroll):
            end = leapfrog.step(end, select(index < each, coefficients, Coefficients(0, 0)))
        gain = end.point.logdensity - start.point.logdensity
        suspected = _SUSPICION * coefficients.error_from_forces(start, end)
        errors = jnp.stack([end.kinetic - start.kinetic - gain, suspected])
        errors = jnp.where(jnp.isfinite(errors), errors, jnp.inf)
        extremes = jnp.minimum(path.lowest, errors), jnp.maximum(path.highest, errors)
        path = Trajectory(end, path.steps + each, errors, *extremes, path.stopped)
        return path._replace(stopped=path.energy_range > tolerance)

    return flattenable_loop(going, extend, Trajectory.at(start))


class Refined(NamedTuple):
    path: Trajectory
    reversible: jax.Array
    level: jax.Array
    """How many times the steps were refined."""
    evaluations: jax.Array
    coarse_errors: jax.Array
    """At the tuned step size."""


class _Search(NamedTuple):
    best: Refined
    level: jax.Array
    checking: jax.Array
    """Whether it is now trying the coarser steps from the far end."""
    going: jax.Array


def refine(
    leapfrog: Leapfrog,
    start: IntegratorState,
    coefficients: Callable[[Any], Coefficients],
    step_size: Any,
    steps: Any,
    most: Any,
    log_uniform: jax.Array,
) -> Refined:
    """A trajectory of `steps` steps, refined at `most` so many times.

    `log_uniform` is that of the accept step to come: a doomed proposal is not worth checking.
    """

    # One loop makes the trials and the checks, so that the density is compiled once.
    def attempt(search: _Search) -> _Search:
        best, level, checking, _ = search
        end = best.path.end
        factor = jnp.asarray(REFINEMENT ** np.arange(MAX_REFINEMENTS + 1, dtype=np.int32))[level]
        path = integrate(
            leapfrog,
            branch(checking, end.replace(momentum=-end.momentum), start),
            coefficients(step_size / factor.astype(step_size.dtype)),
            jnp.minimum(steps * jnp.minimum(factor, policy().refined_work), MAX_LEAPFROGS),
            unroll_for(leapfrog.target),
            jnp.where(level < most, UNSTABLE, DIVERGENCE),
        )
        errors, evaluations = path.errors, best.evaluations + path.steps
        coarse = jnp.where(level == 0, jnp.where(path.stopped, jnp.inf, errors), best.coarse_errors)
        tried = Refined(path, jnp.asarray(True), level, evaluations, coarse)
        checked = best._replace(reversible=path.stopped, evaluations=evaluations)
        again = path.stopped & (level + 1 < jnp.where(checking, best.level, most + 1))
        check = ~checking & (level > 0) & ~path.stopped & (log_uniform < -errors[0])
        best = branch(checking, checked, tried)
        return _Search(best, jnp.where(check, 0, level + 1), checking | check, again | check)

    zero, no, path = jnp.int32(0), jnp.asarray(False), Trajectory.at(start)
    first = _Search(Refined(path, no, zero, zero, path.lowest), zero, no, ~no)
    return flattenable_loop(lambda search: search.going, attempt, first).best


def accept_end(
    log_uniform: jax.Array, point: Point, path: Trajectory, log_correction: Any, errors: jax.Array
) -> tuple[Point, Feedback]:
    """The Metropolis choice between `point` and the path's end. `errors` are for the warm-up."""
    correction = jnp.where(path.stopped, -jnp.inf, log_correction)
    moved, info = accept(log_uniform, point, path.end.point, correction)
    # At equilibrium 2 / (1 + exp|error|) has the acceptance probability's mean, and less noise.
    acceptance, smooth = 2 * jax.nn.sigmoid(-jnp.stack([abs(errors[0]), jnp.minimum(*abs(errors))]))
    return moved, Feedback(
        trajectories=1,
        acceptance=acceptance,
        smooth_acceptance=smooth,
        diverging=path.stopped,
        evaluations=path.steps,
        accepted=info.accepted,
        # A divergence may overflow far from the draws, which is no fault of the density.
        nan=info.faults["nan"] & ~path.stopped,
        infinite=info.faults["infinite"] & ~path.stopped,
    )


def info_of(point: Point, energy: jax.Array, packed: jax.Array) -> Info:
    """Of a step that ended at `point`, from its packed `Feedback`."""
    feedback = Feedback(*packed)
    rate, diverging = feedback.accepted / feedback.trajectories, feedback.diverging > 0
    faults = {"diverging": diverging, "nan": feedback.nan > 0, "infinite": feedback.infinite > 0}
    if point.gradient is not None:
        faults["nan_gradient"] = ~jnp.isfinite(point.gradient).all()
    stats = {
        "acceptance_rate": rate,
        "diverging": diverging,
        "energy": energy,
        "n_steps": feedback.evaluations.astype(jnp.int32),
    }
    return Info(rate, faults, stats, feedback=packed)
