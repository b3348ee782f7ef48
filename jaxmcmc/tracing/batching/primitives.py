"""One primitive on a batch that lies along the last axis, and stays there."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import is_float
from jaxmcmc.core.backend import policy
from jaxmcmc.tracing.jaxpr import Equation, Values

# These take arrays of one shape, or scalars.
_BROADCASTING = {
    *("add", "add_any", "clamp", "div", "max", "min", "mul", "pow", "rem", "select_n", "sub"),
    *("and", "eq", "ge", "gt", "le", "lt", "ne", "or", "shift_left", "shift_right_logical", "xor"),
}


def widen(x: Any, rank: int, width: int, shape: Any = None) -> Any:
    """A value with `rank` axes of its own, batched. A scalar can be spread to `shape`."""
    shape = (*(jnp.shape(x)[:rank] if shape is None else shape), width)
    if jnp.shape(x) == shape:
        return x
    lane = [len(shape) - 1] if jnp.ndim(x) > rank else []
    return lax.broadcast_in_dim(x, shape, [*range(rank), *lane])


def apply_lanewise(equation: Equation, values: Values, flags: list[bool], width: int) -> Values:
    """The equation's results, given which `values` are batched."""
    params, name = equation.params, equation.name

    def bind(*values: Any, **changes: Any) -> Values:
        return equation.bind(values, **changes)

    def wide(index: int, shape: Any = None) -> Any:
        return widen(values[index], equation.inputs[index].ndim, width, shape)

    if not any(flags) or name == "optimization_barrier":
        return bind(*values)
    x, every = values[0], range(len(values))
    shape = equation.outputs[0].shape
    if name in _BROADCASTING:
        return bind(*(wide(index, shape) for index in every))
    if name in ("concatenate", "stack"):
        return bind(*map(wide, every))
    if name == "broadcast_in_dim":
        axes = (*params["broadcast_dimensions"], len(shape))
        return [lax.broadcast_in_dim(x, (*shape, width), axes)]
    if name == "reshape" and params["dimensions"] is None:
        return [x.reshape(*shape, width)]
    if name == "transpose":
        return [lax.transpose(x, (*params["permutation"], len(shape)))]
    if name == "dot_general" and _is_by_vector(equation) and (all(flags) or _is_small(equation)):
        # As a sum, since XLA would multiply lane by lane, or launch a kernel for the product alone.
        pairs = zip(map(wide, every), params["dimension_numbers"][0])
        (vector, _), (other, axes) = sorted(pairs, key=lambda pair: pair[0].ndim)
        spread = lax.broadcast_in_dim(vector, other.shape, (*axes, other.ndim - 1))
        return [lax.reduce_sum(other * spread, axes)]
    if name == "dot_general" and flags == [True, False]:
        # A product's axes are the shared ones, then the left's, then the right's.
        (summed, shared), right = params["dimension_numbers"], values[1]
        [product] = bind(right, x, dimension_numbers=(summed[::-1], shared[::-1]))
        first, second = len(shared[0]), right.ndim - len(summed[1])
        order = (*range(first), *range(second, len(shape)), *range(first, second), len(shape))
        return [lax.transpose(product, order)]

    # Where all the lanes use the same indices, the batch is one more axis of the window.
    if name == "dynamic_slice" and not any(flags[1:]):
        return bind(*values, 0 * values[-1], slice_sizes=(*shape, width))
    if name == "dynamic_update_slice" and shape and not any(flags[2:]):
        return bind(wide(0), wide(1), *values[2:], 0 * values[-1])
    if name == "gather" and not flags[1]:
        axes = params["dimension_numbers"]
        axes = axes._replace(offset_dims=(*axes.offset_dims, len(shape)))
        return bind(*values, dimension_numbers=axes, slice_sizes=(*params["slice_sizes"], width))
    if name in ("scatter", "scatter-add", "scatter_add") and not flags[1]:
        axes, updates = params["dimension_numbers"], wide(2)
        axes = axes._replace(update_window_dims=(*axes.update_window_dims, updates.ndim - 1))
        return bind(wide(0), values[1], updates, dimension_numbers=axes)
    return jax.vmap(bind, [-1 if flag else None for flag in flags], -1)(*values)


def _is_by_vector(product: Equation) -> bool:
    a, b, result = *product.inputs, *product.outputs
    plain = a.dtype == b.dtype == result.dtype and is_float(a.dtype) and a.dtype.itemsize >= 4
    return plain and min(a.ndim, b.ndim) == 1 and result.ndim == a.ndim + b.ndim - 2


def _is_small(product: Equation) -> bool:
    return max(kind.size for kind in product.inputs) <= policy().fused_product
