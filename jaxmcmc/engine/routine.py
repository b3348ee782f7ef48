"""What one chain does at each step, as the stepping loops see it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.random import MAX_STEPS, Stream
from jaxmcmc.core.target import Point
from jaxmcmc.core.transition import Info
from jaxmcmc.engine.job import Job
from jaxmcmc.tracing import splitting
from jaxmcmc.tracing.jaxpr import Jaxpr
from jaxmcmc.tracing.staging import Staged, stage

EXACT_STEPS = {np.dtype(np.float32): 2**12, np.dtype(np.float64): MAX_STEPS}
"""Shares of acceptance are rounded so that this many add up exactly, wherever a run is cut."""

Tally = dict[str, dict[str, jax.Array]]
"""Counts of acceptances and faults, by Gibbs block ("" without blocks) and then by name."""


class Watch(NamedTuple):
    """A record of recent steps for a warm-up, beside the draws."""

    observe: Callable[[PyTree, Info], PyTree]
    """From the carry after a step, and its info."""
    room: int
    slot: Callable[[jax.Array], jax.Array]
    """Which of the `room` rows a step fills, by its number."""


class Routine(NamedTuple):
    noise: Callable[[Stream, jax.Array], PyTree]
    """From a step's stream and its number."""
    step: Callable[[PyTree, PyTree], tuple[PyTree, Info, PyTree]]
    """From the noise and the carry to the next carry, the step's info and a row to record. It is
    called several times for its shapes, so jit it."""
    store: Callable[[PyTree], PyTree]
    """From a row to what is stored."""
    job: Job
    watch: Watch | None = None

    def staged_noise(self) -> Staged:
        def noise(t: jax.Array) -> PyTree:
            word = t.astype(np.uint32)
            return self.noise(Stream((word, word), t, self.job.target.dtype), t)

        return stage(noise, jax.ShapeDtypeStruct((), np.int32), name="noise")

    def traced_step(self, carry: PyTree) -> tuple[Jaxpr, PyTree]:
        """The trace and its results' shapes, from those of one chain's carry."""
        return jax.make_jaxpr(self.step, return_shape=True)(self.staged_noise().output, carry)

    def with_more_noise(self, carry: PyTree) -> Routine:
        """The same steps, with all the work that does not read the carry moved into the noise."""
        jaxpr, output = self.traced_step(carry)
        states, noises = (len(jax.tree.leaves(x)) for x in (carry, self.staged_noise().output))

        def noise(stream: Stream, t: jax.Array) -> PyTree:
            return splitting.early(jaxpr, jax.tree.leaves(self.noise(stream, t)), states)

        @jax.jit
        def step(handed: PyTree, carry: PyTree) -> PyTree:
            results = splitting.late(jaxpr, noises, handed, jax.tree.leaves(carry))
            return jax.tree.unflatten(jax.tree.structure(output), results)

        return self._replace(noise=noise, step=step)


class Progress(NamedTuple):
    carry: PyTree
    tally: Tally
    rows: PyTree
    seen: PyTree = None
    """The record of a `Watch`."""


def moving(job: Job, tuning: PyTree) -> Routine:
    """The kernel's moves. The carry is a point, and what is stored is a draw and its stats."""
    kernel, target = job.kernel, job.target

    @jax.jit
    def step(noise: PyTree, point: Point) -> tuple[Point, Info, PyTree]:
        point, info = kernel.move(target, noise, point, tuning)
        stats = info.stats | ({} if point.lp is None else {"lp": point.lp})
        return point, _summable(info), (point.unmapped, stats)

    return Routine(
        lambda stream, _: kernel.noise(target, stream, tuning),
        step,
        lambda row: (job.kept(row[0]), row[1]),
        job,
    )


def tally_of(info: Info) -> Tally:
    def number(event: jax.Array) -> jax.Array:
        return event.astype(jnp.int32) if event.dtype == bool else event

    blocks = info.blocks or {"": info}
    events = {name: each.faults | {"accepted": each.accepted} for name, each in blocks.items()}
    return jax.tree.map(number, events)


def _summable(info: Info) -> Info:
    def rounded(share: Any) -> Any:
        if (dtype := jnp.result_type(share)) not in EXACT_STEPS:
            return share
        grid = 2 ** (np.finfo(dtype).nmant + 1) / EXACT_STEPS[dtype]
        return jnp.round(share * grid) / grid

    blocks = info.blocks and {name: _summable(each) for name, each in info.blocks.items()}
    return info.replace(accepted=jax.tree.map(rounded, info.accepted), blocks=blocks)
