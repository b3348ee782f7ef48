"""PyMC models. PyMC holds NumPy back, so it is an extra of its own: `python3 run.py pymc`."""

import arviz as az
import jax
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as mc

pm = pytest.importorskip("pymc")
pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")

KEY = jax.random.key(0)
COUNTIES = ["Aitkin", "Lac qui Parle, MN", "<b>$5 $6</b>"]
COUNTY, X = np.arange(30) % 3, np.linspace(-1, 1, 30)
Y = np.random.default_rng(0).normal(COUNTY + 2 * X, 0.5)


@pytest.fixture(scope="module")
def fit():
    with pm.Model(coords={"county": COUNTIES, "house": range(100, 130)}) as model:
        county, x = pm.Data("county_of", COUNTY, dims="house"), pm.Data("x", X, dims="house")
        a = pm.Normal("a", 1, pm.HalfNormal("tau", 2), dims="county")
        mean = pm.Deterministic("mean", a[county] + pm.Normal("b", 0, 5) * x, dims="house")
        pm.Normal("y", mean, 0.5, observed=Y, dims="house")
    posterior = mc.from_pymc(model)
    return model, posterior, posterior.sample(KEY)


def test_draws_have_natural_names_and_labels_and_the_funnel_is_removed(fit, tmp_path):
    _, _, result = fit
    assert set(result.draws) == {"a", "b", "tau", "mean"} and result.draws["tau"].min() > 0
    assert "scales tau" in result.method
    assert not jax.enable_x64.value and jax.device_count() == 1
    result.save(tmp_path / "fit.mcmc")
    for each in result, mc.load(tmp_path / "fit.mcmc"):
        assert list(each.summary("a")) == [f"a[{name}]" for name in COUNTIES]
        assert list(each.to_arviz().posterior["a"].county) == COUNTIES


def test_the_density_is_pymcs_own(fit):
    model, _, result = fit
    draw = {name: x[1, 7] for name, x in result.draws.items()}
    point = {"a": draw["a"], "b": draw["b"], "tau_log__": np.log(draw["tau"])}
    theirs = model.compile_logp(jacobian=False, mode="FAST_COMPILE")(point)
    assert result.stats["lp"][1, 7] == pytest.approx(theirs, rel=1e-12)


def test_the_groups_for_arviz(fit, expect):
    _, posterior, result = fit
    tree = posterior.to_arviz(KEY, result)
    for group in "log_likelihood", "posterior_predictive", "prior_predictive":
        assert tree[group]["y"].dims == ("chain", "draw", "house")
    np.testing.assert_array_equal(tree.observed_data["y"].sel(house=101), Y[1])
    pointwise = stats.norm.logpdf(Y, result.draws["mean"], 0.5)
    np.testing.assert_allclose(tree.log_likelihood["y"], pointwise, rtol=1e-10)
    expect((tree.posterior_predictive["y"] - tree.posterior["mean"]) ** 2, 0.25)
    expect(tree.prior["tau"], 2 * np.sqrt(2 / np.pi))
    assert 2 < az.loo(tree).p < 6


def test_predictions_for_new_data_leave_the_model_alone(fit, expect):
    model, posterior, result = fit
    new = {"x": [0.0, 3.0], "county_of": [2, 0]}
    y = posterior.predict(KEY, result, **new)["y"]
    expect(y - result.draws["a"][..., [2, 0]] - result.draws["b"][..., None] * new["x"], 0)
    np.testing.assert_array_equal(posterior.predict(KEY, result, **new)["y"], y)
    np.testing.assert_array_equal(model["x"].get_value(), X)
    with pytest.raises(ValueError, match=r"no pm.Data named 'xx'"):
        posterior.predict(KEY, result, xx=X)
    with pytest.raises(ValueError, match="must be int"):
        posterior.predict(KEY, result, county_of=X)
    with pytest.raises(IndexError):
        posterior.predict(KEY, result, x=[0.0, 1.0], county_of=[0, 3])


def test_every_kind_of_support_has_its_prior(expect):
    with pm.Model() as model:
        pm.Beta("p", 2, 6)
        pm.Uniform("below", 0, pm.Uniform("top", 1, 3))
        pm.TruncatedNormal("half", 0, 1, lower=0)
        pm.Dirichlet("w", [1, 2, 5])
        pm.ZeroSumNormal("zero", shape=3)
        pm.Normal("sorted", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
        pm.Potential("tilt", 2 * pm.Normal("tilted"))
    posterior = mc.from_pymc(model)
    assert posterior.free == {"below", "zero", "sorted"}
    draws = posterior.sample(KEY, init={"top": 2.5}).draws
    means = {"p": 0.25, "below": 1, "half": np.sqrt(2 / np.pi), "w": np.array([1, 2, 5]) / 8}
    for name, mean in (means | {"sorted": np.array([-1, 1]) / np.pi**0.5, "tilted": 2}).items():
        expect(draws[name], mean)
    expect(draws["zero"] ** 2, 2 / 3)


def test_discrete_variables_in_float32(expect):
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=2)
        pm.Normal("y", 2 * z, 1, observed=[1.0, 9.0])
    posterior = mc.from_pymc(model)
    result = posterior.sample(KEY, dtype=np.float32)
    expect(result.draws["p"], 2 / 3), expect(result.draws["z"][..., 0], 2 / 3)
    tree = posterior.to_arviz(KEY, result)
    assert tree.log_likelihood["y"].dtype == tree.posterior_predictive["y"].dtype == np.float32


def test_what_cannot_be_done_is_said():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), observed=Y)
    with pytest.warns(UserWarning, match="prior is left out"):
        assert "prior" not in mc.from_pymc(model).to_arviz(KEY)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=pm.Minibatch(Y, batch_size=5), total_size=30)
    with pytest.raises(ValueError, match="Minibatch"):
        mc.from_pymc(model)
    with pytest.raises(TypeError, match=r"pymc.Model"):
        mc.from_pymc(lambda: None)
