"""After the fit: functions of the draws, ArviZ's checks, predictions, and batches of runs."""

import pickle
import tracemalloc

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as nd
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpyro.contrib.control_flow import scan
from scipy import stats

import jaxmcmc as mc
from jaxmcmc.results.axes import Axes

pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")

KEY = jax.random.key(0)
X = np.linspace(-1, 1, 30)
DESIGN = np.c_[np.ones(30), X]
Y = np.random.default_rng(0).normal(1 + 2 * X)
DATA = {"design": DESIGN, "y": Y}


def pointwise(p, data):
    return {"y": norm.logpdf(data["y"], data["design"] @ p["beta"])}


def regression(p, data):
    return pointwise(p, data)["y"].sum() + norm.logpdf(p["beta"], 0, 3).sum()


def exact_loo():
    precision = np.linalg.inv(9 * DESIGN @ DESIGN.T + np.eye(30))
    variances = 1 / np.diag(precision)
    return stats.norm.logpdf(precision @ Y * variances, 0, np.sqrt(variances))


@pytest.fixture(scope="module")
def fit():
    return mc.sample(KEY, regression, {"beta": np.zeros(2)}, data=DATA)


def test_apply_is_the_function_of_each_draw_in_the_runs_precision(fit):
    expected = stats.norm.logpdf(Y, fit.draws["beta"] @ DESIGN.T)
    np.testing.assert_allclose(fit.apply(pointwise, data=DATA)["y"], expected, rtol=1e-12)
    single = jax.tree.map(lambda x: x.astype("f4") if x.dtype == "f8" else x, fit)
    assert single.apply(pointwise, data=DATA)["y"].dtype == np.float32
    traced = jax.jit(lambda result: result.apply(pointwise, data=DATA))(single)
    np.testing.assert_allclose(traced["y"], expected, rtol=1e-4)


def test_each_draw_has_a_key_of_its_own(fit, expect):
    def noise(key, p, scale):
        return scale * jax.random.normal(key)

    z = fit.apply(noise, key=KEY, data=2.0)
    assert np.unique(z).size == 4000 and np.array_equal(z, fit.apply(noise, key=KEY, data=2.0))
    expect(z**2, 4)


def test_mistakes_in_an_applied_function(fit):
    with pytest.raises(TypeError, match="fn must take 2 arguments"):
        fit.apply(lambda p: p, key=KEY)
    with pytest.raises(ValueError, match="fn reads index 2"):
        fit.apply(lambda p, group: p["beta"][group], data=[1, 2])
    with pytest.raises(ValueError, match="GiB"):
        fit.apply(lambda p: jnp.zeros(2**31 - 1))


def test_many_pointwise_terms_need_little_more_memory_than_the_output(fit):
    x = np.linspace(0, 1, 10_000)
    tracemalloc.start()
    terms = fit.apply(lambda p, x: p["beta"][0] * x, data=x)
    tree = fit.to_arviz(log_likelihood={"y": terms})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * terms.nbytes and np.shares_memory(tree.log_likelihood["y"].values, terms)
    np.testing.assert_array_equal(terms[..., -1], fit.draws["beta"][..., 0])


def test_arviz_gets_the_exact_leave_one_out_answer_and_compares_and_plots(fit):
    def replicate(key, p):
        return {"y": DESIGN @ p["beta"] + jax.random.normal(key, (30,))}

    tree = fit.to_arviz(
        log_likelihood=fit.apply(pointwise, data=DATA),
        posterior_predictive=fit.apply(replicate, key=KEY),
        observed_data={"y": list(Y)},
        constant_data=pd.DataFrame({"x": X}),
        dims={"y": ["row"], "x": ["row"]},
        coords={"row": np.arange(30) + 100},
    )
    assert tree.constant_data["x"].dims == ("row",) and tree.observed_data["y"].sel(row=101) == Y[1]
    np.testing.assert_allclose(az.loo(tree, pointwise=True).elpd_i, exact_loo(), atol=0.04)
    flat = fit.to_arviz(
        observed_data={"y": Y},
        dims={"y": ["row"]},
        coords={"row": tree.observed_data.row},
        log_likelihood=fit.apply(lambda p: {"y": norm.logpdf(Y, p["beta"][0])}),
    )
    assert az.compare({"flat": flat, "line": tree}).index[0] == "line"
    assert az.plot_ppc_dist(tree, backend="matplotlib").viz["observed_dist"]
    plt.close("all")


def test_mistakes_in_a_group(fit):
    with pytest.raises(ValueError, match=r"log_likelihood\['y'\] has shape \(4000, 30\)"):
        fit.to_arviz(log_likelihood={"y": np.zeros((4000, 30))})
    with pytest.raises(TypeError, match="Did you mean 'log_likelihood'"):
        fit.to_arviz(log_likelihod={})
    with pytest.raises(TypeError, match="from the result itself"):
        fit.to_arviz(posterior={})


def test_a_sampler_without_chains_has_the_same_workflow():
    result = mc.sir(KEY, norm.logpdf, mc.dist.Normal(0, 2), proposals=5000, draws=200)
    tree = result.to_arviz(log_likelihood={"y": result.apply(lambda x: x * jnp.ones(3))})
    np.testing.assert_array_equal(tree.log_likelihood["y"][0, :, 2], result.draws)
    assert "<table" in result._repr_html_()


def test_a_summary_of_chosen_names(fit):
    whole, chosen = fit.summary(), fit.summary(["beta[1]", "beta"])
    assert list(chosen) == ["beta[1]", "beta[0]"] and chosen["beta[0]"] == whole["beta[0]"]
    assert list(one := fit.summary("beta[1]")) == ["beta[1]"] and "beta[0]" not in one
    with pytest.raises(ValueError, match="no variable 'bta'"):
        fit.summary("bta")


def test_labels_stay_text_in_tables_plots_and_files(fit, tmp_path):
    labels = ["<i>$a$</i>", "St. Louis, [MN]"]
    fit.replace(axes=Axes.of({"beta": ["term"]}, {"term": labels})).save(tmp_path / "fit.mcmc")
    result = mc.load(tmp_path / "fit.mcmc")
    summary = result.summary()
    assert list(summary) == [f"beta[{label}]" for label in labels]
    assert summary[f"beta[{labels[1]}]"] == summary["beta[1]"] == fit.summary()["beta[1]"]
    assert "&lt;i&gt;" in result._repr_html_() and "<i>" not in result._repr_html_()
    [panel] = mc.plots.density(result, names=f"beta[{labels[0]}]").axes
    assert labels[0] in panel.get_title() + panel.get_title("left")
    plt.close("all")


def test_a_batch_of_runs(fit, tmp_path):
    stuck = fit.replace(draws={"beta": fit.draws["beta"] + np.arange(4)[:, None, None]})
    batch = jax.tree.map(lambda *runs: np.stack(runs), fit, stuck, fit)
    batch.save(tmp_path / "batch.mcmc")
    for each in batch, mc.load(tmp_path / "batch.mcmc"):
        assert {problem.run for problem in each.problems} == {1}
        summary = each.summary()
        assert summary["beta"]["mean"].shape == (3, 2) and len(summary) == 6
        assert summary["Run 2: beta[1]"] == pytest.approx(fit.summary()["beta[1]"])
        assert list(summary["beta[0]"]["rhat"] > 1.1) == [False, True, False]
        tree = each.to_arviz(
            log_likelihood=each.apply(pointwise, data=DATA), observed_data={"y": Y}
        )
        assert tree.log_likelihood["y"].dims == ("run", "chain", "draw", "y_dim_0")
        assert az.loo(tree.sel(run=2)).elpd == pytest.approx(exact_loo().sum(), abs=0.2)
    assert "Run 1: Poor mixing" in batch._repr_html_()
    assert pickle.loads(pickle.dumps(batch.problems[0])).run == 1
    assert jax.tree.map(lambda x: x[None], batch).problems[0].run == (0, 1)
    assert jax.tree.map(lambda x: x[1], batch).problems[0].run is None


def line(x, y=None):
    with numpyro.plate("term", 2):
        beta = numpyro.sample("beta", nd.Normal(0, 3))
    mean = numpyro.deterministic("mean", beta[0] + beta[1] * x)
    numpyro.factor("nothing", 0.0)
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", nd.Normal(mean), obs=y)


def with_draws(fit, **draws):
    return fit.replace(draws=draws, derived=True)


def test_a_numpyro_model_fills_every_group_and_names_every_dimension(fit, expect):
    posterior, beta = mc.from_numpyro(line, X, Y), fit.draws["beta"]
    tree = posterior.to_arviz(KEY, with_draws(fit, beta=beta, mean=beta @ DESIGN.T))
    for group in "log_likelihood", "posterior_predictive", "prior_predictive":
        assert {x.name: (x.dims[2:], x.dtype) for x in tree[group].values()} == {
            "y": (("row",), "f8")
        }
    assert tree.posterior["mean"].dims == tree.prior["mean"].dims == ("chain", "draw", "row")
    np.testing.assert_array_equal(tree.observed_data["y"], Y)
    np.testing.assert_allclose(az.loo(tree, pointwise=True).elpd_i, exact_loo(), atol=0.04)
    expect((tree.posterior_predictive["y"] - tree.posterior["mean"]) ** 2, 1)
    expect(tree.prior["beta"] ** 2, 9)
    assert set(posterior.to_arviz(KEY)) == {"prior", "prior_predictive", "observed_data"}


def test_predictions_for_new_arguments(fit, expect):
    posterior, x = mc.from_numpyro(line, X, Y), np.array([0.0, 5.0, 9.0])
    [(name, y)] = posterior.predict(KEY, fit, x).items()
    assert name == "y" and y.shape == (4, 1000, 3)
    expect((y - fit.draws["beta"] @ [np.ones(3), x]) ** 2, 1)
    with pytest.raises(ValueError, match="no draws of 'beta'"):
        posterior.predict(KEY, with_draws(fit, other=y), x)


def test_an_observed_site_with_no_plate_is_drawn_whole_and_new_groups_are_checked(fit):
    def model(group, y, groups=2):
        beta = numpyro.sample("beta", nd.Normal(0, 3).expand([groups]))
        numpyro.sample("y", nd.Normal(beta[group].sum()), obs=y)

    posterior = mc.from_numpyro(model, np.array([0]), Y)
    y = posterior.predict(KEY, fit)["y"]
    assert y.shape == (4, 1000, 30) and y[0, 0].std() > 0.5
    with pytest.raises(ValueError, match="reads index 2"):
        posterior.predict(KEY, fit, np.array([2]), None)
    with pytest.raises(ValueError, match=r"'beta' was fitted with shape \(2,\)"):
        posterior.predict(KEY, fit, np.array([2]), None, groups=3)


@pytest.mark.slow
def test_a_longer_scan_forecasts(fit, expect):
    def walk(length, y=None):
        def step(level, y):
            level = numpyro.sample("beta", nd.Normal(level))
            return level, numpyro.sample("y", nd.Normal(level, 0.5), obs=y)

        scan(step, 0.0, y, length)

    y = mc.from_numpyro(walk, 2, Y[:2]).predict(KEY, fit, 4)["y"]
    expect((y - fit.draws["beta"][..., [0, 1, 1, 1]]) ** 2, [0.25, 0.25, 1.25, 2.25])


@pytest.mark.parametrize(("size", "concentration"), [(2, 0.6), (4, 2.5)])
def test_lkj(size, concentration, x64, expect):
    lkj = mc.dist.LKJCholesky(size, concentration)
    roots = lkj.sample(KEY, (1, 4000, size, size))
    correlations = (roots @ roots.mT)[..., *np.tril_indices(size, -1)]
    expect(correlations, 0), expect(correlations**2, 1 / (2 * concentration + size - 1))
    theirs = nd.LKJCholesky(size, concentration).log_prob(roots[0, :5])
    np.testing.assert_allclose(lkj.log_prob(roots[0, :5]), theirs, rtol=1e-9)
    assert lkj.log_prob(2 * roots[0, 0]) == -np.inf
    with pytest.raises(ValueError, match="positive"):
        mc.dist.LKJCholesky(size, 0)
