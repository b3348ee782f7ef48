import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxmcmc as mc

pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module


def assert_mean(draws, expected):
    assert abs(np.mean(draws) - expected) < 4 * mc.diagnostics.mcse(np.atleast_2d(draws))


@pytest.mark.slow
def test_mixture(example, tmp_path, capsys):
    mixture = example("mixture")
    assert mixture.exact() == pytest.approx((6.927155, 15.103961, 0.414379, 1.342991), abs=1e-6)
    results = mixture.main(["--draws", "5000", "--plots", str(tmp_path)])
    for name in "steps of sd 5", "tuned steps", "rejection", "SIR":
        assert not results[name].problems
        assert_mean(results[name].draws, 6.927155)
    assert results["steps of sd 0.1"].problems[0].kind == "rhat"
    assert results["free walk"].problems[0].kind == "improper"
    assert results["steps of sd 5"].acceptance_rate.mean() == pytest.approx(0.501139, abs=0.02)
    assert "6.927" in capsys.readouterr().out
    pictures = [plt.imread(path) for path in tmp_path.glob("*.png")]
    assert len(pictures) == 9 and all(picture.std() > 0 for picture in pictures)


def test_normal_by_gibbs(example, tmp_path):
    normal = example("normal_gibbs")
    result, data = normal.main(["--plots", str(tmp_path)])
    assert data["n"] == 10_000 and result.draws["mu"].shape == (4, 5000)
    for name, (mean, sd) in normal.exact(data).items():
        assert_mean(result.draws[name], mean)
        assert_mean((result.draws[name] - mean) ** 2, sd**2)
    assert len(list(tmp_path.glob("*.png"))) == 4

    five = normal.statistics(np.array([4.1, 1.9, 3.3, 2.2, 5.0]))
    assert normal.exact(five)["mu"] == pytest.approx((2.6904, 0.7085), abs=1e-4)
    assert_mean(np.log(normal.fit(five, 10_000).draws["sigma2"]), 0.6790)


def test_data_frame(example):
    model = example("data_frame")
    draws = model.fit(model.simulate()).draws
    for name, truth in {"intercept": 0.3, "slopes": list(model.SLOPES.values())}.items():
        mean, sd = draws[name].mean(axis=(0, 1)), draws[name].std(axis=(0, 1))
        assert np.all(abs(mean - truth) < 3.5 * sd) and np.all(sd < 0.15)


@pytest.mark.slow
def test_many_datasets(example):
    results, counts = example("many_datasets").main(datasets=10)
    assert not results.problems
    for draws, own in zip(results.draws, counts):
        assert_mean(draws, (2 + own.sum()) / 21)
        assert draws.std() == pytest.approx(np.sqrt(2 + own.sum()) / 21, rel=0.1)


@pytest.mark.slow
def test_own_loop(example):
    mean, variance, accepted = example("own_loop").main()
    # Four standard errors, with an ESS of a tenth of the steps.
    assert mean == pytest.approx(6.927155, abs=0.13)
    assert variance == pytest.approx(15.103961, abs=0.5)
    assert 0.1 < accepted < 0.6


def test_own_kernel(example):
    result = example("own_kernel").main()
    assert_mean(result.draws["mu"], 1)
    assert_mean(result.draws["rate"], 2)
    assert_mean((result.draws["rate"] - 2) ** 2, 0.01)
    assert result.acceptance_rate.mean() == pytest.approx(0.3, abs=0.06)


@pytest.mark.slow
def test_microcanonical(example, expect):
    model = example("microcanonical")
    result = model.main()
    steps = np.diff(result.draws, prepend=0) / np.geomspace(100, 0.01, 10)
    expect(steps, 0), expect(steps**2, 1)
    assert result.method.startswith("Microcanonical: a dense metric")
    assert result.stats["n_steps"].mean() < 10 and 0.7 < result.acceptance_rate.mean() < 0.95

    def gamma(key):
        return jax.random.gamma(key, 3.0, (3,))

    assert mc.testing.invariance(
        jax.random.key(0),
        lambda x: jnp.sum(2 * jnp.log(x) - x),
        gamma,
        model.Microcanonical(step_size=0.6),
        constraints=mc.constraints.positive,
        chains=20_000,
    )


@pytest.mark.slow
def test_radon(example, tmp_path):
    radon = example("radon")
    trees, comparison, predicted = radon.main(tmp_path)
    assert list(comparison.index) == ["partial", "complete"]
    assert trees["partial"].posterior["level"].dims == ("chain", "draw", "county")
    floor = trees["partial"].posterior["floor"]
    assert abs(floor.mean() - radon.FLOOR) < 3.5 * floor.std()
    assert_mean(predicted[..., 1] - predicted[..., 0] - floor.values, 0)
    assert len(list(tmp_path.glob("*.png"))) == 2


@pytest.mark.slow
def test_an_ode_whose_failed_solves_reject_or_explain(example, expect):
    ode = example("ode")
    result = ode.main()
    grid = np.linspace(0.5, 1.2, 2001)
    curves = 1 / (1 + 19 * np.exp(-grid[:, None] * ode.TIMES))
    weights = np.exp(-(((ode.Y - curves) / 0.05) ** 2).sum(axis=1) / 2 - grid)
    expect(result.draws, grid @ weights / weights.sum())
    with jax.enable_x64(True):
        assert ode.logdensity(1e6, ode.Y) == -np.inf
    with pytest.raises(Exception, match="maximum number of solver steps") as caught:
        mc.sample(jax.random.key(0), lambda r: ode.solve(r, True).ys.sum(), 1e6, mc.RandomWalk(1))
    assert "throw=False" in caught.value.__notes__[-1]


@pytest.mark.slow
def test_monte_carlo_em(example):
    em = example("monte_carlo_em")
    mean, sd = em.main()
    # Each observation is normal with variance sd² + 1, so the maximum is known.
    assert mean == pytest.approx(em.Y.mean(), abs=0.03)
    assert sd == pytest.approx(np.sqrt(em.Y.var() - 1), abs=0.03)
