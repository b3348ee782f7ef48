"""Stepping with fixed tuning, in segments, at whose end all the chains have taken as many steps.

Groups take turns on the cores, so within a segment some are far ahead of others. Its end is where
a checkpoint saves and where Ctrl-C stops. No bit of the run depends on where that falls.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, fetched
from jaxmcmc.core.backend import policy
from jaxmcmc.core.target import Point
from jaxmcmc.engine.loop import first_row
from jaxmcmc.engine.routine import EXACT_STEPS, Tally
from jaxmcmc.sampling.programs import Chunk, Stepping
from jaxmcmc.sampling.threads import ThreadPool


class Chains(NamedTuple):
    """Some chains, with a leading chain axis on the host."""

    points: Point
    positions: PyTree
    tally: Tally


def widened(tally: Tally) -> Tally:
    """On the host, where sums of float32 shares stay exact."""
    return jax.tree.map(lambda x: x.astype(float) if x.dtype == np.float32 else x, fetched(tally))


class Segment:
    """From step `start` up to `end`, which falls to where the groups are once time is up."""

    def __init__(
        self,
        stepping: Stepping,
        chunk: Callable[[int, Point, int, int], Chunk],
        collect: Callable[[int, PyTree, int, int], None],
        groups: list[Chains],
        start: int,
        end: int,
        thin: int,
    ) -> None:
        self.groups, self.end, self._steps = groups, end, [start] * len(groups)
        self._stepping, self._chunk, self._collect = stepping, chunk, collect
        self._start = self._farthest = start
        self._thin, self._lock = thin, threading.Lock()
        self._blocking = not policy().branches  # the calling thread drives an accelerator's loops

    def run(self, threads: ThreadPool, seconds: float | None) -> KeyboardInterrupt | None:
        """After Ctrl-C the groups behind catch up, and the interrupt is returned.

        With no `seconds`, no clock is read.
        """
        self._threads = threads
        self._deadline = seconds and time.perf_counter() + seconds / threads.turns
        try:
            threads.map(self._advance)
        except KeyboardInterrupt as interrupt:
            self.end = self._farthest = max(self._steps)
            threads.map(self._advance)
            return interrupt
        return None

    def _claim(self, wanted: int) -> int:
        """How far a group may go. Once time is up, that is as far as the leader has gone."""
        with self._lock:
            late = self._deadline and time.perf_counter() > self._deadline
            if late and self._farthest > self._start:
                whole_draws = -(-self._farthest // self._thin) * self._thin
                near = self._farthest - self._start >= self._thin
                self.end = min(self.end, whole_draws if near else self._farthest)
            self._farthest = max(self._farthest, stop := min(wanted, self.end))
            return stop

    @contextlib.contextmanager
    def _meanwhile(self, keep: Callable[..., None], finished: Any) -> Iterator[None]:
        """Copy a finished chunk out while the block runs the next."""
        if finished and self._blocking:
            with ThreadPoolExecutor(1) as copier:
                copied = copier.submit(keep, *finished)
                yield
                copied.result()
        else:
            yield
            if finished:
                keep(*finished)

    def _advance(self, group: int) -> None:
        (program, block, capacity), thin = self._stepping, self._thin
        chains, start, finished = self.groups[group], self._steps[group], None
        single = any(x.dtype == np.float32 for x in jax.tree.leaves(program.output.tally))
        longest = EXACT_STEPS[np.dtype(np.float32 if single else np.float64)]

        def keep(chains: Chains, rows: PyTree, start: int, stop: int) -> None:
            self._collect(group, rows, start, stop)
            self.groups[group], self._steps[group] = chains, stop

        while not self._threads.stopped:
            steps = min(longest, program.chunk_steps)
            stop = min(start + steps, (first_row(start, block, thin) + capacity) * thin)
            if (stop := self._claim(stop)) <= start:
                break
            began = time.perf_counter()
            with self._meanwhile(keep, finished):
                chunk = self._chunk(group, chains.points, start, stop)
            tally: Any = jax.tree.map(np.add, chains.tally, widened(chunk.tally))
            if self._deadline and 2 * (stop - start) >= min(steps, capacity):
                program.steps_per_second = (stop - start) / (time.perf_counter() - began)
            chains = Chains(chunk.points, chunk.positions, tally)
            finished, start = (chains, chunk.rows, start, stop), stop
        if finished:
            keep(*finished)
