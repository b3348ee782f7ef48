"""What a trace computes, as a value that can be compared, and what that costs."""

import dataclasses
import itertools
import math
import os
import weakref
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.tracing.jaxpr import (
    Equation,
    Jaxpr,
    Primitive,
    Source,
    equations,
    evaluate,
    input_types,
    source_of,
)

_JAX = Path(jax.__file__).parent / "_src"
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        Path(__file__).parents[1],
        _JAX,
        *(_JAX.parents[1] / name for name in ("blackjax", "numpyro")),
    )
)
_UFUNCS = str(_JAX / "numpy" / "ufunc_api.py")  # `jnp.frompyfunc` jits a user's function here


class Outline(NamedTuple):
    fingerprint: Hashable
    work: int
    """How many numbers it computes."""
    largest: int
    """The size of its largest array."""
    operations: int
    primitives: frozenset[str]
    helpers: frozenset[Source]
    """The user's loop bodies and jitted functions in it, whose traces JAX remembers."""
    arrays: tuple[np.ndarray, ...]
    """The NumPy arrays that are written into it."""


# Each jax.numpy function is a cached inner jaxpr, so most of a fresh trace has been seen before.
_known: dict[bool, weakref.WeakKeyDictionary[Jaxpr, Outline]] = {
    rules: weakref.WeakKeyDictionary() for rules in (False, True)
}


def outline(jaxpr: Jaxpr, rules: bool = True) -> Outline:
    """With `rules`, it covers the user's custom derivatives too."""
    if (known := _known[rules].get(jaxpr)) is not None:
        return known
    parts: list[Hashable] = [tuple(input_types(jaxpr))]
    inside: list[Outline] = []
    primitives, helpers, numbering = set[str](), set[Source](), itertools.count()
    arrays: list[np.ndarray] = []
    work = largest = operations = 0

    def constant(value: Any, kind: Any) -> Hashable:
        if isinstance(value, np.ndarray) and value.ndim:
            arrays.append(value)
        return kind, by_value(value)

    def record(equation: Equation, inputs: list[Hashable]) -> list[int]:
        nonlocal work, largest, operations
        inner: list[Outline] = []
        if equation.kind == "custom":
            # Its rule is a new closure in every trace, so that is known by what it computes.
            settings = _freeze(equation.body, inner, rules)
            if rules and _has_users_rule(equation):
                settings = settings, without_objects(_freeze(equation.derivative(), inside, False))
        else:
            settings = tuple((k, _freeze(v, inner, rules)) for k, v in equation.params.items())
            helpers.update(_helpers(equation) if inner else ())
        parts.append((equation.primitive, settings, *inputs))
        primitives.add(equation.name)
        inside.extend(inner)
        sizes = [math.prod(getattr(kind, "shape", ())) for kind in equation.outputs]
        if equation.name == "dot_general":
            work += max(kind.size for kind in equation.inputs)
        turns = equation.params.get("length", 1)
        work += turns * sum(each.work for each in inner) if inner else sum(sizes)
        operations += sum(each.operations for each in inner) if inner else 1
        largest = max([largest, *sizes, *(each.largest for each in inner)])
        return [next(numbering) for _ in sizes]

    results = evaluate(jaxpr, [next(numbering) for _ in input_types(jaxpr)], record, constant)
    _known[rules][jaxpr] = found = Outline(
        (*parts, *results),
        work,
        largest,
        operations,
        frozenset(primitives).union(*(each.primitives for each in inside)),
        frozenset(helpers).union(*(each.helpers for each in inside)),
        (*arrays, *(x for each in inside for x in each.arrays)),
    )
    return found


def users(sources: Iterable[Source]) -> set[Source]:
    """Those that are in no library that is known to read no global."""
    return {
        (file, line)
        for file, line in sources
        if file == _UFUNCS or not (file or "").startswith(_LIBRARIES)
    }


def runs_user_code(equation: Equation) -> bool:
    """Whether the traces inside it are the user's, at some depth."""
    return bool(_helpers(equation)) or any(outline(each).helpers for each in equation.inner)


def _has_users_rule(equation: Equation) -> bool:
    """An installed package's rule, such as an ODE solver's, is fixed, and slow to trace.

    But a package may only wrap the user's function, whose lines then made the body's equations.
    """
    files = {file for file, _ in users(equation.rule_sources)}
    for each in equations(equation.body) if files else ():
        files.add(next((file for file in each.callers if not file.startswith(_LIBRARIES)), None))
    return any(file and not file.startswith(str(_JAX.parents[1])) for file in files)


def _helpers(equation: Equation) -> set[Source]:
    sources = set(map(source_of, equation.inner))
    # `jnp.piecewise` wraps the user's functions in branches of its own.
    wrapped = {each for each in sources if (each[0] or "").startswith(str(_JAX))}
    return users(sources) | (wrapped if equation.kind == "cond" else set())


def _freeze(value: Any, inner: list[Outline], rules: bool) -> Hashable:
    """An equation's setting as a hashable value. Traces inside it are added to `inner`."""
    if isinstance(value, Jaxpr):
        inner.append(outline(value, rules))
        return inner[-1].fingerprint
    if isinstance(value, tuple | list):
        return tuple(_freeze(item, inner, rules) for item in value)
    return value if isinstance(value, Hashable) else _Unhashable(value)


@dataclasses.dataclass(eq=False)
class _Unhashable:
    """Equal to nothing else, so it is never cached, though a checkpoint can still compare it."""

    value: Any


def without_objects(fingerprint: Hashable) -> Hashable:
    """Its primitives and numbers. Other settings, such as callbacks, may be new in each trace."""
    if isinstance(fingerprint, tuple):
        return tuple(map(without_objects, fingerprint))
    return fingerprint if isinstance(fingerprint, int | float | bytes | Primitive) else None


def by_value(array: Any) -> Hashable:
    """A constant that is compiled into a program, as part of that program's identity."""
    if isinstance(array, jax.core.Tracer | jax.Ref):
        return object()
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).tobytes()
