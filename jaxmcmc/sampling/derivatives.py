"""Refusing to differentiate draws: a chain's path ignores its accept steps, and so misleads."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmcmc.core.arrays import PyTree, is_float, is_traced


def refuse_derivatives(result: PyTree, inputs: PyTree) -> PyTree:
    """`result` itself. Its derivative in `inputs` is an error, unless nothing uses it."""
    traced = [x for x in jax.tree.leaves(inputs) if is_traced(x) and is_float(x.dtype)]
    return _guarded(result, traced) if traced else result


@jax.custom_jvp
def _guarded(result: PyTree, inputs: list[jax.Array]) -> PyTree:
    return result


def _guarded_jvp(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    change = sum(jnp.sum(x) for x in tangents[1] if not isinstance(x, SymbolicZero))

    def tangent(x: jax.Array) -> Any:
        if not is_float(x.dtype):
            return zero_from_primal(x, symbolic_zeros=True)
        return jnp.full_like(x, _undefined.bind(change))

    return _guarded(*primals), jax.tree.map(tangent, primals[0])


def _transpose(cotangent: Any, change: Any) -> NoReturn:
    raise TypeError(
        "The draws of mc.run cannot be differentiated: accept steps are not continuous, so the "
        "answer would be wrong. Apply jax.lax.stop_gradient to the draws, and differentiate a "
        "function of them, such as the log density's mean."
    )


_guarded.defjvp(_guarded_jvp, symbolic_zeros=True)

# Forward mode cannot know whether a tangent will be used, so it gets NaN.
_undefined = Primitive("jaxmcmc_undefined_derivative")
_undefined.def_impl(lambda x: x * jnp.nan)
_undefined.def_abstract_eval(lambda x: x)
mlir.register_lowering(_undefined, mlir.lower_fun(_undefined.impl, multiple_results=False))
batching.defvectorized(_undefined)
ad.deflinear2(_undefined, _transpose)
