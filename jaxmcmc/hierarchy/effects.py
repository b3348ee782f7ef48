"""Finding non-centred effects: coordinates with a fixed prior, which other parameters multiply."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxmcmc.hierarchy.terms import Terms
from jaxmcmc.tracing.graph import ADDITIONS, ELEMENTWISE, SUMS, Node, is_linear, upstream


class Effect(NamedTuple):
    """`node` is `shifts` plus the coordinates of `source`, times each of `scales`."""

    source: Node
    node: Node
    scales: frozenset[Node] = frozenset()
    shifts: frozenset[Node] = frozenset()
    coupled: bool = False
    """Whether a matrix, a running sum or a loop mixes its elements."""


def find_effects(terms: Terms, standard: np.ndarray) -> list[Effect]:
    """Among the `standard` coordinates. What multiplies a sum belongs to a likelihood instead."""
    paths: dict[Node, Effect] = {}
    found: dict[Node, Effect] = {}
    for node in upstream([terms.graph.output]):
        places = [place for place, each in enumerate(node.inputs) if each in paths]
        if node.size < 2 or (node not in terms.selections and len(places) != 1):
            continue
        if node in terms.selections:
            if terms.is_coordinates(node) and standard[terms.selections[node]].all():
                paths[node] = Effect(node, node)
            continue
        path, varies = paths[node.inputs[places[0]]], _varies(terms, node)
        if all(varies) and (node.name == "mul" or (node.name, places[0]) == ("div", 0)):
            scale = node.inputs[1 - places[0]]
            if not terms.coordinates([scale])[terms.selections[path.source]].any():
                found.pop(path.node, None)
                paths[node] = found[node] = path._replace(node=node, scales=path.scales | {scale})
        elif sum(varies) == 1 and is_linear(node, varies) and node.name not in ADDITIONS:
            paths[node] = path
    mixing = (each for node in filter(_mixes, terms.varying) for each in node.inputs)
    mixed = set(upstream(mixing, lambda node: node.size > 1))
    effects = list(found.values())
    return [
        each._replace(coupled=True) if each.source in mixed else _shifted(terms, effects[place:])
        for place, each in enumerate(effects)
    ]


def _shifted(terms: Terms, effects: list[Effect]) -> Effect:
    """The first effect, with what is added to it. It may not read the others, which may read it."""
    effect, later = effects[0], terms.coordinates(each.source for each in effects)
    end = effect.node
    for node in upstream([terms.graph.output]):
        others = terms.varying.intersection(node.inputs) - {end}
        if end not in node.inputs or node.size < 2:
            continue
        if node.name in ADDITIONS and others and not terms.coordinates(others)[later].any():
            effect, end = effect._replace(node=node, shifts=effect.shifts | others), node
        elif not others and (node.sources or node.name in ADDITIONS):
            end = node
    return effect


def predictors(terms: Terms, effects: list[Effect]) -> Iterator[tuple[list[Effect], np.ndarray]]:
    """The effects that add up to one linear predictor, and a mask of its unscaled coordinates."""
    neighbours = collections.defaultdict(list)
    for node in terms.varying - terms.selections.keys():
        if node.size > 1 and is_linear(node, _varies(terms, node)):
            for each in terms.varying.intersection(node.inputs):
                neighbours[node].append(each)
                neighbours[each].append(node)
    while effects:
        reached, frontier = set(), {effects[0].node}
        while frontier:
            reached |= frontier
            frontier = {each for node in frontier for each in neighbours[node]} - reached
        locations = terms.coordinates(filter(terms.is_coordinates, reached))
        yield [each for each in effects if each.node in reached], locations
        effects = [each for each in effects if each.node not in reached]


def _mixes(node: Node) -> bool:
    """A plain sum is taken to be over the log density's terms, or over a few slopes."""
    if node.name == "dot_general":
        return node.size > 1
    return bool(node.inputs) and not node.sources and node.name not in {*ELEMENTWISE, *SUMS}


def _varies(terms: Terms, node: Node) -> list[bool]:
    return [each in terms.varying for each in node.inputs]
