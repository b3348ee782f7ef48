"""ArviZ, BlackJAX, Equinox and Flax, against the real packages."""

import copy
import functools

import arviz as az
import blackjax
import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from flax import linen

import jaxmcmc as mc
from jaxmcmc.core.names import named_leaves

KEY = jax.random.key(0)
quiet = pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")


def normal(position):
    return -sum(jnp.sum(x**2) for x in jax.tree.leaves(position)) / 2


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


@pytest.fixture(scope="module")
def result():
    kernel = mc.Gibbs({"mu": mc.RandomWalk(2.4), "w": mc.MALA(1.0)})
    start = {"mu": 0.0, "w": np.zeros((2, 3))}
    return mc.sample(KEY, normal, start, kernel, draws=3000, warmup=50, keep_warmup=True)


def test_arviz_summary_and_plots(result):
    data = result.to_arviz(dims={"w": [None, "school"]}, coords={"school": ["a", "b", "c"]})
    assert data.posterior["w"].dims == ("chain", "draw", "w_dim_0", "school")
    assert_same(data.posterior["w"].sel(school="b").values, result.draws["w"][..., 1])
    assert_same(data.sample_stats["diverging"].values, result.stats["w.diverging"])
    assert data.warmup_posterior["mu"].shape == (4, 50) and "lp" in data.sample_stats
    theirs, ours = az.summary(data, round_to="none"), result.summary()
    for column in "mean", "ess_bulk":
        assert theirs.loc["w[1, c]", column] == pytest.approx(ours["w[1, 2]"][column])
    plt.switch_backend("agg")
    for plot in az.plot_trace, az.plot_forest:
        plot(data, var_names=["mu"])
        assert any(axes.has_data() for axes in plt.gcf().axes)
        plt.close("all")


@pytest.mark.slow
@quiet
@pytest.mark.filterwarnings("ignore::RuntimeWarning:arviz_stats")  # R-hat of frozen chains
def test_arviz_sees_divergences_and_the_depth_limit_of_gibbs_blocks():
    nuts = {"inverse_mass_matrix": np.ones(1), "max_num_doublings": 2}
    blocks = {
        "a": mc.NUTS(1e-4, max_depth=2),
        "b": mc.BlackJAX(blackjax.nuts, step_size=1e3, **nuts),
    }
    result = mc.sample(KEY, normal, {"a": 1.0, "b": 1.0}, mc.Gibbs(blocks), draws=50, warmup=0)
    data = result.to_arviz()
    for name in "diverging", "reached_max_treedepth":
        assert data.sample_stats[name].dtype == bool and data.sample_stats[name].mean() > 0.9
    _, found = az.diagnose(data, return_diagnostics=True, show_diagnostics=False)
    assert found["divergent"]["n_divergent"] == result.stats["diverging"].sum()
    assert found["treedepth"]["n_max"] == result.stats["reached_max_treedepth"].sum()


def test_names_survive_arviz_and_zarr(result, tmp_path):
    names = ["$a_b", "평균", "a.b", "Mu", "mu", "m/s", "chain", "w_dim_0"]
    draws = {name: result.draws["mu"] + i for i, name in enumerate(names)}
    draws |= {"a": {"b": -result.draws["mu"]}, "w": result.draws["w"] > 0}
    result.replace(draws=draws, warmup_draws=None).save(tmp_path / "fit.mcmc")
    mc.load(tmp_path / "fit.mcmc").to_arviz().to_zarr(tmp_path / "fit.zarr", consolidated=False)
    back = az.from_zarr(tmp_path / "fit.zarr", consolidated=False)
    renamed = {"m/s": "m∕s", "chain": "chain_", "w_dim_0": "w_dim_0_", "a.b": "a.b_"}
    for name in names:
        variable = back.posterior[renamed.get(name, name)]
        assert_same(variable.values, draws[name])
        assert variable.attrs.get("long_name", variable.name) == name
    assert_same(back.posterior["a.b"].values, draws["a"]["b"])
    assert_same(back.sample_stats["lp"].values, result.stats["lp"])
    assert "평균" in az.summary(back, var_names=["평균"]).index


@pytest.mark.parametrize(
    "labels",
    [{"dims": {"W": ["a"]}}, {"dims": {"mu": ["a"]}}, {"coords": {"school": [1, 2, 3]}}],
)
def test_labels_that_do_not_fit_are_refused(result, labels):
    with pytest.raises(ValueError, match=r"dims"):
        result.to_arviz(**labels)


def gamma_and_normal(p):
    return 2 * jnp.log(p["g"]) - 2 * p["g"] - (p["y"] - p["g"]) ** 2 / 2


START, POSITIVE = {"g": 1.0, "y": 0.0}, {"g": mc.constraints.positive}


@pytest.mark.exhaustive
def test_blackjax_nuts_under_sample(expect, compiling):
    nuts = mc.BlackJAX(
        blackjax.nuts, step_size=1.0, inverse_mass_matrix=np.ones(2), max_num_doublings=6
    )

    def fit(step_size):
        kernel = copy.replace(nuts, step_size=step_size)
        return mc.sample(KEY, gamma_and_normal, START, kernel, constraints=POSITIVE, draws=4000)

    fit(0.1)
    with compiling() as compiled:
        result = fit(0.15)
    g, y = result.draws["g"], result.draws["y"]
    expect(g, 1.5), expect((g - 1.5) ** 2, 0.75), expect((y - g) ** 2, 1)
    np.testing.assert_allclose(result.stats["lp"], 2 * np.log(g) - 2 * g - (y - g) ** 2 / 2)
    assert not compiled and not result.problems and result.stats["n_steps"].max() > 3
    assert result.stats["reached_max_treedepth"].mean() < 0.05
    with pytest.warns(mc.SamplingWarning):
        assert fit(1e-5).stats["reached_max_treedepth"].mean() > 0.95


def walk(logdensity, scale):
    return blackjax.additive_step_random_walk.normal_random_walk(logdensity, scale)


@pytest.mark.slow
def test_blackjax_kernels_as_gibbs_blocks_under_run(expect):
    blocks = {"g": mc.BlackJAX(walk, scale=1.0), "y": mc.BlackJAX(blackjax.mala, step_size=0.8)}
    result = jax.jit(
        lambda key: mc.run(
            key, gamma_and_normal, START, mc.Gibbs(blocks), constraints=POSITIVE, draws=8000
        )
    )(KEY)
    expect(result.draws["g"], 1.5), expect((result.draws["y"] - 1.5) ** 2, 1.75)
    assert not result.problems and 0.2 < result.block_acceptance["g"].mean() < 0.6


@pytest.mark.slow
@quiet
def test_a_blackjax_step_costs_no_extra_evaluation_and_sees_its_closure():
    scale = [1e-9]
    kernel = mc.BlackJAX(lambda logdensity: walk(logdensity, scale[0]))
    assert np.ptp(mc.sample(KEY, normal, 0.0, kernel).draws) < 1e-5
    scale[0] = 1.0
    assert np.ptp(mc.sample(KEY, normal, 0.0, kernel).draws) > 1
    sampler = kernel.bind(lambda x: jnp.cos(x) - x**2)
    state = sampler.init(KEY, 0.0)
    assert jax.jit(sampler.step).lower(KEY, state).compile().as_text().count(" cosine(") == 1


def log_gamma_and_normal(x):
    return gamma_and_normal({"g": jnp.exp(x[0]), "y": x[1]}) + x[0]


def draw_log_gamma_and_normal(key):
    first, second = jax.random.split(key)
    g = jax.random.exponential(first, (3,)).sum() / 2
    return jnp.array([jnp.log(g), g + jax.random.normal(second)])


HAMILTONIAN = {"step_size": 0.8, "inverse_mass_matrix": np.array([0.5, 2.0])}
GHMC = {
    "step_size": 0.4,
    "momentum_inverse_scale": np.array([2.0, 0.5]),
    "alpha": 0.1,
    "delta": 0.2,
}
EXACT = {
    "ghmc": GHMC,
    "hmc": HAMILTONIAN | {"num_integration_steps": 3},
    "dhmc": HAMILTONIAN,
    "nuts": HAMILTONIAN | {"max_num_doublings": 3},
    "rmhmc": {"step_size": 0.3, "mass_matrix": np.ones(2), "num_integration_steps": 2},
    "mala": {"step_size": 0.3},
    "barker": {"step_size": 1.0, "inverse_mass_matrix": np.array([[0.4, 0.5], [0.5, 2]])},
    "slice_sampling": {},
    "coordinate_slice": {},
    "gist_step_size": {"inverse_mass_matrix": np.ones(2), "initial_step_size": 0.8},
    "gist_trajectory_length": HAMILTONIAN | {"max_num_steps": 16},
    "adjusted_mclmc": HAMILTONIAN | {"num_integration_steps": 3, "L_proposal_factor": 1.0},
    "adjusted_mclmc_dynamic": {"step_size": 1.5},
    "additive_step_random_walk": {"random_step": blackjax.mcmc.random_walk.normal(1.0)},
    "rmh": {"proposal_generator": lambda key, x: x + jax.random.normal(key, (2,))},
    "irmh": {
        "proposal_distribution": lambda key: 2 * jax.random.normal(key, (2,)),
        "proposal_logdensity_fn": lambda _, new: -jnp.sum(new.position**2) / 8,
    },
}
# These fail only once they are built, so they need their settings.
INEXACT = {
    "mhmc": HAMILTONIAN | {"num_integration_steps": 3},
    "dmhmc": HAMILTONIAN,
    "mclmc": {"L": 1.0, "step_size": 0.5},
    "orbital_hmc": HAMILTONIAN | {"period": 3},
    "mgrad_gaussian": {"covariance": np.eye(2)},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "ghmc")) for name in EXACT]
)
def test_blackjax_algorithms_are_exact(name):
    kernel = mc.BlackJAX(getattr(blackjax, name), **EXACT[name])
    model = log_gamma_and_normal, draw_log_gamma_and_normal
    assert mc.testing.invariance(KEY, *model, kernel, chains=8000, steps=3)


def test_every_other_blackjax_algorithm_is_refused():
    exported = {name: x for name, x in vars(blackjax).items() if hasattr(x, "differentiable")}
    known = [exported[name] for name in EXACT | INEXACT]
    kernels = [mc.BlackJAX(x) for x in exported.values() if x not in known]
    kernels += [mc.BlackJAX(exported[name], **settings) for name, settings in INEXACT.items()]
    kernels += [
        mc.BlackJAX(blackjax.sgld, step_size=0.1),
        mc.BlackJAX(blackjax.window_adaptation),
        mc.BlackJAX(lambda logdensity: blackjax.sgld(jax.grad(logdensity))),
        mc.BlackJAX(lambda logdensity: blackjax.sgnht(jax.grad(logdensity))),
        mc.BlackJAX(functools.partial(blackjax.ghmc, **GHMC)),
    ]
    for kernel in kernels:
        with pytest.raises(ValueError, match="would not sample logdensity"):
            mc.sample(KEY, normal, np.zeros(2), kernel)
    with pytest.raises(TypeError, match="without the density"):
        mc.BlackJAX(blackjax.mala(normal, 0.1))


X = np.linspace(-1, 1, 7)[:, None]
Y = 2 * X + 1


def equinox_model():
    model = eqx.nn.MLP(1, 1, 1, 0, final_activation=jax.nn.identity, key=KEY)
    return model, lambda model: jax.vmap(model)(X)


def linen_model():
    layer = linen.Dense(1)
    return layer.init(KEY, X), lambda variables: layer.apply(variables, X)


def nnx_model():
    # Flax 0.12.12 cannot import its NNX half on JAX 0.12.2.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    graph, state = nnx.split(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    return state, lambda state: nnx.merge(graph, state)(X)


def test_activations_inside_a_deep_network_stay_functions():
    network = eqx.nn.Sequential([eqx.nn.MLP(1, 1, 3, 2, key=KEY), eqx.nn.Lambda(jnp.tanh)])
    sampler = mc.RandomWalk(0.1).bind(lambda net: normal(net) + normal(net(X[0])))
    state = sampler.init(KEY, network)
    assert state.position(X[0]) == network(X[0]) != 0
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(sampler.step(KEY, state)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("make", [equinox_model, linen_model, nnx_model])
def test_networks_are_positions(make, expect, tmp_path):
    start, predict = make()

    def logdensity(network):
        return normal(network) + normal(predict(network) - Y)

    def fit(init, **options):
        return mc.sample(KEY, logdensity, init, mc.RandomWalk(), draws=4000, **options)

    result = fit(start, checkpoint=tmp_path / "run")
    means = {"bias": 7 / 8, "kernel": 2 * np.sum(X**2) / (1 + np.sum(X**2))}
    for name, leaf in named_leaves(result.draws):
        expect(leaf, means["bias" if "bias" in name else "kernel"])
    assert_same(fit(make()[0], checkpoint=tmp_path / "run"), result)
    assert list(mc.load(tmp_path / "run").summary()) == list(result.summary())
    loaded = mc.load(tmp_path / "run", like=start)
    assert_same(fit(loaded.state).draws, fit(result.state).draws)
    assert predict(jax.tree.map(lambda x: x[0, -1], loaded.draws)).shape == Y.shape
    assert len(loaded.to_arviz().posterior.data_vars) == 2
