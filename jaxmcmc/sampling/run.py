"""`run`: a whole sampling job as one pure function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree, is_traced, take
from jaxmcmc.core.backend import following
from jaxmcmc.core.errors import checked_call
from jaxmcmc.core.inputs import as_data
from jaxmcmc.core.random import CHECKING, SAMPLING, WARMING, Seed, chain_seeds, seed_of
from jaxmcmc.core.state import State
from jaxmcmc.core.struct import is_valid
from jaxmcmc.engine.batching import over_chains
from jaxmcmc.engine.begin import StartCheck, begin_chains, require_sound_starts
from jaxmcmc.engine.job import Job, make_job
from jaxmcmc.engine.loop import advance, block_length
from jaxmcmc.engine.prepare import prepare
from jaxmcmc.engine.routine import moving
from jaxmcmc.engine.schedule import Schedule
from jaxmcmc.engine.warmup import warm_up
from jaxmcmc.gibbs.audit import audit, has_conditionals
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.modes.probe import sees_another_mode
from jaxmcmc.results.result import Result
from jaxmcmc.sampling.default import or_default
from jaxmcmc.sampling.derivatives import refuse_derivatives
from jaxmcmc.sampling.finalize import Checks, Record, finalize
from jaxmcmc.sampling.modes import searches
from jaxmcmc.tracing.sharding import shardwise


@checked_call
def run(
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
) -> Result:
    """`sample` with no host effects, for use inside `jit`, `vmap`, `scan` and `shard_map`.

    It follows the caller's JAX precision and returns a pytree of JAX arrays. It emits no warning,
    and under a trace a bad value cannot raise, so read `result.problems` afterwards.
    """
    seed, data = seed_of(key), as_data(data)

    def job_for(template: PyTree) -> Job:
        return make_job(logdensity, template, or_default(kernel, init), data, constraints, keep)

    with following((key, init, data)):
        _, job, starts, schedule = setup = prepare(seed, job_for, init, chains, draws, thin, warmup)
        schedule.require_countable()
        inputs = job, starts.positions, starts.tuning, starts.earlier
        job, positions, tuning, earlier = jax.tree.map(_stopped, inputs)
        points, check = _begin(job, positions, earlier, tuning)
        if not is_traced(check):
            require_sound_starts(job, check, starts.positions, data)
        result = _run(job, schedule, searches(setup), seed, points, check, tuning)
        return refuse_derivatives(result, inputs)


def _stopped(x: Any) -> Any:
    return jax.lax.stop_gradient(x) if is_traced(x) else x


_begin = jax.jit(shardwise(begin_chains))


@functools.partial(jax.jit, static_argnums=(1, 2))
@shardwise
def _run(
    job: Job,
    schedule: Schedule,
    search: bool,
    seed: Seed,
    points: PyTree,
    check: StartCheck,
    tuning: PyTree,
) -> Result:
    kernel, target, chains = job.kernel, job.target, schedule.chains
    starts = over_chains(job, job.position)(points.unmapped) if chains == 1 else None
    tuning = kernel.init_among(target, points) if tuning is None else tuning
    points, tuning = warm_up(job, schedule, chain_seeds(seed, WARMING, chains), points, tuning)
    routine, seeds = moving(job, tuning), chain_seeds(seed, SAMPLING, chains)
    block = block_length(routine, points, schedule.steps)
    sizes = {"block": block, "capacity": schedule.draws, "thin": schedule.thin}
    points, tally, (draws, stats), _ = advance(
        routine, seeds, take(seeds, 0), points, 0, schedule.steps, **sizes
    )
    positions = over_chains(job, job.position)(points.unmapped)

    def evaluate(probes: list[PyTree]) -> jax.Array:
        joined = jax.tree.map(lambda *x: jnp.concatenate(x), *probes)
        return over_chains(job, target.lp_inside)(joined).reshape(len(probes), chains)

    errors = {}
    if has_conditionals(kernel, target):
        first = take((chain_seeds(seed, CHECKING, 1), positions), 0)
        errors = audit(kernel, target, tuning, *first)
    state = State.of_chains(positions, points, tuning, check.sound)
    record = Record(draws, stats, None, state, tally, schedule.steps, starts)
    missed = None
    if search:
        missed = sees_another_mode(target, points.logdensity.mean(), *tuning.moments)
    return finalize(job, record, Checks(evaluate, errors, is_valid(job), missed))
