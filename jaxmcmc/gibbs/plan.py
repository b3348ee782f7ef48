"""Choosing Gibbs blocks from what a density's trace proves. No data is read, so new data of the
same shape gets the same plan."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxmcmc import dist
from jaxmcmc.core.arrays import is_float
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import Part, Target
from jaxmcmc.core.transition import Transition
from jaxmcmc.gibbs.conditionals import Draw
from jaxmcmc.gibbs.conjugate import Conjugate, declared_support, proved_family
from jaxmcmc.gibbs.discrete import MOST_VALUES, Enumerate, IntegerWalk, count_values
from jaxmcmc.gibbs.marginal import by_kind, most_values, summed_out
from jaxmcmc.gibbs.proofs.proof import factors, prove
from jaxmcmc.gibbs.sweep import Gibbs
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.tracing.staging import traces_in

_FEW_VALUES = 32
_ENUMERATION_WORK = 2**24
_TABLE_NUMBERS = 2**24
_SMALL = 32
"""A normal block of this many elements is cheap to draw whole, or to move twice."""
_DENSE = 64
"""Past this, reading a precision matrix costs more gradients than the default sampler takes."""
_MOST_BLOCKS = 24
"""Each block compiles its own copy of the density."""
_MOST_LEAVES = 100
"""Each real leaf's proof reads the whole trace, which itself grows with the leaves."""

Leaves = tuple[int, ...]


class Block(NamedTuple):
    leaves: Leaves
    kernel: Kernel
    reason: str


class Planned(Gibbs):
    """A `Gibbs` that prints why each block was chosen."""

    reasons: tuple[str, ...] = static()
    cautions: tuple[str, ...] = static()
    summed: tuple[str, ...] = static()
    """The integer leaves that are summed out in place of the sweep, if it is the whole sampler."""

    def __init__(self, target: Target, blocks: list[Block], cautions: Iterable[str]) -> None:
        names = [_names(target, block.leaves) for block in blocks]
        super().__init__({n[0] if len(n) == 1 else n: b.kernel for n, b in zip(names, blocks)})
        vars(self).update(reasons=tuple(b.reason for b in blocks), cautions=tuple(cautions))
        vars(self)["summed"] = self._summable(target)

    def as_sampler(self, target: Target) -> tuple[Transition, Target]:
        # It may have been planned for another density.
        summed = self.summed and self._summable(target) and summed_out(target)
        return summed or (self, target)

    def _summable(self, target: Target) -> tuple[str, ...]:
        """All the integer leaves, if they are enumerated, and independent given the reals."""
        whole = tuple(by_kind(target)[1])
        labels, blocks = _block(target, whole), zip(self.labels, self.kernels)
        enumerated = {name for name, kernel in blocks if isinstance(kernel, Enumerate)}
        if (
            not whole
            or not enumerated.issuperset(_names(target, whole))
            or labels.size == target.size
        ):
            return ()
        # Unlike a sweep, a gradient holds the terms of all the values at once.
        numbers = most_values(target) * max(trace.largest for trace in traces_in(target))
        fits = numbers <= _TABLE_NUMBERS or (len(whole) == 1 and prove(labels).steps)
        return _names(target, whole) if fits and prove(labels).independent else ()

    def __repr__(self) -> str:
        kernels = [
            repr(k) if isinstance(k, Conjugate) else f"{type(k).__name__}()" for k in self.kernels
        ]
        first, second = (min(max(map(len, column)), 30) for column in (self.labels, kernels))
        rows = zip(self.labels, kernels, self.reasons)
        lines = [
            f"  {label:{first}}  {kernel:{second}}  {reason}" for label, kernel, reason in rows
        ]
        if not self.summed:
            return "\n".join(["Gibbs, in this order:", *lines, *self.cautions])
        head = (
            f"Summed out, and drawn exactly for each kept draw: {', '.join(self.summed)}\n"
            "The rest moves by Auto() on its marginal density.\n"
            "With sum_out=False, or inside another kernel, it is Gibbs, in this order:"
        )
        return "\n".join([head, *lines])


def make_plan(target: Target) -> Planned:
    target.require_density("plan")
    leaves = list(enumerate(target.leaves))
    reals = [i for i, leaf in leaves if is_float(leaf.dtype) and 0 not in leaf.shape]
    others = [_other_block(target, i) for i in sorted(set(range(len(leaves))) - set(reals))]
    if len(reals) > _MOST_LEAVES:
        reason = f"{len(reals):,} leaves are too many to examine; stack like ones into arrays"
        return Planned(target, [*others, Block(tuple(reals), Auto(), reason)], ())
    exact = list(_conjugate_blocks(target, reals))
    exact = exact if len(exact) <= _MOST_BLOCKS else []
    rest = tuple(i for i in reals if not any(i in block.leaves for block in exact))
    blocks = [*exact, *([_default_block(target, rest, exact)] if rest else [])]
    return Planned(target, [*others, *blocks], _cautions(target, blocks))


def _other_block(target: Target, index: int) -> Block:
    leaf, like = _block(target, (index,)), target.leaves[index]
    if 0 in like.shape:
        return Block((index,), Draw(lambda *_: np.zeros(like.shape, like.dtype)), "it is empty")
    count, independent = count_values(*leaf.moving_leaves[0]), prove(leaf).independent
    how = (
        "all at once, being independent"
        if independent
        else "one at a time, for want of a proof of independence"
    )
    how = f"; its {leaf.size:,} elements move {how}" if leaf.size > 1 else ""
    if count is None:
        return Block((index,), IntegerWalk(), f"an integer with no known range{how}")
    work = count * sum(trace.work for trace in traces_in(leaf)) * (1 if independent else leaf.size)
    work = count if prove(leaf).steps else work
    if count <= _FEW_VALUES or (count <= MOST_VALUES and work <= _ENUMERATION_WORK):
        return Block((index,), Enumerate(), f"an integer with {count:,} values{how}")
    return Block((index,), IntegerWalk(), f"an integer with too many values to try each{how}")


def _conjugate_blocks(target: Target, reals: list[int]) -> Iterator[Block]:
    families = {i: _family(target, (i,)) for i in reals}
    normals = [i for i in reals if families[i] in (dist.Normal, dist.MultivariateNormal)]
    for group in _normal_groups(target, normals):
        family = _family(target, group)
        if family is dist.Normal or (family and _block(target, group).size <= _DENSE):
            together = ", and its leaves may be strongly correlated" * (len(group) > 1)
            yield Block(group, Conjugate(family), f"the log density is quadratic in it{together}")
    for index, family in families.items():
        if family and index not in normals:
            reason = f"its conditional has the form of a {family.__name__}"
            yield Block((index,), Conjugate(family), reason.replace("a Inv", "an Inv"))


def _normal_groups(target: Target, normals: list[int]) -> list[Leaves]:
    """Joins the normal leaves that would mix slowly apart."""
    groups: dict[int, Leaves] = {index: (index,) for index in normals}

    def size(*leaves: int) -> int:
        return _block(target, leaves).size

    def is_dense(leaves: Leaves) -> bool:
        return len(leaves) > 1 or _family(target, leaves) is dist.MultivariateNormal

    # Effects that add up in a likelihood trade off against each other. The levels of a hierarchy,
    # which meet only in a prior, need not, so they are joined only where that costs little.
    links = [
        (term > max(size(a), size(b)), a, b)
        for leaves, term in factors(target).items()
        for a, b in itertools.pairwise(sorted(leaves.intersection(normals)))
    ]
    for confounded, a, b in sorted(links, reverse=True):
        joined = tuple(sorted({*groups[a], *groups[b]}))
        limit = _DENSE if is_dense(groups[a]) or is_dense(groups[b]) else _SMALL
        if confounded or size(*joined) <= limit:
            groups |= dict.fromkeys(joined, joined)
    return list(dict.fromkeys(groups.values()))


def _default_block(target: Target, rest: Leaves, exact: list[Block]) -> Block:
    """It also moves the small exact blocks that it meets, in case they are strongly correlated."""
    small = [b.leaves for b in exact if _block(target, b.leaves).size <= _SMALL]
    along = [i for leaves in small if _share_factor(target, leaves, rest) for i in leaves]
    reason = f"no cheap exact draw is proved for {_block(target, rest).label}"
    if along:
        reason += "; the others move too, in case of strong correlation"
    return Block((*rest, *along), Auto(), reason)


def _cautions(target: Target, blocks: list[Block]) -> Iterator[str]:
    pairs = [
        (a.leaves, b.leaves)
        for a, b in itertools.combinations(blocks, 2)
        if _share_factor(target, a.leaves, b.leaves)
        and not any({*a.leaves, *b.leaves} <= {*c.leaves} for c in blocks)
    ]
    if pairs:
        shown = "; ".join(
            " and ".join(",".join(_names(target, x)) for x in pair) for pair in pairs[:6]
        )
        yield (
            f"These share a term but move apart: {shown}{'; ...' * (len(pairs) > 6)}.\nIf any are "
            "strongly correlated, ESS will be low: move them together, in an mc.Auto() block."
        )


def _family(target: Target, leaves: Leaves) -> type | None:
    block = _block(target, leaves)
    return proved_family(block, declared_support(block))


def _share_factor(target: Target, some: Leaves, others: Leaves) -> bool:
    return any(term.intersection(some) and term.intersection(others) for term in factors(target))


def _names(target: Target, leaves: Leaves) -> tuple[str, ...]:
    return tuple(target.leaves[index].name for index in leaves)


def _block(target: Target, leaves: Leaves) -> Target:
    return target.replace(moving=Part.of(leaves))
