"""Where chains start, and whether they can."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import (
    PyTree,
    as_array,
    bytes_of,
    is_float,
    is_traced,
    repeat,
    take,
    template_of,
)
from jaxmcmc.core.inputs import as_position, count, list_shape, nan_in, require_memory
from jaxmcmc.core.random import STARTING, Seed, chain_seeds, key_of
from jaxmcmc.core.state import State
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point
from jaxmcmc.core.transition import Transition
from jaxmcmc.dist.law import key_template
from jaxmcmc.engine.job import Job
from jaxmcmc.results.result import Result
from jaxmcmc.results.storage.trees import recast, same_layout
from jaxmcmc.tracing.indexing import require_indices_in_range
from jaxmcmc.tracing.sharding import shardwise
from jaxmcmc.tracing.staging import Staged, stage


class per_chain(Struct):
    """An `init` with one position for each chain, stacked along the first axis of every leaf."""

    stacked: PyTree


class Starts(NamedTuple):
    positions: PyTree
    """With a leading chain axis."""
    tuning: PyTree
    resumed: bool
    earlier: Point | None = None
    """The chains' points in the state that they go on from."""

    @property
    def chains(self) -> int:
        return len(jax.tree.leaves(self.positions)[0])

    @property
    def template(self) -> PyTree:
        return template_of(self.positions, skip_axes=1)

    def fit(self, job: Job) -> Starts:
        """In the job's dtypes, and without tuning that another kind of kernel left."""
        positions = job.conform(self.positions)
        if job.target.density is not None and not is_traced(positions):
            first = jax.tree.map(lambda x: np.asarray(x)[0], positions)
            require_indices_in_range(job.target.density, first, job.target.constraints)
        tuning, fits = fit_tuning(job, self.tuning) if self.resumed else (None, False)
        earlier = fit_points(job, self.earlier, (self.chains,)) if fits else None
        return Starts(positions, tuning, fits, earlier)


def fit_tuning(job: Job, tuning: PyTree) -> tuple[PyTree, bool]:
    """Earlier tuning, perhaps from a file, as the job's kernel takes it; and whether it does."""
    needed = jax.eval_shape(lambda job: job.kernel.init(job.target), job)
    if not same_layout(needed, tuning):
        return None, False
    return jax.tree.map(_like, recast(tuning, needed), needed), True


def fit_points(job: Job, points: PyTree, leading: tuple[int, ...] = ()) -> Point | None:
    """Earlier points as the job's kernel takes them; None if it has no use for them."""
    if type(job.kernel).restore is Transition.restore:
        return None
    point = jax.eval_shape(lambda job, x: begin(job, x)[0], job, job.target.template)
    needed = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), point)
    if not same_layout(needed, points):
        return None
    return jax.tree.map(lambda x, like: as_array(x, like.dtype), recast(points, needed), needed)


def read_init(init: Any, chains: int | None, seed: Seed) -> Starts:
    wanted = 4 if chains is None else count(chains, "chains")
    if isinstance(init, Result):
        raise TypeError("To go on from an earlier run, pass result.state as init.")
    if isinstance(init, Transition):
        raise TypeError("init is a kernel. The starting position comes before the kernel.")
    if isinstance(init, State) and len(init.batch_shape) > 1:
        raise ValueError("This state holds a batch of runs. Go on with mc.run under jax.vmap.")
    if isinstance(init, State) and not init.batch_shape:
        return Starts(
            repeat(as_position(init.position), wanted),
            init.tuning,
            True,
            repeat(init.point, wanted),
        )
    if isinstance(init, State):
        positions = _stacked(init.position, chains)
        return Starts(positions, take(init.tuning, 0), True, init.point)
    if isinstance(init, per_chain):
        return Starts(_stacked(init.stacked, chains), None, False)
    if _is_function(init):
        draw = stage(init, key_template(), name="init", then=as_position)
        require_memory(wanted * (bytes_of(draw.output) + 16), "Use fewer chains.")
        positions = _draw_starts(draw, chain_seeds(seed, STARTING, wanted))
        return Starts(as_position(positions), None, False)
    return Starts(repeat(as_position(init), wanted), None, False)


def _is_function(init: Any) -> bool:
    """A callable pytree, such as a neural network, is a position."""
    is_leaf = jax.tree_util.all_leaves([init])
    return isinstance(init, jax.tree_util.Partial) or (callable(init) and is_leaf)


@jax.jit
@shardwise
def _draw_starts(draw: Staged, seeds: Seed) -> PyTree:
    return jax.vmap(draw)(key_of(seeds))


def _stacked(positions: PyTree, chains: int | None) -> PyTree:
    def is_column(node: Any) -> bool:
        """Bare numbers have no chain axis, so a sequence of them can only be that axis."""
        return type(node) in (list, tuple) and bool(list_shape(list(node)))

    columns = jax.tree.map(
        lambda x: np.asarray(x) if is_column(x) else x, positions, is_leaf=is_column
    )
    positions = as_position(columns)
    lengths = {x.shape[:1] for x in jax.tree.leaves(positions)}
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            "Every leaf of a per-chain init needs the same first axis, one entry for each chain; "
            f"got shapes {jax.tree.map(np.shape, positions)}."
        )
    [(length,)] = lengths
    if chains not in (None, length):
        raise ValueError(f"init holds {length} chains, but chains={chains}.")
    return positions


def _like(value: Any, template: Any) -> Any:
    return as_array(value, template.dtype) if is_float(template.dtype) else value


class Footing(Struct):
    """What must hold at a chain's start."""

    inside: jax.Array
    """For each leaf, whether it meets its constraint."""
    lp: jax.Array
    has_gradient: jax.Array

    @property
    def sound(self) -> Any:
        return self.inside.all(axis=-1) & (abs(self.lp) < np.inf) & self.has_gradient


def begin(job: Job, position: PyTree, earlier: Point | None = None) -> tuple[Point, Footing]:
    """One chain's first point."""
    target = job.target
    lp = jnp.zeros((), target.dtype) if target.density is None else target.lp(position)
    point = job.kernel.locate(target, position, lp)
    if earlier is not None:
        point = job.kernel.restore(target, point, earlier)
    slope = point.gradient if job.kernel.uses_gradient else jnp.zeros(())
    inside = jnp.stack(target.inside(position))
    lp = jnp.where(inside.all(), lp, -jnp.inf)
    return point, Footing(inside, lp, jnp.all(jnp.isfinite(slope)))


def require_footing(job: Job, footing: Footing, positions: PyTree, data: PyTree) -> None:
    """Raise for the first chain that cannot start. The arrays have a leading chain axis."""
    footing = jax.device_get(footing)
    bad = np.flatnonzero(~footing.sound)
    if not bad.size:
        return
    first = take(footing, bad[0])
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
    with np.printoptions(threshold=8, precision=6):
        shown = " ".join(str(jax.tree.map(lambda x: x if x.ndim else x.item(), position)).split())
    others = f" {bad.size} chains in all cannot start." if bad.size > 1 else ""
    raise ValueError(f"Cannot start chain {bad[0]} at {shown[:200]}: {cause}{others}")
