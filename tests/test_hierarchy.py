"""The map that removes funnels: that it finds them, is exact, and works through each interface."""

import warnings

import hierarchies
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import pytest
from hierarchies import POSITIVE, PRIORS, SIZE, groups_problem, normal, with_hyperprior
from jax.scipy import stats

import jaxmcmc as mc
from jaxmcmc.core.arrays import take, template_of
from jaxmcmc.engine.job import make_job
from jaxmcmc.hierarchy import target as mapping
from jaxmcmc.hierarchy.sites import fit_sites, initial_sites
from jaxmcmc.hierarchy.target import Hierarchical

KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def target_of(logdensity, init, constraints=None, data=None, recentre=None):
    template = template_of(jax.tree.map(np.asarray, init))
    target = make_job(logdensity, template, mc.Auto(recentre=recentre), data, constraints).target
    is_mapped = isinstance(target, Hierarchical)
    return target.replace(sites=initial_sites(target)) if is_mapped else target


def prior_target(name):
    return target_of(with_hyperprior(PRIORS[name][0]), hierarchies.start(), {"s": POSITIVE})


@pytest.mark.parametrize("name", PRIORS)
def test_each_way_to_write_a_prior_is_found(name, x64):
    [block] = prior_target(name).hierarchy.blocks
    assert (block.form, block.members.shape) == PRIORS[name][1:]


@pytest.mark.parametrize("name", [x if x in ("sd", "whitened") else slow(x) for x in PRIORS])
def test_a_normal_prior_becomes_a_standard_normal(name, x64):
    """At any scale, with the right Jacobian and inverse. The penalty's site must be fitted."""

    @jax.jit
    def check(target, z):
        if target.hierarchy.has_sites:
            draws = z + np.random.default_rng(1).normal(size=(2, 8, SIZE + 2)) / 4
            target = target.replace(sites=fit_sites(target, draws, draws)[0])
        x, log_jacobian = target.forward(z)
        jacobian = jax.jacfwd(lambda z: target.forward(z)[0])(z)
        if basis := target.sites[0] and target.sites[0].basis:
            log_jacobian += jnp.linalg.slogdet(basis.vectors)[1]
        return target.evaluate(z), target.locate(x), log_jacobian, jacobian

    z = np.random.default_rng(0).normal(size=SIZE + 2)
    point, located, log_jacobian, jacobian = check(prior_target(name), z)
    np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(jacobian)[1], atol=1e-9)
    for one, other in zip(jax.tree.leaves(point), jax.tree.leaves(located), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-7)
    np.testing.assert_allclose(point.gradient[:SIZE], -z[:SIZE], atol=1e-6)


def test_what_has_no_funnel_gets_no_map(x64):
    y = np.arange(SIZE, dtype=float)
    for likelihood in (
        lambda p: normal(y, p["m"] + p["s"] * p["a"]),
        lambda p: normal(y[1:], hierarchies.DIFFERENCE @ p["a"], p["s"]),
        lambda p: normal(y, p["a"][hierarchies.PARENT], p["s"]),
        lambda p: normal(y, p["m"], p["s"]),
        lambda p: normal(p["a"], p["m"] ** 2, 0.3),
    ):
        density = with_hyperprior(lambda p, rest=likelihood: normal(p["a"]) + rest(p))
        assert not isinstance(
            target_of(density, hierarchies.start(), {"s": POSITIVE}), Hierarchical
        )


def test_scales_are_named_in_a_flat_vector(x64):
    def funnel(x):
        return normal(x[:2]) + normal(x[2:6], 0, jnp.exp(x[1])) + normal(x[6:], x[2], jnp.exp(x[0]))

    hierarchy = target_of(funnel, np.zeros(9)).hierarchy
    assert hierarchy.scales == ("x[0]", "x[1]")
    assert [block.members.ravel().tolist() for block in hierarchy.blocks] == [
        [2, 3, 4, 5],
        [6, 7, 8],
    ]


def test_a_point_too_deep_to_resolve_has_no_mass(x64):
    target, z = prior_target("sd"), np.ones(SIZE + 2)
    logdensity = jax.jit(lambda log_s: target.evaluate(jnp.asarray(z).at[-1].set(log_s)).logdensity)
    assert np.isfinite(logdensity(-25.0)) and logdensity(-40.0) == -np.inf


def check_groups(result, exact, expect):
    tau = result.draws["tau"]
    assert not result.problems and result.method.endswith("for the scales tau")
    expect(np.stack([tau, np.log(tau)], axis=-1), exact)


@pytest.mark.parametrize("tau", [0.05, 2.0], ids=["weak", "strong"])
def test_groups_are_right_and_cheap(tau, expect):
    arguments, exact = groups_problem(40, 6, tau)
    result = mc.sample(KEY, **arguments, keep_warmup=True)
    check_groups(result, exact, expect)
    assert result.stats["n_steps"].sum() < 60 * mc.diagnostics.ess(result.draws["tau"])
    last = jax.tree.map(lambda x: x[0, -1], result.draws)
    np.testing.assert_allclose(
        result.stats["lp"][0, -1], hierarchies.groups(last, arguments["data"]), rtol=1e-4
    )
    assert abs(result.warmup_draws["a"][:, -20:].mean() - result.draws["a"].mean()) < 0.1


def test_a_run_goes_on_from_a_file_and_a_checkpoint(tmp_path, expect):
    arguments, exact = groups_problem(40, 6, 0.05)
    first = mc.sample(KEY, **arguments, checkpoint=tmp_path / "run", draws=600)
    longer = mc.sample(KEY, **arguments, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(longer.draws["a"], mc.sample(KEY, **arguments).draws["a"])
    first.save(tmp_path / "saved")
    later = mc.sample(KEY, **arguments | {"init": mc.load(tmp_path / "saved").state})
    check_groups(later, exact, expect)
    np.testing.assert_array_equal(*(x.state.tuning.sites[0].linear for x in (first, later)))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [mc.NUTS(), mc.HMC()], ids=["NUTS", "HMC"])
def test_named_kernels(kernel, expect):
    arguments, exact = groups_problem(40, 6, 0.05)
    check_groups(mc.sample(KEY, **arguments, kernel=kernel), exact, expect)


@pytest.mark.slow
def test_under_run_in_float32_with_traced_data(expect):
    arguments, exact = groups_problem(40, 6, 0.05)
    fit = jax.jit(lambda data: mc.run(KEY, **arguments | {"data": data}))
    check_groups(jax.device_get(fit(arguments["data"])), exact, expect)


@pytest.mark.exhaustive
def test_many_chains_on_an_accelerator(accelerator, expect):
    arguments, exact = groups_problem(8, 2, 0.3)
    result = mc.sample(KEY, **arguments, chains=256, draws=200)
    assert not result.problems
    expect(np.stack([tau := result.draws["tau"], np.log(tau)], axis=-1), exact)


@pytest.mark.slow
def test_ten_thousand_groups():
    arguments, exact = groups_problem(10_000, 1, 0.5)
    tau = mc.sample(KEY, **arguments, draws=200, keep=lambda p: p["tau"], diagnose=False).draws
    assert abs(tau.mean() - exact[0]) < 4 * mc.diagnostics.mcse(tau) < 0.01


@pytest.mark.exhaustive
def test_correlated_slopes_from_numpyro_agree_with_the_non_centred_model():
    rng = np.random.default_rng(0)
    group, x = rng.integers(15, size=90), rng.normal(1, 1, 90)
    y = rng.normal(0, 0.5, 15)[group] + x + rng.normal(size=90)

    def model(centred):
        tau = numpyro.sample("tau", nd.HalfNormal(1).expand([2]))
        root = tau[:, None] * numpyro.sample("root", nd.LKJCholesky(2, 2.0))
        mu = numpyro.sample("mu", nd.Normal(0, 3).expand([2]))
        with numpyro.plate("groups", 15):
            law = nd.MultivariateNormal(mu, scale_tril=root) if centred else nd.Normal(np.zeros(2))
            b = numpyro.sample("b", law.to_event(int(not centred)))
        b = b if centred else mu + b @ root.T
        numpyro.sample("y", nd.Normal(b[group, 0] + b[group, 1] * x), obs=y)

    one, other = (
        mc.from_numpyro(model, centred).sample(KEY, draws=4000) for centred in (True, False)
    )
    assert "for the scales" in one.method and "for the scales" not in other.method
    taus = [np.log(result.draws["tau"]) for result in (one, other)]
    error = np.hypot(*map(mc.diagnostics.mcse, taus))
    assert np.all(abs(np.subtract(*taus).mean(axis=(0, 1))) < 4 * error)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "law", [stats.laplace.logpdf, lambda x, *rest: stats.t.logpdf(x, 4, *rest)]
)
def test_heavy_tailed_priors(law, expect):
    density = with_hyperprior(lambda p: law(p["a"], p["m"], p["s"]).sum())
    result = mc.sample(KEY, density, hierarchies.start(), constraints={"s": POSITIVE}, draws=2000)
    expect(np.log(result.draws["s"]) ** 2, 1)


@pytest.mark.exhaustive
def test_nested_counts_under_bind_with_borrowed_tuning_agree_with_the_plain_kernel(monkeypatch):
    y, init = np.arange(SIZE) % 5 + 8.0 * hierarchies.PARENT, hierarchies.draw_counts_prior(KEY)
    model = {"data": y, "constraints": {"s": POSITIVE}}
    tuning = take(mc.sample(KEY, hierarchies.counts, init, **model).state.tuning, 0)
    sampler = mc.Auto().bind(hierarchies.counts, **model)

    def step(state, key):
        state, _ = sampler.step(key, state)
        return state, state.position["s"]

    with jax.enable_x64(True):
        state = sampler.init(KEY, jax.tree.map(lambda x: np.asarray(x, float), init)).replace(
            tuning=tuning
        )
        ours = np.log(jax.lax.scan(step, state, jax.random.split(KEY, 3000))[1][None, 100:])
    monkeypatch.setattr("jaxmcmc.hmc.base.mapped", lambda target, recentre: target)
    with warnings.catch_warnings(action="ignore"):  # it is slow in the neck
        plain = mc.sample(KEY, hierarchies.counts, init, draws=20_000, **model)
    error = np.hypot(mc.diagnostics.mcse(ours), mc.diagnostics.mcse(np.log(plain.draws["s"])))
    assert np.all(abs(ours.mean((0, 1)) - np.log(plain.draws["s"]).mean((0, 1))) < 4 * error)


def funnel_report():
    def exact(key):
        z = jax.random.normal(key, (6,))
        return jnp.append(z[0], jnp.exp(z[0]) * z[1:])

    def funnel(x):
        return normal(x[0]) + normal(x[1:], 0, jnp.exp(x[0]))

    return mc.testing.invariance(KEY, funnel, exact, mc.Auto(), chains=4000, steps=3)


@pytest.mark.slow
def test_the_map_is_invariant_and_would_be_caught_without_its_jacobian(monkeypatch):
    assert funnel_report()
    point = mapping._point
    monkeypatch.setattr(mapping, "_point", lambda p, z, jacobian: point(p, z, 0.8 * jacobian))
    jax.clear_caches()
    assert not funnel_report()
    jax.clear_caches()


@pytest.mark.slow
def test_a_funnel_that_remains_is_named():
    def density(p):  # a logistic prior, which is not recognised
        prior = stats.logistic.logpdf(p["a"], 0, p["tau"]).sum() + normal(p["tau"])
        return prior + normal(p["a"])

    init, advice = {"a": np.zeros(30), "tau": 1.0}, "narrows as tau shrinks"
    with pytest.warns(mc.SamplingWarning, match=advice):
        mc.sample(KEY, density, init, constraints={"tau": POSITIVE}, draws=300)
