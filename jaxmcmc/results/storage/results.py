"""`save` and `load`.

What users read is stored under names that never change, problems as their text. The library's own
objects are stored apart, as plain arrays that only the same release makes use of.
"""

import contextlib
import functools
import os
import uuid
from typing import Any, ClassVar

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_traced, take
from jaxmcmc.core.inputs import as_position
from jaxmcmc.core.state import State
from jaxmcmc.core.struct import static
from jaxmcmc.results.problems import Problem, mixing_problems
from jaxmcmc.results.result import Exportable, Result, require_one_run
from jaxmcmc.results.storage.file import Contents, File, file_at, lock
from jaxmcmc.results.storage.tables import Table
from jaxmcmc.results.storage.trees import recast
from jaxmcmc.results.summary import Summary, summarize
from jaxmcmc.version import VERSION


class Loaded(Result):
    """A result from a file. It reports what was recorded, whatever has changed in the library."""

    report: Any = None
    recorded: tuple[Problem, ...] = static(default=())
    chosen: str = static(default="")

    @property
    def method(self) -> str:
        return self.chosen

    @property
    def acceptance_rate(self) -> Any:
        return self.report["acceptance_rate"]

    @property
    def block_acceptance(self) -> dict[str, Any]:
        return self.report["block_acceptance"]

    @property
    def figures(self) -> dict[str, Any]:
        return self.report["figures"]

    @property
    def interrupted(self) -> bool:
        return any(problem.kind in ("interrupted", "unfinished") for problem in self.recorded)

    @functools.cached_property
    def problems(self) -> tuple[Problem, ...]:
        """A run that is still going has yet to check its mixing, so that is done here."""
        if not any(problem.kind == "unfinished" for problem in self.recorded):
            return self.recorded
        return *self.recorded, *mixing_problems(self.draws)

    def __getattr__(self, name: str) -> Any:
        figures = vars(self).get("report", {}).get("figures", {})
        return figures[name] if name in figures else super().__getattr__(name)

    __repr__ = Result.__repr__


class LoadedDraws(Exportable):
    """A result of `rejection`, `sir` or `smc` from a file. Each figure is also an attribute."""

    draws: PyTree
    figures: dict[str, Any]
    problems: tuple[Problem, ...] = static()

    has_chains: ClassVar[bool] = False

    def summary(self) -> Summary:
        require_one_run(self)
        return summarize(self.draws, chains=False)

    def __getattr__(self, name: str) -> Any:
        figures = vars(self).get("figures", {})
        return figures[name] if name in figures else object.__getattribute__(self, name)


def tables_of(result: Result) -> dict[str, PyTree]:
    warmup = {} if result.warmup_draws is None else {"warmup": result.warmup_draws}
    return warmup | {"draws": (result.draws, result.stats)}


def contents_of(result: Result, tables: dict[str, Table]) -> Contents:
    """What to commit, once the draws are in `tables`."""
    state, chain_axis = result.state, len(result.state.batch_shape) - 1
    report = {
        "acceptance_rate": result.acceptance_rate,
        "block_acceptance": result.block_acceptance,
        "figures": result.figures,
    }
    shared_tuning = take(state.tuning, (slice(None),) * chain_axis + (0,))
    internal = {"point": state.point, "tuning": shared_tuning, "flags": result.flags}
    facts = _facts(result) | {"method": result.method, "derived": result.derived}
    facts["blocks"] = list(result.block_acceptance)
    values = {"position": state.position, "valid": state.valid, "report": report}
    return Contents(facts, values | {"internal": internal}, tables)


def _facts(result: Any) -> dict[str, Any]:
    return {
        "versions": {"jaxmcmc": VERSION, "jax": jax.__version__},
        "problems": [[problem.kind, str(problem)] for problem in result.problems],
    }


def _contents_without_chains(result: Any, tables: dict[str, Table]) -> Contents:
    figures = result.figures
    return Contents(_facts(result) | {"chains": False}, {"report": {"figures": figures}}, tables)


def save(result: Any, path: str | os.PathLike[str]) -> None:
    if is_traced(result):
        raise TypeError("save() runs on the host. Return the result from jit first.")
    if not result.has_chains:
        axis, contents = np.ndim(result.log_evidence), _contents_without_chains
        tables: dict[str, PyTree] = {"draws": (result.draws, {})}
    elif axis := len(result.state.batch_shape):
        tables, contents = tables_of(result), contents_of
    else:
        raise ValueError("This result has lost its chain axis, so it cannot be saved.")
    target = file_at(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    with contextlib.ExitStack() as stack:
        if os.name == "posix" and target.exists():  # Windows cannot replace an open file anyway
            lock(stack.enter_context(open(target, "rb")))
        stack.callback(draft.unlink, missing_ok=True)
        with open(draft, "x+b", buffering=0) as stream:
            file = File(stream)
            file.create()
            for name, rows in tables.items():
                file.append(name, rows, axis)
            file.commit(contents(result, file.tables))
        os.replace(draft, target)


def load(path: str | os.PathLike[str], *, like: PyTree = None) -> Any:
    """Read what `result.save` or a checkpoint wrote. Large draws stay on disk, read-only.

    No code is run, so each of your own classes comes back as a record of its fields. To get the
    classes back, pass `like`: any position that is arranged as the stored ones are.
    """
    with open(file_at(path), "rb", buffering=0) as stream:
        file = File(stream)
        if not (contents := file.read()):
            raise ValueError(f"{stream.name} is empty: nothing has been saved in it.")
        facts, values, tables = contents
        draws, stats = file.arrays("draws")
        warmup = file.arrays("warmup") if "warmup" in tables else None
    problems = tuple(Problem(kind, text) for kind, text in facts["problems"])
    like = None if like is None else as_position(like)
    if not facts.get("chains", True):
        draws = draws if like is None else recast(draws, like)
        return LoadedDraws(draws, values["report"]["figures"], problems)
    position, valid, internal = values["position"], values["valid"], values["internal"]
    if like is not None:
        position = recast(position, like)
        if not facts["derived"]:
            draws, warmup = recast(draws, like), None if warmup is None else recast(warmup, like)

    def for_each_chain(x: np.ndarray) -> np.ndarray:
        shape = (*valid.shape, *x.shape[valid.ndim - 1 :])
        return np.broadcast_to(np.expand_dims(x, valid.ndim - 1), shape)

    if facts["versions"]["jaxmcmc"] != VERSION:
        internal = dict.fromkeys(("point", "tuning", "flags"))
    tuning = jax.tree.map(for_each_chain, internal["tuning"])
    rates = values["report"]["block_acceptance"]  # which a pytree has sorted
    values["report"]["block_acceptance"] = {
        name: rates[name] for name in facts.get("blocks", rates)
    }
    state = State(position, internal["point"], tuning, valid)
    return Loaded(
        draws,
        stats,
        state,
        internal["flags"],
        warmup,
        derived=facts["derived"],
        report=values["report"],
        recorded=problems,
        chosen=facts.get("method", ""),
    )
