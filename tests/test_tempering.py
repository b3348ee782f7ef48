import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import mixtures
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxmcmc as mc
from jaxmcmc.core.random import Stream
from jaxmcmc.modes.bridge import Bridge, optimal_bridge
from jaxmcmc.modes.mixture import Mixture, Mode
from jaxmcmc.tempering.replicas import swap

pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")

KEY = jax.random.key(0)


@pytest.mark.exhaustive
def test_example(expect, capsys):
    path = Path(__file__).parents[1] / "examples" / "separated_modes.py"
    results = runpy.run_path(path)["main"]()
    assert np.all(results["small steps"].draws < 0)
    for result in results["Tempering"], results["smc"]:
        draws = np.atleast_2d(result.draws)
        expect(draws > 0, 0.7)
        expect((draws - 4) ** 2, 85)
        assert abs(result.log_evidence) < 0.02
    assert "Round trips" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_twenty_dimensions_from_either_mode(expect):
    data = mixtures.unequal_pair(20)
    for start in data["means"]:
        result = mc.sample(KEY, mixtures.logdensity, start, mc.Tempering(), data=data)
        expect(mixtures.membership(result.draws, data), data["weights"])
        assert abs(result.log_evidence) < 0.02
        assert result.round_trips.shape == (4,) and result.round_trips.min() > 10
        assert np.ptp(result.swap_rates) < 0.2


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(3))
def test_scattered_modes_under_a_constraint(seed, expect):
    data = mixtures.scattered(seed)
    data["means"][:, 2] /= 4
    model = {"data": data, "constraints": {"rate": mc.constraints.positive}}
    start = {"x": data["means"][seed, :2], "rate": np.exp(data["means"][seed, 2])}
    for key in jax.random.split(jax.random.key(seed)):  # the second goes on from the first
        result = mc.sample(key, mixtures.half_positive, start, mc.Tempering(), **model)
        expect(mixtures.membership(mixtures.flattened(result.draws), data), data["weights"])
        assert abs(result.log_evidence) < 0.02
        lp = jax.vmap(mixtures.half_positive, (0, None))(result.state.position, data)
        assert result.stats["lp"][:, -1] == pytest.approx(np.asarray(lp), abs=1e-3)
        start = result.state


@pytest.mark.exhaustive
def test_a_batch_of_runs_in_float32(expect):
    data = mixtures.unequal_pair(5)

    def fit(key, shift):
        def logdensity(x):
            return mixtures.logdensity(x, data) + shift

        kernel = mc.Tempering(mc.RandomWalk())
        result = mc.run(key, logdensity, jnp.full(5, -4.0), kernel, warmup=600, draws=2000)
        return result, result.log_evidence

    shifts = np.array([0.0, -300.0])
    with jax.numpy_dtype_promotion("strict"):
        results, evidence = jax.jit(jax.vmap(fit))(jax.random.split(KEY), shifts)
    assert results.draws.dtype == np.float32 and not results.problems
    assert np.asarray(evidence) == pytest.approx(shifts, abs=0.02)
    assert np.allclose(results.log_evidence, evidence, atol=1e-4)
    for draws in results.draws:
        expect(mixtures.membership(draws, data), data["weights"])


def switch(position, sd):
    """k is 3 or 16, and x follows it. Nothing here can jump, so the ladder does all the work."""
    k, x = position["k"], position["x"]
    weight = jnp.where(k == 3, 0.3, jnp.where(k == 16, 0.7, 1e-12))
    return jnp.log(weight) + norm.logpdf(x, k / 2, sd) + 5


def switch_kernel():
    def step(key, k, data):
        return k + jax.random.randint(key, (), -4, 5)

    blocks = {"k": mc.MetropolisHastings(step, symmetric=True), "x": mc.RandomWalk()}
    reference = {"k": mc.dist.Categorical(logits=np.zeros(20)), "x": mc.dist.Normal(5, 5)}
    return mc.Tempering(mc.Gibbs(blocks), reference=reference, rungs=8)


def sample_switch(sd, init=None, **options):
    return mc.sample(KEY, switch, init or {"k": 3, "x": 1.5}, switch_kernel(), data=sd, **options)


@pytest.mark.slow
def test_the_ladder_alone_around_gibbs_with_an_integer(expect):
    result = sample_switch(0.5, draws=20_000)
    assert result.draws["k"].dtype.kind == "i" and set(result.block_acceptance) == {"k", "x"}
    expect(result.draws["k"] == 16, 0.7)
    expect((result.draws["x"] - result.draws["k"] / 2) ** 2, 0.25)
    assert abs(result.log_evidence - 5) < 4 * result.log_evidence_error < 0.1


def test_replicas_that_do_not_travel_are_reported():
    with pytest.warns(mc.SamplingWarning, match="do not travel.*more rungs"):
        result = sample_switch(1e-12, draws=200, diagnose=False)
    assert "round_trips" in [problem.kind for problem in result.problems]


def standard(x, centre=0.0):
    return norm.logpdf(x, centre).sum()


def slow_ladder(scale=0.1, rungs=12):
    """Small steps leave the hot replicas near their start for thousands of sweeps."""
    return mc.Tempering(mc.RandomWalk(scale), reference=mc.dist.Normal(0, 10), rungs=rungs)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kernel", "size", "options"),
    [
        (slow_ladder(), 4, {"steps": 1}),
        pytest.param(slow_ladder(), 4, {"steps": 50, "warmup": 0}, marks=pytest.mark.slow),
        # This ladder is renewed, so most of its coldest replicas begin to swap after 64 steps.
        pytest.param(slow_ladder(0.5, 4), 1, {"steps": 66}, marks=pytest.mark.slow),
    ],
)
def test_exact_starts_stay_exact(kernel, size, options):
    def exact(key):
        return jax.random.normal(key, (size,))

    report = mc.testing.invariance(KEY, standard, exact, kernel, chains=30_000, **options)
    assert report, report


def test_a_start_without_warm_up_comes_to_swap(expect):
    result = sample_switch(0.5, draws=20_000, warmup=0)
    assert not result.state.point.awaited.any()
    expect(result.draws["k"][:, 2000:] == 16, 0.7)


def test_replicas_are_carried_over(tmp_path):
    result = sample_switch(0.5, draws=20_000)
    result.save(tmp_path / "fit.mcmc")
    ends = [
        sample_switch(0.5, state, draws=20_000, warmup=0)
        for state in (result.state, mc.load(tmp_path / "fit.mcmc").state)
    ]
    assert np.array_equal(ends[0].draws["x"], ends[1].draws["x"])
    # A ladder that began again would keep its mode for dozens of sweeps.
    assert np.ptp(ends[0].draws["k"][:, :20], axis=1).max() == 13

    with jax.enable_x64(True):
        state = jax.tree.map(lambda x: x[0], result.state)
        same, other = (switch_kernel().bind(switch, sd).refresh(state).point for sd in (0.5, 2.0))
        edited = state.replace(position={"k": 16, "x": 8.0})
        moved = switch_kernel().bind(switch, 0.5).refresh(edited).point
    for point in same, other:
        assert np.array_equal(point.values["x"], state.point.values["x"])
    assert moved.values["x"].tolist() == [*state.point.values["x"][:-1], 8.0]
    assert same.awaited == moved.awaited == 0 < other.awaited


@pytest.mark.exhaustive
def test_print_save_and_checkpoint(tmp_path):
    def fit(draws, **options):
        data, kernel = mixtures.unequal_pair(2), mc.Tempering(mc.MALA(), rungs=6)
        options |= {"data": data, "draws": draws, "diagnose": False}
        return mc.sample(KEY, mixtures.logdensity, np.full(2, -4.0), kernel, **options)

    result = fit(1000)
    first, coldest = result.method.splitlines()
    assert re.fullmatch("Tempering: 6 rungs .*, 2 fitted modes with weights 0.70, 0.30", first)
    assert coldest.startswith("On the coldest rung, MALA") and result.method in str(result)
    result.save(tmp_path / "fit.mcmc")
    fit(500, checkpoint=tmp_path / "run.mcmc")
    resumed = fit(1000, checkpoint=tmp_path / "run.mcmc")
    for other in resumed, mc.load(tmp_path / "fit.mcmc"), mc.load(tmp_path / "run.mcmc"):
        assert np.array_equal(other.draws, result.draws) and other.method == result.method
        jax.tree.map(np.testing.assert_array_equal, other.figures, result.figures)


@pytest.mark.parametrize("sign", [1, -1])
def test_swaps_keep_the_law_of_every_rung(sign):
    """An Exponential(1) reference tilted by -9x; with the sign flipped, the check must fail."""
    rng, betas, count = np.random.default_rng(0), np.array([0, 0.05, 0.2, 0.5, 1]), 100_000
    x = rng.exponential(size=(count, 5)) / (1 + 9 * betas)
    log_uniforms = np.log(rng.uniform(size=(count, 4)))
    order, _ = jax.jit(jax.vmap(swap, (None, 0, 0)))(np.diff(betas), -9 * sign * x, log_uniforms)
    assert np.all(np.sort(order) == np.arange(5)) and np.mean(order != np.arange(5)) > 0.5
    means = np.take_along_axis(x, np.asarray(order), 1).mean(0) * (1 + 9 * betas)
    assert np.all(abs(means - 1) < 4 / count**0.5) == (sign == 1)


class Jumps(mc.Kernel):
    """By a mixture that is wrong about the places, the widths and the masses."""

    def noise(self, target, stream, tuning):
        return stream.seed()

    def move(self, target, noise, point, tuning):
        mixture = Mixture.empty(target)
        blank = jax.tree.map(lambda x: x[0], mixture.modes)
        for centre, scale, log_mass in (0.0, 0.4, 0.0), (2.0, 1.5, -2.0):
            metric = blank.metric.replace(scale=scale * blank.metric.scale)
            mode = Mode.of(blank.centre + centre, metric)
            mixture = mixture.including(mode.replace(log_mass=log_mass, tail=0.3))
        value = mixture.jump(
            target, Stream(noise, 0, target.dtype), self.value(target, point.x), 3
        ).value
        return self.locate(target, value), mc.Info(jnp.asarray(True), {}, {})


@pytest.mark.slow
def test_jumps_are_exact_whatever_the_mixture():
    def exact(key):
        return jax.random.exponential(key, (2,))

    options = {"constraints": mc.constraints.positive, "warmup": 0, "steps": 3}
    assert mc.testing.invariance(KEY, lambda x: -x.sum(), exact, Jumps(), **options)


def test_bridges_estimate_the_ratio_and_their_own_error():
    rng, repeats, count = np.random.default_rng(0), 400, 500
    # From N(0, 1) to e^7 N(2, 1), log r is 2x + 5.
    first, second = 2 * rng.normal([[[0]], [[2]]], size=(2, repeats, count)) + 5
    running = jax.jit(lambda a, b: Bridge.of(a[..., None], b).summed(1).estimate(count))
    optimal = jax.jit(jax.vmap(lambda a, b: optimal_bridge(a, b, 0.0, jnp.arange(count))))
    for estimator in running, optimal:
        estimates, variances = map(np.asarray, estimator(first, second))
        assert abs(estimates.mean() - 7) < 4 * estimates.std() / repeats**0.5
        assert variances.mean() == pytest.approx(estimates.var(), rel=4 * (2 / repeats) ** 0.5)


def exact_block():
    return mc.Gibbs({"a": mc.Conditional(lambda p: mc.dist.Normal(0, 1)), "b": mc.RandomWalk()})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mc.Gibbs({"a": mc.Tempering(), "b": mc.RandomWalk()}), "cannot be a Gibbs block"),
        (lambda: mc.Tempering(exact_block()), "Conditional for 'a'.*whatever the temperature"),
        (lambda: mc.Tempering(mc.Draw(lambda key, p: p)), "whatever the temperature"),
        (lambda: mc.Tempering(mc.Tempering()), "already tempers"),
        (lambda: mc.Tempering(mc.RandomWalk), "is a class"),
        (lambda: mc.Tempering(rungs=1), "at least 2"),
        (lambda: mc.Tempering(rungs=10**9), "at most"),
        (lambda: mc.Tempering(reference=3.0), "must be a distribution"),
        (lambda: mc.Tempering(reference=mc.dist.Normal(0, 1)), "for each leaf"),
        (lambda: mc.Tempering(reference=dict.fromkeys("ab", mc.dist.Poisson(3.0))), "draws int"),
        (
            lambda: mc.Tempering(
                mc.MetropolisHastings(lambda _, p: {"a": 1, "b": 2}, symmetric=True)
            ),
            "needs a reference",
        ),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mc.sample(KEY, lambda p: -(p["a"] ** 2) - p["b"] ** 2, {"a": 0.0, "b": 0.0}, make())
