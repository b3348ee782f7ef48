"""Stepping with fixed tuning, in legs: stretches at whose end all the chains are level.

Groups take turns on the cores, so within a leg some are far ahead of others. The end of a leg is
where a checkpoint saves and where Ctrl-C stops. No bit of the run depends on where that falls.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.engine.loop import Tally, first_row
from jaxmcmc.engine.phases import EXACT_STEPS
from jaxmcmc.sampling.crew import Crew
from jaxmcmc.sampling.programs import Chunked, Programs

CHUNK_SECONDS = 0.1  # short enough for a live progress bar and a prompt Ctrl-C


class Chains(NamedTuple):
    """Some chains, after `steps` steps of a phase."""

    steps: int
    points: PyTree
    positions: PyTree = None
    tally: Tally | None = None


class Leg:
    """From `groups` up to step `limit`, or as far as they all get in about `seconds`."""

    def __init__(
        self,
        programs: Programs,
        sampler: Chunked,
        chunk: Callable[[int, PyTree, int, int], PyTree],
        collect: Callable[[int, PyTree, int, int], None],
        groups: list[Chains],
        limit: int,
        thin: int,
    ) -> None:
        self.groups, self.end = list(groups), limit
        self._programs, self._sampler, self._chunk, self._collect = (
            programs,
            sampler,
            chunk,
            collect,
        )
        self._start = self._farthest = groups[0].steps
        self._thin, self._lock = thin, threading.Lock()

    def run(self, crew: Crew, seconds: float) -> KeyboardInterrupt | None:
        """After Ctrl-C the groups behind catch up, and the interrupt is returned."""
        self._crew, self._deadline = crew, time.perf_counter() + seconds / crew.shifts
        try:
            crew.map(self._advance)
        except KeyboardInterrupt as interrupt:
            self.end = self._farthest = max(group.steps for group in self.groups)
            crew.map(self._advance)
            return interrupt
        return None

    def _claim(self, wanted: int) -> int:
        """How far a group may go. Once time is up, that is as far as the leader has gone."""
        with self._lock:
            late = self._programs.timed and time.perf_counter() > self._deadline
            if late and self._farthest > self._start:
                whole_draws = -(-self._farthest // self._thin) * self._thin
                near = self._farthest - self._start >= self._thin
                self.end = min(self.end, whole_draws if near else self._farthest)
            self._farthest = max(self._farthest, stop := min(wanted, self.end))
            return stop

    def _advance(self, group: int) -> None:
        (_, block, capacity), thin, programs = self._sampler, self._thin, self._programs
        chains, finished = self.groups[group], None
        longest = EXACT_STEPS[_narrowest(self._sampler.program.output[2])]

        def keep(chains: Chains, rows: PyTree, start: int) -> None:
            self._collect(group, rows, start, chains.steps)
            self.groups[group] = chains

        while not self._crew.stopped:
            stride = max(1, min(longest, int(programs.steps_per_second * CHUNK_SECONDS)))
            start = chains.steps
            stop = min(start + stride, (first_row(start, block, thin) + capacity) * thin)
            if (stop := self._claim(stop)) <= start:
                break
            began = time.perf_counter()
            points, positions, tally, rows = self._chunk(group, chains.points, start, stop)
            if finished:  # copied while the next chunk runs
                keep(*finished)
            tally = jax.tree.map(_add, tally, *([] if chains.tally is None else [chains.tally]))
            if programs.timed and stop - start == stride:
                programs.steps_per_second = stride / (time.perf_counter() - began)
            chains = Chains(stop, points, positions, tally)
            finished = chains, rows, start
        if finished:
            keep(*finished)


def _narrowest(tally: Tally) -> np.dtype:
    single = any(x.dtype == np.float32 for x in jax.tree.leaves(tally))
    return np.dtype(np.float32 if single else np.float64)


def _add(counted: jax.Array, earlier: Any = 0) -> np.ndarray:
    return earlier + np.asarray(counted, np.float64 if counted.dtype == np.float32 else None)
