"""A table of estimates and diagnostics, with one row per scalar of the draws."""

import dataclasses
import html
import math
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmcmc.core.names import named_leaves, of_run, split_run
from jaxmcmc.diagnostics import estimators
from jaxmcmc.diagnostics.arrays import chain_array, constant, real_array
from jaxmcmc.diagnostics.elements import Elements, Names
from jaxmcmc.results.axes import Axes

ESTIMATES = ("mean", "sd", "5%", "50%", "95%")
DIAGNOSTICS = ("mcse", "ess_bulk", "ess_tail", "rhat")
MAX_ROWS = 40
GAP = "..."
_OF_A_CONSTANT = {"sd": 0, "mcse": 0, "ess_bulk": np.nan, "ess_tail": np.nan, "rhat": np.nan}


def summarize(
    draws: Any,
    names: Names = None,
    *,
    chains: bool = True,
    excuse_constants: Any = False,
    caption: str = "",
    axes: Axes = Axes(),  # noqa: B008
    batch: tuple[int, ...] = (),
) -> Summary:
    """Summarise a pytree of arrays with leading (chain, draw) axes, after those of any `batch`.

    With `chains=False` there is no chain axis, and the diagnostics are left out. A constant
    variable fails them, unless `excuse_constants` says that its run has nothing stuck.
    """
    estimator = estimators.full_description if chains else estimators.description
    runs, leaves = len(batch), []
    for name, leaf in named_leaves(draws):
        label = f"the draws of {name!r}"
        x = leaf if chains else np.expand_dims(real_array(np.atleast_1d(leaf), label), runs)
        x = np.moveaxis(x, (runs, runs + 1), (0, 1)) if runs else x
        leaves.append((name, chain_array(x, label)))
    if not leaves:
        raise ValueError("there are no draws to summarise")
    elements = Elements([(name, x.shape[2 + runs :]) for name, x in leaves], axes.labels)
    numbers, rows = elements.select(names), np.full(len(elements), -1)
    rows[numbers] = np.arange(len(numbers))
    titles = ESTIMATES + DIAGNOSTICS * chains
    table = np.empty((len(titles), *batch, len(numbers)))
    fixed = np.empty(table.shape[1:], bool)
    for (_, x), own in zip(leaves, elements.by_leaf(rows)):
        if (chosen := own >= 0).any():
            x, own = (x, own) if chosen.all() else (x[..., chosen], own[chosen])
            table[..., own], fixed[..., own] = estimators.evaluate(estimator, x), constant(x)
    fixed &= np.expand_dims(np.logical_or(excuse_constants, not chains), -1)
    columns = dict(zip(titles, table.reshape(len(titles), -1)))
    for column in columns.keys() & _OF_A_CONSTANT:
        columns[column][fixed.ravel()] = _OF_A_CONSTANT[column]
    return Summary(elements, numbers, rows, batch, columns, fixed.ravel(), caption)


@dataclasses.dataclass(eq=False, repr=False)
class Summary:
    """Print it, or read `summary["beta"]["mean"]` for a leaf and `summary["beta[0]"]` for a row.

    For a batch of runs, those have the batch's axes first.
    """

    _elements: Elements
    _numbers: np.ndarray
    """The element in each of a run's rows."""
    _rows: np.ndarray
    """The row of each element, or -1."""
    _batch: tuple[int, ...]
    _columns: dict[str, np.ndarray]
    _fixed: np.ndarray
    """The rows that have nothing to explore."""
    _caption: str

    def __getitem__(self, name: str) -> dict[str, Any]:
        run, name = split_run(name) if self._batch else ((), name)
        try:
            rows = self._rows[self._elements.find(name)]
        except ValueError as error:
            if name in self._columns:
                raise KeyError(
                    f"{name!r} is a column. Name the variable first, or use summary.to_dict()."
                ) from None
            raise KeyError(*error.args) from None
        if np.any(rows < 0):
            raise KeyError(f"{name!r} is not among the names that this summary was given")
        shape = (*self._batch, len(self._numbers))
        return {title: x.reshape(shape)[run].take(rows, -1) for title, x in self._columns.items()}

    def __contains__(self, name: str) -> bool:
        try:
            self[name]
        except KeyError:
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        """The names of the rows."""
        return map(self._name, range(len(self)))

    def __len__(self) -> int:
        return len(self._fixed)

    def _name(self, row: int) -> str:
        *run, place = map(int, np.unravel_index(row, (*self._batch, len(self._numbers))))
        return of_run(tuple(run), self._elements.name(self._numbers[place]))

    def to_dict(self) -> dict[str, dict[str, float]]:
        """`{column: {row: value}}`, which `pandas.DataFrame` accepts."""
        names = list(self)
        return {column: dict(zip(names, x.tolist())) for column, x in self._columns.items()}

    def to_string(self, max_rows: int | None = None) -> str:
        """The table as text: all of it, or `max_rows` rows that include the worst."""
        table, note = self._cells(max_rows)
        widths = [max(map(_width, column)) for column in zip(*table)]
        lines = []
        for row in table:
            name, *numbers = row
            padded = name + " " * (widths[0] - _width(name))
            lines.append("  ".join([padded, *map(str.rjust, numbers, widths[1:])]).rstrip())
        return "\n".join(filter(None, [*lines, note, self._caption]))

    def __repr__(self) -> str:
        return self.to_string(MAX_ROWS)

    def _repr_html_(self) -> str:
        (header, *rows), note = self._cells(MAX_ROWS)
        head = "".join(f"<th>{column}</th>" for column in header)
        body = "".join(
            f'<tr><th style="text-align: left">{html.escape(name)}</th>'
            + "".join(f"<td>{number}</td>" for number in numbers)
            + "</tr>"
            for name, *numbers in rows
        )
        caption = f'<caption style="caption-side: bottom">{note}</caption>' if note else ""
        # These classes stop Jupyter from typesetting the text between two dollar signs.
        return (
            '<table class="tex2jax_ignore mathjax_ignore" style="text-align: right">'
            f"{caption}<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        ) + (f"<p>{html.escape(self._caption)}</p>" if self._caption else "")

    def _cells(self, max_rows: int | None) -> tuple[list[list[str]], str]:
        """The header and the rows as text, and a note if any rows are left out."""
        shown = self._rows_to_show(max_rows)
        table = [["", *self._columns]]
        for previous, row in zip([-1, *shown], [*shown, len(self)]):
            if row > previous + 1:
                table.append([GAP] + [""] * len(self._columns))
            if row < len(self):
                values = {column: float(x[row]) for column, x in self._columns.items()}
                table.append([_one_line(self._name(row)), *_format_row(values, self._fixed[row])])
        if len(shown) == len(self):
            return table, ""
        worst = ", including the worst by R-hat and ESS" if "rhat" in self._columns else ""
        return table, f"{len(shown)} of {len(self):,} rows{worst}; to_string() has them all."

    def _rows_to_show(self, max_rows: int | None) -> list[int]:
        if max_rows is None or len(self) <= max_rows:
            return list(range(len(self)))
        if max_rows < 1:
            raise ValueError(f"max_rows must be at least 1 or None, not {max_rows}")
        worst: list[int] = []
        if "rhat" in self._columns:
            scores: Any = [
                -self._columns["rhat"],
                self._columns["ess_bulk"],
                self._columns["ess_tail"],
            ]
            scores = np.where(self._fixed, np.inf, np.fmax(scores, -np.inf))
            nan_first = np.argsort(scores, kind="stable")
            worst = nan_first[:, : max(1, max_rows // 10)].T.ravel().tolist()
        # Then the first rows of every leaf, so that a large leaf cannot crowd out a small one.
        offsets = np.resize(self._elements.offsets()[self._numbers], len(self))
        leading = np.argsort(offsets, kind="stable")[:max_rows].tolist()
        return sorted(list(dict.fromkeys(worst + leading))[:max_rows])


def _format_row(row: dict[str, float], fixed: bool) -> list[str]:
    # The central interval gives the digits when outliers inflate the sd.
    spreads = [spread for spread in (row["sd"], row["95%"] - row["5%"]) if 0 < spread < math.inf]

    def cell(column: str, value: float) -> str:
        if fixed and math.isnan(value):
            return "-"
        if column == "rhat":
            return f"{value:.3f}" if value < 1000 else f"{value:.1e}"
        if column.startswith("ess"):
            return f"{value:.0f}"
        if fixed or not (spreads and math.isfinite(value)):
            return f"{value:z.15g}" if value.is_integer() else f"{value:.6g}"
        if column == "mcse":
            return _to_precision(value, (value or min(spreads)) / 10)
        # Not a power of ten, or rows with an sd near 1 would differ in their digits.
        return _to_precision(value, (row["sd"] if column == "sd" else min(spreads)) / 300)

    return [cell(column, value) for column, value in row.items()]


def _to_precision(value: float, resolution: float) -> str:
    """`value`, down to the decimal place of the first digit of `resolution`."""
    place = _exponent(resolution)
    if -7 <= place <= 3 and abs(value) < 1e12:
        return f"{value:z.{max(-place, 0)}f}"
    shown = _exponent(value) - place
    return f"{value:z.{min(max(shown, 0), 16)}e}"


def _exponent(value: float) -> int:
    return math.floor(math.log10(abs(value) or math.ulp(0)))


def _one_line(text: str) -> str:
    """With line breaks and other control characters spelt out."""
    return "".join(repr(x)[1:-1] if unicodedata.category(x) == "Cc" else x for x in text)


def _width(text: str) -> int:
    """Terminal columns: two for a wide character, none for a combining one."""
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in unicodedata.normalize("NFC", text)
        if unicodedata.category(character) not in ("Mn", "Me", "Cf")
    )
