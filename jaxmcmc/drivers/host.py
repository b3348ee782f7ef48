"""`sample`: the interface for scripts and notebooks."""

from collections.abc import Callable
from typing import Any

import jax

from jaxmcmc.core.arrays import PyTree, bytes_of, default_float, is_traced
from jaxmcmc.core.inputs import as_data, count, precision, require_memory, under_trace
from jaxmcmc.core.kernel import Kernel
from jaxmcmc.core.noise import seed_of
from jaxmcmc.drivers.job import make_job
from jaxmcmc.drivers.phases import make_schedule
from jaxmcmc.drivers.runner import MEMORY_ADVICE, Runner
from jaxmcmc.drivers.starts import read_init
from jaxmcmc.problems import warn
from jaxmcmc.result import Result

_TRACED = (
    "mc.sample runs on the host, so it cannot be traced. Inside jit, vmap or scan, use mc.run."
)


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
) -> Result:
    """Draw from a density, on every core, and warn if the draws cannot be trusted.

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
    """
    if is_traced((key, init, kernel, data, constraints)) or under_trace():
        raise TypeError(_TRACED)
    with precision(dtype):
        seed, data = seed_of(key), as_data(data, default_float())
        starts = read_init(init, chains, seed)
        job = make_job(
            logdensity, starts.template, kernel, data, constraints, keep, default_float()
        )
        if is_traced(job):
            raise TypeError(_TRACED)
        # Before any array with a chain axis is made: there may be absurdly many chains.
        kept = starts.chains * count(draws, "draws") * bytes_of(job.kept_template)
        require_memory(kept, MEMORY_ADVICE)
        starts = starts.fit(job)
        schedule = make_schedule(job, starts.chains, draws, thin, warmup, starts.resumed)
        result = Runner(job, schedule, seed, keep_warmup, progress).run(starts, data)
    result = result.replace(diagnose=diagnose)
    warn(result.problems)
    return result
