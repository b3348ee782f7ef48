"""The host loop behind `sample`: it feeds groups of chains through the compiled programs."""

import time
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, bytes_of, take, template_of
from jaxmcmc.core.inputs import nan_in, require_memory
from jaxmcmc.core.noise import CHECKING, SAMPLING, WARMING, Seed, chain_seeds
from jaxmcmc.drivers.crew import Crew
from jaxmcmc.drivers.job import Job
from jaxmcmc.drivers.loop import Tally, first_row
from jaxmcmc.drivers.phases import Schedule, next_round
from jaxmcmc.drivers.probes import probe
from jaxmcmc.drivers.programs import programs_for
from jaxmcmc.drivers.starts import Starts, require_footing
from jaxmcmc.problems import Flags, wrong_conditionals
from jaxmcmc.result import Result, State

MEMORY_ADVICE = "Store fewer draws with `thin`, or less of each draw with `keep`."

_CHUNK_SECONDS = 0.1  # short enough for a live progress bar and a prompt Ctrl-C


class Runner:
    """One call of `sample`. Lists hold an entry for each group of chains."""

    def __init__(
        self, job: Job, schedule: Schedule, seed: Seed, keep_warmup: bool, progress: bool | None
    ) -> None:
        self.job, self.schedule, self.seed, self.progress = job, schedule, seed, progress
        self.programs, self.leaves = programs_for(job, schedule.chains)
        self.groups = self.programs.groups
        tunes = job.tuner and schedule.warmup
        self.rounds = self.programs.tuner(schedule.round_length, keep_warmup) if tunes else None
        self.auditor = self.programs.auditor(job)
        self.sampler = self.programs.sampler(schedule.thin)
        row = template_of(self.sampler.program.output[-1], skip_axes=2)
        warmup_rows = schedule.warmup // schedule.thin if keep_warmup else 0
        needed = schedule.draws * bytes_of(row) + warmup_rows * bytes_of(row[0])
        require_memory(schedule.chains * needed, MEMORY_ADVICE)
        self.rows = self._allocate(row, schedule.draws)
        self.warmup_draws = self._allocate(row[0], warmup_rows) if keep_warmup else None

    def run(self, starts: Starts, data: PyTree) -> Result:
        schedule, groups = self.schedule, self.groups
        total = schedule.chains * (schedule.warmup + schedule.steps)
        with Crew(groups.number, total, self.progress) as self.crew:
            self._begin(starts, data)
            if self.rounds:
                self._tune()
            elif schedule.warmup:
                self._advance(WARMING, schedule.warmup, self.warmup_draws)
            positions, tally = self._advance(SAMPLING, schedule.steps, self.rows)
        uses_density = self.job.uses_density
        rounding, improper = probe(positions, self._evaluate) if uses_density else (None, None)
        flags = Flags(tally, np.True_, rounding, improper, self._audit(positions), schedule.steps)
        state = State.of_chains(positions, groups.join(self.points), jax.device_get(self.tuning), np.ones(schedule.chains, bool))
        derived = self.job.keep is not None
        return Result(*self.rows, state, flags, self.warmup_draws, derived=derived)

    def _allocate(self, row: PyTree, rows: int) -> PyTree:
        return jax.tree.map(lambda x: np.empty((self.schedule.chains, rows, *x.shape), x.dtype), row)

    def _seeds(self, purpose: np.uint32) -> list[Seed]:
        return self.groups.split(chain_seeds(self.seed, purpose, self.schedule.chains))

    def _evaluate(self, probes: list[PyTree]) -> np.ndarray:
        return np.stack([self.programs.begin(self.leaves, positions)[1].lp for positions in probes])

    def _audit(self, positions: PyTree) -> dict[str, Any]:
        if not self.auditor:
            return {}
        first = take((chain_seeds(self.seed, CHECKING, 1), positions), 0)
        return jax.device_get(self.auditor(self.leaves, self.tuning, *first))

    def _begin(self, starts: Starts, data: PyTree) -> None:
        points, footing, untuned = self.programs.begin(self.leaves, starts.positions)
        self.points = self.groups.split(jax.tree.map(np.asarray, points))
        self.tuning = jax.device_put(starts.tuning) if starts.resumed else untuned
        require_footing(self.job, footing, starts.positions, data)
        if wrong := wrong_conditionals(self._audit(starts.positions)):
            raise ValueError(wrong)
        if self.job.target.density is None and (name := nan_in(data)):
            # With no density to evaluate, a trial sweep shows whether the NaN matters.
            tally = self._chunk(self._seeds(CHECKING)[0], self.points[0], 0, 1)[2]
            for block, counts in tally.items():
                if np.any(counts["invalid"]):
                    raise ValueError(
                        f"Cannot start chain {np.argmax(counts['invalid'])}: the draw of "
                        f"{block!r} is not valid, and {name} holds a NaN. Drop or fill it."
                    )

    def _tune(self) -> None:
        assert self.rounds
        rounds, schedule, seeds = self.rounds, self.schedule, jax.device_put(self._seeds(WARMING))
        shared, scratch = rounds.start(self.leaves, self.tuning, np.int32(schedule.warmup))
        scratches, done = [scratch] * self.groups.number, 0

        def explore(group: int) -> PyTree:
            carry, span = (self.points[group], scratches[group]), np.int32([done, steps])
            carry, seen, draws = rounds.explore(self.leaves, shared, seeds[group], carry, span)
            self.points[group], scratches[group] = jax.block_until_ready(carry)
            if draws is not None:
                kept = slice((-done - 1) % schedule.thin, steps, schedule.thin)
                self._store(self.warmup_draws, draws, group, done // schedule.thin, kept)
            self.crew.report(steps * self._chains_in(group))
            return seen

        while done < schedule.warmup:
            steps = next_round(done, schedule.warmup, schedule.round_length)
            seen = self.crew.map(explore)
            done += steps
            if steps == schedule.round_length:
                parts, span = list(zip(scratches, seen)), np.int32([done, schedule.warmup])
                shared, scratches, self.tuning = rounds.pool(self.leaves, shared, parts, span)

    def _advance(self, purpose: np.uint32, steps: int, into: PyTree) -> tuple[PyTree, Tally]:
        """Step every chain with fixed tuning. Returns the last positions and the tally."""
        seeds, thin = self._seeds(purpose), self.schedule.thin
        _, block, capacity = self.sampler

        def advance(group: int) -> PyTree:
            start, tallies, finished = 0, [], None

            def collect(rows: PyTree, start: int, stop: int) -> None:
                base = first_row(start, block, thin)
                if into is not None:
                    fresh = slice(start // thin - base, stop // thin - base)
                    rows = rows if purpose == SAMPLING else rows[0]
                    self._store(into, rows, group, start // thin, fresh)
                self.crew.report((stop - start) * self._chains_in(group))

            while start < steps and not self.crew.stopped:
                stride = max(1, int(self.programs.steps_per_second * _CHUNK_SECONDS))
                stop = min(steps, start + stride, (first_row(start, block, thin) + capacity) * thin)
                began = time.perf_counter()
                chunk = self._chunk(seeds[group], self.points[group], start, stop)
                self.points[group], positions, tally, rows = chunk
                if finished:  # copied while the next chunk runs
                    collect(*finished)
                tallies = [jax.tree.map(_add, tally, *tallies)]
                if stop - start == stride:
                    self.programs.steps_per_second = stride / (time.perf_counter() - began)
                start, finished = stop, (rows, start, stop)
            if finished and not self.crew.stopped:
                collect(*finished)
                return positions, tallies[0]

        return self.groups.join(self.crew.map(advance))

    def _chunk(self, seeds: Seed, points: PyTree, start: int, stop: int) -> PyTree:
        return self.sampler.program(self.leaves, self.tuning, seeds, points, np.int32([start, stop]))

    def _chains_in(self, group: int) -> int:
        return min(self.groups.width, self.schedule.chains - group * self.groups.width)

    def _store(self, into: PyTree, rows: PyTree, group: int, first: int, which: slice) -> None:
        chain, chains = group * self.groups.width, self._chains_in(group)
        for whole, part in zip(jax.tree.leaves(into), jax.tree.leaves(rows), strict=True):
            part = np.asarray(part)[:chains, which]
            whole[chain : chain + chains, first : first + part.shape[1]] = part


def _add(counted: jax.Array, earlier: Any = 0) -> np.ndarray:
    return earlier + np.asarray(counted)
