"""Problems that R-hat and the effective sample size show."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.names import element_name, named_leaves
from jaxmcmc.diagnostics import convergence, nested_rhat
from jaxmcmc.diagnostics.arrays import constant
from jaxmcmc.results.problems.base import Problem

MORE_DRAWS = "Take more draws (`thin` saves memory), or reparameterise."
_SEVERAL_MODES = " If the chains sit in separate modes, use mc.Tempering()."
_MOST_DRAWS = 2**21
_SHORT = 1000


def mixing_problems(
    draws: PyTree, superchains: int = 0, advice: str = MORE_DRAWS, explained: bool = False
) -> Iterator[Problem]:
    """If `superchains` is not 0, chains whose numbers are equal modulo it began at one point.

    `explained` says that the `advice` names the cause, so that no other is guessed at.
    """
    leaves = [(name, _thinned(x)) for name, x in named_leaves(draws) if x.size]
    if not leaves:
        return
    chains, length = leaves[0][1].shape[:2]
    apart = superchains == chains and length >= 4
    nested = length < _SHORT and (apart or 0 < 4 * superchains <= chains)
    if length < 4 and not nested:
        yield Problem("ess", "R-hat and ESS need at least 4 draws in each chain. Take more draws.")
        return
    ends = np.cumsum([x[0, 0].size for _, x in leaves])

    def worst(bad: np.ndarray, index: Any) -> str:
        which = int(np.searchsorted(ends, index, side="right"))
        name, x = leaves[which]
        element = np.unravel_index(index - ends[which] + x[0, 0].size, x.shape[2:])
        others = int(np.sum(bad)) - 1
        return element_name(name, tuple(map(int, element))) + f" (and {others} more)" * (others > 0)

    def disagreement(name: str, rhat: np.ndarray, limit: float) -> Iterator[Problem]:
        if np.any(high := rhat > limit):
            yield Problem(
                "rhat",
                f"Poor mixing: {name} is {rhat.max():.3f} for {worst(high, np.argmax(rhat))}, and "
                f"should be under {limit:.3g}. The chains, or their halves, disagree. "
                + advice
                + _SEVERAL_MODES * bool(rhat.max() > 1.1 and chains > 1 and not explained),
            )

    disagreements: list[Problem] = []
    if nested:
        each = [_across_time(x) if apart else _across_chains(x, superchains) for _, x in leaves]
        rhat, limit = np.concatenate([np.ravel(rhat) for rhat, _ in each]), each[0][1]
        varies = ~np.concatenate([np.ravel(constant(x)) for _, x in leaves]) & (rhat < np.inf)
        disagreements += disagreement("nested R-hat", np.where(varies, rhat, 1), limit)
    if length < 4:
        yield from disagreements
        return

    rhat, ess = np.concatenate([scores(x) for _, x in leaves], axis=1)
    if np.any(broken := np.isnan(ess)):
        yield Problem(
            "not_finite",
            f"Some draws of {worst(broken, np.argmax(broken))} are NaN or infinite. Look for an "
            "overflow in the density or in `keep`.",
        )
    rhat, ess = np.where(broken, 1, rhat), np.where(broken, np.inf, ess)
    # The largest of many R-hats is higher by chance alone, and so is that of short chains.
    limit = 1.01 + 0.005 * math.log10(len(rhat))
    limit = math.sqrt(limit**2 + 20 / length) if nested else limit
    disagreements = disagreements or list(
        disagreement("R-hat", np.nan_to_num(rhat, nan=np.inf, posinf=np.inf), limit)
    )
    yield from disagreements
    if np.any(low := ess < (enough := min(400, 100 * chains))):
        message = (
            f"Poor mixing: the effective sample size (ESS) is {ess.min():.0f} for "
            f"{worst(low, np.argmin(ess))}, and should be at least {enough}."
        )
        yield Problem("ess", message if disagreements else f"{message} {advice}")


def _across_chains(x: np.ndarray, superchains: int) -> tuple[np.ndarray, float]:
    """Nested R-hat, and its limit."""
    members, length = len(x) // superchains, x.shape[1]
    labels = np.arange(members * superchains) % superchains
    limit = math.sqrt(1.02 + 3 / (members * max(1, length / 10)))
    return nested_rhat(x[: len(labels)], labels), limit


def _across_time(x: np.ndarray) -> tuple[np.ndarray, float]:
    """The same for chains that share no start: an early and a late draw of one form a superchain.

    If the chains forget where they were, the two are independent, and its square is 1.5.
    """
    length, third = x.shape[1], x.shape[1] // 3
    pairs = np.stack([x[:, :third], x[:, -third:]], axis=2).reshape(-1, 1, *x.shape[2:])
    limit = math.sqrt(1.52 + 5 / math.sqrt(len(x) * max(1, length / 15)))
    return nested_rhat(pairs, len(pairs) // 2), limit


def _thinned(x: np.ndarray) -> np.ndarray:
    """Ranking a variable takes several copies of it. Millions of draws settle the matter."""
    stride = min(-(-x.shape[0] * x.shape[1] // _MOST_DRAWS), x.shape[1] // _SHORT)
    return x[:, :: max(1, stride)]


def scores(x: np.ndarray) -> np.ndarray:
    """Each element's R-hat and lowest ESS. A constant passes: `constant_problems` judges it."""
    rhat, bulk, tail = convergence(x)
    # A discrete variable's tail quantile may be its only value there, which leaves no tail ESS.
    ess, fixed = np.where(tail > 0, np.minimum(bulk, tail), bulk), constant(x)
    return np.stack([np.where(fixed, 1, rhat).ravel(), np.where(fixed, np.inf, ess).ravel()])
