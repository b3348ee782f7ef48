"""`in_lanes` computes what `vmap` does."""

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxmcmc.core.random import Stream
from jaxmcmc.tracing.batching import in_batches, in_lanes

RNG = np.random.default_rng(0)
MATRIX, INDEX = RNG.normal(size=(4, 6)), np.array([[0, 5], [2, 2], [4, 1]])


def arrays(x):
    square = x.reshape(2, 3)
    return (
        MATRIX @ x + x @ MATRIX.T + x @ x,
        square.T @ x[:2] + x[:2] @ square,
        square @ square.T,
        jnp.einsum("bik,kjb->bij", x.reshape(2, 3, 1), MATRIX[:1].reshape(1, 3, 2)),
        jnp.concatenate([x, np.ones(2)])[::-2] * np.arange(4),
        jnp.stack([x[0], 1.0, jnp.clip(x[1], -0.5, 0.5)]),
        jnp.pad(jnp.cumsum(x), (1, 0)),
        jnp.linalg.cholesky(square @ square.T + np.eye(2)),
        jnp.sort(x),
        jnp.float32(3),
    )


def indices(x):
    def density(x):
        return jnp.sum(jax.nn.log_sigmoid(x[INDEX]) * x.at[INDEX[0]].set(x[3])[:2])

    best, table = jnp.argmax(x), x.reshape(3, 2)
    return (
        jax.value_and_grad(density)(x),
        table[INDEX % 3, 1],
        x[best] + jnp.asarray(MATRIX)[0, best],
        x.at[best].add(1),
        lax.dynamic_update_slice(table, lax.dynamic_slice(table, (1, 0), (1, 2)), (2, 0)),
    )


def branches(x):
    three = lax.switch(jnp.argmax(x[:3]), [jnp.sin, jnp.cos, jnp.zeros_like], x)
    shared = lax.cond(jnp.asarray(MATRIX).sum() > 0, lambda: (x, 1.0), lambda: (np.ones(6), 2.0))
    return three, shared


def scans(x):
    def step(carry, row):
        first, second, count = carry  # the batch reaches `second` only in the second turn
        return (first * row[0] + row[1], first, count + 1), (second, count)

    return lax.scan(step, (1.0, 0.0, 0), (x, MATRIX[0]), reverse=True)


def loops(x):
    def grow(state):
        inner = lax.while_loop(lambda y: y < state[0] + abs(x[1]), lambda y: y + 0.5, 0.0)
        return 2 * state[0], state[1] + inner * x

    ragged = lax.while_loop(lambda state: state[0] < 2, grow, (x[0] ** 4 + 1e-3, 0 * x))
    return ragged, lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), (0, x))


def keys(x):
    key = jax.random.fold_in(jax.random.key(0), jnp.argmax(x))
    return jax.random.normal(key, (3,)), jax.random.gamma(jax.random.split(key)[1], abs(x))


def assert_same(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("function", [arrays, indices, branches, scans, loops, keys])
def test_lanes_agree_with_vmap(function, x64):
    rows = RNG.normal(size=(6, 6))  # square, so that no shape would reveal a swapped axis
    assert_same(*jax.jit(lambda x: (in_lanes(function)(x), jax.vmap(function)(x)))(rows))


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 16, 64])
def test_stragglers_and_remainders_change_nothing(width, x64):
    rows = RNG.normal(size=(41, 6))
    batched = in_batches(loops, width, ragged=True)
    assert_same(*jax.jit(lambda x: (batched(x), jax.vmap(loops)(x)))(rows))


def test_what_vmap_cannot_batch_goes_one_by_one(x64):
    rows = RNG.normal(size=(5, 3))
    on_host = in_lanes(lambda x: jax.pure_callback(np.subtract, x, np.ones(3), np.sum(x)))
    assert_same(jax.jit(on_host)(rows), 1 - np.repeat(rows.sum(1, keepdims=True), 3, 1))


def test_the_batch_stays_last(x64):
    def density(x):
        return jnp.sum(jax.nn.log_sigmoid(x @ MATRIX.T)) - x[INDEX].sum() * (x @ x)

    trace = jax.make_jaxpr(in_lanes(lambda x: (density(x), x.at[INDEX].add(1))))(np.ones((37, 6)))
    shapes = [v.aval.shape for equation in trace.eqns for v in equation.outvars]
    assert [shape for shape in shapes if 37 in shape[:-1]] == [(37, 6)]  # the result alone


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3,), (11,), (2, 3), (16,), (257,), (0,)])
def test_padding_changes_no_random_number(shape):
    def draw(word):
        stream = Stream((word, word), 5, np.float32)
        return stream.uniform(shape).ravel(), stream.normal(shape).ravel(), stream.uniform((1,))

    def one_by_one(word):
        stream, size = Stream((word, word), 5, np.float32), min(np.prod(shape), 12)
        return np.array([stream.uniform() for _ in range(size)])

    words = np.arange(3, dtype=np.uint32)
    alone, batched = jax.jit(draw)(words[2]), jax.jit(in_lanes(draw))(words)
    for x, y in zip(alone, batched):
        np.testing.assert_allclose(x, y[2], rtol=1e-5)
    np.testing.assert_array_equal(alone[0][:12], one_by_one(words[2]))
    last = Stream((words[2], words[2]), 5, np.float32).uniform((2 * np.prod(shape) + 1,))[-1]
    assert alone[2][0] == last


def test_a_batch_is_spared_the_padding():
    def draw(word):
        return Stream((word, word), 0, np.float32).normal((11,))

    words = np.arange(3, dtype=np.uint32)
    assert "jaxmcmc_padding" in str(jax.make_jaxpr(draw)(words[0]))
    assert "jaxmcmc_padding" not in str(jax.make_jaxpr(in_lanes(draw))(words))


@jax.jit
def with_padding(x):
    return x + 1


def checked(x):
    return eqx.error_if(x, jnp.any(x > 100), "too large") * 2


def checkpointed(x):
    def total(x):
        def turn(state):
            return state[0] + 1, state[1] * x

        limit = 1 + jnp.argmax(x)
        loop = {"max_steps": 8, "kind": "checkpointed"}
        return eqxi.while_loop(lambda state: state[0] < limit, turn, (0, x), **loop)[1].sum()

    return jax.value_and_grad(total)(x)


def referenced(x):
    total = jax.new_ref(x)
    total[1:] += x[:-1]
    return total[...]


def accumulated(x):
    total = jax.new_ref(jnp.zeros(6))  # which `vmap` leaves unbatched
    total[...] += x
    return total[...]


def loop_of_its_own_batch(x):
    return jax.vmap(lambda y: lax.while_loop(lambda z: z < 3, lambda z: z + 1, y))(x)


@pytest.mark.parametrize(
    "function",
    [with_padding, checked, checkpointed, referenced, accumulated, loop_of_its_own_batch],
)
def test_a_batch_gives_what_each_gives_alone(function, x64):
    rows = RNG.normal(size=(6, 6))
    assert_same(*jax.jit(lambda x: (in_lanes(function)(x), lax.map(function, x)))(rows))
