"""A few among many chains that sit in another mode, which R-hat averages away.

A chain may also spend a short run far out in a heavy tail. The density tells the two apart: from
a tail it rises all the way to the other chains, and from another mode it first dips.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float
from jaxmcmc.core.names import element_name, named_leaves
from jaxmcmc.diagnostics.arrays import as_float, map_variables
from jaxmcmc.results.problems.base import Problem, name_chains

MANY_CHAINS = 32
"""Among fewer, one outlying chain is enough to raise R-hat."""

_MAD_TO_SD = 1.4826
_QUARTER = 4  # draws read from each quarter of a chain
_CLIP = 3  # sds: a brief excursion counts for no more than this
_FAR = 6  # sds of the chains' means, which no chain among millions reaches by chance


def outlying(draws: PyTree) -> dict[str, np.ndarray]:
    """By leaf, a mask shaped (chain, ...) of the chains that stay away from the rest throughout."""
    found = {}
    for name, x in named_leaves(draws):
        if is_float(x.dtype) and x.size and x.shape[1] >= 8:
            spaced = np.linspace(0, x.shape[1] - 1, 4 * _QUARTER).round().astype(int)
            found[name] = map_variables(_stay_away, x[:, spaced])[0] > 0
    return {name: mask for name, mask in found.items() if mask.any()}


def _stay_away(block: np.ndarray) -> list[np.ndarray]:
    """For a block shaped (variable, chain, draw), in robust sds from the median."""

    def median(x: np.ndarray) -> np.ndarray:
        return np.partition(x, x.shape[1] // 2, axis=1)[:, x.shape[1] // 2, None]

    x = as_float(block)
    x = x - median(x[..., -1:])
    x /= _MAD_TO_SD * median(abs(x[..., -1:]))
    quarters = np.einsum("vcqd->qvc", x.clip(-_CLIP, _CLIP).reshape(*x.shape[:2], 4, -1), order="C")
    quarters /= _QUARTER
    means = quarters.mean(axis=0)
    spread = _MAD_TO_SD * median(abs(means - median(means)))
    throughout = (quarters * np.sign(means) > 1).all(axis=0)
    return [throughout & (abs(means) > np.minimum(_FAR * spread, _CLIP - 0.5))]


def outlier_problems(draws: PyTree, valley: Any) -> Iterator[Problem]:
    """`valley` says for each chain whether the density dips between it and the rest."""
    if not np.any(valley):
        return
    masks = {name: (mask.T & valley).T for name, mask in outlying(draws).items()}
    if not (masks := {name: mask for name, mask in masks.items() if mask.any()}):
        return
    chains = np.any([mask.reshape(len(valley), -1).any(axis=1) for mask in masks.values()], axis=0)
    name = max(masks, key=lambda name: masks[name].sum(axis=0).max())
    counts = masks[name].sum(axis=0)
    element = element_name(name, tuple(map(int, np.unravel_index(counts.argmax(), counts.shape))))
    yield Problem(
        "outliers",
        f"{name_chains(chains)} sat in another mode throughout, away from the other chains in "
        f"{element}. How many chains are in a mode says nothing of its mass, so estimates that "
        "pool them are wrong. Use mc.Tempering() or mc.smc, which weigh the modes.",
    )
