"""Trajectories of a set duration that retry with smaller steps where the density is stiff.

A trajectory is *unstable* if its energy ranges over more than a tolerance, and the forces alone
say so too: a jump or a wall in the density is no reason to take smaller steps. An unstable
trajectory is run again with steps a third as long. The first stable one is proposed, and it is
valid only if every coarser one would be unstable from its end too. Then the reverse move picks
the same steps, so the chain stays exact.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import branch
from jaxmcmc.core.struct import Struct
from jaxmcmc.hmc.integrator import DIVERGENCE, Coefficients, IntegratorState, Leapfrog

REFINEMENT = 3
_TOLERANCE = 3.0
_SUSPICION = 4.0  # the forces need account for only this fraction of an error, inverted


class Path(Struct):
    """A trajectory so far. Errors come in pairs: in the energy, and as the forces see it."""

    end: IntegratorState
    steps: jax.Array
    work: jax.Array
    lowest: jax.Array
    highest: jax.Array
    unstable: jax.Array

    def errors(self, start: IntegratorState) -> jax.Array:
        gain = self.end.kinetic - start.kinetic
        errors = jnp.stack(
            [
                gain - (self.end.point.logdensity - start.point.logdensity),
                _SUSPICION * (gain - self.work),
            ]
        )
        return jnp.where(jnp.isfinite(errors), errors, jnp.inf)


class Outcome(Struct):
    path: Path
    reversible: jax.Array
    level: jax.Array
    """How many times the steps were refined."""
    evaluations: jax.Array
    first_errors: jax.Array
    """Of the coarsest trajectory."""


def integrate(
    dynamics: Leapfrog,
    start: IntegratorState,
    stride: Coefficients,
    steps: Any,
    tolerance: Any,
    forgive: Callable[[IntegratorState], Any],
) -> Path:
    """Stops early if the path turns unstable or leaves the support."""

    def going(path: Path) -> jax.Array:
        return (path.steps < steps) & ~path.unstable & jnp.isfinite(path.end.point.logdensity)

    def extend(path: Path) -> Path:
        end, work = dynamics.step(path.end, stride)
        path = path.replace(end=end, steps=path.steps + 1, work=path.work + work)
        errors = path.errors(start)
        lowest, highest = jnp.minimum(path.lowest, errors), jnp.maximum(path.highest, errors)
        unstable = jnp.min(highest - lowest) > tolerance + forgive(end)
        return path.replace(lowest=lowest, highest=highest, unstable=unstable)

    return lax.while_loop(going, extend, _unstarted(start))


def _unstarted(start: IntegratorState) -> Path:
    zeros = jnp.zeros(2, start.kinetic.dtype)
    return Path(start, jnp.int32(0), zeros[0], zeros, zeros, jnp.asarray(False))


def travel(
    dynamics: Leapfrog,
    start: IntegratorState,
    stride_of: Callable[[Any], Coefficients],
    size: Any,
    steps: Any,
    retries: Any,
    log_uniform: jax.Array,
    forgive: Callable[[IntegratorState], Any] = lambda end: 0,
) -> Outcome:
    """Propose the end of `steps` steps of `size`, refined up to `retries` times.

    `log_uniform` is that of the accept step to come: a doomed proposal is not worth checking.
    `forgive(end)` is the energy error to overlook, which only warm-up may make nonzero.
    """

    # One loop makes the trials and the checks, so that the density is compiled once.
    def attempt(state: tuple[Outcome, jax.Array, jax.Array, jax.Array]) -> Any:
        outcome, level, checking, _ = state
        end = outcome.path.end
        origin = branch(checking, end.replace(momentum=-end.momentum), start)
        finer = jnp.asarray(REFINEMENT ** np.arange(8, dtype=np.int32))[level]
        tolerance = jnp.where(level < retries, _TOLERANCE, DIVERGENCE)
        path = integrate(
            dynamics,
            origin,
            stride_of(size / finer.astype(size.dtype)),
            steps * finer,
            tolerance,
            forgive,
        )
        errors = path.errors(start)
        evaluations = outcome.evaluations + path.steps
        first_errors = jnp.where(
            (level == 0) & ~checking,
            jnp.where(path.unstable, jnp.inf, errors),
            outcome.first_errors,
        )
        tried = Outcome(path, jnp.asarray(True), level, evaluations, first_errors)
        checked = outcome.replace(reversible=path.unstable, evaluations=evaluations)
        again = path.unstable & (level + 1 < jnp.where(checking, outcome.level, retries + 1))
        hopeful = ~path.unstable & (log_uniform < forgive(path.end) - errors[0])
        check = ~checking & (level > 0) & hopeful
        following = jnp.where(check, 0, level + 1)
        return branch(checking, checked, tried), following, checking | check, again | check

    zero, no = jnp.int32(0), jnp.asarray(False)
    path = _unstarted(start)
    first = (Outcome(path, no, zero, zero, path.lowest), zero, no, ~no)
    return lax.while_loop(lambda state: state[-1], attempt, first)[0]
