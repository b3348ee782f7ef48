"""The mixture proposal: a normal for each known mode, on the unconstrained scale.

Tempering weighs modes of different widths badly: one that is ten times narrower in each of d
dimensions keeps about 10^-d of its mass at small beta. A jump at beta = 1 does not suffer that.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import PyTree, is_float, repeat, select, take
from jaxmcmc.core.random import Stream
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Target
from jaxmcmc.hmc.metric import Metric
from jaxmcmc.importance.weights import normalise
from jaxmcmc.tracing.gradient import why_no_gradient

MOST_MODES = 48
MOST_TAIL = 0.2
_FLATTENING = 0.7
"""A power of the masses. They are rough, so light modes are proposed more than their share."""


class Mode(Struct):
    centre: jax.Array
    metric: Metric
    log_volume: jax.Array
    log_mass: jax.Array
    tail: jax.Array
    """The share of its proposals that are Cauchy draws, which free a point in a heavy tail."""

    @classmethod
    def of(cls, centre: jax.Array, metric: Metric) -> Mode:
        """With no mass yet."""
        widths = jnp.concatenate([metric.scale * math.sqrt(2 * math.pi), metric.stretch])
        zero = jnp.zeros((), centre.dtype)
        return cls(centre, metric, jnp.sum(jnp.log(widths)), zero - jnp.inf, zero)

    def place(self, normal: jax.Array) -> jax.Array:
        return self.centre + self.metric.unwhiten(normal)

    def whiten(self, x: jax.Array) -> jax.Array:
        """Undoes `place`."""
        return (
            self.metric.whiten_gradient(jax.grad(self.metric.whitened_square)(x - self.centre)) / 2
        )

    def log_prob(self, x: jax.Array) -> jax.Array:
        return -self.metric.whitened_square(x - self.centre) / 2 - self.log_volume

    def propose(self, uniform: jax.Array, normals: jax.Array) -> jax.Array:
        """From one more normal than it has dimensions."""
        return self.place(normals[1:] / jnp.where(uniform < self.tail, normals[0], 1))

    def log_proposal(self, x: jax.Array) -> jax.Array:
        square, power = self.metric.whitened_square(x - self.centre), (len(x) + 1) / 2
        constant = math.lgamma(power) + power * math.log(2) - math.log(2 * math.pi) / 2
        cauchy = jnp.log(self.tail) + constant - power * jnp.log1p(square)
        return jnp.logaddexp(jnp.log1p(-self.tail) - square / 2, cauchy) - self.log_volume


class Jump(NamedTuple):
    value: PyTree
    lp: jax.Array
    moved: jax.Array
    log_weights: jax.Array
    """The target's density over the proposal's: at the value before, and then at each try."""


class Mixture(Struct):
    modes: Mode
    """Stacked. Unused slots come last, and have no mass."""
    count: jax.Array

    @classmethod
    def empty(cls, target: Target, scale: Any = 1) -> Mixture | None:
        """None if the target has no gradient to search with. A first fit starts from `scale`."""
        if not all(is_float(leaf.dtype) for leaf in target.leaves) or why_no_gradient(target):
            return None
        centre = jnp.zeros(target.size, target.dtype)
        metric = Metric.identity(target.size, target.dtype)
        blank = Mode.of(centre, metric.replace(scale=scale * metric.scale))
        return cls(repeat(blank, MOST_MODES), jnp.int32(0))

    @property
    def peak(self) -> jax.Array:
        """The log density at the highest centre."""
        return jnp.max(self.modes.log_mass - self.modes.log_volume)

    @property
    def weights(self) -> Any:
        weights = normalise(self.modes.log_mass)[0]
        return weights / weights.sum()

    def describe(self) -> str:
        """On the host."""
        shown = [f"{share:.2f}" for share in np.sort(self.weights)[::-1] if share >= 0.005]
        if len(shown) == 1:
            return "1 fitted mode"
        return f"{len(shown)} fitted modes with weights {', '.join(shown)}"

    def including(self, mode: Mode) -> Mixture:
        """With `mode` in the first unused slot, or else in place of the lightest."""
        slot = jnp.argmin(self.modes.log_mass)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return Mixture(jax.tree.map(put, self.modes, mode), jnp.minimum(self.count + 1, MOST_MODES))

    def log_density(self, x: jax.Array) -> jax.Array:
        """An approximation of the target's own."""
        return self._mixed(self.modes.log_mass, Mode.log_prob, x)

    def draw_mode(self, x: jax.Array, uniform: jax.Array) -> jax.Array:
        """An index, by each mode's share of the density at x."""

        def pass_by(index: jax.Array, state: PyTree) -> PyTree:
            chosen, left = state
            mode = take(self.modes, index)
            share = jnp.exp(mode.log_mass + mode.log_prob(x) - total)
            return jnp.where((left >= 0) & (share > 0), index, chosen), left - share

        total = self.log_density(x)
        return lax.fori_loop(0, self.count, pass_by, (jnp.int32(0), uniform))[0]

    def _mixed(self, log_weights: jax.Array, log_prob: Any, x: jax.Array) -> jax.Array:
        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            return jnp.logaddexp(total, log_weights[index] + log_prob(take(self.modes, index), x))

        return lax.fori_loop(0, self.count, add, jnp.full_like(x[0], -jnp.inf))

    def jump(self, target: Target, stream: Stream, value: PyTree, tries: int) -> Jump:
        """Independence Metropolis steps, which are exact however poor the mixture is."""
        jump = self.jump_from(target, stream, target.unconstrain(value), tries)
        return jump._replace(value=select(jump.moved, target.constrain(jump.value)[0], value))

    def jump_from(self, target: Target, stream: Stream, start: jax.Array, tries: int) -> Jump:
        """The same, between unconstrained vectors."""
        log_shares = jax.nn.log_softmax(_FLATTENING * self.modes.log_mass)
        noise = stream.uniform((3, tries)), stream.normal((tries, target.size + 1))
        (picks, kinds, tosses), normals = lax.optimization_barrier(noise)

        def place(index: jax.Array, state: PyTree) -> PyTree:
            rows, left = state  # the last mode to place a row is the one that uses up its pick
            own = jax.vmap(take(self.modes, index).propose)(kinds, normals)
            return jnp.where(left[:, None] >= 0, own, rows), left - jnp.exp(log_shares[index])

        proposals = lax.fori_loop(0, self.count, place, (repeat(start, tries), picks))[0]
        rows = jnp.concatenate([start[None], proposals])
        points = jax.vmap(target.evaluate)(rows)
        log_proposals = jax.vmap(lambda x: self._mixed(log_shares, Mode.log_proposal, x))(rows)
        log_weights = lax.optimization_barrier(points.logdensity - log_proposals)

        chosen, current, log_tosses = jnp.int32(0), log_weights[0], jnp.log(tosses)
        for index, (log_toss, proposed) in enumerate(zip(log_tosses, log_weights[1:]), 1):
            accepted = (log_toss < proposed - current) & (proposed < jnp.inf)
            chosen, current = select(accepted, (index, proposed), (chosen, current))
        x, lp = take((rows, points.lp), chosen)
        return Jump(x, lp, chosen > 0, log_weights)
