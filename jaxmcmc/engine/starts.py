"""Reading `init`: where the chains start, and what they bring from an earlier run."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.core.arrays import (
    PyTree,
    as_array,
    bytes_of,
    is_traced,
    repeat,
    take,
    template_of,
)
from jaxmcmc.core.inputs import as_position, count, list_shape, require_memory
from jaxmcmc.core.random import STARTING, Seed, chain_seeds, key_of, key_template
from jaxmcmc.core.state import State
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point
from jaxmcmc.core.transition import Transition
from jaxmcmc.engine.begin import begin_chains
from jaxmcmc.engine.job import Job
from jaxmcmc.results.result import Result
from jaxmcmc.results.storage.trees import recast, same_layout
from jaxmcmc.tracing.indexing import require_indices_in_range
from jaxmcmc.tracing.sharding import shardwise
from jaxmcmc.tracing.staging import Staged, stage

_COPIES = 4
"""Of each chain's position, that any run holds at least."""


class per_chain(Struct):
    """An `init` with one position for each chain, stacked along the first axis of every leaf."""

    stacked: PyTree


class Starts(NamedTuple):
    positions: PyTree
    """With a leading chain axis."""
    resumed: bool = False
    tuning: PyTree = None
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
        needed = jax.eval_shape(_untuned, job) if self.resumed else None
        if not self.resumed or not _fits(self.tuning, needed):
            return Starts(positions)
        earlier = None
        if type(job.kernel).restore is not Transition.restore:
            points = jax.eval_shape(begin_chains, job, positions)[0]
            earlier = _converted(self.earlier, points) if _fits(self.earlier, points) else None
        return Starts(positions, True, _converted(self.tuning, needed), earlier)


def _untuned(job: Job) -> PyTree:
    return job.kernel.init(job.target)


def _same_classes(tree: PyTree, template: PyTree) -> bool:
    """A tree from a file has records in their place."""
    structure: Any = jax.tree.structure(tree)
    return bool(structure == jax.tree.structure(template))


def _fits(tree: PyTree, template: PyTree) -> bool:
    if not _same_classes(tree, template):
        return same_layout(tree, template)
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(template))
    return all(np.shape(x) == like.shape for x, like in pairs)


def _converted(tree: PyTree, template: PyTree) -> PyTree:
    def convert(x: Any, like: Any) -> Any:
        return x if x.dtype == like.dtype else as_array(x, like.dtype)

    return jax.tree.map(
        convert, tree if _same_classes(tree, template) else recast(tree, template), template
    )


def read_init(init: Any, chains: int | None, seed: Seed) -> Starts:
    wanted = 4 if chains is None else count(chains, "chains")

    def require_room(position: PyTree) -> None:
        needed = _COPIES * wanted * bytes_of(position)
        require_memory(
            needed, "Use fewer chains: each must keep a state of its own.", f"{wanted:,} chains"
        )

    def repeated(position: PyTree) -> PyTree:
        require_room(position := as_position(position))
        return repeat(position, wanted)

    if isinstance(init, Result):
        raise TypeError("To go on from an earlier run, pass result.state as init.")
    if isinstance(init, Transition):
        raise TypeError("init is a kernel. The starting position comes before the kernel.")
    if isinstance(init, State) and len(init.batch_shape) > 1:
        raise ValueError("This state holds a batch of runs. Go on with mc.run under jax.vmap.")
    if isinstance(init, State) and not init.batch_shape:
        return Starts(repeated(init.position), True, init.tuning, repeat(init.point, wanted))
    if isinstance(init, State):
        return Starts(_stacked(init.position, chains), True, take(init.tuning, 0), init.point)
    if isinstance(init, per_chain):
        return Starts(_stacked(init.stacked, chains))
    if _is_function(init):
        draw = stage(init, key_template(), name="init", then=as_position)
        require_room(draw.output)
        return Starts(as_position(_draw_starts(draw, chain_seeds(seed, STARTING, wanted))))
    return Starts(repeated(init))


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
