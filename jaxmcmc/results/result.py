"""What a run of Markov chains returns."""

from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_traced, namespace, take
from jaxmcmc.core.names import named_leaves, split_run
from jaxmcmc.core.state import State
from jaxmcmc.core.struct import static
from jaxmcmc.results.base import BaseResult, Saved, on_host, precision_of
from jaxmcmc.results.problems import (
    Flags,
    Problem,
    constant_problems,
    find_problems,
    mixing_problems,
)
from jaxmcmc.results.storage.contents import Contents


class Result(BaseResult):
    """Draws and what is known about them. A pytree, so it can leave `jit` and `vmap`.

    `draws` is arranged like the position, or what `keep` returns, with leading (chain, draw) axes.
    """

    stats: dict[str, Any]
    state: State
    """Pass it as `init` to go on from here."""
    flags: Flags | Any
    """None in a loaded result."""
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
        if self.saved:
            return self.saved.report["acceptance_rate"]
        rates = list(self.flags.acceptance.values())
        return sum(rates) / len(rates) if rates else self._always

    @property
    def block_acceptance(self) -> dict[str, Any]:
        """The same for each Gibbs block, in the order of the sweep."""
        if self.saved:
            return {name: self.saved.report["block_acceptance"][name] for name in self.saved.blocks}
        rates, swept = self.flags.acceptance, self.flags.reporter.blocks
        return {name: rates.get(name, self._always) for name in [*swept, *self.flags.tally] if name}

    @property
    def method(self) -> str:
        """What warm-up chose, with a line for each kernel that had a choice to make; and on a
        machine with an accelerator, the device."""
        if self.saved:
            return self.saved.method
        tuning = on_host(self.state.tuning, "method")
        chosen = self.flags.reporter.describe(take(tuning, (0,) * len(self.state.batch_shape)))
        return f"{chosen}\nRan on {self.flags.device}".strip() if self.flags.device else chosen

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C cut the run short, or it was loaded from an unfinished checkpoint."""
        endings = self.saved.problems if self.saved else filter(None, [self.shortfall])
        return any(problem.kind in ("interrupted", "unfinished") for problem in endings)

    def _summary_options(self) -> dict[str, Any]:
        stuck = np.zeros(self._batch_shape, bool)
        if self.saved:
            for problem in self.saved.problems:
                index, _ = split_run(problem)  # a run that was picked out has its batch's problems
                stuck[index if len(index) == stuck.ndim else ()] |= problem.kind == "constant"
        else:
            for index in np.ndindex(stuck.shape):
                run = take(self, index)
                stuck[index] = any(constant_problems(run.draws, run.state.position, run.flags))
        return {"excuse_constants": ~stuck}

    def _as_chains(self) -> tuple[PyTree, dict[str, Any], PyTree]:
        return self.draws, self.stats, self.warmup_draws

    @property
    def _dtype(self) -> np.dtype:
        return precision_of((self.stats.get("lp"), self.state.position))

    def _contents(self) -> Contents:
        state, blocks = self.state, self.block_acceptance
        if not (axis := len(state.batch_shape)):
            raise ValueError("This result has lost its chain axis, so it cannot be saved.")
        facts = {"method": self.method, "blocks": list(blocks), "derived": self.derived}
        report = {"acceptance_rate": self.acceptance_rate, "block_acceptance": blocks}
        shared_tuning = take(state.tuning, (slice(None),) * (axis - 1) + (0,))
        values = {
            "position": state.position,
            "valid": state.valid,
            "report": report | {"figures": self.figures},
            "internal": {"point": state.point, "tuning": shared_tuning},
        }
        tables = {} if self.warmup_draws is None else {"warmup": self.warmup_draws}
        tables["draws"] = self.draws, self.stats
        return Contents(self._facts() | facts | {"diagnosed": self.diagnose}, values, tables, axis)

    @property
    def _always(self) -> Any:
        return namespace(self.state.valid).ones(self.state.batch_shape)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.state.batch_shape[:-1]

    def _figures(self) -> dict[str, Any]:
        return self.flags.reporter.figures(self.state.point)

    def _find_problems(self) -> Iterator[Problem]:
        if self.shortfall:
            yield self.shortfall
        yield from find_problems(
            self.draws, self.stats, self.state, self.flags, self.diagnose, self.derived
        )
        yield from (Problem(*each) for each in self.flags.reporter.problems(self.state.point))

    def _saved_problems(self, saved: Saved) -> Iterator[Problem]:
        """A run that is still going has yet to check its mixing, so that is done here."""
        yield from saved.problems
        if any(problem.kind == "unfinished" for problem in saved.problems):
            yield from (p for p in mixing_problems(self.draws) if p not in saved.problems)

    def __repr__(self) -> str:
        leaves = named_leaves(self.draws)
        # JAX also builds results of placeholders.
        arrays = all(isinstance(x, np.ndarray | jax.Array) for _, x in leaves)
        shapes = ", ".join(f"{name}: {x.shape if arrays else x}" for name, x in leaves[:8])
        head = f"Result({shapes}{', ...' if len(leaves) > 8 else ''})"
        return f"{head}\n{self.method}".strip() if arrays and not is_traced(self) else head
