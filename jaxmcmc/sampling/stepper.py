"""Taking a run's state one piece further: a round of tuning, or a segment of steps."""

import time

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, blank_of, bytes_of, fetched, stacked, take, template_of
from jaxmcmc.core.inputs import require_memory
from jaxmcmc.core.random import SAMPLING, WARMING, Seed, chain_seeds
from jaxmcmc.core.target import Point
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.loop import first_row
from jaxmcmc.engine.prepare import Setup
from jaxmcmc.hmc.warmup.tuner import GradientTuner
from jaxmcmc.sampling.programs import Chunk, programs_for
from jaxmcmc.sampling.resume import RunState
from jaxmcmc.sampling.rounds import HostRounds, rounds_for
from jaxmcmc.sampling.segments import Chains, Segment, widened
from jaxmcmc.sampling.stores import InMemory
from jaxmcmc.sampling.threads import ThreadPool

_LONGEST_SEGMENT = 2.0  # seconds


class Stepper:
    """It builds the programs, the slowest to compile first, and stores the rows that they make."""

    def __init__(self, setup: Setup, keep_warmup: bool, store: InMemory) -> None:
        job, schedule = setup.job, setup.schedule
        self.setup, self.schedule = setup, schedule
        self.keep_warmup, self.store = keep_warmup, store
        self.programs, self.leaves = programs, leaves = programs_for(job, schedule.chains)
        tunes = bool(job.tuner and schedule.warmup)
        # A chain's state is copied to and from the device and its group, as is a round's record.
        copies = 10 + 4 * schedule.round_length * tunes
        needed = copies * (bytes_of(programs.points) + 100 * schedule.chains)
        require_memory(needed, "Use fewer chains.", f"{schedule.chains:,} chains")

        self.rounds = rounds_for(setup, programs, leaves, keep_warmup) if tunes else None
        self.groups, self.stepping = programs.groups, programs.stepping(job, schedule.thin)
        if tunes and keep_warmup:
            x = template_of(programs.points.unmapped, skip_axes=1)
            x = stacked(x, schedule.chains, schedule.round_length)
            self._kept = programs.compiled(("kept", schedule.round_length), _kept, x, level=1)
        self.row = template_of(self.stepping.program.output.rows, skip_axes=2)
        self.interrupt: KeyboardInterrupt | None = None
        """A Ctrl-C that has been put off until the state is recorded."""
        self._last_round: PyTree = None
        self._began = time.perf_counter()

    def first_state(self, points: Point, positions: PyTree, tuning: PyTree) -> RunState:
        tally = template_of(self.stepping.program.output.tally, skip_axes=1)
        warmup = self.rounds.start(tuning, points) if self.rounds else None
        chains = Chains(points, positions, widened(blank_of(tally, self.schedule.chains)))
        return RunState(chains, tuning, warmup, self.schedule.warmup > 0, 0, 0)

    def with_job(self, job: Job, state: RunState) -> tuple[Stepper, RunState]:
        """For the same chains under another job: its stepper, and the layout of its state."""
        setup = self.setup._replace(job=job, starts=self.setup.starts._replace(resumed=True))
        other = Stepper(setup, self.keep_warmup, self.store)
        points, tuning = blank_of((other.programs.points, other.programs.tuning))
        return other, other.first_state(points, state.chains.positions, tuning)

    def handed_over(self, job: Job, state: RunState) -> tuple[Stepper, RunState]:
        """To spend the rest of the warm-up on a job with another map, unless that map fails."""
        tuner = job.tuner
        assert isinstance(tuner, GradientTuner) and state.warmup
        tuning = tuner.inherited(job.target, state.warmup.shared)  # before XLA is kept busy
        other, blank = self.with_job(job, state)
        assert isinstance(other.rounds, HostRounds)
        if not (warmup := other.rounds.take_over(state.warmup, self._last_round, tuning)):
            return self, state
        return other, blank._replace(warmup=warmup, warmed=state.warmed)

    def advance(self, state: RunState, threads: ThreadPool, draws: int) -> RunState:
        if state.warmup:
            return self._tune(state, threads)
        if not state.warming:
            end = draws * self.schedule.thin
            chains, steps = self._segment(state, threads, SAMPLING, "draws", state.steps, end)
            return state._replace(chains=chains, steps=steps)
        table, end = "warmup" if self.keep_warmup else None, self.schedule.warmup
        chains, steps = self._segment(state, threads, WARMING, table, state.warmed, end)
        chains = chains._replace(tally=state.chains.tally)
        return state._replace(chains=chains, warming=steps < end, warmed=steps)

    def chunk(
        self, tuning: PyTree, seeds: Seed, common: Seed, points: Point, start: int, stop: int
    ) -> Chunk:
        span = np.int32([start, stop, 1])
        return self.stepping.program(self.leaves, tuning, seeds, common, points, span)

    def _segment(
        self,
        state: RunState,
        threads: ThreadPool,
        purpose: np.uint32,
        table: str | None,
        start: int,
        end: int,
    ) -> tuple[Chains, int]:
        thin = self.schedule.thin
        seeds = chain_seeds(self.setup.seed, purpose, self.schedule.chains)
        own, common, first = self.groups.split(seeds), take(seeds, 0), start // thin
        if table:
            window, rows = self.store.window(table, first, end // thin - first)
            end = end if first + rows == end // thin else (first + rows) * thin

        tuning = state.tuning
        if self.groups.resident:
            tuning, own, common = jax.device_put((tuning, own, common))

        def chunk(group: int, points: Point, start: int, stop: int) -> Chunk:
            return self.chunk(tuning, own[group], common, points, start, stop)

        def collect(group: int, rows: PyTree, start: int, stop: int) -> None:
            chains, base = self.groups.span(group), first_row(start, self.stepping.block, thin)
            if table:
                fresh = slice(start // thin - base, stop // thin - base)
                rows = rows if table == "draws" else rows[0]
                _copy(window, fetched(rows), chains, start // thin - first, fresh)
            threads.report((stop - start) * (chains.stop - chains.start))

        seconds = min((time.perf_counter() - self._began) / 10, _LONGEST_SEGMENT)
        seconds = max(seconds, self.store.shortest_segment)
        groups = self.groups.split(state.chains)
        segment = Segment(self.stepping, chunk, collect, groups, start, end, thin)
        self.interrupt = segment.run(threads, seconds if self.programs.timed else None)
        if table:
            self.store.append(table, window, segment.end // thin - first)
        return fetched(self.groups.join(segment.groups)), segment.end

    def _tune(self, state: RunState, threads: ThreadPool) -> RunState:
        assert self.rounds and state.warmup
        warmup, tuning, x = self.rounds.advance(state.warmup, threads)
        done, chains, self._last_round = int(warmup.done), self.schedule.chains, x
        if self.keep_warmup:
            self._keep_round(self._kept(self.leaves, x), state.warmed, done)
        threads.report(chains * (done - state.warmed))
        if done < int(warmup.total):
            return state._replace(warmup=warmup, warmed=done)
        threads.expect(chains * (done - self.schedule.warmup))
        warmed = state.chains._replace(points=warmup.points)
        return RunState(warmed, fetched(tuning), None, False, done, 0)

    def _keep_round(self, draws: PyTree, start: int, stop: int) -> None:
        thin, chains = self.schedule.thin, slice(0, self.schedule.chains)
        first, step = start // thin, (-start - 1) % thin
        while first < stop // thin:
            window, rows = self.store.window("warmup", first, stop // thin - first)
            _copy(window, draws, chains, 0, slice(step, step + (rows - 1) * thin + 1, thin))
            self.store.append("warmup", window, rows)
            first, step = first + rows, step + rows * thin


def _kept(job: Job, x: PyTree) -> PyTree:
    return jax.lax.map(jax.vmap(job.kept), x)


def _copy(into: PyTree, rows: PyTree, chains: slice, first: int, which: slice) -> None:
    for whole, part in zip(jax.tree.leaves(into), jax.tree.leaves(rows), strict=True):
        part = np.asarray(part)[: chains.stop - chains.start, which]
        whole[chains, first : first + part.shape[1]] = part
