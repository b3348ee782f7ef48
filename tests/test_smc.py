import warnings

import jax
import jax.numpy as jnp
import mixtures
import numpy as np
import pytest
from jax.scipy.stats import norm, poisson, t

import jaxmcmc as mc
from jaxmcmc.tempering.hmc import PopulationHMC

pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")

KEY = jax.random.key(0)


def assert_weights(draws, data):
    shares, weights = mixtures.membership(draws, data).mean(0), data["weights"]
    assert np.all(abs(shares - weights) < 4 * np.sqrt(weights * (1 - weights) / len(draws)))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_twenty_dimensions(seed):
    data, proposal = mixtures.unequal_pair(20), mc.dist.Normal(np.zeros(20), 5)
    result = mc.smc(jax.random.key(seed), mixtures.logdensity, proposal, particles=1000, data=data)
    assert result.draws.shape == (1000, 20) and result.draws.dtype == np.float64
    assert_weights(result.draws, data)
    assert abs(result.log_evidence) < 4 * result.log_evidence_error < 0.02
    assert "stages" in str(result.summary())


def constrained(seed, data):
    proposal = {"x": mc.dist.Normal(np.zeros(2), 15), "rate": mc.dist.Normal(0, 30)}
    model = {"data": data, "constraints": {"rate": mc.constraints.positive}}
    return mc.smc(jax.random.key(seed), mixtures.half_positive, proposal, particles=2000, **model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(3))
def test_scattered_modes_from_a_proposal_that_breaks_the_constraint(seed):
    data = mixtures.scattered(seed)
    data["means"][:, 2] /= 8
    result = constrained(seed, data)
    assert_weights(mixtures.flattened(result.draws), data)
    assert abs(result.log_evidence) < 0.02


@pytest.mark.slow
def test_the_same_bits_and_no_compiling_for_new_data(compiling):
    first = constrained(0, mixtures.mixture(np.eye(4, 3), [1] * 4, [0.25] * 4))
    with compiling() as done:
        other = constrained(0, mixtures.mixture(np.eye(4, 3), [1] * 4, [0.5] * 4))
        again = constrained(0, mixtures.mixture(np.eye(4, 3), [1] * 4, [0.25] * 4))
    assert not done and np.array_equal(first.draws["x"], again.draws["x"])
    assert other.log_evidence == pytest.approx(np.log(2), abs=0.05)


def test_no_valid_weight_is_an_error():
    with pytest.raises(ValueError, match=r"None of the 2,000 particles.*NaN in data"):
        constrained(0, mixtures.mixture(np.eye(4, 3), [np.nan] * 4, [0.25] * 4))


@pytest.mark.exhaustive
def test_a_tenfold_narrower_mode_in_six_dimensions():
    means = [[-20, 5, 10, -15, 0, 20], [15, -20, 5, 10, 25, -5]]
    data, proposal = mixtures.mixture(means, [2, 0.2], [0.3, 0.7]), mc.dist.Normal(np.zeros(6), 25)
    result = mc.smc(KEY, mixtures.logdensity, proposal, particles=1000, data=data)
    assert_weights(result.draws, data)
    assert abs(result.log_evidence) < 0.02


def unlike_normals(x, data):
    """Far from normal on the log scale: Student's t around each mean, or nearly a normal."""
    terms = t.logpdf(x, data["df"], data["means"], data["sds"][:, None])
    return jax.nn.logsumexp(jnp.log(data["weights"]) + terms.sum(axis=1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("df", [5.0, 1e4])
def test_modes_whose_tails_the_atlas_fits_badly(df):
    proposal, positive = mc.dist.Gamma(np.full(3, 2.0), 0.04), mc.constraints.positive
    for seed in range(6):
        data = mixtures.scattered(seed)
        data["means"] += 50
        model = {"data": data | {"df": df}, "constraints": positive}
        result = mc.smc(jax.random.key(seed), unlike_normals, proposal, particles=2000, **model)
        assert_weights(result.draws, data)
        assert abs(result.log_evidence) < 4 * result.log_evidence_error < 0.1


@pytest.mark.exhaustive
def test_the_error_is_honest_where_no_normal_fits():
    def bananas(x):
        return jnp.sum(norm.logpdf(x[:15]) + norm.logpdf(x[15:], x[:15] ** 2 / 2, 0.4))

    proposal, runs = mc.dist.Normal(np.zeros(30), 5), 64
    results = [mc.smc(key, bananas, proposal, particles=500) for key in jax.random.split(KEY, runs)]
    scores = np.array([result.log_evidence / result.log_evidence_error for result in results])
    assert abs(scores.mean()) < 4 / runs**0.5
    assert np.mean(scores**2) == pytest.approx(1, abs=4 * (2 / runs) ** 0.5)


@pytest.mark.exhaustive
def test_no_run_misses_the_neck_of_a_funnel():
    def funnel(x):
        return norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum()

    proposal, share = mc.dist.Normal(np.zeros(10), 5.0), 0.1587
    for seed in range(40):
        with warnings.catch_warnings(action="ignore"):  # a few runs report slow mixing
            result = mc.smc(jax.random.key(seed), funnel, proposal, particles=1000)
        # Resampled particles are worth about half as many independent ones.
        error = (share * (1 - share) / 500) ** 0.5
        assert np.mean(result.draws[:, 0] < -3) == pytest.approx(share, abs=4 * error)
        assert abs(result.log_evidence) < 0.1


def students(x, df):
    return t.logpdf(x, df).sum()


@pytest.mark.exhaustive
def test_tails_that_no_particle_reaches_are_reported():
    for key in jax.random.split(KEY, 4):
        with pytest.warns(mc.SamplingWarning, match="tails are heavier"):
            result = mc.smc(
                key, students, mc.dist.Normal(np.zeros(10), 3.0), particles=2000, data=1.0
            )
        assert abs(result.log_evidence) < 4 * result.log_evidence_error


@pytest.mark.parametrize(("df", "sd"), [(3.0, 3.0), (4.0, 5.0), (100.0, 0.5)])
def test_lighter_tails_are_right_and_raise_no_alarm(df, sd):
    for key in jax.random.split(KEY, 8):
        result = mc.smc(key, students, mc.dist.Normal(np.zeros(10), sd), particles=2000, data=df)
        assert abs(result.log_evidence) < 4 * result.log_evidence_error < 0.1


@pytest.mark.exhaustive
def test_the_heavy_tailed_proposal_that_the_report_advises():
    proposal = mc.dist.StudentT(1.0, np.zeros(10), 3.0)
    with pytest.warns(mc.SamplingWarning):  # moves are slow in Cauchy tails, from any proposal
        result = mc.smc(KEY, students, proposal, particles=2000, data=1.0)
    assert [problem.kind for problem in result.problems] == ["mixing"]
    assert abs(result.log_evidence) < 4 * result.log_evidence_error < 0.2


@pytest.mark.slow
def test_groups_numbered_from_one_are_refused():
    def logdensity(a, groups):
        return -jnp.sum(a**2) - jnp.sum((a[groups] - 1) ** 2)

    options = {"particles": 200, "kernel": mc.RandomWalk(0.5), "data": np.array([1, 2, 3])}
    with pytest.raises(ValueError, match="reads index 3 of an axis of length 3"):
        mc.smc(KEY, logdensity, mc.dist.Normal(np.zeros(3), 1), **options)


class Unjittered(PopulationHMC):
    """Its steps are not drawn as its Hastings term assumes."""

    def noise(self, target, stream, tuning):
        normals, log_uniform = super().noise(target, stream, tuning)
        return normals.at[-1].set(-1), log_uniform


@pytest.mark.slow
@pytest.mark.parametrize("kind", [PopulationHMC, pytest.param(Unjittered, marks=pytest.mark.slow)])
def test_the_default_move_is_exact_in_a_funnel(kind):
    def funnel(x):
        return norm.logpdf(x[0], 0, 2) + norm.logpdf(x[1], 0, jnp.exp(x[0] / 2))

    def exact(key):
        v, z = jax.random.normal(key, (2,))
        return jnp.stack([2 * v, z * jnp.exp(v)])

    report = mc.testing.invariance(KEY, funnel, exact, kind(), warmup=0)
    assert bool(report) == (kind is PopulationHMC), report


def counts(key, rate, reach=10):
    """Integers have no gradient, so the stages alone give the evidence."""

    def step(key, k, data):
        return k + jax.random.randint(key, (), -reach, reach + 1)

    options = {"kernel": mc.MetropolisHastings(step, symmetric=True), "data": rate}
    proposal = mc.dist.Categorical(logits=np.zeros(200))
    return mc.smc(key, poisson.logpmf, proposal, particles=500, **options)


@pytest.mark.exhaustive
def test_the_evidence_is_unbiased_over_a_batch_of_traced_runs():
    results = jax.jit(jax.vmap(counts, (0, None)))(jax.random.split(KEY, 49), 40.0)
    assert results.draws.dtype.kind == "i" and not results.problems
    for x, mean in (
        (np.exp(results.log_evidence), 1),
        (np.mean(results.draws, axis=1), 40),
        (np.mean((results.draws - 40) ** 2, axis=1), 40),
    ):
        assert abs(x.mean() - mean) < 4 * x.std() / 7
    assert 0.7 < results.log_evidence.std() / results.log_evidence_error.mean() < 1.5


def test_a_kernel_that_does_not_move_is_reported():
    with pytest.warns(mc.SamplingWarning, match="Poor mixing"):
        counts(KEY, 40.0, reach=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": mc.Conditional(lambda x: mc.dist.Normal(0, 1))}, "whatever the temperature"),
        ({"kernel": mc.Tempering()}, "already tempers"),
        ({"kernel": "NUTS"}, "must be a kernel"),
        ({"particles": 1}, "at least 2"),
        ({"particles": 2 * 10**9}, "fewer particles"),
        ({"proposal": mc.dist.Poisson(3.0)}, "draws int"),
    ],
)
def test_refusals(options, message):
    options = {"proposal": mc.dist.Normal(0, 1), "particles": 100} | options
    with pytest.raises((TypeError, ValueError), match=message):
        mc.smc(KEY, lambda x: -jnp.square(x), **options)
