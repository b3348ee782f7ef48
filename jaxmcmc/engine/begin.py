"""The chains' first points, and whether they can start there."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, take
from jaxmcmc.core.errors import shown
from jaxmcmc.core.inputs import nan_in
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point
from jaxmcmc.engine.batching import over_chains
from jaxmcmc.engine.job import Job


class UnsoundStart(ValueError):
    """A chain cannot start where it was told to."""


class StartCheck(Struct):
    """What must hold at a chain's start."""

    inside: jax.Array
    """For each leaf, whether it meets its constraint."""
    lp: jax.Array
    has_gradient: jax.Array

    @property
    def sound(self) -> Any:
        return self.inside.all(axis=-1) & (abs(self.lp) < np.inf) & self.has_gradient


def begin_chains(
    job: Job, positions: PyTree, earlier: Point | None = None, tuning: PyTree = None
) -> tuple[Point, StartCheck]:
    """Each chain's first point. `earlier` and `tuning` are from a run that this one continues."""
    if tuning is not None:
        job = job.replace(target=job.kernel.tuned(job.target, tuning))
    return over_chains(job, functools.partial(_begin, job))(positions, earlier)


def _begin(job: Job, position: PyTree, earlier: Point | None) -> tuple[Point, StartCheck]:
    kernel, target = job.kernel, job.target
    point = kernel.locate(target, position)
    if earlier is not None:
        point = kernel.restore(target, point, earlier)
    if (lp := point.lp) is None or kernel.marginal:
        lp = jnp.zeros((), target.dtype) if target.density is None else target.lp(position)
    gradient = point.gradient if kernel.uses_gradient else jnp.zeros(())
    inside = jnp.stack(target.inside(position))
    lp = jnp.where(inside.all(), lp, -jnp.inf)
    return point, StartCheck(inside, lp, jnp.all(jnp.isfinite(gradient)))


def require_sound_starts(job: Job, check: StartCheck, positions: PyTree, data: PyTree) -> None:
    """Raise for the first chain that cannot start. The arrays have a leading chain axis."""
    check = jax.device_get(check)
    bad = np.flatnonzero(~check.sound)
    if not bad.size:
        return
    first = take(check, bad[0])
    position = jax.tree.map(lambda x: np.asarray(x)[bad[0]], positions)
    lp = "NaN" if np.isnan(first.lp) else f"{first.lp:+}"
    if not first.inside.all():
        leaf, constraint = job.target.moving_leaves[np.argmin(first.inside)]
        cause = f"{leaf.name!r} must be {constraint.meaning}."
    elif not np.isfinite(first.lp) and (name := nan_in(data)):
        cause = f"the log density is {lp} there, and {name} holds a NaN. Drop or fill it."
    elif not np.isfinite(first.lp):
        cause = (
            f"the log density is {lp} there. Start where it is finite, declare the "
            "parameters' constraints, and look for NaNs in the data."
        )
    else:
        cause = (
            "the gradient of the log density is not finite there. Start elsewhere, or use a "
            "kernel that needs no gradient."
        )
    others = f" {bad.size} chains in all cannot start." if bad.size > 1 else ""
    raise UnsoundStart(f"Cannot start chain {bad[0]} at {shown(position)[:200]}: {cause}{others}")
