"""`kernel.bind`: one chain, one step at a time, for the user's own `scan` and `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_traced, take, template_of
from jaxmcmc.core.inputs import as_data, as_position
from jaxmcmc.core.random import SAMPLING, WARMING, Seed, Stream, chain_seeds, seed_of
from jaxmcmc.core.state import State
from jaxmcmc.core.struct import is_valid
from jaxmcmc.core.target import Point
from jaxmcmc.core.transition import Info, Transition
from jaxmcmc.engine.begin import StartCheck, begin_chains, require_sound_starts
from jaxmcmc.engine.job import Job, make_job
from jaxmcmc.engine.prepare import prepare
from jaxmcmc.engine.schedule import Schedule, make_schedule
from jaxmcmc.engine.warmup import warm_up
from jaxmcmc.tracing.sharding import shardwise


class Sampler:
    """A kernel bound to a density. Every method is pure and follows the caller's JAX precision."""

    def __init__(
        self,
        kernel: Transition,
        logdensity: Callable[..., Any] | None,
        data: PyTree,
        constraints: PyTree,
    ) -> None:
        self.kernel, self.logdensity = kernel, logdensity
        self.data, self.constraints = as_data(data), constraints
        self._jobs: dict[Any, Job] = {}

    def init(self, key: jax.Array, position: PyTree) -> State:
        """An untuned state at `position`."""
        return self._locate(seed_of(key), as_position(position))

    def refresh(self, state: State) -> State:
        """`state` with its cached values recomputed: after new data, an edit, or `mc.load`."""
        return self._locate((np.uint32(0), np.uint32(0)), _one_chain(state))

    def warmup(self, key: jax.Array, state: State, steps: int | None = None) -> State:
        """Tune on this one chain, for `steps` or the kernel's default number of steps."""
        job = self._job(_one_chain(state).position)
        schedule = make_schedule(job, 1, 1, 1, steps, False)
        schedule.require_countable()
        return _warm_up(job, schedule, seed_of(key), state)

    def step(self, key: jax.Array, state: State) -> tuple[State, Info]:
        """One transition, with the tuning held fixed."""
        return _step(self._job(_one_chain(state).position), seed_of(key), state)

    def _locate(self, seed: Seed, init: Any) -> State:
        _, job, starts, _ = prepare(seed, self._job, init, chains=1)
        state, check = _begin(job, starts.positions, starts.tuning, starts.earlier)
        if not is_traced(check):
            require_sound_starts(job, check, starts.positions, self.data)
        return state

    def _job(self, position: PyTree) -> Job:
        template = template_of(position)
        signature = (jax.tree.structure(template), *jax.tree.leaves(template), jax.enable_x64.value)
        if job := self._jobs.get(signature):
            return job
        job = make_job(self.logdensity, template, self.kernel, self.data, self.constraints)
        if not is_traced(job):  # a tracer must not outlive its trace
            self._jobs[signature] = job
        return job


def _one_chain(state: Any) -> State:
    if not isinstance(state, State):
        raise TypeError(
            f"Expected the state from sampler.init; got {type(state).__name__}. Note that "
            "sampler.step returns a pair, (state, info)."
        )
    if state.batch_shape:
        raise ValueError("This state holds several chains. Map over them with jax.vmap.")
    return state


def _point(job: Job, state: State) -> Point:
    """A point whose coordinates depend on the tuning is found anew, in case that was swapped."""
    target = job.kernel.tuned(job.target, state.tuning)
    return state.point if target is job.target else job.kernel.locate(target, state.position)


@jax.jit
@shardwise
def _begin(
    job: Job, positions: PyTree, tuning: PyTree, earlier: PyTree
) -> tuple[State, StartCheck]:
    points, check = begin_chains(job, positions, earlier, tuning)
    tuning = job.kernel.init(job.target) if tuning is None else tuning
    position, point, sound = take((positions, points, check.sound), 0)
    return State(position, point, tuning, sound & is_valid(job)), check


@functools.partial(jax.jit, static_argnums=1)
@shardwise
def _warm_up(job: Job, schedule: Schedule, seed: Seed, state: State) -> State:
    seeds = chain_seeds(seed, WARMING, 1)
    points, tuning = warm_up(job, schedule, seeds, take(_point(job, state), None), state.tuning)
    point = take(points, 0)
    return state.replace(position=job.position(point.unmapped), point=point, tuning=tuning)


@jax.jit
@shardwise
def _step(job: Job, seed: Seed, state: State) -> tuple[State, Info]:
    hashed = Stream(seed, SAMPLING, job.target.dtype).seed()  # users' keys may be alike
    noise = job.kernel.noise(job.target, Stream(hashed, 0, job.target.dtype), state.tuning)
    point, info = job.kernel.move(job.target, noise, _point(job, state), state.tuning)
    if info.accepted is None:
        info = info.replace(accepted=jnp.asarray(True))
    return state.replace(position=job.position(point.unmapped), point=point), info
