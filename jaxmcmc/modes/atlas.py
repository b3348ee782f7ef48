"""The modes that are known, each as a normal on the unconstrained scale, and jumps between them.

Heat alone weighs modes of different widths badly: a mode that is ten times narrower in each of
d dimensions keeps about 10^-d of its mass when it is hot. A jump does not pass through the heat.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, is_float, select, take
from jaxmcmc.core.noise import Stream
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Target
from jaxmcmc.hamiltonian.dynamics import why_no_gradient
from jaxmcmc.hamiltonian.metric import Metric
from jaxmcmc.importance.weights import usable

MOST_MODES = 48
_NEGLIGIBLE = 25.0
"""A mode whose log mass is this far below the greatest is forgotten."""


class Mode(Struct):
    centre: jax.Array
    metric: Metric
    log_mass: jax.Array

    @property
    def log_volume(self) -> jax.Array:
        widths = self.metric.scale * math.sqrt(2 * math.pi)
        return jnp.sum(jnp.log(widths)) + jnp.sum(jnp.log(self.metric.stretch))

    def place(self, normals: jax.Array) -> jax.Array:
        return self.centre[None] + jax.vmap(self.metric.colour)(normals)

    def log_prob(self, rows: jax.Array) -> jax.Array:
        squares = jax.vmap(self.metric.whitened_square)(rows - self.centre[None])
        return -squares / 2 - self.log_volume


class Atlas(Struct):
    modes: Mode
    """Stacked, the heaviest first. Unused slots have no mass."""

    @classmethod
    def empty(cls, target: Target) -> "Atlas | None":
        """None if the target's modes cannot be searched for, which takes a gradient."""
        if not all(is_float(leaf.dtype) for leaf in target.leaves) or why_no_gradient(target):
            return None
        ones = jnp.ones(target.size, target.dtype)
        blank = Mode(0 * ones, Metric.identity(target.size, target.dtype), -jnp.inf * ones[0])
        return cls(jax.tree.map(lambda x: jnp.repeat(x, MOST_MODES, 0), take(blank, None)))

    @property
    def count(self) -> jax.Array:
        return jnp.sum(self.modes.log_mass > -jnp.inf, dtype=jnp.int32)

    def including(self, mode: Mode) -> "Atlas":
        modes = jax.tree.map(lambda old, new: jnp.concatenate([old, new[None]]), self.modes, mode)
        modes = take(modes, jnp.argsort(-modes.log_mass)[:-1])
        matters = modes.log_mass > modes.log_mass[0] - _NEGLIGIBLE
        return Atlas(modes.replace(log_mass=jnp.where(matters, modes.log_mass, -jnp.inf)))

    def log_density(self, rows: jax.Array, log_weights: Any = None) -> jax.Array:
        """Of the mixture. With the masses as its weights, it approximates the target's own."""
        log_weights = self.modes.log_mass if log_weights is None else log_weights

        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            return jnp.logaddexp(total, log_weights[index] + take(self.modes, index).log_prob(rows))

        return lax.fori_loop(0, self.count, add, jnp.full_like(rows[:, 0], -jnp.inf))

    def jump(
        self, target: Target, stream: Stream, value: PyTree, tries: int
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        """Choose among `value` and fresh draws by their importance weights, which is exact.

        Returns the choice, its log density, and the log weights of `value` and of each draw.
        """
        # The masses are rough, so light modes are proposed more often than they seem to deserve.
        log_shares = jax.nn.log_softmax(0.7 * (self.modes.log_mass - self.modes.log_mass[0]))
        ends = jnp.cumsum(jnp.exp(log_shares))
        which = jnp.sum(ends[None] < ends[-1] * stream.uniform((tries, 1)), axis=1)
        normals = stream.normal((tries, target.size))

        def place(index: jax.Array, rows: jax.Array) -> jax.Array:
            return jnp.where(
                (which >= index)[:, None], take(self.modes, index).place(normals), rows
            )

        rows = lax.fori_loop(0, self.count, place, normals)
        rows = jnp.concatenate([target.unconstrain(value)[None], rows])
        points = jax.vmap(target.evaluate)(rows)
        log_ratios = points.logdensity - self.log_density(rows, log_shares)
        chosen = jnp.argmax(usable(log_ratios) - jnp.log(-stream.log_uniform((tries + 1,))))
        chosen = jnp.where(jnp.isfinite(log_ratios[0]), chosen, 0)
        value = select(chosen > 0, target.constrain(rows[chosen])[0], value)
        return value, points.lp[chosen], log_ratios
