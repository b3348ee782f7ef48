"""The recent draws of a warm-up, and what they say about the chains."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Target
from jaxmcmc.hmc.metric import RANK

_MOST_CHAINS = 64
# (rows, numbers): many rows while they are cheap, and a fair number while memory allows.
_BUDGETS = ((512, 160_000), (128, 2**21))


class Digest(NamedTuple):
    x: jax.Array
    score: jax.Array
    """Rows whose Gram matrix is the covariance within chains, which far modes cannot spoil."""
    rows: jax.Array
    """How many there are, less one for each chain."""
    effective: jax.Array
    """How many independent draws they are worth."""
    centre: jax.Array
    variance: jax.Array
    rate: jax.Array
    """How fast one trajectory makes the slowest coordinate forget: -log of its autocorrelation."""


class History(Struct):
    """Steps are in order, newest last."""

    rows: jax.Array
    """Draws and their scores, shaped (2, chain, step, size)."""
    weight: jax.Array
    """By (chain, step): 1 for rows that count, and 0 for the rest."""
    repeats: jax.Array
    """For each step, how many trajectories it took."""

    @classmethod
    def empty(cls, target: Target, chains: int, round_length: int) -> History:
        chains = min(chains, _MOST_CHAINS)
        rows = max(RANK, *(min(most, numbers // target.size) for most, numbers in _BUDGETS))
        steps = max(round_length, -(-rows // chains))
        zeros = jnp.zeros((2, chains, steps, target.size), target.dtype)
        return cls(zeros, zeros[0, :, :, 0], zeros[0, 0, :, 0])

    def extend(
        self, rows: jax.Array, counts: jax.Array, repeats: jax.Array, steps: jax.Array
    ) -> History:
        """Add a round. Only the last `steps` steps of the chains in `counts` keep their weight."""
        (chains, room), length = self.weight.shape, rows.shape[2]
        recent = counts[:chains, None] & (jnp.arange(room, dtype=rows.dtype) >= room - steps)
        weight = jnp.pad(self.weight[:, length:], ((0, 0), (0, length)), constant_values=1)
        return History(
            jnp.concatenate([self.rows[:, :, length:], rows[:, :chains]], axis=2),
            jnp.where(recent, weight, 0),
            jnp.concatenate([self.repeats[length:], jnp.full(length, repeats)]),
        )

    def digest(self) -> Digest:
        chains, size = len(self.weight), self.rows.shape[-1]
        weight, lengths = self.weight[..., None], jnp.sum(self.weight, axis=1)[:, None, None]
        count = jnp.maximum(jnp.sum(jnp.maximum(lengths - 1, 0)), 1)

        def centre(values: jax.Array) -> tuple[jax.Array, jax.Array]:
            # Shifting first keeps the mean's rounding error small beside the spread.
            shifted = jnp.where(weight > 0, values - values[..., -1:, :], 0)
            offset = jnp.sum(shifted, axis=-2, keepdims=True) / jnp.maximum(lengths, 1)
            return values[..., -1:, :] + offset, (shifted - offset) * weight

        means, (x, score) = centre(self.rows)
        share = lengths / jnp.sum(lengths)
        middle = jnp.sum(share * means[0], axis=(0, 1))
        between = jnp.sum(share * (means[0] - middle) ** 2, axis=(0, 1))

        # Distances from the mean matter too: a chain that only flips sides has poor tails.
        series = jnp.stack([x, centre(jnp.abs(x))[1]])
        within = jnp.sum(series**2, axis=(1, 2)) / count
        # Disagreement reveals a wide coordinate early. Past this much, it means separate modes.
        apart = between > 50 * within[0]
        variance = within[0] + jnp.where(apart, 0, jnp.minimum(between, 3 * within[0]))
        pairs = weight[:, 1:] * weight[:, :-1]
        jumps = jnp.sum(pairs * jnp.diff(series, axis=2) ** 2, axis=(1, 2)) / count
        forgotten = jnp.min(jumps / jnp.stack([variance, within[1]])) / 2
        # The least of many noisy estimates is too low by about this much.
        luck = jnp.exp(jnp.sqrt(2 * math.log(2 * size) / count))
        rate = -jnp.log1p(-jnp.clip(jnp.nan_to_num(forgotten * luck), 1e-3, 0.99))
        # Chains that disagree show a slowness that single steps hide.
        agreement = max(chains - 1, 1) / jnp.mean(between / variance)
        effective = jnp.fmin(count * jnp.tanh(rate / 2), 2 * agreement + chains)
        repeats = jnp.maximum(jnp.sum(pairs[..., 0] * self.repeats[1:]) / count, 1)
        x, score = (rows.reshape(-1, size) * jax.lax.rsqrt(count) for rows in (x, score))
        return Digest(x, score, count, effective, middle, variance, rate / repeats)
