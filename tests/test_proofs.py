"""What is proved from a trace is true, and the usual ways to write a model are proved."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from jax.scipy import stats

import jaxmcmc as mc
from jaxmcmc import constraints as c
from jaxmcmc import dist
from jaxmcmc.engine.job import as_declared, bare_target
from jaxmcmc.gibbs.conjugate import declared_support, proved_family
from jaxmcmc.gibbs.proofs.forms import CROSS, LOG, LOG_COMPLEMENT
from jaxmcmc.gibbs.proofs.proof import prove

pytestmark = pytest.mark.usefixtures("x64")

Y = np.array([0.5, -1.0, 2.0, 0.3])
N = np.array([1, 0, 3, 2])
X = np.arange(16.0).reshape(4, 4) % 5 - 2
EXPRESSIONS = 80
UNIT, LABELS = c.interval(0, 1), c.integer(0, 3)


def target_of(logdensity, shape, constraint):
    template = jax.ShapeDtypeStruct(shape, np.float64)
    return as_declared(bare_target(template, constraint, np.dtype(float)), logdensity, None)


def summed(terms):
    return lambda x: jnp.sum(terms(x)) * 1.0


FAMILIES = [
    (dist.Normal, c.real, (), lambda x: stats.norm.logpdf(Y, 2 * x + 1, 3)),
    (dist.Normal, c.real, (), lambda x: nd.Normal(x, 3, validate_args=True).log_prob(Y)),
    (dist.Normal, c.real, (4,), lambda x: dist.Normal(x[N], 2).log_prob(Y) - x @ x),
    (dist.Normal, c.real, (2,), lambda x: -((Y - jnp.where(N > 1, x[0], x[1])) ** 2)),
    (dist.MultivariateNormal, c.real, (4,), lambda x: -((Y - X @ x) ** 2)),
    (dist.MultivariateNormal, c.real, (4,), lambda x: -(jnp.diff(x) ** 2.0)),
    (dist.MultivariateNormal, c.real, (4,), dist.MultivariateNormal(Y, np.eye(4)).log_prob),
    (dist.Gamma, c.positive, (), lambda x: stats.poisson.logpmf(N, x * 2)),
    (dist.Gamma, c.positive, (2,), lambda x: dist.Poisson(jnp.where(N > 1, *x)).log_prob(N)),
    (dist.Gamma, c.interval(0, None), (4,), lambda x: stats.gamma.logpdf(x, 2, scale=3)),
    (dist.Gamma, c.positive, (), lambda x: stats.norm.logpdf(Y, 0, x**-0.5)),
    (dist.Gamma, c.positive, (), lambda x: stats.expon.logpdf(N, scale=1 / x)),
    (dist.InverseGamma, c.positive, (4,), lambda x: stats.norm.logpdf(Y, 0, jnp.sqrt(x[N]))),
    (dist.Beta, UNIT, (), lambda x: stats.beta.logpdf(x, 2, 3) + stats.nbinom.logpmf(N, 5, x)),
    (dist.Beta, UNIT, (), lambda x: jnp.log(jnp.where(N > 1, x, 1 - x))),
    (dist.Beta, UNIT, (4,), lambda x: dist.Bernoulli(x).log_prob(N > 1)),
    (dist.Dirichlet, c.simplex, (4,), lambda x: dist.Categorical(x).log_prob(N)),
    (dist.Dirichlet, c.simplex, (4,), lambda x: stats.dirichlet.logpdf(x, N + 1)),
    (dist.Dirichlet, c.simplex, (2, 4), dist.Dirichlet(N + 1).log_prob),
    (None, c.real, (), lambda x: -(x**2) + jnp.where(abs(x - 3) < 1e-9, 1.0, 0.0)),
    (None, c.real, (), lambda x: jnp.where(x > 0, -(x**2), -jnp.inf)),
    (None, c.real, (), lambda x: -(x**2) - jnp.sqrt(x**2)),
    (None, c.real, (), lambda x: -(x**2) - 1e-30 * x**4),
    (None, c.real, (), lambda x: -x * jax.lax.stop_gradient(x)),
    (None, c.real, (), lambda x: -(x.astype(jnp.float16) ** 2)),
    (None, c.real, (), lambda x: 0 * x),
    (None, c.positive, (), lambda x: -(x**2)),
    (None, c.positive, (), lambda x: jnp.log(x + 1) - x),
    (None, c.positive, (), lambda x: jnp.where(x > 1, jnp.log(x) - x, -jnp.inf)),
    (None, c.positive, (4,), lambda x: jnp.log(x.sum()) - x),
    (None, c.positive, (4,), lambda x: jnp.log(x) - x * x[::-1]),
    (None, c.interval(0, 2), (), jnp.log),
    (None, c.simplex, (2, 4), lambda x: jnp.log(x.sum(0))),
]


@pytest.mark.parametrize("case", range(len(FAMILIES)))
def test_families(case):
    family, constraint, shape, terms = FAMILIES[case]
    target = target_of(summed(terms), shape, constraint)
    assert proved_family(target, declared_support(target)) is family


INDEPENDENT = [
    lambda z: stats.norm.logpdf(Y, jnp.asarray(Y)[z]) + dist.Categorical(N + 1.0).log_prob(z),
    lambda z: jax.nn.one_hot(z, 4) @ Y + jnp.take_along_axis(X, z[:, None], axis=1)[:, 0],
    lambda z: jnp.asarray(X)[jnp.arange(4), z] + jnp.sum(z == 1) * 0.3,
    lambda z: jax.nn.logsumexp(jnp.asarray(X)[z] * Y, axis=1),
    lambda z: jnp.sin(z[(rows := jnp.asarray(N))] * Y) * jnp.cos(z)[rows],
    lambda z: jnp.where(N > 0, z * np.where(N > 0, Y, np.nan), 0) + jnp.where(z > 2, -jnp.inf, 0),
    lambda z: jnp.log1p(jnp.where(z < N, 2.0, Y**2)) * N,
    lambda z: nd.Categorical(logits=X).log_prob(z),
]
DEPENDENT = [
    lambda z: z[1:] == z[:-1],
    lambda z: z.sum() ** 2,
    lambda z: jax.nn.logsumexp(z * Y),
    lambda z: z[:, None] * z,
    lambda z: z[N] * z,
    lambda z: z[z],
    lambda z: jnp.sort(z) * Y,
    lambda z: jnp.cumsum(z) ** 2,
    lambda z: jnp.bincount(z, length=4) ** 2,
    lambda z: z + jnp.where(jnp.all(z == 3), 1, 0),
    lambda z: z.sum() // 2,
    lambda z: (z * 100).astype(jnp.int8).sum(dtype=jnp.int8),
    lambda z: jax.lax.scan(lambda total, k: (total * k, total), 1, z)[1],
]


def assert_shares_add_up(target, proof, one, other):
    """Changing one element changes the density by as much as it does that element's share."""

    @jax.jit
    def changes(one, other):
        mixed = jnp.where(np.eye(one.size, dtype=bool).reshape(-1, *one.shape), other, one)
        by_share = proof.shares(target, [other])[0] - proof.shares(target, [one])[0]
        return by_share.ravel(), jax.vmap(target.lp)(mixed) - target.lp(one)

    np.testing.assert_allclose(*changes(one, other), atol=1e-8, rtol=1e-8)


@pytest.mark.parametrize("terms", INDEPENDENT)
def test_independent_labels(terms):
    target = target_of(summed(terms), (4,), LABELS)
    proof = prove(target)
    assert proof.independent
    assert_shares_add_up(target, proof, np.array([0, 2, 1, 1]), np.array([3, 0, 2, 0]))


@pytest.mark.parametrize("terms", DEPENDENT)
def test_dependent_labels(terms):
    assert not prove(target_of(summed(terms), (4,), LABELS)).independent


times = np.array([2.0, -0.5, np.nan, 9.0])
CHANGES = [
    lambda k: stats.norm.logpdf(Y, jnp.where(N < k, 1.0, -2.0)) + jnp.sin(k) / 4,  # noqa: SIM300
    lambda k: jnp.where(k <= times, Y, Y**2) + jnp.where(times <= k, N, -1.0),
    lambda k: jnp.where(k < N, Y, jnp.log(N - 0.0 + (N == 0)) - np.where(N == 3, np.inf, 0)),
    lambda k: jnp.where(k >= times, X, -(X**2)),
]


@pytest.mark.parametrize("terms", CHANGES)
def test_change_points_are_tabulated(terms):
    target, values = target_of(summed(terms), (), c.integer(-2, 4)), jnp.arange(-2, 5)
    table, lp = jax.jit(lambda k: (prove(target).table(target, k), jax.vmap(target.lp)(k)))(values)
    np.testing.assert_allclose(table - table[0], lp - lp[0], atol=1e-12)


MASK, ORDER = np.array([[True, False], [False, True]]), np.array([1, 1])
UNARY = [
    *(jnp.log, jnp.square, jnp.transpose, jnp.negative, jnp.abs, jnp.log1p),
    lambda x: jnp.sqrt(x * x),
    lambda x: 1 - x,
    lambda x: 1 / x,
    lambda x: x[ORDER],
    lambda x: x[::-1],
    lambda x: x * X[:2, :2],
    lambda x: x @ X[:2, 1:3],
    lambda x: jnp.where(MASK, x, 2.0),
    lambda x: jnp.where(x > 0, x, 2.0),
    lambda x: x.sum(0) + 0 * x,
    lambda x: jnp.broadcast_to(x[:, :1], (2, 2)),
    lambda x: jnp.concatenate([x[1:], x[:1]]),
]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.matmul]
BINARY += [lambda a, b: jnp.where(MASK, a, b)]


def random_expression(rng, depth):
    if not depth:
        return lambda x: x
    first, second = (random_expression(rng, rng.integers(depth)) for _ in range(2))
    if rng.random() < 0.4:
        combine = rng.choice(BINARY)
        return lambda x: combine(first(x), second(x))
    change, inner = rng.choice(UNARY), random_expression(rng, depth - 1)
    return lambda x: change(inner(x))


@pytest.mark.slow
def test_proofs_about_random_expressions_hold():
    rng, checked = np.random.default_rng(0), np.zeros(2, int)
    points = rng.uniform(0.1, 0.9, (80, 2, 2))
    x = points.reshape(-1, 4)
    named = {LOG: np.log(x), LOG_COMPLEMENT: np.log(1 - x)}
    named[CROSS] = (x[:, :, None] * x[:, None]).reshape(-1, 16)
    for _ in range(EXPRESSIONS):
        target = target_of(summed(random_expression(rng, 3)), (2, 2), UNIT)
        proof, lp = prove(target, "unit"), np.asarray(jax.vmap(target.lp)(points))
        if not np.isfinite(lp).all():
            continue
        if proof.terms:
            basis = np.hstack([named[t] if t in named else x**t for t in proof.terms | {0}])
            np.testing.assert_allclose(basis @ np.linalg.lstsq(basis, lp)[0], lp, atol=1e-6)
        if proof.independent:
            assert_shares_add_up(target, proof, *points[:2])
        checked += bool(proof.terms), proof.independent
    assert min(checked) > EXPRESSIONS / 5


def blocks(logdensity, init, **constraints):
    plan = mc.plan(logdensity, init, constraints=constraints)
    return dict(zip(plan.labels, (type(kernel).__name__ for kernel in plan.kernels))), str(plan)


def test_plan_joins_normal_leaves_that_trade_off():
    chosen, text = blocks(lambda p: -jnp.sum((Y - p["a"] - p["b"] * N) ** 2), {"a": 0.0, "b": 0.0})
    assert chosen == {"a,b": "Conjugate"} and "MultivariateNormal" in text

    def crossed(p):
        group = np.arange(5000) % len(p["effects"])
        return -jnp.sum((p["mean"] + p["effects"][group]) ** 2) - p["effects"] @ p["effects"]

    assert blocks(crossed, {"mean": 0.0, "effects": np.zeros(50)})[0] == {
        "effects,mean": "Conjugate"
    }
    assert blocks(crossed, {"mean": 0.0, "effects": np.zeros(500)})[0] == {"effects,mean": "Auto"}


def test_plan_says_where_it_may_mix_slowly():
    def hierarchy(p):
        return -jnp.sum((p["theta"] - p["mu"]) ** 2 + p["theta"] ** 2)

    chosen, text = blocks(hierarchy, {"mu": 0.0, "theta": np.zeros(100)})
    assert chosen == {"mu": "Conjugate", "theta": "Conjugate"}
    assert "move apart: mu and theta" in text

    def decay(p):
        return -jnp.sum((Y - p["a"] * jnp.exp(-p["b"] * N)) ** 2)

    chosen, text = blocks(decay, {"a": 1.0, "b": 0.0})
    assert chosen == {"a": "Conjugate", "b,a": "Auto"} and "move apart" not in text


def test_plan_examines_no_more_than_a_hundred_leaves():
    def logdensity(p):
        return -jnp.sum(jnp.stack(list(p.values())) ** 2)

    init = {f"x{i}": 0.0 for i in range(101)}
    chosen, text = blocks(logdensity, init)
    assert list(chosen.values()) == ["Auto"] and "101 leaves are too many" in text


def test_plan_for_integers():
    init = {"few": 0, "wide": 0, "open": 0, "chain": np.zeros(3)}
    chosen, text = blocks(
        lambda p: -1.0 * (p["few"] + p["wide"] + p["open"] + jnp.prod(p["chain"])),
        init,
        few=c.integer(-3, 3),
        wide=c.integer(0, 10**12),
        open=c.integer(0),
        chain=LABELS,
    )
    walked = dict.fromkeys(("wide", "open"), "IntegerWalk")
    assert chosen == {"few": "Enumerate", "chain": "Enumerate"} | walked
    assert "7 values" in text and "one at a time" in text
