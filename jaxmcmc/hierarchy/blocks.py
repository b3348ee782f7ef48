"""Grouping a density's terms into blocks: coordinates whose prior's scale is itself unknown."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Literal

import numpy as np
lazy from scipy.sparse import coo_array, csgraph

from jaxmcmc.core.names import element_name
from jaxmcmc.core.target import Target
from jaxmcmc.hierarchy.effects import Effect, find_effects, predictors
from jaxmcmc.hierarchy.factors import FEW
from jaxmcmc.hierarchy.terms import Residual, Term, Terms
from jaxmcmc.tracing.graph import Node, upstream

MOST_DENSE = 512
"""The most coordinates that are factorised as a dense matrix."""

_MOST_RIDGE = 128
"""The most non-centred effects that are factorised anew for every gradient."""

_WIDEST_BAND = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    members: np.ndarray
    """Coordinates, shaped (member, group). The prior couples only the members of one group."""
    form: Literal["banded", "dense", "ridge", "spectral"]
    width: int
    """How far apart two coupled members can be."""
    terms: tuple[Node, ...]
    exact: bool
    """Whether those terms are all that the density has to say of it, so that it needs no site."""
    depth: int = 0
    """Its prior may read blocks of a lower depth."""
    effects: tuple[Effect, ...] = ()
    """The non-centred ones among its members."""

    @property
    def coupled_site(self) -> bool:
        return self.form != "banded" or 0 < self.width == len(self.members) - 1

    @property
    def collinear(self) -> bool:
        """Whether it holds non-centred effects that a matrix mixes."""
        return bool(self.effects) and self.coupled_site


def find_blocks(terms: Terms, recentre: bool) -> list[Block]:
    """In order of depth. Non-centred effects count only with `recentre`."""
    usable = [term for term in terms.found if not _parents(terms, term)[_support(term)].any()]
    families: list[list[Term]] = []
    for term in filter(functools.partial(_has_unknown_scale, terms), usable):
        near = [each for each in families if np.isin(_support(term), _support(*each)).any()]
        families = [each for each in families if all(each is not other for other in near)]
        families.append([term, *(other for each in near for other in each)])
    blocks = []
    for family in families:
        support, own = _support(*family), {term.node for term in family}
        for term in usable:
            plain = term.node not in own and term.residual.taps.shape[1] == 1
            if plain and np.isin(_support(term), support).all():
                family.append(term)
        if block := _block(terms, family):
            blocks.append(block)
    if recentre:
        blocks += _non_centred(terms, usable, blocks)
    reads = [
        terms.coordinates(node for x in _affine_parts(terms, block) for node in x.scales | x.shifts)
        for block in blocks
    ]
    depths = _depths([[bool(mask[block.members].any()) for block in blocks] for mask in reads])
    ordered = (dataclasses.replace(block, depth=depth) for block, depth in zip(blocks, depths))
    return list(_merged(sorted(ordered, key=lambda block: block.depth)))


def scale_names(target: Target, terms: Terms, blocks: list[Block]) -> tuple[str, ...]:
    """The parameters that scale the blocks."""
    scales = [node for block in blocks for x in _affine_parts(terms, block) for node in x.scales]
    mask, names = terms.coordinates(scales), list[str]()
    pieces = np.split(mask, np.cumsum([np.prod(shape, dtype=int) for shape in target.free_shapes]))
    for leaf, piece in zip(target.leaves, pieces):
        if piece.all() or piece.sum() > FEW:
            names += [leaf.name] * bool(piece.size)
        elif piece.any():
            indices = np.argwhere(piece.reshape(leaf.shape))
            names += [element_name(leaf.name, tuple(index)) for index in indices]
    return tuple(names)


def _affine_parts(terms: Terms, block: Block) -> list[Residual | Effect]:
    return [*(x.residual for x in terms.found if x.node in block.terms), *block.effects]


def _support(*terms: Term) -> np.ndarray:
    coordinates = np.unique(np.concatenate([term.residual.taps.ravel() for term in terms]))
    return coordinates[coordinates >= 0]


def _parents(terms: Terms, term: Term) -> np.ndarray:
    return terms.coordinates(term.residual.scales | term.residual.shifts)


def _has_unknown_scale(terms: Terms, term: Term) -> bool:
    # One number's distance from the data is a likelihood, written with a sufficient statistic.
    observed = len(term.residual.taps) == 1 and terms.data & set(upstream(term.residual.shifts))
    return bool(term.residual.scales) and not observed


def _block(terms: Terms, family: list[Term]) -> Block | None:
    """None if no factorisation is affordable."""
    support, nodes = _support(*family), tuple(term.node for term in family)
    members, width = _groups(support, [term.residual.taps for term in family], terms.size)
    exact = not terms.coordinates([terms.graph.output], nodes)[support].any()
    scales = [each for term in family for each in term.residual.scales]
    rescaled = all(each.size == 1 for each in scales)
    narrow = width <= _WIDEST_BAND or len(members) <= FEW
    # A matrix in the likelihood couples what the prior does not.
    coupled = not narrow or terms.in_products[support].all()
    if rescaled and coupled and 1 < len(support) <= MOST_DENSE:
        scaled = tuple(
            term.node for term in family if term.residual.scales
        )  # the site has the rest
        return Block(support[:, None], "spectral", len(support) - 1, scaled, False)
    if narrow:
        return Block(members, "banded", width, nodes, exact)
    return Block(members, "dense", width, nodes, exact) if len(members) <= MOST_DENSE else None


def _non_centred(terms: Terms, usable: list[Term], centred: list[Block]) -> list[Block]:
    """Where a matrix couples the effects, the rest of their linear predictor joins the block."""
    fixed = [x for x in usable if not x.residual.scales and x.residual.taps.shape[1] == 1]
    free, standard = np.ones(terms.size, bool), np.zeros(terms.size, bool)
    for block in centred:
        free[block.members] = False
    for term in fixed:
        standard[_support(term)] = True
    effects, blocks = find_effects(terms, standard & free), []
    scaled = terms.coordinates(node for x in effects for node in (x.source, *x.scales))
    together = predictors(terms, [each for each in effects if each.coupled])
    # What is too large to be mapped together gets a second chance alone.
    alone = [([each], np.zeros_like(free)) for each in effects]
    for group, locations in [*together, *alone]:
        own = terms.coordinates(each.source for each in group) & free
        support = np.flatnonzero(own | (locations & free & ~scaled))
        nodes = tuple(term.node for term in fixed if own[_support(term)].any())
        if own.any() and (found := _block_of_effects(group, support, nodes)):
            touching = (each for each in effects if own[terms.selections[each.source]].any())
            blocks.append(dataclasses.replace(found, effects=tuple(touching)))
            free[support] = False
    return blocks


def _block_of_effects(
    group: list[Effect], support: np.ndarray, nodes: tuple[Node, ...]
) -> Block | None:
    """None if no factorisation is affordable."""
    if not group[0].coupled:
        return Block(support[None], "banded", 0, nodes, False)
    scales = group[0].scales
    rescaled = all(x.scales == scales for x in group) and all(x.size == 1 for x in scales)
    if not 1 < len(support) <= (MOST_DENSE if rescaled else _MOST_RIDGE):
        return None
    form: Literal["spectral", "ridge"] = "spectral" if rescaled else "ridge"
    return Block(support[:, None], form, len(support) - 1, nodes, False)


def _groups(support: np.ndarray, taps: list[np.ndarray], size: int) -> tuple[np.ndarray, int]:
    """The coordinates in groups that no term links, if those are of one size; and the bandwidth."""
    links = [np.where(x < 0, x.max(axis=1, keepdims=True), x) for x in taps if x.shape[1] > 1]
    links = [x[x[:, 0] >= 0] for x in links]
    if not links:
        return support[None], 0
    ends = np.hstack([np.reshape(np.broadcast_arrays(x[:, :1], x), (2, -1)) for x in links])
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (size, size))
    labels = csgraph.connected_components(graph, directed=False)[1][support]
    counts = np.unique_counts(labels).counts
    members = support[:, None]
    if len(set(counts)) == 1:
        members = support[np.argsort(labels, stable=True)].reshape(len(counts), -1).T
    rank = np.zeros(size, int)
    rank[members] = np.arange(len(members))[:, None]
    return members, max(int(np.ptp(rank[x], axis=1).max()) for x in links)


def _depths(reads: list[list[bool]]) -> list[int]:
    """`reads[i][j]` says that block i's prior reads block j. A circle is cut where it closes."""
    depths: dict[int, int] = {}

    def depth(block: int) -> int:
        if block not in depths:
            depths[block] = -1
            above = [depth(other) for other, read in enumerate(reads[block]) if read]
            depths[block] = 1 + max(above, default=-1)
        return depths[block]

    return [depth(block) for block in range(len(reads))]


def _merged(blocks: list[Block]) -> Iterator[Block]:
    """The uncoupled blocks of each depth become one, so that they compile once."""
    for depth in sorted({block.depth for block in blocks}):
        level = [block for block in blocks if block.depth == depth]
        yield from (block for block in level if block.width)
        if plain := [block for block in level if not block.width]:
            members = np.sort(np.concatenate([block.members.ravel() for block in plain]))[None]
            terms = tuple(dict.fromkeys(term for block in plain for term in block.terms))
            effects = tuple(dict.fromkeys(each for block in plain for each in block.effects))
            exact = all(block.exact for block in plain)
            yield Block(members, "banded", 0, terms, exact, depth, effects)
