"""Sequential Monte Carlo, with adaptive tempering."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import PyTree, bytes_of, is_traced, namespace, take
from jaxmcmc.core.backend import default_device
from jaxmcmc.core.errors import checked_call
from jaxmcmc.core.inputs import count, require_memory
from jaxmcmc.core.random import STARTING, Seed, Stream, chain_seeds
from jaxmcmc.core.struct import Struct, is_valid
from jaxmcmc.core.transition import cast
from jaxmcmc.engine.job import Job, make_job
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.importance.batches import batch_width
from jaxmcmc.importance.findings import WeightFindings, check, spoiled
from jaxmcmc.importance.sampler import MAX_PROPOSALS, ImportanceSampler, prepare
from jaxmcmc.importance.tails import MARGIN, missing_mass
from jaxmcmc.importance.weights import effective_size, normalise, resample, shuffled, usable
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.modes.bridge import optimal_bridge
from jaxmcmc.modes.jumps import jump_between_modes
from jaxmcmc.results.particles import Particles
from jaxmcmc.results.problems import Problem, warn
from jaxmcmc.sampling.compiling import Program, compiler_options
from jaxmcmc.sampling.default import or_default
from jaxmcmc.tempering.evidence import PathEvidence
from jaxmcmc.tempering.hmc import HMCTuner, PopulationHMC
from jaxmcmc.tempering.kernel import require_temperable
from jaxmcmc.tempering.path import log_density_ratio, tempered
from jaxmcmc.tempering.population import MOST_MOVES, Mixing, PopulationTuner, mix
from jaxmcmc.tracing.batching import in_batches
from jaxmcmc.tracing.sharding import shardwise

MOST_STAGES = 1000
_KEPT = 0.6
"""Each stage's weights keep this share of the particles' effective number."""
_ENOUGH = 100
"""The least effective number of particles."""
_SAMPLE = 128
"""How many particles the mode search looks at, from the start, the middle and the end."""


class SMCFindings(WeightFindings):
    """`ess` is the lowest of any stage, and `missing` counts only what chance does not explain."""

    log_evidence_error: Any
    """A standard error. It cannot allow for a mode that no particle reached."""
    stages: Any
    beta: Any
    """The last stage's: 1, unless the run failed."""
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
        if not self.valid_settings:
            yield Problem("setting", "A setting of the kernel or of a constraint is out of range.")
        yield from self.weight_problems(draws, "particles")
        if not self.ess:
            return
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
        yield from self.mixing.problems(draws)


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
        job = make_job(
            logdensity, template, or_default(kernel), data, constraints, dtype=dtype, whole=False
        )
        if kernel is None and isinstance(job.kernel, Auto):
            return _Model(job.replace(kernel=PopulationHMC()), HMCTuner())
        return _Model(job, PopulationTuner())

    settings = kernel, constraints
    with prepare(key, logdensity, proposal, data, dtype, settings, stage) as (sampler, top_level):
        job = sampler.density.job
        require_temperable(job.kernel, job.target, sampler.proposal, "smc")
        if not top_level:
            return _traced(sampler, particles)
        require_memory(particles * (8 * bytes_of(sampler.template) + 600), "Use fewer particles.")
        result = _smc(sampler.replace(density=jax.device_put(sampler.density)), particles)
        check(result, job.target.density, data, job.target.constraints)
    warn(result.problems)
    return result


class _Model(Struct):
    """The constrained density, with the means to move on it."""

    job: Job
    tuner: PopulationTuner

    def __call__(self, value: PyTree) -> jax.Array:
        return self.job.target.lp_inside(cast(value, self.job.target))


class _Stage(NamedTuple):
    """Equally weighted particles at `beta`, and what was gathered on the way."""

    values: PyTree
    log_ratios: Any
    beta: Any
    number: Any
    evidence: PathEvidence
    ess: Any
    tuning: PyTree
    mixing: Mixing
    highest: Any
    """The greatest log density ratio that this stage weighed."""
    trail: PyTree
    """A few particles from earlier stages, for the mode search."""


@functools.partial(jax.jit, static_argnums=1)
@shardwise
def _traced(sampler: ImportanceSampler, particles: int) -> Particles:
    return spoiled(_smc(sampler, particles))


@np.errstate(all="ignore")
def _smc(sampler: ImportanceSampler, particles: int) -> Particles:
    """At the top level only the steps that evaluate the density are compiled. The rest is NumPy."""
    xp, zero = namespace(sampler), sampler.dtype.type(0)
    resampling, moving, *seeds, shuffling = zip(*chain_seeds(sampler.seed, STARTING, 5))

    def call(step: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        if xp is jnp:
            return step(sampler, *arguments)
        results = _program(step, sampler, *arguments)(sampler, *arguments)
        return jax.tree.map(lambda x: np.asarray(x)[()], results)

    def advance(stage: _Stage) -> _Stage:
        gap = _next_gap(stage.log_ratios, 1 - stage.beta)
        beta = xp.where(gap < 1 - stage.beta, stage.beta + gap, 1)[()]
        weights = normalise(gap * stage.log_ratios)[0]
        picks, ess = resample(resampling, stage.number, weights, particles), effective_size(weights)
        unmoved = first.mixing.replace(mixed=ess == 0)  # with no weight, moves would be wasted
        before = take(stage.values, picks), stage.tuning, unmoved
        values, tuning, mixing = call(_move, moving, stage.number, beta, *before)
        return _Stage(
            values,
            call(_weigh, values)[0],
            beta,
            stage.number + 1,
            stage.evidence.after(stage.log_ratios, gap, picks),
            xp.minimum(stage.ess, ess),
            tuning,
            mixing,
            stage.log_ratios.max(),
            jax.tree.map(functools.partial(_trail, stage.number), stage.trail, values),
        )

    def unfinished(stage: _Stage) -> Any:
        return (stage.beta < 1) & (stage.number < MOST_STAGES) & (stage.ess > 0)

    numbers = np.arange(particles, dtype=np.int32)
    values, tuning, mixing = call(_begin, numbers)
    path, trail = PathEvidence.empty(numbers, zero), _thin(values)
    if xp is np:  # the slowest to compile is needed last, so it is begun first
        _program(_jump, sampler, seeds, _joined(trail, trail, trail), values)
    log_ratios, lp = call(_weigh, values)
    first = _Stage(
        values, log_ratios, zero, np.int32(0), path, zero + particles, tuning, mixing, zero, trail
    )
    last = _while(unfinished, advance, first)
    sample = _joined(trail, last.trail, _thin(last.values))
    values, log_weights, valid = call(_jump, seeds, sample, last.values)
    draws = take(values, xp.asarray(shuffled(shuffling, particles)))

    # The path misses the mass beyond the last stage's particles, though moves may reach it later.
    unweighed = missing_mass(sampler, draws, last.highest + MARGIN, 8 * particles)
    lacking = unweighed - (call(_weigh, draws)[0] > last.highest + MARGIN).mean(dtype=zero.dtype)
    # Resampling copies particles, so a count of n has a standard error of up to 2 sqrt(n).
    lacking = xp.where(lacking * particles > 4 + 4 * xp.sqrt(unweighed * particles), lacking, 0)[()]

    path = last.evidence.after(last.log_ratios, zero, numbers)
    log_evidence, variance = path.log_ratio, path.variance + unweighed**2
    if log_weights is not None:
        held, drawn = log_weights[:, 0], log_weights[:, 1:].ravel()
        bridged, bridge_variance = optimal_bridge(drawn, held, log_evidence, path.families)
        log_evidence = xp.where(bridge_variance + lacking**2 < variance, bridged, log_evidence)
        variance = xp.fmin(variance, bridge_variance + lacking**2)
    findings = SMCFindings(
        log_evidence=xp.where(last.ess > 0, log_evidence, -np.inf)[()],
        valid_proposal=valid[0],
        valid_settings=valid[1],
        ess=last.ess,
        nan=xp.isnan(lp).sum(),
        infinite=(lp == np.inf).sum(),
        missing=lacking,
        log_evidence_error=xp.sqrt(variance),
        stages=last.number,
        beta=last.beta,
        mixing=last.mixing,
    )
    return Particles(draws, findings)


def _program(
    step: Callable[..., PyTree], sampler: ImportanceSampler, *arguments: PyTree
) -> Program:
    """It compiles in the background. Level 3 would take longer, in vain."""
    leaves, structure = jax.tree.flatten((sampler, *arguments))
    options = tuple(compiler_options(sampler.density.job, level=2).items())
    return _compiled(step, structure, tuple(map(jax.typeof, leaves)), options, default_device())


@functools.lru_cache(128)
def _compiled(step: Any, structure: Any, kinds: Any, options: Any, device: jax.Device) -> Program:
    leaves = (jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in kinds)
    return Program(step, structure.unflatten(leaves), dict(options), None).compile()


def _while[T](condition: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    if is_traced(state):
        return lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def _next_gap(log_ratios: Any, room: Any) -> Any:
    """The longest step in beta that keeps enough of the particles, by bisection on its log."""
    xp = namespace(log_ratios)
    finite = xp.isfinite(log_ratios)
    log_ratios = usable(log_ratios) - usable(log_ratios).max()
    wanted = _KEPT * finite.sum(dtype=log_ratios.dtype)

    def halve(bracket: tuple[Any, Any]) -> tuple[Any, Any]:
        low, high = bracket
        gap = xp.where(high == 2 * room, room, xp.sqrt(low) * xp.sqrt(high))  # first try it all
        keeps = ~(effective_size(xp.exp(gap * log_ratios)) < wanted)
        return xp.where(keeps, gap, low), xp.where(keeps, xp.minimum(high, room), gap)

    # Weights that are all within a factor of e keep enough.
    least = xp.minimum(1 / xp.where(finite, -log_ratios, 1).max(), room / 2)
    least = xp.maximum(least, np.finfo(room.dtype).tiny * 1e3)
    return _while(lambda bracket: bracket[1] > 1.02 * bracket[0], halve, (least, 2 * room))[0]


def _thin(values: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[:: -(-len(x) // _SAMPLE)], values)


def _joined(*parts: PyTree) -> PyTree:
    return jax.tree.map(lambda *x: namespace(x).concatenate(x), *parts)


def _trail(stage: Any, old: Any, values: Any) -> Any:
    """Slot i keeps a particle of stage i, modulo 32."""
    slots = np.arange(len(old), dtype=np.int32).reshape(-1, *[1] * (old.ndim - 1))
    return namespace(values).where(slots % 32 >= stage % 32, _thin(values), old)


def _width(sampler: ImportanceSampler) -> int:
    return batch_width(sampler, sampler.density.job.target.size)


def _begin(sampler: ImportanceSampler, numbers: Any) -> tuple[PyTree, PyTree, Mixing]:
    job = sampler.density.job
    values = cast(sampler.batch(ImportanceSampler.draw, numbers), job.target)
    return values, job.kernel.init(job.target), Mixing.empty(job)


def _weigh(sampler: ImportanceSampler, values: PyTree) -> tuple[jax.Array, jax.Array]:
    weigh = functools.partial(log_density_ratio, sampler.density.job.target, sampler.proposal)
    return in_batches(weigh, _width(sampler))(values)


def _move(sampler: ImportanceSampler, seed: Seed, stage: Any, beta: Any, *before: Any) -> PyTree:
    job, own = sampler.density.job, Stream(seed, stage, sampler.dtype).fork()
    values, tuning, mixing = before
    job = job.replace(target=tempered(job.target, sampler.proposal, beta))
    return mix(job, sampler.density.tuner, own, values, tuning, mixing, beta == 1, _width(sampler))


def _jump(sampler: ImportanceSampler, seeds: Any, sample: PyTree, values: PyTree) -> PyTree:
    job = sampler.density.job
    jumped = jump_between_modes(job.target, seeds, sample, values, _width(sampler))
    return *jumped, (is_valid(sampler.proposal), is_valid(job))
