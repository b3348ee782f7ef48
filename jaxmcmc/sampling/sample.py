"""`sample`: the interface for scripts and notebooks."""

import contextlib
import math
import numbers
import os
from collections.abc import Callable
from typing import Any

import jax

from jaxmcmc.core.arrays import PyTree, default_float, is_traced
from jaxmcmc.core.backend import better_device, following
from jaxmcmc.core.errors import checked_call
from jaxmcmc.core.inputs import as_data, precision, under_trace
from jaxmcmc.core.random import seed_of
from jaxmcmc.engine.job import Job, make_job
from jaxmcmc.engine.prepare import prepare
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.results.problems import warn
from jaxmcmc.results.result import Result
from jaxmcmc.sampling.default import or_default
from jaxmcmc.sampling.devices import across_processes
from jaxmcmc.sampling.host import Host

_TRACED = (
    "mc.sample runs on the host, so it cannot be traced. Inside jit, vmap or scan, use mc.run."
)


@checked_call
def sample(
    key: jax.Array,
    logdensity: Callable[..., Any] | None,
    init: Any,
    kernel: Kernel | None = None,
    *,
    data: PyTree = None,
    constraints: PyTree = None,
    chains: int | None = None,
    draws: int = 1000,
    warmup: int | None = None,
    thin: int = 1,
    keep: Callable[[PyTree], PyTree] | None = None,
    keep_warmup: bool = False,
    dtype: Any = None,
    progress: bool | None = None,
    diagnose: bool = True,
    until_ess: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Result:
    """Draw from a density, on several cores or devices, and warn if the draws cannot be trusted.

    Args:
        key: A JAX random key. The same key and arguments give the same bits.
        logdensity: `logdensity(position)`, or `logdensity(position, data)` if `data` is given.
            Unnormalised, on the natural scale, with no Jacobian terms.
        init: A position (any pytree), a function from a key to one, `per_chain(stacked)`, or an
            earlier `result.state`, which keeps its tuning.
        kernel: How to move. The default tunes itself.
        data: A pytree for the user's functions. New values do not compile again.
        constraints: Leaves from `mc.constraints`, arranged like the position; the rest are real.
        chains: 4 by default, or as many as `init` holds.
        draws: Kept draws for each chain.
        warmup: Steps that tune and are discarded. By default the kernel chooses.
        thin: Steps for each kept draw.
        keep: `keep(position)` is stored in place of the position.
        keep_warmup: Also store the warm-up, in `result.warmup_draws`.
        dtype: float64 by default, whatever JAX's own setting; float32 is faster.
        progress: Show a bar. By default, only in a terminal or notebook, once a run takes a while.
        diagnose: False leaves R-hat and ESS out of `result.problems`.
        until_ess: Go on past `draws` until every bulk and tail ESS reaches this and R-hat passes,
            for at most a million draws in each chain.
        checkpoint: A file to save to as the run goes. The same call continues from it, and with
            a larger `draws` extends it.

    Ctrl-C returns the draws so far, with `result.interrupted` set.
    """
    if until_ess is not None:
        if isinstance(until_ess, bool) or not isinstance(until_ess, numbers.Real):
            raise TypeError(f"until_ess must be a number, such as 1000; got {until_ess!r}.")
        if not 0 < until_ess < math.inf:
            raise ValueError(f"until_ess must be positive and finite; got {until_ess}.")
        diagnose = True
    if is_traced((key, init, kernel, data, constraints)) or under_trace():
        raise TypeError(_TRACED)
    if jax.config.jax_disable_jit:
        raise ValueError(
            "mc.sample runs compiled programs, so it cannot run under jax.disable_jit. To debug "
            "the density, call it yourself, or step a sampler from kernel.bind."
        )
    if checkpoint is not None and across_processes():
        raise ValueError(
            "A checkpoint cannot be shared by several processes. Sample in stages instead: save "
            "each result from process 0, and pass its state as the next init."
        )
    # The chains get a mesh of their own. Clearing one fails under vmap, which has its own error.
    no_mesh = (
        contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    )
    with precision(dtype), no_mesh, contextlib.ExitStack() as device:
        if jax.default_device.value is None:
            device.enter_context(following((key, init, data)))
        seed, data = seed_of(key), as_data(data, default_float())

        def job_for(template: PyTree) -> Job:
            chosen = or_default(kernel, init)
            job = make_job(logdensity, template, chosen, data, constraints, keep, default_float())
            if is_traced(job):
                raise TypeError(_TRACED)
            return job

        setup = prepare(seed, job_for, init, chains, draws, thin, warmup)
        if cpu := better_device(setup.job.cost, setup.schedule.chains):
            device.enter_context(jax.default_device(cpu))
            setup = prepare(seed, job_for, init, chains, draws, thin, warmup)  # traced for a CPU
        host = Host(setup, data, keep_warmup, checkpoint).for_all_modes()
        result = host.run(until_ess, diagnose, progress)
    warn(result.problems)
    return result
