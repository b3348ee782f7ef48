"""Questions put to the density where the chains ended.

On the host they use NumPy alone, so they compile nothing, and are asked only if a chain gives
cause. Under a trace they are always asked, in one batch.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.constraints import CorrelationCholesky, Covariance, Simplex
from jaxmcmc.core.arrays import PyTree, is_float, namespace
from jaxmcmc.core.target import Target, nudged
from jaxmcmc.results.problems.base import FAR
from jaxmcmc.sampling.edges import edges_of

type Evaluate = Callable[[list[PyTree]], Any]
"""The log densities, shaped (probe, chain), of a list of positions with a chain axis each."""

_SLACK = 1e-3  # a log mass that falls by less than this is level
_DIP = 0.5  # a fall of the log density that makes a valley
_ALONG = (0.15, 0.35, 0.5, 0.7, 1)  # on the way from a chain to the others


class Question(NamedTuple):
    probes: list[list[Any]]
    """Positions, each as its leaves."""
    answer: Callable[[Any, Any], Any]
    """For each chain, from the log density at its own position, and at the probes."""


def probe(target: Target, positions: PyTree, evaluate: Evaluate, valleys: bool) -> dict[str, Any]:
    """The answers, by their names in `Flags`."""
    leaves = jax.tree.leaves(positions)
    with np.errstate(all="ignore"):
        questions = {
            "rounding": _rounding(leaves),
            "escaped": _escape(target, leaves),
            "edge": _edge(target, leaves),
            "valley": _valley(target, leaves) if valleys else None,
        }
        asked = {name: question for name, question in questions.items() if question}
        probes = [leaves, *(each for question in asked.values() for each in question.probes)]
        lps, answers, first = evaluate(list(map(target.whole.gather, probes))), {}, 1
        for name, (probes, answer) in asked.items():
            answers[name] = answer(lps[0], lps[first : first + len(probes)])
            first += len(probes)
    return answers


def _rounding(leaves: list[Any]) -> Question:
    """The noise in the log density, from positions a few floats away."""

    def answer(lp: Any, nearby: Any) -> Any:
        xp, change = namespace(lp), abs(nearby - lp)
        return xp.where(xp.isfinite(change), change, 0).max(0) + np.finfo(lp.dtype).eps * abs(lp)

    return Question([nudged(leaves, 1), nudged(leaves, 3)], answer)


def _stretch(dtype: np.dtype) -> float:
    """A factor that takes any proper density into its tail, and whose square cannot overflow."""
    return float(np.finfo(dtype).max) ** 0.2


def _escape(target: Target, leaves: list[Any]) -> Question | None:
    """Whether a chain is far out, where a proper density would fall faster than 1/x."""
    xp, stretch = namespace(leaves), _stretch(target.dtype)
    if not (reals := [x for x in leaves if is_float(x.dtype)]):
        return None
    escaped = (abs(join(reals)) > FAR).any(axis=1)
    if xp is np and not escaped.any():
        return None
    limit = np.finfo(target.dtype).max / (2 * stretch)

    def farther(x: Any) -> Any:
        return xp.where(abs(x) > FAR, xp.clip(x, -limit, limit) * stretch, x)

    probes = [[farther(x) if is_float(x.dtype) else x for x in leaves]]
    return Question(probes, lambda lp, far: escaped & (far[0] - lp > -math.log(stretch) - _SLACK))


def _edge(target: Target, leaves: list[Any]) -> Question | None:
    """The leaf, or -1, at whose edge the mass does not fall as a chain's gap to it shrinks.

    The mass within a gap g is about p(g) g ** power. It is tried for the gap that is most nearly
    closed, and for all small gaps at once, since only a corner may be improper.
    """
    xp, info = namespace(leaves), np.finfo(target.dtype)
    found = {i: edges_of(*each) for i, each in enumerate(zip(target.constraints, leaves))}
    if not (edges := {i: each for i, each in found.items() if each and each.gap.size}):
        return None
    gaps = [each.gap for each in edges.values()]
    gap = join(gaps)
    near = gap < info.eps**0.25  # true of most places where a flat log gap can wander
    if xp is np and not near.any():
        return None
    grain = join([xp.broadcast_to(each.grain, each.gap.shape) for each in edges.values()])
    power = join([xp.broadcast_to(each.power, each.gap.shape) for each in edges.values()])
    owner = np.repeat(list(edges), [math.prod(each.shape[1:]) for each in gaps])
    floor = xp.maximum(8 * grain, info.tiny / info.eps)  # the least gap that floats resolve
    deepest = xp.argmax(xp.where(near, xp.log(gap) / xp.log(floor), 0), axis=1)
    single = near & (np.arange(len(owner)) == deepest[:, None])
    # A gap at its floor would leave the others no room to shrink.
    corner = near & (gap > 1e3 * floor)

    def with_gaps(new: Any) -> list[Any]:
        moved = {i: edges[i].move(part) for i, part in zip(edges, split(new, gaps))}
        return [moved.get(i, x).astype(x.dtype) for i, x in enumerate(leaves)]

    probes, needed = [], []
    for chosen in single, corner:
        wide = xp.where(chosen, xp.maximum(gap, 8 * floor), gap)
        ratio = xp.where(chosen, floor / wide, 0).max(axis=1, keepdims=True)
        ratio = xp.maximum(ratio, 1 / _stretch(target.dtype))
        narrow = xp.where(chosen, wide * ratio, gap)
        probes += [with_gaps(wide), with_gaps(narrow)]
        rise = xp.where(chosen, -power * xp.log(ratio) - grain / narrow, 0).sum(axis=1)
        needed.append(xp.where(chosen.any(axis=1), rise - _SLACK, np.inf))

    def answer(_: Any, lps: Any) -> Any:
        rise = lps[1::2] - lps[::2] + 4 * info.eps * abs(lps[::2])
        level = (xp.isfinite(rise) & (rise > xp.stack(needed))).any(axis=0)
        return xp.where(level, xp.asarray(owner)[deepest], -1)

    return Question(probes, answer)


def _valley(target: Target, leaves: list[Any]) -> Question | None:
    """Whether the density dips on a straight line from a chain to the middle of all chains.

    One line moves every coordinate. In many dimensions their gains can hide a dip, so another
    moves only those that stand out most.
    """
    xp, constraints = namespace(leaves), target.constraints
    # The Cholesky factors of correlation matrices are not a convex set.
    movable = {
        i: x
        for i, x in enumerate(leaves)
        if is_float(x.dtype) and x.size and not isinstance(constraints[i], CorrelationCholesky)
    }
    if not movable:
        return None
    parts = list(movable.values())
    offset = xp.median(join(parts), axis=0) - join(parts)
    distance = xp.nan_to_num(abs(offset) / xp.median(abs(offset), axis=0))
    prominent = distance >= 0.7 * distance.max(axis=1, keepdims=True)
    everything, few = {}, {}
    for (i, x), step, mask in zip(movable.items(), split(offset, parts), split(prominent, parts)):
        if isinstance(constraints[i], Simplex | Covariance):  # which a median may not meet
            step = x.mean(axis=0) - x
        event = tuple(range(x.ndim - constraints[i].event_axes, x.ndim))
        everything[i], few[i] = step, xp.where(mask.any(axis=event, keepdims=True), step, 0)
    probes = [
        [x + share * steps[i] if i in steps else x for i, x in enumerate(leaves)]
        for steps in (everything, few)
        for share in _ALONG
    ]

    def answer(lp: Any, lps: Any) -> Any:
        lines = xp.where(xp.isnan(lps), -np.inf, lps).reshape(2, len(_ALONG), -1)
        before = xp.maximum(lp, xp.maximum.accumulate(lines, axis=1))
        return (lines < xp.minimum(before, lines[:, -1:]) - _DIP).any(axis=(0, 1))

    return Question(probes, answer)


def join(leaves: list[Any]) -> Any:
    """Shaped (chain, element)."""
    return namespace(leaves).concatenate([x.reshape(len(x), -1) for x in leaves], axis=1)


def split(joined: Any, like: list[Any]) -> list[Any]:
    ends = np.cumsum([math.prod(x.shape[1:]) for x in like])
    pieces = namespace(joined).split(joined, ends[:-1], axis=1)
    return [piece.reshape(len(joined), *x.shape[1:]) for piece, x in zip(pieces, like)]
