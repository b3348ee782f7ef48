"""Evaluating some of a density's terms, without the rest of it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.linalg import substitute
from jaxmcmc.hierarchy.factors import FEW
from jaxmcmc.hierarchy.terms import Terms
from jaxmcmc.tracing.graph import SUMS, Node, evaluate, upstream

type Values = dict[Node, Any]


def log_prior(
    terms: Terms, chosen: tuple[Node, ...], live: Values, fixed: Values, normal: bool
) -> jax.Array:
    """What the chosen terms add to the log density. If `normal`, heavy tails count as normal.

    `live` holds the arrays that they read the block from, and `fixed` the graph's inputs.
    """
    live = dict(live)
    for node in upstream(chosen, lambda node: node not in live):
        if node not in live and any(each in live for each in node.inputs):
            arguments = [live[x] if x in live else evaluate([x], fixed)[0] for x in node.inputs]
            live[node] = _applied(node, arguments)

    def carries(node: Node) -> bool:
        return any(term in chosen for term in terms.carries(node))

    def total(parts: Values) -> jax.Array:
        def argument(node: Node, place: int) -> Any:
            if (each := node.inputs[place]) in parts:
                return parts[each]
            if node.name in SUMS or place in node.sources:
                return np.zeros(each.shape, each.dtype)
            return evaluate([each], fixed)[0]

        for node in upstream([terms.graph.output], lambda x: carries(x) and x not in chosen):
            if carries(node) and node not in parts:
                arguments = [argument(node, place) for place in range(len(node.inputs))]
                plain = normal and node.name == "log1p"
                parts[node] = arguments[0] if plain else node.apply(arguments)
        return parts[terms.graph.output]

    parts = {node: live[node] for node in chosen}
    if normal and (laplace := [node for node in chosen if node.name == "abs"]):
        weights = jax.grad(lambda x: total(parts | dict(zip(laplace, x))))(
            [jnp.zeros_like(parts[node]) for node in laplace]
        )
        for node, weight in zip(laplace, weights):  # -w |r| has the variance of -(w r)^2 / 4
            parts[node] = abs(weight) * live[node.inputs[0]] ** 2 / 4
    return total(parts)


def _applied(node: Node, arguments: list[Any]) -> Any:
    """A small triangular solve is written out: LAPACK would be called for each group."""
    if node.name != "triangular_solve" or arguments[0].shape[-1] > FEW:
        return node.apply(arguments)
    (matrix, rows), params = arguments, node.params
    if params["unit_diagonal"]:
        return node.apply(arguments)
    flipped = params["transpose_a"] == params["left_side"]
    matrix, lower = matrix.mT if flipped else matrix, params["lower"] != flipped
    solved = substitute(matrix[..., None, :, :], rows.mT if params["left_side"] else rows, lower)
    return solved.mT if params["left_side"] else solved
