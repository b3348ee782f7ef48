"""The Student-t density in several dimensions, for the proposals that kernels fit."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def log_student(squares: jax.Array, freedom: Any, size: int) -> jax.Array:
    """At these squared lengths, up to (size / 2) log pi. The degrees of `freedom` are static."""
    lgamma, df = np.vectorize(math.lgamma), np.asarray(freedom, float)
    constant = lgamma((df + size) / 2) - lgamma(df / 2) - size / 2 * np.log(df)
    df, constant = np.array([df, constant], squares.dtype)
    return constant - (df + size) / 2 * jnp.log1p(squares / df)
