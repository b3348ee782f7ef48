"""An index out of range is refused wherever the density depends on it, and nowhere else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxmcmc import constraints as c
from jaxmcmc.core.arrays import template_of
from jaxmcmc.core.inputs import stage_density
from jaxmcmc.tracing.indexing import require_indices_in_range

pytestmark = pytest.mark.usefixtures("x64")

GROUPS = np.array([0, 2, 1, 2])


def check(terms, groups, constraints=(), s=0.0):
    """`terms(a, s, groups)`, at a start where all the effects and their scale are zero."""
    position = np.zeros(3), np.asarray(s)
    density = stage_density(
        lambda p, g: jnp.sum(terms(*p, g)), template_of(position), groups, np.dtype(float)
    )
    require_indices_in_range(density, position, constraints)


READS = {
    "scaled": lambda a, s, g: s * a[g],
    "jit": lambda a, s, g: s * jax.jit(lambda a, g: a[g])(a, g),
    "vmap": lambda a, s, g: jax.vmap(lambda i: s * a[i])(g),
    "scan": lambda a, s, g: lax.scan(lambda total, i: (total + s * a[i], None), 0.0, g)[0],
    "fori_loop": lambda a, s, g: lax.fori_loop(0, 4, lambda t, total: total + a[g[t]], 0.0),
    "cond": lambda a, s, g: lax.cond(s < 9, lambda: a[g].sum(), lambda: s),
    "checkpoint": lambda a, s, g: jax.checkpoint(lambda a: a[g])(a),
    "two axes": lambda a, s, g: (a * jnp.ones((4, 1)))[jnp.arange(4), g],
}


@pytest.mark.parametrize("read", READS)
def test_groups_numbered_from_one_are_refused(read):
    with pytest.raises(ValueError, match="index 3 of an axis of length 3"):
        check(READS[read], GROUPS + 1)


@pytest.mark.parametrize("read", READS)
def test_groups_in_range_compile_nothing(read, compiling):
    with compiling() as done:
        check(READS[read], GROUPS)
        check(lambda a, s, g: READS[read](a, s, g - 1), GROUPS + 1)
        check(lambda a, s, g: READS[read](a, s, jnp.asarray(GROUPS)), GROUPS)
    assert not done


def test_a_read_is_found_under_jit_and_inside_a_narrow_support():
    with pytest.raises(ValueError, match="index 3"):
        jax.make_jaxpr(
            lambda: check(READS["scaled"], GROUPS + 1, (c.real, c.interval(-0.01, 0.01)))
        )()


def test_integers_are_tried_at_both_ends(compiling):
    with compiling() as done:
        check(lambda a, k, g: a[k], GROUPS, (c.real, c.integer(0, 2)), s=0)
    assert not done
    for bounds, index in ((0, 3), 3), ((-4, 0), -4):
        with pytest.raises(ValueError, match=f"index {index} of"):
            check(lambda a, k, g: a[k], GROUPS, (c.real, c.integer(*bounds)), s=0)


def test_a_read_is_allowed_if_it_is_masked_or_clipped_on_purpose():
    def terms(a, s, g):
        masked = jnp.where(g < 3, a[g], 0) + (g < 3) * a[g]
        ahead = lax.scan(lambda t, _: (t + 1, a[t + 1]), 0, length=3)[1][:-1].sum()
        clipped = a.at[g].get(mode="clip") + a[jnp.clip(g, 0, 2)] + jnp.interp(s + 9, a, a)
        return s * (masked + ahead + clipped + a[-g])

    check(terms, np.arange(4))
