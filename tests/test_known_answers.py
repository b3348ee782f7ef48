"""Targets whose answers are known, and bad ones whose faults must be reported."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest

import jaxmcmc as mc
from jaxmcmc import constraints, dist, targets

KEY = jax.random.key(0)
WALK = mc.RandomWalk()
pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")


def normal(x, data):
    return -jnp.sum(((x - data[0]) / data[1]) ** 2) / 2


def kinds(result):
    return [problem.kind for problem in result.problems]


@pytest.fixture
def expect_law(expect):
    def check(x, mean, variance):
        expect(x, mean)
        expect((x - mean) ** 2, variance)

    return check


@pytest.mark.parametrize(
    "kernel",
    [
        WALK,
        mc.RandomWalk(scale=5.0),
        mc.MetropolisHastings(
            lambda key, x: x + 1 + 5 * jax.random.normal(key),
            lambda to, start: -((to - start - 1) ** 2) / 50,
        ),
    ],
    ids=["tuned", "fixed", "drifting"],
)
def test_mixture(kernel, expect, expect_law):
    x = mc.sample(KEY, targets.mixture, 0.0, kernel, draws=20_000).draws
    expect_law(x, 6.927155, 15.103961)
    expect(x < 6.5, 0.414379)


@pytest.mark.parametrize(("scale", "rate"), [(5.0, 0.501139), (0.1, 0.981087)])
@pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")
def test_mixture_acceptance_rate(scale, rate):
    kernel, settings = mc.RandomWalk(scale=scale), {"draws": 1_000_000, "diagnose": False}
    starts = mc.per_chain([3.0, 3.0, 10.0, 10.0])
    result = mc.sample(KEY, targets.mixture, starts, kernel, **settings)
    assert result.acceptance_rate.mean() == pytest.approx(rate, abs=0.002)


def test_small_steps_are_reported_with_what_to_change():
    with pytest.warns(mc.SamplingWarning, match="Poor mixing.*larger scale") as caught:
        result = mc.sample(KEY, targets.mixture, 0.0, mc.RandomWalk(scale=0.1), draws=5000)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert "ess" in kinds(result)


def test_a_poor_independent_proposal_is_not_blamed_on_its_steps():
    with pytest.warns(mc.SamplingWarning, match="Poor mixing") as caught:
        mc.sample(KEY, lambda x: -x * x / 2, 0, mc.Independence(dist.Normal(1.0, 200.0)))
    assert "steps look" not in str(caught[0].message)


def normal_model(x, **settings):
    blocks = {"mu": targets.mean_conditional, "sigma2": targets.variance_conditional}
    kernel = mc.Gibbs({name: mc.Conditional(fn) for name, fn in blocks.items()})
    init, data = {"mu": 0, "sigma2": 1}, targets.normal_statistics(x)
    return mc.sample(KEY, targets.normal_joint, init, kernel, data=data, **settings).draws


def test_normal_model_by_gibbs(expect, expect_law):
    draws = normal_model([4.1, 1.9, 3.3, 2.2, 5.0], draws=50_000)
    expect_law(draws["mu"], 2.6904, 0.7085**2)
    expect(np.log(draws["sigma2"]), 0.6790)
    assert mc.diagnostics.ess(draws["mu"]) < 0.8 * draws["mu"].size  # they are not independent
    x = np.random.default_rng(0).normal(3, 2**0.5, 10_000)
    draws = normal_model(x, warmup=5000, draws=5000)
    expect_law(draws["mu"], x.mean() / (1 + x.var() / 20_000), x.var() / 10_000)
    expect(draws["sigma2"], x.var() + 2e-4 + x.var() / 10_000)


@pytest.mark.parametrize("library", [dist, numpyro])
def test_independent_proposals(library, expect_law):
    kernel = mc.Independence(library.Normal(1.0, 2.0))
    expect_law(mc.sample(KEY, lambda x: -x * x / 2, 0, kernel, draws=10_000).draws, 0, 1)


def test_every_coordinate_of_a_sweep_accepts_alike():
    kernel = mc.Gibbs({i: mc.RandomWalk(scale=2.4) for i in range(10)})
    result = mc.sample(KEY, lambda p: -sum(x * x for x in p) / 2, (0.0,) * 10, kernel, draws=20_000)
    assert len(result.block_acceptance) == 10
    for rates in result.block_acceptance.values():
        assert rates.mean() == pytest.approx(0.4423, abs=0.008)


def correlated(p):
    return -(p["x"] ** 2 - 1.8 * p["x"] * p["y"] + p["y"] ** 2) / 0.38


@pytest.mark.slow
@pytest.mark.parametrize(("library", "order"), [(dist, "yx"), (numpyro, "xy")])
def test_an_exact_block_beside_a_walk(library, order, expect, expect_law, tmp_path):
    blocks = {"x": WALK, "y": mc.Conditional(lambda p: library.Normal(0.9 * p["x"], 0.19**0.5))}
    kernel = mc.Gibbs({name: blocks[name] for name in order})
    result = mc.sample(KEY, correlated, {"x": 0, "y": 0}, kernel, draws=30_000)
    x, y = result.draws["x"], result.draws["y"]
    expect_law(x, 0, 1), expect_law(y, 0, 1), expect(x * y, 0.9)
    result.save(tmp_path)
    assert list(result.block_acceptance) == list(mc.load(tmp_path).block_acceptance) == list(order)
    if order == "yx":
        np.testing.assert_allclose(result.stats["lp"], correlated(result.draws), atol=1e-12)


def test_chains_and_blocks_are_independent_and_no_key_is_reused():
    draw = mc.Draw(lambda key, p: jax.random.normal(key))
    exact = mc.Conditional(lambda p: dist.Normal(0, 1))
    kernel = mc.Gibbs({"a": draw, "b": draw, "c": exact, "d": exact})
    with jax.debug_key_reuse(True):
        result = mc.sample(jax.random.key(0), None, dict.fromkeys("abcd", 0), kernel, chains=8)
    series = np.concatenate(list(result.draws.values()))
    assert np.abs(np.corrcoef(series) - np.eye(32)).max() < 4.5 / 1000**0.5


def test_nan_proposals_are_refused_and_reported(expect_law):
    with pytest.warns(mc.SamplingWarning, match="NaN log density"):
        result = mc.sample(KEY, lambda x: 2 * jnp.log(x) - x, 1.0, WALK, draws=20_000)
    assert kinds(result) == ["nan"]
    assert all(np.all(np.isfinite(x)) for x in jax.tree.leaves(result.state.tuning))
    expect_law(result.draws, 3, 3)


def test_infinite_proposals_are_refused_and_reported():
    def logdensity(x):
        return jnp.where(abs(x - 1) < 0.01, jnp.inf, -x * x / 2)

    with pytest.warns(mc.SamplingWarning, match=r"\+inf"):
        result = mc.sample(KEY, logdensity, 0.0, WALK, draws=5000)
    assert kinds(result) == ["infinite"] and np.all(result.acceptance_rate > 0.1)


def test_nan_and_fractional_proposals_are_reported():
    def propose(key, p):
        u = jax.random.uniform(key, (2,))
        return {"x": p["x"] + jnp.where(u[0] < 0.1, np.nan, 0), "k": p["k"] + 6 * u[1] - 3}

    kernel, declared = mc.MetropolisHastings(propose, symmetric=True), {"k": constraints.integer()}
    with pytest.warns(mc.SamplingWarning):
        result = mc.sample(
            KEY, lambda p: -(p["k"] ** 2), {"x": 0.0, "k": 0}, kernel, constraints=declared
        )
    assert {"nan", "invalid"} <= set(kinds(result))


def test_invalid_exact_draws_are_reported():
    kernel = mc.Gibbs(
        {
            "k": mc.Draw(lambda key, p: 5 * jax.random.uniform(key)),
            "x": mc.Conditional(lambda p: dist.Normal(0, p["x"] + 1)),
        }
    )
    with pytest.warns(mc.SamplingWarning, match="(?s)'k' gave an invalid.*'x' gave an invalid"):
        mc.sample(KEY, None, {"k": 0, "x": 0}, kernel, constraints={"k": constraints.integer(0)})


@pytest.mark.parametrize(
    ("kernel", "constraint", "sign"),
    [
        (WALK, constraints.positive, "infinity in 'x'"),
        (mc.RandomWalk(1.0), None, "the same at every draw"),
    ],
)
def test_a_flat_density_looks_improper(kernel, constraint, sign):
    with pytest.warns(mc.SamplingWarning, match=f"improper.*{sign}"):
        result = mc.sample(KEY, lambda x: 0.0, 1.0, kernel, constraints=constraint)
    assert "rhat" not in kinds(result)


def test_so_does_a_normal_of_infinite_width():
    with pytest.warns(mc.SamplingWarning, match="improper"):
        mc.sample(KEY, normal, 1.0, WALK, data=(0.0, np.inf))


@pytest.mark.exhaustive
def test_a_wide_density_does_not():
    wide = constraints.interval(0, 1e12)
    assert not mc.sample(KEY, lambda x: 0.0, 1.0, WALK, constraints=wide, draws=5000).problems
    assert not mc.sample(KEY, normal, 0.0, WALK, data=(0.0, 1e15), chains=1024).problems


@pytest.mark.parametrize(("init", "mean", "sd"), [(0, 0.5, 0.1), (1e6, 1e6, 0.01)])
def test_narrow_normals(init, mean, sd, expect_law):
    x = mc.sample(KEY, normal, init, WALK, data=(mean, sd), draws=5000).draws
    assert x.dtype == np.float64
    expect_law(x, mean, sd**2)


@pytest.mark.slow
def test_run_in_float32_reports_too_little_precision():
    assert "precision" in kinds(mc.run(KEY, normal, 1e6, WALK, data=(1e6, 0.01)))


def test_scales_far_apart(expect_law):
    sds = np.array([1e-6, 1e6])
    x = mc.sample(KEY, normal, np.zeros(2), WALK, data=(0.0, sds), draws=5000).draws
    expect_law(x, 0, sds**2)


def test_draws_that_underflow_do_not_break_the_next_block(expect):
    def given_logs(p):
        return dist.Normal(jnp.log(p["rate"]) + jnp.log(p["shares"]).sum(), 1)

    blocks = {
        "rate": lambda p: dist.Gamma(0.001, 1),
        "shares": lambda p: dist.Dirichlet(jnp.full(3, 0.005)),
        "next": given_logs,
    }
    kernel = mc.Gibbs({name: mc.Conditional(fn) for name, fn in blocks.items()})
    init = {"rate": 1.0, "shares": np.ones(3) / 3, "next": 0.0}
    x = mc.sample(KEY, None, init, kernel, draws=20_000).draws
    expect(x["rate"] > 1e-10, 0.0222), expect(np.sum(x["shares"] ** 2, axis=-1), 0.99015)
    assert x["rate"].min() == x["shares"].min() == np.finfo(float).tiny
    expect(x["next"] - np.log(x["rate"]) - np.log(x["shares"]).sum(axis=-1), 0)


@pytest.mark.slow
def test_the_funnel_is_never_wrong_and_quiet():
    def funnel(x):
        return -(x[0] ** 2) / 18 - 4.5 * x[0] - jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) / 2

    for seed in range(5):
        with pytest.warns(mc.SamplingWarning, match="Poor mixing"):
            mc.sample(jax.random.key(seed), funnel, np.ones(10), WALK)


def hop(reach):
    def propose(key, k):
        return k + jax.random.randint(key, (), -reach, reach + 1)

    return mc.MetropolisHastings(propose, symmetric=True)


def test_bounded_integer(expect):
    k = mc.sample(
        KEY, lambda k: 0.0, 15.0, hop(9), constraints=constraints.integer(10, 30), draws=5000
    ).draws
    assert k.dtype.kind == "i" and (k.min(), k.max()) == (10, 30)
    expect(k, 20)


def test_unbounded_integer(expect_law):
    counts = constraints.integer(0)
    result = mc.sample(KEY, dist.Poisson(40).log_prob, 0, hop(15), constraints=counts, draws=5000)
    expect_law(result.draws, 40, 40)


@pytest.mark.slow
def test_each_block_is_tuned_on_its_own(expect, expect_law):
    def logdensity(p):
        return -(p["a"] ** 2) / 2e-4 - p["b"] ** 2 / 2e4 + dist.Bernoulli(0.3).log_prob(p["k"])

    kernel = mc.Gibbs({"a": WALK, "b": WALK, "k": mc.Independence(dist.Bernoulli(0.5))})
    result = mc.sample(KEY, logdensity, {"a": 0, "b": 0, "k": 0}, kernel, draws=5000)
    expect_law(result.draws["a"], 0, 1e-4), expect_law(result.draws["b"], 0, 1e4)
    expect(result.draws["k"], 0.3)
    rates = {name: rate.mean() for name, rate in result.block_acceptance.items()}
    assert rates == pytest.approx({"a": 0.3, "b": 0.3, "k": 0.8}, abs=0.08)


@pytest.mark.exhaustive
def test_unequal_modes_in_five_dimensions(expect):
    def logdensity(x):
        narrow, wide = dist.Normal(-4, 0.7).log_prob(x).sum(), dist.Normal(4, 1).log_prob(x).sum()
        return jnp.logaddexp(jnp.log(0.3) + narrow, jnp.log(0.7) + wide)

    tempered = mc.sample(KEY, logdensity, np.full(5, -4.0), mc.Tempering())
    expect(tempered.draws[..., 0] > 0, 0.7)
    particles = mc.smc(KEY, logdensity, dist.Normal(np.zeros(5), 5), particles=2000)
    assert np.mean(particles.draws[:, 0] > 0) == pytest.approx(0.7, abs=4 * (0.21 / 2000) ** 0.5)
    assert abs(tempered.log_evidence) < 0.02 and abs(particles.log_evidence) < 0.02


@pytest.mark.exhaustive
def test_a_million_chains_keep_their_law_under_kernels_without_a_gradient():
    """a ~ N(0, 1), b ~ N(a, 1), c ~ N(b, 1), on ~ Bernoulli(sigmoid(c)), k ~ Binomial(2, 1/2)."""

    def logdensity(p):
        a, b, c = p["a"], p["b"], p["c"]
        discrete = jax.nn.log_sigmoid((2 * p["on"] - 1) * c) + jnp.log(2) * (p["k"] == 1)
        return -(a**2 + (b - a) ** 2 + (c - b) ** 2) / 2 + discrete

    def exact(key):
        z, u = (
            jax.random.normal(key, (3,)).cumsum(),
            jax.random.uniform(jax.random.fold_in(key, 1), (3,)),
        )
        discrete = {"on": (u[0] < jax.nn.sigmoid(z[2])).astype(int), "k": jnp.sum(u[1:] < 0.5)}
        return dict(zip("abc", z)) | discrete

    blocks = {
        "a": mc.EllipticalSlice(dist.Normal(0, 1)),
        "b": mc.Conjugate(dist.Normal),
        "c": mc.Slice(),
        ("a", "c"): mc.Ensemble(),
        "on": mc.Enumerate(),
        "k": mc.IntegerWalk(),
    }
    declared = {"on": constraints.integer(0, 1), "k": constraints.integer(0, 2)}
    settings = {"constraints": declared, "chains": 10**6, "warmup": 200}
    report = mc.testing.invariance(KEY, logdensity, exact, mc.Gibbs(blocks), **settings)
    assert report and report.limit == 4


def test_a_float32_block_does_not_stick_on_its_boundary():
    kernel, narrow = mc.Gibbs({"x": mc.RandomWalk(scale=4.0)}), constraints.interval(1e4, 1e4 + 1)
    settings = {"draws": 20_000, "dtype": jnp.float32}
    x = mc.sample(KEY, lambda x: 0.0, 1e4 + 0.5, kernel, constraints=narrow, **settings).draws
    assert x.min() > 1e4 and x.max() < 1e4 + 1
