"""The recent draws of a warm-up, and what they say about the chains."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.core.arrays import matmul, namespace
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Target
from jaxmcmc.hmc.metric import RANK
from jaxmcmc.hmc.warmup.settings import SETTINGS


class Estimates(NamedTuple):
    x: Any
    score: Any
    """Rows whose Gram matrix is the covariance within chains, which far modes cannot spoil."""
    rows: Any
    """How many there are, less one for each chain."""
    effective: Any
    """How many independent draws they are worth."""
    centre: Any
    variance: Any
    decay: Any
    """-log of the slowest coordinate's autocorrelation across one trajectory."""


class History(Struct):
    """Steps are in order, newest last."""

    rows: Any
    """Draws and their scores, shaped (2, chain, step, size)."""
    weight: Any
    """By (chain, step): 1 for rows that count, and 0 for the rest."""
    repeats: Any
    """For each step, how many trajectories it took."""

    @classmethod
    def empty(cls, target: Target, chains: int, round_length: int, xp: Any) -> History:
        chains, limits = min(chains, SETTINGS.history_chains), SETTINGS.history_rows
        rows = max(RANK, *(min(most, numbers // target.size) for most, numbers in limits))
        steps = max(round_length, -(-rows // chains))
        zeros = xp.zeros((2, chains, steps, target.size), target.dtype)
        return cls(zeros, zeros[0, :, :, 0], zeros[0, 0, :, 0])

    def extend(self, x: Any, score: Any, counts: Any, repeats: Any, steps: Any) -> History:
        """Add a round. Only the last `steps` steps of the chains in `counts` keep their weight."""
        xp, (chains, room), length = namespace(x), self.weight.shape, x.shape[1]
        ones = xp.ones((chains, length), x.dtype)
        recent = counts[:chains, None] & (xp.arange(room) >= room - steps)
        return History(
            xp.concatenate([self.rows[:, :, length:], xp.stack([x[:chains], score[:chains]])], 2),
            xp.concatenate([self.weight[:, length:], ones], axis=1) * recent,
            xp.concatenate([self.repeats[length:], repeats * ones[0]]),
        )

    def estimate(self, scale: Any) -> Estimates:
        """`scale` is that of the present metric."""
        xp, (_, chains, _, size) = namespace(self.weight), self.rows.shape
        # On the host, shapes may follow the data, so the rows with no weight are left out.
        first = 0 if xp is not np else -max(-(-RANK // chains), int(self.weight.sum(1).max()))
        rows, weight = self.rows[:, :, first:], self.weight[:, first:, None]
        lengths = weight.sum(axis=1, keepdims=True)
        count = xp.maximum(xp.maximum(lengths - 1, 0).sum(), 1)

        def centred(values: Any) -> tuple[Any, Any]:
            # Shifting first keeps the mean's rounding error small beside the spread.
            shifted = values - values[..., -1:, :]
            offset = matmul(weight.mT / xp.maximum(lengths, 1), shifted)
            return values[..., -1:, :] + offset, (shifted - offset) * weight

        def mean_square(series: Any, weights: Any) -> Any:
            return matmul(weights.ravel(), (series**2).reshape(2, -1, size)) / count

        means, (x, score) = centred(rows)
        means, share = means[0, :, 0], lengths.ravel() / lengths.sum()
        centre = matmul(share, means)
        between = matmul(share, (means - centre) ** 2)
        # Distances from the mean matter too: a chain that only flips sides has poor tails.
        series = xp.stack([x, centred(abs(x))[1]])
        within = mean_square(series, weight)
        # Disagreement reveals a wide coordinate early, unless it means separate modes.
        apart = between > SETTINGS.separate_modes * within[0]
        variance = within[0] + xp.where(apart, 0, xp.minimum(between, 3 * within[0]))

        # 1 - autocorrelation is the mean squared jump over twice the variance.
        pairs = weight[:, 1:] * weight[:, :-1]
        jumps = mean_square(series[:, :, 1:] - series[:, :, :-1], pairs)
        forgotten = xp.minimum(jumps[0] / variance, jumps[1] / within[1]).min() / 2
        # The least of many noisy estimates is too low by about this much.
        forgotten *= xp.exp(xp.sqrt(2 * math.log(2 * size) / count))
        decay = -xp.log1p(-xp.minimum(xp.fmax(forgotten, 1e-3), 0.99))
        # An AR(1) series is worth tanh(decay / 2) of its length. Chains that disagree show a
        # slowness that single steps hide.
        agreement = max(chains - 1, 1) / (between / variance).mean()
        effective = xp.fmin(count * xp.tanh(decay / 2), 2 * agreement + chains)
        repeats = xp.maximum((pairs[..., 0] * self.repeats[first:][1:]).sum() / count, 1)
        # In a funnel the score has no finite variance, so the steepest rows get less weight.
        x, score = x.reshape(-1, size), score.reshape(-1, size)
        steepness = matmul(score**2, scale**2)
        seen = steepness > 0
        typical = xp.exp(xp.log(xp.where(seen, steepness, 1)).sum() / seen.sum(dtype=x.dtype))
        damping = xp.sqrt(xp.fmin(SETTINGS.steep * typical / steepness, 1) / count)[:, None]
        x, score = x * damping, score * damping
        return Estimates(x, score, count, effective, centre, variance, decay / repeats)
