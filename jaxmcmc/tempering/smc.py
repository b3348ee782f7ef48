"""Sequential Monte Carlo, with adaptive tempering."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import PyTree, bytes_of, select, take
from jaxmcmc.core.errors import checked_call
from jaxmcmc.core.inputs import as_data, count, require_memory
from jaxmcmc.core.random import STARTING, Seed, Stream, chain_seeds
from jaxmcmc.core.struct import Struct, is_valid
from jaxmcmc.core.target import Target
from jaxmcmc.core.transition import cast
from jaxmcmc.engine.job import Job, make_job
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.importance.batches import batch_width
from jaxmcmc.importance.weigher import MAX_PROPOSALS, Weigher, blame_data, spoil, weighing
from jaxmcmc.importance.weights import effective_size, normalise, resample, shuffled
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.modes.atlas import Atlas
from jaxmcmc.modes.bridge import optimal_bridge
from jaxmcmc.modes.search import THOROUGH_SIZE, search, thorough_rays
from jaxmcmc.results.particles import Findings, Particles, fault_problems
from jaxmcmc.results.problems import Problem, warn
from jaxmcmc.sampling.compiling import compiler_options
from jaxmcmc.sampling.default import or_default
from jaxmcmc.tempering.evidence import PathEvidence
from jaxmcmc.tempering.lockstep import Lockstep
from jaxmcmc.tempering.path import require_temperable, tempered, tilt
from jaxmcmc.tempering.population import MOST_MOVES, Mixing, mix
from jaxmcmc.tracing.batching import in_batches
from jaxmcmc.tracing.sharding import shardwise

MOST_STAGES = 1000
_KEPT = 0.6
"""Each stage's weights keep this share of the particles' effective number."""
_SIGHTINGS, _JUMP_TRIES = 384, 7
_ENOUGH = 100


class SMCFindings(Findings):
    log_evidence_error: Any
    """A standard error. It cannot allow for mass that no particle reached."""
    stages: Any
    beta: Any
    """The last stage's: 1, unless the run failed."""
    ess: Any
    """The lowest effective sample size of any stage's weights."""
    nan: Any
    infinite: Any
    """How many of the proposal's draws had a log density of NaN, and of +inf."""
    mixing: Mixing
    """Of the last stage."""
    valid_settings: Any

    figures = ("log_evidence", "log_evidence_error", "stages", "ess")

    def caption(self) -> str:
        return (
            f"log evidence {self.log_evidence:.4f} ± {self.log_evidence_error:.4f}, "
            f"{self.stages} stages"
        )

    def problems(self, draws: int) -> Iterator[Problem]:
        particles = draws
        if not self.valid_settings:
            yield Problem("setting", "A setting of the kernel or of a constraint is out of range.")
        if not self.ess:
            yield Problem(
                "no_weight",
                f"None of the {particles:,} particles has a valid weight: {self.nan:,} are NaN, "
                f"{self.infinite:,} infinite and the rest zero. Check the density, and use a "
                "proposal that covers the target.",
            )
            return
        yield from fault_problems(self.nan, self.infinite, particles)
        if self.beta < 1:
            yield Problem(
                "stages",
                f"After {self.stages:,} stages the particles had not reached the target. Check "
                "that the density is proper, and use a proposal that is closer to it.",
            )
        if self.ess < _ENOUGH:
            yield Problem(
                "ess",
                f"At one stage the effective sample size (ESS) was {self.ess:.0f}, and should be "
                f"at least {_ENOUGH}. Use more particles, or a proposal closer to the target.",
            )
        if not self.mixing.mixed:
            yield Problem(
                "mixing",
                f"Poor mixing: after the last stage's {MOST_MOVES} moves the particles were near "
                "where they began, or still spreading. Reparameterise, or try kernel=mc.Auto().",
            )
        yield from self.mixing.problems(particles)


@checked_call
def smc(
    key: jax.Array,
    logdensity: Callable[..., Any],
    proposal: Any,
    *,
    particles: int,
    kernel: Kernel | None = None,
    data: PyTree = None,
    constraints: PyTree = None,
    dtype: Any = None,
) -> Particles:
    """Lead draws of a proposal to the target in stages: weigh, resample and move.

    Works under `jit` and `vmap`.

    Args:
        key: A JAX random key. The same key and arguments give the same bits.
        logdensity: `logdensity(position)`, or `logdensity(position, data)` if `data` is given. It
            is the whole unnormalised density, the prior included.
        proposal: A distribution from `mc.dist`, another object with `sample(key)` and
            `log_prob(x)`, or a pytree of them. It should cover every mode, as a prior does.
        particles: How many, which is also the number of draws.
        kernel: How particles move. It is tuned again at each stage. By default they follow
            Hamiltonian trajectories, which are tuned on the whole population.
        data: A pytree for the user's functions. New values do not compile again.
        constraints: Leaves from `mc.constraints`, arranged like the position; the rest are real.
        dtype: float64 by default at the top level, and the caller's precision under a trace.
    """
    particles = count(particles, "particles", least=2)
    if particles > MAX_PROPOSALS:
        raise ValueError(f"particles must be at most {MAX_PROPOSALS:,}.")
    settings = kernel, constraints
    with weighing(key, logdensity, proposal, data, dtype, settings) as (weigher, top_level):
        template, dtype = weigher.template, weigher.dtype
        job = make_job(
            logdensity, template, or_default(kernel), as_data(data, dtype), constraints, dtype=dtype
        )
        if kernel is None and isinstance(job.kernel, Auto):
            job = job.replace(kernel=Lockstep())
        require_temperable(job.kernel, job.target, weigher.law, "smc")
        if not top_level:
            return _program()(job, weigher, particles)
        require_memory(particles * (8 * bytes_of(template) + 600), "Use fewer particles.")
        result = _program(**compiler_options(job))(job, weigher, particles)
        result = jax.tree.map(lambda x: np.asarray(x)[()], result)
        if not result.ess:
            raise ValueError(result.problems[-1] + blame_data(data))
    warn(result.problems)
    return result


class _Stage(Struct):
    """Equally weighted particles at `beta`, and what was gathered on the way."""

    values: PyTree
    beta: jax.Array
    number: jax.Array
    evidence: PathEvidence
    ess: jax.Array
    faults: jax.Array
    tuning: PyTree
    mixing: Mixing
    sightings: PyTree
    """A few particles from all along the path, for the mode search."""


@functools.cache
def _program(**options: Any) -> Callable[..., Particles]:
    """Only the top level can give the compiler options."""
    return jax.jit(shardwise(_smc), static_argnums=2, compiler_options=options or None)


def _smc(job: Job, weigher: Weigher, particles: int) -> Particles:
    target, law, dtype = job.target, weigher.law, weigher.dtype
    numbers = jnp.arange(particles, dtype=jnp.int32)
    seeds = chain_seeds(weigher.seed, STARTING, MOST_STAGES + 3)
    searching, jumping, shuffling = (take(seeds, MOST_STAGES + index) for index in range(3))
    width = batch_width(weigher, target.size)

    def advance(stage: _Stage) -> _Stage:
        own = take(seeds, stage.number)
        tilts, lps = in_batches(lambda value: tilt(target, law, value), width)(stage.values)
        faults = jnp.sum(jnp.stack([jnp.isnan(lps), lps == jnp.inf]), axis=1, dtype=jnp.int32)
        gap = _next_gap(tilts, 1 - stage.beta)
        beta = jnp.where(gap < 1 - stage.beta, stage.beta + gap, 1)
        weights = normalise(gap * tilts)[0]
        picks, ess = resample(own, 0, weights, particles), effective_size(weights)
        rung = job.replace(target=tempered(target, law, beta))
        unmoved = first.mixing.replace(mixed=ess == 0)  # with no weight, moves would be wasted
        values = take(stage.values, picks)
        values, tuning, mixing = mix(rung, own, values, stage.tuning, unmoved, beta == 1, width)
        return _Stage(
            values,
            beta,
            stage.number + 1,
            stage.evidence.after(tilts, gap, beta == 1, picks),
            jnp.minimum(stage.ess, ess),
            jnp.where(stage.number == 0, faults, stage.faults),
            tuning,
            mixing,
            _sighted(stage.sightings, values, stage.number),
        )

    def unfinished(stage: _Stage) -> jax.Array:
        return (stage.beta < 1) & (stage.number < MOST_STAGES) & (stage.ess > 0)

    values = in_batches(lambda number: cast(weigher.draw(number), target), width)(numbers)
    first = _Stage(
        values,
        beta=jnp.zeros((), dtype),
        number=jnp.int32(0),
        evidence=PathEvidence.empty(particles, dtype),
        ess=jnp.asarray(particles, dtype),
        faults=jnp.zeros(2, jnp.int32),
        tuning=job.kernel.init(target),
        mixing=Mixing.empty(job),
        sightings=take(values, slice(_SIGHTINGS)),
    )
    last = lax.while_loop(unfinished, advance, first)
    values, evidence = last.values, (last.evidence.log_ratio, last.evidence.variance)
    if (atlas := Atlas.empty(target)) is not None:
        atlas = _survey(target, atlas, searching, last.sightings, particles)
        values, held, drawn = _jump(target, atlas, jumping, values, width)
        bridged = optimal_bridge(drawn, held, evidence[0], last.evidence.families)
        evidence = select(bridged[1] < evidence[1], bridged, evidence)
    valid = is_valid(law)
    return Particles(
        spoil(take(values, shuffled(shuffling, particles)), (last.ess == 0) | ~valid),
        SMCFindings(
            jnp.where(last.ess > 0, evidence[0], -jnp.inf),
            valid,
            jnp.sqrt(evidence[1]),
            last.number,
            last.beta,
            last.ess,
            last.faults[0],
            last.faults[1],
            last.mixing,
            is_valid(job),
        ),
    )


def _next_gap(tilts: jax.Array, room: jax.Array) -> jax.Array:
    """The longest step in beta that keeps enough of the particles, by bisection on its log."""
    wanted = _KEPT * jnp.sum(jnp.isfinite(tilts), dtype=tilts.dtype)
    tilts -= jnp.max(tilts)

    def halve(index: jax.Array, state: PyTree) -> PyTree:
        kept, stride = state
        gap = jnp.where(index == 0, room, kept * jnp.exp(stride))
        keeps = ~(effective_size(jnp.exp(gap * tilts)) < wanted)
        return jnp.where(keeps, jnp.minimum(gap, room), kept), stride / 2

    least = jnp.asarray(jnp.finfo(room.dtype).tiny * 1e3, room.dtype)
    return lax.fori_loop(0, 17, halve, (least, jnp.log(room) - jnp.log(least)))[0]


def _sighted(sightings: PyTree, values: PyTree, stage: jax.Array) -> PyTree:
    """A third stay draws of the proposal, a third follow the particles, and the rest trail them."""

    def update(old: jax.Array, new: jax.Array) -> jax.Array:
        slots = lax.broadcasted_iota(jnp.int32, old.shape, 0)
        fresh = (slots % 3 == 1) | (slots % 3 == 2) & (slots // 3 % 32 >= stage % 32)
        return jnp.where(fresh, new[:: len(new) // len(old)][: len(old)], old)

    return jax.tree.map(update, sightings, values)


def _survey(target: Target, atlas: Atlas, seed: Seed, sightings: PyTree, particles: int) -> Atlas:
    """Search for modes: thoroughly where that can succeed, and else in proportion to the job."""
    rays = thorough_rays(target)
    if target.size > THOROUGH_SIZE:
        rays = min(rays, 2 * particles)
    # A climb costs about as much as size² particles' moves.
    patience = min(1 + particles // target.size**2, 12)
    return search(target, atlas, seed, jax.vmap(target.unconstrain)(sightings), 0, rays, patience)


def _jump(
    target: Target, atlas: Atlas, seed: Seed, values: PyTree, width: int
) -> tuple[PyTree, jax.Array, jax.Array]:
    """Restore the weights of modes that the heat had starved.

    Also returns the log weights against the atlas of the particles, and of the atlas's own draws.
    """
    particles = len(jax.tree.leaves(values)[0])

    def jump_all(state: PyTree) -> PyTree:
        rounds, values, *_ = state
        seeds = Stream(seed, rounds, target.dtype).seed((particles,))
        jump = functools.partial(atlas.jump, target, tries=_JUMP_TRIES)
        jumps = in_batches(jump, width)(seeds, values)
        return rounds + 1, jumps.value, jnp.mean(jumps.moved, dtype=target.dtype), jumps.log_weights

    def worthwhile(state: PyTree) -> jax.Array:
        # The bridge needs a round that began with the weights restored.
        rounds, _, moved, _ = state
        return (moved > 0.05) & (rounds < jnp.where(moved > 0.95, 2, 4))

    blank = jnp.full((particles, _JUMP_TRIES + 1), jnp.nan, target.dtype)
    first = jnp.int32(0), values, (atlas.count > 0).astype(target.dtype), blank
    _, values, _, log_weights = lax.while_loop(worthwhile, jump_all, first)
    return values, log_weights[:, 0], log_weights[:, 1:].ravel()
