"""A whole trace on a batch, with its calls, branches and loops.

A value is batched if it has one axis more than its type in the trace.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.markers import padding
from jaxmcmc.tracing.batching.primitives import apply_lanewise, widen
from jaxmcmc.tracing.jaxpr import CALLS, Equation, Jaxpr, Values, evaluate, output_types
from jaxmcmc.tracing.outline import outline

type Flags = list[bool]


class Lanes(NamedTuple):
    width: int
    stragglers: int
    """How many lanes a loop may leave to be finished one by one."""

    def evaluate(self, jaxpr: Jaxpr, values: Values, flags: Flags | bool = False) -> Values:
        """The results, batched where they have to be and where `flags` asks."""
        results = evaluate(jaxpr, values, self._apply)
        flags = [flags] * len(results) if isinstance(flags, bool) else flags
        return self._widen(results, output_types(jaxpr), flags)

    def _widen(self, values: Values, kinds: Sequence[Any], flags: Flags) -> Values:
        each = zip(values, kinds, flags)
        return [widen(x, kind.ndim, self.width) if flag else x for x, kind, flag in each]

    def _apply(self, equation: Equation, values: Values) -> Values:
        kind, flags = equation.kind, _batched(values, equation)
        if any(flags) and equation.primitive is padding:
            return values  # the lanes fill the vectors
        if not any(flags) or not kind:
            return apply_lanewise(equation, values, flags, self.width)
        if kind in CALLS:
            return self.evaluate(equation.body, values)
        made = _reached(equation, flags)
        run = functools.partial(self.evaluate, flags=made)
        if kind == "while":
            return self._while(equation, values, made)
        if kind == "scan":
            fixed, carry, scanned = equation.split(values)
            values = fixed + self._widen(carry, equation.outputs, made) + scanned
        elif flags[0]:  # each lane takes its own branch
            cases = [self.evaluate(each, values[1:]) for each in equation.branches]
            return self._choose(values[0], cases, equation.outputs)
        return equation.rebuild(values, run)

    def _choose(self, which: jax.Array, cases: Sequence[Values], kinds: Sequence[Any]) -> Values:
        def choose(kind: Any, *options: Any) -> Any:
            widened = (widen(x, kind.ndim, self.width) for x in options)
            return lax.select_n(widen(which, 0, self.width, kind.shape), *widened)

        return list(map(choose, kinds, *cases))

    def _while(self, loop: Equation, values: Values, made: Flags) -> Values:
        tested, fixed, carry = loop.split(values)
        carry = self._widen(carry, loop.outputs, made)

        def going(carry: Values) -> jax.Array:
            return self.evaluate(loop.test, tested + carry)[0]

        if not jnp.ndim(active := going(carry)):
            return lax.while_loop(going, lambda x: self.evaluate(loop.body, fixed + x, made), carry)

        nested = "while" in outline(loop.body, rules=False).primitives
        stragglers = self.stragglers if nested else 0

        def crowded(state: tuple[jax.Array, Values]) -> jax.Array:
            active, _ = state
            return jnp.sum(active, dtype=jnp.int32) > stragglers

        def turn(state: tuple[jax.Array, Values]) -> tuple[jax.Array, Values]:
            active, old = state
            new = self._replace(stragglers=0).evaluate(loop.body, fixed + old)
            carry = self._choose(active, (old, new), loop.outputs)
            return going(carry), carry

        active, carry = lax.while_loop(crowded, turn, (active, carry))
        return self._finish(loop, tested + fixed, carry, active) if stragglers else carry

    def _finish(self, loop: Equation, fixed: Values, carry: Values, active: jax.Array) -> Values:
        """Run `loop` to its end in each active lane, unbatched."""
        numbers = jnp.arange(self.width, dtype=jnp.int32)

        def after(lane: Any) -> jax.Array:
            return jnp.min(jnp.where(active & (numbers > lane), numbers, self.width))

        def unfinished(state: tuple[jax.Array, Values]) -> jax.Array:
            lane, _ = state
            return lane < self.width

        def finish(state: tuple[jax.Array, Values]) -> tuple[jax.Array, Values]:
            lane, carry = state
            own = [
                lax.dynamic_index_in_dim(x, lane, x.ndim - 1, False) if flag else x
                for x, flag in zip(fixed + carry, _batched(fixed + carry, loop))
            ]
            ends = zip(carry, loop.bind(own))
            return after(lane), [
                lax.dynamic_update_index_in_dim(x, y, lane, y.ndim) for x, y in ends
            ]

        _, carry = lax.while_loop(unfinished, finish, (after(-1), carry))
        return carry


def _batched(values: Values, equation: Equation) -> Flags:
    return [getattr(x, "ndim", 0) > kind.ndim for x, kind in zip(values, equation.inputs)]


def _reached(equation: Equation, flags: Flags) -> Flags:
    """For each result of the equation, whether it may depend on a flagged input."""
    kind = equation.kind if any(flags) else None
    if equation.name == "optimization_barrier":
        return flags
    if kind in CALLS:
        return _through(equation.body, flags)
    if kind == "cond" and not flags[0]:
        return list(map(any, zip(*(_through(each, flags[1:]) for each in equation.branches))))
    if kind == "scan":
        return _fixed_point(equation.body, *equation.split(flags))
    if kind == "while":
        tested, fixed, carry = equation.split(flags)
        carry = _fixed_point(equation.body, fixed, carry, [])
        [turns] = _through(equation.test, tested + carry)
        return [turns or flag for flag in carry]
    return [any(flags)] * len(equation.outputs)


def _through(jaxpr: Jaxpr, flags: Flags) -> Flags:
    return evaluate(jaxpr, flags, _reached, lambda value, kind: False)


def _fixed_point(body: Jaxpr, fixed: Flags, carry: Flags, scanned: Flags) -> Flags:
    made = _through(body, fixed + carry + scanned)
    grown = [old or new for old, new in zip(carry, made)]
    if grown == carry:
        return carry + made[len(carry) :]
    return _fixed_point(body, fixed, grown, scanned)
