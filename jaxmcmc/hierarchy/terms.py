"""Finding, in a traced density, the squared residuals that make up its normal priors.

However a normal is written, it subtracts a mean from some coordinates, scales the residual and
squares it, and the square reaches the log density through sums and products. A Student-t adds a
`log1p`, and a Laplace takes `abs` for the square. This is a guide and no proof: a mistake makes the
map a poor one, but never inexact.
"""

import functools
import math
from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np

from jaxmcmc.constraints import Constraint, Positive
from jaxmcmc.core.target import Target
from jaxmcmc.tracing.graph import ADDITIONS, SUMS, Node, graph_of, upstream

_MOST_TAPS = 2**20
"""A linear map with more entries is not followed. It is a likelihood's, or too large to use."""

_RESHAPES = ("convert_element_type", "copy", "reshape", "squeeze")
_SOLVES = ("triangular_solve", "custom_linear_solve")


class Residual(NamedTuple):
    """An array that is affine in some coordinates, given the others."""

    taps: np.ndarray
    """The coordinates that each element reads, along a further last axis. -1 is none."""
    scales: frozenset[Node] = frozenset()
    shifts: frozenset[Node] = frozenset()
    """What it has been multiplied by, and what has been added to it."""
    mixed: bool = False
    """Whether it has passed through a matrix, or an index array."""
    centred: bool = True
    """False if more was added after that or after scaling, as in a likelihood's mean."""


class Term(NamedTuple):
    """A product of two residuals. Its taps are shaped (element, tap)."""

    node: Node
    residual: Residual


class Terms:
    """A density's terms. The coordinates are those of the unconstrained vector."""

    def __init__(self, target: Target) -> None:
        assert target.density
        self.graph, self.size = graph_of(target.density.trace), target.size
        first, count = target.density.first_argument, len(target.leaves)
        self.data = set(self.graph.inputs[first + count :])
        self.in_products = np.zeros(self.size + 1, bool)
        """Which coordinates a matrix multiplies."""
        self.selections: dict[Node, np.ndarray] = {}
        """For each array that only rearranges a parameter, the coordinate behind each element."""
        self._residuals: dict[Node, Residual] = {}
        self._terms: dict[Node, list[Term]] = {}
        self._leaves: dict[Node, np.ndarray] = {}
        self._positive: set[Node] = set()
        ends = np.cumsum([0, *map(math.prod, target.free_shapes)])
        for node, kind, start, end in zip(
            self.graph.inputs[first:], map(type, target.constraints), ends, ends[1:]
        ):
            self._leaves[node] = np.arange(start, end)
            if kind in (Constraint, Positive):
                self._select(node, self._leaves[node].reshape(*node.shape, 1), kind is Constraint)
                self._positive.update([node] * (kind is Positive))
        self.varying = set(self._leaves)
        for node in upstream([self.graph.output]):
            if not self.varying.isdisjoint(node.inputs):
                self.varying.add(node)
                if node.size:
                    self._visit(node)
        self.found = self._terms.get(self.graph.output, [])

    def coordinates(self, nodes: Iterable[Node], besides: Container[Node] = ()) -> np.ndarray:
        """A mask of those that the nodes depend on, other than through `besides`."""
        read = self._leaves | self.selections
        mask = np.zeros(self.size, bool)
        for node in upstream(nodes, lambda node: node not in read and node not in besides):
            if node in read:
                mask[read[node]] = True
        return mask

    @functools.cached_property
    def periodic(self) -> np.ndarray:
        """A mask of the coordinates that a sine or cosine reads."""
        return self.coordinates([x for x in self.varying if x.name in ("sin", "cos")])

    def readers(self, nodes: Iterable[Node], coordinates: np.ndarray) -> list[Node]:
        """The last selections of these coordinates on the way to the nodes."""
        found = upstream(nodes, lambda node: node not in self.selections)
        return [x for x in found if np.isin(self.selections.get(x, -1), coordinates).any()]

    def is_coordinates(self, node: Node) -> bool:
        """Whether it is a selection whose elements are the coordinates themselves."""
        return node in self.selections and node in self._residuals

    def carries(self, node: Node) -> list[Node]:
        """The terms that a node passes on toward the log density."""
        return [term.node for term in self._terms.get(node, [])]

    def _select(self, node: Node, taps: np.ndarray, affine: bool) -> None:
        self.selections[node] = taps
        if affine:
            self._residuals[node] = Residual(taps)

    def _visit(self, node: Node) -> None:
        first, places = node.inputs[0], _places(node)
        selected = self.selections.get(first)
        if selected is not None and node.name == "log" and first in self._positive:
            self._select(node, selected, affine=True)  # as in a log-normal prior
        elif selected is not None and places is not None and len(node.sources) < 2:
            self._select(node, selected.reshape(-1, 1)[places], first in self._residuals)
            self._positive.update([node] * (first in self._positive))
        elif square := self._square(node):
            self._terms[node] = [Term(node, square)]
        elif passed := self._passed(node):
            self._terms[node] = passed
        elif residual := self._affine(node, places):
            self._residuals[node] = residual

    def _square(self, node: Node) -> Residual | None:
        exponent = node.params.get("y") if node.name == "integer_pow" else node.inputs[-1].value
        if node.name in ("square", "abs") or (
            node.name in ("integer_pow", "pow") and np.all(exponent == 2)
        ):
            factors = [self._residuals.get(node.inputs[0])] * 2
        elif node.name in ("mul", "dot_general") and len({x.shape for x in node.inputs}) == 1:
            factors = [self._residuals.get(each) for each in node.inputs]
        else:
            return None
        one, other = factors
        if not (one and other and one.centred and other.centred and _overlap(one, other)):
            return None
        both = one if one is other else _joined(one, other)
        return both._replace(taps=both.taps.reshape(-1, both.taps.shape[-1]))

    def _passed(self, node: Node) -> list[Term]:
        places = [i for i, each in enumerate(node.inputs) if each in self._terms]
        terms = [term for i in places for term in self._terms[node.inputs[i]]]
        if node.name in (*SUMS, *_RESHAPES, "log1p") or node.sources:
            return list({term.node: term for term in terms}.values())
        if places and (node.name in ("mul", "dot_general") or (node.name, places[0]) == ("div", 0)):
            own, factor = node.inputs[places[0]], self._factor(node.inputs[1 - places[0]])
            return [
                Term(each, residual._replace(scales=residual.scales | factor))
                for each, residual in self._terms[own]
            ]
        return []

    def _factor(self, node: Node) -> frozenset[Node]:
        return frozenset({node} & self.varying)

    def _affine(self, node: Node, places: np.ndarray | None) -> Residual | None:
        name, inputs = node.name, node.inputs
        if places is not None:
            return self._moved(node, places)
        elementwise = name in (*ADDITIONS, "neg", "mul", "div")
        found = {
            i: self._residuals[each]
            for i, each in enumerate(inputs)
            if each in self._residuals and (each.shape == node.shape or not elementwise)
        }
        if not found:
            return None
        if name in ADDITIONS:
            return self._sum(node, found)
        place = min(found)
        residual, others = found[place], inputs[:place] + inputs[place + 1 :]
        residual = residual._replace(scales=residual.scales.union(*map(self._factor, others)))
        if name in ("neg", "mul") or (name == "div" and place == 0):
            return residual
        if name == "dot_general" and not residual.mixed:
            self.in_products[residual.taps] = True
        taps = _mixed(node, place, residual.taps)
        return None if taps is None else residual._replace(taps=taps, mixed=True)

    def _sum(self, node: Node, found: dict[int, Residual]) -> Residual:
        def bare(residual: Residual) -> bool:
            return residual.centred and not residual.scales and not residual.mixed

        if len(found) == 2 and _overlap(*found.values()):  # a difference, as in a random walk
            centred = any(map(bare, found.values())) or all(x.centred for x in found.values())
            return _joined(*found.values())._replace(centred=centred)
        place = next((i for i, each in found.items() if bare(each)), min(found))
        residual, other = found[place], node.inputs[1 - place]
        number = other.size == 1 and other not in self.varying
        centred = bare(residual) or (residual.centred and number)
        return residual._replace(shifts=residual.shifts | {other}, centred=centred)

    def _moved(self, node: Node, places: np.ndarray) -> Residual | None:
        sources = [node.inputs[i] for i in node.sources or [0]]
        parts = [self._residuals[each] for each in sources if each in self._residuals]
        if not parts:
            return None
        rows = np.full((sum(x.size for x in sources), max(x.taps.shape[-1] for x in parts)), -1)
        for source, start in zip(sources, np.cumsum([0, *(x.size for x in sources)])):
            if residual := self._residuals.get(source):
                width = residual.taps.shape[-1]
                rows[start : start + source.size, :width] = residual.taps.reshape(-1, width)
        whole = _combined(rows[places], parts)
        return whole._replace(shifts=whole.shifts | (set(sources) - self._residuals.keys()))


def _overlap(one: Residual, other: Residual) -> bool:
    return one is other or bool(np.isin(one.taps[one.taps >= 0], other.taps).any())


def _joined(one: Residual, other: Residual) -> Residual:
    return _combined(np.concatenate([one.taps, other.taps], axis=-1), [one, other])


def _combined(taps: np.ndarray, parts: list[Residual]) -> Residual:
    _, scales, shifts, mixed, centred = zip(*parts)
    union = frozenset[Node]().union
    return Residual(taps, union(*scales), union(*shifts), any(mixed), all(centred))


def _places(node: Node) -> np.ndarray | None:
    """If the node rearranges its sources without repeats, where in them each element comes from."""
    sources, params = [node.inputs[i] for i in node.sources or [0]], node.params
    if sum(each.size for each in sources) > _MOST_TAPS:
        return None

    def numbered() -> list[np.ndarray]:
        starts = np.cumsum([0, *(each.size for each in sources)])
        return [start + np.arange(x.size).reshape(x.shape) for x, start in zip(sources, starts)]

    match node.name:
        case name if name in (*_RESHAPES, "broadcast_in_dim") and node.size == sources[0].size:
            return numbered()[0].reshape(node.shape)
        case "transpose":
            return numbered()[0].transpose(params["permutation"])
        case "rev":
            return np.flip(numbered()[0], params["dimensions"])
        case "slice":
            strides = params["strides"] or [1] * len(node.shape)
            spans = map(slice, params["start_indices"], params["limit_indices"], strides)
            return numbered()[0][tuple(spans)]
        case "dynamic_slice" if all(each.value is not None for each in node.inputs[1:]):
            starts = [int(each.value) for each in node.inputs[1:]]
            piece = numbered()[0][tuple(slice(a, a + n) for a, n in zip(starts, node.shape))]
            return piece if piece.shape == node.shape else None
        case "split":
            cuts = np.cumsum(params["sizes"])
            return np.split(numbered()[0], cuts, params["axis"])[node.pick]
        case "unstack":
            return np.asarray(np.take(numbered()[0], node.pick, params["axis"]))
        case "concatenate":
            return np.concatenate(numbered(), params["dimension"])
        case "stack":
            return np.stack(numbered(), params["axis"])
    return None


def _mixed(node: Node, place: int, taps: np.ndarray) -> np.ndarray | None:
    """The taps after a product with a matrix, a linear solve or a lookup, of the input `place`."""
    rank = taps.ndim - 1
    if node.name == "dot_general":
        summed, batch = (each[place] for each in node.params["dimension_numbers"])
        free = [axis for axis in range(rank) if axis not in (*summed, *batch)]
        kept = [taps.shape[axis] for axis in (*batch, *free)]
        taps, theirs = taps.transpose(*batch, *free, *summed, rank), len(node.shape) - len(kept)
        at = len(batch) if place else len(kept)
        taps = taps.reshape(*kept[:at], *[1] * theirs, *kept[at:], -1)
    elif node.name in _SOLVES and place == len(node.inputs) - 1 and taps.shape[:-1] == node.shape:
        side = {True: rank - 2, False: rank - 1, None: None}[node.params.get("left_side")]
        # A general solve hides its matrix, whose rows are most likely the shortest axis.
        lengths = [length if length > 1 else math.inf for length in node.shape]
        axis = int(np.argmin(lengths)) if side is None else side
        taps = np.moveaxis(taps, axis, -2)
        taps = np.expand_dims(taps.reshape(*taps.shape[:-2], -1), axis)
    elif node.name == "gather" and place == 0:
        taps = np.unique(taps)
    else:
        return None
    small = node.size * taps.shape[-1] <= _MOST_TAPS
    return np.broadcast_to(taps, (*node.shape, taps.shape[-1])) if small else None
