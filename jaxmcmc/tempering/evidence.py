"""The evidence that the stages of `smc` gather, and its error."""

from typing import Any

import numpy as np

from jaxmcmc.core.arrays import namespace
from jaxmcmc.core.struct import Struct
from jaxmcmc.importance.weights import normalise
from jaxmcmc.modes.bridge import by_family


class PathEvidence(Struct):
    """A family is the descendants of one draw of the proposal. Families are nearly independent."""

    log_ratio: Any
    ideal_variance: Any
    """If every stage's particles were independent."""
    families: Any
    """Each particle's."""
    influences: Any
    """How much each family has added to the estimate, beyond its share."""
    behind: Any
    """How far the particles are beyond the beta that `log_ratio` has reached."""

    @classmethod
    def empty(cls, numbers: Any, zero: Any) -> PathEvidence:
        return cls(zero, zero, numbers, np.full(len(numbers), zero), zero)

    def after(self, log_ratios: Any, gap: Any, picks: Any) -> PathEvidence:
        """With one more population, whose `picks` go on to a beta that is higher by `gap`.

        It answers for half of the gap on either side: a geometric bridge, which is more precise
        than all of the gap ahead. The last population has a gap of 0.
        """
        xp = namespace(log_ratios)
        (ahead, rise), (behind, fall) = (
            normalise(xp.where(step != 0, step * log_ratios, 0)) for step in (gap / 2, -self.behind)
        )
        excess = ahead / ahead.sum() - behind / behind.sum()
        return PathEvidence(
            self.log_ratio + rise - fall,
            self.ideal_variance + (excess**2).sum(),
            xp.asarray(self.families)[picks],
            self.influences + by_family(excess, self.families),
            gap / 2,
        )

    @property
    def variance(self) -> Any:
        """The families' spread allows for poor mixing, but is too low once few are left."""
        return namespace(self).maximum(self.ideal_variance, (self.influences**2).sum())
