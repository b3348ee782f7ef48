"""The loops for gradient kernels, whose steps are too long to gain from noise drawn in blocks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import (
    PyTree,
    empty_of,
    put,
    repeat,
    select,
    take,
    template_of,
    when,
    zeros_of,
)
from jaxmcmc.core.backend import batch_width
from jaxmcmc.core.random import Seed
from jaxmcmc.engine.batching import over_chains
from jaxmcmc.engine.routine import Progress, Routine, Tally, tally_of
from jaxmcmc.tracing.flattening import Paused, turn, unstarted

type NoiseAt = Callable[[jax.Array, Seed], PyTree]


class Span(NamedTuple):
    """The steps to take, and the rows to keep."""

    start: jax.Array
    stop: jax.Array
    capacity: int
    thin: int

    def slot(self, step: jax.Array) -> jax.Array:
        if self.thin == 1:
            return step - self.start
        return lax.div(step, np.int32(self.thin)) - lax.div(self.start, np.int32(self.thin))


def advance_together(
    routine: Routine, noise_at: NoiseAt, seeds: Seed, carry: PyTree, span: Span
) -> Progress:
    """Every chain of a batch ends a step before any begins the next."""
    job, watch, chains = routine.job, routine.watch, len(seeds[0])
    if chains > 1 and batch_width(job.cost, chains) == 1:

        def alone(seed: Seed, carry: PyTree) -> Progress:
            seed, carry = take((seed, carry), None)
            return take(advance_together(routine, noise_at, seed, carry, span), 0)

        return over_chains(job, alone)(seeds, carry)

    @jax.jit
    def step_all(t: jax.Array, carry: PyTree) -> PyTree:
        return over_chains(job, functools.partial(_step, routine, noise_at, t))(seeds, carry)

    def run_step(t: jax.Array, state: Progress) -> Progress:
        carry, tally, row, seen = step_all(t, state.carry)

        def store(rows: PyTree) -> PyTree:
            return put(rows, take(jax.vmap(routine.store)(row), np.s_[:, None]), span.slot(t), 1)

        rows = state.rows
        if span.capacity:
            rows = store(rows) if span.thin == 1 else when((t + 1) % span.thin == 0, store, rows)
        seen = watch and put(state.seen, take(seen, np.s_[:, None]), watch.slot(t), 1)
        return Progress(carry, jax.tree.map(jnp.add, state.tally, tally), rows, seen)

    _, tally, row, seen = template_of(jax.eval_shape(step_all, span.start, carry), skip_axes=1)
    tables = _tables(routine, jax.eval_shape(routine.store, row), seen, chains, span)
    first = Progress(carry, zeros_of(tally, chains), *tables)
    return lax.fori_loop(span.start, span.stop, run_step, first)


class _Chain(NamedTuple):
    step: jax.Array
    carry: PyTree
    tally: Tally
    paused: Paused | None


def advance_apart(
    routine: Routine, noise_at: NoiseAt, seeds: Seed, carry: PyTree, span: Span
) -> Progress:
    """The same draws from one flat `while`, for an accelerator.

    In each turn, every chain does one turn of the innermost loop of whichever step it has reached.
    So a chain with a long trajectory holds up no other.
    """
    chains, watch, (start, stop, capacity, _) = len(seeds[0]), routine.watch, span

    def step(t: jax.Array, seed: Seed, carry: PyTree) -> PyTree:
        carry, tally, row, seen = _step(routine, noise_at, t, seed, carry)
        return carry, tally, routine.store(row), seen

    jaxpr, output = jax.make_jaxpr(step, return_shape=True)(start, *template_of((seeds, carry), 1))
    _, tally, row, seen = output

    def one_turn(seed: Seed, chain: _Chain) -> tuple[_Chain, PyTree, PyTree]:
        inputs = jax.tree.leaves((chain.step, seed, chain.carry))
        results, paused = turn(jaxpr, inputs, chain.paused)
        carry, tally, row, seen = jax.tree.unflatten(jax.tree.structure(output), results)
        moved = _Chain(chain.step + 1, carry, jax.tree.map(jnp.add, chain.tally, tally), None)
        ends = (chain.step < stop) & (~paused.running if paused else True)
        return select(ends, moved, chain._replace(paused=None))._replace(paused=paused), row, seen

    def turn_all(state: tuple[_Chain, PyTree, PyTree]) -> tuple[_Chain, PyTree, PyTree]:
        before, rows, record = state
        after, row, seen = over_chains(routine.job, one_turn)(seeds, _chains_first(before))

        def scatter(table: PyTree, new: PyTree, slots: jax.Array, room: int) -> PyTree:
            """Every turn overwrites its step's row, which is cheaper than asking whether to."""
            index = jnp.arange(chains, dtype=np.int32), jnp.where(before.step < stop, slots, room)
            hints: Any = {"unique_indices": True, "mode": "drop", "wrap_negative_indices": False}
            return jax.tree.map(lambda x, y: x.at[index].set(y, **hints), table, new)

        if capacity:
            rows = scatter(rows, row, span.slot(before.step), capacity)
        record = watch and scatter(record, seen, watch.slot(before.step), watch.room)
        return _chains_last(after), rows, record

    first = repeat(_Chain(start, None, zeros_of(tally), unstarted(jaxpr)), chains)
    state = _chains_last(first._replace(carry=carry)), *_tables(routine, row, seen, chains, span)
    last, *tables = lax.while_loop(lambda state: state[0].step.min() < stop, turn_all, state)
    last = _chains_first(last)
    return Progress(last.carry, last.tally, *tables)


def _step(routine: Routine, noise_at: NoiseAt, t: jax.Array, seed: Seed, carry: PyTree) -> PyTree:
    carry, info, row = routine.step(noise_at(t, seed), carry)
    return carry, tally_of(info), row, routine.watch and routine.watch.observe(carry, info)


def _tables(
    routine: Routine, row: PyTree, seen: PyTree, chains: int, span: Span
) -> tuple[PyTree, PyTree]:
    record = routine.watch and zeros_of(seen, chains, routine.watch.room)
    return empty_of(row, chains, span.capacity), record


def _chains_last[T](tree: T) -> T:
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), tree)


def _chains_first[T](tree: T) -> T:
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), tree)
