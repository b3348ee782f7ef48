"""Step-size adaptation, from the feedback of all the chains in a round."""

import math
from typing import Any

from jaxmcmc.core.arrays import namespace
from jaxmcmc.core.struct import Struct
from jaxmcmc.hmc.trajectory import REFINEMENT
from jaxmcmc.hmc.tuning import Feedback
from jaxmcmc.hmc.warmup.settings import SETTINGS


class StepSizeAdaptation(Struct):
    rejection: Any
    """The share of trajectories that the step size aims to lose."""
    lost: Any
    """The share that it did lose in the last round."""
    passing: Any
    """The share of trajectories that no wall or jump stops."""
    shortening: Any
    """The factor by which walls and jumps shorten the trajectories."""
    refined: Any
    cost: Any
    """Refinements, and evaluations of the density, for each trajectory of the last round."""
    dearest: Any
    """The highest recent cost. It fades slowly, since a chain is seldom where steps are small."""
    independent: Any
    independent_accepted: Any
    """Recent independence proposals."""
    steady: Any
    """Whether the last round changed the step size and the shortening only a little."""

    @classmethod
    def initial(cls, rejection: Any) -> StepSizeAdaptation:
        one = namespace(rejection).ones_like(rejection)
        return cls(rejection, rejection, one, one, one, one, one, 0 * one, 0 * one, one < 0)

    def update(self, step_size: Any, by_chain: Any, rounds: Any) -> tuple[Any, Any]:
        """The next adaptation and step size: a Robbins-Monro step on the log rejection rate."""
        xp, each, totals = (
            namespace(by_chain),
            Feedback(*by_chain.T),
            Feedback(*by_chain.sum(axis=0)),
        )
        count = totals.trajectories
        # A chain in a funnel's neck has refinement to serve it. Steps that suited it would slow
        # all the others, long after it had left.
        depth = totals.refinements / count + SETTINGS.deep
        usual = Feedback(
            *(by_chain * (each.refinements <= depth * each.trajectories)[:, None]).sum(axis=0)
        )
        # Even on a Gaussian a few trajectories are unstable. More foretell divergences.
        routine = 2 + count * (0.01 + 2 * self.rejection**2)
        diverged = ((totals.diverging > 0) | (totals.unstable > routine)) & (
            rounds >= SETTINGS.young
        )
        floor = xp.minimum(self.rejection, SETTINGS.least_rejection)
        stricter = xp.maximum(SETTINGS.stricter * self.rejection, floor)
        rejection = xp.where(diverged, stricter, self.rejection)

        # Small rejection rates grow with the square of the step. Large ones saturate, so then the
        # refinements that were needed say how far off it is.
        gain = count / (count + 4 * rounds)
        change = (
            xp.log((rejection + 0.01) / (1.01 - usual.smooth_acceptance / usual.trajectories)) / 2
        )
        excess = xp.maximum((usual.refinements + usual.unstable) / usual.trajectories - 0.5, 0)
        change = gain * (change - math.log(REFINEMENT) * excess)
        new_size = xp.minimum(step_size * xp.exp(change), SETTINGS.largest_step)

        # What the forces do not explain is lost to walls and jumps, which only shorter paths avoid.
        passing = (totals.acceptance + 0.02 * count) / (totals.smooth_acceptance + 0.02 * count)
        shortening = xp.minimum(self.shortening * (passing / SETTINGS.wall_acceptance) ** gain, 1)
        shift = xp.maximum(
            abs(xp.log(new_size / step_size)), abs(xp.log(shortening / self.shortening))
        )
        cost, memory = (totals.evaluations - totals.independent) / count, SETTINGS.memory
        adaptation = StepSizeAdaptation(
            rejection,
            1 - totals.smooth_acceptance / count,
            xp.minimum(passing, 1),
            shortening,
            totals.refinements / count,
            cost,
            xp.maximum(cost, memory * self.dearest * (rounds > SETTINGS.young)),
            memory * self.independent + totals.independent,
            memory * self.independent_accepted + totals.independent_accepted,
            steady=shift < -math.log(SETTINGS.steady),
        )
        return adaptation, new_size
