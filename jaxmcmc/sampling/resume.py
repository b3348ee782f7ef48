"""What ties a run to its checkpoint: the job's identity, and its `Place` as plain arrays."""

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.engine.starts import Starts
from jaxmcmc.results.storage.identity import digests
from jaxmcmc.results.storage.trees import recast, same_layout
from jaxmcmc.sampling.legs import Chains
from jaxmcmc.sampling.programs import custom_behaviour
from jaxmcmc.sampling.stepper import Place, Stepper


def identify(stepper: Stepper, starts: Starts, data: PyTree) -> dict[str, str]:
    """By the argument to blame. A change may show in later entries too, so order counts."""
    job, schedule = stepper.job, stepper.schedule
    return digests(
        {
            "key": tuple(map(int, stepper.seed)),
            "chains": schedule.chains,
            "thin": schedule.thin,
            "keep_warmup": bool(stepper.keep_warmup),
            "dtype": job.target.dtype,
            "data": [x for x in jax.tree.leaves(data) if isinstance(x, np.ndarray | jax.Array)],
            "init": (starts.positions, jax.tree.leaves(starts.tuning)),
            "constraints": job.target.constraints,
            "logdensity": job.target,
            "kernel": (job.kernel, custom_behaviour(job)),
            "keep": job.keep,
            "warmup": (schedule.warmup, schedule.flexible, schedule.round_length),
        }
    )


def pack(stepper: Stepper, place: Place) -> PyTree:
    if place.rounds is not None:
        return {"rounds": stepper.joined(place.rounds)}
    steps, warmed = place.groups[0].steps, -1 if place.warmed is None else place.warmed
    chains = stepper.groups.join([each[1:] for each in place.groups])
    return {"steps": steps, "warmed": warmed, "tuning": place.tuning, "chains": chains}


def unpack(stepper: Stepper, packed: PyTree, start: Place) -> Place | None:
    """None if the library now keeps another kind of state."""
    if "rounds" in packed:
        like = stepper.rounds and stepper.rounds.start.output
        fits = same_layout(packed["rounds"], like)
        return start._replace(rounds=recast(packed["rounds"], like)) if fits else None
    steps, warmed, chains = int(packed["steps"]), int(packed["warmed"]), packed["chains"]
    points, positions, tally, _ = stepper.sampler.program.output
    like = start.tuning, [(points, positions, tally) if steps else (points, None, None)]
    found = packed["tuning"], stepper.groups.split(chains)
    if not same_layout((found[0], found[1][:1]), like):
        return None
    groups = [Chains(steps, *recast(each, like[1][0])) for each in found[1]]
    tuning = jax.device_put(recast(found[0], start.tuning))
    return Place(tuning, groups, warmed=None if warmed < 0 else warmed)
