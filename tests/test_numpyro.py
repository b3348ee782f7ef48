"""NumPyro models, against exact answers and NumPyro's own densities."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy.special import softmax
from scipy.stats import binom, logistic, norm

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


@pytest.mark.slow
def test_discrete_sites_on_defaults(expect):
    y = np.array([0.5, 1.5])
    result = mc.from_numpyro(counts, y=y).sample(KEY, draws=6000)
    x, odds = result.draws, 3 / 7 * np.exp(2 * y - 2)
    expect(x["n"], 6), expect((x["k"] - 3) ** 2, 3), expect(x["centre"], 3)
    expect(x["on"], odds / (1 + odds))
    assert x["k"].dtype.kind == "i" and np.all(x["k"] <= x["n"]) and not result.problems


def test_labels_in_a_plate_are_proved_independent(x64):
    posterior = mc.from_numpyro(counts, y=np.array([0.5, 1.5]))
    start = {"n": 6, "k": 3, "on": np.zeros(2, int), "centre": 0.0}
    plan = mc.plan(posterior.logdensity, start, constraints=posterior.constraints)
    assert "all at once" in str(plan)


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


@dataclasses.dataclass
class Record:
    columns: dict


Pair = collections.namedtuple("Pair", "columns other")
WRAPPERS = {
    "dict": (lambda x: x, lambda x: x),
    "defaultdict": (lambda x: collections.defaultdict(list, x), lambda x: x),
    "read-only": (types.MappingProxyType, lambda x: x),
    "nested": (lambda x: [None, ({"z": 1, "a": x},)], lambda x: x[1][0]["a"]),
    "named tuple": (lambda x: Pair(x, "text"), lambda x: x.columns),
    "dataclass": (Record, lambda x: x.columns),
    "namespace": (lambda x: types.SimpleNamespace(columns=x), lambda x: x.columns),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_model_gets_its_arguments_as_given(kind, x64):
    wrap, unwrap = WRAPPERS[kind]
    columns = {"weight": np.float32([1, 2]), "age": jnp.float32([30, 40]), 3: np.int8([100, 100])}
    thing, seen = object(), []

    def model(table, key, raw_key, **named):
        seen.append((unwrap(table), key, raw_key, named))
        slopes = numpyro.sample("slopes", dist.Normal(0, np.ones(3)))
        numpyro.factor("fit", jnp.sum(slopes @ jnp.stack(list(unwrap(table).values()))))

    posterior = mc.from_numpyro(
        model, wrap(columns), KEY, raw := jax.random.PRNGKey(1), z=thing, a=2
    )
    gradient = jax.jit(jax.grad(posterior.logdensity))({"slopes": np.zeros(3)})
    np.testing.assert_array_equal(gradient["slopes"], [3, 70, 200])
    for table, key, raw_key, named in seen:
        assert [str(x.dtype) for x in table.values()] == ["float64", "float64", "int64"]
        assert type(table["weight"]) is np.ndarray and table["age"].tolist() == [30, 40]
        assert key is KEY and raw_key is raw and list(named.items()) == [("z", thing), ("a", 2)]
    assert columns["weight"].dtype == np.float32


def in_scan(body):
    return scan(lambda carry, _: (body(), (carry, None))[1], 0.0, None, length=2)


def in_cond(body):
    return cond(True, lambda _: (body(), 0.0)[1], lambda _: (body(), 0.0)[1], None)


def scaled_and_masked():
    def uniform(name, high=None):
        return lambda: numpyro.sample(name, dist.Uniform(0, jnp.ones(()) if high is None else high))

    with handlers.scale(scale=2.0):
        uniform("number", 1.0)(), uniform("array")(), in_scan(uniform("scanned"))
        in_cond(uniform("branched"))
        in_scan(handlers.scale(numpyro.plate("pair", 2)(uniform("inner")), 0.3))
    handlers.mask(uniform("masked"), False)()
    with numpyro.plate("rows", 3), handlers.mask(mask=np.array([True, False, True])):
        uniform("part")()


def test_handlers_leave_the_jacobian_alone(x64):
    posterior = mc.from_numpyro(scaled_and_masked)
    position = jax.tree.map(lambda x: np.full(x.shape, 0.7), jax.eval_shape(posterior.init, KEY))
    count = sum(position[name].size for name in posterior.free)
    assert posterior.constraints.keys() == {"number"} and count == 12
    assert jax.jit(posterior.logdensity)(position) == pytest.approx(count * logistic.logpdf(0.7))


@pytest.mark.exhaustive
def test_scaled_and_masked_uniforms_stay_uniform(expect):
    for x in mc.from_numpyro(scaled_and_masked).sample(KEY, draws=2000).draws.values():
        expect((x - 0.5) ** 2, 1 / 12)


def open_ended():
    numpyro.sample("number", dist.TruncatedNormal(low=0.0, high=np.inf))
    low, high = np.array([0, -np.inf, -np.inf, 0]), np.array([np.inf, 0, np.inf, 30])
    numpyro.sample("mixed", dist.TruncatedNormal(low=low, high=high))
    floor = numpyro.sample("floor", dist.Normal())
    numpyro.sample("above", dist.TruncatedNormal(floor, low=floor, high=jnp.inf))


@pytest.mark.slow
def test_a_start_between_infinite_bounds():
    posterior = mc.from_numpyro(open_ended)

    @jax.jit
    def start(key):
        position = posterior.init(key, {"mixed": np.array([1, -2, 3, 4]), "above": 5.0})
        return posterior.keep(position), jax.value_and_grad(posterior.logdensity)(position)

    kept, lp_and_gradient = start(KEY)
    np.testing.assert_allclose([*kept["mixed"], kept["above"]], [1, -2, 3, 4, 5], rtol=1e-5)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(lp_and_gradient))


@pytest.mark.exhaustive
def test_infinite_bounds(expect):
    result, half = mc.from_numpyro(open_ended).sample(KEY, draws=2000), np.sqrt(2 / np.pi)
    x = result.draws
    expect(x["number"], half), expect(x["mixed"], [half, -half, 0, half])
    expect(x["above"] - x["floor"], half), expect(x["floor"] ** 2, 1)
    assert not result.problems


COUNTS = np.array([21, 19, 24, 20, 22, 18])


def abundance(rate_prior):
    n = numpyro.sample("n", dist.Poisson(numpyro.sample("rate", rate_prior)))
    numpyro.sample("y", dist.Binomial(n, 0.5), obs=COUNTS)


@pytest.mark.exhaustive
def test_a_latent_count_starts_above_the_observed_ones(expect):
    result = mc.from_numpyro(abundance, dist.Exponential(0.02)).sample(KEY, draws=3000)
    n = np.arange(24, 200)
    exact = softmax(binom.logpmf(COUNTS[:, None], n, 0.5).sum(0) - n * np.log(1.02))
    expect(result.draws["n"], exact @ n), expect(result.draws["rate"], (exact @ n + 1) / 1.02)
    assert not result.problems


def occupancy():
    present = numpyro.sample("present", dist.Bernoulli(0.2).expand([60]))
    numpyro.factor("seen", jnp.where(present[:50], 0, -jnp.inf))


def far_from_zero():
    top = numpyro.sample("top", dist.ImproperUniform(dist.constraints.positive, (), ()))
    numpyro.sample("y", dist.Uniform(0, top), obs=1e4)


def rough():
    x = numpyro.sample("x", dist.Normal(np.array([5.0, 5.0]), 0.5))
    numpyro.factor("root", jnp.where(x > 3, jnp.sqrt(x - 3), 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        occupancy,
        rough,
        far_from_zero,
        pytest.param(lambda: abundance(dist.HalfNormal(1.0)), marks=pytest.mark.slow),
    ],
)
def test_starts_have_a_finite_density_and_gradient(model):
    posterior = mc.from_numpyro(model)

    def start(key):
        return jax.value_and_grad(posterior.logdensity, allow_int=True)(posterior.init(key))

    for x in jax.tree.leaves(jax.jit(jax.vmap(start))(jax.random.split(KEY, 20))):
        assert x.dtype == jax.dtypes.float0 or np.isfinite(x).all()


@pytest.mark.slow
def test_the_default_kernel_starts_where_the_gradient_is_finite(tmp_path):
    posterior = mc.from_numpyro(rough)
    result = posterior.sample(KEY, checkpoint=tmp_path / "run")
    assert abs(result.draws["x"].mean() - 5.09) < 0.05
    again = posterior.sample(KEY, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(again.draws["x"], result.draws["x"])


@pytest.mark.exhaustive
def test_a_large_correlation_matrix(expect):
    result = mc.from_numpyro(lambda: numpyro.sample("root", dist.LKJCholesky(40, 2.0))).sample(KEY)
    root = result.draws["root"]
    expect(np.sum(root[..., -1, :] * root[..., -2, :], axis=-1) ** 2, 1 / 43)
    expect(np.mean(root[..., 1:, 0] ** 2, axis=-1), 1 / 43)
    assert not {"rhat", "divergences"} & {problem.kind for problem in result.problems}


def shares():
    numpyro.sample("w", dist.Dirichlet(jnp.ones(200, jnp.float32)).expand([1]))


def test_rounding_does_not_push_a_simplex_out_of_its_support():
    w = np.full((1, 200), (1 + 3e-6) / 200, np.float32)
    assert np.isfinite(jax.jit(mc.from_numpyro(shares).logdensity)({"w": w}))


@pytest.mark.exhaustive
def test_a_long_simplex_in_float32(expect):
    result = mc.from_numpyro(shares).sample(KEY, dtype=np.float32)
    expect(np.sum(result.draws["w"] ** 2, axis=-1), 2 / 201)
    assert not result.problems


def regression(x, y, mask=True):
    slope = numpyro.sample("slope", dist.Normal())
    with handlers.mask(mask=mask):
        numpyro.sample("height", dist.Normal(slope * x), obs=y)


GAP = np.array([1.0, np.nan, 2.0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((regression, 1.0, GAP), r"'height' observes NaN at index \[1\]"),
        pytest.param((series, GAP, 1), "'y' observes NaN", marks=pytest.mark.slow),
        pytest.param((regression, GAP, 1.0), "'height'.*NaN in the data", marks=pytest.mark.slow),
    ],
)
def test_a_nan_is_traced_to_its_site(arguments, message):
    with pytest.raises(ValueError, match=message):
        mc.from_numpyro(*arguments).sample(KEY, mc.RandomWalk())


def test_a_masked_nan_is_no_fault():
    posterior = mc.from_numpyro(regression, 1.0, GAP, np.isfinite(GAP))
    assert jax.jit(jax.grad(posterior.logdensity))({"slope": 0.0})["slope"] == 3


def test_unused_elements_of_an_obs_mask_are_proper(x64):
    def model():
        with numpyro.plate("rows", 3), handlers.scale(scale=2.0):
            numpyro.sample("y", dist.Normal(), obs=GAP, obs_mask=np.isfinite(GAP))

    gradient = jax.jit(jax.grad(mc.from_numpyro(model).logdensity))({"y_unobserved": np.ones(3)})
    np.testing.assert_allclose(gradient["y_unobserved"], [-1, -2, -1])


@pytest.mark.slow
def test_a_cond_inside_a_scan(x64):
    def model():
        def step(last, _):
            def site(sign):
                return lambda _: numpyro.sample("x", dist.Normal(sign * last))

            return cond(last > 0, site(1), site(-1), None), None

        scan(step, 1.0, None, length=3)

    posterior = mc.from_numpyro(model)
    x = jax.jit(posterior.init)(KEY)["x"]
    exact = norm.logpdf(x, np.abs([1, *x[:-1]])).sum()
    assert jax.jit(posterior.logdensity)({"x": x}) == pytest.approx(exact)


def subsampled():
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("x", dist.Normal())


def indices_alone():
    with numpyro.plate("rows", 10, subsample_size=2) as rows:
        pass
    numpyro.sample("x", dist.Normal(rows.sum()))


@pytest.mark.parametrize(
    "model",
    [
        lambda: in_scan(subsampled),
        lambda: in_cond(subsampled),
        lambda: in_scan(lambda: in_cond(indices_alone)),
        handlers.block(subsampled, hide=["rows"]),
        handlers.scale(handlers.block(subsampled, expose=["x"]), 2.0),
        handlers.substitute(subsampled, {"rows": jnp.arange(2)}),
    ],
)
def test_a_hidden_subsample_is_refused(model):
    with pytest.raises(ValueError, match="'rows' is subsampled"):
        mc.from_numpyro(model)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (subsampled, "subsampled"),
        (lambda: numpyro.sample("y", dist.Normal(), obs=1.0), "no latent sites"),
        (lambda: numpyro.sample("n", dist.Multinomial(5, np.ones(2) / 2)), "one at a time"),
        (lambda: numpyro.sample("u", dist.ProjectedNormal(np.ones(3))), "'u' has the support"),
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


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", OBSERVED)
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
