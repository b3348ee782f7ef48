"""Checks for people who write kernels and conditionals.

Each returns a `Report` that is true if the check passed, so a test is one `assert`.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.special import ndtri

from jaxmcmc.core.arrays import PyTree, default_float, take
from jaxmcmc.core.inputs import as_data, count, precision
from jaxmcmc.core.names import element_name, named_leaves
from jaxmcmc.core.state import State
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.sampling.run import run

__all__ = ["Report", "calibration", "geweke", "invariance"]

type Density = Callable[..., Any] | None

_BATCH = 2**14  # chains in memory at once
_QUANTILES = 127  # that bin each quantity, so that a normal score is at most 2.7
_FALSE_ALARMS = 0.005  # the chance that a right kernel fails, by Bonferroni's bound
_BAD_DRAWS = "Some of the exact draws break a constraint, or have no finite log density."


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The outcome of a check."""

    scores: dict[str, float]
    """Each statistic's error, in standard errors."""
    stuck: tuple[str, ...] = ()
    """Elements that the kernel never moved, though the target gives them a spread."""
    not_finite: tuple[str, ...] = ()
    """Elements that the kernel made NaN or infinite."""
    ranks: dict[str, np.ndarray] | None = None
    """From `calibration`: in each replication, how many draws lay below the true value."""

    @property
    def limit(self) -> float:
        """4 standard errors, or more if there are so many scores that chance would exceed that."""
        return max(4.0, float(-ndtri(_FALSE_ALARMS / 2 / len(self.scores))))

    @property
    def failures(self) -> list[str]:
        limit = self.limit
        worst_first = sorted(self.scores.items(), key=lambda item: -abs(item[1]))
        return [
            *(f"{name} became NaN or infinite" for name in self.not_finite),
            *(f"{name} never moved" for name in self.stuck),
            *(f"{n} is off by {z:+.1f} standard errors" for n, z in worst_first if abs(z) > limit),
        ]

    def __bool__(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        if failures := self.failures:
            more = f"; and {len(failures) - 4} more" * (len(failures) > 4)
            return f"Failed: {'; '.join(failures[:4])}{more}."
        worst = max(map(abs, self.scores.values()))
        return f"Passed: {len(self.scores)} statistics, the worst at {worst:.1f} standard errors."


def invariance(
    key: jax.Array,
    logdensity: Density,
    exact: Callable[[jax.Array], PyTree],
    kernel: Kernel,
    *,
    data: PyTree = None,
    constraints: PyTree = None,
    chains: int = 100_000,
    steps: int = 10,
    warmup: int | None = None,
    tuned: State | None = None,
    dtype: Any = None,
) -> Report:
    """Start chains at exact draws, `exact(key)`, and check that `steps` steps keep their law.

    The tuning is learnt first, on other chains, and then frozen. `tuned=result.state` takes it
    from an earlier run instead.
    """
    steps = count(steps, "steps")
    with precision(dtype):
        data = as_data(data, default_float())
        model: dict[str, Any] = {"data": data, "constraints": constraints, "draws": 1}
        tuning_key, key = jax.random.split(key)

        def learn(key: jax.Array) -> PyTree:
            return run(key, logdensity, exact, kernel, warmup=warmup, **model).state.tuning

        tuning = take(jax.jit(learn)(tuning_key) if tuned is None else tuned.tuning, slice(1))

        def move(keys: jax.Array) -> PyTree:
            starts = jax.vmap(exact)(keys[1:])
            state = State(starts, None, tuning, np.ones(len(keys) - 1, bool))  # type: ignore[arg-type]
            end = run(keys[0], logdensity, state, kernel, warmup=0, thin=steps, **model).state
            return starts, end.position, end.valid

        def describe(position: PyTree) -> dict[str, jax.Array]:
            return _quantities(logdensity, position, data)

        return _compare(key, move, describe, chains)


def geweke(
    key: jax.Array,
    logdensity: Density,
    prior: Callable[[jax.Array], PyTree],
    simulate: Callable[[jax.Array, PyTree], PyTree],
    kernel: Kernel,
    *,
    constraints: PyTree = None,
    chains: int = 20_000,
    steps: int = 20,
    warmup: int | None = None,
    dtype: Any = None,
) -> Report:
    """Geweke's (2004) joint test, for a posterior that cannot be drawn from exactly.

    Chains start at `prior(key)`, then alternate `data = simulate(key, position)` with a step of
    the kernel given that data. The joint law of position and data must not change. The tuning is
    learnt once, on other data, and frozen.
    """
    steps = count(steps, "steps")

    def begin(key: jax.Array, position: PyTree) -> tuple[Any, State, PyTree]:
        data_key, key = jax.random.split(key)
        data = simulate(data_key, position)
        sampler = kernel.bind(logdensity, data, constraints)
        return sampler, sampler.init(key, position), data

    def learn(key: jax.Array) -> PyTree:
        keys = jax.random.split(key, 3)
        sampler, state, _ = begin(keys[0], prior(keys[1]))
        return sampler.warmup(keys[2], state, warmup).tuning

    def chain(key: jax.Array) -> PyTree:
        def step(position: PyTree, keys: jax.Array) -> tuple[PyTree, PyTree]:
            sampler, state, data = begin(keys[0], position)
            moved = sampler.step(keys[1], state.replace(tuning=tuning))[0].position
            return moved, (data, state.valid)

        keys = jax.random.split(key, (steps + 1, 2))
        first = begin(keys[0, 0], prior(keys[0, 1]))[1].position
        last, (data, valid) = jax.lax.scan(step, first, keys[1:])
        # The last position is paired with the data that it was drawn from, not with fresh data,
        # so that a kernel that ignores the data fails.
        return (first, take(data, 0)), (last, take(data, -1)), valid[0]

    def describe(pair: PyTree) -> dict[str, jax.Array]:
        return _quantities(logdensity, *pair) | _elements({"data": pair[1]})

    with precision(dtype):
        tuning_key, key = jax.random.split(key)
        tuning = jax.jit(learn)(tuning_key)
        return _compare(key, lambda keys: jax.vmap(chain)(keys[1:]), describe, chains)


def calibration(
    key: jax.Array,
    logdensity: Density,
    prior: Callable[[jax.Array], PyTree],
    simulate: Callable[[jax.Array, PyTree], PyTree],
    kernel: Kernel | None = None,
    *,
    constraints: PyTree = None,
    replications: int = 2000,
    draws: int = 15,
    thin: int = 20,
    warmup: int | None = None,
    dtype: Any = None,
) -> Report:
    """Simulation-based calibration (Talts et al. 2018) of a whole run, warm-up included.

    Each replication draws a truth from `prior(key)` and data from `simulate(key, truth)`, then
    runs one chain from another prior draw. The truth's rank among the draws must be uniform.
    That holds only if `thin` makes the draws nearly independent, so slow mixing fails too.
    """
    replications, draws = count(replications, "replications", 100), count(draws, "draws", 2)
    settings: dict[str, Any] = {"chains": 1, "draws": draws, "thin": thin, "warmup": warmup}

    def replicate(key: jax.Array) -> PyTree:
        keys = jax.random.split(key, 3)
        truth = prior(keys[0])
        data = simulate(keys[1], truth)
        result = run(
            keys[2], logdensity, prior, kernel, data=data, constraints=constraints, **settings
        )
        together = jax.tree.map(lambda t, x: jnp.insert(x[0], 0, t, axis=0), truth, result.draws)
        return jax.vmap(lambda x: _quantities(logdensity, x, data))(together), result.state.valid

    with precision(dtype):
        keys = jax.random.split(key, replications + 1)
        values, valid = jax.device_get(jax.jit(jax.vmap(replicate))(keys[1:]))
        ties = np.random.default_rng(np.asarray(jax.random.bits(keys[0], (4,))))
    if not valid.all():
        raise ValueError(_BAD_DRAWS)
    grid = np.linspace(-1, 1, draws + 1)
    ranks, scores = {}, {}
    for name, x in values.items():
        below, equal = np.sum(x < x[:, :1], axis=1), np.sum(x == x[:, :1], axis=1)
        ranks[name] = below + ties.integers(np.maximum(equal, 1))
        for label, score in (("mean", grid), ("spread", grid**2)):
            error = score[ranks[name]].mean() - score.mean()
            scores[f"the {label} of {name}'s rank"] = float(error / score.std() * replications**0.5)
    broken = tuple(name for name, x in values.items() if not np.isfinite(x).all())
    return Report(scores, not_finite=broken, ranks=ranks)


def _elements(tree: PyTree) -> dict[str, jax.Array]:
    leaves = [(name, jnp.asarray(leaf, float)) for name, leaf in named_leaves(tree)]
    return {element_name(name, i): x[i] for name, x in leaves for i in np.ndindex(x.shape)}


def _quantities(logdensity: Density, position: PyTree, data: PyTree) -> dict[str, jax.Array]:
    """The position's elements, and its log density, which depends on all of them at once."""
    if logdensity is None:
        return _elements(position)
    lp = logdensity(position) if data is None else logdensity(position, data)
    return _elements(position) | _elements({"the log density": lp})


def _compare(
    key: jax.Array,
    move: Callable[[jax.Array], PyTree],
    describe: Callable[[PyTree], dict[str, jax.Array]],
    chains: int,
) -> Report:
    """Score the change between the starts and ends that `move` gives for all but its first key."""
    chains = count(chains, "chains", 1000)
    batches = -(-chains // _BATCH)
    width = -(-chains // batches)

    @jax.jit
    def batch(index: int) -> PyTree:
        *pair, valid = move(jax.random.split(jax.random.fold_in(key, index), width + 1))
        # One loop body for both, so that equal values round alike.
        both = jax.tree.map(lambda a, b: jnp.stack([a.astype(b.dtype), b]), *pair)
        return jax.lax.map(jax.vmap(describe), both), valid

    def table(index: int) -> dict[str, np.ndarray]:
        values, valid = jax.device_get(batch(index))
        if not valid.all():
            raise ValueError(_BAD_DRAWS)
        return values

    pilot = {name: x[0] for name, x in table(batches).items()}
    return _score_changes(pilot, map(table, range(batches)))


def _score_changes(pilot: dict[str, np.ndarray], tables: Iterable[dict[str, np.ndarray]]) -> Report:
    """Test the mean change of every quantity's normal score, and of every product of two.

    Normal scores, set by independent pilot draws, are bounded, so no moment need exist.
    """
    names = list(pilot)
    levels = np.arange(1, _QUANTILES + 1) / (_QUANTILES + 1)
    edges = {name: np.quantile(x, levels, method="lower") for name, x in pilot.items()}
    normal = ndtri((np.arange(2 * _QUANTILES + 1) + 1) / (2 * _QUANTILES + 2))

    def normal_score(name: str, x: np.ndarray) -> np.ndarray:
        below = np.searchsorted(edges[name], x)
        if len(np.unique(edges[name])) == _QUANTILES:
            return normal[2 * below]
        return normal[below + np.searchsorted(edges[name], x, side="right")]  # ties share a rank

    total, squares = np.zeros((2, len(names) + 1, len(names) + 1))
    moved, spread, broken = np.zeros((3, len(names)), bool)
    for table in tables:
        columns = [normal_score(name, table[name]) for name in names]
        before, after = np.stack([np.ones_like(columns[0]), *columns], axis=1)
        total += after @ after.T - before @ before.T
        for sign, product in ((1, after**2), (1, before**2), (-2, after * before)):
            squares += sign * product @ product.T
        moved |= np.any(after != before, axis=1)[1:]
        spread |= np.ptp(before, axis=1)[1:] > 1
        broken |= np.array([not np.isfinite(table[name][1]).all() for name in names])

    z = total / np.sqrt(squares + 1)  # the 1 absorbs the rounding where nothing changed
    scores = {f"the location of {name}": z[0, i] for i, name in enumerate(names, 1)}
    scores |= {f"the spread of {name}": z[i, i] for i, name in enumerate(names, 1)}
    for i, j in zip(*np.triu_indices(len(names), 1)):
        scores[f"the correlation of {names[i]} and {names[j]}"] = z[i + 1, j + 1]
    stuck = [name for name, flag in zip(names, spread & ~moved) if flag]
    not_finite = [name for name, flag in zip(names, broken) if flag]
    return Report({name: float(z) for name, z in scores.items()}, tuple(stuck), tuple(not_finite))
