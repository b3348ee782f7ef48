"""Plots of the pooled draws: one variable at a time, or two."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import PowerNorm
lazy from matplotlib.figure import Figure

from jaxmcmc.plots import canvas
from jaxmcmc.plots.bins import bin_edges
from jaxmcmc.plots.canvas import BARS, MAIN, MUTED
from jaxmcmc.plots.target import Curve, target_curve
from jaxmcmc.plots.variables import Names, Variable, remark, select
from jaxmcmc.results.base import BaseResult

type LogDensity = Callable[..., Any]

MAX_POINTS = 5000


def density(
    result: BaseResult,
    logdensity: LogDensity | Mapping[str, LogDensity] | None = None,
    *,
    data: Any = None,
    support: tuple[float, float] = (-np.inf, np.inf),
    names: Names = None,
    max_variables: int = 12,
) -> Figure:
    """A histogram of each variable, with the normalised target over it if that is given.

    `logdensity` is the unnormalised log density of a position that holds one scalar, or a dict
    from names to the marginal log densities of scalars. Each takes `data` last if it is given.
    It counts as zero where it is NaN, and outside `support`, which is inclusive.
    """
    variables, note, _ = select(result, names, max_variables)
    marginals = _marginals(result, logdensity)
    if np.shape(support) != (2,) or not support[0] < support[1]:
        raise ValueError(f"support must be (low, high) with low < high, not {support!r}")
    histograms = [_Histogram(variable, max_bins=100) for variable in variables]
    curves = {
        h.name: target_curve(marginals[h.name], data, h.edges, support, discrete=h.discrete)
        for h in histograms
        if h.name in marginals and h.finite.size
    }
    figure, axes = canvas.panels(len(variables))
    for ax, histogram in zip(axes, histograms):
        histogram.draw(ax, label="draws" if curves else None)
        curve = curves.get(histogram.name)
        if curve:
            ax.autoscale()
            _draw_curve(ax, curve, discrete=histogram.discrete)
        ax.set_ylim(bottom=0)
        cut = "target cut at the draws" if curve and curve.cut else ""
        canvas.title(ax, histogram.name, *histogram.remarks(), cut)
    return canvas.finish(figure, note)


def pairs(result: BaseResult, names: Names = None, *, max_variables: int = 5) -> Figure:
    """Each variable against each other one, with divergences in red and histograms between.

    Draws at NUTS's depth limit are black. More than 5,000 draws are shown by shading, not dots.
    """
    variables, note, events = select(result, names, max_variables)
    histograms = [_Histogram(variable, max_bins=50) for variable in variables]
    count = len(variables)
    figure, axes = canvas.grid(count, count, (max(2, 6 / count),) * 2)
    for (row, column), ax in np.ndenumerate(axes):
        x, y = histograms[column], histograms[row]
        if column > row:
            ax.remove()
            continue
        if column == row:
            x.draw(ax)
            ax.set_yticks([])
            ax.spines["left"].set_visible(False)
            canvas.title(ax, x.name, remark(x.values))
        else:
            _draw_pair(ax, x, y, events)
            ax.set_ylim(y.limits)
            ax.locator_params(axis="y", integer=y.discrete)
        ax.set_xlim(x.limits)
        ax.locator_params(axis="x", nbins=4, integer=x.discrete)
        if row == count - 1:
            ax.set_xlabel(x.name, **canvas.as_typed(x.name))
        if column == 0 and row:
            ax.set_ylabel(y.name, **canvas.as_typed(y.name))
        ax.tick_params(labelbottom=row == count - 1, labelleft=column == 0)
        ax.xaxis.get_offset_text().set_visible(row == count - 1)
        ax.yaxis.get_offset_text().set_visible(column == 0)
    outside = max(histogram.outside for histogram in histograms)
    cropped = f"Up to {_percent(outside)} of a variable's draws are out of view" if outside else ""
    return canvas.finish(figure, note, cropped)


class _Histogram:
    """One variable's pooled draws, and their bins."""

    def __init__(self, variable: Variable, max_bins: int) -> None:
        self.name, self.values = variable.name, variable.draws.ravel()
        self.discrete = self.values.dtype.kind == "i"
        self.finite = self.values[np.isfinite(self.values)]
        self.edges = bin_edges(self.finite, max_bins)
        self.counts = np.histogram(self.finite, self.edges)[0]
        self.outside = (self.finite.size - self.counts.sum()) / self.values.size
        margin = 0.03 * (self.edges[-1] - self.edges[0])
        self.limits = self.edges[0] - margin, self.edges[-1] + margin

    def remarks(self) -> tuple[str, str]:
        return remark(self.values), f"{_percent(self.outside)} not shown" if self.outside else ""

    def draw(self, ax: Axes, label: str | None = None) -> None:
        if not self.discrete and remark(self.values) == "constant":  # which has no density
            text = f"always {self.values[0]:.6g}"
            ax.text(0.5, 0.5, text, color=MUTED, ha="center", transform=ax.transAxes)
            ax.set(xlim=self.limits, yticks=[])
            return
        # Draws out of view still count, so that the bars match the true density.
        widths = np.diff(self.edges)
        heights = self.counts / max(self.finite.size, 1) / widths
        style: dict[str, Any] = {"facecolor": BARS, "edgecolor": BARS, "label": label}
        if self.discrete and len(heights) <= 50:
            ax.bar(self.edges[:-1] + widths / 2, heights, 0.85 * widths, **style)
        else:
            # The outline keeps a spike visible when it is narrower than a pixel.
            ax.stairs(heights, self.edges, fill=True, linewidth=0.8, **style)
        ax.locator_params(axis="x", integer=self.discrete)

    @functools.cached_property
    def bin_of_draw(self) -> np.ndarray:
        """Counted from 1, with a bin before and after for the draws that are out of view."""
        closed = np.append(self.edges[:-1], np.nextafter(self.edges[-1], np.inf))
        return closed.searchsorted(self.values, "right")


def _draw_curve(ax: Axes, curve: Curve, *, discrete: bool) -> None:
    # Neither a pole of the target nor the spike of a stuck chain may flatten the other.
    top = 4 * min(ax.get_ylim()[1], curve.heights.max())
    style = "o" if discrete and len(curve.points) <= 100 else "-"
    ax.plot(curve.points, curve.heights, style, color="black", lw=1.3, ms=3.5, label="target")
    ax.set_ylim(top=min(top, ax.get_ylim()[1]) or None)


def _draw_pair(ax: Axes, x: _Histogram, y: _Histogram, events: list[Any]) -> None:
    # Dots on a lattice would hide each other.
    if x.values.size > MAX_POINTS or (x.discrete and y.discrete):
        shape = len(y.edges) + 1, len(x.edges) + 1
        cells = y.bin_of_draw * shape[1] + x.bin_of_draw
        counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)[1:-1, 1:-1]
        # The scale starts below zero so that a single draw is still visible.
        top = max(int(counts.max()), 1)
        norm = PowerNorm(0.5, -0.02 * top, top)
        ax.pcolormesh(x.edges, y.edges, np.ma.masked_equal(counts, 0), cmap="Blues", norm=norm)
    else:
        alpha = float(np.clip(15 / np.sqrt(x.values.size), 0, 0.8))
        ax.plot(x.values, y.values, ".", color=MAIN, markersize=4, markeredgewidth=0, alpha=alpha)
    for mask, style in reversed(events):  # divergences on top
        marked = np.flatnonzero(mask)[:: 1 + mask.sum() // MAX_POINTS]
        # Those out of view go on the edge, so that none is lost.
        at = (np.clip(h.values[marked], h.edges[0], h.edges[-1]) for h in (x, y))
        ax.plot(*at, ".", markersize=3.5, **style)


def _marginals(result: BaseResult, logdensity: Any) -> dict[str, LogDensity]:
    """Log densities of one scalar each, under the names that the panels have."""
    if logdensity is None:
        return {}
    if isinstance(logdensity, Mapping):
        if not all(map(callable, logdensity.values())):
            raise TypeError("each value of the logdensity dict must be a function")
        return {_only_scalar(result, name): fn for name, fn in logdensity.items()}
    if not callable(logdensity):
        raise TypeError(
            f"logdensity must be a function or a dict of them, not {logdensity!r}; "
            "to choose variables, pass names="
        )
    leading = 2 if result.has_chains else 1

    def of_scalar(x: jax.Array, *data: Any) -> Any:
        position = jax.tree.map(lambda leaf: x.reshape(leaf.shape[leading:]), result.draws)
        return logdensity(position, *data)

    return {_only_scalar(result, None): of_scalar}


def _only_scalar(result: BaseResult, name: str | None) -> str:
    (variable,), more, _ = select(result, name, max_variables=1)
    if more:
        raise ValueError(
            f"a curve needs one scalar, and {'the position' if name is None else repr(name)} has "
            f"several; pass a dict of marginal log densities, such as {{{variable.name!r}: ...}}"
        )
    return variable.name


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "<0.1%"
