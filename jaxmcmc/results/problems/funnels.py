"""Naming the parameter behind a funnel that the sampler has not removed."""

import math
from typing import Any

import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float
from jaxmcmc.core.names import element_name, named_leaves

_CORRELATION = 0.7
_SPREAD = 2.0
"""In a funnel the log density follows the scale, and varies this much more than a normal's."""

_MOST_DRAWS, _MOST_CHAINS = 250, 8


def funnel_advice(draws: PyTree, lp: Any, removed: tuple[str, ...]) -> str | None:
    """From draws of the whole position. Only variation within chains counts, not modes."""
    leaves = [(name, x) for name, x in named_leaves(draws) if is_float(x.dtype) and x.size]
    size = sum(x[0, 0].size for _, x in leaves)
    if lp is None or size < 3 or lp.shape[1] < 20:
        return None
    some = np.s_[:_MOST_CHAINS, :: max(1, lp.shape[1] // _MOST_DRAWS)]
    with np.errstate(all="ignore"):
        if not lp[some].var() > _SPREAD * size / 2:
            return None
        heights = _standard_ranks(lp[some])
        best, name = 0.0, ""
        for leaf, x in leaves:
            correlations = np.tensordot(heights, _standard_ranks(x[some]), 2) / heights.size
            index = np.unravel_index(np.argmax(abs(correlations)), x.shape[2:])
            if abs(correlations[index]) > abs(best):
                best, name = correlations[index], element_name(leaf, tuple(map(int, index)))
    if abs(best) < _CORRELATION or name in removed or name.partition("[")[0] in removed:
        return None
    return (
        f"The density has a funnel: it narrows as {name} {'grows' if best > 0 else 'shrinks'}. "
        f"Give what {name} scales a normal, Student-t or Laplace prior, on the log or logit scale "
        "if need be and outside any scan, and the default sampler removes the funnel. Or write it "
        "non-centred, as location + scale * z, or integrate it out."
    )


def _standard_ranks(x: np.ndarray) -> np.ndarray:
    length = x.shape[1]
    ranks = np.argsort(np.argsort(x, axis=1, stable=True), axis=1) - (length - 1) / 2
    return ranks * (np.ptp(x, axis=1, keepdims=True) > 0) / math.sqrt((length**2 - 1) / 12)
