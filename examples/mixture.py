"""A mixture of two normals, by random-walk Metropolis, by rejection and by SIR."""

import argparse
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmcmc as mc


def logdensity(x):
    return jnp.logaddexp(jnp.log(0.3) - (x - 3) ** 2 / 10, jnp.log(0.7) - (x - 10) ** 2 / 3)


def describe(x, weights=None):
    """The mean, the variance and P(x < 6.5)."""
    mean = np.average(x, weights=weights)
    return mean, np.average((x - mean) ** 2, weights=weights), np.average(x < 6.5, weights=weights)


def exact():
    """The same three figures, and the log evidence, by the midpoint rule."""
    width = 0.001
    x = np.arange(-30, 40, width) + width / 2
    with jax.enable_x64(True):
        density = np.exp(jax.jit(logdensity)(x))
    return *describe(x, density), np.log(density.sum() * width)


def sample_all(draws):
    keys = jax.random.split(jax.random.key(0), 6)
    proposal = mc.dist.Normal(7.0, 5.0)

    def walk(key, logdensity, kernel):
        return mc.sample(key, logdensity, 0.0, kernel, draws=draws)

    with warnings.catch_warnings():  # two of these go wrong on purpose; main prints their problems
        warnings.simplefilter("ignore", mc.SamplingWarning)
        return {
            "steps of sd 5": walk(keys[0], logdensity, mc.RandomWalk(scale=5.0)),
            "steps of sd 0.1": walk(keys[1], logdensity, mc.RandomWalk(scale=0.1)),
            "tuned steps": walk(keys[2], logdensity, mc.RandomWalk()),
            # A flat density accepts every step, so the walk has nowhere to settle.
            "free walk": walk(keys[3], lambda x: 0.0, mc.RandomWalk(scale=5.0)),
            "rejection": mc.rejection(keys[4], logdensity, proposal, draws=4 * draws),
            "SIR": mc.sir(keys[5], logdensity, proposal, proposals=40 * draws, draws=4 * draws),
        }


def plot(results, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, result in results.items():
        figures = {"trace": mc.plots.trace(result)} if result.has_chains else {}
        if name != "free walk":
            figures["density"] = mc.plots.density(result, logdensity)
        for kind, figure in figures.items():
            figure.suptitle(name)
            figure.savefig(folder / f"mixture_{name.replace(' ', '_')}_{kind}.png")
            plt.close(figure)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=10_000, help="for each of four chains")
    parser.add_argument("--plots", type=Path, default=Path("plots"), help="a folder")
    options = parser.parse_args(arguments)

    results = sample_all(options.draws)
    for name, result in results.items():
        print(f"Mixture, {name}\n{result.summary()}")
        print(*(f"Problem: {problem}\n" for problem in result.problems), sep="")

    row = "{:16}{:10.3f}{:12.3f}{:12.3f}{:>14}{:>12}".format
    print(f"{'':16}{'mean':>10}{'variance':>12}{'P(x < 6.5)':>12}  log evidence  acceptance")
    *truth, log_evidence = exact()
    print(row("exact", *truth, f"{log_evidence:.3f}", ""))
    for name, result in results.items():
        evidence = "" if result.has_chains else f"{result.log_evidence:.3f}"
        rate = "" if name == "SIR" else f"{np.mean(result.acceptance_rate):.3f}"
        print(row(name, *describe(result.draws), evidence, rate))

    plot(results, options.plots)
    print(f"\nThe plots are in {options.plots.resolve()}\n")
    return results


if __name__ == "__main__":
    main()
