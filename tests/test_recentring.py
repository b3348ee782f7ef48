"""The map for effects that are written non-centred, and when `sample` turns to it."""

import hierarchies
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import pytest
from hierarchies import DIFFERENCE, PARENT, POSITIVE, SIZE, groups_problem, normal, with_hyperprior
from test_hierarchy import check_groups, target_of

import jaxmcmc as mc
from jaxmcmc.hierarchy import factors
from jaxmcmc.hierarchy.sites import fit_sites
from jaxmcmc.hierarchy.target import Hierarchical
from jaxmcmc.sampling import host, rounds

KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")

Y = np.random.default_rng(0).normal(size=SIZE)
BASIS = np.cos(np.outer(np.linspace(0, 1, SIZE), np.arange(SIZE)))
SPECTRUM = np.linspace(0, 2, SIZE)


def filtered(shocks):
    return jax.lax.scan(lambda level, shock: (0.9 * level + shock,) * 2, 0.0, shocks)[1]


# name: (the mean of Y, the form of its block, how many coordinates that has)
MEANS = {
    "groups": (lambda p: p["m"] + p["s"] * p["a"], "banded", SIZE),
    "scaled after indexing": (lambda p: p["a"][PARENT] * p["s"] * Y, "banded", SIZE),
    "a precision": (lambda p: p["a"] / jnp.sqrt(p["s"]), "banded", SIZE),
    "two slices": (
        lambda p: jnp.append(p["s"] * p["a"][:5], jnp.exp(p["m"]) * p["a"][5:]),
        "banded",
        SIZE,
    ),
    "a spline": (lambda p: p["m"] + BASIS @ (p["s"] * p["a"]), "spectral", SIZE + 1),
    "scaled after the product": (lambda p: p["s"] * (BASIS @ p["a"]), "spectral", SIZE),
    "a walk": (lambda p: jnp.cumsum(0.1 + p["s"] * p["a"]), "spectral", SIZE),
    "a scan": (lambda p: filtered(p["s"] * p["a"]), "spectral", SIZE),
    "a process": (
        lambda p: p["m"] + BASIS @ (p["a"] * jnp.exp(-p["s"] * SPECTRUM)),
        "ridge",
        SIZE + 1,
    ),
}


def target_with(mean):
    density = with_hyperprior(lambda p: normal(p["a"]) + normal(Y, mean(p), 0.2))
    return target_of(density, hierarchies.start(), {"s": POSITIVE}, recentre=True)


@pytest.mark.parametrize("name", MEANS)
def test_each_way_to_write_an_effect_is_found(name, x64):
    hierarchy = target_with(MEANS[name][0]).hierarchy
    [block] = hierarchy.blocks
    assert (block.form, block.members.size) == MEANS[name][1:] and "s" in hierarchy.scales


def test_a_likelihoods_scale_makes_no_effect(x64):
    for mean in lambda p: p["m"] + p["a"], lambda p: (Y[1:] - DIFFERENCE @ p["a"]) / p["s"]:
        density = with_hyperprior(lambda p, mean=mean: normal(p["a"]) + normal(mean(p)))
        target = target_of(density, hierarchies.start(), {"s": POSITIVE}, recentre=True)
        assert not isinstance(target, Hierarchical)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("a process", marks=pytest.mark.slow),
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("groups", "a spline")),
    ],
)
def test_a_normal_likelihood_becomes_a_standard_normal_at_any_scale(name, x64):
    @jax.jit
    def check(target, z):
        draws = np.random.default_rng(1).normal(size=(2, 8, SIZE + 2)) / 4
        target = target.replace(sites=fit_sites(target, draws, draws)[0])
        x, log_jacobian = target.forward(z)
        if basis := target.sites[0].basis:
            log_jacobian += jnp.linalg.slogdet(basis.vectors)[1]
        jacobian = jax.jacfwd(lambda z: target.forward(z)[0])(z)
        return target.evaluate(z).gradient, target.inverse(x), log_jacobian, jacobian

    target, z = target_with(MEANS[name][0]), np.linspace(1, -0.9, SIZE + 2)
    gradient, back, log_jacobian, jacobian = check(target, z)
    np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(jacobian)[1], atol=1e-8)
    np.testing.assert_allclose(back, z, atol=1e-8)
    members = target.hierarchy.blocks[0].members.ravel()
    np.testing.assert_allclose(gradient[members], -z[members], atol=1e-5)


def test_the_ridge_has_the_values_and_derivatives_of_the_dense_map(x64):
    rng = np.random.default_rng(0)
    linear, z, weights, prior = rng.uniform(0.5, 2, (4, SIZE, 1))
    site = factors.Site(Y[:, None], (BASIS.T @ BASIS)[..., None])

    def outcome(form, prior, linear, z):
        found = form(lambda vector: prior * vector, linear, site)
        return jnp.sum(weights * found.forward(z)) + found.log_jacobian

    both = jax.jit(jax.value_and_grad(outcome, (1, 2, 3)), static_argnums=0)
    ridge, dense = (both(form, prior, linear, z) for form in (factors.ridge, factors.dense))
    for one, other in zip(*map(jax.tree.leaves, (ridge, dense)), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-9)


@pytest.mark.parametrize("centred", [True, False])
def test_a_scale_or_location_keeps_its_own_derivative(centred, x64):
    @jax.custom_vjp
    def looped(x):
        return jax.lax.while_loop(lambda y: y == x, jnp.exp, x)

    def gradient(f):
        def density(p):
            location, scale = f(p["m"]), f(p["s"])
            if centred:
                return normal(p["a"], location, scale) + normal(Y, p["a"])
            return normal(p["a"]) + normal(Y, location + scale * p["a"])

        target = target_of(density, hierarchies.start(), {"s": POSITIVE}, recentre=True)
        assert isinstance(target, Hierarchical)
        return target.evaluate(np.full(SIZE + 2, 0.5)).gradient

    looped.defvjp(lambda x: (looped(x),) * 2, lambda y, slope: (y * slope,))
    np.testing.assert_allclose(gradient(looped), gradient(jnp.exp))


def non_centred(p, data):
    prior = normal(p["a"]) + normal(p["mu"], 0, 5) + normal(p["tau"])
    return prior + normal(data["y"], p["mu"] + p["tau"] * p["a"][data["group"]])


def problem(each, tau):
    arguments, exact = groups_problem(10, each, tau)
    return arguments | {"logdensity": non_centred}, exact


@pytest.mark.slow
def test_strong_data_are_recentred_and_the_run_goes_on_from_anywhere(tmp_path, monkeypatch, expect):
    arguments, exact = problem(400, 3.0)
    whole = mc.sample(KEY, **arguments)
    check_groups(whole, exact, expect)
    assert whole.stats["n_steps"].sum() < 40 * mc.diagnostics.ess(whole.draws["tau"])

    def stop(self, switch=host.Host._record):
        switch(self)
        if self.state.warmup and self.stepper.setup.job.kernel.recentre:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(host.Host, "_record", stop)
        mc.sample(KEY, **arguments, checkpoint=tmp_path / "run")
    mc.sample(KEY, **arguments, checkpoint=tmp_path / "run", draws=600)
    resumed = mc.sample(KEY, **arguments, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(resumed.draws["a"], whole.draws["a"])

    later = mc.sample(KEY, **arguments | {"init": mc.load(tmp_path / "run").state})
    check_groups(later, exact, expect)
    np.testing.assert_array_equal(*(x.state.tuning.sites[0].scale for x in (whole, later)))


@pytest.mark.exhaustive
def test_weak_data_and_the_users_choice_leave_the_model_alone():
    assert "scales" not in mc.sample(KEY, **problem(2, 0.3)[0]).method
    kernel = mc.Auto(recentre=False)
    assert "scales" not in mc.sample(KEY, **problem(400, 3.0)[0], kernel=kernel).method


@pytest.mark.exhaustive
def test_nuts_recentres_within_a_warm_up_of_fixed_length(expect):
    arguments, exact = problem(400, 3.0)
    result = mc.sample(KEY, **arguments, kernel=mc.NUTS(), warmup=900, keep_warmup=True)
    check_groups(result, exact, expect)
    assert result.warmup_draws["tau"].shape == (4, 900)
    expect(result.warmup_draws["tau"][:, 600:], exact[0])


@pytest.mark.exhaustive
def test_under_run_in_float32_on_request(expect):
    arguments, exact = problem(400, 3.0)
    check_groups(mc.run(KEY, **arguments, kernel=mc.Auto(recentre=True)), exact, expect)


@pytest.mark.exhaustive
def test_many_chains_on_an_accelerator(accelerator, expect):
    arguments, exact = problem(100, 3.0)
    result = mc.sample(KEY, **arguments, kernel=mc.Auto(recentre=True), chains=256, draws=200)
    assert not result.problems
    expect(np.stack([tau := result.draws["tau"], np.log(tau)], axis=-1), exact)


@pytest.mark.slow
def test_a_process_from_numpyro_has_its_exact_length_scale(expect):
    x = np.random.default_rng(0).uniform(-1, 1, 150)
    y, frequency = np.sin(4 * x) + Y[np.arange(150) % SIZE] / 100, np.arange(1, 21) * np.pi / 3
    basis = np.sin((x[:, None] + 1.5) * frequency)

    def model():
        length = numpyro.sample("length", nd.LogNormal(-1, 1))
        z = numpyro.sample("z", nd.Normal().expand([20]))
        mean = basis @ (jnp.exp(-((length * frequency) ** 2) / 4) * z)
        numpyro.sample("y", nd.Normal(numpyro.sample("a", nd.Normal()) + mean, 0.01), obs=y)

    def log_marginal(log_length):
        scaled = basis * np.exp(-((np.exp(log_length) * frequency) ** 2) / 4)
        covariance = scaled @ scaled.T + 1 + np.eye(150) / 100**2
        fit = np.linalg.slogdet(covariance)[1] + y @ np.linalg.solve(covariance, y)
        return -(fit + (log_length + 1) ** 2) / 2

    grid = np.linspace(-4, 1, 400)
    heights = np.array(list(map(log_marginal, grid)))
    result = mc.from_numpyro(model).sample(KEY)
    assert result.method.endswith("for the scales length") and not result.problems
    expect(np.log(result.draws["length"]), np.average(grid, weights=np.exp(heights - max(heights))))


@pytest.mark.slow
def test_a_spline_with_a_kinked_likelihood_is_cheap():
    x = np.linspace(0, 1, 300)
    basis = np.maximum(x[:, None] - np.arange(SIZE) / SIZE, 0)
    y = np.sin(8 * x) + np.random.default_rng(0).laplace(0, 0.05, 300)

    def quantile(p):
        return normal(p["a"]) - abs(y - p["m"] - basis @ (10 * p["s"] * p["a"])).sum() / 0.05

    model = with_hyperprior(quantile), hierarchies.start(), mc.Auto(recentre=True)
    result = mc.sample(KEY, *model, constraints={"s": POSITIVE})
    assert result.stats["n_steps"].sum() < 30 * mc.diagnostics.ess(result.draws["s"])


@pytest.mark.slow
def test_a_map_that_fails_where_the_chains_are_is_not_used(monkeypatch, expect):
    arguments, exact = problem(400, 3.0)
    tried = []
    monkeypatch.setattr(rounds.HostRounds, "take_over", lambda *_: tried.append(True))
    result = mc.sample(KEY, **arguments)
    assert tried and "scales" not in result.method
    expect(result.draws["tau"], exact[0])


def process_report():
    """The data are parameters too, so exact draws follow the model from the top."""

    def mean(x):
        return x[1] + BASIS[:5, :4] @ (jnp.exp(x[0] * SPECTRUM[2:6]) * x[2:6])

    def exact(key):
        x = jax.random.normal(key, (11,))
        return x.at[6:].set(mean(x) + x[6:] / 2)

    def density(x):
        return normal(x[:6]) + normal(x[6:], mean(x), 0.5)

    return mc.testing.invariance(KEY, density, exact, mc.Auto(recentre=True), chains=4000, steps=3)


@pytest.mark.slow
def test_the_map_is_invariant_and_would_be_caught_without_its_scales_jacobian(monkeypatch):
    assert process_report()
    divided = factors.Map.divided

    def forgetful(self, ratio):
        return divided(self, ratio)._replace(log_jacobian=self.log_jacobian)

    monkeypatch.setattr(factors.Map, "divided", forgetful)
    jax.clear_caches()
    assert not process_report()
    jax.clear_caches()


@pytest.mark.exhaustive
@pytest.mark.parametrize("on_accelerator", [False, True])
def test_many_chains_switch_with_keep_and_thin(on_accelerator, request, expect):
    if on_accelerator:
        request.getfixturevalue("accelerator")
    arguments, exact = problem(400, 3.0)
    options = {"chains": 256, "draws": 100, "thin": 2, "keep": lambda p: p["tau"]}
    result = mc.sample(KEY, **arguments, **options, keep_warmup=True)
    assert "for the scales tau" in result.method and not result.problems
    expect(result.draws, exact[0])
