"""Metropolis-Hastings with the user's own proposals, on the natural scale."""

from typing import Any

import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.kernel import Info, Kernel, NaturalKernel, accept, cast, integer_leaves
from jaxmcmc.core.noise import Stream
from jaxmcmc.core.staging import stage
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import Point, Target, conform
from jaxmcmc.dist.law import as_law, key_template


class MetropolisHastings(NaturalKernel):
    """`propose(key, position)` suggests a move, and `log_proposal(to, start)` is its log density.

    `log_proposal` may be left out only if the proposal is declared `symmetric`.
    """

    propose: Any
    log_proposal: Any = None
    symmetric: bool = static(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.symmetric == (self.log_proposal is not None):
            raise TypeError(
                "MetropolisHastings needs either log_proposal(to, start), or symmetric=True if a "
                "move is always exactly as likely as its reverse; not both."
            )

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        value = target.template
        propose = stage(
            self.propose,
            key_template(),
            value,
            name="propose",
            data=data,
            then=lambda proposed: conform(proposed, value, "propose"),
        )
        if self.symmetric:
            return self.replace(propose=propose)
        density = stage(self.log_proposal, value, value, name="log_proposal", data=data, then=jnp.sum)
        return self.replace(propose=propose, log_proposal=density)

    def integers(self, target: Target) -> set[int]:
        return integer_leaves(target, self.propose.output)

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        return stream.key(), stream.log_uniform()

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        key, log_uniform = noise
        proposal = _propose(target, self.propose(key, point.x))
        if self.symmetric:
            return accept(log_uniform, point, proposal)
        back, forth = self.log_proposal(point.x, proposal.x), self.log_proposal(proposal.x, point.x)
        return accept(log_uniform, point, proposal, back - forth)


class Independence(NaturalKernel):
    """Every proposal comes from one distribution, whose tails must be no lighter than the target's.

    For a position with several leaves, `proposal` may be a pytree of distributions.
    """

    proposal: Any

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        return Independence(as_law(self.proposal, target.template, "Independence's proposal"))

    def integers(self, target: Target) -> set[int]:
        return integer_leaves(target, self.proposal.template)

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        value = cast(self.proposal.draw(self.proposal.noise(stream)), target)
        # Unless other blocks can change the density, it too is evaluated in bulk.
        known = _propose(target, value) if target.context is None else None
        return value, known, self.proposal.log_prob(value), stream.log_uniform()

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        value, known, forth, log_uniform = noise
        proposal = known or _propose(target, value)
        return accept(log_uniform, point, proposal, self.proposal.log_prob(point.x) - forth)


def _propose(target: Target, value: PyTree) -> Point:
    value = cast(value, target)
    return Point(value, jnp.where(target.contains(value), target.lp(value), -jnp.inf))
