"""A few variables' draws, split into half chains, and the passes that read them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxmcmc.core.arrays import namespace
from jaxmcmc.diagnostics.arrays import VALUES_IN_FLIGHT, Array, as_float, map_threads

MIN_DRAWS = 4  # two in each half, for a variance
GROUP_VALUES = 2**18
PROBABILITIES = (0.05, 0.5, 0.95)


class Moments(NamedTuple):
    """All that R-hat and ESS need to know about a series."""

    means: Array  # (variable, half chain)
    within: Array  # (variable,): the mean of the half chains' variances
    length: int  # of a half chain
    autocovariance: Array | None  # (variable, lag), averaged over half chains


class Batch:
    """Draws shaped (variable, chain, draw), held as groups of half chains.

    First halves come before second halves; chains too short to split stay whole. There is one
    group, unless a variable is so long that it is better read a few half chains at a time.
    """

    def __init__(self, x: Array) -> None:
        self.xp = xp = namespace(x)
        _, chains, self.draws = x.shape
        self.size = chains * self.draws
        streamed = xp is np and self.size > VALUES_IN_FLIGHT // 2
        if not streamed:
            x = as_float(x)

        splits = self.draws >= MIN_DRAWS
        self.length = n = self.draws // 2 if splits else self.draws
        halves = [x[..., :n], x[..., -n:]] if splits else [x]
        if streamed:
            step = max(1, GROUP_VALUES // n)
            self.groups = [half[:, i : i + step] for half in halves for i in range(0, chains, step)]
        else:
            self.groups = [xp.concatenate(halves, axis=1)]
        # Splitting drops the middle draw of an odd length, but means and quantiles count it.
        self.parts = [*self.groups, x[..., n : n + 1]] if splits and self.draws % 2 else self.groups

        self.origin = as_float(x[:, 0, 0])
        spread = as_float(x.max(axis=(1, 2))) - as_float(x.min(axis=(1, 2)))
        self.finite = xp.isfinite(spread)
        self.unit = xp.where(spread > 0, spread, 1)
        self.frozen = xp.stack([(g == g[..., :1]).all(axis=(1, 2)) for g in self.groups]).all(0)

    def standardize(self, values: Array) -> Array:
        """Values within [-1, 1], whose squares neither overflow, vanish nor drown in an offset."""
        values = values - self.origin[:, None, None]
        values /= self.unit[:, None, None]
        return values

    def mean_and_sd(self) -> tuple[Array, Array]:
        def total(fn: Callable[[Array], Array]) -> Array:
            return sum(self._map(lambda x: fn(self.standardize(x)).sum(axis=(1, 2)), self.parts))

        mean = total(lambda x: x) / self.size
        variance = total(lambda x: (x - mean[:, None, None]) ** 2) / (self.size - 1)
        return self.origin + self.unit * mean, self.unit * self.xp.sqrt(variance)

    def sorted_halves(self) -> Array:
        return self._sorted(self.groups)

    def quantiles_and_sorted_halves(self) -> tuple[list[Array], Array]:
        """The quantiles at `PROBABILITIES` as well, from the same sort if the length is even."""
        ordered = self._sorted(self.parts)
        quantiles = [_quantile(ordered, probability) for probability in PROBABILITIES]
        if self.parts is not self.groups:
            del ordered  # never two copies of a long variable at once
            ordered = self.sorted_halves()
        return quantiles, ordered

    def moments(self, series: Callable[[Array], Array], *, lags: bool) -> Moments:
        """The moments of `series(draws)`, a fresh array that may be overwritten."""
        xp, n = self.xp, self.length
        padded = padded_length(n, n - 1)

        def measure(group: Array) -> tuple[Array, Array, Array]:
            values = series(group)
            means = xp.einsum("vcd->vc", values) / n
            values -= means[..., None]
            squares = xp.einsum("vcd,vcd->v", values, values)
            return means, squares, power(values, padded).real.sum(axis=1) if lags else 0

        means, squares, spectrum = [], 0, 0
        for group_means, group_squares, group_spectrum in self._map(measure, self.groups):
            means.append(group_means)
            squares += group_squares
            spectrum += group_spectrum
        all_means = xp.concatenate(means, axis=1)
        halves = all_means.shape[1]
        # The transform is linear, so one inverse serves all the half chains.
        autocovariance = xp.fft.irfft(spectrum, padded)[:, :n] / (halves * n) if lags else None
        return Moments(all_means, squares / (halves * max(n - 1, 1)), n, autocovariance)

    def _map[T](self, fn: Callable[[Array], T], parts: list[Array]) -> Iterator[T]:
        return map_threads(lambda part: fn(as_float(part)), parts, parts[0].size)

    def _sorted(self, parts: list[Array]) -> Array:
        shapes = [(len(part), part.shape[1] * part.shape[2]) for part in parts]
        if self.xp is not np:
            return self.xp.sort(self.xp.hstack([p.reshape(s) for p, s in zip(parts, shapes)]))
        ends = np.cumsum([size for _, size in shapes])
        pooled = np.empty((len(parts[0]), ends[-1]))
        for part, shape, end in zip(parts, shapes, ends):
            pooled[:, end - shape[1] : end] = part.reshape(shape)
        pooled.sort()
        return pooled


def padded_length(draws: int, max_lag: int) -> int:
    """A quick FFT length at which lags up to `max_lag` do not wrap around."""
    last = draws + max_lag - 1
    return min(odd << (last // odd).bit_length() for odd in (1, 3, 5, 9, 15, 25, 27, 45))


def power(centred: Array, padded: int) -> Array:
    """The power spectrum along the last axis, whose inverse holds the sums of lagged products."""
    xp = namespace(centred)
    # NumPy transforms several rows at once only if it need not pad them itself.
    zeros = xp.broadcast_to(0.0, (*centred.shape[:-1], padded - centred.shape[-1]))
    spectrum = xp.fft.rfft(xp.concatenate([centred, zeros], axis=-1))
    spectrum *= spectrum.conj()
    return spectrum


def _quantile(ordered: Array, probability: float) -> Array:
    last = ordered.shape[1] - 1
    index, fraction = divmod(probability * last, 1)
    low, high = ordered[:, int(index)], ordered[:, min(int(index) + 1, last)]
    return low + fraction * (high - low)
