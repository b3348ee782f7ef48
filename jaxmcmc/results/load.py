"""`load`: a result from what `save` or a checkpoint wrote."""

from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.inputs import as_position
from jaxmcmc.core.state import State
from jaxmcmc.results.axes import Axes
from jaxmcmc.results.base import Saved
from jaxmcmc.results.particles import Particles
from jaxmcmc.results.problems import Problem
from jaxmcmc.results.result import Result
from jaxmcmc.results.storage.contents import read
from jaxmcmc.results.storage.paths import PathLike
from jaxmcmc.results.storage.trees import recast
from jaxmcmc.version import VERSION


def load(path: PathLike, *, like: PyTree = None) -> Result | Particles:
    """Read what `result.save` or a checkpoint wrote. Large draws stay on disk, read-only.

    No code is run, so each of your own classes comes back as a record of its fields. To get the
    classes back, pass `like`: any position that is arranged as the stored ones are.
    """
    facts, values, tables, axis = read(path)
    (draws, stats), warmup = tables["draws"], tables.get("warmup")
    problems = tuple(Problem(kind, text) for kind, text in facts["problems"])
    blocks = tuple(facts.get("blocks", values["report"].get("block_acceptance", ())))
    saved = Saved(values["report"], problems, facts.get("method", ""), blocks)

    def arranged(tree: PyTree) -> PyTree:
        return tree if like is None or tree is None else recast(tree, as_position(like))

    if not facts.get("chains", True):
        return Particles(arranged(draws), None, saved=saved)
    if not facts["derived"]:
        draws, warmup = arranged(draws), arranged(warmup)

    def for_each_chain(x: np.ndarray) -> np.ndarray:
        shape = (*values["valid"].shape, *x.shape[axis - 1 :])
        return np.broadcast_to(np.expand_dims(x, axis - 1), shape)

    # Another release may keep points and tuning that look alike and mean something else.
    same_release = facts["versions"]["jaxmcmc"] == VERSION
    internal: Any = values["internal"] if same_release else {"point": None, "tuning": None}
    tuning = jax.tree.map(for_each_chain, internal["tuning"])
    state = State(arranged(values["position"]), internal["point"], tuning, values["valid"])
    axes = Axes.of(*facts.get("axes", ({}, {})))
    return Result(draws, stats, state, None, warmup, facts["derived"], saved=saved, axes=axes)
