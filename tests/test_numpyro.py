"""NumPyro models, against exact answers and NumPyro's own densities."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density

import jaxmcmc as mc

KEY = jax.random.key(0)


def supports():
    top = numpyro.sample("top", dist.Gamma(3.0, 2.0))
    below = numpyro.sample("below", dist.Uniform(0, top))
    numpyro.sample("w", dist.Dirichlet(np.array([2.0, 3, 5])))
    numpyro.sample("root", dist.LKJCholesky(2, 2.0))
    with numpyro.plate("pair", 2):
        numpyro.sample("share", dist.Uniform(np.array([1.0, 2]), 4))
    numpyro.deterministic("gap", top - below)


def test_constraints_plates_and_deterministic_sites(expect):
    model = mc.from_numpyro(supports)
    result = model.sample(KEY, mc.RandomWalk(), draws=4000, thin=5)
    x = result.draws
    expect(x["top"], 1.5), expect(x["below"], 0.75), expect(x["w"], [0.2, 0.3, 0.5])
    expect(x["root"][..., 1, 0] ** 2, 0.2), expect(x["share"], [2.5, 3])
    np.testing.assert_allclose(x["gap"], x["top"] - x["below"], atol=1e-12)
    assert model.free == {"below", "root"} and not result.problems
    assert result.to_arviz(dims=model.dims).posterior["share"].dims[2:] == ("pair",)


def counts(y):
    n = numpyro.sample("n", dist.Poisson(6.0))
    k = numpyro.sample("k", dist.Binomial(n, 0.5))
    with numpyro.plate("rows", len(y)):
        on = numpyro.sample("on", dist.Bernoulli(0.3))
        numpyro.sample("y", dist.Normal(jnp.array([0.0, 2.0])[on]), obs=y)
    numpyro.sample("centre", dist.Normal(k, 3))


def test_discrete_sites_on_defaults(expect):
    y = np.array([0.5, 1.5])
    result = mc.from_numpyro(counts, y=y).sample(KEY, draws=6000)
    x, odds = result.draws, 3 / 7 * np.exp(2 * y - 2)
    expect(x["n"], 6), expect((x["k"] - 3) ** 2, 3), expect(x["centre"], 3)
    expect(x["on"], odds / (1 + odds))
    assert x["k"].dtype.kind == "i" and np.all(x["k"] <= x["n"]) and not result.problems


def series(y, order):
    scale = numpyro.sample("scale", dist.HalfNormal(numpyro.param("width", 2.0)))
    numpyro.sample("loose", dist.ImproperUniform(dist.constraints.less_than(1.0), (), (order,)))

    def step(level, value):
        level = numpyro.sample("level", dist.Normal(level, scale))
        numpyro.sample("y", dist.Normal(level, 1), obs=value)
        return level, None

    scan(step, y[0], y)


def test_scan_parameters_and_float32_arguments(x64):
    y = jnp.array([0.1, 0.7, -0.3], jnp.float32)
    model = mc.from_numpyro(series, y, order=2)
    position = jax.jit(lambda key: model.init(key, {"scale": 0.7}))(KEY)
    assert position["scale"] == 0.7 and position["level"].shape == (3,)
    theirs = jax.jit(lambda p: log_density(series, (y.astype(float), 2), {}, p)[0])(position)
    assert jax.jit(model.logdensity)(position) == pytest.approx(float(theirs), rel=1e-12)


def test_starts_are_sought_where_the_density_is_finite():
    def model():
        top = numpyro.sample("top", dist.HalfNormal(5.0))
        numpyro.sample("y", dist.Uniform(0, top, validate_args=True), obs=jnp.array(4.0))

    assert np.all(
        jax.jit(jax.vmap(mc.from_numpyro(model).init))(jax.random.split(KEY, 9))["top"] > 4
    )


def subsampled():
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (subsampled, "subsampled"),
        (lambda: numpyro.sample("y", dist.Normal(), obs=1.0), "no latent sites"),
        (lambda: numpyro.sample("n", dist.Multinomial(5, np.ones(2) / 2)), "one at a time"),
        (lambda: numpyro.sample("x", dist.Normal()), "init names 'X'"),
    ],
)
def test_what_cannot_be_sampled_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        mc.from_numpyro(model).sample(KEY, init={"X": 0.0})


RNG = np.random.default_rng(0)
GROUP, X = np.repeat(np.arange(5), 8), RNG.normal(size=40)


def grouped_counts(y):
    spread = numpyro.sample("spread", dist.Gamma(4.0, 8.0))
    slope = numpyro.sample("slope", dist.StudentT(4.0))
    reparam = numpyro.handlers.reparam(config={"level": LocScaleReparam(0)})
    with numpyro.plate("group", 5), reparam:
        level = numpyro.sample("level", dist.Normal(1, spread))
    numpyro.sample("y", dist.Poisson(jnp.exp(level[GROUP] + slope * X)), obs=y)


def ordinal(y):
    ordered = dist.transforms.OrderedTransform()
    cuts = numpyro.sample("cuts", dist.TransformedDistribution(dist.Normal(0, np.ones(3)), ordered))
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    numpyro.deterministic("odds", jnp.exp(slope))
    numpyro.sample("y", dist.OrderedLogistic(slope * X, cuts), obs=y)


def truncated(y):
    floor = numpyro.sample("floor", dist.Uniform(-1, y.min()))
    centre = numpyro.sample("centre", dist.TruncatedNormal(1.0, 1.0, low=floor))
    scale = numpyro.sample("scale", dist.InverseGamma(5.0, 4.0))
    numpyro.sample("y", dist.TruncatedNormal(centre, scale, low=floor), obs=y)


OBSERVED = {
    grouped_counts: RNG.poisson(np.exp(1 + 0.3 * RNG.normal(size=5)[GROUP] + 0.5 * X)),
    ordinal: np.digitize(X + RNG.logistic(size=40), [-1, 0, 1]),
    truncated: 0.2 + abs(RNG.normal(size=15)),
}


@pytest.mark.parametrize("model", OBSERVED)
@pytest.mark.slow
def test_the_posterior_is_numpyros(model, x64):
    peer = MCMC(NUTS(model), num_warmup=500, num_samples=5000, progress_bar=False)
    peer.run(KEY, y := jnp.asarray(OBSERVED[model]))
    theirs = {name: np.asarray(x) for name, x in peer.get_samples(group_by_chain=True).items()}
    result = mc.from_numpyro(model, y).sample(KEY, draws=2000)
    assert result.draws.keys() == theirs.keys() and not result.problems
    for name, x in theirs.items():
        for quantile in np.quantile(x, [0.1, 0.5, 0.9], axis=(0, 1)):
            below = [(each < quantile).astype(float) for each in (x, result.draws[name])]
            gap = below[0].mean(axis=(0, 1)) - below[1].mean(axis=(0, 1))
            assert np.all(abs(gap) < 4 * np.hypot(*map(mc.diagnostics.mcse, below))), name
