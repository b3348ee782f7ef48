"""Nested loops as a state machine, which takes one turn of the innermost loop at a time.

In a batch, a loop ends when its slowest member does, so nested loops wait at every level. Once
they are flat, each member goes on to its next piece of work at once (Dance et al. 2025). A turn
runs all the code around the inner loop too. Before the loop it recomputes the same values, since
the outer carry has not changed, and what it computes after the loop counts only if that has ended.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import select, zeros_of
from jaxmcmc.core.markers import flattenable
from jaxmcmc.tracing.jaxpr import Equation, Jaxpr, Values, equations, evaluate


def flattenable_loop[T](going: Callable[[T], Any], body: Callable[[T], T], first: T) -> T:
    """`lax.while_loop`, for a loop that turns at least once."""
    return lax.while_loop(lambda state: flattenable.bind(going(state)), body, first)


class Paused(NamedTuple):
    """A loop between two turns."""

    running: jax.Array
    carry: Values
    inner: Paused | None


def unstarted(jaxpr: Jaxpr) -> Paused | None:
    """The state before the first turn; None unless the trace has exactly one loop to flatten."""
    if len(loops := _loops(jaxpr)) != 1:
        return None
    return Paused(jnp.asarray(False), zeros_of(loops[0].outputs), unstarted(loops[0].body))


def turn(jaxpr: Jaxpr, inputs: Values, paused: Paused | None) -> tuple[Values, Paused | None]:
    """The trace's results, which are final if the new state is not `running`."""
    if paused is None:
        return evaluate(jaxpr, inputs), None
    after = paused

    def rule(equation: Equation, values: Values) -> Values:
        nonlocal after
        if equation.kind == "call" and _loops(equation.body):
            return evaluate(equation.body, values, rule)
        if not _is_flattenable(equation):
            return equation.bind(values)
        tested, fixed, first = equation.split(values)
        before = select(paused.running, paused.carry, first)
        carry, inner = turn(equation.body, fixed + before, paused.inner)
        [running] = evaluate(equation.test, tested + carry)
        if inner:
            running, carry = running | inner.running, select(inner.running, before, carry)
        after = Paused(running, carry, inner)
        return carry

    return evaluate(jaxpr, inputs, rule), after


def _loops(jaxpr: Jaxpr) -> list[Equation]:
    found = [each for each in equations(jaxpr) if _is_flattenable(each)]
    calls = (each.body for each in equations(jaxpr) if each.kind == "call")
    return found + [loop for body in calls for loop in _loops(body)]


def _is_flattenable(equation: Equation) -> bool:
    tests = equations(equation.test) if equation.kind == "while" else ()
    return any(each.primitive is flattenable for each in tests)
