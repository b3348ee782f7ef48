"""Conditionals are checked against the joint density before the first draw."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc import dist, targets

KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")

MISTAKES = {
    "n squared": "mu",
    "variance for sd": "mu",
    "no prior": "mu",
    "rate for scale": "sigma2",
    "shape off by one": "sigma2",
}


# The mistakes are switched on by the data, so that all of these tests share a compiled program.
def mean(position, data):
    evidence = data["n"] / position["sigma2"]
    variance = 1 / (evidence + jnp.where(data["no prior"], 0, 1 / data["tau2"]))
    loc = variance * evidence * data["mean"] * jnp.where(data["n squared"], data["n"], 1)
    return dist.Normal(loc, jnp.where(data["variance for sd"], variance, jnp.sqrt(variance)))


def variance(position, data):
    right = targets.variance_conditional(position, data)
    scale = jnp.where(data["rate for scale"], 1 / right.scale, right.scale)
    return dist.InverseGamma(right.concentration + data["shape off by one"], scale)


def normal_model(dtype, n, centre=3.0, sd=1.4, tau2=2.0, mistake=None, key=KEY):
    data = {"n": float(n), "mean": centre, "squares": n * sd**2, "tau2": tau2}
    data |= {"alpha": 1.0, "beta": 1.0} | {name: name == mistake for name in MISTAKES}
    kernel = mc.Gibbs({"mu": mc.Conditional(mean), "sigma2": mc.Conditional(variance)})
    init, settings = {"mu": 0, "sigma2": 1}, {"draws": 20, "warmup": 50, "diagnose": False}
    return mc.sample(key, targets.normal_joint, init, kernel, data=data, dtype=dtype, **settings)


def conditional_problems(result):
    return [problem for problem in result.problems if problem.kind == "conditional"]


@pytest.mark.parametrize(("dtype", "n"), [("float64", 5), ("float64", 10_000), ("float32", 100)])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_conditional_is_refused_by_name(mistake, dtype, n):
    with pytest.raises(ValueError, match=f"Conditional for '{MISTAKES[mistake]}'") as caught:
        normal_model(dtype, n, mistake=mistake)
    assert str(caught.value).count("Conditional for") == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_raises_no_alarm(dtype):
    rng = np.random.default_rng(0)
    for seed in range(300):
        n, centre, sd, tau2 = 10 ** rng.uniform([0, -3, -6, -4], [12, 9, 6, 18])
        result = normal_model(dtype, round(n), centre, sd, tau2, key=jax.random.key(seed))
        assert not conditional_problems(result), (n, centre, sd, tau2)


def counts_joint(p, data):
    """Normalised terms, whose large parts cancel, and an integer that only the logits see."""
    return (
        dist.Gamma(data["shape"], data["rate"]).log_prob(p["g"])
        + dist.Dirichlet(data["a"]).log_prob(p["w"])
        + dist.Beta(data["a"][0], data["a"][1]).log_prob(p["b"])
        + jax.scipy.stats.poisson.logpmf(p["k"], data["mean"])
        + data["logits"][p["z"]]
        + data["logits"][1] * p["on"]
    )


def counts_model(dtype, key=KEY, **changes):
    kernel = mc.Gibbs(
        {
            "g": mc.Conditional(lambda p, d: dist.Gamma(d["shape"], d["rate"])),
            "w": mc.Conditional(lambda p, d: dist.Dirichlet(d["a"])),
            "b": mc.Conditional(lambda p, d: dist.Beta(d["a"][0], d["a"][1])),
            "k": mc.Conditional(lambda p, d: dist.Poisson(d["mean"])),
            "z": mc.Conditional(lambda p, d: dist.Categorical(logits=d["logits"] * d["sure"])),
            "on": mc.Conditional(lambda p, d: dist.Bernoulli(jax.nn.sigmoid(d["logits"][1]))),
        }
    )
    data = {"shape": 0.001, "rate": 1.0, "a": np.full(3, 0.005), "mean": 4.0, "sure": 1.0}
    data |= {"logits": np.array([0.0, -1, -2])} | changes
    init = {"g": 1.0, "w": np.full(3, 1 / 3), "b": 0.5, "k": 1, "z": 0, "on": False}
    settings = {"chains": 20, "draws": 2000, "warmup": 0, "diagnose": False, "dtype": dtype}
    return mc.sample(key, counts_joint, init, kernel, data=data, **settings)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tiny_shapes_huge_shapes_and_integers_raise_no_alarm(dtype, expect):
    result = counts_model(dtype)
    assert not result.problems
    assert result.draws["on"].dtype == bool and result.draws["k"].dtype.kind == "i"
    assert result.draws["g"].min() == result.draws["w"].min() == np.finfo(dtype).tiny
    expect(result.draws["g"] > 1e-10, 0.0222)
    expect(np.sum(result.draws["w"] ** 2, axis=-1), 0.99015)
    rng = np.random.default_rng(0)
    for seed in range(30):
        shape, rate, mean, *a = 10 ** rng.uniform(-3, 6, size=6)
        changes = {"shape": shape, "rate": rate, "mean": mean, "a": np.array(a)}
        changes["logits"] = 20 * rng.normal(size=3)
        assert not conditional_problems(counts_model(dtype, jax.random.key(seed), **changes)), (
            changes
        )


@pytest.mark.slow
def test_a_discrete_conditional_that_never_leaves_its_value_is_refused():
    with pytest.raises(ValueError, match="Conditional for 'z'"):
        counts_model("float64", sure=100.0)


def test_a_conditional_with_the_wrong_support_is_refused():
    kernel = mc.Conditional(lambda x: dist.Normal(0, 1))
    with pytest.raises(ValueError, match="supports differ"):
        mc.sample(KEY, lambda x: -x * x / 2, 1.0, kernel, constraints=mc.constraints.positive)


def test_a_start_outside_the_conditionals_support_is_harmless():
    kernel = mc.Conditional(lambda w: dist.Dirichlet(np.full(3, 2.0)))
    assert not mc.sample(KEY, lambda w: jnp.sum(jnp.log(w)), np.ones(3), kernel).problems


def test_run_reports_a_wrong_conditional():
    def run(loc):
        kernel = mc.Conditional(lambda x: dist.Normal(loc, 1))
        return mc.run(KEY, lambda x: -x * x / 2, 0.0, kernel)

    result = jax.jit(jax.vmap(run))(jnp.array([0.0, 0.1]))
    assert [(p.kind, p[:5]) for p in result.problems] == [("conditional", "Run 1")]
