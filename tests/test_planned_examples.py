import numpy as np
import pytest
from scipy.special import gammaln, softmax
from test_examples import example  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")


def assert_covers(draws, truth):
    assert np.all(abs(draws.mean(axis=(0, 1)) - truth) < 3.5 * draws.std(axis=(0, 1)))


def test_normal(example, expect, capsys):
    result = example("normal_planned").fit([4.1, 1.9, 3.3, 2.2, 5.0])
    assert "Conjugate(InverseGamma)" in capsys.readouterr().out
    expect(result.draws["mu"], 2.6904)
    expect((result.draws["mu"] - 2.6904) ** 2, 0.7085**2)
    expect(np.log(result.draws["sigma2"]), 0.6790)
    assert np.all(result.acceptance_rate == 1)


@pytest.mark.slow
def test_change_point(example, expect):
    model = example("change_point")
    data = model.simulate()
    years, total = np.arange(1, 100), np.cumsum(data["count"])[:-1]
    sides = (1 + total, 1 + years), (1 + data["count"].sum() - total, 101 - years)
    exact = softmax(sum(gammaln(shape) - shape * np.log(rate) for shape, rate in sides))
    draws = model.fit(data).draws
    expect(draws["change"], exact @ (1900 + years))
    for name, (shape, rate) in zip(("before", "after"), sides):
        expect(draws[name], exact @ (shape / rate))


@pytest.mark.exhaustive
def test_hierarchical_regression(example, capsys):
    model = example("hierarchical_regression")
    draws = model.fit(model.simulate()).draws
    assert "intercepts,mean,slopes  Conjugate(MultivariateNormal)" in capsys.readouterr().out
    for name, truth in {"slopes": model.SLOPES, "mean": 2, "spread": 1, "sigma2": 1}.items():
        assert_covers(draws[name], truth)


def test_mixture(example, capsys):
    model = example("mixture_labels")
    draws = model.fit(model.simulate()).draws
    printed = capsys.readouterr().out
    assert "all at once" in printed and "Auto()  " not in printed
    for name, truth in {"centres": model.CENTRES, "weights": model.WEIGHTS, "sigma2": 1}.items():
        assert_covers(draws[name], truth)
