"""The survey of what follows sampling: diagnostics, the summary, plots and files."""

import functools
import io
import itertools
import tempfile
from pathlib import Path

import arviz
import jax
import matplotlib.pyplot as plt
import numpy as np
from arviz_stats.base import array_stats
from diagnostics import jobs
from matplotlib.collections import LineCollection
from scipy.stats import rankdata
from survey_models import Race, blur, sweep

import jaxmcmc as mc

FOLDER = tempfile.TemporaryDirectory()
AXES = {
    "draws": lambda draws: (4, draws, 3),
    "chains": lambda chains: (chains, 100, 3),
    "dims": lambda dimensions: (4, 200, dimensions),
}


@functools.cache
def result_of(chains, draws, dimensions):
    """Of a chain that mixes in any dimension, and repeats some of its draws as most do."""
    model, options = blur(dimensions), {"progress": False, "diagnose": False, "warmup": 0}
    job = model.logdensity, model.init, mc.HMC(0.9 / dimensions**0.25, steps=3)
    return mc.sample(
        jax.random.key(0), *job, data=model.data, chains=chains, draws=draws, **options
    )


def diagnostic(name, result):
    ours, peer = jobs(len(result.draws))[name]
    return Race({"": lambda: ours(result.draws)}, lambda: peer(result.draws))


def pareto(size):
    log_weights = np.random.default_rng(0).normal(size=size)
    return Race(
        {"": lambda: mc.diagnostics.pareto_k(log_weights)},
        lambda: array_stats.pareto_khat(log_weights[None], tail="right", log_weights=True),
    )


def summary(result):
    converted = arviz.from_dict({"posterior": {"x": result.draws}})
    return Race({"": lambda: str(result.summary())}, lambda: str(arviz.summary(converted)))


def plain_panels(draw, x):
    figure, axes = plt.subplots(1, 3, figsize=(10.8, 3.4), layout="constrained")
    for index, ax in enumerate(axes):
        draw(ax, x[..., index])
        ax.set_title(f"x[{index}]")
    return figure


def plain_ranks(ax, x):
    bins = (rankdata(x).reshape(x.shape) - 1) * 20 // x.size
    ax.imshow([np.bincount(chain.astype(int), minlength=20) for chain in bins], aspect="auto")


def plain_lines(ax, x):
    points = np.stack(np.broadcast_arrays(np.arange(x.shape[1]), x), axis=-1)
    ax.add_collection(LineCollection(points, linewidth=0.7))
    ax.autoscale()


def plain_autocorrelation(ax, x):
    plain_lines(ax, array_stats.autocorr(x, axis=1)[:, :50])


def plain_pairs(x):
    figure, axes = plt.subplots(3, 3, figsize=(6, 6.7), layout="constrained")
    x = x.reshape(-1, 3)
    for row, column in itertools.product(range(3), repeat=2):
        if column > row:
            axes[row, column].remove()
        elif column == row:
            axes[row, column].stairs(*np.histogram(x[:, row], 50), fill=True)
        else:
            axes[row, column].hist2d(x[:, column], x[:, row], 50)
    return figure


PLAIN_PLOTS = {
    "trace": functools.partial(plain_panels, plain_lines),
    "density": functools.partial(
        plain_panels, lambda ax, x: ax.stairs(*np.histogram(x, 100), fill=True)
    ),
    "autocorrelation": functools.partial(plain_panels, plain_autocorrelation),
    "rank": functools.partial(plain_panels, plain_ranks),
    "pairs": plain_pairs,
}


def plot(name, result):
    """Three variables, drawn and written as a PNG."""

    def written(figure):
        figure.savefig(io.BytesIO())
        plt.close(figure)

    plt.switch_backend("agg")
    written(plain_panels(lambda ax, x: None, result.draws))  # so that neither side loads the fonts
    return Race(
        {"": lambda: written(getattr(mc.plots, name)(result, max_variables=3))},
        lambda: written(PLAIN_PLOTS[name](result.draws[..., :3])),
    )


def save(result):
    """Ours also waits until the disk has the file, which `savez` does not."""
    ours, peer = Path(FOLDER.name, "ours.mcmc"), Path(FOLDER.name, "peer.npz")
    return Race(
        {"": lambda: result.save(ours)}, lambda: np.savez(peer, draws=result.draws, **result.stats)
    )


def load(result):
    saving = save(result)
    saving.ours[""](), saving.peer()
    return Race(
        {"": lambda: mc.load(Path(FOLDER.name, "ours.mcmc")).draws.sum()},
        lambda: dict(np.load(Path(FOLDER.name, "peer.npz")))["draws"].sum(),
    )


def over(name, peer, build, **sizes):
    """A sweep along each of the given axes."""

    def along(axis, size):
        return build(result_of(*AXES[axis](size)))

    return [
        case
        for axis, each in sizes.items()
        for case in sweep(f"{name} {axis}", peer, "call", functools.partial(along, axis), each)
    ]


def diagnostic_cases(name):
    chains = CHAINS if name == "convergence" else ()
    build = functools.partial(diagnostic, name)
    return over(name, "ArviZ", build, draws=DRAWS, chains=chains, dims=[1000])


def plot_cases(name):
    build = functools.partial(plot, name)
    return over(f"plot {name}", "Matplotlib", build, draws=DRAWS, chains=[1600])


DRAWS, CHAINS, DIMENSIONS = (1000, 10_000, 100_000), (1600, 16_384), (1000, 10_000)

CASES = [
    *(case for name in jobs(2) for case in diagnostic_cases(name)),
    *sweep("pareto_k weights", "ArviZ", "call", pareto, (10_000, 100_000, 1_000_000)),
    *over("summary", "ArviZ", summary, draws=DRAWS, dims=[1000]),
    *(case for name in PLAIN_PLOTS for case in plot_cases(name)),
    *over("save", "numpy.savez", save, draws=DRAWS, chains=CHAINS, dims=DIMENSIONS),
    *over("load", "numpy.load", load, draws=DRAWS, chains=CHAINS, dims=DIMENSIONS),
]
