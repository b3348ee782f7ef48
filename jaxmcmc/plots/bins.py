"""The range and the bins of a histogram."""

import numpy as np

MAX_INTEGER_BARS = 200


def visible_range(finite: np.ndarray) -> tuple[float, float]:
    """All of the draws, unless outliers would squash the rest."""
    if not finite.size:
        return 0, 1
    lowest, left, right, highest = np.quantile(finite, [0, 0.05, 0.95, 1])
    reach = 1.5 * (right - left) or np.inf
    low, high = max(lowest, left - reach), min(highest, right + reach)
    return (low, high) if highest - lowest > 1.5 * (high - low) else (lowest, highest)


def bin_edges(finite: np.ndarray, max_bins: int) -> np.ndarray:
    """Equal bins over the visible range. Each integer has its own, if there is room."""
    if finite.dtype.kind == "i":
        low, high = finite.min(), finite.max()
        if high - low >= MAX_INTEGER_BARS:
            low, high = np.round(visible_range(finite))
        width = 1 if high - low < MAX_INTEGER_BARS else np.ceil((high - low + 1) / max_bins)
        return low - 0.5 + width * np.arange((high - low) // width + 2)
    low, high = visible_range(finite)
    if low == high:
        return low + (abs(low) or 1) * np.array([-0.1, -0.005, 0.005, 0.1])
    bins = int(np.clip(3 * finite.size ** (1 / 3), 10, max_bins))
    # Draws a few rounding errors apart leave room for fewer bins.
    return np.unique(np.linspace(low, high, bins + 1))
