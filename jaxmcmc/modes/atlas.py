"""The modes that are known, each as a normal on the unconstrained scale, and jumps between them.

Heat alone weighs modes of different widths badly: a mode that is ten times narrower in each of
d dimensions keeps about 10^-d of its mass when it is hot. A jump does not pass through the heat.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, is_float, repeat, select, take
from jaxmcmc.core.random import Seed, stream_in_loop
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Target
from jaxmcmc.hmc.metric import Metric
from jaxmcmc.tracing.gradient import why_no_gradient

MOST_MODES = 48
MOST_TAIL = 0.2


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


class Atlas(Struct):
    modes: Mode
    """Stacked. Unused slots come last, and have no mass."""
    count: jax.Array

    @classmethod
    def empty(cls, target: Target) -> Atlas | None:
        """None if the target's modes cannot be searched for, which takes a gradient."""
        if not all(is_float(leaf.dtype) for leaf in target.leaves) or why_no_gradient(target):
            return None
        centre = jnp.zeros(target.size, target.dtype)
        blank = Mode.of(centre, Metric.identity(target.size, target.dtype))
        return cls(repeat(blank, MOST_MODES), jnp.int32(0))

    @property
    def summit(self) -> jax.Array:
        """The log density at the highest centre."""
        return jnp.max(self.modes.log_mass - self.modes.log_volume)

    def including(self, mode: Mode) -> Atlas:
        """With `mode` in the first unused slot, or else in place of the lightest."""
        slot = jnp.argmin(self.modes.log_mass)
        modes = jax.tree.map(lambda old, new: old.at[slot].set(new), self.modes, mode)
        return Atlas(modes, jnp.minimum(self.count + 1, MOST_MODES))

    def log_density(self, x: jax.Array) -> jax.Array:
        """An approximation of the target's own."""
        return self._mixed(self.modes.log_mass, Mode.log_prob, x)

    def _mixed(self, log_weights: jax.Array, log_prob: Any, x: jax.Array) -> jax.Array:
        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            return jnp.logaddexp(total, log_weights[index] + log_prob(take(self.modes, index), x))

        return lax.fori_loop(0, self.count, add, jnp.full_like(x[0], -jnp.inf))

    def jump(self, target: Target, seed: Seed, value: PyTree, tries: int) -> Jump:
        """Independence Metropolis steps, which are exact however poor the atlas is."""
        # The masses are rough, so light modes are proposed more often than they seem to deserve.
        log_shares = jax.nn.log_softmax(0.7 * self.modes.log_mass)
        start = target.unconstrain(value)

        # The first turn only weighs the start, so that the density is compiled once.
        def turn(state: PyTree, index: jax.Array) -> PyTree:
            stream = stream_in_loop(seed, index, target.dtype)
            noise = stream.uniform((3,)), stream.normal((target.size + 1,))
            (pick, kind, toss), normals = lax.optimization_barrier(noise)

            def place(mode: jax.Array, state: PyTree) -> PyTree:
                x = take(self.modes, mode).propose(kind, normals)
                return jnp.where(state[1] >= 0, x, state[0]), state[1] - jnp.exp(log_shares[mode])

            x = lax.fori_loop(0, jnp.where(index > 0, self.count, 0), place, (start, pick))[0]
            point = target.evaluate(x)
            log_weight = point.logdensity - self._mixed(log_shares, Mode.log_proposal, x)
            taken = (index == 0) | (jnp.log(toss) < log_weight - state[2]) & (log_weight < jnp.inf)
            return select(taken, (x, point.lp, log_weight, index > 0), state), log_weight

        first = (start, start[0], start[0], jnp.asarray(False))
        (x, lp, _, moved), log_weights = lax.scan(turn, first, jnp.arange(tries + 1))
        return Jump(select(moved, target.constrain(x)[0], value), lp, moved, log_weights)
