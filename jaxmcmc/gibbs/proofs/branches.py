"""Terms that read an integer only to choose between two arrays, as a change point's do."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.gibbs.proofs.owners import Owners, terms_of, weighted, weights_of
from jaxmcmc.tracing.graph import ELEMENTWISE, Node, evaluate, upstream

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def hoist_branches(output: Node, leaves: Sequence[Node]) -> Node:
    """Rewrite f(where(test, a, b)) as where(test, f(a), f(b)), if only the test reads the leaves.

    Then f is computed twice, however many of their values are tried.
    """
    varying, renewed = set(leaves), dict[Node, Node]()

    def is_switch(node: Node) -> bool:
        choices = node.inputs[1:]
        return node.name == "select_n" and len(choices) == 2 and varying.isdisjoint(choices)

    def side(node: Node, place: int) -> Node:
        inputs = tuple(each.inputs[place] if each in varying else each for each in node.inputs)
        return dataclasses.replace(node, inputs=inputs)

    for old in upstream([output]):
        node = old.on(renewed)
        if moving := [each for each in node.inputs if each in varying]:
            switches = all(is_switch(each) and each.shape == node.shape for each in moving)
            if node.name in ELEMENTWISE and switches and len({x.inputs[0] for x in moving}) == 1:
                inputs = (moving[0].inputs[0], side(node, 1), side(node, 2))
                node = dataclasses.replace(moving[0], dtype=node.dtype, inputs=inputs)
            varying.add(node)
        renewed[old] = node
    return renewed[output]


class Step(NamedTuple):
    """A term that is `where(limit <relation> k, chosen, otherwise)`."""

    limit: Node
    relation: str
    otherwise: Node
    chosen: Node
    test: Node
    """The comparison, which the term may broadcast."""


def find_steps(output: Node, leaf: Node, owners: Owners) -> dict[Node, Step]:
    """The steps in a scalar leaf, provided that no other term takes more than a scalar's work."""
    terms = terms_of(output, owners)
    steps = {term: step for term in terms if (step := _as_step(term, leaf, owners))}
    rest = upstream([term for term in terms if term not in steps], owners.__contains__)
    return steps if not leaf.shape and all(x.size == 1 for x in rest if x in owners) else {}


def _as_step(term: Node, leaf: Node, owners: Owners) -> Step | None:
    def source(node: Node) -> Node:
        while node.name in ("broadcast_in_dim", "convert_element_type"):
            if node.dtype not in (leaf.dtype, np.float32, np.float64):
                break
            node = node.inputs[0]
        return node

    if term.name != "select_n" or [x in owners for x in term.inputs] != [True, False, False]:
        return None
    test, otherwise, chosen = term.inputs
    while test.name in ("broadcast_in_dim", "reshape"):
        test = test.inputs[0]
    if test.name not in _MIRRORED:
        return None
    for relation, (limit, k) in (test.name, test.inputs), (_MIRRORED[test.name], test.inputs[::-1]):
        if limit not in owners and source(k) is leaf:
            return Step(limit, relation, otherwise, chosen, test)
    return None


def tabulate(
    output: Node,
    leaf: Node,
    owners: Owners,
    steps: dict[Node, Step],
    known: dict[Node, Any],
    values: jax.Array,
    dtype: Any,
) -> jax.Array:
    """The log density at each of the increasing `values`, by running sums and not one by one."""
    weights = weights_of(output, owners, known, dtype)
    fixed = {node: value for node, value in known.items() if node not in owners}

    def rest(k: jax.Array) -> jax.Array:
        terms = [term for term in weights if term not in steps]
        parts = zip(terms, evaluate(terms, fixed | {leaf: k}))
        return sum((weighted(weights[t], x, dtype).sum() for t, x in parts), jnp.zeros((), dtype))

    table = jax.vmap(rest)(values)
    for term, step in steps.items():
        limit, *sides = evaluate([step.limit, step.otherwise, step.chosen], known)
        limit, rising = jnp.broadcast_to(limit, step.test.shape), step.relation in ("lt", "le")
        side = "right" if step.relation in ("lt", "ge") else "left"
        turn = jnp.searchsorted(values.astype(limit.dtype), limit, side, method="scan_unrolled")
        turn = jnp.where(limit == limit, turn, len(values) * rising)  # NaN compares as false
        turn = jnp.broadcast_to(evaluate(term.inputs[:1], {step.test: turn})[0], term.shape).ravel()
        before, after = (
            jnp.zeros(len(values) + 1, dtype)
            .at[turn]
            .add(weighted(weights[term], x, dtype).ravel())
            for x in (sides if rising else sides[::-1])
        )
        # Two sums, since one sum of differences would turn an impossible side into NaN.
        table += jnp.cumsum(after[:-1]) + jax.lax.cumsum(before[1:], reverse=True)
    return table
