"""Random shares, maps and imaps. Ranks go at their own pace, cancel, fail, leave, exit and die."""

import math
from collections import Counter
from functools import partial

import pytest

from asyncobj._protocol import operations
from asyncobj._protocol.agreement import Cause
from asyncobj._protocol.requests import Collective, Context
from asyncobj._services.jobs.messages import Problem, Terms
from asyncobj._services.jobs.runner import Runner, drain
from asyncobj._services.jobs.scheduler import Scheduler
from tests.simulated.seeds import for_each_seed, random_simulation
from tests.support.simulator import Call, Payload, Port

CONTEXT = Context("", 77, math.inf, math.inf, buffers_large=True)


def encoded(text, random):
    return Payload(text.encode(), 10**6) if random.random() < 0.1 else text.encode()


class Program:
    """One rank's program, which uses its runner as the fronts do."""

    def __init__(self, job, rank):
        self.job, self.rank, self.random = job, rank, job.random
        self.port = port = Port(rank, CONTEXT)
        self.scheduler = Scheduler(port, job.terms, self._on_change, lambda _: pytest.fail("late"))
        self.runner = Runner(port, job.terms, self._on_change, self.scheduler.start)
        self.is_waiting = self.has_parted = False
        self.taken = []

    def start(self):
        if self.rank.rank == self.job.terms.root:
            self.scheduler.start(range(self.rank.size), range(self.rank.size))
        self.runner.start()
        self.job.collect(self)
        self._soon(self._step)

    def _soon(self, event, pause=0):
        self.port.call_later(pause + self.rank.sim.delay(), event)

    def _on_change(self):
        self.job.collect(self)
        if self.runner.ending:
            self._soon(self._exit)
        elif self.is_waiting:
            self.is_waiting = False
            self._soon(self._step)

    def _exit(self):
        """An exit waits for the rank's sends."""
        if self.rank.engine.outbox._unsent or self.rank.shared._changed_orders:
            self._soon(self._exit, 0.01)
        elif self.job.exits:
            self.rank.leave(Cause.EXITED)

    def _step(self):
        runner, job, chance = self.runner, self.job, self.random.random()
        if runner.ending or runner.is_dismissed:
            return
        if chance < job.leaves:
            self.has_parted = True
            return runner.leave()
        if not runner.todo:
            self.is_waiting = True
            return self._soon(partial(runner.ask, runner.grants))
        index, item = entry = runner.todo.popleft()
        if job.terms.is_share and self.random.random() < job.cancels:
            runner.todo.appendleft(entry)
            runner.report()
            return self._soon(self._step, self.random.choice([0, 0, job.longest_pause]))
        assert item == (None if job.terms.length is not None else b"item %d" % index)
        self.taken.append(index)
        pause = self.random.choice([0, 0, 0, 0, 0.1])
        self.port.call_later(pause * (not job.terms.is_share), partial(self._finish, index, pause))

    def _finish(self, index, pause):
        job = self.job
        if job.terms.is_share:
            self.runner.done.append((index, None, False))
            self.runner.report()
            return self._soon(self._step, pause)
        if index in job.bad and not job.terms.return_exceptions:
            self.has_parted = True
            return self.runner.stop(Problem(False, [self.rank.rank], "bad"))
        result = b"bad" if index in job.bad else encoded(f"result {index}", self.random)
        self.runner.done.append((index, result, index in job.bad))
        self._step()


class Job:
    def __init__(self, seed, front):
        size = seed % 6 + 1
        self.sim = random_simulation(seed, size)
        self.random = random = self.sim.random
        self.length = random.choice([0, 1, 5, 60])
        self.terms = Terms(0, self.length, is_share=True, chunksize=1)
        if front != "share":
            self.terms = Terms(
                random.randrange(size),
                self.length if front == "map" else None,
                timeout=random.choice([5, math.inf]),
                chunksize=random.choice([None, None, 4]),
                return_exceptions=random.random() < 0.5,
                max_retries=random.choice([0, 1, 3]),
                max_buffered=random.choice([1, math.inf]) if front == "imap" else math.inf,
            )
        self.cancels, self.longest_pause = random.choice([0, 0.3]), random.choice([0, 2])
        self.leaves = 0 if front == "map" else random.choice([0, 0.05])
        self.exits = random.random() < 0.5
        self.bad = {index for index in range(self.length) if random.random() < 0.01}
        self.victims = random.sample(self.sim.ranks, min(random.choice([0, 0, 1, 2]), size))
        self.programs = [Program(self, rank) for rank in self.sim.ranks]
        self.root = self.programs[self.terms.root]
        self.results = {}

    def run(self):
        sim = self.sim
        for rank in sim.ranks:
            rank.start(Call(rank, Collective(operations.BARRIER)))
        sim.run()
        for program in self.programs:
            sim.soon(program.start)
        for victim in self.victims:
            sim.at(sim.now + self.random.random() ** 2 * 0.3, victim.leave)
        if self.terms.length is None:
            self.root.port.call_later(0.005, partial(self._read, 0))
        sim.run()
        survivors = [program for program in self.programs if program.rank not in self.victims]
        assert all(program.runner.ending for program in survivors), "a rank hung"
        for program in survivors if not self.victims and not self.exits else ():
            assert not program.rank.has_mail_left(), "a receive or a message is left"
        self._check_share() if self.terms.is_share else self._check_results(survivors)

    def collect(self, program):
        scheduler = program.scheduler
        for index, result in drain(scheduler.results):
            assert index not in self.results
            self.results[index] = result
            scheduler.bytes_taken += len(result) if isinstance(result, bytes) else 0
        if scheduler.is_full:
            program.port.call_later(0.01, scheduler.deal)
        is_whole = len(self.results) == self.terms.length and not self.terms.is_share
        if is_whole and program is self.root:
            program.port.call_later(0.001, partial(scheduler.end, None))

    def _read(self, first):
        stop = min(first + self.random.choice([1, 20]), self.length)
        self.root.scheduler.add(encoded(f"item {i}", self.random) for i in range(first, stop))
        if stop == self.length:
            return self.root.scheduler.add_no_more(None)
        self.root.port.call_later(self.random.choice([0, 0.01, 20]), partial(self._read, stop))

    def _check_share(self):
        everyones = sorted(index for program in self.programs for index in program.taken)
        assert len(everyones) == len(set(everyones))
        has_returned = (self.cancels and (self.longest_pause or self.leaves)) or self.leaves
        assert has_returned or all(p.taken == sorted(p.taken) for p in self.programs)
        if not self.victims:
            assert not any(program.runner.ending.problem for program in self.programs)
            if not all(program.has_parted for program in self.programs):
                assert everyones == list(range(self.length))

    def _check_results(self, survivors):
        terms, runs = self.terms, Counter(i for program in self.programs for i in program.taken)
        for index, result in self.results.items():
            if isinstance(result, Problem) and result.is_loss:
                assert 0 < terms.max_retries < len(self.victims)
            elif index in self.bad:
                assert result.text == "bad"
            else:
                assert result == b"result %d" % index
        assert max(runs.values(), default=0) <= 1 + terms.max_retries
        is_fatal = len(self.victims) > terms.max_retries or self.root not in survivors
        if not (is_fatal or self.root.has_parted or (self.bad and not terms.return_exceptions)):
            assert not any(program.runner.ending.problem for program in survivors)
        if self.root in survivors and not (self.root.runner.ending.problem or self.root.has_parted):
            assert sorted(self.results) == list(range(self.length))


@pytest.mark.parametrize("front", ["share", "map", "imap"])
def test_each_index_is_done_exactly_once(front):
    for_each_seed(lambda seed: Job(seed, front).run())
