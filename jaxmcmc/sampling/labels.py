"""Whether integers that never moved are settled by the data, or stuck.

They are stuck if the density is not much lower at some other value. Kernels change one integer at
a time, so the search is mainly for those that can only change together. What it finds is proof;
it cannot find everything.
"""

import math
from collections.abc import Callable, Container
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float, is_traced, namespace
from jaxmcmc.core.names import named_leaves
from jaxmcmc.core.target import Target
from jaxmcmc.core.transition import Transition
from jaxmcmc.engine.job import Job
from jaxmcmc.gibbs.conditionals import Conditional
from jaxmcmc.gibbs.discrete import Enumerate, IntegerKernel, bounds_of, each_leaf
from jaxmcmc.gibbs.proofs.proof import prove
from jaxmcmc.sampling.probes import Evaluate, join, split

type LogDensity = Callable[[list[list[Any]]], Any]
"""An `Evaluate` for positions that are given as their leaves."""

_SHARE, _VISITS = 0.01, 40
"""A value is plausible if it has this share of the mass, and was due this many visits."""
_STEPS = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1], [2, 2], [-2, -2]])
"""The changes to try on a pair. For binary labels they are all the same."""
_MOST_TRIALS = 128
"""Of each search. Every trial is a call of the density."""
_WIDTH = 4
"""At least this many trials run side by side."""
_MOST_REALS = 12
"""In a Laplace approximation, of which each takes four calls of the density."""


def probe_labels(job: Job, draws: PyTree, positions: PyTree, evaluate: Evaluate) -> dict[str, Any]:
    """`stuck` and `settled`, as `Flags` has them."""
    target, leaves = job.target, jax.tree.leaves(positions)
    indices = [i for i, x in enumerate(leaves) if not is_float(x.dtype) and x.size]
    if not indices or not (kept := dict(named_leaves(draws))):
        return {}
    xp, parts = namespace((job, leaves)), [leaves[i] for i in indices]
    blocks = dict(zip(job.kernel.reporter(target).blocks, job.kernel.innermost(target)))
    names = [target.leaves[i].name for i in indices]
    unmoved = [_unmoved(x, kept.get(name)) for name, x in zip(names, parts)]
    fixed, shown = (join(list(masks))[0] for masks in zip(*unmoved))

    def in_leaves(chosen: Container[int]) -> np.ndarray:
        return np.repeat([i in chosen for i in indices], [x[0].size for x in parts])

    def by_leaf(mask: Any) -> list[Any]:
        return [each[0] for each in split(mask[None], parts)]

    def lp(probes: list[list[Any]]) -> Any:
        return evaluate(list(map(target.whole.gather, probes)))

    # A leaf that is drawn exactly can be held only by another leaf.
    exact = in_leaves({i for block in blocks.values() for i in _drawn_exactly(*block)})
    suspect = (sum(mask.any() for mask, _ in unmoved) > 1) | (fixed & ~exact).any()
    if target.density is None:  # so only a leaf in which nothing moves gives cause
        return {"stuck": {n: mask & mask.all() & suspect for n, mask in zip(names, by_leaf(shown))}}

    size = math.prod(next(iter(kept.values())).shape[:2])
    plausible = math.log(max(_SHARE, _VISITS / max(size, 1)))
    stuck, settled = xp.zeros((2, len(fixed)), bool)
    if suspect if xp is np else len(indices) > 1 or not exact.all():
        search = _Search(target, leaves, indices, fixed & suspect, lp, plausible)
        alone, together, allowed = search.pairs()
        # The library's own kernels try every single change, and no joint one.
        own = (b.moving.indices for k, b in blocks.values() if isinstance(k, IntegerKernel))
        singly = in_leaves({i for each in own for i in each})
        stuck = (alone & shown & ~singly) | ((together | search.groups()) & (shown | singly))
        settled = fixed & allowed & ~alone
    lone = {i: mask for i, mask in zip(indices, by_leaf(shown)) if mask.size == 1}
    if lone and (xp is not np or any(lone.values())):
        stuck |= shown & in_leaves(lone) & (_other_mass(target, leaves, lone, lp) > plausible).any()
    sure = dict(zip(indices, by_leaf(settled & ~stuck)))
    return {
        "stuck": dict(zip(names, by_leaf(stuck))),
        "settled": {
            label: xp.stack([sure[i].all() for i in block.moving.indices]).all()
            for label, (_, block) in blocks.items()
            if sure.keys() >= set(block.moving.indices)
        },
    }


def _other_mass(target: Target, leaves: list[Any], chosen: dict[int, Any], lp: LogDensity) -> Any:
    """For each chain, the log mass with the chosen scalars one step away, relative to its own.

    Real parameters that have adapted to an integer may be what holds it, as with the indicator of
    a model. So they are integrated out, by one Newton step and a diagonal Laplace approximation.
    """
    xp, reals = namespace(leaves), {i: x for i, x in enumerate(leaves) if is_float(x.dtype)}
    if not 0 < sum(x[0].size for x in reals.values()) <= _MOST_REALS:
        return np.array(-np.inf)
    x, other = join(list(reals.values())), list(leaves)
    for i, mask in chosen.items():
        sign = np.where(np.arange(len(x)) % 2, -1, 1).reshape(leaves[i].shape)
        other[i] = _stepped(leaves[i].astype(int), sign * mask, *_range(target, leaves, i))

    def at(points: list[Any], integers: list[Any]) -> list[list[Any]]:
        moved = [dict(zip(reals, split(point, list(reals.values())))) for point in points]
        return [
            [new.get(i, k).astype(leaves[i].dtype) for i, k in enumerate(integers)] for new in moved
        ]

    h = xp.maximum(x.std(axis=0) / 4, abs(x) / 100)
    around = [
        x,
        *(x + sign * h * unit for sign in (1, -1) for unit in np.eye(x.shape[1], dtype=bool)),
    ]
    with np.errstate(all="ignore"):
        lps = lp(at(around, leaves) + at(around, other)).reshape(2, -1, len(x)).mT
        here, up, down = xp.split(lps, [1, 1 + x.shape[1]], axis=-1)
        slope, curvature = (up - down) / 2, 2 * here - up - down
        usable = ((curvature > 0) & (curvature < np.inf)).all(axis=0)
        peaks = x + xp.where(usable, h * slope / curvature, 0)
        height = xp.fmax(lp(at([peaks[0]], leaves) + at([peaks[1]], other)), here[..., 0])
        mass = height - xp.where(usable, xp.log(curvature), 0).sum(axis=-1) / 2
        changed = join([other[i] != leaves[i] for i in chosen]).any(axis=1)
        return xp.where(changed, mass[1] - mass[0], -np.inf)


def _range(target: Target, leaves: list[Any], i: int) -> Any:
    """A leaf's two bounds, stacked. An open end only needs to be beyond the reach of a step."""
    xp, x = namespace((target, leaves)), leaves[i][0].astype(int)
    low, high = bounds_of(*target.moving_leaves[i])
    ends = x - 3 if low is None else low, x + 3 if high is None else high
    return xp.stack([xp.broadcast_to(xp.asarray(end).astype(int), x.shape) for end in ends])


def _stepped(values: Any, steps: Any, low: Any, high: Any) -> Any:
    """Wrapped around within the bounds."""
    moved = low + (values - low + steps) % (high - low + 1)
    return namespace(moved).where(steps == 0, values, moved)


def _drawn_exactly(kernel: Transition, block: Target) -> list[int]:
    """The integer leaves whose every joint value the kernel weighs, given the other leaves."""
    if not isinstance(kernel, Conditional | Enumerate) and not kernel.marginal:
        return []
    leaves = [leaf for leaf in each_leaf(block) if not is_float(leaf.template.dtype)]
    return [
        leaf.moving.indices[0]
        for leaf in leaves
        if isinstance(kernel, Conditional) or leaf.size == 1 or prove(leaf).independent
    ]


def _unmoved(last: Any, draws: Any) -> tuple[Any, Any]:
    """The elements that may never have moved, and those that the draws show not to have.

    `keep` may have left out the leaf, and then only the chains' last values can be compared.
    """
    same = (last == last[:1]).all(axis=0, keepdims=True)
    if draws is None or draws.shape[2:] != last.shape[1:] or draws.dtype != last.dtype:
        return same, same & False
    if is_traced(same) or same.any():
        same &= (draws == draws[:1, :1]).all(axis=(0, 1))
    return same, same & (draws[:1, :1] == last[0]).all(axis=(0, 1))


class _Search:
    """Trials side by side, each from a chain's last position. Arrays are (trial, integer)."""

    def __init__(
        self,
        target: Target,
        leaves: list[Any],
        indices: list[int],
        fixed: Any,
        evaluate: LogDensity,
        plausible: float,
    ) -> None:
        self.leaves, self.indices, self.evaluate = leaves, indices, evaluate
        self.xp = xp = namespace(fixed)
        self.fixed, self.plausible = fixed, plausible
        self.rank, self.count = xp.where(fixed, fixed.cumsum() - 1, -1), fixed.sum()
        self.copies = -(-_WIDTH // len(leaves[0]))
        self.trial = np.arange(self.copies * len(leaves[0]))[:, None]
        values = join([leaves[i].astype(int) for i in indices])
        self.values = xp.tile(values, (self.copies, 1))
        self.low, self.high = join([_range(target, leaves, i) for i in indices])
        self.lp = self._lp(self.values)

    def pairs(self) -> tuple[Any, Any, Any]:
        """Masks of the elements that can change alone, only with another, and at all.

        Neighbours are tried first, and then pairs ever farther apart.
        """
        xp, count, width = self.xp, _positive(self.count), len(self.trial)
        variants = xp.where((self.fixed & (self.high - self.low > 1)).any(), len(_STEPS), 1)

        def attempt(number: Any, found: Any) -> Any:
            rest, first = divmod(number * width + self.trial, count)
            distance, variant = divmod(rest, variants)
            steps = xp.asarray(_STEPS)[variant]
            a = xp.where(self.rank == first, steps[..., 0], 0)
            b = xp.where(self.rank == (first + distance + 1) % count, steps[..., 1], 0) * (a == 0)
            changed = self._shifted(a) != self.values
            gain_a, gain_b, gain = (self._lp(self._shifted(s)) - self.lp for s in (a, b, a + b))
            joint = (gain > self.plausible) & ~(xp.fmax(gain_a, gain_b) > self.plausible)
            masks = changed & (gain_a > self.plausible), (a + b != 0) & joint
            return found | xp.stack([*masks, changed & (gain_a > -np.inf)]).any(axis=1)

        trials = xp.minimum(self.count * variants * _positive(self.count // 2), _MOST_TRIALS)
        return tuple(self._loop(-(-trials // width), attempt, xp.zeros((3, self.rank.size), bool)))

    def groups(self) -> Any:
        """A mask of the elements that can change in larger groups.

        Many are changed at once, and each is then put back unless that costs dearly. Those that
        the data settle return, and those that hold one another stay.
        """
        if (self.count if self.xp is np else self.rank.size) < 3:
            return False
        xp, units = self.xp, self.xp.minimum(self.count, _MOST_TRIALS)
        unit = (
            self.rank * units // _positive(self.count)
        )  # neighbours go together if there are many
        # Trials start from all of them, twice, and from each half, upward and downward in turn.
        kind, late = self.trial % 4, 2 * self.rank >= self.count
        chosen = self.fixed & ((kind < 2) | ((kind == 3) == late))
        start = self._shifted(xp.where(chosen, np.where(kind % 2, -1, 1), 0))

        def put_back(number: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            values, lp = carry
            turn = xp.where(kind % 2, units - 1 - number, number)
            fewer = xp.where(unit == turn, self.values, values)
            fewer_lp = self._lp(fewer)
            holds = (lp > -np.inf) & ~(fewer_lp - lp > self.plausible)
            return xp.where(holds, values, fewer), xp.where(holds, lp, fewer_lp)

        values, lp = self._loop(units, put_back, (start, self._lp(start)))
        changed = values != self.values
        several = changed.sum(axis=1, keepdims=True) > 1
        return (changed & several & (lp - self.lp > self.plausible)).any(axis=0)

    def _shifted(self, steps: Any) -> Any:
        return _stepped(self.values, steps, self.low, self.high)

    def _lp(self, values: Any) -> Any:
        """Shaped (trial, 1)."""
        parts, probes = [self.leaves[i] for i in self.indices], []
        for rows in self.xp.split(values, self.copies):
            new = dict(zip(self.indices, split(rows, parts)))
            probes.append([new.get(i, x).astype(x.dtype) for i, x in enumerate(self.leaves)])
        return self.evaluate(probes).reshape(-1, 1)

    def _loop[T](self, count: Any, body: Callable[[Any, T], T], carry: T) -> T:
        if self.xp is not np:
            return jax.lax.fori_loop(0 * count, count, body, carry)
        with np.errstate(invalid="ignore"):
            for number in range(count):
                carry = body(number, carry)
        return carry


def _positive(count: Any) -> Any:
    """At least 1, to divide by."""
    return namespace(count).maximum(count, 1)
