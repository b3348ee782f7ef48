"""Warm-up goes by mass and not by density, keeps to its budget, and knows whose tuning it has."""

import functools

import jax
import jax.numpy as jnp
import laws
import numpy as np
import pytest
from laws import SIZE, kinds

import jaxmcmc as mc

pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")

GROUPS = 85
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def centred(p, y):
    """mu ~ N(0, 25), tau ~ HalfNormal(1), a ~ N(mu, tau^2) and y ~ N(a, 1)."""
    mu, tau, a = p["mu"], p["tau"], p["a"]
    effects = laws.normal((a - mu) / tau) - len(a) * jnp.log(tau)
    return laws.normal(mu / 5) + laws.normal(tau) + effects + laws.normal(y - a)


def fit_centred(squares, seed, kernel=None, tau=1.0, **settings):
    y = np.random.default_rng(0).normal(size=GROUPS)
    y -= y.mean()
    return mc.sample(
        jax.random.key(seed),
        centred,
        {"mu": 0.0, "tau": tau, "a": np.zeros(GROUPS)},
        kernel,
        data=y * np.sqrt(squares / (y @ y)),
        constraints={"tau": mc.constraints.positive},
        keep=lambda p: p["tau"],
        **settings,
    )


def assert_moments(tau, mean, sd):
    """Within 4 standard errors, from at least 20 effective draws."""
    assert (ess := mc.diagnostics.ess(tau)) > 20
    assert abs(tau.mean() - mean) < 4 * sd / ess**0.5
    assert abs(tau.std() - sd) < 4 * sd / ess**0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "tau", "warmup"), [(0, 1.0, None), (1, 0.05, None), (2, 20.0, None), (3, 1.0, 3000)]
)
def test_the_chains_do_not_sink_into_a_centred_hierarchys_neck(seed, tau, warmup):
    result = fit_centred(125.16, seed, tau=tau, warmup=warmup)
    assert_moments(result.draws, 0.660, 0.185)
    assert result.stats["n_steps"].mean() < 1000


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_nor_where_the_data_allow_no_spread_at_all(seed):
    result = fit_centred(91.56, seed, draws=4000)
    assert_moments(result.draws, 0.297, 0.183)
    assert result.stats["n_steps"].mean() < 1000


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", [mc.NUTS(), slow(mc.HMC())], ids=["NUTS", "HMC"])
def test_nor_under_a_named_kernel_with_no_map(kernel, unmapped):
    for seed in range(2):
        assert_moments(fit_centred(125.16, seed, kernel, draws=2000).draws, 0.660, 0.185)


@pytest.mark.slow
def test_an_undeclared_angle_keeps_to_the_budget():
    result = mc.sample(jax.random.key(0), lambda x: 2 * jnp.cos(x), 0.0, draws=200)
    assert result.stats["n_steps"].mean() < 1000 and result.problems


def spike_and_ridge(x, data):
    """1% in a spike at 0, and 99% around 10, in a mode with narrow directions that are tilted."""
    axes, widths = data
    spike = laws.normal(x / 1e-3) - SIZE * np.log(1e-3)
    ridge = laws.normal((x - 10) @ axes / widths) - jnp.sum(jnp.log(widths))
    return jnp.logaddexp(np.log(0.01) + spike, np.log(0.99) + ridge)


@pytest.mark.slow
@pytest.mark.parametrize(("narrow", "width"), [(2, 1e-3), (1, 1e-6), (5, 1e-2)])
def test_a_mode_is_not_given_up_for_its_shape(narrow, width):
    widths = np.where(np.arange(SIZE) < narrow, width, 1)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        axes, z = np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0], rng.normal(size=(4, SIZE))
        starts = mc.per_chain(np.concatenate([1e-3 * z[:2], 10 + (z[2:] * widths) @ axes.T]))
        result = mc.sample(
            jax.random.key(seed), spike_and_ridge, starts, data=(axes, widths), draws=100
        )
        in_ridge = result.draws.mean(axis=(1, 2)) > 5
        assert in_ridge[2:].all() and (in_ridge.all() or "rhat" in kinds(result)), f"seed {seed}"


@pytest.mark.slow
def test_shared_choices_depend_on_the_key():
    tuned = laws.fit("Student", np.zeros(SIZE), draws=10).state
    steps = [laws.fit("Student", tuned, seed=seed, draws=50).stats["n_steps"] for seed in range(3)]
    typical = np.median(steps, axis=1)
    assert np.mean(typical[0] != typical[1]) > 0.3 and np.mean(typical[1] != typical[2]) > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("saved", [False, True])
def test_another_kernels_tuning_is_learnt_again(saved, expect, tmp_path):
    state = (result := laws.fit("normal", np.zeros(SIZE), draws=10)).state
    if saved:
        result.save(tmp_path / "fit")
        state = mc.load(tmp_path / "fit").state
    own = laws.fit("normal", state, draws=10)
    jax.tree.map(np.testing.assert_array_equal, own.state.tuning, result.state.tuning)
    nuts = laws.fit("normal", state, mc.NUTS(), draws=2000)
    assert nuts.method.startswith("NUTS") and not nuts.problems
    expect(nuts.draws**2, 1)
    sampler = mc.MALA().bind(laws.normal)
    one = jax.tree.map(lambda x: x[0], nuts.state)
    assert not sampler.refresh(one).tuning.learnt


@pytest.mark.parametrize("warmup", [None, 333, 2000])
def test_keeping_the_warm_up_changes_no_draw(warmup):
    fit = functools.partial(laws.fit, "Student", np.zeros(SIZE), warmup=warmup, draws=20)
    kept = fit(keep_warmup=True)
    np.testing.assert_array_equal(kept.draws, fit().draws)
    assert warmup in (None, kept.warmup_draws.shape[1])


@pytest.mark.slow
def test_a_nan_gradient_is_named_if_the_run_suffers():
    def logdensity(x):
        return laws.normal(x * jnp.logspace(0, 2, len(x))) + 0 * jnp.sum(jnp.sqrt(0 * x))

    result = mc.sample(jax.random.key(0), logdensity, np.zeros(40), draws=20, warmup=40)
    assert "nan_gradient" in kinds(result)
