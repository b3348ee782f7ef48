"""Densities in NumPy and SciPy, and the kernel that they get by default."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxmcmc as mc
from jaxmcmc.kernels.student_mixture import StudentMixture

pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")

KEY = jax.random.key(0)
START, POSITIVE = {"mu": np.zeros(2), "rate": 1.0}, {"rate": mc.constraints.positive}
WALK = mc.RandomWalk(scale=1.5)


def test_scipy_with_a_constraint_and_a_data_frame(expect):

    def logdensity(p, data):
        assert p["mu"].dtype == data["y"].dtype == np.float64 and data["label"][0] == "a"
        rate = special.xlogy(2, p["rate"]) - p["rate"]
        return rate - np.sum((p["mu"] - data["y"]) ** 2) * 1e6 / 2

    data = pd.DataFrame({"y": [1e8 + 0.25, -3], "label": ["a", "b"]})
    result = mc.sample(KEY, mc.blackbox(logdensity), START, data=data, constraints=POSITIVE)
    expect(result.draws["rate"], 3), expect((result.draws["mu"] - data["y"].values) ** 2, 1e-6)
    assert result.method.startswith("CrankNicolson")


def test_the_host_is_called_once_for_all_chains_and_new_data_compile_nothing(compiling, expect):
    shapes = []

    def logdensity(x, mean):
        shapes.append(x.shape)
        x -= mean  # it may write into its argument
        return -(x**2).sum(axis=1) / 2

    density = mc.blackbox(logdensity, vectorized=True)
    options = {"chains": 6, "draws": 3000, "warmup": 0, "dtype": np.float32}
    first = mc.sample(KEY, density, np.zeros(2), WALK, data=0.0, **options)
    assert set(shapes) == {(6, 2)} and 3000 < len(shapes) < 3010
    native = mc.sample(KEY, lambda x: -x @ x / 2, np.zeros(2), WALK, **options)
    np.testing.assert_allclose(first.draws[:, :100], native.draws[:, :100], atol=1e-4)
    with compiling() as done:
        expect(mc.sample(KEY, density, np.zeros(2), WALK, data=2.0, **options).draws, 2)
    assert not done


@pytest.mark.slow
def test_a_gradient_gives_the_usual_default_and_a_jax_prior_can_be_added(expect):
    likelihood = mc.blackbox(
        lambda mu, y: stats.norm.logpdf(y, mu).sum(), gradient=lambda mu, y: y - mu
    )

    def logdensity(p, y):
        return likelihood(p["mu"], y) - p["mu"] @ p["mu"] / 2 - p["rate"]

    result = mc.sample(KEY, logdensity, START, data=[2.0, -4], constraints=POSITIVE, draws=400)
    expect(result.draws["mu"], [1, -2]), expect(result.draws["rate"], 1)
    assert result.method.startswith("Auto") and result.stats["n_steps"].mean() < 15


@pytest.mark.slow
def test_an_integer_beside_a_real(expect):
    density = mc.blackbox(lambda p: -((p["x"] - p["k"]) ** 2) / 2)
    whole = {"k": mc.constraints.integer(0, 2)}
    expect(mc.sample(KEY, density, {"x": 0.0, "k": 0}, constraints=whole).draws["x"], 1)


def test_it_is_a_jax_function():
    f = mc.blackbox(lambda x, c: c * np.sum(x**2), gradient=lambda x, c: 2 * c * x)
    x, c = jnp.arange(6.0).reshape(3, 2), jnp.array([1.0, 2, 3])
    values, slopes = jax.vmap(jax.value_and_grad(f))(x, c)
    np.testing.assert_allclose(values, c * (x**2).sum(axis=1))
    np.testing.assert_allclose(slopes, 2 * c[:, None] * x)
    np.testing.assert_allclose(jax.vmap(f, (0, None))(x.at[1].set(np.nan), 1.0), [1, -np.inf, 41])
    with pytest.raises(TypeError, match="first argument"):
        jax.grad(f, 1)(x[0], 1.0)


class SolverError(Exception):
    pass


@dataclasses.dataclass  # and so unhashable
class Fragile:
    limit: float = np.inf

    def __call__(self, x):
        if abs(x) > self.limit:
            self.culprit = float(x)
            raise SolverError("it did not converge")
        return -(x**2) / 2


def test_the_functions_own_error_names_the_position_and_a_checkpoint_survives(tmp_path):
    function = Fragile()
    arguments, path = (KEY, mc.blackbox(function), 0.0, WALK), tmp_path / "run.mcmc"
    whole = mc.sample(*arguments, draws=5000, warmup=0)
    mc.sample(*arguments, draws=1000, warmup=0, checkpoint=path)
    function.limit = 4.0
    with pytest.raises(SolverError, match="did not converge") as caught:
        mc.sample(*arguments, draws=5000, warmup=0, checkpoint=path)
    assert repr(function.culprit) in caught.value.__notes__[0]
    assert "__call__" in [entry.name for entry in caught.traceback]
    mended = mc.blackbox(lambda x: -(x**2) / 2)
    resumed = mc.sample(KEY, mended, 0.0, WALK, draws=5000, warmup=0, checkpoint=path)
    np.testing.assert_array_equal(resumed.draws, whole.draws)


def test_ctrl_c_inside_the_function_returns_the_draws():
    calls = iter(range(10**6))

    def logdensity(x):
        if next(calls) == 30_000:
            raise KeyboardInterrupt
        return -(x**2) / 2

    with pytest.warns(mc.SamplingWarning, match="interrupted"):
        result = mc.sample(KEY, mc.blackbox(logdensity), 0.0, WALK, draws=10**5, warmup=0)
    assert result.interrupted and 0 < result.draws.shape[1] < 7500


def test_mistakes():
    with pytest.raises(TypeError, match=r"mc.blackbox\(logdensity\)"):
        mc.sample(KEY, stats.norm.logpdf, 0.0)
    with pytest.raises(ValueError, match=r"must return the shape \(\), but returned \(2,\)"):
        mc.sample(KEY, mc.blackbox(stats.norm.logpdf), np.zeros(2), WALK)
    with pytest.raises(TypeError, match="real numbers; got None"):
        mc.run(KEY, mc.blackbox(lambda x: None), 0.0, WALK)
    with pytest.raises(TypeError, match="needs the gradient"):
        mc.sample(KEY, mc.blackbox(np.sum), 0.0, mc.NUTS())


def banana(x):
    return -(x[0] ** 2) / 2 - 2 * (x[1] - x[0] ** 2 / 2) ** 2


def exact_banana(key):
    z = jax.random.normal(key, (2,))
    return jnp.stack([z[0], z[0] ** 2 / 2 + z[1] / 2])


@pytest.mark.slow
def test_crank_nicolson_is_exact_and_a_wrong_hastings_term_is_caught(monkeypatch):
    def report():
        kernel = mc.CrankNicolson()
        return mc.testing.invariance(KEY, banana, exact_banana, kernel, tuned=state, chains=20_000)

    def without_weights(self, x):
        z, terms = whiten(self, x)
        return z, terms - self.log_weights

    state, whiten = (
        mc.sample(KEY, banana, np.zeros(2), mc.CrankNicolson()).state,
        StudentMixture.whiten,
    )
    assert report()
    monkeypatch.setattr(StudentMixture, "whiten", without_weights)
    jax.clear_caches()
    assert not report()
    jax.clear_caches()
