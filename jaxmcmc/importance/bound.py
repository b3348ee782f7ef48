"""A search for the largest ratio of target to proposal, with no gradients, on the host."""

import math
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float, size_of, take
from jaxmcmc.core.names import named_leaves
from jaxmcmc.core.random import CHECKING
from jaxmcmc.importance.batches import BUFFER
from jaxmcmc.importance.sampler import ImportanceSampler
from jaxmcmc.importance.weights import usable

_MARGIN = math.log(1.05)
_PILOT, _CLIMBERS, _TRIES, _ROUNDS, _PATIENCE = 4096, 8, 32, 400, 15
_REMOTE = math.log(1e6)


def find_bound(sampler: ImportanceSampler, hint: PyTree = None) -> float:
    """Climb from the best of some pilot proposals, and from the batch `hint`; add a margin.

    The result is -inf if none of them has any weight.
    """
    sampler = sampler.reseeded(CHECKING)
    pilots = min(_PILOT, max(_TRIES, BUFFER // size_of(sampler.template)))
    pilot = sampler.over(ImportanceSampler.draw, np.arange(pilots, dtype=np.int32))
    pool = pilot if hint is None else _join(hint, pilot)
    scores, log_weights, lq = _score(sampler, pool)
    if (start := scores.max()) == -np.inf:
        return -np.inf
    rarest = lq[np.isfinite(lq)].min()
    best = np.argsort(-scores, kind="stable")[:_CLIMBERS]
    climbers, scores, heights = take(pool, best), scores[best], log_weights[best]
    rng, reach, history = np.random.default_rng(np.array(sampler.seed)), np.ones(_CLIMBERS), []
    for _ in range(_ROUNDS):
        steps = reach.repeat(_TRIES) * 10 ** rng.uniform(-2, 1, _CLIMBERS * _TRIES)
        tries = _neighbours(rng, climbers, pilot, steps)
        tried, log_weights, lq = _score(sampler, tries)
        winners = tried.reshape(_CLIMBERS, _TRIES).argmax(axis=1) + _TRIES * np.arange(_CLIMBERS)
        better = tried[winners] > scores
        won = winners[better]
        for x, new in zip(jax.tree.leaves(climbers), jax.tree.leaves(tries)):
            x[better] = new[won]
        scores[better], heights[better] = tried[won], log_weights[won]
        longer = np.minimum(3 * steps[winners], 10)
        reach = np.where(better, longer, reach / 2)
        if np.any((tried > start + _REMOTE) & (lq < rarest - _REMOTE)):
            break  # far higher, where the proposal as good as never goes
        history.append(scores.max())
        if len(history) > _PATIENCE and history[-1] - history[-_PATIENCE] < _MARGIN / 50:
            return float(heights.max() + _MARGIN)
    raise ValueError(
        f"The ratio of target to proposal has no usable bound: its log is {heights.max():.4g} at "
        f"{describe(take(climbers, heights.argmax()))}, and was still rising. The proposal's tails "
        "are too light, or the density has a pole. Use a wider or heavier-tailed proposal, such "
        "as mc.dist.StudentT, and return -inf outside the target's support."
    )


def _score(sampler: ImportanceSampler, values: PyTree) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log weights less their possible rounding, which grows far out; as they are; and lq."""
    log_weights, lq = sampler.over(ImportanceSampler.weigh, values)
    log_weights = np.where(np.isfinite(lq), usable(log_weights), -np.inf).astype(float)
    return usable(log_weights - 2e-6 * abs(lq)), log_weights, lq


def _neighbours(rng: np.random.Generator, climbers: PyTree, pilot: PyTree, steps: Any) -> PyTree:
    """Step along differences of points, which have the proposal's scales and stay in its simplex.

    Half of them start at the climber itself, and so grow as it leaves the proposal behind.
    """
    first, second = rng.integers(len(jax.tree.leaves(pilot)[0]), size=(2, len(steps)))
    outward, signed = rng.random(len(steps)) < 0.5, steps * rng.choice([-1, 1], len(steps))

    def move(x: np.ndarray, others: np.ndarray) -> np.ndarray:
        here, column = x.repeat(_TRIES, axis=0).astype(float), (-1,) + (1,) * (x.ndim - 1)
        with np.errstate(over="ignore", invalid="ignore"):
            origin = np.where(outward.reshape(column), here, others[first])
            moved = here + signed.reshape(column) * (origin - others[second])
            return (moved if is_float(x.dtype) else moved.round()).astype(x.dtype)

    return jax.tree.map(move, climbers, pilot)


def _join(*batches: PyTree) -> PyTree:
    return jax.tree.map(lambda *x: np.concatenate(x), *batches)


def describe(value: PyTree) -> str:
    """A position, briefly."""
    shown = [
        f"{name} = {np.array2string(np.asarray(x), precision=5, threshold=6)}"
        for name, x in named_leaves(value)[:5]
    ]
    return ", ".join(shown)
