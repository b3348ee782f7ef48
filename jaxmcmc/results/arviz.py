"""Draws as the DataTree that ArviZ reads."""

import difflib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
lazy import xarray

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.inputs import list_shape
from jaxmcmc.core.names import named_leaves
from jaxmcmc.results.axes import Axes, Dims
from jaxmcmc.version import VERSION

_SAMPLE_DIMS = ["chain", "draw"]
_ATTRIBUTES = {"inference_library": "jaxmcmc", "inference_library_version": VERSION}

_OF_DRAWS = ("posterior", "sample_stats", "log_likelihood", "log_prior", "posterior_predictive")
"""ArviZ's groups that have a value for each draw of the posterior."""
_OF_DATA = ("observed_data", "constant_data", "predictions_constant_data")
_KNOWN = (*_OF_DRAWS, *_OF_DATA, "predictions", "prior", "prior_predictive", "dims", "coords")


class _Variable(NamedTuple):
    name: str
    values: np.ndarray
    leading: list[str]
    """The names of the axes before its own."""
    pointwise: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[len(self.leading) :]


def to_arviz(
    groups: Mapping[str, PyTree],
    batch: tuple[int, ...],
    own: Axes,
    dims: Dims | None,
    coords: Mapping[str, Any] | None,
) -> xarray.DataTree:
    """Draws have leading (*batch, chain, draw) axes. `dims` and `coords` add to `own`."""
    try:
        from_groups = xarray.DataTree.from_dict
    except ImportError as error:
        raise ImportError("to_arviz() needs ArviZ: pip install arviz") from error

    found: dict[str, list[_Variable]] = {}
    for group in sorted(groups, key=lambda group: group in _OF_DATA):
        if groups[group] is not None and (
            variables := _variables(group, groups[group], batch, found)
        ):
            found[group] = variables
    named = [x for group in found if group != "sample_stats" for x in found[group]]
    if unknown := (dims or {}).keys() - (names := dict.fromkeys(x.name for x in named)):
        raise ValueError(f"dims names {min(unknown)!r}, but the variables are {list(names)[:12]}.")
    drawn = found.get("posterior", ())
    reshaped = {x.name for x in drawn if not own.fits(x.name, x.shape)}
    dims = {name: x for name, x in own.dims.items() if name not in reshaped} | dict(dims or {})
    coords = coords or {}
    used = {axis for x in named for axis in _axes(x, dims)}
    if unknown := {name for name in coords if _legal(name) not in used}:
        raise ValueError(
            f"coords labels {min(unknown)!r}, but no axis has that name. Give it in dims."
        )
    labels = {_legal(name): _index(x) for name, x in {**own.coords, **coords}.items()}
    apart = {axis: x for axis, x in labels.items() if axis not in _SAMPLE_DIMS}
    return from_groups(
        {
            group: _dataset(
                variables,
                {} if group == "sample_stats" else dims,
                labels if group in _OF_DRAWS else apart,
            )
            for group, variables in found.items()
        }
    )


def with_divergences(stats: dict[str, Any]) -> dict[str, Any]:
    """ArviZ looks for one `diverging`, and a saved Gibbs run may have only its blocks'."""
    blocks = [x for name, x in stats.items() if name.endswith(".diverging")]
    return {"diverging": functools.reduce(np.logical_or, blocks)} | stats if blocks else stats


def with_chain_axis(groups: Mapping[str, PyTree], leading: tuple[int, ...]) -> dict[str, PyTree]:
    """For a sampler without chains, whose `apply` makes arrays with these `leading` axes."""

    def one_chain(x: Any) -> Any:
        return np.expand_dims(x, len(leading) - 1) if np.shape(x)[: len(leading)] == leading else x

    return {
        group: tree if group in _OF_DATA else jax.tree.map(one_chain, tree)
        for group, tree in groups.items()
    }


def _variables(
    group: str, tree: PyTree, batch: tuple[int, ...], earlier: dict[str, list[_Variable]]
) -> list[_Variable]:
    if close := group not in _KNOWN and difflib.get_close_matches(group, _KNOWN, 1, 0.85):
        raise TypeError(f"ArviZ has no group {group!r}. Did you mean {close[0]!r}?")
    tree = dict(tree) if hasattr(tree, "columns") else tree
    leaves = named_leaves(tree, lambda node: bool(list_shape(node)))
    runs = [f"run_{axis}" if axis else "run" for axis in range(len(batch))]
    ranks = {x.name: len(x.shape) for each in earlier.values() for x in each}
    first = next(iter(earlier.get("posterior", ())), None)
    drawn = first and first.values.shape[: len(batch) + 2]

    def variable(name: str, x: np.ndarray) -> _Variable:
        fits = drawn is None or x.shape[: len(drawn)] == drawn
        if group in _OF_DATA or (group not in _KNOWN and "warmup" not in group and not fits):
            by_run = x.shape[: len(batch)] == batch and x.ndim != ranks.get(name)
            return _Variable(name, x, runs * by_run)
        if x.ndim < len(batch) + 2 or (group in _OF_DRAWS and not fits):
            raise ValueError(
                f"{group}[{name!r}] has shape {x.shape}, but it must begin with the axes "
                f"({', '.join(runs + _SAMPLE_DIMS)}){f', of sizes {drawn}' * (group in _OF_DRAWS)}"
                ". result.apply makes such arrays."
            )
        return _Variable(name, x, runs + _SAMPLE_DIMS, group.startswith("log_"))

    return [variable(name, np.asarray(x)) for name, x in leaves]


def _dataset(variables: list[_Variable], dims: Dims, labels: Mapping[str, Any]) -> xarray.Dataset:
    axes = [_axes(x, dims) for x in variables]
    sizes = {axis: n for x, own in zip(variables, axes) for axis, n in zip(own, x.values.shape)}
    arrays: dict[str, Any] = {}
    for (name, x, *_), own in zip(variables, axes):
        label = _legal(name)
        while label in sizes or label in arrays:
            label += "_"
        arrays[label] = (own, x, {} if label == name else {"long_name": name})
    ticks = {axis: labels.get(axis, np.arange(size)) for axis, size in sizes.items()}
    sampled = {"sample_dims": _SAMPLE_DIMS} if "draw" in sizes else {}
    return xarray.Dataset(arrays, ticks, _ATTRIBUTES | sampled)


def _axes(x: _Variable, dims: Dims) -> list[str]:
    given, own = dims.get(x.name, ()), len(x.shape)
    given = [given] if isinstance(given, str) else list(given)
    # A multivariate observation has one log likelihood for all of its last axes.
    if len(given) > own and not x.pointwise:
        raise ValueError(f"dims gives {x.name!r} the axes {given}, but one draw of it has {own}.")
    given = [*given, *[None] * own][:own]
    return x.leading + [_legal(axis or f"{x.name}_dim_{i}") for i, axis in enumerate(given)]


def _index(labels: Any) -> np.ndarray:
    """A label that is a tuple, as those of a pandas MultiIndex are, becomes text."""
    return np.asarray([str(x) if isinstance(x, tuple) else x for x in labels])


def _legal(name: str) -> str:
    """xarray and netCDF read a slash as a path, so a division slash stands in for it."""
    return name.replace("/", "\N{DIVISION SLASH}") or "_"
