"""A NumPy log density with no gradient: the default beside emcee, by evaluations and by overhead.

    python benchmarks/blackbox.py [problems]

Both start from a naive point, and every evaluation counts, warm-up included. emcee has its default
move, 4 walkers a dimension (at least 32), and runs until it has as many effective draws as the
default has; of its chain, the discard that leaves the most is taken. The overhead is the time for
each evaluation of a density that costs next to nothing, less that density's own.
"""

import argparse
import time

import emcee
import jax
import numpy as np

import jaxmcmc as mc

RANDOM = np.random.default_rng(0)
TIMES = np.linspace(0, 10, 40)
DECAY = RANDOM.normal(3 * np.exp(-0.5 * TIMES) + 0.5, 0.2)
DESIGN = RANDOM.normal(size=(200, 10)) + RANDOM.normal(size=(200, 1))
LABELS = RANDOM.random(200) < 1 / (1 + np.exp(-DESIGN @ RANDOM.normal(0, 0.5, 10)))
WHITEN = np.linalg.qr(RANDOM.normal(size=(20, 20)))[0] / np.geomspace(0.1, 10, 20)


def banana(x):
    return -(x[0] ** 2) / 8 - 2 * (x[1] - x[0] ** 2 / 2) ** 2


def decay(x):
    """An exponential fit, with a log rate and a log sd."""
    mean = x[0] * np.exp(-np.exp(x[1]) * TIMES) + x[2]
    return -np.sum((DECAY - mean) ** 2) / 2 / np.exp(2 * x[3]) - 40 * x[3] - x @ x / 18


def logistic(x):
    return -np.logaddexp(0, np.where(LABELS, -1, 1) * (DESIGN @ x)).sum() - x @ x / 8


def correlated(x):
    return -np.sum(((x - 3) @ WHITEN) ** 2) / 2


def heavy(x):
    return -2.5 * np.log1p((x - np.arange(6)) ** 2 / 4).sum()


def skewed(x):
    sums = np.cumsum(x)
    return np.sum(2 * sums - np.exp(sums))


PROBLEMS = {banana: 2, decay: 4, heavy: 6, logistic: 10, skewed: 15, correlated: 20}


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, x):
        self.calls += 1
        with np.errstate(all="ignore"):
            return self.function(x)


def lowest_ess(draws):
    return np.min(mc.diagnostics.convergence(draws)[1:])


def ours(function, size, seed):
    counted = Counted(function)
    result = mc.sample(jax.random.key(seed), mc.blackbox(counted), np.zeros(size), diagnose=False)
    return lowest_ess(result.draws), counted.calls


def ensemble(function, size, seed):
    walkers = max(32, 4 * size)
    start = emcee.State(np.random.default_rng(seed).normal(0, 0.1, (walkers, size)))
    start.random_state = np.random.RandomState(seed).get_state()
    return emcee.EnsembleSampler(walkers, size, function), start


def theirs(function, size, seed, wanted):
    sampler, start = ensemble(counted := Counted(function), size, seed)
    while True:
        start = sampler.run_mcmc(start, max(200, sampler.iteration // 3))
        chain = sampler.get_chain(thin=1 + sampler.iteration // 2000).swapaxes(0, 1)
        ess = max(lowest_ess(chain[:, chain.shape[1] // share :]) for share in (2, 4, 10))
        if ess >= wanted:
            return ess, counted.calls


def overheads():
    """In microseconds."""

    def cheap(x):
        return -0.5 * x.dot(x)

    def each(run):
        run()
        counted.calls, began = 0, time.perf_counter()
        run()
        return (time.perf_counter() - began) / counted.calls * 1e6

    counted, start = Counted(cheap), np.zeros(5)
    density, (sampler, walkers) = mc.blackbox(counted), ensemble(counted, 5, 0)
    own = each(lambda: [counted(start) for _ in range(10_000)])
    runs = {
        "emcee, 32 walkers": lambda: sampler.run_mcmc(walkers, 1000),
        "4 chains": lambda: mc.sample(jax.random.key(0), density, start),
        "32 chains": lambda: mc.sample(jax.random.key(0), density, start, chains=32),
    }
    return {name: each(run) - own for name, run in runs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="*", choices=[each.__name__ for each in PROBLEMS])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    print("Evaluations for each effective draw, by the median run")
    for function, size in PROBLEMS.items():
        if function.__name__ in (options.problems or [function.__name__]):
            runs = [ours(function, size, seed) for seed in range(options.runs)]
            peers = [theirs(function, size, seed, ess) for seed, (ess, _) in enumerate(runs)]
            mine, peer = (np.median([n / ess for ess, n in each]) for each in (runs, peers))
            lowest = min(ess for ess, _ in runs)
            print(
                f"{function.__name__:11}{size:3} dimensions {mine:7.1f}, emcee {peer:7.1f}: "
                f"{peer / mine:4.1f}x (ESS at least {lowest:.0f})",
                flush=True,
            )
    for name, microseconds in overheads().items():
        print(f"Overhead with {name}: {microseconds:.1f} µs an evaluation")


if __name__ == "__main__":
    main()
