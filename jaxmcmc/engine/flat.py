"""An accelerator's loop for steps with loops of their own: each chain goes at its own pace.

There is one `while`. In each turn, every chain does one turn of the innermost loop of whichever
step it has reached, so a chain with a long trajectory holds up no other. Its draws are those that
the nested loops would give.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import PyTree, repeat, select, template_of, zeros_of
from jaxmcmc.core.random import Seed
from jaxmcmc.engine.batching import over_chains
from jaxmcmc.engine.routine import Progress, Routine, Tally, tally_of
from jaxmcmc.tracing.flattening import Paused, turn, unstarted


class _Chain(NamedTuple):
    step: jax.Array
    carry: PyTree
    tally: Tally
    paused: Paused | None


def advance_flat(
    routine: Routine,
    noise_at: Callable[[jax.Array, Seed], PyTree],
    seeds: Seed,
    carry: PyTree,
    start: jax.Array,
    stop: jax.Array,
    capacity: int,
    thin: int,
) -> Progress:
    """As `loop.advance`, with blocks of one step."""
    chains, watch = len(seeds[0]), routine.watch

    def step(t: jax.Array, seed: Seed, carry: PyTree) -> PyTree:
        carry, info, row = routine.step(noise_at(t, seed), carry)
        return carry, tally_of(info), routine.store(row), watch and watch.observe(carry, info)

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

        def put(table: PyTree, new: PyTree, slots: jax.Array, room: int) -> PyTree:
            """Every turn overwrites its step's row, which is cheaper than asking whether to."""
            index = jnp.arange(chains, dtype=np.int32), jnp.where(before.step < stop, slots, room)
            hints: Any = {"unique_indices": True, "mode": "drop", "wrap_negative_indices": False}
            return jax.tree.map(lambda x, y: x.at[index].set(y, **hints), table, new)

        if capacity:
            rows = put(rows, row, lax.div(before.step, np.int32(thin)) - start // thin, capacity)
        record = watch and put(record, seen, watch.slot(before.step), watch.room)
        return _chains_last(after), rows, record

    first = repeat(_Chain(start, None, zeros_of(tally), unstarted(jaxpr)), chains)
    tables = zeros_of(row, chains, capacity), watch and zeros_of(seen, chains, watch.room)
    state = _chains_last(first._replace(carry=carry)), *tables
    last, *tables = lax.while_loop(lambda state: state[0].step.min() < stop, turn_all, state)
    last = _chains_first(last)
    return Progress(last.carry, last.tally, *tables)


def _chains_last[T](tree: T) -> T:
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), tree)


def _chains_first[T](tree: T) -> T:
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), tree)
