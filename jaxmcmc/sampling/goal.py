"""`until_ess`: how far to go, judged from the draws alone so that a key repeats it."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxmcmc.results.problems import Problem, scores
from jaxmcmc.results.result import Result

MOST_DRAWS = 10**6
"""For each chain."""


class Goal(NamedTuple):
    ess: float
    cap: int

    def wanted(self, result: Result, draws: int) -> tuple[int, Problem | None]:
        """The draws to have in all (`draws` to stop), and the problem if that falls short."""
        ess = np.concatenate([[], *(scores(x)[1] for x in jax.tree.leaves(result.draws) if x.size)])
        # More draws are no cure for a constant or a NaN, and `problems` reports those.
        lowest = ess[ess > 0].min() if np.any(ess > 0) else 0.0
        enough = lowest >= self.ess
        if enough and not any(problem.kind == "rhat" for problem in result.problems):
            return draws, None
        if draws >= self.cap:
            limit = "the cap" if self.cap == MOST_DRAWS else "the most that this run can hold"
            lack = "R-hat is too high" if enough else f"the lowest ESS is {lowest:.0f}"
            return draws, Problem(
                "until_ess",
                f"until_ess={self.ess:g} was not reached: after {draws:,} draws in each chain, "
                f"which is {limit}, {lack}. Use a better kernel, more chains or `thin`, or "
                "reparameterise.",
            )
        # A low ESS is a rough estimate, so look again before going all the way.
        growth = 1.5 if enough else min(max(1.1 * self.ess / max(lowest, 1), 1.2), 4)
        return min(self.cap, math.ceil(draws * growth)), None
