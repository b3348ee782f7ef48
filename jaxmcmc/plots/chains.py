"""Plots that compare chains: traces, autocorrelations and ranks."""

from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from jaxmcmc import diagnostics
from jaxmcmc.plots import canvas
from jaxmcmc.plots.canvas import CHAIN_COLOURS, MAIN, MAX_CHAINS, MUTED, chain_style
from jaxmcmc.plots.variables import Names, remark, select
from jaxmcmc.results.base import BaseResult

TRACE_COLUMNS = 600  # about one for each pixel
RANK_BINS = 20
RANK_ROWS = 50


def trace(
    result: BaseResult, names: Names = None, *, warmup: bool = False, max_variables: int = 12
) -> Figure:
    """Each variable against the draw number, with divergences and NUTS's depth limit marked.

    `warmup=True` shows the warm-up too, shaded and at negative numbers. Of more than eight chains,
    those with the lowest, median and highest mean are drawn, over bands that cover them all.
    """
    variables, note, events = select(result, names, max_variables, warmup=warmup)
    kept = select(result, names, 1).variables[0].draws.shape[1]
    columns = 1 if len(variables) <= 4 else 2
    figure, axes = canvas.panels(
        len(variables), "draw", columns=columns, panel=(8 if columns == 1 else 5.5, 1.7)
    )
    for ax, (name, x) in zip(axes, variables):
        start, draws = kept - x.shape[1], x[:, -kept:]
        _draw_traces(ax, np.where(np.isfinite(x), x, np.nan), start)
        if start:
            ax.axvspan(start, 0, color="0.93", zorder=0, label="warm-up")
        for row, (mask, style) in enumerate(events):
            steps = np.flatnonzero(mask.any(axis=0))
            steps = steps[np.unique(steps * TRACE_COLUMNS // x.shape[1], return_index=True)[1]]
            heights = np.full(len(steps), 0.03 + 0.07 * row)
            ax.plot(steps, heights, "|", transform=ax.get_xaxis_transform(), **style)
        ax.set_xlim(start, max(draws.shape[1] - 1, 1))
        ax.locator_params(axis="x", nbins=8, integer=True)
        ax.locator_params(axis="y", integer=draws.dtype.kind == "i")
        canvas.title(ax, name, remark(draws))
    return canvas.finish(figure, note)


def autocorrelation(
    result: BaseResult, names: Names = None, *, max_lag: int | None = None, max_variables: int = 12
) -> Figure:
    """Each chain's autocorrelation; for more than eight chains, their median and range.

    By default the lags go on until the correlation has died away, or for half of the draws.
    """
    variables, note, _ = select(result, names, max_variables)
    limit = variables[0].draws.shape[1] // 2 if max_lag is None else max_lag
    correlations = [_correlations(draws, limit, trim=max_lag is None) for _, draws in variables]
    figure, axes = canvas.panels(len(variables), "lag")
    for ax, (name, draws), (lags, rho) in zip(axes, variables, correlations):
        stuck = np.isnan(rho[:, 0])
        if len(rho) <= MAX_CHAINS:
            for chain, values in enumerate(rho):
                ax.plot(lags, values, linewidth=1.2, **chain_style(chain, len(rho)))
        elif not stuck.all():
            _draw_bands(ax, lags, rho[~stuck], rho[~stuck], len(rho))
            ax.plot(lags, np.median(rho[~stuck], axis=0), color=MAIN, label="median")
        ax.axhline(0, color=MUTED, linewidth=0.6)
        ax.set(xlim=(0, max(lags[-1], 1)), ylim=(min(ax.get_ylim()[0], -0.1), 1.05))
        ax.locator_params(axis="x", integer=True)
        frozen = f"{stuck.sum():,} of {len(rho):,} chains constant" if stuck.any() else ""
        canvas.title(ax, name, remark(draws) or frozen)
    return canvas.finish(figure, "Autocorrelation within each chain", note)


def rank(result: BaseResult, names: Names = None, *, max_variables: int = 12) -> Figure:
    """Each chain's histogram of ranks among all chains, which is flat if they agree.

    For more than eight chains, each is a row of colours instead, in order of mean rank.
    """
    variables, note, _ = select(result, names, max_variables)
    if not result.has_chains:
        raise ValueError("a rank plot compares chains, and this result has none")
    figure, axes = canvas.panels(len(variables), "rank, as a fraction of all draws")
    for ax, (name, draws) in zip(axes, variables):
        shares = _rank_shares(draws)
        if len(shares) <= MAX_CHAINS:
            _draw_rank_histograms(ax, shares)
        else:
            _draw_rank_image(ax, shares)
        canvas.title(ax, name, remark(draws))
    if axes[0].images:
        label = "draws, relative to an even share"
        figure.colorbar(axes[0].images[0], ax=axes, label=label, extend="max", aspect=35)
    return canvas.finish(figure, note)


def _draw_traces(ax: Axes, x: np.ndarray, start: int) -> None:
    chains, length = x.shape
    # Far more draws than pixels look the same as the extremes within each pixel.
    width = length // TRACE_COLUMNS if length > 4 * TRACE_COLUMNS else 1
    firsts = np.arange(0, length, width)
    lows, highs = (extreme.reduceat(x, firsts, axis=1) for extreme in (np.fmin, np.fmax))
    steps = start + firsts
    if chains > MAX_CHAINS:
        _draw_bands(ax, steps, lows, highs, chains)
    for chain, style in _chains_to_draw(x):
        if width == 1:
            marker = "." if length < 30 else ""
            ax.plot(steps, lows[chain], linewidth=0.7, alpha=0.8, marker=marker, **style)
        else:
            ax.fill_between(steps, lows[chain], highs[chain], linewidth=0.7, alpha=0.45, **style)


def _chains_to_draw(x: np.ndarray) -> list[tuple[int, dict[str, Any]]]:
    chains = len(x)
    if chains <= MAX_CHAINS:
        return [(chain, chain_style(chain, chains)) for chain in range(chains)]
    # The extreme chains are the likeliest to be stuck.
    picked = np.argsort(x.mean(axis=1))[[0, chains // 2, -1]]
    return [
        (chain, {"color": colour, "label": f"{kind} mean"})
        for chain, colour, kind in zip(picked, CHAIN_COLOURS, ("lowest", "median", "highest"))
    ]


def _draw_bands(ax: Axes, at: np.ndarray, lows: np.ndarray, highs: np.ndarray, n: int) -> None:
    """Shade the range of all `n` chains, and more darkly that of the central 90%."""
    # Sorting puts NaN last, so each column's finite values come first.
    lows, negated_highs = np.sort(lows, axis=0), np.sort(-highs, axis=0)
    finite = np.isfinite(lows).sum(axis=0)
    for tail, colour, label in (0, "0.87", f"all {n:,} chains"), (0.05, "0.7", "central 90%"):
        edge = (tail * finite).astype(int), np.arange(len(at))
        ax.fill_between(at, lows[edge], -negated_highs[edge], color=colour, label=label)


def _correlations(draws: np.ndarray, max_lag: int, *, trim: bool) -> tuple[np.ndarray, np.ndarray]:
    """The lags worth drawing, and each chain's autocorrelation at them."""
    rho = diagnostics.autocorrelation(draws, max_lag)
    count = rho.shape[1]
    if trim:
        faded = np.flatnonzero(abs(np.nan_to_num(rho).mean(axis=0)) < 0.05)
        count = min(count, max(21, 3 * faded[0])) if faded.size else count
    lags = np.arange(0, count, max(1, count // TRACE_COLUMNS))
    return lags, rho[:, lags]


def _rank_shares(draws: np.ndarray) -> np.ndarray:
    """Each chain's count in each bin of ranks, as a multiple of an even share.

    Tied draws are spread over all the ranks they hold, so that discrete variables look flat too.
    """
    pooled = np.sort(draws[np.isfinite(draws)])
    if not pooled.size:
        return np.zeros((len(draws), RANK_BINS))
    ranks = np.linspace(0, pooled.size, RANK_BINS + 1)
    cuts = pooled[np.minimum(ranks.astype(int), pooled.size - 1)]
    cumulative = []
    for position, cut in zip(ranks, cuts):
        below, tied = (draws < cut).sum(axis=1), (draws == cut).sum(axis=1)
        cumulative.append(below + tied * (position - pooled.searchsorted(cut)) / tied.sum())
    return np.diff(cumulative, axis=0).T * (len(draws) * RANK_BINS / pooled.size)


def _draw_rank_histograms(ax: Axes, shares: np.ndarray) -> None:
    edges = np.linspace(0, 1, RANK_BINS + 1)
    height = 0.9 / max(shares.max(), 1.3)
    for chain, values in enumerate(shares):
        colour = CHAIN_COLOURS[chain]
        ax.stairs(chain + height * values, edges, baseline=chain, fill=True, color=colour)
        ax.axhline(chain + height, color="black", linewidth=0.6, linestyle="--")
    ax.set(xlim=(0, 1), ylim=(0, len(shares)), ylabel="chain")
    ax.set_yticks(np.arange(len(shares)) + height / 2, map(str, range(len(shares))))


def _draw_rank_image(ax: Axes, shares: np.ndarray) -> None:
    ordered = shares[np.argsort(shares @ np.arange(RANK_BINS))]
    # A row shows the most uneven of its chains, since a mean would hide a single stuck one.
    groups = np.array_split(ordered, min(len(shares), RANK_ROWS))
    rows = [group[group.var(axis=1).argmax()] for group in groups]
    extent = 0, 1, 0, len(shares)
    ax.imshow(rows, "RdBu_r", vmin=0, vmax=2, aspect="auto", origin="lower", extent=extent)
    ax.set_ylabel("chains, by mean rank")
