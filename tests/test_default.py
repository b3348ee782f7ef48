"""`sample` with no kernel named: right on hard densities, or else it says so."""

import functools

import jax
import jax.numpy as jnp
import laws
import numpy as np
import pytest
from laws import SIZE, kinds, may_warn
from scipy import stats

import jaxmcmc as mc
from jaxmcmc import constraints
from jaxmcmc.hmc import auto

KEY = jax.random.key(0)
ZEROS, ONES = np.zeros(SIZE), np.ones(SIZE)
STAYING = mc.Auto(search=False)
pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")

scalar = functools.partial(laws.fit, draws=5000)
vector = functools.partial(laws.fit, draws=2000, keep_warmup=True)


@pytest.fixture
def expect_uniform(expect):
    """Check draws through their true distribution function: the centre and both tails."""

    def check(u):
        expect(u, 0.5), expect(u < 0.05, 0.05), expect(u > 0.95, 0.05)

    return check


def test_mixture(expect):
    x = scalar("mixture", 0.0, draws=20_000).draws
    expect(x, 6.927155), expect((x - 6.927155) ** 2, 15.103961), expect(x < 6.5, 0.414379)


@pytest.mark.parametrize(
    ("name", "init", "law"),
    [
        ("Cauchy", 0.0, stats.cauchy),
        ("Laplace", 0.0, stats.laplace),
        ("exponential", 1.0, stats.expon),
    ],
)
def test_heavy_tails_a_kink_at_the_start_and_a_wall(name, init, law, expect_uniform):
    expect_uniform(law.cdf(scalar(name, init).draws))


@pytest.mark.parametrize(
    ("init", "mean", "sd"),
    [(0, 0.5, 0.1), (1e6, 1e6, 0.01), (0.0, 1e6, 0.01), (1.0, 0.0, 1e-6), (0.0, 0.0, 1e6)],
)
def test_normals_of_any_scale_from_any_start(init, mean, sd, expect_uniform):
    x = scalar("normal", init, centre=mean, scale=sd).draws
    assert x.dtype == np.float64
    expect_uniform(stats.norm.cdf(x, mean, sd))


def test_a_million_observations_through_their_sums(expect_uniform):
    y = np.random.default_rng(0).normal(100, 1, 10**6)
    x = scalar("sums", 0.0, shape=(y.sum(), y @ y)).draws
    expect_uniform(stats.norm.cdf(x, y.mean(), 1e-3))


@may_warn
def test_nan_proposals_are_reported_apart_from_divergences(expect):
    result = scalar("unguarded gamma", 1.0)
    assert kinds(result) == ["nan"]
    assert all(np.all(np.isfinite(x)) for x in jax.tree.leaves(result.state.tuning))
    expect(result.draws, 3), expect((result.draws - 3) ** 2, 3)


def test_infinite_proposals_are_refused_and_reported():
    with pytest.warns(mc.SamplingWarning, match=r"\+inf"):
        result = scalar("infinite band", 0.0)
    assert kinds(result) == ["infinite"] and np.all(result.acceptance_rate > 0.5)
    assert np.all(abs(result.draws - 1) >= 0.01)


def test_bad_starts_name_the_chain_and_the_cause():
    with pytest.raises(ValueError, match=r"chain 2 .*-inf"):
        scalar("exponential", mc.per_chain(np.array([1.0, 1, -50, 1])))
    with pytest.raises(ValueError, match=r"chain 0 .*centre.* holds a NaN"):
        scalar("normal", 0.0, centre=np.nan)


def test_a_flat_density_looks_improper():
    with pytest.warns(mc.SamplingWarning, match="improper"):
        result = scalar("flat", 0.0, draws=1000)
    assert result.stats["n_steps"].mean() < 2000


def test_chains_from_one_point_are_independent():
    x = scalar("normal", 0.0).draws
    for series in x, x**2:
        assert np.abs(np.corrcoef(series) - np.eye(4)).max() < 4.5 / 5000**0.5


def test_constraints(expect):
    def logdensity(p):
        dirichlet = jnp.log(p["shares"]) @ jnp.array([1.0, 2, 4])
        return 2 * jnp.log(p["rate"]) - 2 * p["rate"] + laws.normal(p["sorted"]) + dirichlet

    init = {"rate": 1.0, "sorted": np.arange(3.0), "shares": np.ones(3) / 3}
    declared = {
        "rate": constraints.positive,
        "sorted": constraints.ordered,
        "shares": constraints.simplex,
    }
    with jax.debug_key_reuse(True):
        x = mc.sample(jax.random.key(0), logdensity, init, constraints=declared, draws=5000).draws
    expect(x["rate"], 1.5), expect((x["rate"] - 1.5) ** 2, 0.75)
    expect(x["sorted"], [-0.8463, 0, 0.8463]), expect(x["shares"], [0.2, 0.3, 0.5])


@pytest.mark.slow
def test_scales_far_apart(expect_uniform):
    sds = np.logspace(-6, 6, SIZE)
    expect_uniform(stats.norm.cdf(vector("normal", ZEROS, scale=sds).draws / sds))


def test_heavy_tails(expect_uniform):
    expect_uniform(stats.t(3).cdf(vector("Student", ZEROS).draws))


def test_a_curved_ridge(expect_uniform):
    x = vector("ridge", ZEROS, draws=5000).draws
    expect_uniform(stats.norm.cdf(np.stack([x[..., 0], (x[..., 1] - x[..., 0] ** 2) / 0.3], -1)))


def test_a_corner_between_walls(expect_uniform):
    x = vector("walls", ONES).draws
    expect_uniform(stats.halfnorm.cdf(x[..., :3])), expect_uniform(stats.norm.cdf(x[..., 3:]))


@pytest.mark.parametrize("factor", [0, -1, 3], ids=["zero", "reversed", "tripled"])
def test_a_useless_gradient(factor, expect_uniform):
    expect_uniform(stats.norm.cdf(vector("misleading", ONES, shape=(factor, 0), draws=5000).draws))


def test_no_gradient(expect_uniform):
    def logdensity(x):
        def add(state):
            return state[0] + 1, state[1] - (x[state[0]] / 10.0 ** state[0]) ** 2 / 2

        return jax.lax.while_loop(lambda state: state[0] < 3, add, (0, 0.0))[1]

    with pytest.raises(TypeError, match="NUTS needs the gradient"):
        mc.sample(KEY, logdensity, np.zeros(3), mc.NUTS())
    x = mc.sample(KEY, logdensity, np.zeros(3), draws=2000).draws
    expect_uniform(stats.norm.cdf(x / [1, 10, 100]))


@pytest.mark.slow
@may_warn
@pytest.mark.parametrize("seed", range(3))
def test_the_funnel_is_never_wrong_and_quiet(seed, expect):
    result = vector("funnel", ONES, seed=seed, draws=1000)
    if not result.problems:
        expect(result.draws[..., 0] < -3, 0.1587)


def test_a_mild_funnel_is_right(expect):
    """Its neck is a third as long, so here a problem is no excuse."""
    result = vector("funnel", ONES, shape=(2.0, 0.0), draws=4000)
    expect(result.draws[..., 0] < -1, 0.1587), expect(result.draws[..., 0] ** 2, 1)


def last_chain_in_second_mode(log_mass, width, seed):
    starts = np.random.default_rng(seed).normal(size=(4, SIZE))
    starts[3] = width * (starts[3] + 100 * np.eye(SIZE)[0])
    settings = {"shape": (log_mass, width), "seed": seed, "draws": 300}
    return vector("two modes", mc.per_chain(starts), STAYING, **settings)


@pytest.mark.parametrize("seed", range(3))
def test_a_chain_lost_where_there_is_no_mass_is_recovered(seed, expect):
    expect(last_chain_in_second_mode(-100, 1, seed).draws ** 2, 1)


@pytest.mark.slow
@may_warn
@pytest.mark.parametrize(
    ("log_mass", "width"), [(0, 1), (-3, 1), (0, 0.01), (0, 10), (0, 100), (0, 1000), (5, 1000)]
)
def test_a_real_mode_is_never_merged_away(log_mass, width):
    for seed in range(3):
        result = last_chain_in_second_mode(log_mass, width, seed)
        second = result.draws[..., 0] > 50 * width
        if width < 1:
            second &= np.all(abs(result.draws[..., 1:]) < 6 * width, axis=-1)
        assert 0 < second.mean() < 1 and "rhat" in kinds(result), f"seed {seed}"


def test_only_a_shared_start_is_scattered():
    first = vector("normal", ZEROS).warmup_draws[:, 0]
    assert np.std(first, axis=0, ddof=1).mean() > 0.5
    starts = np.random.default_rng(0).normal(size=(4, SIZE))
    np.testing.assert_array_equal(vector("normal", mc.per_chain(starts)).warmup_draws[:, 0], starts)


def test_the_result_says_what_was_chosen_and_what_happened():
    result = vector("normal", ZEROS)
    assert result.method.startswith("Auto: ") and result.method in repr(result)
    assert f"steps of {result.state.tuning.step_size[0]:.2g}" in result.method
    assert result.warmup_draws.shape[1] < 200
    for name in "diverging", "n_steps", "energy", "acceptance_rate":
        assert result.stats[name].shape == (4, 2000)
    assert not result.stats["diverging"].any()
    np.testing.assert_allclose(result.stats["lp"], -np.sum(result.draws**2, axis=-1) / 2)


@may_warn
def test_same_bits_twice_a_prefix_if_shorter_and_no_compiling_for_new_data(compiling):
    whole = vector("Student", ZEROS)
    with compiling() as compiled:
        again, short = vector("Student", ZEROS), vector("Student", ZEROS, draws=77)
        other = vector("Student", ZEROS, seed=1)
        vector("normal", ONES, centre=3.0)
    assert not compiled
    jax.tree.map(np.testing.assert_array_equal, whole, again)
    np.testing.assert_array_equal(short.draws, whole.draws[:, :77])
    assert not np.any(other.draws == whole.draws)


@pytest.mark.exhaustive
def test_under_jit_and_vmap_in_float32_each_run_is_tuned_on_its_own(expect):
    means = np.array([0, 5e-6, -1e6, 100, 1e6])[:, None] * np.ones(3)
    sds = np.array([[1e-6, 1, 1e6], [1e-6] * 3, [1e6] * 3, [0.1, 1, 10], [0.01] * 3])

    def fit(key, mean, sd):
        def logdensity(x):
            return laws.normal((x - mean) / sd)

        return mc.run(key, logdensity, mean + sd)

    result = jax.jit(jax.vmap(fit))(jax.random.split(KEY, 5), means, sds)
    assert result.draws.dtype == np.float32
    z = (np.moveaxis(np.asarray(result.draws[:4], float), 0, 2) - means[:4]) / sds[:4]
    expect(z, 0), expect(z**2, 1)
    assert {problem[:5] for problem in result.problems} == {"Run 4"}
    assert "precision" in kinds(result)


@pytest.mark.slow
def test_under_bind(expect):
    sds = np.array([0.01, 100])
    sampler = mc.Auto().bind(lambda x: laws.normal(x / sds - 3))
    keys = jax.random.split(KEY, 5002)
    tuned = sampler.warmup(keys[0], sampler.init(keys[1], np.zeros(2)))

    def step(state, key):
        state, _ = sampler.step(key, state)
        return state, state.position

    last, x = jax.lax.scan(step, tuned, keys[2:])
    jax.tree.map(np.testing.assert_array_equal, last.tuning, tuned.tuning)
    expect(x[None] / sds, 3), expect((x[None] / sds - 3) ** 2, 1)


many = functools.partial(laws.fit, chains=1024, draws=8)


@pytest.mark.slow
def test_many_short_chains_keep_in_step_and_pass_nested_rhat():
    result = many("normal", 0.0, centre=30.0, scale=0.01)
    assert np.all(result.stats["n_steps"] == result.stats["n_steps"][0])
    assert "in step" in result.method
    assert stats.kstest((result.draws[:, -1] - 30) / 0.01, "norm").pvalue > 1e-3


@pytest.mark.slow
def test_nested_rhat_catches_many_short_chains_that_have_not_mixed():
    with pytest.warns(mc.SamplingWarning, match="nested R-hat"):
        many("two wells", 0.0, STAYING, warmup=80)


@pytest.mark.parametrize("draws", [5, 40])
def test_many_short_chains_with_starts_of_their_own_are_judged_fairly(draws):
    starts = np.random.default_rng(0).normal(size=1024)
    assert not many("normal", mc.per_chain(starts), draws=draws).problems
    with pytest.warns(mc.SamplingWarning, match="nested R-hat"):
        many("two wells", mc.per_chain(np.where(starts > 1.3, 1.0, -1.0)), STAYING, draws=draws)


def retuned(result, **changes):
    """The result's state with some tuning overruled, for `invariance` to take."""
    tuning = result.state.tuning
    filled = {name: np.full_like(getattr(tuning, name), x) for name, x in changes.items()}
    return result.state.replace(tuning=tuning.replace(**filled))


def invariance(name, exact, tuned, kernel=None, **settings):
    """The law alone, since `invariance` compiles afresh whatever the data."""
    logdensity = functools.partial(laws.VECTORS[name], shape=None)
    return mc.testing.invariance(
        KEY, logdensity, exact, kernel or mc.Auto(), tuned=tuned, **settings
    )


@pytest.fixture
def too_coarse():
    """For the funnel, under a unit metric: most trajectories in the neck need refining."""
    return retuned(vector("normal", ZEROS), step_size=1.0, repeats=1, independence_rate=0)


@pytest.mark.slow
def test_refinement_is_exact(too_coarse, unmapped):
    assert invariance("funnel", laws.draw_funnel, too_coarse, chains=30_000)


@pytest.mark.slow
def test_refinement_without_its_check_is_caught(too_coarse, monkeypatch, unmapped):
    class Unchecked(mc.Auto):
        """A class of its own, so that it shares no compiled program with the sound kernel."""

    refine = auto.refine
    monkeypatch.setattr(auto, "refine", lambda *a: refine(*a)._replace(reversible=jnp.array(True)))
    tuned = too_coarse.replace(tuning=too_coarse.tuning.replace(kernel={"Unchecked": None}))
    report = invariance("funnel", laws.draw_funnel, tuned, Unchecked(), chains=30_000)
    assert max(map(abs, report.scores.values())) > 2 * report.limit


@pytest.mark.slow
def test_proposals_brief_trajectories_and_refinement_are_exact_between_walls():
    def exact(key):
        z = jax.random.normal(key, (SIZE,))
        return z.at[:3].set(abs(z[:3]))

    tuned = retuned(vector("walls", ONES), step_size=1.5, repeats=2, independence_rate=1, brief=0.3)
    assert invariance("walls", exact, tuned, chains=50_000, steps=5)


@pytest.mark.slow
def test_a_low_rank_metric_is_learnt_and_is_exact(expect):
    size, stretch = 70, np.array([100, 10, 0.1])
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, 3)))[0]

    def stretched(x, power):
        return x + (x @ basis * (stretch**power - 1)) @ basis.T

    def logdensity(x):
        return laws.normal(stretched(x, -1))

    def exact(key):
        return stretched(jax.random.normal(key, (size,)), 1)

    result = mc.sample(KEY, logdensity, np.zeros(size))
    assert "rank-" in result.method
    expect((result.draws @ basis / stretch) ** 2, 1)
    tuned = retuned(result, repeats=1, independence_rate=1)
    assert mc.testing.invariance(
        KEY, logdensity, exact, mc.Auto(), tuned=tuned, chains=10_000, steps=3
    )
