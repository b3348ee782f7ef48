"""Partial evaluation: the part of a step that reads its noise but not its chain's state.

That part can be computed for many steps at once. A gamma variate of fixed shape is the usual case:
its rejection loop then runs once for a block of steps, in place of once for each.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxmcmc.tracing.jaxpr import Equation, Jaxpr, Values, evaluate


class Reads(enum.IntEnum):
    NOTHING, NOISE, STATE = range(3)


class _Value(NamedTuple):
    reads: Reads
    array: Any
    """None if it belongs to the other part."""


def early(jaxpr: Jaxpr, noise: Values, states: int) -> Values:
    """All that `late` needs of the noise. The trace takes the noise, and then `states` leaves."""
    handed: Values = []
    inputs = [_Value(Reads.NOISE, x) for x in noise] + [_Value(Reads.STATE, None)] * states
    _evaluate(jaxpr, inputs, Reads.STATE, handed.append)
    return handed


def late(jaxpr: Jaxpr, noises: int, handed: Values, state: Values) -> Values:
    """The trace's results, from what `early` gave for `noises` leaves of noise."""
    waiting = iter(handed)
    inputs = [_Value(Reads.NOISE, None)] * noises + [_Value(Reads.STATE, x) for x in state]
    return _evaluate(jaxpr, inputs, Reads.NOISE, lambda _: next(waiting))


def _evaluate(
    jaxpr: Jaxpr, inputs: list[_Value], skipped: Reads, hand_over: Callable[[Any], Any]
) -> Values:
    """Both parts meet the values that cross between them in the same order."""

    def crossed(values: list[_Value]) -> Values:
        return [hand_over(x.array) if x.reads == Reads.NOISE else x.array for x in values]

    def run(jaxpr: Jaxpr, values: list[_Value]) -> list[_Value]:
        return evaluate(jaxpr, values, rule, lambda value, _: _Value(Reads.NOTHING, value))

    def rule(equation: Equation, values: list[_Value]) -> list[_Value]:
        reads = max((x.reads for x in values), default=Reads.NOTHING)
        if equation.kind == "call" and reads == Reads.STATE:
            return run(equation.body, values)
        arrays = crossed(values) if reads == Reads.STATE else [x.array for x in values]
        results = [None] * len(equation.outputs) if reads == skipped else equation.bind(arrays)
        return [_Value(reads, x) for x in results]

    return crossed(run(jaxpr, inputs))
