"""The compiled pieces that `sample` calls, built side by side and kept for the next call."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, bytes_of, take, template_of
from jaxmcmc.core.backend import exact_products, on_cpu
from jaxmcmc.core.promotion import usual_promotion
from jaxmcmc.core.random import Stream
from jaxmcmc.core.transition import WarmupSchedule, Window
from jaxmcmc.engine import phases
from jaxmcmc.engine.batching import over_chains
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.loop import advance, block_length, rows_per_block
from jaxmcmc.engine.phases import Warmup
from jaxmcmc.gibbs.audit import audit, has_conditionals
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.sampling.compiling import Program, compiler_options
from jaxmcmc.sampling.devices import Layout
from jaxmcmc.sampling.groups import Groups
from jaxmcmc.sampling.packing import pack
from jaxmcmc.tracing.staging import by_value, stage

_CACHED_JOBS = 32
_CHUNK_BYTES = {True: 2**21, False: 2**26}  # by whether the device is a CPU


class Programs:
    """Every piece for one job's structure, each built when it is first needed."""

    def __init__(self, job: Job, groups: Groups, layout: Layout | None) -> None:
        # Only shapes are held, so that the cache does not keep the data alive.
        leaves, self._structure = jax.tree.flatten(job)
        self._leaves = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in map(jax.typeof, leaves)]
        self.groups, self.layout = groups, layout
        self._built: dict[Hashable, Any] = {}
        self._options = compiler_options(job)
        self.timed = not (layout and layout.mesh.is_multi_process)
        """Whether a clock may cut a run into chunks. Processes must all cut it alike."""
        self.steps_per_second = 0.0 if self.timed else 2**30 / ((job.work + 200) * groups.width)
        self.begin = self._build(_begin_all, _stacked(job.target.template, groups.chains), effort=1)
        points, _, self._tuning = self.begin.output
        self._points = self._of_group(template_of(points, skip_axes=1))
        self._seeds = self._of_group((jax.ShapeDtypeStruct((), np.uint32),) * 2)
        self._position = job.target.template

    def _of_group(self, template: PyTree) -> PyTree:
        stacked = _stacked(template, self.groups.width)
        return self.layout.by_chain(stacked) if self.layout else stacked

    def _build(
        self, function: Callable[..., PyTree], *templates: PyTree, effort: int = 3
    ) -> Program:
        """`effort` is the compiler's optimisation level: low for what takes little of a run."""

        def of_leaves(leaves: list[jax.Array], *arguments: PyTree) -> PyTree:
            return function(jax.tree.unflatten(self._structure, leaves), *arguments)

        templates = (self._leaves, *templates)
        options = self._options | ({"xla_backend_optimization_level": effort} if on_cpu() else {})
        with exact_products(), usual_promotion():
            if self.layout:
                return Program(options, *self.layout.lower(of_leaves, templates))
            return Program(options, jax.jit(of_leaves).lower(*templates))

    def _once(self, key: Hashable, build: Callable[[], Any]) -> Any:
        if key not in self._built:
            self._built[key] = build()
        return self._built[key]

    def sampler(self, thin: int) -> Chunked:
        def build() -> Chunked:
            sizes = {}

            def chunk(job: Job, tuning: PyTree, seeds: PyTree, points: PyTree, span: Any) -> PyTree:
                routine = phases.sampling(job, tuning)
                block = sizes["block"] = block_length(routine, points, 2**30)
                row = self.groups.width * (bytes_of(job.kept_template) + 9)
                rows = rows_per_block(block, thin)
                # The host takes a chunk apart leaf by leaf, so many leaves want fewer chunks.
                budget = _CHUNK_BYTES[on_cpu()] * min(1 + len(job.target.leaves) // 32, 8)
                sizes["capacity"] = max(1, budget // (row * rows)) * rows
                packed = (lambda tree: tree) if self.layout else pack
                packing = routine._replace(store=lambda row: tuple(map(packed, routine.store(row))))
                points, tally, rows = advance(packing, seeds, points, *span, thin=thin, **sizes)

                def position(x: PyTree) -> PyTree:
                    # Behind the barrier, XLA sees that packing undoes the split into leaves.
                    return packed(job.position(jax.lax.optimization_barrier(x)))

                return points, over_chains(job, position)(points.x), tally, rows

            return Chunked(
                self._build(chunk, self._tuning, self._seeds, self._points, _SPAN), **sizes
            )

        return self._once(("sampler", thin), build)

    def tuner(self, job: Job, length: int, keep: bool) -> Rounds:
        groups = self.groups

        def start(job: Job, tuning: PyTree, points: PyTree, agenda: Any) -> Warmup:
            return phases.start_warmup(job, tuning, points, agenda[0], agenda[1] > 0, length)

        def tune(job: Job, seeds: PyTree, warmup: Warmup, until: Any) -> PyTree:
            warmup, draws = phases.tune(job, seeds, warmup, until, length, keep)
            return warmup, finish(job, warmup), draws

        def explore(job: Job, seeds: PyTree, warmup: Warmup) -> PyTree:
            return phases.explore(job, seeds, warmup, length=length, keep=keep)

        def pool(job: Job, warmup: Warmup, parts: list[PyTree]) -> PyTree:
            chains, seen = groups.join(parts, jnp)
            warmup = phases.pool(job, warmup.replace(chains=chains), seen, length)
            return warmup.replace(chains=groups.split(warmup.chains)), finish(job, warmup)

        def finish(job: Job, warmup: Warmup) -> PyTree:
            assert job.tuner
            return job.tuner.finish(job.target, warmup.shared)

        def build() -> Rounds:
            starting = self._build(start, self._tuning, self.begin.output[0], _SPAN, effort=0)
            warmup = starting.output
            # Sharing out a round costs more than a small one takes.
            work = groups.chains * length * (job.work + 200) * job.evaluations
            if not self.layout and (groups.number == 1 or work < 2**21):
                seeds = _stacked(template_of(self._seeds, skip_axes=1), groups.chains)
                until = jax.ShapeDtypeStruct((), np.int32)
                return Rounds(starting, together=self._build(tune, seeds, warmup, until, effort=1))
            chains = self._of_group(template_of(warmup.chains, skip_axes=1))
            exploring = self._build(explore, self._seeds, warmup.replace(chains=chains))
            parts = [exploring.output[:2]] * groups.number
            return Rounds(
                starting,
                apart=(exploring, self._build(pool, warmup.replace(chains=None), parts, effort=1)),
            )

        return self._once(("tuner", length, keep), build)

    def auditor(self, job: Job) -> Program | None:
        def check(job: Job, *arguments: PyTree) -> PyTree:
            return audit(job.kernel, job.target, *arguments)

        if not has_conditionals(job.kernel, job.target):
            return None
        seed = template_of(self._seeds, skip_axes=1)
        templates = self._tuning, seed, self._position
        return self._once("auditor", lambda: self._build(check, *templates, effort=1))


class Chunked(NamedTuple):
    program: Program
    block: int
    capacity: int


class Rounds(NamedTuple):
    start: Program
    together: Program | None = None
    """Runs many rounds of all the chains."""
    apart: tuple[Program, Program] | None = None
    """One explores a round with one group, and the other pools the groups."""


_SPAN = jax.ShapeDtypeStruct((2,), np.int32)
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
    key = (structure, shapes, groups, layout or jax.default_device.value, custom_behaviour(job))
    with _cache_lock:
        programs = _cache[key] = _cache.get(key) or Programs(job, groups, layout)
        _cache.move_to_end(key)
        if len(_cache) > _CACHED_JOBS:
            _cache.popitem(last=False)
    return programs, leaves


def _place(leaves: list[Any]) -> list[jax.Array]:
    """On the default device, even if the user has committed some to another."""
    device = jax.default_device.value
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    return jax.device_put(leaves, device)


def _stacked(template: PyTree, chains: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((chains, *x.shape), x.dtype), template)


def _begin_all(job: Job, positions: PyTree) -> PyTree:
    points, footing = phases.begin_chains(job, positions)
    return points, footing, job.kernel.init_among(job.target, points)


def _runs_user_code(tree: PyTree) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Kernel))
    kernels = [node for node in nodes if isinstance(node, Kernel)]
    return any(kernel.runs_user_code or _runs_user_code(vars(kernel)) for kernel in kernels)


def custom_behaviour(job: Job) -> Hashable:
    """What the user's own kernels compute today: like a density, they may read a global."""
    if not _runs_user_code(job.kernel):
        return None

    def rehearse(word: jax.Array, position: PyTree, job: Job) -> PyTree:
        kernel, target, tuner = job.kernel, job.target, job.tuner
        stream, tuning = Stream((word, word), word, target.dtype), kernel.init(target)
        point = kernel.locate(target, position)
        moved = kernel.move(target, kernel.noise(target, stream, tuning), point, tuning)
        if not tuner:
            return moved
        clock = word.astype(np.int32)
        shared = tuner.start(target, tuning, WarmupSchedule(clock, clock > 0, clock > 0, 1, 1))
        noise, scratch = tuner.noise(target, stream, shared), tuner.scratch(target, shared)
        _, info, scratch, seen = tuner.explore(target, noise, point, shared, scratch)
        seen = take((seen, info.accepted), (None, None))
        return moved, tuner.pool(
            target, shared, take(scratch, None), Window(seen[0], seen[1], clock, clock)
        )

    word = jax.ShapeDtypeStruct((), np.uint32)
    data = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), job)
    staged = stage(rehearse, word, job.target.template, name="the kernel", data=data)
    return staged.trace, *map(by_value, staged.constants)
