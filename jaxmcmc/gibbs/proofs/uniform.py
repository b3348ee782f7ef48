"""Evaluating a density where all of a leaf's labels have the same value, for its gradient.

An array that is constant along an axis is kept at length 1 there. So `log(sd[z])` takes one
logarithm and not one for each label, as in a sum that is written by hand.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import is_float
from jaxmcmc.tracing.graph import ELEMENTWISE, Node, evaluate, upstream

_POLES = {"log": 0, "log1p": -1, "sqrt": 0, "rsqrt": 0, "lgamma": 0, "div": 0}
"""The value of its last input at which a primitive's derivative is not finite."""


def at_one_value(roots: Sequence[Node], labels: dict[Node, Any], known: dict[Node, Any]) -> None:
    """Add the roots to `known`, given a value that broadcasts to each leaf in `labels`."""
    short = {leaf: jnp.array(x, leaf.dtype, ndmin=len(leaf.shape)) for leaf, x in labels.items()}
    labelled = set(labels)
    for node in upstream(roots):
        if node in short:
            continue
        if node.equation is None:
            [short[node]] = evaluate([node], known)
            continue
        arguments = [short[each] for each in node.inputs]
        if not labelled.isdisjoint(node.inputs):
            labelled.add(node)
            arguments = _off_poles(node, arguments)
        short[node] = _applied(node, arguments)
    for node in labelled:
        known[node] = jnp.broadcast_to(short[node], node.shape)


def _off_poles(node: Node, arguments: list[Any]) -> list[Any]:
    """A label such as z = 0 in log(z p) sits on a pole, where 0 times infinity must be 0."""
    if node.name not in _POLES or not is_float(node.dtype):
        return arguments
    pole = arguments[-1] == _POLES[node.name]
    return [jnp.where(pole, lax.stop_gradient(x), x) for x in arguments]


def _applied(node: Node, arguments: list[Any]) -> jax.Array:
    assert node.equation
    name, params = node.name, node.params
    if name == "broadcast_in_dim":
        shape = np.ones(len(node.shape), int)
        shape[list(params["broadcast_dimensions"])] = arguments[0].shape
        return arguments[0].reshape(shape)
    if name in ("reshape", "slice", "squeeze", "transpose") and arguments[0].size == 1:
        return arguments[0].reshape([1] * len(node.shape))
    shapes = [each.shape for each in node.inputs]
    if name in ELEMENTWISE:
        shapes = [np.broadcast_shapes(*(x.shape for x in arguments))] * len(arguments)
    elif name == "gather":
        table, index = list(shapes[0]), [*arguments[1].shape[:-1], shapes[1][-1]]
        axes = params["dimension_numbers"]
        for own, its in zip(axes.operand_batching_dims, axes.start_indices_batching_dims):
            table[own] = index[its] = max(arguments[0].shape[own], index[its])
        shapes = [tuple(table), tuple(index)]
    full = [x if x.shape == to else jnp.broadcast_to(x, to) for x, to in zip(arguments, shapes)]
    return node.equation.bind(full)[node.pick]
