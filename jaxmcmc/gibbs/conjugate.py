"""A block whose conditional is read from the joint density by automatic differentiation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import dist
from jaxmcmc.constraints import Simplex
from jaxmcmc.core.arrays import PyTree, select
from jaxmcmc.core.random import Seed, Shape, Stream
from jaxmcmc.core.struct import is_valid, static
from jaxmcmc.core.target import Point, Target, join_leaves, split_leaves
from jaxmcmc.core.transition import Info, Tuner, Window
from jaxmcmc.dist.variates import gamma_noise
from jaxmcmc.gibbs.conditionals import Direct
from jaxmcmc.gibbs.discrete import accept_each
from jaxmcmc.gibbs.families import FAMILIES, Family, far_points, support_of
from jaxmcmc.gibbs.proofs.proof import Premises, Proof, prove
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.slice import slice_line
from jaxmcmc.kernels.slice_adaptation import Bracket
from jaxmcmc.tracing.gradient import why_no_gradient
from jaxmcmc.tracing.staging import Staged

MOST_CORRELATED = 4096
_GUESS_CORRELATED = 256
_FIRST_BRACKET = {"real": (-1, 1), "positive": (0.5, 2)}


class Conjugate(Direct):
    """Draws a block from the member of `family` that the joint density's gradients point to.

    `family` is `Normal`, `MultivariateNormal`, `Gamma`, `InverseGamma`, `Beta` or `Dirichlet` from
    `mc.dist`, or None to infer it. Where the trace proves the family right, the draw is taken as it
    is. Otherwise it is a Metropolis-Hastings proposal, whose acceptance rate shows how near the
    family is, and a slice step follows it, so that the chain moves even where the family is wrong.
    """

    family: type | None = static()
    support: str | None = static(repr=False)
    """The name of the block's declared constraint, if it is some family's support."""
    premises: Premises = static(repr=False)

    def __init__(self, family: type | None = None) -> None:
        if family is not None and not (isinstance(family, type) and family in FAMILIES):
            names = ", ".join(law.__name__ for law in FAMILIES)
            raise TypeError(
                f"Conjugate takes one of the classes {names} from mc.dist, as in "
                f"mc.Conjugate(mc.dist.Normal); got {family!r}."
            )
        vars(self).update(family=family, support=None, premises=Premises())

    def __repr__(self) -> str:
        return f"Conjugate({self.family.__name__ if self.family else ''})"

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        return self.replace(support=declared_support(target))

    def specialize(self, target: Target) -> Kernel:
        return self.replace(premises=Premises.of(target, self.support or "real"))

    def check(self, target: Target) -> None:
        Kernel.check(self, target)
        family, constraints = self._family(target), [c for _, c in target.moving_leaves]
        name = f"Conjugate({family.distribution.__name__})"
        simplex = len(constraints) == 1 and isinstance(constraints[0], Simplex)
        if family.distribution is dist.Dirichlet and not simplex:
            raise ValueError(f"{name} needs one leaf, declared a simplex; got {target.label}.")
        if family.distribution is not dist.Dirichlet and target.size != math.prod(_shape(target)):
            raise ValueError(f"{name} cannot keep {target.label} within its constraint.")
        if family.distribution is dist.MultivariateNormal and target.size > MOST_CORRELATED:
            raise ValueError(
                f"{name} factorises a dense matrix, so it takes at most {MOST_CORRELATED:,} "
                f"elements, and {target.label} has {target.size:,}. Use mc.Auto()."
            )
        if not self._is_proved(target) and (reason := why_no_gradient(target)):
            raise TypeError(
                f"{name} needs the gradient of logdensity, which JAX cannot take: {reason}"
            )

    def init(self, target: Target) -> Bracket | None:
        if self._is_proved(target):
            return None
        if self.support == "real":
            ends = _FIRST_BRACKET.get(self._family(target).support, (0.25, 0.75))
            return Bracket(*(jnp.full(self._shape(target), end, target.dtype) for end in ends))
        values = (target.constrain(jnp.full(target.size, end, target.dtype))[0] for end in (-1, 1))
        one, other = (self._pack(target, value) for value in values)
        return Bracket(jnp.minimum(one, other), jnp.maximum(one, other))

    def tuner(self, target: Target) -> Tuner | None:
        return None if self._is_proved(target) else Tuner(self)

    def adapt(self, target: Target, tuning: Bracket, window: Window) -> Bracket:
        return tuning.learn(jax.vmap(jax.vmap(lambda x: self._pack(target, x)))(window.seen.x))

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        if not isinstance(target.density, Staged):
            raise ValueError(
                f"Conjugate cannot move {target.label} under tempering, which changes the family "
                "of its conditional. Give that block mc.Slice() or mc.Auto()."
            )
        family, shape = self._family(target), self._shape(target)
        if family.support == "real":
            draw: PyTree = stream.normal(shape)
        else:
            draw = gamma_noise(stream, shape)
            draw = (draw, gamma_noise(stream, shape)) if family.distribution is dist.Beta else draw
        if self._is_proved(target):
            return draw
        choices = shape if self._moves_elements_apart(target) else ()
        return draw, stream.log_uniform(choices), stream.normal(shape), stream.seed()

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        if not self._is_proved(target):
            return self._correct(target, noise, point, tuning)
        family = self._family(target)
        ends = far_points(family.support, target.dtype)
        low, high = (jnp.full(self._shape(target), end, target.dtype) for end in ends)
        law = self._read(target, low, low if ends[0] == ends[1] else high)
        point, info = self._take(target, point, _unpack(target, law.draw(noise)), is_valid(law))
        return point, info.replace(accepted=~info.faults["invalid"])

    def _correct(
        self, target: Target, noise: PyTree, point: Point, bracket: Bracket
    ) -> tuple[Point, Info]:
        (draw, log_uniform, direction, seed), apart = noise, self._moves_elements_apart(target)
        dense = self._family(target).distribution is dist.MultivariateNormal
        low = (bracket.low + bracket.high) / 2 if dense else bracket.low
        law = self._read(target, low, bracket.high)

        def locate(x: jax.Array) -> Point:
            if not apart:
                return Point(x, target.lp_inside(_unpack(target, x)))
            least, most = {"real": (-np.inf, np.inf), "unit": (0, 1)}.get(
                self.support or "", (0, np.inf)
            )
            return Point(x, jnp.where((x > least) & (x < most), self._shares(target, x), -jnp.inf))

        def log_prob(x: jax.Array) -> jax.Array:
            return law.log_prob(x) if apart else jnp.sum(law.log_prob(x))

        x, drawn = self._pack(target, point.x), law.draw(draw)
        # Whether the parameters are valid does not depend on x, so refusing for that is exact.
        valid = jnp.isfinite(forth := log_prob(drawn))
        for holds, _ in law.requirements():
            valid &= holds if apart else jnp.all(holds)
        drawn, correction = select(valid, (drawn, log_prob(x) - forth), (x, -jnp.inf))
        chosen, info = accept_each(log_uniform, locate(x), locate(drawn), correction)
        width = 2 * (bracket.high - bracket.low)
        moved = _slide(locate, chosen, width if apart else self._aim(width * direction), seed)
        rate = jnp.mean(info.accepted, dtype=target.dtype)
        return Point(_unpack(target, moved.x)), Info(rate, jax.tree.map(jnp.any, info.faults), {})

    def _aim(self, direction: jax.Array) -> jax.Array:
        flat = (
            direction - direction.mean(axis=-1, keepdims=True)
            if self.support == "simplex"
            else direction
        )
        return flat / math.sqrt(direction.size)

    def _read(self, target: Target, low: jax.Array, high: jax.Array) -> Any:
        """The conditional, from points that do not depend on the block's value."""
        family, proof = self._family(target), self._proof(target)

        def lp(x: jax.Array) -> jax.Array:
            value = _unpack(target, x)
            return proof.lp(target, jax.tree.leaves(value)) if proof.terms else target.lp(value)

        def gradient(x: jax.Array, by: Any = 1) -> jax.Array:
            if proof.independent:
                return jax.jvp(lambda x: self._shares(target, x), (x,), (by * jnp.ones_like(x),))[1]
            return by * jax.grad(lp)(x)

        return family.read(
            lp if family.distribution is dist.MultivariateNormal else gradient, low, high
        )

    def _shares(self, target: Target, x: jax.Array) -> jax.Array:
        values = jax.tree.leaves(_unpack(target, x))
        return self._pack(target, self._proof(target).shares(target, values))

    def _proof(self, target: Target) -> Proof:
        return prove(target, self.support or "real", self.premises)

    def _is_proved(self, target: Target) -> bool:
        family, terms = self._family(target), self._proof(target).terms
        return family.support == self.support and terms is not None and terms <= family.terms

    def _moves_elements_apart(self, target: Target) -> bool:
        scalar_family = self._family(target).distribution not in (
            dist.MultivariateNormal,
            dist.Dirichlet,
        )
        return scalar_family and self.support is not None and self._proof(target).independent

    def _family(self, target: Target) -> Family:
        guess = {"real": dist.Normal, "unit": dist.Beta, "simplex": dist.Dirichlet}
        law = self.family or proved_family(target, self.support, self.premises)
        law = law or guess.get(self.support or "")
        if law is None:
            raise ValueError(
                f"Conjugate cannot tell the family of {target.label}. Name it, as in "
                "mc.Conjugate(mc.dist.Gamma)."
            )
        proof = self._proof(target)
        coupled = not proof.independent and (proof.terms or target.size <= _GUESS_CORRELATED)
        return FAMILIES[dist.MultivariateNormal if law is dist.Normal and coupled else law]

    def _shape(self, target: Target) -> Shape:
        dense = self._family(target).distribution is dist.MultivariateNormal
        return (target.size,) if dense else _shape(target)

    def _pack(self, target: Target, value: PyTree) -> jax.Array:
        """The block as one array."""
        return join_leaves(jax.tree.leaves(value)).reshape(self._shape(target))


def declared_support(target: Target) -> str | None:
    supports = {support_of(constraint) for _, constraint in target.moving_leaves}
    return supports.pop() if len(supports) == 1 else None


def proved_family(
    target: Target, support: str | None, premises: Premises | None = None
) -> type | None:
    """The family that the trace shows the block's conditional to belong to, if there is one."""
    terms = prove(target, support, premises).terms if support else None
    for family in FAMILIES.values():
        if terms and family.support == support and family.needs <= terms <= family.terms:
            return family.distribution
    return None


def _slide(locate: Any, start: Point, direction: jax.Array, seed: Seed) -> Point:
    def path(distance: jax.Array) -> tuple[Point, jax.Array]:
        there = locate(start.x + distance * direction)
        return there, there.lp - start.lp

    # It strays outside a support that only the family states, so its NaNs are no fault.
    return slice_line(path, start, seed)[0]


def _shape(target: Target) -> Shape:
    shapes = [leaf.shape for leaf, _ in target.moving_leaves]
    return shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)


def _unpack(target: Target, x: jax.Array) -> PyTree:
    shapes = [leaf.shape for leaf, _ in target.moving_leaves]
    return target.moving.structure.unflatten(split_leaves(x, shapes))
