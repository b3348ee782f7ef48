"""Normal scores: each draw replaced by the normal quantile of its rank. Ties share a rank."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
lazy from jax.scipy import special as jax_special
lazy from scipy import special

from jaxmcmc.core.arrays import namespace
from jaxmcmc.diagnostics.arrays import Array

SEARCH_VALUES = 2**14


def normal_scores(values: Array, ordered: Array) -> Array:
    """Score `values`, shaped (variable, chain, draw), among each variable's sorted draws."""
    variables, chains, draws = values.shape
    flat = values.reshape(variables, chains * draws)
    if namespace(values) is jnp:
        return jax.vmap(_scores_by_search)(flat, ordered).reshape(values.shape)

    order = flat.argsort()
    order += chains * draws * np.arange(variables)[:, None]
    scores = np.empty(values.size)
    if flat.shape == ordered.shape:
        scores[order] = _scores_by_position(ordered)
    else:
        for piece in np.array_split(order[0], 1 + order.size // SEARCH_VALUES):
            scores[piece] = _scores_of_subset(flat.take(piece), ordered[0])
    return scores.reshape(values.shape)


def fold(ordered: Array) -> tuple[Array, Array]:
    """The median, and the sorted distances from it. A NumPy `ordered` is overwritten."""
    size = ordered.shape[1]
    median = ordered[:, (size - 1) // 2] / 2 + ordered[:, size // 2] / 2
    ordered -= median[:, None]
    if namespace(ordered) is jnp:
        return median, jnp.sort(abs(ordered))
    np.abs(ordered, out=ordered).sort()
    return median, ordered


def _score(below: Array, above: Array, size: int) -> Array:
    """Blom's score for a value with so many draws strictly below it and above it."""
    xp = namespace(below)
    ndtri = jax_special.ndtri if xp is jnp else special.ndtri
    # Count from the nearer end, since probabilities close to 1 lose their digits.
    lead = (below - above).astype(float)
    return xp.copysign(ndtri(((size - abs(lead)) / 2 + 1 / 8) / (size + 1 / 4)), lead)


def _scores_by_search(values: Array, ordered: Array) -> Array:
    size = len(ordered)
    return _score(ordered.searchsorted(values), size - ordered.searchsorted(values, "right"), size)


def _scores_of_subset(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """`_scores_by_search` for sorted values, which need only a window that stays in cache."""
    offset = ordered.searchsorted(values[0])
    window = ordered[offset : ordered.searchsorted(values[-1], "right")]
    starts, counts = _runs(values[None])
    distinct = values[starts]
    first = window.searchsorted(distinct)
    # Repeats mostly lie in one chain, so few values need a second search for their run's end.
    end = first + counts
    longer = window.take(end, mode="clip") == distinct
    end[longer] = window.searchsorted(distinct[longer], "right")
    return _score(offset + first, len(ordered) - offset - end, len(ordered)).repeat(counts)


def _scores_by_position(ordered: np.ndarray) -> np.ndarray:
    size = ordered.shape[1]
    table = _score_table(size)
    tied = ordered[:, 1:] == ordered[:, :-1]
    if not tied[:, 1:].any():  # no ties, but for the first pair, which folding makes equal
        scores = np.tile(table[::2], (len(ordered), 1))
        scores[tied[:, 0], :2] = table[1]
        return scores
    starts, counts = _runs(ordered)
    return table.take(2 * (starts % size) + counts - 1).repeat(counts).reshape(ordered.shape)


@functools.lru_cache(maxsize=4)
def _score_table(size: int) -> np.ndarray:
    """The scores of the ranks 1, 1.5, 2, ..., `size`. Importing SciPy would take longer."""
    probabilities = (np.arange(size) / 2 + 5 / 8) / (size + 1 / 4)
    lower = np.fromiter(map(statistics.NormalDist().inv_cdf, probabilities.tolist()), float)
    return np.concatenate([lower, -lower[-2::-1]])


def _runs(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat index and the length of each run of equal values within a row."""
    new = np.ones(ordered.shape, bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=new[:, 1:])
    starts = np.flatnonzero(new)
    return starts, np.diff(starts, append=ordered.size)
