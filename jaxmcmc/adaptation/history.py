"""The recent draws of a warm-up, and what they say about the chains."""

import jax
import jax.numpy as jnp

from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Target

_MOST_CHAINS = 64
_ROWS = 512
_NUMBERS = 2**21


class History(Struct):
    """Arrays with leading (chain, step) axes, newest last."""

    x: jax.Array
    score: jax.Array
    weight: jax.Array
    """1 for rows that count, and 0 for the rest."""
    repeats: jax.Array
    """For each step, how many trajectories it took."""

    @classmethod
    def empty(cls, target: Target, chains: int, round_length: int) -> "History":
        rows = min(_ROWS, _NUMBERS // target.size)
        chains = min(chains, _MOST_CHAINS)
        zeros = jnp.zeros((chains, max(round_length, rows // chains), target.size), target.dtype)
        return cls(zeros, zeros, zeros[..., 0], zeros[0, :, 0])

    def extend(
        self,
        x: jax.Array,
        score: jax.Array,
        counts: jax.Array,
        repeats: jax.Array,
        steps: jax.Array,
    ) -> "History":
        """Add a round. Only chains that `counts`, and the last `steps` steps, keep their weight."""
        (chains, room), length = self.weight.shape, x.shape[1]

        def push(old: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.concatenate([old[:, length:], new[:chains]], axis=1)

        recent = counts[:chains, None] & (jnp.arange(room, dtype=x.dtype) >= room - steps)
        weight = jnp.where(recent, push(self.weight, jnp.ones_like(x[..., 0])), 0)
        repeats = jnp.concatenate([self.repeats[length:], jnp.full(length, repeats, x.dtype)])
        return History(push(self.x, x), push(self.score, score), weight, repeats)

    @property
    def count(self) -> jax.Array:
        """Degrees of freedom within chains."""
        return jnp.maximum(jnp.sum(jnp.maximum(jnp.sum(self.weight, axis=1) - 1, 0)), 1)

    def means(self, values: jax.Array) -> jax.Array:
        weight = self.weight[..., None]
        # Shifting first keeps the mean's rounding error small beside the spread.
        shifted = jnp.where(weight > 0, values - values[:, -1:], 0)
        return values[:, -1:] + jnp.sum(shifted, axis=1, keepdims=True) / jnp.maximum(
            jnp.sum(weight, axis=1, keepdims=True), 1
        )

    def centred(self, values: jax.Array) -> jax.Array:
        """Rows whose Gram matrix is the covariance within chains, which far-apart modes cannot spoil."""
        rows = jnp.where(self.weight[..., None] > 0, values - self.means(values), 0)
        return rows.reshape(-1, values.shape[-1]) / jnp.sqrt(self.count)

    def centre_and_variance(self) -> tuple[jax.Array, jax.Array]:
        """Over all chains. Disagreement between them adds only so much."""
        means, share = self.means(self.x)[:, 0], jnp.sum(self.weight, axis=1, keepdims=True)
        share /= jnp.sum(share)
        centre = jnp.sum(jnp.where(share > 0, share * means, 0), axis=0)
        between = jnp.sum(jnp.where(share > 0, share * (means - centre) ** 2, 0), axis=0)
        within = jnp.sum(self.centred(self.x) ** 2, axis=0)
        return centre, within + jnp.minimum(between, 3 * within)

    def mixing_rate(self, variance: jax.Array) -> jax.Array:
        """How fast one trajectory makes the slowest coordinate forget: -log of its autocorrelation."""
        pairs = self.weight[:, 1:] * self.weight[:, :-1]
        count = jnp.maximum(jnp.sum(pairs), 1)

        def mean_square_jump(values: jax.Array) -> jax.Array:
            return (
                jnp.sum(
                    jnp.where(pairs[..., None] > 0, jnp.diff(values, axis=1) ** 2, 0), axis=(0, 1)
                )
                / count
            )

        # Distances from the mean matter too: a chain that only flips sides has poor tails.
        distance = jnp.abs(self.x - self.means(self.x))
        spread = jnp.sum(self.centred(distance) ** 2, axis=0)
        forgotten = (
            jnp.minimum(mean_square_jump(self.x) / variance, mean_square_jump(distance) / spread)
            / 2
        )
        slowest = jnp.clip(jnp.min(jnp.nan_to_num(forgotten)), 1e-3, 0.99)
        return -jnp.log1p(-slowest) * count / jnp.maximum(jnp.sum(pairs * self.repeats[1:]), 1)
