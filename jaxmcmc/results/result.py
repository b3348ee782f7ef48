"""What a run returns."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_traced, namespace, take
from jaxmcmc.core.names import named_leaves
from jaxmcmc.core.state import State
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.results.problems import Flags, Problem, find_problems
from jaxmcmc.results.summary import Summary, summarize


class Exportable(Struct):
    """What every kind of result can be turned into."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `mc.load` reads. An earlier one is replaced whole, or not at all."""
        from jaxmcmc.results.storage.results import save  # which builds on this module

        save(self, path)

    def to_arviz(
        self,
        *,
        dims: Mapping[str, Sequence[str | None]] | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> Any:
        """The draws and stats for ArviZ. `dims` names a leaf's axes, and `coords` labels them."""
        from jaxmcmc.results.arviz import to_arviz  # which builds on this module

        return to_arviz(self, dims or {}, coords or {})


def require_one_run(result: Any) -> None:
    """Refuse the batch of results that `vmap` gives."""
    if len(result.state.batch_shape) > 1 if result.has_chains else np.ndim(result.log_evidence):
        raise ValueError(
            "This result holds a batch of runs. Pick one first: "
            "jax.tree.map(lambda x: x[0], result)."
        )


class Result(Exportable):
    """Draws and what is known about them. A pytree, so it can leave `jit` and `vmap`."""

    draws: PyTree
    """Arranged like the position (or what `keep` returns), with leading (chain, draw) axes."""
    stats: dict[str, Any]
    state: State
    """Pass it as `init` to go on from here."""
    flags: Flags
    warmup_draws: PyTree = None
    derived: bool = static(default=False)
    """Whether `keep` made the draws."""
    diagnose: bool = static(default=True)
    shortfall: Problem | None = static(default=None)
    """Why the run ended before it had done what was asked."""

    has_chains: ClassVar[bool] = True

    @property
    def acceptance_rate(self) -> Any:
        """For each chain, over every step after warm-up. For Gibbs, the mean over its Metropolis
        blocks, or 1 if there are none."""
        rates = list(self.flags.acceptance.values())
        return sum(rates) / len(rates) if rates else self._always

    @property
    def block_acceptance(self) -> dict[str, Any]:
        """The same for each Gibbs block, in the order of the sweep."""
        rates, swept = self.flags.acceptance, self.flags.reporter.blocks
        return {name: rates.get(name, self._always) for name in [*swept, *self.flags.tally] if name}

    @property
    def _always(self) -> Any:
        return namespace(self.state.valid).ones(self.state.batch_shape)

    @functools.cached_property
    def problems(self) -> tuple[Problem, ...]:
        """Reasons to distrust the draws, each with what to do. Empty if the run is healthy."""
        whole = self.draws, self.flags, self.state.valid, self.stats.get("lp")
        whole = self._on_host(whole, "problems")
        superchains = self.flags.reporter.superchains(self._tuning("problems"))
        found = [self.shortfall] if self.shortfall else []
        for run in np.ndindex(self.state.batch_shape[:-1]):  # more than one under vmap
            prefix = f"Run {', '.join(map(str, run))}: " if run else ""
            draws, flags, valid, lp = take(whole, run) if run else whole
            for problem in find_problems(
                draws, flags, valid, self.diagnose, self.derived, superchains, lp
            ):
                found.append(Problem(problem.kind, prefix + problem))
            point = take(self._on_host(self.state.point, "problems"), run)
            found += [Problem(k, prefix + text) for k, text in flags.reporter.problems(point)]
        return tuple(found)

    @property
    def method(self) -> str:
        """What warm-up chose, with a line for each kernel that had a choice to make."""
        return self.flags.reporter.describe(self._tuning("method"))

    def _tuning(self, name: str) -> PyTree:
        return take(self._on_host(self.state.tuning, name), (0,) * len(self.state.batch_shape))

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C cut the run short."""
        return self.shortfall is not None and self.shortfall.kind == "interrupted"

    @property
    def figures(self) -> dict[str, Any]:
        """The kernel's own figures by name. Each is also an attribute."""
        return self.flags.reporter.figures(self.state.point)

    def __getattr__(self, name: str) -> Any:
        """The kernel's own figures, such as `log_evidence` after `Tempering`."""
        if name.startswith("_") or hasattr(type(self), name):  # a property itself has failed
            return object.__getattribute__(self, name)
        if name in (figures := self.figures):
            return figures[name]
        raise AttributeError(
            f"This result has no {name!r}. It has draws, stats, problems, acceptance_rate, state, "
            "summary(), to_arviz() and save(path)."
            + " The evidence comes from mc.Tempering() or mc.smc."
            * ("evidence" in name)
        )

    def summary(self) -> Summary:
        """A table of means, quantiles and diagnostics."""
        require_one_run(self)
        return summarize(self._on_host(self.draws, "summary()"))

    def _on_host(self, tree: PyTree, name: str) -> PyTree:
        if is_traced(tree):
            raise TypeError(f"{name} is read on the host. Return the result from jit first.")
        return jax.tree.map(np.asarray, tree)

    def __repr__(self) -> str:
        leaves = named_leaves(self.draws)
        shapes = ", ".join(f"{name}: {getattr(x, 'shape', x)}" for name, x in leaves[:8])
        head = f"Result({shapes}{', ...' if len(leaves) > 8 else ''})"
        concrete = all(isinstance(x, np.ndarray) for _, x in leaves)
        return f"{head}\n{self.method}".strip() if concrete else head
