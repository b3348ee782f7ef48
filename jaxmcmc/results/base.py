"""What the two result types have in common."""

import dataclasses
import functools
import html
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_traced, size_of, take
from jaxmcmc.core.names import of_run
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.diagnostics.elements import Names
from jaxmcmc.results.apply import apply
from jaxmcmc.results.arviz import to_arviz, with_chain_axis, with_divergences
from jaxmcmc.results.axes import Axes, Dims
from jaxmcmc.results.problems import Problem
from jaxmcmc.results.storage.contents import Contents, write
from jaxmcmc.results.storage.paths import PathLike
from jaxmcmc.results.summary import Summary, summarize
from jaxmcmc.version import VERSION

_SHOWN = 10
"""Problems in a notebook. A batch of runs may have thousands."""


def on_host[T](tree: T, purpose: str) -> T:
    if is_traced(tree):
        raise TypeError(f"{purpose} is read on the host. Return the result from jit first.")
    return jax.tree.map(np.asarray, tree)


def precision_of(tree: PyTree) -> np.dtype:
    """The dtype of its first leaf of floats."""
    dtypes = (x.dtype for x in jax.tree.leaves(tree) if x.dtype in (np.float32, np.float64))
    return next(dtypes, np.dtype(np.float64))


class Saved(Struct):
    """What a result reported when it was saved. It stands, whatever has changed in the library."""

    report: dict[str, Any]
    """`figures`, and for chains `acceptance_rate` and `block_acceptance`."""
    problems: tuple[Problem, ...] = static()
    method: str = static()
    blocks: tuple[str, ...] = static()
    """In the order of the sweep, which a dict in a pytree does not keep."""


class BaseResult(Struct):
    """The draws of one run, or after `vmap` of a batch of runs."""

    draws: PyTree
    _: dataclasses.KW_ONLY
    saved: Saved | None = None
    """In a loaded result, it takes the place of the sampler's own evidence."""
    axes: Axes = static(default=Axes())
    """The dims and coords of an adapter's model."""

    has_chains: ClassVar[bool]

    @property
    def figures(self) -> dict[str, Any]:
        """The sampler's own figures by name, such as `log_evidence`. Each is also an attribute."""
        return self.saved.report["figures"] if self.saved else self._figures()

    @functools.cached_property
    def problems(self) -> tuple[Problem, ...]:
        """Reasons to distrust the draws, each with what to do. Empty if the run is healthy."""
        if self.saved:
            return tuple(self._saved_problems(self.saved))
        runs, found = on_host(self, "problems"), []
        for run in np.ndindex(self._batch_shape):
            problems = take(runs, run)._find_problems()
            found += [Problem(problem.kind, of_run(run, problem)) for problem in problems]
        return tuple(found)

    def save(self, path: PathLike) -> None:
        """Write one file that `mc.load` reads. An earlier one is replaced whole, or not at all."""
        if is_traced(self):
            raise TypeError("save() works on the host. Return the result from jit first.")
        write(path, self._contents())

    def summary(self, names: Names = None) -> Summary:
        """A table of estimates and diagnostics, for the leaves or elements in `names`."""
        runs = on_host(self, "summary()")
        options: Any = {"chains": self.has_chains, "axes": self.axes, "batch": self._batch_shape}
        return summarize(runs.draws, names, **options | runs._summary_options())

    def apply(self, fn: Callable[..., PyTree], *, key: Any = None, data: PyTree = None) -> PyTree:
        """`fn(position)` for every draw, with the draws' leading axes, in the run's precision.

        With a `key` it is `fn(key, position)`, and each draw has its own. `data` comes last.
        """
        return apply(fn, self.draws, self._leading, self._dtype, key, data)

    def to_arviz(
        self, *, dims: Dims | None = None, coords: Mapping[str, Any] | None = None, **groups: PyTree
    ) -> Any:
        """The draws and stats for ArviZ. `dims` names a variable's axes, and `coords` labels them.

        Further groups, such as `log_likelihood` or `observed_data`, are dicts of arrays.
        """
        draws, stats, warmup = on_host(self, "to_arviz()")._as_chains()
        own = {
            "posterior": draws,
            "sample_stats": with_divergences(stats),
            "warmup_posterior": warmup,
        }
        if taken := own.keys() & groups:
            raise TypeError(f"The group {min(taken)!r} comes from the result itself.")
        if not self.has_chains:
            groups = with_chain_axis(groups, self._leading)
        return to_arviz(own | groups, self._batch_shape, self.axes, dims, coords)

    def _as_chains(self) -> tuple[PyTree, dict[str, Any], PyTree]:
        """The draws, stats and warm-up draws, with (chain, draw) axes after any batch's."""
        raise NotImplementedError

    def _summary_options(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def _leading(self) -> tuple[int, ...]:
        """The axes that every leaf of the draws begins with."""
        if not (leaves := jax.tree.leaves(self.draws)):
            raise ValueError("This result holds no draws: `keep` returned nothing.")
        return leaves[0].shape[: len(self._batch_shape) + self.has_chains + 1]

    @property
    def _dtype(self) -> np.dtype:
        """The precision of the run."""
        raise NotImplementedError

    def _contents(self) -> Contents:
        """What a file holds of this result."""
        raise NotImplementedError

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _figures(self) -> dict[str, Any]:
        raise NotImplementedError

    def _find_problems(self) -> Iterator[Problem]:
        """Those of one run, on the host."""
        raise NotImplementedError

    def _saved_problems(self, saved: Saved) -> Iterator[Problem]:
        yield from saved.problems

    def _facts(self) -> dict[str, Any]:
        return {
            "versions": {"jaxmcmc": VERSION, "jax": jax.__version__},
            "problems": [[problem.kind, str(problem)] for problem in self.problems],
            "axes": self.axes.as_json(),
        }

    def _one_run(self, purpose: str) -> Self:
        if self._batch_shape:
            raise ValueError(
                "This result holds a batch of runs. Pick one first: "
                "jax.tree.map(lambda x: x[0], result)."
            )
        return on_host(self, purpose)

    def _repr_html_(self) -> str | None:
        """For a notebook: the problems, above the summary."""
        if is_traced(self):
            return None
        items = "".join(f"<li>{html.escape(problem)}</li>" for problem in self.problems[:_SHOWN])
        more = f"<li>and {len(self.problems) - _SHOWN:,} more</li>" * (len(self.problems) > _SHOWN)
        warning = f"<p><b>These draws may be wrong:</b></p><ul>{items}{more}</ul>" * bool(items)
        table = self.summary()._repr_html_() if size_of(self.draws) else ""
        text = f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'
        return f'<div class="tex2jax_ignore mathjax_ignore">{warning}{table}{text}</div>'

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in dir(type(self)):  # not a figure: a property has failed
            return object.__getattribute__(self, name)
        if name in (figures := self.figures):
            return figures[name]
        usual = ["stats", "acceptance_rate", "state"] * self.has_chains
        raise AttributeError(
            f"This result has no {name!r}. It has {', '.join(['draws', *usual, *figures])}, "
            "problems, summary(), apply(fn), to_arviz() and save(path)."
            + " The evidence comes from mc.Tempering() or mc.smc."
            * ("evidence" in name)
        )
