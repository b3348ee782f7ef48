"""One call of `sample`: it checks the starts, decides when to stop, and builds the result."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, bytes_of, take
from jaxmcmc.core.inputs import nan_in
from jaxmcmc.core.random import CHECKING, MAX_STEPS, chain_seeds
from jaxmcmc.core.state import State
from jaxmcmc.core.target import Point
from jaxmcmc.engine.phases import begin_chains
from jaxmcmc.engine.starts import Starts, require_footing
from jaxmcmc.results.problems import Problem, wrong_conditionals
from jaxmcmc.results.result import Result
from jaxmcmc.sampling import goal, resume
from jaxmcmc.sampling.crew import Crew
from jaxmcmc.sampling.finalize import Checks, Record, finalize
from jaxmcmc.sampling.legs import Chains
from jaxmcmc.sampling.stepper import Place, Stepper
from jaxmcmc.sampling.stores import allocate


class Runner:
    def __init__(self, stepper: Stepper, until_ess: float | None, diagnose: bool) -> None:
        self.stepper, self.diagnose = stepper, diagnose
        self.job, self.schedule, self.store = stepper.job, stepper.schedule, stepper.store
        self.auditor = stepper.programs.auditor(self.job)
        schedule, row = self.schedule, stepper.row
        warmup_rows = schedule.warmup // schedule.thin if stepper.keep_warmup else 0
        self.store.require_room(row, schedule.draws, besides=warmup_rows * bytes_of(row[0]))
        self.store.reserve("draws", row, schedule.draws)
        if stepper.keep_warmup:
            self.store.reserve("warmup", row[0], warmup_rows)
        self.goal = None
        if until_ess is not None:
            cap = min(goal.MOST_DRAWS, self.store.most_rows(row), MAX_STEPS // schedule.thin)
            self.goal = goal.Goal(until_ess, cap)

    def run(self, starts: Starts, data: PyTree, progress: bool | None) -> Result:
        schedule, stepper, checkpoint = self.schedule, self.stepper, self.store.checkpoint
        total = schedule.chains * (schedule.warmup + schedule.steps)
        self.starts, (self.place, lp) = starts, self._begin(starts, data)
        with contextlib.ExitStack() as stack:
            crew = stack.enter_context(Crew(stepper.groups.number, total, progress))
            if checkpoint:
                stack.callback(checkpoint.close)
                self._resume(resume.identify(stepper, starts, data), lp, crew)
            try:
                self._follow(stepper.warm_up(self.place, crew))
                result = self._sample(crew)
            except KeyboardInterrupt:
                if checkpoint:
                    checkpoint.flush()
                if self.place.steps < schedule.thin:
                    raise
                return self._interrupted()
            except OSError as error:
                if checkpoint:
                    error.add_note(f"{checkpoint.path} still holds its last save.")
                raise
            if checkpoint:
                checkpoint.finish(result, resume.pack(stepper, self.place))
            return result

    def _begin(self, starts: Starts, data: PyTree) -> tuple[Place, np.ndarray]:
        stepper = self.stepper
        points, footing, untuned = stepper.programs.begin(stepper.leaves, starts.positions)
        if starts.earlier is not None:
            points = jax.jit(begin_chains)(self.job, starts.positions, starts.earlier)[0]
        groups = stepper.groups.split(jax.tree.map(np.asarray, points))
        tuning = jax.device_put(starts.tuning) if starts.resumed else untuned
        require_footing(self.job, footing, starts.positions, data)
        if wrong := wrong_conditionals(self._audit(tuning, starts.positions)):
            raise ValueError(wrong)
        if self.job.target.density is None and (name := nan_in(data)):
            # With no density to evaluate, a trial sweep shows whether the NaN matters.
            tally = stepper.chunk(tuning, stepper.seeds(CHECKING)[0], groups[0], 0, 1)[2]
            for block, counts in tally.items():
                if np.any(counts["invalid"]):
                    raise ValueError(
                        f"Cannot start chain {np.argmax(counts['invalid'])}: the draw of "
                        f"{block!r} is not valid, and {name} holds a NaN. Drop or fill it."
                    )
        return Place(tuning, [Chains(0, each) for each in groups]), np.asarray(footing.lp)

    def _resume(self, identity: dict[str, str], lp: np.ndarray, crew: Crew) -> None:
        checkpoint = self.store.checkpoint
        assert checkpoint
        if (packed := checkpoint.open(identity, lp)) is None:
            self._follow(iter([self.place]))
            return
        if not (place := resume.unpack(self.stepper, packed, self.place)):
            checkpoint.refuse("its chains' state does not fit this version of the kernel")
        self.place, total = place, self.schedule.warmup + self.schedule.steps
        done = int(place.rounds.done) if place.rounds else place.groups[0].steps
        done += 0 if place.warmed is None else self.schedule.warmup
        crew.expect(-self.schedule.chains * min(done, total))

    def _follow(self, places: Iterator[Place]) -> None:
        for self.place in places:
            if self.store.checkpoint:
                self.store.checkpoint.record(functools.partial(self._snapshot, self.place))

    def _sample(self, crew: Crew) -> Result:
        draws, thin = self.schedule.draws, self.schedule.thin
        while True:
            self._follow(self.stepper.sample(self.place, crew, draws))
            result = self._result(draws, self.diagnose)
            wanted, shortfall = self.goal.wanted(result, draws) if self.goal else (draws, None)
            if wanted == draws:
                return _diagnosed(self._result(draws, True, shortfall) if shortfall else result)
            del result  # so that its draws are freed once they have been copied
            self.store.reserve("draws", self.stepper.row, wanted)
            new_steps = max(0, wanted * thin - max(draws * thin, self.place.steps))
            crew.expect(self.schedule.chains * new_steps)
            draws = wanted

    def _interrupted(self) -> Result:
        draws = self.place.steps // self.schedule.thin
        draws = draws if self.goal else min(draws, self.schedule.draws)
        cure = "Make the same call" if self.store.checkpoint else "Pass result.state as init"
        text = f"The run was interrupted after {draws:,} draws in each chain. {cure} to go on."
        try:
            return _diagnosed(self._result(draws, self.diagnose, Problem("interrupted", text)))
        except KeyboardInterrupt:
            text += " R-hat and ESS were not checked."
            return self._result(draws, False, Problem("interrupted", text))

    def _result(self, draws: int, diagnose: bool, shortfall: Problem | None = None) -> Result:
        place, job = self.place, self.job
        state, tally = self._state(place)
        checks = Checks(self._evaluate, self._audit(place.tuning, state.position), np.True_)
        warmup_draws = None
        if self.stepper.keep_warmup:
            warmup_draws = self.store.read("warmup", (place.warmed or 0) // self.schedule.thin)
        kept, stats = self.store.read("draws", draws)
        record = Record(kept, stats, warmup_draws, state, tally, place.steps)
        return finalize(job, record, checks, diagnose, shortfall)

    def _snapshot(self, place: Place) -> tuple[Result, PyTree]:
        """What a checkpoint saves beside its rows."""
        chains, draws = self.schedule.chains, place.steps // self.schedule.thin
        if place.steps:
            state, tally = self._state(place)
        else:
            state = State(self.starts.positions, Point(None), None, np.ones(chains, bool))
            tally = {}
        reached = f"had {draws:,} draws in each chain" if place.steps else "was warming up"
        text = f"This run is unfinished: it {reached} when it was last saved."
        rows = allocate(self.stepper.row, chains, 0)
        warmup_draws = rows[0] if self.stepper.keep_warmup else None
        record = Record(rows[0], rows[1], warmup_draws, state, tally, place.steps)
        result = finalize(self.job, record, None, False, Problem("unfinished", text))
        return result, resume.pack(self.stepper, place)

    def _state(self, place: Place) -> tuple[State, PyTree]:
        points, positions, tally = self.stepper.groups.join([each[1:] for each in place.groups])
        valid = np.ones(self.schedule.chains, bool)
        return State.of_chains(positions, points, jax.device_get(place.tuning), valid), tally

    def _evaluate(self, probes: list[PyTree]) -> np.ndarray:
        begin, leaves = self.stepper.programs.begin, self.stepper.leaves
        return np.stack([begin(leaves, positions)[1].lp for positions in probes])

    def _audit(self, tuning: PyTree, positions: PyTree) -> dict[str, Any]:
        if not self.auditor:
            return {}
        first = take((chain_seeds(self.stepper.seed, CHECKING, 1), positions), 0)
        return jax.device_get(self.auditor(self.stepper.leaves, tuning, *first))


def _diagnosed(result: Result) -> Result:
    """Find the problems now, while Ctrl-C still returns the draws."""
    _ = result.problems
    return result
