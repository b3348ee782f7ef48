"""Whether integers that never moved are settled by the data, or stuck.

They are stuck if the density is not much lower at some other value. Kernels change one integer at
a time, so the search is mainly for those that can only change together. What it finds is proof;
it cannot find everything.
"""

import math
from collections.abc import Callable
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

_SHARE, _VISITS = 0.01, 40
"""A value is plausible if it has this share of the mass, and was due this many visits."""
_STEPS = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1], [2, 2], [-2, -2]])
"""The changes to try on a pair. For binary labels they are all the same."""
_MOST_TRIALS = 128
"""Of each search. Every trial is a call of the density."""
_WIDTH = 8
"""At least this many trials run side by side."""


def probe_labels(job: Job, draws: PyTree, positions: PyTree, evaluate: Evaluate) -> dict[str, Any]:
    """`stuck` and `settled`, as `Flags` has them."""
    target, leaves = job.target, jax.tree.leaves(positions)
    indices = [i for i, x in enumerate(leaves) if not is_float(x.dtype) and x.size]
    if not indices or not (kept := dict(named_leaves(draws))):
        return {}
    xp, parts = namespace((job, leaves)), [leaves[i] for i in indices]
    blocks = dict(zip(job.kernel.reporter(target).blocks, job.kernel.innermost(target)))
    exact = {i for block in blocks.values() for i in _drawn_exactly(*block)}
    if len(indices) == 1 and exact:
        return {}

    names = [target.leaves[i].name for i in indices]
    fixed, seen = zip(*(_unmoved(x, kept.get(name)) for name, x in zip(names, parts)))
    some = xp.stack([mask.any() for mask in fixed])
    suspect = (some.sum() > 1) | (some & np.array([i not in exact for i in indices])).any()
    if xp is np and not suspect:
        return {}
    if target.density is None:  # so only a leaf in which nothing moves gives cause
        return {"stuck": {n: (m & m.all() & suspect)[0] for n, m in zip(names, seen)}}

    size = math.prod(next(iter(kept.values())).shape[:2])
    plausible = math.log(max(_SHARE, _VISITS / max(size, 1)))
    search = _Search(target, leaves, indices, join(list(fixed))[0] & suspect, evaluate, plausible)
    alone, together, allowed = search.pairs()
    # The library's own kernels do try single changes, so one that they never took is rare.
    tried = {
        i for k, b in blocks.values() if isinstance(k, IntegerKernel) for i in b.moving.indices
    }
    single = np.repeat([i in tried for i in indices], [x[0].size for x in parts])
    shown = join(list(seen))[0]
    stuck = (alone & shown & ~single) | ((together | search.groups()) & (shown | single))
    settled = dict(zip(indices, split((search.fixed & allowed & ~alone & ~stuck)[None], parts)))
    return {
        "stuck": {name: mask[0] for name, mask in zip(names, split(stuck[None], parts))},
        "settled": {
            label: join([settled[i] for i in block.moving.indices]).all()
            for label, (_, block) in blocks.items()
            if settled.keys() >= set(block.moving.indices)
        },
    }


def _drawn_exactly(kernel: Transition, block: Target) -> list[int]:
    """The integer leaves whose every joint value the kernel weighs, given the other leaves."""
    if not isinstance(kernel, Conditional | Enumerate):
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
        evaluate: Evaluate,
        plausible: float,
    ) -> None:
        self.target, self.leaves, self.indices, self.evaluate = target, leaves, indices, evaluate
        self.xp = xp = namespace(fixed)
        self.fixed, self.plausible = fixed, plausible
        self.rank, self.count = xp.where(fixed, fixed.cumsum() - 1, -1), fixed.sum()
        self.copies = -(-_WIDTH // len(leaves[0]))
        self.trial = np.arange(self.copies * len(leaves[0]))[:, None]
        values = join([leaves[i].astype(int) for i in indices])
        self.values = xp.tile(values, (self.copies, 1))

        def ends(i: int) -> Any:
            # An open end only needs to be beyond the reach of a step.
            x, (low, high) = leaves[i][0].astype(int), bounds_of(*target.moving_leaves[i])
            pair = x - 3 if low is None else low, x + 3 if high is None else high
            return xp.stack([xp.broadcast_to(xp.asarray(end).astype(int), x.shape) for end in pair])

        self.low, high = join([ends(i) for i in indices])
        self.span = high - self.low + 1
        self.lp = self._lp(self.values)

    def pairs(self) -> tuple[Any, Any, Any]:
        """Masks of the elements that can change alone, only with another, and at all.

        Neighbours are tried first, and then pairs ever farther apart.
        """
        xp, count, width = self.xp, _positive(self.count), len(self.trial)
        variants = xp.where((self.fixed & (self.span > 2)).any(), len(_STEPS), 1)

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
        if self.rank.size < 3:
            return False
        xp, units = self.xp, self.xp.minimum(self.count, _MOST_TRIALS)
        unit = (
            self.rank * units // _positive(self.count)
        )  # neighbours go together if there are many
        # Trials start from all of them, twice, and from each half, both upward and downward.
        kind, late = self.trial % 4, 2 * self.rank >= self.count
        chosen = self.fixed & ((kind < 2) | ((kind == 3) == late))
        start = self._shifted(xp.where(chosen, np.where(self.trial % 8 < 4, 1, -1), 0))

        def put_back(number: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            values, lp = carry
            turn = xp.where(kind % 2, units - 1 - number, number)
            fewer = xp.where(unit == turn, self.values, values)
            fewer_lp = self._lp(fewer)
            holds = (lp > -np.inf) & ~(fewer_lp - lp > self.plausible)
            return xp.where(holds, values, fewer), xp.where(holds, lp, fewer_lp)

        if xp is np and self.count < 3:
            return False
        values, lp = self._loop(units, put_back, (start, self._lp(start)))
        changed = values != self.values
        several = changed.sum(axis=1, keepdims=True) > 1
        return (changed & several & (lp - self.lp > self.plausible)).any(axis=0)

    def _shifted(self, steps: Any) -> Any:
        """The values plus `steps`, wrapped around within their bounds."""
        moved = self.low + (self.values - self.low + steps) % self.span
        return self.xp.where(steps == 0, self.values, moved)

    def _lp(self, values: Any) -> Any:
        """Shaped (trial, 1)."""
        parts, probes = [self.leaves[i] for i in self.indices], []
        for rows in self.xp.split(values, self.copies):
            new = dict(zip(self.indices, split(rows, parts)))
            probes.append([new.get(i, x).astype(x.dtype) for i, x in enumerate(self.leaves)])
        return self.evaluate(list(map(self.target.whole.gather, probes))).reshape(-1, 1)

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
