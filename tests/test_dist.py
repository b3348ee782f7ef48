"""`mc.dist` and the noise beneath it, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

import jaxmcmc as mc
from jaxmcmc import dist
from jaxmcmc.core.random import Stream, seed_of, threefry

KEY = jax.random.key(0)
N = 50_000
UNLIKELY = 1e-4

# Each family is drawn once, with a column for each setting of its parameters.
FAMILIES = {
    "Normal": (stats.norm, [(0, 1), (-3, 1e-3), (1e6, 1e5)]),
    "Uniform": (lambda low, high: stats.uniform(low, high - low), [(0, 1), (-5, 1e6)]),
    "StudentT": (stats.t, [(0.3, 0, 1), (1, 2, 3), (7, -1, 0.1), (61, 0, 1), (1e7, 0, 1)]),
    "Gamma": (
        lambda a, rate: stats.gamma(a, scale=1 / rate),
        [(0.2, 1), (0.999, 1e-8), (1, 2), (3, 1e8), (500, 1), (1e7, 1e3)],
    ),
    "InverseGamma": (
        lambda a, scale: stats.invgamma(a, scale=scale),
        [(0.2, 1), (1, 1e-8), (3, 2), (5001, 1e4)],
    ),
    "Beta": (stats.beta, [(0.5, 0.5), (1, 1), (2, 5), (0.2, 1e3), (1e5, 3e5)]),
    "Bernoulli": (stats.bernoulli, [(0,), (1e-3,), (0.3,), (1,)]),
    "Poisson": (stats.poisson, [(0,), (0.01,), (3,), (9.99,), (10,), (40,), (1e3,), (1e6,)]),
}
log_prob = jax.jit(lambda law, x: law.log_prob(x))


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


def worst_fit(x, reference):
    """The least p-value of a test of each column. Discrete values are spread over their step."""
    u = reference.cdf(x.astype(float))
    if x.dtype.kind == "i":
        u -= np.random.default_rng(0).random(x.shape) * reference.pmf(x)
    return np.min(stats.ks_1samp(u, stats.uniform.cdf, axis=0, method="asymp").pvalue)


@pytest.mark.parametrize("name", FAMILIES)
def test_draws_and_log_prob(name, dtype):
    family, settings = FAMILIES[name]
    parameters = np.array(settings, dtype).astype(float).T
    law, reference = getattr(dist, name)(*parameters), family(*parameters)
    x = np.asarray(law.sample(KEY, (N, len(settings))))
    assert x.dtype.itemsize == np.dtype(dtype).itemsize
    assert worst_fit(x, reference) > UNLIKELY

    x = np.concatenate([x[:100], np.full_like(x[:1], -1)])
    expected = reference.logpmf(x) if law.discrete else reference.logpdf(x.astype(float))
    # The terms of a log density grow with its shape parameters, and so does their rounding.
    size = (
        parameters[: 1 + (name == "Beta")].sum(axis=0) if "Gamma" in name or name == "Beta" else 0
    )
    size = size + (parameters[0] if name == "Poisson" else 0)
    tolerance = max(100 * np.finfo(dtype).eps, 1e-11) * (1 + size)
    if name == "StudentT":
        tolerance = max(4 * tolerance, 1e-8)
    assert np.all(np.isclose(log_prob(law, x), expected, rtol=tolerance, atol=tolerance))


@pytest.mark.parametrize("given", ["covariance", "precision"])
def test_multivariate_normal(given, dtype):
    mean, covariance = np.array([1, -2, 0.0]), np.array([[4, 1.5, 0], [1.5, 1, 0.1], [0, 0.1, 0.5]])
    matrix = covariance if given == "covariance" else np.linalg.inv(covariance)
    law = dist.MultivariateNormal(mean, **{given: matrix})
    x = np.asarray(law.sample(KEY, (N, 3)))
    white = np.linalg.solve(np.linalg.cholesky(covariance), (x - mean).T).T
    assert worst_fit(white, stats.norm) > UNLIKELY
    assert np.abs(np.corrcoef(white.T) - np.eye(3)).max() < 4 / N**0.5
    expected = stats.multivariate_normal(mean, covariance).logpdf(x[:50])
    for found in log_prob(law, x[:50]), jax.jit(law.log_prob)(x[:50]):  # traced, then on the host
        np.testing.assert_allclose(found, expected, rtol=100 * np.finfo(dtype).eps)
    factored = law.factored()
    np.testing.assert_allclose(factored.scale @ factored.scale.T, covariance, atol=1e-12)


def test_dirichlet(dtype):
    a = np.array([0.5, 2, 7.5])
    x = np.asarray(dist.Dirichlet(a).sample(KEY, (N, 3)), float)
    assert worst_fit(x, stats.beta(a, a.sum() - a)) > UNLIKELY
    x = x[:50] / x[:50].sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        log_prob(dist.Dirichlet(a), x), stats.dirichlet(a).logpdf(x.T), atol=1e-4
    )
    assert np.all(log_prob(dist.Dirichlet(a), 2 * x) == -np.inf)

    x = np.asarray(dist.Dirichlet(np.full(3, 0.005)).sample(KEY, (N, 3)), float)
    squares = np.sum(x**2, axis=1)
    assert x.min() == np.finfo(dtype).tiny
    assert abs(squares.mean() - 0.99015) < 4 * stats.sem(squares)


def test_categorical_never_draws_an_impossible_category(dtype):
    probs = np.array([0, 0.2, 0, 0.5, 0.3, 0])
    with np.errstate(divide="ignore"):
        logs = np.log(probs)
    for law in dist.Categorical(logits=logs - 1000), dist.Categorical(probs=10 * probs):
        counts = np.bincount(law.sample(KEY, (N,)), minlength=6)
        assert stats.chisquare(counts[probs > 0], N * probs[probs > 0]).pvalue > UNLIKELY
        np.testing.assert_allclose(log_prob(law, np.arange(7)), [*logs, -np.inf], atol=1e-4)
    weights = np.random.default_rng(0).random((200, 300)) * (np.arange(300) % 3 == 1)
    draw = jax.jit(lambda law, u: law.draw(u))
    for u in np.finfo(dtype).epsneg, 1 - np.finfo(dtype).epsneg:
        assert np.all(draw(dist.Categorical(weights), np.full(200, u)) % 3 == 1)


def test_extreme_draws_stay_inside_the_support(dtype):
    tiny = np.finfo(dtype).tiny
    x = np.asarray(dist.Gamma(np.full(6, 0.001), np.ones(6)).sample(KEY, (N, 6)))
    assert x.min() == tiny
    assert (
        stats.binomtest(int(np.sum(x > 1e-10)), x.size, stats.gamma(0.001).sf(1e-10)).pvalue
        > UNLIKELY
    )
    x = dist.InverseGamma(np.full(4, 0.001), np.ones(4)).sample(KEY, (N, 4))
    assert np.asarray(x).max() == 1 / tiny
    x = np.asarray(dist.Beta(np.full(5, 0.001), np.full(5, 0.001)).sample(KEY, (N, 5)))
    assert x.min() > 0 and x.max() < 1 and abs(x.mean() - 0.5) < 2 / x.size**0.5
    x = np.asarray(dist.Uniform(np.full(2, 1e5), np.full(2, 1e5 + 1)).sample(KEY, (N, 2)))
    assert x.min() > 1e5 and x.max() < 1e5 + 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dist.Normal(0, -1), "scale"),
        (lambda: dist.Normal(np.nan, 1), "loc"),
        (lambda: dist.Gamma(0, 1), "shape"),
        (lambda: dist.InverseGamma(1, np.inf), "scale"),
        (lambda: dist.Beta(1, -1), "positive"),
        (lambda: dist.Uniform(1, 1), "low < high"),
        (lambda: dist.StudentT(0), "df"),
        (lambda: dist.Dirichlet(1.0), "vector"),
        (lambda: dist.Bernoulli(1.5), "between 0 and 1"),
        (lambda: dist.Bernoulli(), "exactly one"),
        (lambda: dist.Categorical([0, 0]), "possible"),
        (lambda: dist.Poisson(-1), "rate"),
        (lambda: dist.MultivariateNormal(0, [[1, 2], [2, 1]]), "positive definite"),
        (lambda: dist.MultivariateNormal(0, [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: dist.MultivariateNormal([0, 0], [1, 1]), "square"),
        (lambda: dist.MultivariateNormal([0, 0], 1.0), "square"),
        (lambda: dist.Normal(np.zeros(2), np.ones(3)), "Normal.*broadcast"),
        (lambda: dist.Normal(np.zeros(2)).sample(KEY, (3,)), "broadcast"),
    ],
)
def test_bad_parameters_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_bad_traced_parameters_give_nan_and_do_not_hang():
    def draw(a):
        return dist.Gamma(a, 1.0).sample(KEY), dist.Poisson(a).sample(KEY)

    gammas, counts = jax.jit(jax.vmap(draw))(jnp.array([-1, -0.5, np.nan, np.inf]))
    assert np.all(np.isnan(gammas)) and np.all(counts == -1)


def test_threefry_equals_jax():
    words = np.random.default_rng(0).integers(2**32, size=(4, 50), dtype=np.uint32)
    expected = threefry_2x32(words[:2, 0], words[2:].ravel())
    np.testing.assert_array_equal(np.ravel(threefry(words[:2, :1], *words[2:])), expected)


def test_noise_has_its_laws_and_is_independent_across_slots_and_steps(dtype):
    def noise(step):
        stream = Stream(seed_of(KEY), step, dtype)
        normals = jnp.concatenate([stream.normal((3,)), stream.normal()[None], stream.normal((4,))])
        return normals, jnp.append(stream.uniform((2,)), jnp.exp(stream.log_uniform()))

    steps = 200_000
    normals, uniforms = map(np.asarray, jax.jit(jax.vmap(noise))(np.arange(steps)))
    assert normals.dtype == uniforms.dtype == dtype
    assert uniforms.min() > 0 and uniforms.max() < 1
    assert (
        worst_fit(normals, stats.norm) > UNLIKELY and worst_fit(uniforms, stats.uniform) > UNLIKELY
    )
    far = int(np.sum(np.abs(normals) > 3.5))
    assert stats.binomtest(far, normals.size, 2 * stats.norm.sf(3.5)).pvalue > UNLIKELY
    columns = np.hstack([normals, uniforms - 0.5])
    columns = np.hstack([columns[1:], columns[:-1]])
    correlations = np.corrcoef(np.hstack([columns, columns**2]).T)
    off_diagonal = np.triu(correlations, 1) - np.diag(np.diag(correlations, 22), 22)
    assert np.abs(off_diagonal).max() < 4.5 / steps**0.5


@pytest.mark.slow
def test_one_proposal_serves_both_precisions():
    key, proposal = jax.random.key(0), dist.Normal(np.zeros(2), np.full(2, 2.0))
    model = key, lambda x: -x @ x / 2, np.zeros(2), mc.Independence(proposal)
    single = jax.jit(lambda: mc.run(*model, draws=10).draws)
    assert single().dtype == np.float32
    assert mc.sample(*model, draws=4000).draws.std() == pytest.approx(1, abs=0.05)
