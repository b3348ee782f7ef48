import functools
import tracemalloc

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats
from test_rejection import KEY, LOG_Z, STANDARD, UNIT, WIDE, flat_with_band, mixture_cdf, student

import jaxmcmc as mc
from jaxmcmc.importance import sir as implementation
from jaxmcmc.importance.weights import resample, shuffled

pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")


def mixture(shift=0.0, proposals=100_000, draws=5000, **options):
    def logdensity(x, shift):
        return mc.targets.mixture(x) + shift

    return mc.sir(KEY, logdensity, WIDE, proposals=proposals, draws=draws, data=shift, **options)


def test_the_mixture():
    result = mixture()
    assert type(result.draws) is np.ndarray and result.draws.dtype == np.float64
    assert result.draws.shape == (5000,) and result.log_weights.shape == (100_000,)
    assert stats.kstest(result.draws, mixture_cdf).pvalue > 0.001
    assert result.log_evidence == pytest.approx(LOG_Z, abs=0.01)  # four standard errors
    weights = np.exp(result.log_weights)
    assert result.ess == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert result.pareto_k < 0 and not result.problems
    assert "Pareto k" in str(result.summary())
    plt.close(mc.plots.density(result, mc.targets.mixture))


def test_a_shift_changes_only_the_evidence():
    result, shifted = mixture(), mixture(-1000.0)
    np.testing.assert_array_equal(shifted.draws, result.draws)
    assert shifted.log_evidence == pytest.approx(result.log_evidence - 1000, abs=1e-9)
    assert shifted.ess == pytest.approx(result.ess)


def test_repeated_draws_come_in_random_order():
    draws = mixture(proposals=5000, draws=50_000).draws
    assert np.mean(draws[1:] == draws[:-1]) < 0.001
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 4 / 50_000**0.5


@pytest.mark.parametrize("pick", [resample, jax.jit(resample, static_argnums=3)])
def test_resampling_rounds_each_expected_count_without_bias(pick):
    rng, errors = np.random.default_rng(0), []
    weights = rng.exponential(size=40) ** 3 * (rng.random(40) < 0.7)
    weights[[0, -1]] = 0
    for seed in rng.integers(2**32, size=(400, 2), dtype=np.uint32):
        counts = np.bincount(pick(tuple(seed), 0, weights, 25), minlength=40)
        assert not counts[weights == 0].any()
        errors.append(counts - 25 * weights / weights.sum())
    assert np.abs(errors).max() < 1
    assert np.abs(np.mean(errors, axis=0)).max() < 4 * 0.5 / 400**0.5


def test_a_shuffle_makes_every_order_equally_likely():
    seeds = np.random.default_rng(0).integers(2**32, size=(2, 60_000), dtype=np.uint32)
    orders = np.asarray(jax.vmap(lambda seed: shuffled(seed, 5))(tuple(seeds)))
    assert np.all(np.sort(orders) == np.arange(5))
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 120 and stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(("value", "kind"), [(np.nan, "nan"), (np.inf, "infinite")])
def test_bad_weights_are_never_picked_and_are_reported(value, kind):
    with pytest.warns(mc.SamplingWarning, match="of 10,000 proposals") as caught:
        result = mc.sir(KEY, flat_with_band, UNIT, proposals=10_000, draws=50_000, data=value)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert [problem.kind for problem in result.problems] == [kind]
    assert result.draws.min() >= 0.25
    assert np.exp(result.log_evidence) == pytest.approx(0.75, abs=0.018)


def test_zero_weights_are_never_picked_in_float32():
    def draw(key):
        def logdensity(x):
            return jnp.where(x < 0.5, -jnp.inf, 3 * x)

        return mc.sir(key, logdensity, UNIT, proposals=1_000_000, draws=200_000)

    result = jax.jit(draw)(KEY)
    assert result.draws.dtype == np.float32 and result.draws.min() >= 0.5
    assert not result.problems


@pytest.mark.parametrize("shift", [np.nan, -np.inf, np.inf])
def test_no_valid_weight_is_an_error(shift):
    with pytest.raises(ValueError, match="None of the 100,000 proposals has a valid weight"):
        mixture(shift)


@pytest.mark.parametrize(
    ("data", "kind"), [((1.0, 1.0), "pareto_k"), ((3.0, 1.0), "pareto_k"), ((1e9, 0.002), "ess")]
)
def test_a_poor_proposal_is_reported(data, kind):
    for seed in range(5):
        with pytest.warns(mc.SamplingWarning):
            key = jax.random.key(seed)
            result = mc.sir(key, student, STANDARD, proposals=50_000, draws=1000, data=data)
        assert kind in [problem.kind for problem in result.problems]


@pytest.mark.parametrize(("df", "scale"), [(1.0, 0.1), (1.0, 0.04), (0.5, 0.001)])
def test_a_tail_beyond_every_proposal_is_reported(df, scale):
    """The first is a Cauchy from N(0, 100), in other units."""
    for key in jax.random.split(KEY, 5):
        with pytest.warns(mc.SamplingWarning, match="tails are heavier"):
            result = mc.sir(key, student, STANDARD, proposals=50_000, draws=1000, data=(df, scale))
        # One proposal outweighs the rest from about 6 sd on. The estimate is a lower bound.
        assert 0.25 < result.findings.missing / (2 * stats.t.sf(6 / scale, df)) < 1.5


@pytest.mark.parametrize("data", [(2.0, 0.1), (3.0, 0.1), (30.0, 0.5), (1e9, 1.0)])
def test_a_negligible_tail_raises_no_alarm(data):
    for key in jax.random.split(KEY, 5):
        result = mc.sir(key, student, STANDARD, proposals=50_000, draws=1000, data=data)
        assert stats.kstest(result.draws, stats.t(data[0], 0, data[1]).cdf).pvalue > 0.001 / 5


@pytest.mark.slow
def test_one_heavy_leaf_among_several_under_a_trace():
    def logdensity(p, df):
        return student(p["scale"], (df, 1.0)) - jnp.sum(p["x"] ** 2) / 2 + p["on"]

    def draw(df):
        proposal = {"on": mc.dist.Bernoulli(0.5), "scale": mc.dist.Gamma(1.0, 0.3)}
        proposal["x"] = mc.dist.Normal(np.zeros(4), 1.2)
        return mc.sir(KEY, logdensity, proposal, proposals=50_000, draws=1000, data=df)

    problems = jax.jit(jax.vmap(draw))(jnp.array([1.0, 8.0])).problems
    assert "tails" in [p.kind for p in problems] and all(p.startswith("Run 0") for p in problems)


@pytest.mark.slow
def test_the_probe_stays_within_the_support_of_the_proposal():
    def on_host(x):
        assert np.all(x > 0)
        return -x

    def logdensity(x):
        return jax.pure_callback(on_host, x, x, vmap_method="expand_dims")

    options = {"proposals": 5000, "draws": 500, "dtype": np.float32}
    assert not mc.sir(KEY, logdensity, mc.dist.Gamma(1.0, 0.5), **options).problems


def test_groups_numbered_from_one_are_refused():
    def logdensity(a, groups):
        return -jnp.sum(a**2) - jnp.sum((a[groups] - 1) ** 2)

    model = KEY, logdensity, mc.dist.Normal(np.zeros(3), 1)
    for sampler in functools.partial(mc.sir, proposals=20_000), mc.rejection:
        assert not sampler(*model, draws=100, data=np.array([0, 1, 2])).problems
        with pytest.raises(ValueError, match="reads index 3 of an axis of length 3"):
            sampler(*model, draws=100, data=np.array([1, 2, 3]))


def test_tied_weights_raise_no_alarm():
    proposal = {"k": mc.dist.Bernoulli(np.array([0.5, 0.5]))}
    result = mc.sir(KEY, lambda x: x["k"][0] * jnp.log(3.0), proposal, proposals=50_000, draws=5000)
    np.testing.assert_allclose(result.draws["k"].mean(axis=0), [0.75, 0.5], atol=0.03)
    assert result.log_evidence == pytest.approx(np.log(8), abs=0.009)


def test_jit_gives_the_same_draws_at_one_precision():
    with jax.enable_x64(True):
        traced = jax.jit(mixture)(0.0)
    result = mixture()
    np.testing.assert_allclose(traced.draws, result.draws, atol=1e-12)
    assert traced.pareto_k == pytest.approx(result.pareto_k)


@pytest.mark.slow
def test_vmap_over_a_value_that_the_density_closes_over():
    def draw(mean):
        return mc.sir(KEY, lambda x: -((x - mean) ** 2) / 2, WIDE, proposals=20_001, draws=2000)

    results = jax.vmap(draw)(jnp.array([5.0, 9.0, np.nan]))
    np.testing.assert_allclose(results.draws[:2].mean(axis=1), [5, 9], atol=0.11)
    assert results.draws.dtype == np.float32 and np.isnan(results.draws[2]).all()
    assert results.pareto_k.shape == results.ess.shape == (3,)
    assert [(p[:5], p.kind) for p in results.problems] == [("Run 2", "no_weight")]


def test_rounds_agree_with_one_pass(monkeypatch):
    whole = mixture(proposals=100_003)
    monkeypatch.setattr(implementation, "_ROUND", 6000)
    monkeypatch.setattr(implementation, "_ROUND_SHARE", 1)
    result = mixture(proposals=100_003)
    assert len(result.log_weights) <= 6000
    assert result.log_evidence == pytest.approx(whole.log_evidence, abs=1e-12)
    assert result.ess == pytest.approx(whole.ess)
    assert stats.kstest(result.draws, mixture_cdf).pvalue > 0.001
    with jax.enable_x64(True):
        traced = jax.jit(lambda: mixture(proposals=100_003))()
    np.testing.assert_allclose(traced.draws, result.draws, atol=1e-12)


def test_rounds_with_no_weight_pass_on_nothing(monkeypatch):
    def logdensity(x):
        return jnp.where(x < 0.0005, 0.0, -jnp.inf)

    monkeypatch.setattr(implementation, "_ROUND", 200)
    monkeypatch.setattr(implementation, "_ROUND_SHARE", 1)
    with pytest.warns(mc.SamplingWarning):
        result = mc.sir(KEY, logdensity, UNIT, proposals=20_000, draws=200)
    assert np.all(result.log_weights == -np.inf) and result.draws.max() < 0.0005
    counts = np.unique(result.draws, return_counts=True)[1]
    np.testing.assert_allclose(counts, 200 / result.ess, atol=4)


def test_memory_does_not_follow_the_proposals():
    mixture()
    tracemalloc.start()
    result = mixture(proposals=20_000_000, draws=500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**26  # the log weights alone would take 160 MB
    assert result.ess / 20_000_000 == pytest.approx(mixture().ess / 100_000, rel=0.01)


def test_a_costly_density_is_weighed_in_small_batches():
    def draw(y):
        def logdensity(x, y):
            return -jnp.sum(jnp.sort((y - x) ** 2))  # sorted, so that XLA must store the terms

        return mc.sir(KEY, logdensity, STANDARD, proposals=20_000, draws=100, data=y)

    memory = jax.jit(draw).lower(np.zeros(100_000)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**26  # all at once would take 8 GB


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"proposals": 0}, "proposals must be at least 1"),
        ({"draws": 2.5}, "whole number"),
        ({"proposals": 10**12}, "at most"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mixture(**change)
