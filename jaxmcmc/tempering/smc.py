"""Sequential Monte Carlo, with adaptive tempering."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import PyTree, bytes_of, namespace, take
from jaxmcmc.core.errors import checked_call
from jaxmcmc.core.inputs import count, require_memory
from jaxmcmc.core.random import STARTING, Seed, Stream, chain_seeds
from jaxmcmc.core.struct import Struct, is_valid
from jaxmcmc.core.target import Target
from jaxmcmc.core.transition import cast
from jaxmcmc.engine.job import Job, make_job
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.importance.batches import batch_width
from jaxmcmc.importance.sampler import MAX_PROPOSALS, ImportanceSampler, blame_data, prepare, spoil
from jaxmcmc.importance.tails import MARGIN, missing_mass, tail_problems
from jaxmcmc.importance.weights import effective_size, normalise, resample, shuffled
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.modes.bridge import optimal_bridge
from jaxmcmc.modes.mixture import Jump, Mixture
from jaxmcmc.modes.search import THOROUGH_SIZE, search, thorough_rays
from jaxmcmc.results.particles import Findings, Particles, fault_problems
from jaxmcmc.results.problems import Problem, warn
from jaxmcmc.sampling.compiling import compiler_options
from jaxmcmc.sampling.default import or_default
from jaxmcmc.tempering.evidence import PathEvidence
from jaxmcmc.tempering.hmc import HMCTuner, PopulationHMC
from jaxmcmc.tempering.kernel import require_temperable
from jaxmcmc.tempering.path import log_density_ratio, tempered
from jaxmcmc.tempering.population import MOST_MOVES, Mixing, PopulationTuner, mix
from jaxmcmc.tracing.batching import in_batches
from jaxmcmc.tracing.indexing import require_indices_in_range
from jaxmcmc.tracing.sharding import shardwise

MOST_STAGES = 1000
_KEPT = 0.6
"""Each stage's weights keep this share of the particles' effective number."""
_ENOUGH = 100
"""The least effective number of particles."""
_SAMPLE = 128
"""How many particles the mode search looks at, from the start, the middle and the end."""
_JUMP_TRIES, _JUMP_ROUNDS = 7, 4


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
    missing: Any
    """The target's share that the draws lack in its tails, beyond chance."""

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
        yield from tail_problems(self.missing)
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

    def stage(logdensity: Any, template: PyTree, data: PyTree, dtype: np.dtype) -> _Model:
        job = make_job(logdensity, template, or_default(kernel), data, constraints, dtype=dtype)
        if kernel is None and isinstance(job.kernel, Auto):
            return _Model(job.replace(kernel=PopulationHMC()), HMCTuner())
        return _Model(job, PopulationTuner())

    settings = kernel, constraints
    with prepare(key, logdensity, proposal, data, dtype, settings, stage) as (sampler, top_level):
        job = sampler.density.job
        require_temperable(job.kernel, job.target, sampler.law, "smc")
        if not top_level:
            return _traced(sampler, particles)
        require_memory(particles * (8 * bytes_of(sampler.template) + 600), "Use fewer particles.")
        run = _compiled(**compiler_options(job))(sampler, _seeds(sampler), particles)
        result = _conclude(sampler, jax.tree.map(lambda x: np.asarray(x)[()], run))
        if not result.ess:
            raise ValueError(result.problems[-1] + blame_data(data))
        require_indices_in_range(job.target.density, take(result.draws, 0), job.target.constraints)
    warn(result.problems)
    return result


class _Model(Struct):
    """The constrained density, with the means to move on it."""

    job: Job
    tuner: PopulationTuner

    def __call__(self, value: PyTree) -> jax.Array:
        return self.job.target.lp_inside(cast(value, self.job.target))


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
    highest: jax.Array
    """The greatest log density ratio that this stage weighed."""
    trail: PyTree
    """A few particles from earlier stages, for the mode search."""


class _Run(NamedTuple):
    """What the compiled part of a run leaves. The rest is NumPy at the top level."""

    draws: PyTree
    log_ratios: Any
    last: _Stage
    log_weights: Any
    """Against the mixture, if there is one: of each particle, and then of its proposals."""
    valid_proposal: Any
    valid_settings: Any


@functools.cache
def _compiled(**options: Any) -> Callable[..., _Run]:
    """Only the top level can give the compiler options. Level 3 takes a third longer, in vain."""
    options |= {"xla_backend_optimization_level": 2} if options else {}
    return jax.jit(_run, static_argnums=2, compiler_options=options or None)


@functools.partial(jax.jit, static_argnums=1)
@shardwise
def _traced(sampler: ImportanceSampler, particles: int) -> Particles:
    result = _conclude(sampler, _run(sampler, _seeds(sampler), particles))
    failed = (result.ess == 0) | ~result.findings.valid_proposal
    return result.replace(draws=spoil(result.draws, failed))


def _seeds(sampler: ImportanceSampler) -> list[Seed]:
    """For the stages, the search, the jumps and the shuffle. Hashes are slow to compile."""
    return list(zip(*chain_seeds(sampler.seed, STARTING, 4)))


def _run(sampler: ImportanceSampler, seeds: list[Seed], particles: int) -> _Run:
    model, law, dtype = sampler.density, sampler.law, sampler.dtype
    job, target = model.job, model.job.target
    width = batch_width(sampler, target.size)
    weigh = in_batches(functools.partial(log_density_ratio, target, law), width)

    def advance(stage: _Stage) -> _Stage:
        stream, (log_ratios, lps) = Stream(seeds[0], stage.number, dtype), weigh(stage.values)
        faults = jnp.sum(jnp.stack([jnp.isnan(lps), lps == jnp.inf]), axis=1, dtype=jnp.int32)
        gap = _next_gap(log_ratios, 1 - stage.beta)
        beta = jnp.where(gap < 1 - stage.beta, stage.beta + gap, 1)
        weights = normalise(gap * log_ratios)[0]
        picks, ess = resample(stream.fork(), 0, weights, particles), effective_size(weights)
        values, tuning, mixing = mix(
            job.replace(target=tempered(target, law, beta)),
            model.tuner,
            stream.fork(),
            take(stage.values, picks),
            stage.tuning,
            first.mixing.replace(mixed=ess == 0),  # with no weight, moves would be wasted
            beta == 1,
            width,
        )
        return _Stage(
            values,
            beta,
            stage.number + 1,
            stage.evidence.after(log_ratios, gap, beta == 1, picks),
            jnp.minimum(stage.ess, ess),
            jnp.where(stage.number == 0, faults, stage.faults),
            tuning,
            mixing,
            jnp.max(log_ratios),
            jax.tree.map(functools.partial(_trail, stage.number), stage.trail, values),
        )

    def unfinished(stage: _Stage) -> jax.Array:
        return (stage.beta < 1) & (stage.number < MOST_STAGES) & (stage.ess > 0)

    numbers = jnp.arange(particles, dtype=jnp.int32)
    values = in_batches(lambda number: cast(sampler.draw(number), target), width)(numbers)
    first = _Stage(
        values,
        beta=jnp.zeros((), dtype),
        number=jnp.int32(0),
        evidence=PathEvidence.empty(particles, dtype),
        ess=jnp.asarray(particles, dtype),
        faults=jnp.zeros(2, jnp.int32),
        tuning=job.kernel.init(target),
        mixing=Mixing.empty(job),
        highest=jnp.zeros((), dtype),
        trail=jax.tree.map(_thin, values),
    )
    last = lax.while_loop(unfinished, advance, first)
    values, log_weights = last.values, None
    if (mixture := Mixture.empty(target)) is not None:
        parts = first.trail, last.trail, jax.tree.map(_thin, values)
        rows = jax.vmap(target.unconstrain)(jax.tree.map(lambda *x: jnp.concatenate(x), *parts))
        mixture = _find_modes(target, mixture, seeds[1], rows, particles)
        values, log_weights = _jump(target, mixture, seeds[2], values, width)
    values = take(values, shuffled(seeds[3], particles))
    last = last.replace(values=None, tuning=None, trail=None)
    return _Run(values, weigh(values)[0], last, log_weights, is_valid(law), is_valid(job))


def _conclude(sampler: ImportanceSampler, run: _Run) -> Particles:
    """Take the evidence from the path or from the bridge, whichever is the more precise."""
    xp, last, particles = namespace(run), run.last, len(run.log_ratios)
    # The path misses the mass beyond the last stage's particles, though moves may reach it later.
    unweighed = missing_mass(sampler, run.draws, last.highest + MARGIN, 8 * particles)
    lacking = unweighed - (run.log_ratios > last.highest + MARGIN).mean(dtype=sampler.dtype)
    # Resampling copies particles, so a count of n has a standard error of up to 2 sqrt(n).
    lacking = xp.where(lacking * particles > 4 + 4 * xp.sqrt(unweighed * particles), lacking, 0)[()]
    log_evidence, variance = last.evidence.log_ratio, last.evidence.variance + unweighed**2
    if run.log_weights is not None:
        held, drawn = run.log_weights[:, 0], run.log_weights[:, 1:].ravel()
        bridged, bridge_variance = optimal_bridge(drawn, held, log_evidence, last.evidence.families)
        log_evidence = xp.where(bridge_variance + lacking**2 < variance, bridged, log_evidence)
        variance = xp.fmin(variance, bridge_variance + lacking**2)
    findings = SMCFindings(
        log_evidence=xp.where(last.ess > 0, log_evidence, -np.inf)[()],
        valid_proposal=run.valid_proposal,
        log_evidence_error=xp.sqrt(variance),
        stages=last.number,
        beta=last.beta,
        ess=last.ess,
        nan=last.faults[0],
        infinite=last.faults[1],
        mixing=last.mixing,
        valid_settings=run.valid_settings,
        missing=lacking,
    )
    return Particles(run.draws, findings)


def _next_gap(log_ratios: jax.Array, room: jax.Array) -> jax.Array:
    """The longest step in beta that keeps enough of the particles, by bisection on its log."""
    wanted = _KEPT * jnp.sum(jnp.isfinite(log_ratios), dtype=log_ratios.dtype)
    log_ratios -= jnp.max(log_ratios)

    def halve(index: jax.Array, state: PyTree) -> PyTree:
        kept, span = state
        gap = jnp.where(index == 0, room, kept * jnp.exp(span))
        keeps = ~(effective_size(jnp.exp(gap * log_ratios)) < wanted)
        return jnp.where(keeps, jnp.minimum(gap, room), kept), span / 2

    least = jnp.asarray(jnp.finfo(room.dtype).tiny * 1e3, room.dtype)
    return lax.fori_loop(0, 17, halve, (least, jnp.log(room) - jnp.log(least)))[0]


def _thin(x: jax.Array) -> jax.Array:
    return lax.slice_in_dim(x, 0, None, -(-len(x) // _SAMPLE))


def _trail(stage: jax.Array, old: jax.Array, values: jax.Array) -> jax.Array:
    """Slot i keeps a particle of stage i, modulo 32."""
    slots = lax.broadcasted_iota(jnp.int32, old.shape, 0)
    return jnp.where(slots & 31 >= stage & 31, _thin(values), old)


def _find_modes(
    target: Target, mixture: Mixture, seed: Seed, rows: jax.Array, particles: int
) -> Mixture:
    """Search thoroughly where that can succeed, and else in proportion to the job."""
    rays = thorough_rays(target)
    if target.size > THOROUGH_SIZE:
        rays = min(rays, 2 * particles)
    # A fit costs about as much as size² particles' moves.
    patience = min(1 + particles // target.size**2, 12)
    return search(target, mixture, seed, rows, 0, rays, patience)


def _jump(
    target: Target, mixture: Mixture, seed: Seed, values: PyTree, width: int
) -> tuple[PyTree, jax.Array]:
    """Correct the weights of narrow modes, which tempering lowers. Also returns `log_weights`."""
    numbers = jnp.arange(len(jax.tree.leaves(values)[0]), dtype=jnp.int32)

    def jump_all(state: PyTree) -> PyTree:
        rounds, values, *_ = state

        def jump(number: jax.Array, value: PyTree) -> Jump:
            own = Stream(seed, number * _JUMP_ROUNDS + rounds, target.dtype).fork()
            return mixture.jump(target, own, value, _JUMP_TRIES)

        jumps = in_batches(jump, width)(numbers, values)
        return rounds + 1, jumps.value, jnp.mean(jumps.moved, dtype=target.dtype), jumps.log_weights

    def worthwhile(state: PyTree) -> jax.Array:
        # The bridge needs a round that began with the weights corrected.
        rounds, _, moved, _ = state
        return (moved > 0.05) & (rounds < jnp.where(moved > 0.95, 2, _JUMP_ROUNDS))

    blank = jnp.full((len(numbers), _JUMP_TRIES + 1), jnp.nan, target.dtype)
    first = jnp.int32(0), values, (mixture.count > 0).astype(target.dtype), blank
    _, values, _, log_weights = lax.while_loop(worthwhile, jump_all, first)
    return values, log_weights
