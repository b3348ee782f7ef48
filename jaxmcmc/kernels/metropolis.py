"""Metropolis-Hastings with the user's own proposals, on the natural scale."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.random import Stream, key_template
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import Point, Target, conform, is_whole
from jaxmcmc.core.transition import Info, accept, cast, integer_leaves
from jaxmcmc.dist.product import as_product
from jaxmcmc.kernels.base import Kernel, NaturalKernel
from jaxmcmc.kernels.walk import FixedSteps
from jaxmcmc.tracing.staging import stage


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
        density = stage(
            self.log_proposal, value, value, name="log_proposal", data=data, then=_total
        )
        return self.replace(propose=propose, log_proposal=density)

    def integers(self, target: Target) -> set[int]:
        return integer_leaves(target, self.propose.output)

    def reporter(self, target: Target) -> Reporter:
        return FixedSteps()

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        return stream.key(), stream.log_uniform()

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        key, log_uniform = noise
        drawn = self.propose(key, point.x)
        proposal = _evaluate(target, drawn)
        if self.symmetric:
            return _choose(target, drawn, log_uniform, point, proposal)
        back, forth = self.log_proposal(point.x, proposal.x), self.log_proposal(proposal.x, point.x)
        return _choose(target, drawn, log_uniform, point, proposal, back - forth)


class Independence(NaturalKernel):
    """Every proposal comes from one distribution, whose tails must be no lighter than the target's.

    For a position with several leaves, `proposal` may be a pytree of distributions.
    """

    proposal: Any

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        return Independence(as_product(self.proposal, target.template, "Independence's proposal"))

    def integers(self, target: Target) -> set[int]:
        return integer_leaves(target, self.proposal.template)

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        drawn = self.proposal.draw(self.proposal.noise(stream))
        # Unless other blocks can change the density, it too is evaluated in bulk.
        known = _evaluate(target, drawn) if target.context is None else None
        return drawn, known, self.proposal.log_prob(cast(drawn, target)), stream.log_uniform()

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        drawn, known, forth, log_uniform = noise
        proposal, back = known or _evaluate(target, drawn), self.proposal.log_prob(point.x)
        return _choose(target, drawn, log_uniform, point, proposal, back - forth)


def _total(log_probs: Any) -> jax.Array:
    if not jax.tree.leaves(log_probs):
        raise TypeError(f"log_proposal must return a log density; got {log_probs!r}.")
    return functools.reduce(operator.add, map(jnp.sum, jax.tree.leaves(log_probs)))


def _evaluate(target: Target, drawn: PyTree) -> Point:
    value = cast(drawn, target)
    # A NaN proposal is outside every constraint, but it must be counted, not just refused.
    leaves = jax.tree.leaves(value)
    nan = functools.reduce(operator.or_, (jnp.any(jnp.isnan(leaf)) for leaf in leaves))
    return Point(value, jnp.where(nan, jnp.nan, target.lp_inside(value)))


def _choose(target: Target, drawn: PyTree, log_uniform: Any, *choice: Any) -> tuple[Point, Info]:
    """`accept`, except that a fraction proposed for an integer leaf is refused and counted.

    Truncating it would change the proposal's law behind the user's back.
    """
    if (whole := is_whole(drawn, target.template)) is None:
        return accept(log_uniform, *choice)
    point, info = accept(jnp.where(whole, log_uniform, jnp.inf), *choice)
    return point, info.replace(faults=info.faults | {"invalid": ~whole})
