"""The rules of broadcasting and type promotion that the library is written for."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """JAX's defaults. A stricter setting is for users' functions, which are staged first."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
