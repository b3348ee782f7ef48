"""The default sampler."""

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.target import Point, Target
from jaxmcmc.hmc.hmc import GradientKernel
from jaxmcmc.hmc.moves import Style
from jaxmcmc.tracing.gradient import why_no_gradient


class Auto(GradientKernel):
    """Whitens the target, then uses the cheapest mix of exact moves that warm-up shows to work.

    The moves are trajectories that solve the Gaussian part exactly and retry with smaller steps
    where the density is stiff, and heavy-tailed independence proposals. Where gradients are
    missing or useless, the trajectories shorten into a random walk.
    """

    uses_gradient = False  # it does where it can, but it does not need one

    def __init__(self, *, target_acceptance: float = 0.92) -> None:
        vars(self).update(step_size=None, target_acceptance=target_acceptance)
        self.__post_init__()

    @property
    def style(self) -> Style:
        return Style(mixed=True)

    def locate(self, target: Target, value: PyTree, lp: object = None) -> Point:
        gradient = not why_no_gradient(target)
        return target.evaluate(target.unconstrain(value), gradient=gradient)
