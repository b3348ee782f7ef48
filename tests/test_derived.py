"""Conjugate, Enumerate, IntegerWalk and the slice kernels: invariance, known answers, refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_invariance import BOUNDED, MIXED, MIXTURE, PAIR, Model

import jaxmcmc as mc
from jaxmcmc import constraints as c
from jaxmcmc import dist

pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")

KEY = jax.random.key(0)


def laplace_rows(x):
    return -jnp.sum(jnp.abs(x - 1))


def chain_density(z):
    """A Markov chain on -1, 0 and 1 that repeats its state with probability 0.6."""
    return jnp.log(3.0) * jnp.sum(z[1:] == z[:-1])


def draw_chain(key):
    u = jax.random.uniform(key, (3,))
    steps = jnp.where(np.arange(3) == 0, (3 * u).astype(int), (u > 0.6) * 1 + (u > 0.8))
    return jnp.cumsum(steps) % 3 - 1


def geometric_density(p):
    return -0.3 * jnp.sum(p["k"] * np.array([1, 0.1])) + 0.5 * jnp.sum(p["j"])


def draw_geometric(key):
    e = jax.random.exponential(key, (4,))
    j = np.array([7, 5]) + (e[2:] < np.log1p(np.exp(0.5))) * np.array([1, 0])
    return {"k": (e[:2] / np.array([0.3, 0.03])).astype(int), "j": j}


def hidden(logdensity):
    """The same density, inside a primitive about which nothing is proved."""
    return lambda p: jax.lax.map(logdensity, jax.tree.map(lambda x: x[None], p))[0]


def skewed_density(p):
    """Log-normal, Kumaraswamy(2, 2), and BOUNDED's weights, but different off the simplex."""
    s, v, w = jnp.log(p["s"]), p["v"], p["w"]
    return -s - s**2 / 2 + jnp.log(v * (1 - v**2)) + jnp.log(1 - w[0] - w[1])


def draw_skewed(key):
    z = jax.random.normal(key, (2,))
    v = jnp.sqrt(1 - jnp.sqrt(jax.scipy.special.ndtr(z[1])))
    return {"s": jnp.exp(z[0]), "v": v, "w": BOUNDED.exact(jax.random.fold_in(key, 7))["weights"]}


LAPLACE = Model(laplace_rows, lambda key: 1 + jax.random.laplace(key, (2,)))
CHAIN = Model(chain_density, draw_chain, c.integer(-1, 1))
GEOMETRIC = Model(
    geometric_density, draw_geometric, {"k": c.integer(0), "j": c.integer([7, 5], [8, 5])}
)
SKEWED = Model(
    skewed_density, draw_skewed, {"s": c.positive, "v": c.interval(0, 1), "w": c.simplex}
)
INFERRED = mc.Conjugate()

KERNELS = {
    "proved families": (BOUNDED, mc.Gibbs(dict.fromkeys(BOUNDED.constraints, INFERRED))),
    "proved normal pair": (PAIR, mc.Conjugate(dist.Normal)),
    "normal, for two modes": (MIXTURE, mc.Conjugate(dist.Normal)),
    "normal, element by element": (LAPLACE, mc.Conjugate(dist.Normal)),
    "nearly right families": (
        SKEWED,
        mc.Gibbs({"s": mc.Conjugate(dist.InverseGamma), "v": INFERRED, "w": INFERRED}),
    ),
    "dependent labels": (CHAIN, mc.Enumerate()),
    "walk on dependent labels": (CHAIN, mc.IntegerWalk()),
    "independent integers": (GEOMETRIC, mc.Gibbs({"k": mc.IntegerWalk(), "j": mc.Enumerate()})),
    "slice": (BOUNDED, mc.Slice()),
    "ellipse": (PAIR, mc.EllipticalSlice({"x": dist.Normal(1, 2), "y": dist.Normal(0, 0.7)})),
    "ellipse, in a sweep": (
        MIXED,
        mc.Gibbs(
            {
                ("k", "on"): mc.Enumerate(),
                "inner.x": mc.EllipticalSlice(lambda p: dist.Normal(p["k"] + p["inner"]["x"], 1)),
                "inner.s": INFERRED,
            }
        ),
    ),
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.slow
def test_kernel_is_invariant(name):
    (logdensity, exact, constraints), kernel = KERNELS[name]
    assert mc.testing.invariance(
        KEY, logdensity, exact, kernel, constraints=constraints, chains=2**15, steps=4, warmup=200
    )


def test_uniform_integer_with_an_offset(expect):
    k = mc.sample(KEY, lambda k: 0.0, 10, constraints=c.integer(10, 30)).draws
    assert k.dtype.kind == "i" and (k.min(), k.max()) == (10, 30)
    expect(k, 20)


def test_unbounded_integer_and_no_compiling_for_new_data(expect, compiling):
    def fit(rate):
        def logdensity(k, rate):
            return dist.Poisson(rate).log_prob(k)

        return mc.sample(KEY, logdensity, 0, data=rate, constraints=c.integer(0), draws=2000).draws

    k = fit(40.0)
    expect(k, 40)
    expect((k - 40) ** 2, 40)
    with compiling() as done:
        k = fit(1e9)
    assert not done
    expect((k - 1e9) ** 2, 1e9)


@pytest.mark.slow
def test_blocks_of_very_different_scales(expect):
    def logdensity(p):
        return -(p["a"] ** 2) / 2e-4 - p["b"] ** 2 / 2e4 + dist.Bernoulli(0.3).log_prob(p["k"])

    kernel = mc.Gibbs({"a": mc.NUTS(), "b": mc.RandomWalk(), "k": mc.Enumerate()})
    init, bounds = {"a": 0.0, "b": 0.0, "k": 0}, {"k": c.integer(0, 1)}
    result = mc.sample(KEY, logdensity, init, kernel, constraints=bounds, draws=2000)
    expect(result.draws["a"] ** 2, 1e-4)
    expect(result.draws["b"] ** 2, 1e4)
    expect(result.draws["k"], 0.3)
    rates = {name: rate.mean() for name, rate in result.block_acceptance.items()}
    assert rates["a"] > 0.6 and 0.15 < rates["b"] < 0.5 and rates["k"] == 1


def test_a_density_that_only_looks_conjugate(expect):
    """A standard normal, with `height` added to its log between `low` and `high`."""

    def logdensity(x, data):
        return -(x**2) / 2 + jnp.where((x > data[0]) & (x < data[1]), data[2], 0)

    assert "Conjugate" not in str(mc.plan(logdensity, 0.0, data=np.zeros(3)))
    for low, high, height in (2, 2.2, 0), (2, 2.2, 3), (2.5, 99, 6):
        data = np.array([low, high, height], float)
        result = mc.sample(KEY, logdensity, 0.0, mc.Conjugate(dist.Normal), data=data, draws=20_000)
        mass = np.diff(jax.scipy.special.ndtr(data[:2]))[0]
        expect(
            (result.draws > low) & (result.draws < high), 1 / (1 + (1 / mass - 1) / np.e**height)
        )
        assert (result.acceptance_rate.min() > 0.9999) == (height == 0)


def test_a_precision_that_is_not_positive_leaves_no_chain_stuck(expect):
    def logdensity(p):  # concave in x only where y is large
        return -((p["x"] ** 2 - 2 + p["y"]) ** 2) / 8 - p["y"] ** 2 / 2

    kernel = mc.Gibbs({"x": mc.Conjugate(dist.Normal), "y": INFERRED})
    result = mc.sample(KEY, logdensity, {"x": 0.0, "y": 0.0}, kernel, draws=3000)
    x = np.linspace(-6, 6, 2001)
    expect(result.draws["x"] ** 2, np.average(x**2, weights=np.exp(-((x**2 - 2) ** 2) / 10)))
    assert result.block_acceptance["x"].max() < 0.9


@pytest.mark.exhaustive
def test_an_exact_family_without_a_proof_is_always_accepted():
    kernel = mc.Gibbs(
        {"rate": mc.Conjugate(dist.Gamma), "share": INFERRED, "weights": INFERRED, "x": INFERRED}
    )

    def logdensity(p):
        off_simplex = -3 * jnp.log(p["weights"].sum())
        return BOUNDED.logdensity(p) + off_simplex + PAIR.logdensity(dict(zip("xy", p["x"])))

    init = {"rate": 1.0, "share": 0.5, "weights": np.ones(3) / 3, "x": np.zeros(2)}
    undeclared = BOUNDED.constraints | {"rate": c.real}
    result = mc.sample(KEY, hidden(logdensity), init, kernel, constraints=undeclared)
    assert all(rate.min() == 1 for rate in result.block_acceptance.values())


@pytest.mark.exhaustive
def test_plan_in_float32_under_jit_and_vmap(expect):
    """Variances far from 1, a missing value that is masked out, and a label."""
    base = np.array([4.1, 1.9, np.nan, 3.3, 2.2, 5.0])

    def logdensity(p, data):
        y, unit = data
        terms = dist.Normal(p["mu"], jnp.sqrt(p["sigma2"])).log_prob(y)
        prior = dist.InverseGamma(1, unit**2).log_prob(p["sigma2"]) - (p["mu"] / unit) ** 2 / 4
        return jnp.where(jnp.isnan(y), 0, terms).sum() + prior + p["k"] * jnp.log(3.0)

    def fit(unit):
        init = {"mu": 0.0, "sigma2": unit**2, "k": 0}
        bounds = {"sigma2": c.positive, "k": c.integer(0, 1)}
        return mc.run(
            KEY, logdensity, init, data=(base * unit, unit), constraints=bounds, draws=4000
        )

    units = jnp.array([1e-8, 1, 1e8])
    result = jax.jit(jax.vmap(fit))(units)
    assert not result.problems
    for run, unit in enumerate(units):
        expect(result.draws["mu"][run] / unit, 2.6904)
        expect(np.log(result.draws["sigma2"][run] / unit**2), 0.6790)
        expect(result.draws["k"][run], 0.75)


def test_enumerating_in_batches(expect):
    def logdensity(k):
        return -jnp.sum(((k - np.array([-60, 70])) / 9 * jnp.ones((2500, 1)) / 50) ** 2) / 2

    bounds = c.integer(-150, [0, 150])
    k = mc.sample(
        KEY, logdensity, np.zeros(2), mc.Enumerate(), constraints=bounds, draws=200, warmup=0
    )
    expect(k.draws, [-60, 70])
    expect((k.draws - [-60, 70]) ** 2, 81)


def test_slice_learns_scales_and_correlation(expect):
    scales = np.array([1e-6, 1e6])

    def logdensity(x):
        a, b = x / scales
        return -(a**2) / 2 - (b - 0.999 * a) ** 2 / (2 * (1 - 0.999**2))

    x = mc.sample(KEY, logdensity, np.zeros(2), mc.Slice()).draws / scales
    expect(x**2, 1)
    assert mc.diagnostics.ess(x).min() > 2000


def test_slice_learns_a_narrow_ridge_from_one_chain():
    whiten = np.linalg.qr(np.random.default_rng(0).normal(size=(10, 10)))[0] * np.logspace(0, 2, 10)
    options = {"kernel": mc.Slice(), "chains": 1}
    result = mc.sample(KEY, lambda x: -jnp.sum((x @ whiten) ** 2) / 2, np.zeros(10), **options)
    assert mc.diagnostics.ess(result.draws).min() > 600


def test_ellipse_with_a_correlated_prior(expect):
    covariance, y = np.array([[2, 1.5], [1.5, 3]]), np.array([1.0, -2.0])
    prior = dist.MultivariateNormal(np.ones(2), precision=np.linalg.inv(covariance))
    kernel = mc.EllipticalSlice(prior)
    result = mc.sample(KEY, lambda x: prior.log_prob(x) - (x - y) @ (x - y) / 2, y, kernel)
    expect(result.draws, 1 + covariance @ np.linalg.solve(covariance + np.eye(2), y - 1))


def test_an_improper_conditional_is_reported():
    with pytest.warns(mc.SamplingWarning, match="invalid draw"):
        mc.sample(KEY, lambda x: x**2, 0.0, mc.Conjugate(dist.Normal))


@pytest.mark.parametrize(
    ("kernel", "init", "constraint", "message"),
    [
        (mc.Enumerate(), 0, c.integer(0), "needs both bounds of 'x'"),
        (mc.Enumerate(), 0, c.integer(0, 10**15), "IntegerWalk"),
        (mc.Enumerate(), 0, None, "'x' is real"),
        (mc.IntegerWalk(), 0.0, None, "'x' is real"),
        (mc.Slice(), 0, c.integer(0), "is an integer"),
        (INFERRED, 0, c.integer(0), "is an integer"),
        (INFERRED, 1.0, c.positive, "cannot tell the family"),
        (mc.Conjugate(dist.Dirichlet), np.ones(2) / 2, None, "declared a simplex"),
        (mc.Conjugate(dist.Gamma), np.ones(2) / 2, c.simplex, "within its constraint"),
        (mc.Conjugate(dist.MultivariateNormal), np.zeros(10**5), None, "at most 4,096"),
        (mc.EllipticalSlice(dist.Normal()), np.ones(2) / 2, c.simplex, "No ellipse"),
        (mc.EllipticalSlice(dist.Gamma(1)), 1.0, None, "must be an mc.dist.Normal"),
        (mc.Tempering(INFERRED), 0.0, None, "under tempering"),
    ],
)
def test_refusals(kernel, init, constraint, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mc.sample(KEY, lambda x: -jnp.sum(x**2.0), init, kernel, constraints=constraint)


@pytest.mark.parametrize("family", [dist.Normal(), dist.Poisson, "normal"])
def test_conjugate_takes_a_class(family):
    with pytest.raises(TypeError, match=r"mc.Conjugate\(mc.dist.Normal\)"):
        mc.Conjugate(family)
