"""Random shares, maps and imaps.

Ranks go at their own pace, fail, hang, freeze, leave, exit and die, and the root cancels items.
"""

import asyncio
import math
from collections import Counter, deque
from functools import partial

import pytest

from asyncobj._atomic import drain
from asyncobj._protocol import operations
from asyncobj._protocol.agreement import Cause
from asyncobj._protocol.requests import Collective, Context
from asyncobj._services import tasks
from asyncobj._services.jobs.messages import Start, Terms
from asyncobj._services.jobs.problems import Kind, Problem
from asyncobj._services.jobs.runner import Runner
from asyncobj._services.jobs.scheduler import Scheduler
from tests.simulated.seeds import for_each_seed, random_simulation
from tests.support.simulated_services import Loop, Port
from tests.support.simulator import Call, Payload

CONTEXT = Context("", 77, math.inf, math.inf, buffers_large=True)
TIMEOUT, ITEM_TIMEOUT = 20, 1
RESULT_BYTES = 100
FOR_EVER = 300  # Nothing may wait this long for a rank that is frozen or hangs.


def encoded(text, random):
    content = text.encode().ljust(RESULT_BYTES)
    return Payload(content, 10**6) if random.random() < 0.1 else content


def has_mail(rank):
    matcher = rank.shared.matcher
    senders = [matcher.senders(address) for address in matcher.addresses_with_messages(None)]
    return any(senders) or matcher.addresses_with_receives()


class FreezingLoop(Loop):
    thaws_at = 0

    def _run(self, handle):
        if self.time() < self.thaws_at:
            self._sim.at(self.thaws_at, partial(self._run, handle))
        else:
            super()._run(handle)


class FunctionCall:
    def __init__(self, indices, waiting):
        self.indices, self.waiting, self.started = indices, waiting, tasks.now()
        self.stopped = asyncio.Event()

    def stop(self):
        self.stopped.set()

    async def where(self):
        await asyncio.sleep(0.002)
        return "in fn"


class Program:
    """One rank's program, which uses its runner as the fronts do."""

    def __init__(self, job, rank):
        self.job, self.rank, self.random = job, rank, job.random
        self.loop, self.changed = FreezingLoop(rank), tasks.Condition()
        port = Port(rank, CONTEXT)
        self.scheduler = Scheduler(port, job.terms, self, self._on_change)
        self.runner = Runner(port, job.terms, self._on_change)
        self.changes = 0
        self.has_parted = False
        self.ended_at = None
        self.taken = []

    async def where(self, ranks):
        await asyncio.sleep(self.random.choice([0, 0.3]))
        return ""

    def why_lost(self, rank):
        return "it died"

    def _on_change(self):
        self.changes += 1
        self.changed.notify()

    async def next_change(self):
        seen = self.changes
        await self.changed.until(lambda: self.changes > seen)

    async def pause(self, seconds=0):
        await asyncio.sleep(seconds + self.rank.sim.delay())

    async def main(self):
        everyone = list(range(self.rank.size))
        work = [self.runner.run(self.scheduler, Start(everyone, everyone)), self._exit()]
        work += [self._work() for _ in range(self.job.concurrency)]
        await tasks.run_all(*work)

    async def _exit(self):
        """An exit waits for the rank's sends."""
        await self.changed.until(lambda: self.runner.has_ended)
        self.ended_at = tasks.now()
        if self.job.exits:
            await self.pause()
            while self.rank.engine.outbox._unsent or self.rank.shared._changed_orders:
                await self.pause(0.01)
            self.rank.leave(Cause.EXITED)

    async def _work(self):
        runner = self.runner
        while not (runner.has_ended or runner.is_dismissed or self.has_parted):
            if self.random.random() < self.job.leaves:
                self.has_parted = True
                runner.leave()
            elif not runner.todo or runner.is_out_of_room():
                self.loop.call_later(self.rank.sim.delay(), runner.ask, runner.grants)
                await self.next_change()
                await self.pause()
            elif self.job.terms.is_share:
                await self._take_index(runner.todo.popleft())
            elif not await self._call(batch := runner.todo.popleft(), deque()):
                waiting = deque(batch)
                for index in drain(waiting):
                    await self._call([index], waiting)
                    runner.report()

    async def _take_index(self, batch):
        is_interrupted = self.random.random() < self.job.interruptions
        if is_interrupted:
            self.runner.todo.appendleft(batch)
        else:
            self.taken += batch
            self.runner.done.append((*batch, b""))
        self.runner.report()
        await self.pause(
            self.random.choice([0, 0, self.job.longest_pause if is_interrupted else 0.1])
        )

    async def _call(self, indices, waiting):
        job, runner = self.job, self.runner
        indices = [index for index in indices if index in runner.held]
        if not indices or self.has_parted:
            return True
        assert len(indices) <= (job.terms.batch_size or 1) and indices == sorted(indices)
        for index in indices if job.terms.length is None else ():
            assert runner.held[index].rstrip() == b"item %d" % index
        runner.calls.add(call := FunctionCall(indices, waiting))
        job.count_call(self, indices)
        seconds = job.hang_time if job.hanging & {*indices} else self.random.choice([0, 0, 0, 0.1])
        if job.is_async:
            await tasks.run_first(asyncio.sleep(seconds), call.stopped.wait())
        elif seconds:
            await asyncio.sleep(seconds)
        runner.calls.discard(call)
        if call.stopped.is_set():
            return True
        if job.bad & {*indices} and len(indices) > 1:
            return False
        for index in indices:
            result = encoded(f"result {index}", self.random)
            if index in job.bad:
                result = Problem(Kind.RAISED, [self.rank.rank], "bad", index)
                if not job.terms.return_exceptions:
                    self.has_parted = True
                    runner.stop(result)
                    break
            runner.bytes_made += RESULT_BYTES
            runner.done.append((index, result))
        return True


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
                timeout=random.choice([TIMEOUT, TIMEOUT, math.inf]),
                chunksize=random.choice([None, None, 4, 30]),
                return_exceptions=random.random() < 0.6,
                max_retries=random.choice([0, 1, 3]),
                batch_size=random.choice([None, 4]),
                item_timeout=random.choice([ITEM_TIMEOUT, math.inf]),
                max_buffered=random.choice([1, 1000, math.inf]) if front == "imap" else math.inf,
            )
        self.is_async = front == "imap" and random.random() < 0.5
        self.concurrency = random.choice([1, 3]) if self.is_async else 1
        self.is_ordered = random.random() < 0.5
        self.interruptions, self.longest_pause = random.choice([0, 0.3]), random.choice([0, 2])
        self.leaves = 0 if front == "map" else random.choice([0, 0.02])
        self.exits = random.random() < 0.5
        self.programs = [Program(self, rank) for rank in self.sim.ranks]
        self.root = self.programs[self.terms.root]
        self.bad = self._some_indices(0.01)
        self.victims = random.sample(self.programs, min(random.choice([0, 0, 0, 1, 2]), size))
        self.to_cancel = self._some_indices(random.choice([0, 0.3]) if front == "imap" else 0)
        self.hanging, self.frozen = set(), []
        self.hang_time = random.choice([3, FOR_EVER])
        if min(self.terms.timeout, self.terms.item_timeout) < math.inf:
            self.hanging = self._some_indices(random.choice([0, 0.02]))
            others = [program for program in self.programs if program is not self.root]
            self.frozen = random.sample(others, min(random.choice([0, 0, 1]), size - 1))
        self.results, self.cancelled, self.calls = {}, set(), Counter()

    def _some_indices(self, chance):
        return {index for index in range(self.length) if self.random.random() < chance}

    def run(self):
        sim = self.sim
        for rank in sim.ranks:
            rank.start(Call(rank, Collective(operations.BARRIER)))
        sim.run()
        mains = [program.loop.start(program.main()) for program in self.programs]
        for victim in self.victims:
            sim.at(self._some_moment(), victim.rank.leave)
        for program in self.frozen:
            thaws_at = self.random.choice([3, FOR_EVER])
            sim.at(self._some_moment(), partial(setattr, program.loop, "thaws_at", thaws_at))
        if not self.terms.is_share:
            self.root.loop.start(self._collect())
        if self.terms.length is None:
            self.root.loop.start(self._read())
        for index in sorted(self.to_cancel):
            self.root.loop.call_at(self._some_moment(), self._cancel, index)
        sim.run()
        survivors = [program for program in self.programs if program not in self.victims]
        assert all(program.runner.has_ended for program in survivors), "a rank hung"
        if not self.victims and not self.exits:
            assert all(main.done() for main in mains), "a task is left"
            assert not any(map(has_mail, sim.ranks)), "a receive or a message is left"
        # If the collector closed these later, that would run lines in the midst of another seed.
        for program in self.programs:
            for task in asyncio.all_tasks(program.loop):
                task.get_coro().close()
        self._check_share() if self.terms.is_share else self._check_results(survivors)

    def _some_moment(self):
        return self.sim.now + self.random.random() ** 2 * 0.3

    def count_call(self, program, indices):
        program.taken += indices
        if len(indices) == 1 or not self.bad & {*indices}:
            self.calls.update(indices)

    def _cancel(self, index):
        if index not in self.results:
            self.cancelled.add(index)
            self.root.scheduler.cancel(index)

    async def _read(self):
        root, first = self.root, 0
        while first < self.length:
            indices = range(first, min(first + self.random.choice([1, 20]), self.length))
            items = [encoded(f"item {index}", self.random) for index in indices]
            items = [None if first + i in self.cancelled else item for i, item in enumerate(items)]
            root.scheduler.add(items, fill_time=self.random.choice([0, 0.02]))
            first = indices.stop
            await root.pause(self.random.choice([0, 0.01, TIMEOUT + 5 if first < 3 else 0]))
        root.scheduler.add_no_more(None)

    async def _collect(self):
        """Take results as the root's loop does, and give each one's room back in its turn."""
        root, backlog, turn = self.root, self.root.scheduler.backlog, 0
        while True:
            assert not self.cancelled & backlog.results.keys()
            self._check_bound(backlog.results)
            while turn in backlog.results or turn in self.results or turn in self.cancelled:
                turn += 1
            for index in list(backlog.results):
                assert index not in self.results
                if index < turn or not self.is_ordered:
                    self.results[index] = backlog.take(index)
            backlog.awaited = turn if self.is_ordered else None
            if backlog.is_full:
                root.scheduler.wake()
            if root.runner.has_ended:
                self.results.update(backlog.take_all())
                return
            if len(self.results) == self.terms.length:
                root.scheduler.end(None)
            await root.next_change()

    def _check_bound(self, waiting):
        """Each call under way may add a batch, and so may each rank for the index in turn."""
        made = sum(isinstance(result, bytes) for result in waiting.values())
        slack = len(self.programs) * (self.terms.batch_size or 1) * (2 * self.concurrency + 2)
        assert made <= self.terms.max_buffered / RESULT_BYTES + slack

    def _check_share(self):
        everyones = sorted(index for program in self.programs for index in program.taken)
        assert len(everyones) == len(set(everyones))
        has_returned = (self.interruptions and self.longest_pause) or self.leaves
        assert has_returned or all(p.taken == sorted(p.taken) for p in self.programs)
        if not self.victims:
            assert not any(program.runner.problem for program in self.programs)
            if not all(program.has_parted for program in self.programs):
                assert everyones == list(range(self.length))

    def _check_results(self, survivors):
        terms, root = self.terms, self.root
        for index, result in self.results.items():
            if isinstance(result, Problem):
                assert result.item == index
                self._check_failure(index, result.kind)
            else:
                assert result.rstrip() == b"result %d" % index and index not in self.bad
                assert index not in self.hanging or not self._hang_times_out() or self.frozen
        if not (self.leaves or self.frozen or self.to_cancel):
            # The items of a batch that has timed out get a try of their own, whatever the retries.
            least = 2 if terms.batch_size and terms.return_exceptions and self.hanging else 1
            assert max(self.calls.values(), default=0) <= max(1 + terms.max_retries, least)
        if root not in survivors or root.has_parted:
            return
        if not root.runner.problem:
            assert sorted([*self.results, *self.cancelled]) == list(range(self.length))
        if self._must_succeed():
            assert not any(p.runner.problem for p in survivors if p not in self.frozen)
            assert root.ended_at < FOR_EVER

    def _hang_times_out(self):
        return self.hang_time > min(self.terms.item_timeout, self.terms.timeout)

    def _check_failure(self, index, kind):
        """An item fails only by its own fault, or when as many of its tries have had bad luck."""
        if kind == Kind.RAISED:
            assert index in self.bad
        elif index not in self.hanging:
            shared_a_batch = bool(self.hanging and self.terms.batch_size)
            assert kind == Kind.LATE or self.victims
            assert kind == Kind.LOST or self.frozen
            assert len(self.victims + self.frozen) + shared_a_batch > self.terms.max_retries

    def _must_succeed(self):
        terms = self.terms
        if self.victims and (not terms.max_retries or len(self.victims) > terms.max_retries):
            return False
        if self.hanging and self.hang_time == FOR_EVER and not self.is_async:
            return False  # Every rank may be stuck.
        if terms.return_exceptions:
            return True
        troubles = len(self.victims) + len(self.frozen)
        return not self.bad and not self.hanging and troubles <= terms.max_retries


@pytest.mark.parametrize("front", ["share", "map", "imap"])
def test_each_index_is_done_exactly_once(front):
    for_each_seed(lambda seed: Job(seed, front).run(), share=0.5)
