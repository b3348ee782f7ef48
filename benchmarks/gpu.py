"""On a machine with a GPU: check every sampler's answers there, and then time the default.

    python benchmarks/gpu.py

Each sampler draws from a target with known moments, in a process of its own, in float32 and with
the GPU named, so that no job is small enough to go to the CPU. It passes if every mean and mean
square is within 4.5 standard errors, and if a second call gives the same bits. The comparison with
ChEES and NUTS is that of `many_chains.py`, on 4,096 chains.
"""

import argparse
import multiprocessing
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the processes share the card

import jax
import jax.numpy as jnp
import numpy as np
from timing import cores

import jaxmcmc as mc
from jaxmcmc import dist

KEY, LIMIT, COPIES = 0, 4.5, 500
GROUP = np.arange(2 * COPIES) % 2
MEANS, SQUARES = [0, 0, 3], [1, 1, 12]


def logdensity(p):
    """x is standard normal, and s is Gamma(3, 1). The gradient of x[GROUP] adds into two places."""
    return -jnp.sum(p["x"][GROUP] ** 2) / (2 * COPIES) + 2 * jnp.log(p["s"]) - p["s"]


INIT, POSITIVE = {"x": np.zeros(2), "s": 1.0}, {"s": mc.constraints.positive}
WIDE = {"x": dist.StudentT(5.0, np.zeros(2), 1.2), "s": dist.Gamma(1.5, 0.4)}


def propose(key, p):
    x, s = jnp.split(jax.random.normal(key, (3,)), [2])
    return {"x": p["x"] + x, "s": p["s"] + 2 * s[0]}


def chains(kernel):
    def draw(key):
        options = {"constraints": POSITIVE, "chains": 256, "draws": 400, "dtype": np.float32}
        return mc.sample(key, logdensity, INIT, kernel, **options, diagnose=False).draws

    return draw


def particles(sampler, **options):
    def draw(key):
        draws = sampler(key, logdensity, WIDE, dtype=np.float32, **options).draws
        return jax.tree.map(lambda x: np.reshape(x, (20, -1, *x.shape[1:])), draws)

    return draw


EXACT = mc.Conditional(lambda p: dist.Gamma(3.0))
SAMPLERS = {
    "Auto": chains(mc.Auto()),
    "NUTS": chains(mc.NUTS()),
    "HMC": chains(mc.HMC()),
    "MALA": chains(mc.MALA()),
    "RandomWalk": chains(mc.RandomWalk()),
    "MetropolisHastings": chains(mc.MetropolisHastings(propose, symmetric=True)),
    "Independence": chains(mc.Independence(WIDE)),
    "Slice": chains(mc.Slice()),
    "Ensemble": chains(mc.Ensemble()),
    "Conjugate": chains(mc.Gibbs({"x": mc.Conjugate(), "s": mc.Conjugate()})),
    "EllipticalSlice": chains(mc.Gibbs({"x": mc.EllipticalSlice(dist.Normal(0, 2)), "s": EXACT})),
    "Tempering": chains(mc.Tempering()),
    "smc": particles(mc.smc, particles=20_000, constraints=POSITIVE),
    "sir": particles(mc.sir, proposals=10**6, draws=20_000),
    "rejection": particles(mc.rejection, draws=20_000),
}


def check(name):
    with jax.default_device(jax.local_devices()[0]):
        first, second = (SAMPLERS[name](jax.random.key(KEY)) for _ in range(2))
    same = all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second)))
    x = np.dstack([first["x"], first["s"]]).astype(float)
    errors = np.dstack([x - MEANS, x**2 - SQUARES])
    with jax.default_device("cpu"):
        z = np.max(np.abs(errors.mean((0, 1))) / mc.diagnostics.mcse(errors))
    bits = "the same bits" if same else "OTHER BITS"
    print(f"{name:20}{'right' if z < LIMIT else 'WRONG'}, z = {z:.1f}; {bits}", flush=True)
    return z < LIMIT and same


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("samplers", nargs="*", choices=SAMPLERS, help="by default, all")
    parser.add_argument("--answers", action="store_true", help="leave out the comparison")
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(min(cores(), len(SAMPLERS))) as pool:
        right = all(pool.map(check, options.samplers or SAMPLERS, chunksize=1))
    if not options.answers:
        import many_chains

        many_chains.main(["--chains", "4096", "--warmups", "100"])
    return right


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
