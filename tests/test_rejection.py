import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions
import pytest
from scipy import stats

import jaxmcmc as mc
from jaxmcmc.importance import rejection as implementation

KEY = jax.random.key(0)
WIDE, LOG_BOUND, LOG_Z = mc.dist.Normal(7.0, 5.0), 2.365659, 1.342991
UNIT, STANDARD = mc.dist.Uniform(0.0, 1.0), mc.dist.Normal(0.0, 1.0)

pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")


def mixture_cdf(x):
    return 0.438978 * stats.norm.cdf(x, 3, 5**0.5) + 0.561022 * stats.norm.cdf(x, 10, 1.5**0.5)


def mixture(draws, key=KEY, **options):
    return mc.rejection(key, mc.targets.mixture, WIDE, draws=draws, **options)


def beta(x, data):
    return jnp.log(data[0]) + data[1] * jnp.log(x) + data[2] * jnp.log1p(-x)


def student(x, data):
    return -(data[0] + 1) / 2 * jnp.log1p((x / data[1]) ** 2 / data[0])


def flat_with_band(x, value):
    return jnp.where(x < 0.25, value, 0.0)


def test_the_mixture_with_a_bound_that_just_holds():
    result = mixture(100_000, log_bound=LOG_BOUND)
    assert type(result.draws) is np.ndarray and result.draws.dtype == np.float64
    assert result.draws.shape == (100_000,) and not jax.enable_x64.value
    assert stats.kstest(result.draws, mixture_cdf).pvalue > 0.001
    assert abs(np.corrcoef(result.draws[1:], result.draws[:-1])[0, 1]) < 4 / 100_000**0.5
    assert result.acceptance_rate == pytest.approx(0.35963, abs=0.0036)  # four standard errors
    assert result.log_evidence == pytest.approx(LOG_Z, abs=0.006)
    assert not result.problems and not result.bound_estimated
    assert result.summary()["x"]["mean"] == pytest.approx(result.draws.mean())


def test_an_estimated_bound_is_tight_and_is_called_estimated():
    result = mixture(20_000)
    assert LOG_BOUND < result.log_bound < LOG_BOUND + 0.06
    assert stats.kstest(result.draws, mixture_cdf).pvalue > 0.001
    assert result.bound_estimated and not result.problems
    for text in repr(result), str(result.summary()), result.summary()._repr_html_():
        assert "estimated" in text


@pytest.mark.parametrize("log_bound", [LOG_BOUND, None])
def test_a_shorter_run_is_a_prefix(log_bound):
    longer = mixture(20_000, log_bound=log_bound).draws
    for draws in 1, 500:
        np.testing.assert_array_equal(mixture(draws, log_bound=log_bound).draws, longer[:draws])
    assert mixture(1, jax.random.key(1), log_bound=log_bound).draws != longer[0]


@pytest.mark.parametrize(
    "log_bound", [np.log(1.5), np.nextafter(np.log(np.float32(1.5)), 0), 0.405465]
)
def test_a_bound_that_is_met_but_for_rounding_holds(log_bound):
    result = mc.rejection(KEY, beta, UNIT, log_bound=log_bound, draws=50_001, data=(6.0, 1.0, 1.0))
    assert result.draws.shape == (50_001,)
    assert result.acceptance_rate == pytest.approx(2 / 3, abs=0.006)
    assert stats.kstest(result.draws, stats.beta(2, 2).cdf).pvalue > 0.001


@pytest.mark.parametrize("bound", [1.0, 1.499])
def test_a_violated_bound_is_an_error(bound):
    with pytest.raises(ValueError, match=r"bound is violated.* 0\.40546.* at x = 0\.[45]"):
        mc.rejection(KEY, beta, UNIT, log_bound=np.log(bound), draws=50_000, data=(6.0, 1.0, 1.0))


def test_random_betas_get_their_bound_and_their_law():
    for seed, (a, b) in enumerate(np.random.default_rng(0).uniform(1, 30, (8, 2))):
        result = mc.rejection(
            jax.random.key(seed), beta, UNIT, draws=2000, data=(1.0, a - 1, b - 1)
        )
        mode = (a - 1) / (a + b - 2)
        assert 0 < result.log_bound - (a - 1) * np.log(mode) - (b - 1) * np.log1p(-mode) < 0.06
        assert stats.kstest(result.draws, stats.beta(a, b).cdf).pvalue > 0.0001


@pytest.mark.parametrize(
    ("logdensity", "proposal", "data"),
    [
        (student, STANDARD, (1.0, 1.0)),
        (student, STANDARD, (1e12, 1.02)),
        (student, mc.dist.StudentT(3.0), (2.0, 1.0)),
        (beta, UNIT, (1.0, -0.1, 0.0)),
    ],
)
def test_an_unbounded_ratio_is_an_error(logdensity, proposal, data):
    with pytest.raises(ValueError, match="tails are too light"):
        mc.rejection(KEY, logdensity, proposal, draws=100, data=data)


@pytest.mark.parametrize(("scale", "height"), [(1.0, 1), (2.0, 16)])
def test_a_ratio_that_levels_off_far_out_is_bounded(scale, height):
    result = mc.rejection(KEY, student, mc.dist.StudentT(3.0), draws=2000, data=(3.0, scale))
    assert 0 < result.log_bound - np.log(height / stats.t(3).pdf(0)) < 0.06
    assert stats.kstest(result.draws, stats.t(3, scale=scale).cdf).pvalue > 0.001


def test_a_bound_that_fails_where_no_proposal_lands_is_reported():
    """A Cauchy of scale 0.02 exceeds it beyond 5 sd, where 0.25% of its mass lies."""
    with pytest.warns(mc.SamplingWarning, match="tails are heavier"):
        mc.rejection(KEY, student, STANDARD, log_bound=1.0, draws=200, data=(1.0, 0.02))
    result = mc.rejection(KEY, student, STANDARD, log_bound=1.0, draws=200, data=(3.0, 0.02))
    assert stats.kstest(result.draws, stats.t(3, 0, 0.02).cdf).pvalue > 0.001


def test_the_search_reaches_a_peak_in_many_dimensions():
    result = mc.rejection(KEY, lambda x: -x @ x / 2, mc.dist.Normal(np.zeros(50), 1.05), draws=50)
    assert result.draws.shape == (50, 50)
    assert 0 < result.log_bound - 50 * np.log(1.05 * np.sqrt(2 * np.pi)) < 0.06


def test_a_spike_that_the_search_missed_starts_the_run_again(monkeypatch):
    bounds, search = [], implementation.find_bound

    def recording(*arguments):
        bounds.append(search(*arguments))
        return bounds[-1]

    def spiked(x):
        return jnp.where(abs(x - 0.3) < 2e-6, 1.0, 0.0)

    monkeypatch.setattr(implementation, "find_bound", recording)
    result = mc.rejection(KEY, spiked, UNIT, draws=2_000_000)
    assert bounds == pytest.approx([0.05, 1.05], abs=0.01)
    given = mc.rejection(KEY, spiked, UNIT, log_bound=result.log_bound, draws=2_000_000)
    np.testing.assert_array_equal(result.draws, given.draws)

    monkeypatch.setattr(implementation, "find_bound", lambda *arguments: -1.0)
    with pytest.raises(ValueError, match="exceeded the estimated bound 5 times"):
        mc.rejection(KEY, spiked, UNIT, draws=2_000_000)


def test_a_hopeless_acceptance_rate_is_an_error():
    with pytest.raises(ValueError, match=r"acceptance rate is too low.*: 0 of"):
        mixture(10_000, log_bound=50.0)
    with pytest.raises(ValueError, match="max_proposals"):
        mixture(100_000, log_bound=LOG_BOUND, max_proposals=200_000)


@pytest.mark.parametrize(("value", "kind"), [(np.nan, "nan"), (np.inf, "infinite")])
def test_bad_densities_are_refused_counted_and_reported(value, kind):
    with pytest.warns(mc.SamplingWarning) as caught:
        result = mc.rejection(KEY, flat_with_band, UNIT, draws=5000, data=value)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert [problem.kind for problem in result.problems] == [kind]
    assert getattr(result.findings.totals, kind) / result.findings.totals.proposed == pytest.approx(
        0.25, abs=0.01
    )
    assert result.draws.min() >= 0.25


def test_a_nan_in_the_data_is_named():
    with pytest.raises(ValueError, match=r"None had a valid weight.*NaN in data\.0"):
        mc.rejection(KEY, beta, UNIT, draws=100_000, data=(np.nan, 1.0, 1.0))


@pytest.mark.slow
def test_a_pytree_with_an_integer_a_simplex_and_a_foreign_distribution():
    proposal = {
        "k": mc.dist.Categorical(logits=np.zeros(3)),
        "p": mc.dist.Dirichlet(np.ones(3)),
        "z": numpyro.distributions.Normal(0.0, 2.0),
    }

    def logdensity(x):
        odds = jnp.array([1.0, 2.0, 5.0])[x["k"]]
        return jnp.log(odds) + 2 * jnp.log(x["p"][0]) - (x["z"] - 1) ** 2 / 2

    draws = mc.rejection(KEY, logdensity, proposal, draws=4000).draws
    assert draws["k"].dtype.kind == "i"
    np.testing.assert_allclose(np.bincount(draws["k"]) / 4000, [1 / 8, 2 / 8, 5 / 8], atol=0.031)
    assert stats.kstest(draws["p"][:, 0], stats.beta(3, 2).cdf).pvalue > 0.001
    assert stats.kstest(draws["z"], stats.norm(1).cdf).pvalue > 0.001


def test_jit_gives_the_same_draws_at_one_precision():
    with jax.enable_x64(True):
        traced = jax.jit(lambda: mixture(20_000, log_bound=LOG_BOUND))()
    np.testing.assert_allclose(traced.draws, mixture(20_000, log_bound=LOG_BOUND).draws, atol=1e-12)


def test_under_vmap_failures_are_flags_and_nan_draws():
    def draw(log_bound, high):
        proposal, data = mc.dist.Uniform(0.0, high), (6.0, 1.0, 1.0)
        return mc.rejection(
            KEY, beta, proposal, log_bound=log_bound, draws=2000, data=data, max_proposals=10**5
        )

    results = jax.vmap(draw)(
        jnp.array([np.log(1.5), 0, 50, np.nan, 1]), jnp.array([1.0, 1, 1, 1, -1])
    )
    assert results.draws.dtype == np.float32
    assert stats.kstest(results.draws[0], stats.beta(2, 2).cdf).pvalue > 0.001
    assert np.isnan(results.draws[1:]).all()
    assert [(p[:5], p.kind) for p in results.problems] == [
        ("Run 1", "bound"),
        ("Run 2", "acceptance"),
        ("Run 3", "acceptance"),
        ("Run 4", "setting"),
    ]
    assert np.isnan(results.summary()["x"]["mean"]).tolist() == [False, True, True, True, True]


def test_too_little_precision_is_reported():
    def draw(dtype):
        def logdensity(x):
            return -(((x - 1e6) / 0.05) ** 2) / 2

        proposal = mc.dist.Normal(1e6, 0.1)
        return mc.rejection(KEY, logdensity, proposal, log_bound=-1.0, draws=1000, dtype=dtype)

    assert draw(None).draws.std() == pytest.approx(0.05, rel=0.09)
    with pytest.warns(mc.SamplingWarning, match="precision is too low"):
        assert draw(jnp.float32).draws.dtype == np.float32


def test_an_edited_closure_is_seen_and_compiles_nothing(compiling):
    power = np.array([1.0])

    def mean():
        result = mc.rejection(
            KEY, lambda x: jnp.sum(power * jnp.log(x)), UNIT, log_bound=0, draws=5000
        )
        return result.draws.mean()

    assert mean() == pytest.approx(2 / 3, abs=0.014)
    power[0] = 8.0
    with compiling() as done:
        assert mean() == pytest.approx(0.9, abs=0.006)
    assert not done


def test_memory_follows_the_draws():
    mixture(20_000, log_bound=LOG_BOUND)
    tracemalloc.start()
    draws = mixture(1_000_000, log_bound=LOG_BOUND).draws
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * draws.nbytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": 0}, "key must be"),
        ({"draws": 0}, "draws must be at least 1"),
        ({"draws": 10**13}, "GiB"),
        ({"log_bound": np.inf}, "must be finite"),
        ({"log_bound": [1.0, 2.0]}, "one real number"),
        ({"max_proposals": 5}, "at least 10"),
        ({"proposal": 1.0}, "must be a distribution"),
        ({"logdensity": lambda x: jnp.ones(2)}, "one number"),
        ({"dtype": np.int32}, "float32 or float64"),
    ],
)
def test_bad_input_is_refused(change, message):
    arguments = {"key": KEY, "logdensity": mc.targets.mixture, "proposal": WIDE, "draws": 10}
    with pytest.raises((TypeError, ValueError), match=message):
        mc.rejection(**arguments | change)


def test_what_a_trace_cannot_do_is_refused():
    with pytest.raises(ValueError, match="needs a log_bound"):
        jax.jit(lambda: mixture(10))()
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jax.jit(lambda: mixture(10, log_bound=LOG_BOUND, dtype=np.float64))()
