"""Random numbers addressed by (seed, step, slot).

Each number is a Threefry-2x32 hash of its address, as in `jax.random`, but no key is split or
folded on the way. A kernel asks for the noise of one step, a driver maps that request over a
block of steps, and the numbers do not depend on where the blocks begin and end.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import computed_once, namespace
from jaxmcmc.core.backend import policy
from jaxmcmc.core.markers import padding

Seed = tuple[Any, Any]
"""Two uint32 arrays of one shape."""

Shape = tuple[int, ...]

MAX_STEPS = 2**30
"""Steps per chain in one phase of a run. Step numbers are int32, with room for a last block."""

# Step numbers past any run, which keep derived seeds apart from the user's own `split(key)`.
STARTING, WARMING, SAMPLING, CHECKING, SEARCHING, APPLYING = 0xA0000000 + np.arange(6, dtype="u4")

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_SINE_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(11)]


def threefry(seed: Seed, high: Any, low: Any) -> Seed:
    """The 20-round block cipher of Salmon et al. (2011), for NumPy or JAX arrays."""
    schedule = (seed[0], seed[1], seed[0] ^ seed[1] ^ np.uint32(0x1BD11BDA))
    a, b = high + schedule[0], low + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + np.uint32(group))
    return a, b


_hash = jax.jit(threefry)  # traced once per shape rather than once per use


def seed_of(key: Any) -> Seed:
    """The seed of a typed or legacy JAX key."""
    typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    legacy = getattr(key, "dtype", None) == np.uint32 and key.ndim == 1 if not typed else False
    if not (typed and key.ndim == 0) and not legacy:
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0); got {key!r}")
    words = jax.random.key_data(key) if typed else key
    if words.shape != (2,):
        words = jax.random.bits(key, (2,), np.uint32)
    words = namespace(words).asarray(words)
    return words[0], words[1]


def chain_seeds(seed: Seed, purpose: np.uint32, chains: int) -> Seed:
    """A seed for each chain, whatever the number of chains."""
    index = np.arange(chains, dtype=np.uint32)
    if namespace(seed) is jnp:
        return _hash(seed, purpose, index)
    return threefry((seed[0][None], seed[1][None]), purpose, index)


def key_template() -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), jax.random.key_dtype("threefry2x32"))


def key_of(seed: Seed) -> jax.Array:
    return jax.random.wrap_key_data(jnp.stack(seed, axis=-1), impl="threefry2x32")


class Stream:
    """The random numbers of one step. Each request takes the next unused slots."""

    def __init__(self, seed: Seed, step: Any, dtype: Any, common: Seed | None = None) -> None:
        self.dtype, self._common = np.dtype(dtype), seed if common is None else common
        self._seed, self._step, self._used = seed, jnp.asarray(step).astype(np.uint32), 0

    def seed(self, shape: Shape = ()) -> Seed:
        """64 random bits for each element, enough to start a stream of its own."""
        size = math.prod(shape)
        slots = lax.iota(np.uint32, size).reshape(shape) if shape else np.uint32(0)
        slots, self._used = slots + np.uint32(self._used), self._used + size
        return _hash(self._seed, self._step, slots)

    def fork(self, common: bool = False) -> Seed:
        """A seed for a stream that is not forked again; if `common`, all chains get the same one.

        Threefry's keys may be as alike as its counters, so this needs no hash to compile.
        """
        self._used += 1
        high, low = self._common if common else self._seed
        return high ^ self._step, low ^ np.uint32(self._used)

    def key(self) -> jax.Array:
        """A key for `jax.random`."""
        return key_of(self.seed())

    def uniform(self, shape: Shape = ()) -> jax.Array:
        """Symmetric about one half, and never 0 or 1."""
        return self._fill(_uniform, shape)

    def log_uniform(self, shape: Shape = ()) -> jax.Array:
        return jnp.log(self.uniform(shape))

    def normal(self, shape: Shape = ()) -> jax.Array:
        """Exactly symmetric, out to 8.5 standard deviations in float64 and 5.7 in float32."""
        return self._fill(_normal, shape)

    def _fill(self, convert: Callable[[Seed, np.dtype], jax.Array], shape: Shape) -> jax.Array:
        """A CPU makes 16 numbers several times sooner than 11, since they fill its vectors."""
        size, vector = int(math.prod(shape)), policy().vector_bytes // self.dtype.itemsize or 1
        spare = -size % min(vector, 1 << (size - 1).bit_length())
        if not spare or size > 256:
            return convert(_bits(self.seed(shape), self.dtype), self.dtype)
        padded = padding.bind(convert(_bits(self.seed((size + spare,)), self.dtype), self.dtype))
        self._used -= spare
        return lax.optimization_barrier(padded[:size]).reshape(shape)


def rough_uniforms(seed: Seed, index: Any, count: int, dtype: Any) -> jax.Array:
    """From a multiplicative hash, which compiles quickly. They are for choices on whose law no
    kernel's invariance depends, such as a trajectory's length."""
    odd = np.uint32([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35])
    bits = seed[0] * odd[0] + seed[1] * odd[1] + np.arange(count, dtype=np.uint32)
    bits += jnp.asarray(index).astype(np.uint32) * np.uint32(count)
    for multiplier in odd:
        bits = (bits ^ (bits >> 16)) * multiplier
    return ((bits >> 9).astype(dtype) + 0.5) / 2**23


def stream_in_loop(seed: Seed, step: Any, dtype: Any) -> Stream:
    """The barrier keeps the hash in one piece: XLA would hoist its parts, and compile each."""
    seed, step = lax.optimization_barrier((seed, step))
    return Stream(seed, step, dtype)


def _bits(words: Seed, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """As many as the dtype has, and the low word."""
    high, low = words
    if dtype != np.float64:
        return high, low
    bits = (high.astype(np.uint64) << 32) | low.astype(np.uint64)
    # Fused with the arithmetic that follows, a hash takes a CPU three times as long.
    bits = computed_once(bits)
    return bits, bits.astype(np.uint32)


def _uniform(bits: tuple[jax.Array, jax.Array], dtype: np.dtype) -> jax.Array:
    """Midpoints of equal cells: fill the mantissa of a number in [1, 2), then shift it down."""
    info = np.finfo(dtype)
    mantissa = bits[0] >> (info.bits - info.nmant)
    one = np.ones((), dtype).view(mantissa.dtype)
    return lax.bitcast_convert_type(mantissa | one, dtype) - (1 - info.epsneg)


@functools.partial(jax.jit, static_argnums=1)
def _normal(words: Seed, dtype: np.dtype) -> jax.Array:
    """By Box and Muller, which vectorises better than the inverse error function."""
    radius = jnp.sqrt(-2 * jnp.log(_uniform(words, dtype)))
    # The sign and the angle's leading digits are the 12 bits that the radius leaves unused. Its
    # other digits are the radius's last ones, which matter to neither beyond one part in 2**32.
    bits = (words[1] << 20) | (words[1] >> 12)
    angle = ((bits & 0x7FFFFFFF).astype(np.int32).astype(dtype) + 0.5) * (math.pi / 2**32)
    # Within a quarter turn of zero the series is exact to rounding, and twice as fast as jnp.sin.
    square, series = angle * angle, jnp.zeros_like(angle)
    for coefficient in reversed(_SINE_SERIES[: 7 if dtype == np.float32 else None]):
        series = series * square + coefficient
    return jnp.where(bits >> 31 == 0, radius, -radius) * angle * series
