import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc import constraints as c
from jaxmcmc.engine.job import bare_target

KEY = jax.random.key(0)

# A constraint, a leaf's shape, and the entries of one value that its density is over.
EVERYTHING = (...,)
CASES = {
    "positive": (c.positive, (3,), EVERYTHING),
    "interval": (c.interval([-1, 0, 5], 7), (3,), EVERYTHING),
    "above": (c.interval(2, np.inf), (2,), EVERYTHING),
    "below": (c.interval(None, -2), (2,), EVERYTHING),
    "simplex": (c.simplex, (4,), slice(-1)),
    "ordered": (c.ordered, (4,), EVERYTHING),
    "positive_ordered": (c.positive_ordered, (4,), EVERYTHING),
    "correlation_cholesky": (c.correlation_cholesky, (4, 4), np.tril_indices(4, -1)),
    "covariance": (c.covariance, (3, 3), np.tril_indices(3)),
}


@pytest.mark.parametrize("name", CASES)
def test_round_trip_jacobian_and_batches(name, x64):
    constraint, shape, entries = CASES[name]
    x = np.random.default_rng(0).normal(size=constraint.free_shape((20, *shape)))
    x[0] = 0  # where a piecewise map changes branch

    @jax.jit
    def examine(x):
        value, total = constraint.constrain(x)
        each = jax.vmap(constraint.constrain)(x)
        slopes = jax.vmap(jax.jacfwd(lambda x: constraint.constrain(x)[0][entries]))(x)
        inside = jax.vmap(constraint.contains)(jnp.stack([value, -value, value * np.nan]))
        return value, total, each, slopes, constraint.unconstrain(value), inside

    value, total, (values, log_jacobians), slopes, back, inside = jax.device_get(examine(x))
    assert value.shape == (20, *shape) and constraint.fits(value.shape)
    assert inside.tolist() == [True, False, False]
    np.testing.assert_allclose(back, x, atol=1e-9)
    np.testing.assert_allclose(values, value, atol=1e-12)
    np.testing.assert_allclose(log_jacobians, np.linalg.slogdet(slopes)[1], atol=1e-9)
    np.testing.assert_allclose(total, log_jacobians.sum())


@pytest.mark.parametrize("name", list(CASES)[:-2])
def test_a_value_that_rounds_onto_the_boundary_has_no_mass(name):
    constraint, shape, _ = CASES[name]
    x = np.full(constraint.free_shape(shape), -200, np.float32)
    assert jax.jit(constraint.constrain)(x)[1] == -np.inf


@pytest.mark.slow
def test_many_leaves_go_through_in_batches_as_they_would_alone(x64):
    """Kinds are interleaved, bounds differ from leaf to leaf, and one kind is too few to stack."""
    kinds = [
        lambda i: (c.interval(-i, [1, 2 + i]), (3, 2)),
        lambda i: (c.interval(i, None), ()),
        lambda i: (c.simplex, (3,)),
        lambda i: (c.real, (i // 8,)),
    ]
    constraints, shapes = zip(*(kind(i) for i in range(9) for kind in kinds))
    target = bare_target([np.zeros(shape) for shape in shapes], list(constraints), None)
    rng = np.random.default_rng(0)
    free = [rng.normal(size=shape) for shape in target.free_shapes]
    x = np.concatenate([piece.ravel() for piece in free])

    values, total = jax.device_get(jax.jit(target.constrain)(x))
    alone = [constraint.constrain(piece) for constraint, piece in zip(constraints, free)]
    for value, (expected, _) in zip(values, alone, strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-12)
    np.testing.assert_allclose(total, sum(float(term or 0) for _, term in alone))
    np.testing.assert_allclose(jax.jit(target.unconstrain)(values), x, atol=1e-9)

    check = jax.jit(lambda value: (jnp.stack(target.inside(value)), target.contains(value)))
    assert check(values)[1]
    values[13] = np.float64(2.5)  # within the bounds of the leaves before it, but not its own
    inside, everywhere = check(values)
    assert np.flatnonzero(~inside).tolist() == [13] and not everywhere


def test_each_constraint_gives_a_known_law(expect):
    def logdensity(p):
        wishart = jnp.log(jnp.linalg.det(p["S"])) - jnp.trace(p["S"]) / 2  # 5 degrees of freedom
        return (
            2 * jnp.log(p["gamma"]) - 2 * p["gamma"]
            - jnp.sum(p["sorted"] ** 2) / 2
            + jnp.sum(np.array([1, 2, 4]) * jnp.log(p["weights"]))
            - jnp.sum(p["waits"])
            + p["below"]
            + 3 * jnp.log(p["L"][1, 1]) + 2 * jnp.log(p["L"][2, 2])  # LKJ(2)
            + wishart
        )  # fmt: skip

    leaves = {
        "gamma": (1.0, c.positive),
        "flat": (0.0, c.interval(-1, 3)),
        "below": (0.0, c.interval(-np.inf, 2)),
        "sorted": (np.arange(3.0), c.ordered),
        "weights": (np.full(3, 1 / 3), c.simplex),
        "waits": (np.array([1, 2]), c.positive_ordered),
        "L": (np.eye(3), c.correlation_cholesky),
        "S": (np.eye(2), c.covariance),
    }
    init, constraints = ({name: leaf[i] for name, leaf in leaves.items()} for i in range(2))
    result = mc.sample(
        KEY, logdensity, init, mc.RandomWalk(), constraints=constraints, draws=2000, thin=50
    )
    x = result.draws
    assert not result.problems
    expect(x["gamma"], 1.5), expect((x["gamma"] - 1.5) ** 2, 0.75)
    expect(x["flat"], 1), expect((x["flat"] - 1) ** 2, 4 / 3)
    expect(x["below"], 1)
    expect(x["sorted"], [-0.8463, 0, 0.8463])
    expect(x["weights"], [0.2, 0.3, 0.5])
    expect(x["waits"], [0.5, 1.5])
    expect((x["L"] @ x["L"].mT)[..., [1, 2, 2], [0, 0, 1]] ** 2, 1 / 6)
    expect(x["S"], 5 * np.eye(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: c.interval(1, 1),
        lambda: c.interval(np.nan, np.inf),
        lambda: c.interval(np.inf, np.inf),
        lambda: c.interval([0, -np.inf], 1),
        lambda: c.integer(0.5),
        lambda: c.integer(3, 2),
    ],
)
def test_bad_bounds_are_refused(make):
    with pytest.raises(ValueError, match=r"low|bound"):
        make()
