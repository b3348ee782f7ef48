"""What the two result types have in common."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_traced, take
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.results.arviz import Dims, to_arviz
from jaxmcmc.results.problems import Problem
from jaxmcmc.results.storage.contents import Contents, write
from jaxmcmc.results.storage.paths import PathLike
from jaxmcmc.version import VERSION


def on_host[T](tree: T, purpose: str) -> T:
    if is_traced(tree):
        raise TypeError(f"{purpose} is read on the host. Return the result from jit first.")
    return jax.tree.map(np.asarray, tree)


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
            prefix = f"Run {', '.join(map(str, run))}: " if run else ""
            problems = take(runs, run)._find_problems()
            found += [Problem(problem.kind, prefix + problem) for problem in problems]
        return tuple(found)

    def save(self, path: PathLike) -> None:
        """Write one file that `mc.load` reads. An earlier one is replaced whole, or not at all."""
        if is_traced(self):
            raise TypeError("save() works on the host. Return the result from jit first.")
        write(path, self._contents())

    def to_arviz(self, *, dims: Dims | None = None, coords: Mapping[str, Any] | None = None) -> Any:
        """The draws and stats for ArviZ. `dims` names a leaf's axes, and `coords` labels them."""
        return to_arviz(*self._as_chains("to_arviz()"), dims, coords)

    def _as_chains(self, purpose: str) -> tuple[PyTree, dict[str, Any], PyTree]:
        """One run's draws, stats and warm-up draws, on the host and with (chain, draw) axes."""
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
        }

    def _one_run(self, purpose: str) -> Self:
        if self._batch_shape:
            raise ValueError(
                "This result holds a batch of runs. Pick one first: "
                "jax.tree.map(lambda x: x[0], result)."
            )
        return on_host(self, purpose)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in dir(type(self)):  # not a figure: a property has failed
            return object.__getattribute__(self, name)
        if name in (figures := self.figures):
            return figures[name]
        usual = ["stats", "acceptance_rate", "state"] * self.has_chains
        raise AttributeError(
            f"This result has no {name!r}. It has {', '.join(['draws', *usual, *figures])}, "
            "problems, summary(), to_arviz() and save(path)."
            + " The evidence comes from mc.Tempering() or mc.smc."
            * ("evidence" in name)
        )
