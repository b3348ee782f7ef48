"""Each problem is raised where it should be, and not on healthy runs that look much the same."""

import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc import constraints as c
from jaxmcmc.core.report import Reporter
from jaxmcmc.engine.job import make_job
from jaxmcmc.results.problems import Flags
from jaxmcmc.sampling.probes import probe

KEY = jax.random.key(0)
WALK = mc.RandomWalk()
BINARY = c.integer(0, 1)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")


def kinds(result):
    return [problem.kind for problem in result.problems]


def message(result, kind):
    return result.problems[kinds(result).index(kind)]


def normal(x):
    return -jnp.sum(x**2) / 2


# Outlying chains


def two_modes(x, second):
    centre, sd = second
    other = normal((x - centre) / sd) - jnp.sum(jnp.log(sd))
    return jnp.logaddexp(normal(x), other)


@pytest.mark.slow
def test_many_short_chains_with_a_few_in_another_mode():
    second = np.full(5, 3.0), np.full(5, 0.3)
    start = lambda key: 3 * jax.random.normal(key, (5,))  # noqa: E731
    result = mc.sample(KEY, two_modes, start, data=second, chains=1024, draws=100)
    apart = np.flatnonzero((result.draws.mean(axis=2) > 2).all(axis=1))
    assert apart.size and ", ".join(map(str, apart[:12])) in message(result, "outliers")
    healthy = mc.sample(
        KEY, two_modes, start, data=(0 * second[0], 1 + 0 * second[1]), chains=1024, draws=100
    )
    assert not healthy.problems


@pytest.mark.parametrize(
    ("size", "apart", "sd", "interface"),
    [slow(2, 2, 1.0, mc.run), slow(100, 1, 1.0, mc.sample)],
)
def test_one_chain_in_another_mode(size, apart, sd, interface):
    centre = np.where(np.arange(size) < apart, 12.0, 0)
    starts = np.random.default_rng(0).normal(size=(256, size))
    starts[77] += centre
    job = {"data": (centre, np.full(size, sd)), "draws": 100, "warmup": 0}
    result = interface(KEY, two_modes, mc.per_chain(starts), mc.HMC(0.3, 5), **job)
    assert message(result, "outliers").startswith("Chain 77 sat in another mode")


HEAVY = {
    "cauchy": lambda x: -jnp.sum(jnp.log1p(x**2)),
    "multivariate t": lambda x: -3 * jnp.log1p(jnp.sum((x - 0.9 * x.mean()) ** 2)),
}


@pytest.mark.parametrize("name", ["cauchy", slow("multivariate t")])
def test_chains_in_a_heavy_tail_are_not_in_another_mode(name):
    starts = np.random.default_rng(0).standard_cauchy((1024, 5))
    result = mc.sample(
        KEY, HEAVY[name], mc.per_chain(starts), mc.RandomWalk(1.0), draws=100, warmup=0
    )
    assert np.abs(result.draws).min(axis=1).max() > 100 and "outliers" not in kinds(result)


@pytest.mark.exhaustive
def test_many_short_chains_on_a_student_t_raise_nothing():
    def student(x, df):
        return -(df + 1) / 2 * jnp.sum(jnp.log1p(x**2 / df))

    start = lambda key: 3 * jax.random.normal(key, (5,))  # noqa: E731
    for df in 1.0, 3.0:
        result = mc.sample(KEY, student, start, data=df, chains=1024, draws=100)
        assert "outliers" not in kinds(result)


# Integers that never move


def labels(z, model):
    """Each label has a log odds, and two of them pay a penalty if they differ."""
    odds, penalties = model
    return odds @ z - jnp.sum(jnp.where(z[:, None] != z, penalties, 0))


def model(odds, *groups, penalty=np.inf):
    penalties = np.zeros((len(odds),) * 2)
    for group in groups:
        penalties[np.ix_(group, group)] = penalty
    return np.array(odds, float), penalties


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [np.inf, 20.0])
@pytest.mark.parametrize("interface", [mc.sample, mc.run])
def test_labels_that_must_change_together(penalty, interface):
    job = functools.partial(interface, KEY, labels, np.zeros(3, int), constraints=BINARY)
    stuck = job(data=model([2, 0, 0], [0, 1], penalty=penalty))
    assert message(stuck, "constant").startswith("x[0] (and 1 more) is constant")
    assert not job(data=model([-30, 0, 0], [0, 1], penalty=penalty)).problems


def test_labels_that_are_loosely_tied_are_right(expect):
    data = model([2, 0, 0], [0, 1], penalty=0.5)
    result = mc.sample(KEY, labels, np.zeros(3, int), constraints=BINARY, data=data)
    expect(result.draws[..., 0], 0.881)
    assert not result.problems


@pytest.mark.slow
@pytest.mark.parametrize(
    "groups", [[], [[3, 4]], [[2, 37]], [[5, 11, 12, 30]], [[1, 2, 3], [33, 35, 36]]]
)
def test_a_stuck_group_among_settled_labels(groups):
    odds = np.where(np.arange(40) % 10 == 9, 0, -40.0)
    odds[groups[0] if groups else []] = 0.3
    job = {"constraints": BINARY, "data": model(odds, *groups, penalty=30.0)}
    result = mc.sample(KEY, labels, np.zeros(40, int), **job)
    assert kinds(result) == ["constant"] * bool(groups)
    assert not groups or result.problems[0].startswith(
        f"x[{groups[0][0]}] (and {len(groups[0]) - 1} "
    )


TIES = {
    "equal": (lambda a, b: jnp.where(a == b, 2.0 * a, -jnp.inf), BINARY, 0),
    "unequal": (lambda a, b: jnp.where(a != b, 1.0 * a, -jnp.inf), BINARY, 1),
    "three values": (
        lambda a, b: jnp.where((a == b) & (a != 1), 0.0, -jnp.inf),
        c.integer(0, 2),
        0,
    ),
    "a fixed total": (lambda a, b: jnp.where(a + b == 10, 0.0, -jnp.inf), c.integer(0), 10),
}


@pytest.mark.parametrize(
    ("tie", "keep"),
    [
        ("equal", None),
        ("equal", lambda p: p["x"] + p["a"]),
        *(slow(t, None) for t in list(TIES)[1:]),
    ],
)
def test_stuck_labels_in_separate_leaves(tie, keep):
    joint, bounds, b = TIES[tie]
    result = mc.sample(
        KEY,
        lambda p: joint(p["a"], p["b"]) + normal(p["x"]),
        {"a": 0, "b": b, "x": 0.0},
        constraints={"a": bounds, "b": bounds},
        keep=keep,
    )
    assert message(result, "constant").startswith("a (and 1 more)")


@pytest.mark.parametrize("kernel", [None, mc.IntegerWalk()], ids=["default", "walk"])
def test_a_change_point_that_the_data_settle(kernel):
    y = np.where(np.arange(60) < 25, 0.0, 10.0)

    def change_point(k):
        return normal(y - jnp.where(jnp.arange(60) < k, 0, 10))

    result = mc.sample(KEY, change_point, 3, kernel, constraints=c.integer(0, 60), until_ess=500)
    assert (result.draws == 25).all() and not result.problems and "inf" not in str(result.summary())


def switch(p, model):
    """Two models of x, and a datum's log odds for the second."""
    shift, scale, odds = model
    sd = jnp.where(p["z"], scale, 1)
    return normal((p["x"] - shift * p["z"]) / sd) - jnp.log(sd) + odds * p["z"]


@pytest.mark.parametrize("interface", [mc.sample, slow(mc.run)])
def test_a_label_that_a_real_parameter_holds(interface):
    kernel = mc.Gibbs({"z": mc.Enumerate(), "x": mc.RandomWalk(2.0)})
    job = {"constraints": {"z": BINARY}, "draws": 2000}
    for data in (20.0, 1.0, 0.0), (0.0, 1e7, 0.0), (20.0, 1.0, -30.0), (0.0, 1.0, -30.0):
        if interface is mc.sample or data[1] == 1:  # float32 cannot resolve that curvature
            result = interface(KEY, switch, {"x": 0.0, "z": 0}, kernel, data=data, **job)
            assert kinds(result) == ["constant"] * (data[2] == 0)


@pytest.mark.slow
def test_a_change_point_between_unknown_rates():
    def change_point(p, y):
        rate = jnp.where(jnp.arange(40) < p["k"], *p["rates"])
        return jnp.sum(y * jnp.log(rate) - rate) - p["rates"].sum() / 50

    job = {"constraints": {"k": c.integer(0, 40), "rates": c.positive}}
    for seed in range(10):
        y = np.random.default_rng(seed).poisson(np.where(np.arange(40) < 15, 3, 60))
        result = mc.sample(KEY, change_point, {"k": 20, "rates": np.ones(2)}, data=y, **job)
        assert (result.draws["k"] == 15).all() and not result.problems


def test_an_integer_that_cannot_step_is_not_settled():
    spaced = lambda k: jnp.where(k % 1000 == 0, -abs(k) / 1e4, -jnp.inf)  # noqa: E731
    assert "frozen" in kinds(mc.sample(KEY, spaced, 0, mc.IntegerWalk(), constraints=c.integer()))


# Real entries that never move


@pytest.mark.slow
def test_constants_of_a_constraint_and_of_keep(tmp_path):
    def keep(p):
        effects = jnp.concatenate([jnp.zeros(1), p["b"]])
        return p | {"R": p["L"] @ p["L"].T, "effects": effects, "third": jnp.asarray(1 / 3)}

    result = mc.sample(
        KEY,
        lambda p: 4 * jnp.sum(jnp.log(jnp.diag(p["L"]))) + normal(p["b"]),
        {"L": np.eye(3), "b": np.zeros(2)},
        WALK,
        constraints={"L": c.correlation_cholesky},
        keep=keep,
        draws=2000,
        thin=4,
    )
    assert np.ptp(result.draws["R"][..., 2, 2]) > 0 and not result.problems
    result.save(tmp_path)
    for each in result, mc.load(tmp_path):
        text = each.summary().to_string()
        assert "inf" not in text and "nan" not in text and max(map(len, text.split())) < 11
        assert each.summary()["R[2, 2]"]["sd"] == 0
    for ax in mc.plots.density(result, names=["R[2, 2]", "effects[0]"]).axes:
        assert "constant" in ax.get_title() and not ax.patches
    assert not any("constant" in ax.get_title() for ax in mc.plots.density(result).axes)
    plt.close("all")


@pytest.mark.parametrize(
    ("keep", "chains"), [(None, 4), (lambda x: {"y": 2 * x}, 4), slow(jnp.exp, 1)]
)
def test_a_parameter_that_is_stuck_is_still_reported(keep, chains):
    first_only = lambda key, x: x.at[0].add(2 * jax.random.normal(key))  # noqa: E731
    kernel = mc.MetropolisHastings(first_only, symmetric=True)
    result = mc.sample(KEY, normal, np.zeros(2), kernel, keep=keep, chains=chains)
    assert message(result, "constant").startswith("x[1] is constant")
    assert "inf" in str(result.summary())


@pytest.mark.exhaustive
def test_a_deterministic_site_with_a_reference_level():
    import numpyro

    def regression():
        b = numpyro.sample("b", numpyro.distributions.Normal().expand([2]))
        numpyro.deterministic("effects", jnp.concatenate([jnp.zeros(1), b]))

    for chains in 1, 4:
        assert not mc.from_numpyro(regression).sample(KEY, chains=chains).problems


# Improper at an edge


def correlation(r):
    return np.array([[1, 0], [r, np.sqrt(1 - r**2)]])


def powers(*gaps):
    return lambda x, a: (a - 1) * sum(jnp.sum(jnp.log(gap(x))) for gap in gaps)


EDGES = {  # a density that is proper if a > 0, and a place near its edge
    "positive": (c.positive, powers(lambda x: x), [1e-200, 1e-6]),
    "denormal": (c.positive, powers(lambda x: x), 1e-306),
    "above 1": (c.interval(1, None), powers(lambda x: x - 1), 1 + 1e-9),
    "below -3": (c.interval(None, -3), powers(lambda x: -3 - x), -3 - 1e-15),
    "low end": (c.interval(0, 5), powers(lambda x: x), 1e-40),
    "high end": (c.interval(0, 0.3), powers(lambda x: 1 - x / 0.3), 0.3 - 1e-7),
    "simplex": (c.simplex, powers(lambda x: x[1]), [0.5, 1e-30, 0.5]),
    "corner": (c.simplex, lambda x, a: (a - 2) * jnp.log(x[1] + x[2]), [1, 1e-30, 3e-30]),
    "ordered": (c.ordered, powers(lambda x: x[2] - x[1]), [-1, 2, 2 + 1e-8]),
    "positive ordered": (c.positive_ordered, powers(lambda x: x[0]), [1e-80, 2]),
    "correlation": (
        c.correlation_cholesky,
        powers(lambda x: 1 - x[1, 0] ** 2),
        correlation(1e-9 - 1),
    ),
    "singular": (c.covariance, powers(jnp.linalg.det), [[4, 2 - 1e-7], [2 - 1e-7, 1]]),
    "variance": (c.covariance, lambda x, a: (a - 1.5) * jnp.log(x[0, 0]), [[1e-20, 0], [0, 1]]),
}


@pytest.mark.parametrize("name", EDGES)
def test_the_edge_of_every_constraint(name, x64):
    constraint, logdensity, place = EDGES[name]
    place = np.array(place, float)
    for a, improper in (-0.5, True), (0.0, True), (0.2, False), (1.0, False):
        template = jax.ShapeDtypeStruct(place.shape, float)
        target = make_job(logdensity, template, WALK, np.float64(a), constraint).target
        evaluate = lambda probes: np.asarray(lps(target, np.stack(probes)))  # noqa: B023, E731
        assert (probe(target, place[None], evaluate, False)["edge"] == 0) == improper


@jax.jit
def lps(target, positions):
    return jax.vmap(jax.vmap(target.lp_inside))(positions)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("interface", "keep"),
    [(mc.sample, lambda p: p["mu"]), slow(mc.run, None)],
)
def test_eight_schools_with_a_prior_of_one_over_tau(interface, keep, compiling):
    y, sd = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def schools(p, power):
        prior = jnp.where(p["tau"] > 0, power * jnp.log(p["tau"]), -jnp.inf)
        fit = normal((y - p["mu"] - p["tau"] * p["z"]) / sd)
        return prior + normal(p["z"]) + normal(p["mu"] / 5) + fit

    init, job = {"mu": 0.0, "tau": 1.0, "z": np.zeros(8)}, {"constraints": {"tau": c.positive}}
    assert "improper" not in kinds(interface(KEY, schools, init, data=-0.9, keep=keep, **job))
    with compiling() as compiled:
        result = interface(KEY, schools, init, data=-1.0, keep=keep, **job)
    assert "edge of the constraint on 'tau'" in message(result, "improper") and not compiled


@pytest.mark.parametrize("interface", [mc.sample, slow(mc.run)])
def test_a_proper_density_at_a_tiny_scale_is_not_improper(interface):
    def tiny(x):
        return normal(jnp.log(x / 1e-15)) - jnp.log(x)

    assert not interface(KEY, tiny, 1e-15, WALK, constraints=c.positive, draws=3000).problems


# Advice


def with_tally(draws, **counts):
    tally = {name: np.full(4, count) for name, count in (counts | {"accepted": 400}).items()}
    state = mc.State(draws[:, -1], None, None, np.ones(4, bool))
    return mc.Result(draws, {}, state, Flags({"": tally}, 500, Reporter(), {}))


MIXED = np.random.default_rng(0).normal(size=(4, 500))
APART = MIXED + np.array([[0], [0], [9], [9]])


def test_a_nan_gradient_is_named_only_as_a_cause():
    assert not with_tally(MIXED, nan_gradient=9).problems
    for result in with_tally(APART, nan_gradient=9), with_tally(MIXED, nan_gradient=9, diverging=1):
        cause, *symptoms = result.problems
        assert cause.kind == "nan_gradient" and "jnp.where" in cause and "z * p" in cause
        for advice in "more draws", "target_acceptance", "Tempering", "eparameterise":
            assert symptoms and advice not in " ".join(symptoms)


def test_advice_for_poor_mixing_follows_the_evidence():
    assert "mc.Tempering()" in message(with_tally(APART), "rhat")
    diverging = " ".join(with_tally(APART, diverging=50).problems)
    assert "non-centred" in diverging and "Tempering" not in diverging and "warm" not in diverging
