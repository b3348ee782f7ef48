"""The compiled pieces that `sample` calls, built side by side and kept for the next call."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import PyTree, bytes_of, stacked, template_of
from jaxmcmc.core.backend import STEP_WORK, default_device, policy
from jaxmcmc.core.random import Seed
from jaxmcmc.core.target import Point
from jaxmcmc.core.transition import MoveTuner
from jaxmcmc.engine.batching import over_chains
from jaxmcmc.engine.begin import begin_chains
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.loop import advance, block_length, rows_per_block
from jaxmcmc.engine.routine import Tally, Watch, moving
from jaxmcmc.engine.schedule import longest_round
from jaxmcmc.sampling.compiling import Program, compiler_options
from jaxmcmc.sampling.devices import Layout
from jaxmcmc.sampling.groups import Groups
from jaxmcmc.sampling.packing import pack

SEED = (jax.ShapeDtypeStruct((), np.uint32),) * 2
NUMBER = jax.ShapeDtypeStruct((), np.int32)

_CACHED_JOBS = 32
_RAGGED_ROWS = 1024
"""Steps with loops of their own are slow enough that this many outweigh the cost of a call."""


class Chunk(NamedTuple):
    """A group of chains after one call of the sampling program."""

    points: Point
    positions: PyTree
    tally: Tally
    rows: PyTree
    """Draws and stats."""
    seen: PyTree
    """For a `MoveTuner`, its observations of the last round's worth of steps."""


class Stepping(NamedTuple):
    program: Program
    block: int
    capacity: int


class Programs:
    """Every piece for one job's structure, each built when it is first needed."""

    def __init__(self, job: Job, groups: Groups, layout: Layout | None) -> None:
        # Only shapes are held, so that the cache does not keep the data alive.
        leaves, self._structure = jax.tree.flatten(job)
        self._leaves = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in map(jax.typeof, leaves)]
        self._options = {level: compiler_options(job, level) for level in range(4)}
        self._built: dict[Hashable, Any] = {}
        self._lock = threading.RLock()
        self.groups, self.layout = groups, layout
        self.timed = not (layout and layout.mesh.is_multi_process)
        """Whether a clock may cut a run into chunks. Processes must all cut it alike."""
        self.begin = self.build(_begin_all, stacked(job.target.template, groups.chains), level=1)
        self.points, _, self.tuning = self.begin.output

    def of_group(self, template: PyTree) -> PyTree:
        """The template of one call's argument, from that of one chain."""
        group = stacked(template, self.groups.width)
        return self.layout.by_chain(group) if self.layout else group

    def build(self, function: Callable[..., PyTree], *templates: PyTree, level: int) -> Program:
        """`function(job, ...)`. The optimisation `level` is low for what takes little of a run."""

        def of_leaves(leaves: list[jax.Array], *arguments: PyTree) -> PyTree:
            return function(jax.tree.unflatten(self._structure, leaves), *arguments)

        return Program(of_leaves, (self._leaves, *templates), self._options[level], self.layout)

    def once[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Threads that make the same first call wait for one of them to build it."""
        with self._lock:
            if key not in self._built:
                self._built[key] = build()
            return self._built[key]

    def compiled(
        self, key: Hashable, function: Callable[..., PyTree], *templates: PyTree, level: int
    ) -> Program:
        return self.once(key, lambda: self.build(function, *templates, level=level).compile())

    def stepping(self, job: Job, thin: int) -> Stepping:
        """The program that steps a group with fixed tuning."""

        def build() -> Stepping:
            sizes: dict[str, int] = {}
            chunk = functools.partial(self._chunk, thin, sizes)
            chains = self.of_group(SEED), SEED, self.of_group(template_of(self.points, skip_axes=1))
            program = self.build(chunk, self.tuning, *chains, stacked(NUMBER, 3), level=3)
            if not self.timed:
                program.steps_per_second = 2**30 / ((job.cost.work + STEP_WORK) * self.groups.width)
            return Stepping(program.compile(), **sizes)

        return self.once(("stepping", thin), build)

    def _chunk(
        self,
        thin: int,
        sizes: dict[str, int],
        job: Job,
        tuning: PyTree,
        seeds: Seed,
        common: Seed,
        points: Point,
        span: jax.Array,
    ) -> Chunk:
        """`span` is the first step, the end, and the length of a round. It fills in `sizes`."""
        routine, (start, stop, length) = moving(job, tuning), span
        block = sizes["block"] = block_length(routine, points, 2**30)
        row = self.groups.width * (bytes_of(job.kept_template) + 9)
        rows = rows_per_block(block, thin)
        # The host takes a chunk apart leaf by leaf, so many leaves want fewer chunks.
        most = policy().chunk_bytes * min(1 + len(job.target.leaves) // 32, 8) // row
        sizes["capacity"] = max(1, (min(most, _RAGGED_ROWS) if job.ragged else most) // rows) * rows

        packed = (lambda tree: tree) if self.layout else pack
        store = routine.store
        routine = routine._replace(store=lambda row: tuple(map(packed, store(row))))
        if isinstance(tuner := job.tuner, MoveTuner):
            room = longest_round(job, self.groups.chains)
            routine = routine._replace(
                watch=Watch(tuner.observe, room, lambda t: lax.rem(t - start, length))
            )
        points, tally, stored, seen = advance(
            routine, seeds, common, points, start, stop, thin=thin, **sizes
        )

        def position(x: PyTree) -> PyTree:
            # Behind the barrier, XLA sees that packing undoes the split into leaves.
            return packed(job.position(lax.optimization_barrier(x)))

        return Chunk(points, over_chains(job, position)(points.unmapped), tally, stored, seen)


def _begin_all(job: Job, positions: PyTree) -> PyTree:
    points, check = begin_chains(job, positions)
    return points, check, job.kernel.init_among(job.target, points)


_cache: collections.OrderedDict[Hashable, Programs] = collections.OrderedDict()
_cache_lock = threading.Lock()


def programs_for(job: Job, chains: int) -> tuple[Programs, list[jax.Array]]:
    """The job's programs, and its leaves on the device to call them with."""
    leaves, structure = jax.tree.flatten(job)
    distinct = {id(leaf): leaf for leaf in leaves}  # each staged function lists the same data
    layout = Layout.of(chains)
    placed = dict(zip(distinct, (layout.replicate if layout else _place)(list(distinct.values()))))
    leaves = [placed[id(leaf)] for leaf in leaves]
    groups = Groups.of(job, chains, layout)
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    key = structure, shapes, groups, layout or jax.default_device.value
    with _cache_lock:
        programs = _cache[key] = _cache.get(key) or Programs(job, groups, layout)
        _cache.move_to_end(key)
        if len(_cache) > _CACHED_JOBS:
            _cache.popitem(last=False)
    return programs, leaves


def _place(leaves: list[Any]) -> list[jax.Array]:
    """On the default device, even if the user has committed some to another."""
    return jax.device_put(leaves, default_device())
