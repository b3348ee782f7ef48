"""One call of `sample`: it checks the starts, runs the one host loop, and builds the result."""

import contextlib
import functools
import os
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, bytes_of, fetched, repeat, take, template_of
from jaxmcmc.core.inputs import nan_in
from jaxmcmc.core.random import CHECKING, MAX_STEPS, chain_seeds
from jaxmcmc.core.state import State
from jaxmcmc.core.target import Point
from jaxmcmc.engine.begin import begin_chains, require_sound_starts
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.prepare import Setup
from jaxmcmc.gibbs.audit import audit, has_conditionals
from jaxmcmc.results.problems import Problem, wrong_conditionals
from jaxmcmc.results.result import Result
from jaxmcmc.results.storage.identity import digests
from jaxmcmc.sampling import goal
from jaxmcmc.sampling.devices import across_processes, require_agreement
from jaxmcmc.sampling.finalize import Checks, Record, finalize
from jaxmcmc.sampling.modes import Explorer, searches
from jaxmcmc.sampling.programs import SEED
from jaxmcmc.sampling.recentring import better_job, is_recentred, recentred
from jaxmcmc.sampling.resume import RunState, identify
from jaxmcmc.sampling.stepper import Stepper
from jaxmcmc.sampling.stores import InMemory, OnDisk, allocate
from jaxmcmc.sampling.threads import ThreadPool


class Host:
    def __init__(
        self, setup: Setup, data: PyTree, keep_warmup: bool, path: str | os.PathLike[str] | None
    ) -> None:
        self.setup, self.data, self.keep_warmup, self.path = setup, data, keep_warmup, path
        self.job, self.schedule = job, schedule = setup.job, setup.schedule
        self.store = InMemory(schedule.chains) if path is None else OnDisk(schedule.chains, path)
        self.store.require_room(job.kept_template, schedule.draws)  # before anything is compiled
        schedule.require_countable()
        self.stepper = Stepper(setup, keep_warmup, self.store)
        self.programs, self.leaves = self.stepper.programs, self.stepper.leaves
        self.programs.begin.compile()
        row, rounds = self.stepper.row, self.stepper.rounds
        self.explorer = Explorer(setup, rounds) if searches(setup) else None
        self.auditor = None
        if has_conditionals(job.kernel, job.target):
            templates = self.programs.tuning, SEED, job.target.template
            self.auditor = self.programs.compiled("audit", _audit, *templates, level=1)
        warmup_rows = schedule.warmup // schedule.thin if keep_warmup else 0
        self.store.require_room(row, schedule.draws, besides=warmup_rows * bytes_of(row[0]))
        self.store.reserve("draws", row, schedule.draws)
        if keep_warmup:
            self.store.reserve("warmup", row[0], warmup_rows)

    def for_all_modes(self) -> Host:
        """Itself, or another if the default sampler finds modes that this run would miss."""
        if not self.explorer:
            return self
        state, lp = self._begun
        found = self.explorer.look(state.chains.points)
        if len(found.rows) > 1 and (setup := self.explorer.fitted(found)):
            return Host(setup, self.data, self.keep_warmup, self.path)
        if found.moved:
            points = repeat(self.explorer.point_of(found.best), self.schedule.chains)
            self._begun = self.stepper.first_state(points, state.chains.positions, state.tuning), lp
        return self

    def run(self, until_ess: float | None, diagnose: bool, progress: bool | None) -> Result:
        schedule, checkpoint = self.schedule, self.store.checkpoint
        if across_processes():
            ends = digests({"draws": schedule.draws, "until_ess": until_ess})
            require_agreement(identify(self.setup, self.data, self.keep_warmup) | ends)
        total = schedule.chains * (schedule.warmup + schedule.steps)
        with contextlib.ExitStack() as stack:
            threads = stack.enter_context(ThreadPool(self.stepper.groups.number, total, progress))
            self.state, lp = self._begun
            if checkpoint:
                stack.callback(checkpoint.close)
                self._resume(lp, threads)
            try:
                result = self._sample(threads, until_ess, diagnose)
            except KeyboardInterrupt:
                if checkpoint:
                    checkpoint.flush()
                if self.state.steps < schedule.thin:
                    raise
                return self._interrupted(until_ess, diagnose)
            except Exception as error:
                if checkpoint:
                    with contextlib.suppress(OSError):  # the file itself may be what has failed
                        checkpoint.flush()
                    error.add_note(f"{checkpoint.path} still holds its last save.")
                raise
            if checkpoint:
                checkpoint.finish(result, self.state)
            return result

    @functools.cached_property
    def _begun(self) -> tuple[RunState, np.ndarray]:
        """The first state, and the log density at each start."""
        job, stepper, starts = self.job, self.stepper, self.setup.starts
        begun = self.programs.begin(self.leaves, starts.positions)
        points, check, untuned = fetched(begun)
        require_sound_starts(job, check, starts.positions, self.data)
        remapped = starts.resumed and job.kernel.tuned(job.target, starts.tuning) is not job.target
        if starts.earlier is not None or remapped:
            inputs = starts.positions, starts.earlier, starts.tuning
            restore = self.programs.compiled("restore", begin_chains, *template_of(inputs), level=1)
            points = jax.device_get(restore(self.leaves, *inputs)[0])
        tuning = starts.tuning if starts.resumed else untuned
        if wrong := wrong_conditionals(self._audit(tuning, starts.positions)):
            raise ValueError(wrong)
        if job.target.density is None and (name := nan_in(self.data)):
            # With no density to evaluate, a trial sweep shows whether the NaN matters.
            seeds = chain_seeds(self.setup.seed, CHECKING, self.schedule.chains)
            seeds, group = stepper.groups.split((seeds, points))[0]
            trial = stepper.chunk(tuning, seeds, take(seeds, 0), group, 0, 1)
            for block, counts in trial.tally.items():
                if np.any(counts["invalid"]):
                    raise ValueError(
                        f"Cannot start chain {np.argmax(counts['invalid'])}: the draw of "
                        f"{block!r} is not valid, and {name} holds a NaN. Drop or fill it."
                    )
        return stepper.first_state(points, starts.positions, tuning), check.lp

    def _resume(self, lp: np.ndarray, threads: ThreadPool) -> None:
        checkpoint, schedule = self.store.checkpoint, self.schedule
        assert checkpoint
        saved = checkpoint.open(identify(self.setup, self.data, self.keep_warmup), lp)
        if saved is None:
            return self._record()
        if is_recentred(saved.tuning) and (job := recentred(self.job)):
            self.stepper, self.state = self.stepper.with_job(job, self.state)
        if not (state := self.state.restored(saved)):
            checkpoint.refuse("its chains' state does not fit this version of the kernel")
        self.state, warmed = state, state.warmed if state.warming else schedule.warmup
        threads.expect(-schedule.chains * (warmed + min(state.steps, schedule.steps)))

    def _sample(self, threads: ThreadPool, until_ess: float | None, diagnose: bool) -> Result:
        draws, thin = self.schedule.draws, self.schedule.thin
        while True:
            while self.state.warming or self.state.steps < draws * thin:
                self.state = self.stepper.advance(self.state, threads, draws)
                warmup = self.state.warmup
                if warmup and (job := better_job(self.stepper.setup.job, warmup)):
                    self.stepper, self.state = self.stepper.handed_over(job, self.state)
                self._record()
                if self.stepper.interrupt:
                    raise self.stepper.interrupt
            result = self._result(draws, diagnose)
            if until_ess is None:
                return _diagnosed(result)
            cap = min(goal.MOST_DRAWS, self.store.most_rows(self.stepper.row), MAX_STEPS // thin)
            wanted, shortfall = goal.Goal(until_ess, cap).wanted(result, draws)
            if wanted == draws:
                return _diagnosed(self._result(draws, True, shortfall) if shortfall else result)
            del result  # so that its draws are freed once they have been copied
            self.store.reserve("draws", self.stepper.row, wanted)
            new_steps = max(0, wanted * thin - max(draws * thin, self.state.steps))
            threads.expect(self.schedule.chains * new_steps)
            draws = wanted

    def _record(self) -> None:
        if self.store.checkpoint:
            self.store.checkpoint.record(
                functools.partial(self._snapshot, self.stepper.setup.job, self.state)
            )

    def _interrupted(self, until_ess: float | None, diagnose: bool) -> Result:
        draws = self.state.steps // self.schedule.thin
        draws = draws if until_ess else min(draws, self.schedule.draws)
        cure = "Make the same call" if self.store.checkpoint else "Pass result.state as init"
        text = f"The run was interrupted after {draws:,} draws in each chain. {cure} to go on."
        try:
            return _diagnosed(self._result(draws, diagnose, Problem("interrupted", text)))
        except KeyboardInterrupt:
            text += " R-hat and ESS were not checked."
            return self._result(draws, False, Problem("interrupted", text))

    def _result(self, draws: int, diagnose: bool, shortfall: Problem | None = None) -> Result:
        state, warmup_draws = self.state, None
        if self.keep_warmup:
            warmup_draws = self.store.read("warmup", state.warmed // self.schedule.thin)
        job, errors = self.stepper.setup.job, self._audit(state.tuning, state.chains.positions)
        record = _record_of(state, self.store.read("draws", draws), warmup_draws)
        record = record._replace(starts=self.setup.starts.positions)
        return finalize(job, record, Checks(self._evaluate, errors, np.True_), diagnose, shortfall)

    def _snapshot(self, job: Job, state: RunState) -> tuple[Result, RunState]:
        """What a checkpoint saves beside its rows."""
        draws = state.steps // self.schedule.thin
        reached = f"had {draws:,} draws in each chain" if state.steps else "was warming up"
        text = f"This run is unfinished: it {reached} when it was last saved."
        rows = allocate(self.stepper.row, self.schedule.chains, 0)
        record = _record_of(state, rows, rows[0] if self.keep_warmup else None)
        return finalize(job, record, None, False, Problem("unfinished", text)), state

    def _evaluate(self, probes: list[PyTree]) -> np.ndarray:
        def lp(positions: PyTree) -> Any:
            """A blackbox may raise where no chain has been, which must not cost the draws."""
            with contextlib.suppress(*[Exception] * self.job.target.is_blackbox):
                return np.asarray(self.programs.begin(self.leaves, positions)[1].lp)
            return np.full(self.schedule.chains, np.nan, self.job.target.dtype)

        return np.stack(list(map(lp, probes)))

    def _audit(self, tuning: PyTree, positions: PyTree) -> dict[str, Any]:
        if not self.auditor:
            return {}
        first = take((chain_seeds(self.setup.seed, CHECKING, 1), positions), 0)
        return jax.device_get(self.auditor(self.leaves, tuning, *first))


def _audit(job: Job, *arguments: PyTree) -> PyTree:
    return audit(job.kernel, job.target, *arguments)


def _record_of(state: RunState, rows: PyTree, warmup_draws: PyTree) -> Record:
    (points, positions, tally), (draws, stats) = state.chains, rows
    valid = np.ones(len(jax.tree.leaves(positions)[0]), bool)
    if not state.steps:  # the warm-up has left nothing to go on with but the starts
        return Record(draws, stats, warmup_draws, State(positions, Point(None), None, valid), {}, 0)
    chains = State.of_chains(positions, points, state.tuning, valid)
    return Record(draws, stats, warmup_draws, chains, tally, state.steps)


def _diagnosed(result: Result) -> Result:
    """Find the problems now, while Ctrl-C still returns the draws."""
    _ = result.problems
    return result
