"""Figures, labels and colours. Matplotlib is slow to import, so it is loaded on first use."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
lazy import matplotlib.pyplot as plt
lazy from matplotlib import font_manager, rcParams
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

# Told apart with any kind of colour vision. Red is kept for faults.
CHAIN_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#332288", "#999933", "0.3")
MAX_CHAINS = len(CHAIN_COLOURS)
MAIN, BARS, MUTED, ALARM = CHAIN_COLOURS[0], "#73b1d5", "0.4", "#d7191c"
EVENTS = {
    "diverging": {"color": ALARM, "label": "divergence"},
    "reached_max_treedepth": {"color": "black", "label": "depth limit"},
}
"""The stats that plots mark."""


def grid(rows: int, columns: int, panel: tuple[float, float]) -> tuple[Figure, np.ndarray]:
    """A figure of panels that each measure `panel` inches."""
    size = max(panel[0] * columns, 6), max(panel[1] * rows + 0.7, 3.4)
    figure, axes = plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize="small")
        ax.locator_params(nbins=5)
        for axis in ax.xaxis, ax.yaxis:
            axis.get_offset_text().set_fontsize("small")
    return figure, axes


def panels(
    count: int, xlabel: str = "", *, columns: int = 3, panel: tuple[float, float] = (3.6, 2.3)
) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels in rows of at most `columns`."""
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    figure, axes = grid(rows, columns, panel)
    for spare in axes.flat[count:]:
        spare.remove()
    for ax in axes.flat[count - columns : count]:
        ax.set_xlabel(xlabel)
    return figure, list(axes.flat[:count])


def title(ax: Axes, name: str, *remarks: str) -> None:
    text = "; ".join(filter(None, remarks))
    ax.set_title(f"{name}  ({text})" if text else name, fontsize="medium", **as_typed(name))


def finish(figure: Figure, *notes: str) -> Figure:
    """Put the notes above the panels, and below them one legend for all."""
    if text := "\n".join(filter(None, notes)):
        figure.suptitle(text, fontsize="small", color=MUTED)
    entries = {
        label: handle
        for ax in figure.axes
        for handle, label in zip(*ax.get_legend_handles_labels())
    }
    if entries:
        columns = int(figure.get_figwidth() / 1.3)
        figure.legend(
            entries.values(),
            entries.keys(),
            loc="outside lower center",
            ncols=columns,
            frameon=False,
            fontsize="small",
        )
    return figure


def chain_style(chain: int, chains: int) -> dict[str, Any]:
    return {"color": CHAIN_COLOURS[chain], "label": f"chain {chain}" if chains > 1 else None}


def as_typed(name: str) -> dict[str, Any]:
    """Text settings with no mathematics, and with an installed font that has every character."""
    families = list(rcParams["font.family"])

    def covers(path: Any, characters: Iterable[str]) -> set[str]:
        font = font_manager.get_font(path)
        return {character for character in characters if font.get_char_index(ord(character))}

    missing = set(name) - covers(font_manager.findfont(font_manager.FontProperties()), name)
    for font in font_manager.fontManager.ttflist if missing else ():
        # Matplotlib's own last resort has a placeholder box for everything.
        if font.name.startswith("Last Resort"):
            continue
        try:
            found = covers(font.fname, missing)
        except OSError, RuntimeError:  # the list of fonts is a cache, and can be stale
            continue
        if found:
            families.append(font.name)
            missing -= found
        if not missing:
            break
    return {"parse_math": False, "usetex": False, "fontfamily": families}
