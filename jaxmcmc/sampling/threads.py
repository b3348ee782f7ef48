"""Threads that share out groups of chains, and their progress bar."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self

import jax
lazy from tqdm.auto import tqdm

from jaxmcmc.core.backend import cores


class ThreadPool:
    """The calling thread and a helper for each further core. XLA releases the GIL while it runs."""

    def __init__(self, groups: int, steps: int, progress: bool | None) -> None:
        self.stopped = False
        self._groups, self._helpers = groups, min(groups, cores()) - 1
        self._pool = ThreadPoolExecutor(max(1, self._helpers), "jaxmcmc")
        self._x64, self._lock, self._bar = jax.enable_x64.value, threading.Lock(), None
        if progress is not False:
            # With disable=None, tqdm hides the bar unless someone can see it.
            shown = {"disable": False} if progress else {"disable": None, "delay": 2}
            self._bar = tqdm(total=steps, desc="Sampling", unit=" steps", unit_scale=True, **shown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stopped = True
        self._pool.shutdown()
        if self._bar is not None:
            self._bar.close()

    @property
    def turns(self) -> int:
        """How many groups each thread takes, one after another."""
        return -(-self._groups // (self._helpers + 1))

    def map(self, task: Callable[[int], Any], alone: bool = False) -> list[Any]:
        """`task(group)` for every group. If one raises, the rest are `stopped` and waited for."""
        results, waiting = [None] * self._groups, iter(range(self._groups))

        def work() -> None:
            with jax.enable_x64(self._x64):
                for group in waiting:
                    if not self.stopped:
                        results[group] = task(group)

        self.stopped = False
        helpers: list[Future[None]] = []
        try:
            helpers += (self._pool.submit(work) for _ in range(0 if alone else self._helpers))
            work()
            for helper in helpers:
                helper.result()
        except BaseException:
            self.stopped = True
            wait(helpers)
            raise
        return results

    def report(self, steps: int) -> None:
        if self._bar is not None:
            with self._lock:
                self._bar.update(steps)

    def expect(self, steps: int) -> None:
        """Add to the total, or take off steps that will not be needed."""
        if self._bar is not None:
            self._bar.total += steps
