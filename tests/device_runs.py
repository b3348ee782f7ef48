"""What test_devices.py runs in processes of their own: FOLDER, and for a cluster PORT and RANK."""

import pickle
import sys
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxmcmc as mc
from jaxmcmc.sampling import programs, rounds

DATA = {"mean": np.array([1.0, -2.0]), "unused": np.nan, "key": None}


def normal(x, data):
    return -((x - data["mean"]) ** 2).sum() / 2


def walk(kernel=None, data=DATA, **options):
    options = {"chains": 7, "draws": 3000, "thin": 3, "keep_warmup": True} | options
    kernel = kernel or mc.RandomWalk(1.5)
    return mc.sample(jax.random.key(0), normal, np.zeros(2), kernel, data=data, **options)


def refusal(**options):
    try:
        walk(**options)
    except ValueError as error:
        return str(error)


def shared():
    fixed, tuned = walk(data=DATA | {"key": jax.random.key(1)}), walk(mc.RandomWalk())
    return {
        "fixed": (fixed.draws, fixed.warmup_draws, fixed.acceptance_rate, fixed.state.position),
        "tuned": tuned.draws,
        "tuned warm-up": tuned.warmup_draws,
        "one chain": walk(chains=1).draws,
        "until": walk(draws=100, until_ess=3000).draws,
    }


def one_process(folder):
    import many_devices

    found = shared()
    result, data = many_devices.main(["--chains", "257"])
    found["example"] = result.draws, data, [problem.kind for problem in result.problems]
    found["stepping"] = [
        (built.program if isinstance(built, programs.Stepping) else built)
        ._compiled.result()
        .as_text()
        for each in programs._cache.values()
        if each.layout
        for key, built in each._built.items()
        if key[0] in ("stepping", rounds._explore)
    ]
    walk(mc.RandomWalk(), draws=1000, checkpoint=folder / "run.mcmc")
    found["resumed"] = walk(mc.RandomWalk(), checkpoint=folder / "run.mcmc").draws

    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], "mine")):
        found["own mesh"] = walk(chains=3).draws

    first, second = jax.devices()[:2]
    with jax.default_device(second):
        found["chosen"] = walk(data=jax.device_put(DATA, first)).draws
    newest = next(reversed(programs._cache.values()))
    shardings = jax.tree.leaves(newest.begin._compiled.result().output_shardings)
    found["chosen devices"] = {device.id for each in shardings for device in each.device_set}
    return found


def cluster(folder, rank):
    found = shared()
    found["other data"] = refusal(data=DATA | {"mean": DATA["mean"] + rank})
    found["other draws"] = refusal(draws=10 + rank)
    found["checkpoint"] = refusal(checkpoint=folder / f"run{rank}.mcmc")
    with jax.default_device(jax.local_devices()[0]):
        found["alone"] = walk(data=DATA | {"mean": DATA["mean"] + rank}).draws
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore", mc.SamplingWarning)
    folder, rank = Path(sys.argv[1]), int(sys.argv[3]) if sys.argv[2:] else None
    jax.config.update("jax_num_cpu_devices", 3 if rank is None else 2)
    if rank is not None:
        address = f"127.0.0.1:{sys.argv[2]}"
        jax.distributed.initialize(
            address,
            2,
            rank,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    found = one_process(folder) if rank is None else cluster(folder, rank)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(found))
