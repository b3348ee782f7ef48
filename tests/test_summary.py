import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose

from jaxmcmc import diagnostics
from jaxmcmc.results.summary import summarize

pytestmark = pytest.mark.filterwarnings("error")

COLUMNS = ["mean", "sd", "5%", "50%", "95%", "mcse", "ess_bulk", "ess_tail", "rhat"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def printed(summary, row=1):
    return dict(zip(COLUMNS, str(summary).splitlines()[row].split()[1:]))


@pytest.mark.parametrize("draws", [100, 101])
def test_values(draws):
    x = np.exp(normal(4, draws, 2, 3))
    pooled = x.reshape(-1, 2, 3)
    expected = [pooled.mean(0), pooled.std(0, ddof=1), *np.quantile(pooled, [0.05, 0.5, 0.95], 0)]
    expected += [diagnostics.mcse(x), diagnostics.ess(x), diagnostics.ess(x, "tail")]
    found = summarize({"w": x})["w"]
    assert list(found) == COLUMNS
    assert_allclose(list(found.values()), [*expected, diagnostics.rhat(x)], rtol=1e-12)


def test_rows_by_name():
    w = normal(2, 50, 2, 3)
    summary = summarize({"layer": {"w": w}, "mu": jnp.asarray(w[..., 0, 0]), "none": w[..., :0]})
    assert list(summary)[-2:] == ["layer.w[1, 2]", "mu"]
    assert len(summary) == 7
    assert isinstance(summary["mu"]["mean"], float)
    assert summary["layer.w[1, 2]"] == summary["layer.w[1,2]"]
    assert summary["layer.w[1, 2]"]["mean"] == pytest.approx(w[..., 1, 2].mean())
    assert_allclose(summary["layer.w[1]"]["mean"], w[:, :, 1].mean((0, 1)))
    assert "mu" in summary and "nu" not in summary
    with pytest.raises(KeyError, match=r"nearest names are \['layer.w'"):
        summary["layer.v"]
    with pytest.raises(KeyError, match=r"shape \(2, 3\)"):
        summary["layer.w[2, 0]"]
    assert list(summarize(w[..., 0, 0])) == ["x"]


def test_pandas_accepts_the_dict():
    summary = summarize({"b": normal(2, 50, 2)})
    frame = pandas.DataFrame(summary.to_dict())
    assert (list(frame.index), list(frame.columns)) == (["b[0]", "b[1]"], COLUMNS)
    assert frame.loc["b[1]", "sd"] == summary["b"]["sd"][1]


@pytest.mark.parametrize("size", [2, 1001])
def test_without_chains(size):
    x = normal(size, 2)
    summary = summarize(x, chains=False)
    expected = [x.mean(0), x.std(0, ddof=1), *np.quantile(x, [0.05, 0.5, 0.95], 0)]
    assert_allclose(list(summary["x"].values()), expected)
    assert str(summary).split()[:6] == [*COLUMNS[:5], "x[0]"]


@pytest.mark.parametrize("offset", [0, 1e3, -1e8])
@pytest.mark.parametrize("scale", [1e-200, 1e-25, 1e-5, 0.01, 1, 1e4, 1e9, 1e200])
def test_printed_digits_resolve_the_spread(offset, scale):
    summary = summarize(scale * (offset + normal(4, 100)))
    assert summary["x"]["sd"] == pytest.approx(scale, rel=0.1, abs=0)
    for column, text in list(printed(summary).items())[:6]:
        assert abs(float(text) - summary["x"][column]) < 0.01 * scale
        assert len(text) <= 19


def test_degenerate_variables_keep_their_rows():
    x = normal(4, 100)
    summary = summarize({"a": x, "b": 0 * x + 0.1, "c": np.nan * x, "d": np.inf * x, "e": x > 0})
    assert printed(summary, 1) == printed(summarize(x))
    assert " ".join(printed(summary, 2).values()) == "0.1 0 0.1 0.1 0.1 nan 0 0 inf"
    assert set(printed(summary, 3).values()) == set(printed(summary, 4).values()) == {"nan"}
    assert summary["e"]["mean"] == pytest.approx((x > 0).mean())


@pytest.mark.parametrize("shape", [(1, 1), (4, 3)])
def test_too_few_draws_leave_the_estimates(shape):
    x = normal(*shape)
    row = printed(summarize(x))
    assert float(row["mean"]) == pytest.approx(x.mean(), abs=0.01)
    assert [row[column] for column in COLUMNS[5:]] == ["nan"] * 4


def test_wide_characters_stay_aligned():
    x = normal(4, 100)
    text = repr(summarize({"평균": x, "$a_b": x}))
    assert "$a_b" in text and "평균" in text
    assert len({len(line) for line in text.replace("평균", "four").splitlines()}) == 1


def test_html_escapes_names():
    page = summarize({"<b>&": normal(4, 100, 2)})._repr_html_()
    assert "&lt;b&gt;&amp;[1]" in page and "<b>" not in page
    assert page.count("<tr>") == 3


def test_long_tables_keep_the_worst_rows_and_every_leaf():
    x = normal(4, 100, 500)
    x[0, :, 250] += 3
    x[0, 0, 400] = np.nan
    summary = summarize({"beta": x, "sigma": normal(4, 100)})
    for text in str(summary), summary._repr_html_():
        assert all(name in text for name in ("beta[0]", "beta[250]", "beta[400]", "sigma"))
        assert "40 of 501 rows" in text
    assert len(summary.to_string().splitlines()) == 502


def test_bad_input():
    with pytest.raises(ValueError, match=r"'mu' must be shaped \(chain, draw"):
        summarize({"mu": normal(10)})
    with pytest.raises(ValueError, match="no draws"):
        summarize({})
    with pytest.raises(TypeError, match="real numbers"):
        summarize({"mu": "text"})
