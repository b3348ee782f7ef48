"""How often the default sampler finds a second mode of equal mass, from a start in the first.

The first is a standard normal. The second has the given width, and lies in a random direction, so
it is no mirror image. Its distance is between centres, and at least eight times the wider width.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxmcmc as mc

RUNS, WIDTHS, DISTANCES = 10, (0.3, 1, 2), (20, 100)


def logdensity(x, other):
    return jnp.logaddexp(norm.logpdf(x).sum(), norm.logpdf(x, *other).sum())


def is_found(size, width, distance, seed):
    direction = np.random.default_rng(seed).normal(size=size)
    direction /= np.linalg.norm(direction)
    other = distance * direction, np.float64(width)
    result = mc.sample(jax.random.key(seed), logdensity, np.zeros(size), data=other, draws=200)
    return abs(np.mean(result.draws @ direction > distance / 2) - 0.5) < 0.15


if __name__ == "__main__":
    warnings.simplefilter("ignore", mc.SamplingWarning)
    cases = [(width, distance) for width in WIDTHS for distance in DISTANCES]
    print(f"Of {RUNS} runs, by (width, distance):", *cases)
    for size in 1, 3, 10, 30:
        found = [sum(is_found(size, *case, seed) for seed in range(RUNS)) for case in cases]
        print(f"{size:3} dimensions", *found, flush=True)
