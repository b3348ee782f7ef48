"""Compiling one program in the background, with the options that suit its job."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, template_of
from jaxmcmc.core.backend import on_cpu
from jaxmcmc.engine.job import Job
from jaxmcmc.sampling.devices import place
from jaxmcmc.sampling.packing import unpack


class Program:
    """One function of a job's leaves and further arguments, compiling in the background."""

    def __init__(self, options: dict[str, Any], lowered: Any, shardings: PyTree = None) -> None:
        packed, self._shardings = template_of(lowered.out_info), shardings
        self.output = jax.eval_shape(lambda output: unpack(output, jnp), packed)
        self._packs = len(jax.tree.leaves(packed)) < len(jax.tree.leaves(self.output))
        compiler = ThreadPoolExecutor(1)
        self._compiled = compiler.submit(lowered.compile, options)
        compiler.shutdown(wait=False)

    def __call__(self, *arguments: PyTree) -> PyTree:
        if self._shardings:
            arguments = jax.tree.map(place, arguments, self._shardings)
        output = self._compiled.result()(*arguments)
        return unpack(output) if self._packs else output


def compiler_options(job: Job) -> dict[str, Any]:
    if not on_cpu():
        return {}
    # These passes cost compiling and gain nothing here.
    options: dict[str, Any] = {"xla_llvm_disable_expensive_passes": True}
    if not any(map(_is_tall_and_thin, jax.tree.leaves(job))):
        options["xla_cpu_prefer_vector_width"] = 512
    if job.work < 2**18:  # handing small loops to other threads costs more than it saves
        passes = ["cpu-parallel-task-assigner"]
        if job.target.dtype == np.float64:  # precise enough to add short sums in one fused pass
            passes.append("tree_reduction_rewriter")
        options["xla_disable_hlo_passes"] = ",".join(passes)
    return options


def _is_tall_and_thin(x: Any) -> bool:
    """Rows that fill 256 bits but not 512 are multiplied at half the speed by wide vectors."""
    return np.ndim(x) == 2 and x.nbytes > 2**23 and 32 <= x.nbytes // len(x) < 64
