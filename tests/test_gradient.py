"""MALA, HMC and NUTS, alone and as Gibbs blocks, and the metric that their warm-up fits."""

import functools

import jax
import jax.numpy as jnp
import laws
import numpy as np
import pytest
from laws import SIZE, kinds, may_warn

import jaxmcmc as mc
from jaxmcmc import constraints, dist
from jaxmcmc.hmc.fisher import fit_metric
from jaxmcmc.hmc.metric import Metric

KEY = jax.random.key(0)
ZEROS, ONES = np.zeros(SIZE), np.ones(SIZE)
pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")

tuned_nuts = functools.partial(laws.fit, kernel=mc.NUTS(), draws=2000)


def test_nuts_tunes_itself_and_reports_depth_and_energy(expect):
    sds = np.logspace(-6, 6, SIZE)
    result = tuned_nuts("normal", ZEROS, scale=sds)
    expect(result.draws / sds, 0), expect((result.draws / sds) ** 2, 1)
    assert result.method.startswith("NUTS: ")
    steps, depth = result.stats["n_steps"], result.stats["tree_depth"]
    assert np.all((2 ** (depth - 1) <= steps) & (steps < 2**depth)) and depth.max() <= 5
    expect(result.stats["energy"] + result.stats["lp"], SIZE / 2)
    assert 0.7 < result.acceptance_rate.mean() < 0.95


def test_nuts_reports_the_funnels_divergences():
    coarse = tuned_nuts("normal", ZEROS).state  # whose steps are sure to diverge in the neck
    with pytest.warns(mc.SamplingWarning, match="divergence"):
        result = tuned_nuts("funnel", coarse)
    assert f"{result.stats['diverging'].sum():,} of 8,000 steps" in " ".join(result.problems)


@pytest.mark.parametrize("seed", range(3))
def test_nuts_tuned_on_the_funnel_is_never_quiet(seed):
    """Its steps may become so short that it hits the depth limit rather than diverges."""
    with pytest.warns(mc.SamplingWarning, match="divergence|max_depth"):
        tuned_nuts("funnel", ONES, seed=seed)


def test_nuts_does_not_call_a_wall_a_divergence(expect):
    x = tuned_nuts("walls", ONES, draws=10_000).draws
    expect(x[..., :3], (2 / np.pi) ** 0.5), expect(x**2, 1)


def fixed_nuts(step_size):
    starts = mc.per_chain(np.random.default_rng(0).normal(size=(4, 300)))
    settings = {"warmup": 0, "draws": 30, "diagnose": False}
    return mc.sample(KEY, laws.normal, starts, mc.NUTS(step_size), **settings)


@pytest.mark.parametrize("step_size", [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.39, 0.4])
def test_nuts_turns_back_after_half_a_period(step_size):
    periods = fixed_nuts(step_size).stats["n_steps"] * step_size / (2 * np.pi)
    assert periods.mean() > 0.4 and periods.max() < 1.1  # doubling can overshoot by a factor of 2


def test_nuts_reports_its_depth_limit():
    with pytest.warns(mc.SamplingWarning, match="120 of 120 steps reached max_depth"):
        result = fixed_nuts(0.001)
    assert np.all(result.stats["n_steps"] == 1023) and np.all(result.stats["tree_depth"] == 10)


def test_nuts_names_a_gradient_that_is_not_finite_at_the_start():
    with pytest.raises(ValueError, match="gradient"):
        mc.run(KEY, lambda x: -jnp.sqrt(x**2), 0.0, mc.NUTS())


@pytest.mark.slow
@may_warn
def test_nuts_counts_nan_and_infinite_proposals_apart_from_divergences(expect):
    result = laws.fit("unguarded gamma", 1.0, mc.NUTS(0.5), draws=20_000)
    assert "nan" in kinds(result)
    assert result.flags.tally[""]["nan"].sum() > result.stats["diverging"].sum()  # at the pole
    expect(result.draws, 3), expect((result.draws - 3) ** 2, 3)
    result = laws.fit("infinite band", 0.0, mc.NUTS(0.5), draws=5000)
    assert kinds(result) == ["infinite"] and np.all(abs(result.draws - 1) >= 0.01)


def test_hmc_takes_the_steps_asked_for_and_reports_divergences(expect):
    def fit(step_size):
        return mc.sample(KEY, laws.normal, ONES, mc.HMC(step_size, steps=5), draws=2000)

    result = fit(0.3)
    assert np.all(result.stats["n_steps"] == 5)
    expect(result.draws**2, 1), expect(result.stats["energy"] + result.stats["lp"], SIZE / 2)
    with pytest.warns(mc.SamplingWarning, match="(?s)divergence.*never moved"):
        assert fit(5.0).stats["diverging"].all()


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: mc.MALA(-1.0), "step_size"),
        (lambda: mc.HMC(np.ones(2)), "step_size"),
        (lambda: mc.HMC(steps=0), "steps"),
        (lambda: mc.NUTS(max_depth=31), "max_depth"),
        (lambda: mc.Auto(target_acceptance=1.0), "target_acceptance"),
    ],
)
def test_bad_settings_are_named(make, name):
    with pytest.raises(ValueError, match=name):
        make()


@pytest.mark.slow
def test_nuts_beside_an_exact_block(expect):
    def logdensity(p):
        return -(p["x"] ** 2 - 1.8 * p["x"] * p["y"] + p["y"] ** 2) / 0.38

    exact = mc.Conditional(lambda p: dist.Normal(0.9 * p["x"], 0.19**0.5))
    kernel = mc.Gibbs({"y": exact, "x": mc.NUTS()})
    result = mc.sample(KEY, logdensity, {"x": 0, "y": 0}, kernel, draws=20_000)
    x, y = result.draws["x"], result.draws["y"]
    expect(x, 0), expect(x**2, 1), expect(y**2, 1), expect(x * y, 0.9)
    np.testing.assert_allclose(result.stats["lp"], logdensity(result.draws), atol=1e-12)


@pytest.mark.exhaustive
def test_mala_hmc_and_auto_as_blocks_that_depend_on_each_other(expect):
    def logdensity(p):
        a, b, c = p["a"] / 1e-3, p["b"] / 1e3, jnp.log(p["c"])
        return laws.normal(jnp.stack([a, b - a, c - b])) - c

    kernel = mc.Gibbs({"a": mc.MALA(), "b": mc.HMC(), "c": mc.Auto()})
    init, declared = {"a": 0, "b": 0, "c": 1}, {"c": constraints.positive}
    result = mc.sample(KEY, logdensity, init, kernel, constraints=declared, draws=10_000)
    a, b, c = result.draws["a"] / 1e-3, result.draws["b"] / 1e3, np.log(result.draws["c"])
    expect(np.stack([a, b, c], -1) ** 2, [1, 2, 3]), expect(a * c, 1), expect(c, 0)
    assert [line.split(":")[0] for line in result.method.splitlines()] == ["MALA", "HMC", "Auto"]
    assert result.block_acceptance["a"].mean() == pytest.approx(0.574, abs=0.1)
    assert np.all(result.stats["a.n_steps"] == 1)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [mc.MALA(0.5), mc.NUTS(0.5)], ids=["MALA", "NUTS"])
def test_the_cached_density_and_gradient_equal_fresh_ones(kernel):
    def logdensity(x):
        return jnp.sum(2 * jnp.log(x) - x)

    sampler = kernel.bind(logdensity, constraints=constraints.positive)
    state = sampler.init(KEY, np.ones(2))
    for key in jax.random.split(KEY, 20):
        state, _ = sampler.step(key, state)
        np.testing.assert_allclose(state.point.lp, logdensity(state.position), atol=1e-5)
        np.testing.assert_allclose(state.point.gradient, 3 - state.position, atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float32, 1e-2)])
def test_the_metric_is_exact_for_a_gaussian_from_draws_of_another(dtype, tolerance, x64):
    fit, rows = jax.jit(fit_metric), 40
    for seed in range(5):
        rng = np.random.default_rng(seed)
        turn = np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0]
        root = np.logspace(-6, 6, SIZE)[:, None] * turn * np.logspace(-1, 1, SIZE)
        z = rng.normal(size=(rows, SIZE)) * rng.uniform(0.5, 2, SIZE) / rows**0.5
        x, score = (z @ root.T).astype(dtype), (-z @ np.linalg.inv(root)).astype(dtype)
        metric = fit(x, score, dtype(rows), dtype(100), Metric.identity(SIZE, dtype))
        whitened = np.linalg.solve(root, np.asarray(metric.scale[:, None] * metric.matrix, float))
        np.testing.assert_allclose(whitened @ whitened.T, np.eye(SIZE), atol=tolerance)


@pytest.mark.parametrize("size", [5, 70])
def test_a_metrics_maps_agree_with_one_matrix(size, x64):
    rng = np.random.default_rng(size)
    rank = len(Metric.identity(size, float).basis)
    basis = np.linalg.qr(rng.normal(size=(size, rank)))[0].T
    stretch = np.where(np.arange(rank) % 2, rng.lognormal(size=rank), 1)
    scale, z = rng.lognormal(size=size), rng.normal(size=size)
    root = scale[:, None] * (np.eye(size) + basis.T * (stretch - 1) @ basis)

    @jax.jit
    def maps(z, *parts):
        metric = Metric.of(*parts)
        x = metric.unwhiten(z)
        return x, metric.whiten_gradient(z), metric.whitened_square(x), metric.variances

    expected = root @ z, z @ root, z @ z, np.sum(root**2, axis=1)
    jax.tree.map(np.testing.assert_allclose, maps(z, scale, basis, stretch), expected)


def test_warm_up_can_be_traced_for_one_chain_in_a_million_dimensions():
    def fit(x):
        return mc.run(KEY, laws.normal, x, chains=1, draws=5).draws

    assert jax.eval_shape(fit, jax.ShapeDtypeStruct((10**6,), np.float32)).shape == (1, 5, 10**6)
