"""One program, which compiles in the background."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmcmc.core import backend
from jaxmcmc.core.arrays import PyTree, template_of
from jaxmcmc.core.errors import callback_errors
from jaxmcmc.core.promotion import usual_promotion
from jaxmcmc.engine.job import Job
from jaxmcmc.sampling.devices import Layout, place
from jaxmcmc.sampling.packing import unpack

CHUNK_SECONDS = 0.1  # short enough for a live progress bar and a prompt Ctrl-C


class Program:
    """`function`, traced for `templates`. Its `output` is known before it is compiled."""

    def __init__(
        self,
        function: Callable[..., PyTree],
        templates: PyTree,
        options: dict[str, Any],
        layout: Layout | None,
    ) -> None:
        with backend.exact_products(), usual_promotion():
            if layout:
                self._traced, self._shardings = layout.trace(function, templates)
            else:
                self._traced, self._shardings = jax.jit(function).trace(*templates), None
        packed = template_of(self._traced.out_info)
        self.output = jax.eval_shape(lambda output: unpack(output, jnp), packed)
        self._packs = len(jax.tree.leaves(packed)) < len(jax.tree.leaves(self.output))
        self._options, self._lock = options, threading.Lock()
        self._compiled: Future[Any] | None = None
        self.steps_per_second = 0.0
        """When it last ran. No bit of a run depends on this."""

    def compile(self) -> Self:
        """Begin to, unless that is done."""
        with self._lock:
            if not self._compiled:
                compiler = ThreadPoolExecutor(1)
                self._compiled = compiler.submit(self._traced.lower().compile, self._options)
                compiler.shutdown(wait=False)
        return self

    def __call__(self, *arguments: PyTree) -> PyTree:
        assert self._compiled
        if self._shardings:
            arguments = jax.tree.map(place, arguments, self._shardings)
        with callback_errors():  # so that Ctrl-C in a blackbox is one here too
            output = self._compiled.result()(*arguments)
        return unpack(output) if self._packs else output

    @property
    def chunk_steps(self) -> int:
        """How many steps to ask of one call."""
        return max(1, int(self.steps_per_second * CHUNK_SECONDS))


def compiler_options(job: Job, level: int = 3) -> dict[str, Any]:
    return backend.compiler_options(job.cost, jax.tree.leaves(job), job.target.dtype, level)
