"""Problems of a run that jumps between modes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.names import named_leaves
from jaxmcmc.results.problems.base import Problem

_LEAST_SHARE, _ENOUGH = 0.05, 200
"""Of the changes of mode that independent draws would make; and a number that always suffices."""
_LEAST_DRAWS = 20
_TOLERANCE = 0.5
"""In standard deviations, between the sorted means of two modes that are copies."""


def mode_problems(
    draws: PyTree, visited: Any, weights: np.ndarray, full: bool
) -> Iterator[Problem]:
    """`visited` is each draw's mode, and `weights` are the fitted ones."""
    changes = np.count_nonzero(np.diff(visited, axis=1))
    expected = visited[:, 1:].size * (1 - np.sum(weights**2))
    if full:
        yield Problem(
            "jumps",
            f"The density has more than {len(weights)} modes, so the draws may miss some. If a "
            "parameter is periodic, confine it to one period with mc.constraints.interval. "
            "Otherwise use mc.Tempering(), or mc.Auto(search=False) to stay in one mode.",
        )
    elif expected > _LEAST_DRAWS and changes < min(_LEAST_SHARE * expected, _ENOUGH):
        yield Problem(
            "jumps",
            f"The density has several modes, and the chains changed mode only {changes:,} times, "
            "so their weights are unreliable. Use mc.Tempering() or mc.smc, which do not need "
            "the modes to be nearly normal, or take many more draws.",
        )
    if name := _permuted(draws, visited):
        yield Problem(
            "label_switching",
            f"The modes are copies of each other, with the elements of {name!r} in another order. "
            "The chains switch between them, so summaries of single elements mean little. Declare "
            f"{name!r} as mc.constraints.ordered, or stay in one copy with mc.Auto(search=False).",
        )


def _permuted(draws: PyTree, visited: Any) -> str | None:
    """The leaf that most tells the two commonest modes apart, if they differ only in order."""
    counts = np.bincount(visited.ravel(), minlength=2)
    pair = np.argsort(-counts)[:2]
    if counts[pair[1]] < max(_LEAST_DRAWS, counts[pair[0]] / 2):
        return None
    gaps = {}
    for name, x in named_leaves(draws):
        one, other = (x[visited == mode].reshape(counts[mode], -1) for mode in pair)
        sd = np.maximum(one.std(axis=0), other.std(axis=0)).max(initial=1e-300)
        means = np.stack([one.mean(axis=0), other.mean(axis=0)]) / sd
        if np.any(np.ptp(np.sort(means), axis=0) > _TOLERANCE):
            return None
        gaps[name] = np.ptp(means, axis=0).max(initial=0)
    widest = max(gaps, key=gaps.__getitem__, default=None)
    return widest if widest and gaps[widest] > 1 / _TOLERANCE else None
