"""Telling a parameter that is stuck from an entry that has nothing to explore.

A function of parameters that all move may be constant, as a correlation's diagonal is. So the
parameters are judged, and not what `keep` made of them.
"""

from collections.abc import Iterator

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float
from jaxmcmc.core.names import element_name, named_leaves
from jaxmcmc.diagnostics.arrays import constant
from jaxmcmc.diagnostics.batch import MIN_DRAWS
from jaxmcmc.results.problems.base import Flags, Problem


def constant_problems(draws: PyTree, position: PyTree, flags: Flags) -> Iterator[Problem]:
    """`position` is where the chains ended."""
    kept = {name: x for name, x in named_leaves(draws) if x.size and x.shape[1] >= MIN_DRAWS}
    if not kept:
        return
    if labels := _describe(flags.stuck or {}):
        yield Problem(
            "constant",
            f"{labels} is constant in every chain, although the density allows other values: the "
            "kernel cannot reach them. If it can only change together with other parameters, sum "
            "it out, propose a joint change with mc.MetropolisHastings, or use mc.Tempering().",
        )
    starts = dict(named_leaves(flags.start))
    unmoved = {}
    for name, last in named_leaves(position):
        if not is_float(last.dtype):
            continue
        # Real numbers that move do not end alike, unless they have an atom: the draws show that.
        same = constant((np.concatenate([last, starts[name]]) if starts else last)[:, None])
        if not same.any():
            continue
        if name in kept and kept[name].shape[2:] == same.shape:
            same &= constant(kept[name])
        if name in flags.cholesky:
            same &= np.tri(last.shape[-1], dtype=bool) & (np.arange(last.shape[-1]) > 0)[:, None]
        unmoved[name] = same
    if (reals := _describe(unmoved)) and any(constant(x).any() for x in jax.tree.leaves(kept)):
        yield Problem(
            "constant",
            f"{reals} is constant in every chain, so nothing shows that it was explored. Declare "
            "any parameter that must be whole as mc.constraints.integer, and check that its block "
            "can move it, and the precision.",
        )


def _describe(masks: dict[str, np.ndarray]) -> str:
    """The first element that a mask picks, and how many more there are."""
    picked = [(name, np.argwhere(mask)) for name, mask in masks.items() if mask.any()]
    if not picked:
        return ""
    name, indices = picked[0]
    others = sum(len(indices) for _, indices in picked) - 1
    return element_name(name, tuple(indices[0].tolist())) + f" (and {others} more)" * (others > 0)
