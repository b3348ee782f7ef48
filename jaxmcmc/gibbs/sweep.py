"""Gibbs sampling: a sweep over blocks, each moved by a kernel of its own."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.random import Stream
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import Part, Point, Target
from jaxmcmc.core.transition import Info, Transition, Tuner, WarmupSchedule, Window, require_kernel
from jaxmcmc.gibbs.conditionals import Direct
from jaxmcmc.kernels.base import Kernel, NaturalKernel

Name = str | tuple[str, ...]

_OVERALL = {"diverging", "reached_max_treedepth"}
"""Stats that ArviZ looks for under their plain names. They hold if they do in any block."""


class Gibbs(NaturalKernel):
    """Sweeps over `{name or tuple of names: kernel}` in the order written.

    A name is a key, a field or a dotted path. A block's kernel sees that block's value alone (a
    dict, for a tuple of names); `Conditional` and `Draw` see the whole position.
    """

    kernels: tuple[Kernel, ...]
    names: tuple[Name, ...] = static()
    parts: tuple[Part, ...] = static()

    def __init__(self, blocks: Mapping[Name, Kernel]) -> None:
        if not isinstance(blocks, Mapping) or not blocks:
            raise TypeError("Gibbs takes a dict of blocks, such as {'mu': mc.RandomWalk()}.")
        for name, kernel in blocks.items():
            require_kernel(kernel, f"The Gibbs block {name!r}")
        vars(self).update(kernels=tuple(blocks.values()), names=tuple(blocks), parts=())

    def __replace__(self, /, blocks: Mapping[Name, Kernel] | None = None) -> Gibbs:
        return self.replace() if blocks is None else Gibbs(blocks)

    def __repr__(self) -> str:
        return f"Gibbs({dict(zip(self.names, self.kernels))})"

    @property
    def labels(self) -> list[str]:
        return [",".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in self.names]

    def blocks(self, target: Target) -> Iterator[tuple[Kernel, Target]]:
        """Each block's kernel and target. The other leaves' values are known only in a sweep."""
        for kernel, part in zip(self.kernels, self.parts):
            yield kernel, target.replace(moving=part, context=(None,) * len(target.leaves))

    def innermost(self, target: Target) -> Iterator[tuple[Transition, Target]]:
        for kernel, block in self.blocks(target):
            yield from kernel.innermost(block)

    def reporter(self, target: Target) -> Reporter:
        reporters = tuple(kernel.reporter(block) for kernel, block in self.blocks(target))
        return SweepReporter(reporters, tuple(self.labels))

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        def find(name: Name) -> PyTree:
            if isinstance(name, tuple):
                return {each: find(each) for each in name}
            return target.find(str(name), "Gibbs")

        parts = tuple(Part.of(find(name)) for name in self.names)
        for label, part in zip(self.labels, parts):
            if not part.indices or len(set(part.indices)) < len(part.indices):
                raise ValueError(f"The Gibbs block {label!r} is empty or names a leaf twice.")
        if idle := set(target.moving.indices).difference(*(part.indices for part in parts)):
            names = ", ".join(repr(target.leaves[index].name) for index in sorted(idle))
            raise ValueError(
                f"No Gibbs block moves {names}. Add a block for it, or pass it as data if it "
                "is fixed."
            )
        found = self.replace(parts=parts)
        return found.replace(kernels=tuple(k.prepare(t, data) for k, t in found.blocks(target)))

    def specialize(self, target: Target) -> Kernel:
        return self.replace(kernels=tuple(k.specialize(t) for k, t in self.blocks(target)))

    def check(self, target: Target) -> None:
        for kernel, block in self.blocks(target):
            kernel.check(block)

    def integers(self, target: Target) -> set[int]:
        return set().union(*(kernel.integers(block) for kernel, block in self.blocks(target)))

    def init(self, target: Target) -> PyTree:
        return tuple(kernel.init(block) for kernel, block in self.blocks(target))

    def tuner(self, target: Target) -> Tuner | None:
        tunes = any(kernel.tuner(block) for kernel, block in self.blocks(target))
        return GibbsTuner(self) if tunes else None

    def locate(self, target: Target, value: PyTree, lp: Any = None) -> Point:
        """The joint density is carried between sweeps only if the last block leaves it known."""
        last: Kernel = self
        while isinstance(last, Gibbs):
            last = last.kernels[-1]
        return Point(value) if isinstance(last, Direct) else super().locate(target, value, lp)

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        return [k.noise(block, stream, t) for (k, block), t in zip(self.blocks(target), tuning)]

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        def update(index: int, block: Target, before: Point) -> tuple[Point, Info]:
            return self.kernels[index].move(block, noise[index], before, tuning[index])

        return self.sweep(target, point, update)

    def sweep(
        self,
        target: Target,
        point: Point,
        update: Callable[[int, Target, Point], tuple[Point, Info]],
    ) -> tuple[Point, Info]:
        leaves, lp, infos = target.spread(point.x), point.lp, []
        for index, (kernel, block) in enumerate(self.blocks(target)):
            block, value = block.replace(context=leaves), block.moving.gather(leaves)
            before = kernel.locate(block, value, lp)
            after, info = update(index, block, before)
            leaves, lp = block.spread(kernel.value_after(block, value, before, after)), after.lp
            infos.append(info)
        return Point(target.moving.gather(leaves), lp), self._combine(infos, target)

    def _combine(self, infos: list[Info], target: Target) -> Info:
        blocks: dict[str, Info] = {}
        for label, info in zip(self.labels, infos):
            inner = {f"{label}.{name}": each for name, each in (info.blocks or {}).items()}
            blocks |= inner or {label: info}
        rates = [i.accepted.astype(target.dtype) for i in blocks.values() if i.accepted is not None]
        faults: dict[str, Any] = {}
        stats: dict[str, Any] = {}
        for label, info in blocks.items():
            faults |= {name: faults.get(name, False) | hit for name, hit in info.faults.items()}
            stats |= {f"{label}.{name}": value for name, value in info.stats.items()}
            for name in info.stats.keys() & _OVERALL:
                stats[name] = stats.get(name, False) | info.stats[name]
        accepted = functools.reduce(operator.add, rates) / len(rates) if rates else None
        return Info(accepted, faults, stats, blocks)


class SweepReporter(Reporter):
    reporters: tuple[Reporter, ...]
    labels: tuple[str, ...] = static()

    def describe(self, tuning: PyTree) -> str:
        lines = (reporter.describe(own) for reporter, own in zip(self.reporters, tuning))
        return "\n".join(filter(None, lines))

    @property
    def blocks(self) -> dict[str, Reporter]:
        return {
            f"{label}.{name}" if name else label: inner
            for label, reporter in zip(self.labels, self.reporters)
            for name, inner in reporter.blocks.items()
        }


class GibbsTuner(Tuner):
    """Each block is tuned on its own."""

    kernel: Gibbs

    def _tuners(self, target: Target) -> list[tuple[Tuner, Target]]:
        return [(k.tuner(block) or Tuner(k), block) for k, block in self.kernel.blocks(target)]

    def steps(self, target: Target, chains: int) -> int:
        return max(tuner.steps(block, chains) for tuner, block in self._tuners(target))

    def round_length(self, target: Target) -> int:
        return min(tuner.round_length(block) for tuner, block in self._tuners(target))

    def start(self, target: Target, tuning: PyTree, schedule: WarmupSchedule) -> PyTree:
        return [t.start(b, own, schedule) for (t, b), own in zip(self._tuners(target), tuning)]

    def scratch(self, target: Target, shared: PyTree) -> PyTree:
        return [t.scratch(b, own) for (t, b), own in zip(self._tuners(target), shared)]

    def noise(self, target: Target, stream: Stream, shared: PyTree) -> PyTree:
        return [t.noise(b, stream, own) for (t, b), own in zip(self._tuners(target), shared)]

    def explore(
        self, target: Target, noise: PyTree, point: Point, shared: PyTree, scratch: PyTree
    ) -> tuple[Point, Info, PyTree, PyTree]:
        tuners, scratch, seen = self._tuners(target), list(scratch), []

        def update(i: int, block: Target, before: Point) -> tuple[Point, Info]:
            tuner = tuners[i][0]
            after, info, scratch[i], saw = tuner.explore(
                block, noise[i], before, shared[i], scratch[i]
            )
            seen.append((saw, info.accepted) if tuner.kernel.tuner(block) else None)
            return after, info

        return *self.kernel.sweep(target, point, update), scratch, seen

    def pool(
        self, target: Target, shared: PyTree, scratch: PyTree, window: Window
    ) -> tuple[PyTree, PyTree]:
        shared, scratch = list(shared), list(scratch)
        for i, (tuner, block) in enumerate(self._tuners(target)):
            if window.seen[i] is not None:
                seen, accepted = window.seen[i]
                own = window.replace(seen=seen, accepted=accepted)
                shared[i], scratch[i] = tuner.pool(block, shared[i], scratch[i], own)
        return shared, scratch

    def finish(self, target: Target, shared: PyTree) -> PyTree:
        return tuple(t.finish(b, own) for (t, b), own in zip(self._tuners(target), shared))
