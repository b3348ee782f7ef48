"""Identity primitives, which leave a note in a trace for the code that rewrites it."""

from collections.abc import Callable

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def _identity(name: str, lowering: Callable[[jax.Array], jax.Array]) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda kind: kind)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(lowering, multiple_results=False))
    return primitive


padding = _identity("jaxmcmc_padding", lax.optimization_barrier)
"""Keeps XLA from dropping the elements that go unused. A batch in lanes does drop them."""

flattenable = _identity("jaxmcmc_flattenable", lambda x: x)
"""In a loop's test, it offers the loop to `tracing.flattening`."""
