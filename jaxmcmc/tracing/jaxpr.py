"""Which results of a trace depend on chosen inputs, through its calls, branches and loops."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal, subjaxprs

CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
"""Primitives that only run the trace that `callee` gives."""

Parts = tuple[list[Any], list[Any], list[Any]]


def callee(equation: Any) -> Any:
    return equation.params.get("call_jaxpr") or equation.params["jaxpr"]


def opened(closed: Any) -> Any:
    return getattr(closed, "jaxpr", closed)


def has_loop(closed: Any) -> bool:
    """Whether a trace holds a loop of unknown length, at any depth."""
    jaxpr = opened(closed)
    own = any(equation.primitive.name == "while" for equation in jaxpr.eqns)
    return own or any(map(has_loop, subjaxprs(jaxpr)))


def has_extra_axis(values: Sequence[Any], variables: Sequence[Any]) -> list[bool]:
    each = zip(values, variables, strict=True)
    return [getattr(x, "ndim", 0) > variable.aval.ndim for x, variable in each]


def while_parts(equation: Any, inputs: list[Any]) -> Parts:
    """The constants of the test, those of the body, and the carry."""
    first = equation.params["cond_nconsts"]
    second = first + equation.params["body_nconsts"]
    return inputs[:first], inputs[first:second], inputs[second:]


def scan_parts(equation: Any, inputs: list[Any]) -> Parts:
    """The constants, the carry and the scanned arrays."""
    body = opened(equation.params["jaxpr"])
    scanned = sum(has_extra_axis([each.aval for each in equation.invars], body.invars))
    stacked = sum(has_extra_axis([each.aval for each in equation.outvars], body.outvars))
    second = len(inputs) - scanned
    first = second - (len(body.outvars) - stacked)
    return inputs[:first], inputs[first:second], inputs[second:]


def reached(equation: Any, flags: list[bool]) -> list[bool]:
    """For each result of the equation, whether it may depend on a flagged input."""
    name, params = equation.primitive.name, equation.params
    if name in CALLS:
        return _through(callee(equation), flags)
    if name == "optimization_barrier":
        return flags
    if name == "cond" and not flags[0]:
        return list(map(any, zip(*(_through(each, flags[1:]) for each in params["branches"]))))
    if name == "scan":
        return _around(params["jaxpr"], *scan_parts(equation, flags))
    if name == "while":
        tested, fixed, carry = while_parts(equation, flags)
        carry = _around(params["body_jaxpr"], fixed, carry, [])
        [turns] = _through(params["cond_jaxpr"], tested + carry)
        return [turns or flag for flag in carry]
    return [True] * len(equation.outvars)


def _through(closed: Any, flags: list[bool]) -> list[bool]:
    jaxpr = opened(closed)
    known = {variable for variable, flag in zip(jaxpr.invars, flags, strict=True) if flag}

    def read(atoms: Sequence[Any]) -> list[bool]:
        return [not isinstance(atom, Literal) and atom in known for atom in atoms]

    for equation in jaxpr.eqns:
        if any(given := read(equation.invars)):
            known.update(v for v, flag in zip(equation.outvars, reached(equation, given)) if flag)
    return read(jaxpr.outvars)


def _around(body: Any, fixed: list[bool], carry: list[bool], scanned: list[bool]) -> list[bool]:
    made = _through(body, fixed + carry + scanned)
    grown = [old or new for old, new in zip(carry, made)]
    return carry + made[len(carry) :] if grown == carry else _around(body, fixed, grown, scanned)
