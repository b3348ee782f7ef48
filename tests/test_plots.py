import io
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import stats

from jaxmcmc import Result, State, plots
from jaxmcmc.results.base import Saved
from jaxmcmc.results.particles import Particles

matplotlib.use("agg")

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Glyph")

PLOTS = [plots.trace, plots.density, plots.autocorrelation, plots.rank, plots.pairs]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def chains(draws, warmup_draws=None, **stats):
    return Result(draws, stats, State(None, None, None, np.ones(1, bool)), None, warmup_draws)


def titles(figure):
    return [ax.get_title() for ax in figure.axes if ax.get_title()]


def line(figure, label):
    (found,) = [line for ax in figure.axes for line in ax.lines if line.get_label() == label]
    return found.get_xydata().T


def render(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure


def test_importing_does_not_load_matplotlib():
    code = "import sys, jaxmcmc, jaxmcmc.plots; print('matplotlib' in sys.modules)"
    root = Path(__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b"False"


@pytest.mark.slow
@pytest.mark.parametrize("plot", PLOTS)
@pytest.mark.parametrize("count", [2, 20])
def test_degenerate_variables_and_odd_names_get_their_panels(plot, count):
    x = normal(count, 50)
    draws = {"$\\a_b$": jnp.asarray(x), "_c": 0 * x, "inf": np.inf * x, "nan": np.nan * x}
    figure = render(plot(chains(draws | {"평균": x > 0})))
    empty = [f"{name}  (no finite draws)" for name in ("inf", "nan")]
    assert titles(figure) == ["$\\a_b$", "_c  (constant)", *empty, "평균"]


@pytest.mark.parametrize("plot", PLOTS)
def test_a_single_draw(plot):
    assert titles(render(plot(chains(np.ones((1, 1)))))) == ["x  (constant)"]


@pytest.mark.parametrize("plot", PLOTS)
@pytest.mark.parametrize("shape", [(1000, 100, 2), (1, 200_000, 2)])
def test_large_runs_draw_a_bounded_number_of_points(plot, shape):
    figure = render(plot(chains(normal(*shape))))
    for ax in figure.axes:
        assert len(ax.lines) <= 3
        paths = [line.get_path() for line in ax.lines]
        paths += [path for collection in ax.collections for path in collection.get_paths()]
        assert sum(len(path.vertices) for path in paths) < 20_000


@pytest.mark.parametrize("plot", [plots.trace, plots.density, plots.autocorrelation, plots.pairs])
def test_results_without_chains(plot):
    result = Particles(
        {"b": normal(100, 2)}, None, saved=Saved({"figures": {"log_evidence": 0}}, (), "", ())
    )
    assert titles(plot(result)) == ["b[0]", "b[1]"]


def test_choosing_variables():
    result = chains({"beta": normal(2, 20, 30), "sigma": normal(2, 20)})
    figure = plots.trace(result)
    assert titles(figure) == [f"beta[{i}]" for i in range(11)] + ["sigma"]
    assert figure.get_suptitle().startswith("12 of 31 variables")
    figure = plots.trace(result, ["sigma", "beta[20]"])
    assert (titles(figure), figure.get_suptitle()) == (["sigma", "beta[20]"], "")
    assert_allclose(figure.axes[1].lines[1].get_ydata(), result.draws["beta"][1, :, 20])
    assert titles(plots.rank(result, "beta", max_variables=2)) == ["beta[0]", "beta[1]"]


def test_trace_puts_the_warmup_first():
    x = normal(2, 30)
    figure = plots.trace(chains(x[:, 10:], x[:, :10]), warmup=True)
    assert_allclose(line(figure, "chain 1"), [np.arange(-10, 20), x[1]])


def test_a_long_trace_keeps_a_single_outlier():
    x = normal(1, 100_000)
    x[0, 54_321] = 100
    assert plots.trace(chains(x)).axes[0].get_ylim()[1] > 100


def test_one_stuck_chain_among_many_shows():
    x = normal(500, 200)
    x[123] = 5
    assert_allclose(line(plots.trace(chains(x)), "highest mean")[1], 5)
    assert plots.rank(chains(x)).axes[0].images[0].get_array()[-1, -1] == pytest.approx(20)
    assert titles(plots.autocorrelation(chains(x))) == ["x  (1 of 500 chains constant)"]


def test_divergences_are_marked():
    x = normal(2, 50, 2)
    diverging = np.zeros((2, 50), bool)
    diverging[1, [7, 30]] = True
    result = chains(x, diverging=diverging)
    assert_allclose(line(plots.trace(result, "x[0]"), "divergence")[0], [7, 30])
    assert_allclose(line(plots.pairs(result), "divergence").T, x[1, [7, 30]])


def test_ranks_of_discrete_draws_are_flat():
    figure = plots.rank(chains(np.tile([0, 1, 1, 2], (3, 25))))
    for histogram in figure.axes[0].patches:
        heights = histogram.get_data().values
        assert_allclose(heights, heights[0])


def test_autocorrelation_is_drawn_to_max_lag():
    x = np.tile([1.0, -1.0], (2, 50))
    lags, values = line(plots.autocorrelation(chains(x), max_lag=3), "chain 0")
    assert_allclose([lags, values], [[0, 1, 2, 3], [1, -0.99, 0.98, -0.97]])


@pytest.mark.parametrize(
    ("law", "logdensity", "options"),
    [
        (stats.norm(1e6, 0.01), lambda x: 5000 - (x - 1e6) ** 2 / 2e-4, {}),
        (stats.gamma(3), lambda x: 2 * jnp.log(x) - x, {}),
        (stats.cauchy(), lambda x: -jnp.log1p(x**2), {}),
        (stats.halfnorm(), lambda x: -(x**2) / 2, {"support": (0, np.inf)}),
        (stats.expon(), lambda x: -x, {}),
        (stats.uniform(), lambda x: 0.0, {}),
        (stats.norm(2), lambda x, data: -((x - data) ** 2).sum() / 4, {"data": np.array([1, 3.0])}),
    ],
)
def test_the_curve_and_the_bars_are_the_true_density(law, logdensity, options):
    figure = plots.density(chains(law.rvs((4, 5000), random_state=0)), logdensity, **options)
    points, heights = line(figure, "target")
    assert_allclose(heights, law.pdf(points), rtol=0.005)
    bars, edges, _ = figure.axes[0].patches[0].get_data()
    assert_allclose(bars * np.diff(edges), np.diff(law.cdf(edges)), atol=0.01)
    assert np.ptp(figure.axes[0].get_xlim()) < 10 * np.ptp(law.interval(0.9))


def test_a_missed_mode_is_in_the_picture():
    def two_modes(position):
        x = position["a"][0]
        return jnp.logaddexp(jnp.log(0.3) - (x + 50) ** 2 / 2, jnp.log(0.7) - (x - 50) ** 2 / 2)

    figure = plots.density(chains({"a": normal(4, 500, 1) - 50}), two_modes)
    points, heights = line(figure, "target")
    assert heights[points < 0].max() == pytest.approx(0.3 * stats.norm.pdf(0), rel=0.01)
    assert figure.axes[0].get_xlim()[1] > 50


def test_integers_get_a_bar_each_and_marginals_go_by_name():
    k = np.random.default_rng(0).poisson(4, (2, 500))
    marginals = {"k": lambda k: k * jnp.log(4) - gammaln(k + 1)}
    figure = plots.density(chains({"k": k, "x": normal(2, 500)}), marginals)
    bars = [bar.get_height() for bar in figure.axes[0].patches]
    assert_allclose(bars, np.bincount(k.ravel()) / k.size)
    points, heights = line(figure, "target")
    assert_allclose(heights, stats.poisson(4).pmf(points))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: plots.trace(r, "bta"), ValueError, "'bta'.*'beta'"),
        (lambda r: plots.pairs(r, "beta[2]"), ValueError, r"shape \(2,\)"),
        (lambda r: plots.trace(r, []), ValueError, "no variables"),
        (lambda r: plots.trace(r, warmup=True), ValueError, "keep_warmup"),
        (lambda r: plots.trace(r.draws), TypeError, "result of a sampler"),
        (lambda r: plots.rank(r, max_variables=0), ValueError, "max_variables"),
        (lambda r: plots.density(r, jnp.sum), ValueError, "marginal"),
        (lambda r: plots.density(r, "beta"), TypeError, "names="),
        (lambda r: plots.density(r, {"bta": jnp.sum}), ValueError, "no variable 'bta'"),
        (lambda r: plots.density(r, {"beta[0]": lambda x: x * jnp.ones(2)}), ValueError, "scalar"),
        (lambda r: plots.density(r, {"beta[0]": lambda x: x * jnp.nan}), ValueError, "not finite"),
        (lambda r: plots.density(r, support=(1, 0)), ValueError, "support"),
    ],
)
def test_bad_input_leaves_no_figure_open(call, error, message):
    with pytest.raises(error, match=message):
        call(chains({"beta": normal(2, 20, 2)}))
    assert not plt.get_fignums()


@pytest.mark.parametrize("block", ["", "outer.inner."])
def test_divergences_and_the_depth_limit_are_marked_in_any_block(block):
    x, step = normal(2, 50, 2), np.broadcast_to(np.arange(50), (2, 50))
    stats = {f"{block}diverging": step == 7, f"{block}reached_max_treedepth": step == 30}
    result = chains(x, **stats, **{"other.diverging": step < 0})
    for label, at in ("divergence", 7), ("depth limit", 30):
        assert line(plots.trace(result, "x[0]"), label)[0] == [at]
        assert_allclose(line(plots.pairs(result), label).T, x[:, at])
