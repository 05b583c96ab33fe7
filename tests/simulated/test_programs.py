"""Random programs on the simulator. Every call must end with the right value or the right error."""

import math
import os
from dataclasses import dataclass
from functools import partial

import pytest

from asyncobj import DeadlineError, MismatchError, PeerLostError, RemoteError
from asyncobj._protocol import wire
from asyncobj._protocol.call import FROM_ROOT, ONE_EACH, ROOTED, TO_EVERYONE, TO_ROOT, Op
from asyncobj._protocol.collectives import Collectives
from asyncobj._protocol.streams import Streams
from asyncobj._protocol.tree import WIDTH, Tree, relay_route
from tests.support.simulator import SimCall, Simulation, count_one_call

SEEDS = int(os.environ.get("SIMULATOR_SEEDS", 1200))
COLLECTIVES = [op for op in Op if op < Op.SEND]
LARGE = 2**20


@dataclass
class Step:
    op: Op
    channel: int
    root: int
    large: float  # the share of ranks whose objects are
    failing: set
    odd_one: int | None  # makes another call
    peer: int  # whom `root` sends to
    tag: int


class Program:
    """The same steps on every rank, each at its own pace, waiting for some calls and not others."""

    def __init__(self, seed, size=None, ops=(*COLLECTIVES, Op.SEND, Op.SEND, Op.SEND), length=12):
        size = size or seed % 9 + 1
        small = size < 100
        self.sim = Simulation(size, seed, [2, 3, WIDTH][seed // 9 % 3] if small else WIDTH, small)
        self.random = random = self.sim.random
        self.size = size
        self.has_late = random.random() < 0.4
        self.victims = random.sample(range(size), min(size - 1, random.choice([0, 0, 1, 2])))
        # Once all are connected, nothing may need a deadline to end.
        self.connected_first = random.random() < 0.5
        self.timeout = math.inf if self.connected_first else 5.0
        self.steps = [self._step(ops) for _ in range(random.randint(1, length))]
        self.calls = [{} for _ in range(size)]

    def _step(self, ops):
        random, size = self.random, self.size
        op = random.choice([op for op in ops if size > 1 or op is not Op.SEND])
        root = random.randrange(size) if op in ROOTED or op is Op.SEND else 0
        failing = {random.randrange(size) for _ in range(2) if random.random() < 0.05}
        odd = random.randrange(size) if size > 1 and random.random() < 0.03 else None
        large = random.choice([0, 0, 0.5, 1]) if size < 100 or op not in TO_EVERYONE else 0.002
        peer = (root + random.randrange(1, max(size, 2))) % size
        return Step(op, random.randrange(2), root, large, failing, odd, peer, random.randrange(2))

    def run(self):
        if self.connected_first:
            for rank in self.sim.ranks:
                rank.start(SimCall(rank, Op.BARRIER, channel=9))
            self.sim.run()
        for rank in self.sim.ranks:
            self._schedule(rank, 0)
        for victim in self.victims:
            when = self.random.random() * self.random.choice([0.01, 0.05, 12])
            self.sim.at(self.sim.now + when, self.sim.ranks[victim].leave)
        self.sim.run()
        for rank in self.sim.ranks:
            for number, call in self.calls[rank.rank].items():
                if call.ended is None:
                    assert rank.rank in self.victims, f"step {number} hung on rank {rank.rank}"
                else:
                    self._check(number, call)

    def _schedule(self, rank, number):
        late = self.has_late and self.random.random() < 0.3 / self.size
        pause = 10 if late else self.sim.delay()
        self.sim.at(self.sim.now + pause, partial(self._take_step, rank, number))

    def _take_step(self, rank, number):
        if not rank.alive:
            return
        if number == len(self.steps):
            return self._leave_when_done(rank)
        call = self._make_call(rank, number)
        if call and self.random.random() < 0.3:

            def resume():
                if call.ended is not None:
                    call.on_change = lambda: None
                    self._schedule(rank, number + 1)

            call.on_change = resume
        else:
            self._schedule(rank, number + 1)
        if call:
            self.calls[rank.rank][number] = rank.start(call)

    def _leave_when_done(self, rank):
        calls = self.calls[rank.rank].values()

        def check():
            if all(call.released and call.ended is not None for call in calls):
                self.sim.soon(rank.leave)

        for call in calls:
            call.on_change = check
        check()

    def _make_call(self, rank, number):
        step = self.steps[number]
        op, root = step.op, step.root
        if op is Op.SEND:
            if rank.rank not in (step.root, step.peer):
                return None
            op, root = (Op.SEND, step.peer) if rank.rank == step.root else (Op.RECV, step.root)
        elif rank.rank == step.odd_one:
            op = Op.BARRIER if op is not Op.BARRIER else Op.ALL_GATHER
        nbytes = LARGE * (self.random.random() < step.large)
        call = SimCall(rank, op, number, nbytes, step.channel, root)
        call.seq = step.tag
        call.timeout = self.timeout if op < Op.SEND or self.connected_first else 1000
        if rank.rank in step.failing and op is not Op.RECV:
            call.offer_failure("no")
            return call
        if nbytes and self.random.random() < 0.2:
            call.captured = False
            self.sim.at(self.sim.now + 0.01, lambda: rank.alive and rank.engine.captured(call))
        return call.fill()

    def _check(self, number, call):
        step, outcome = self.steps[number], call.outcome
        deaths = [self.sim.ranks[victim].gone_at for victim in self.victims]
        after_death = any(when <= call.ended for when in deaths)
        mismatched = [
            n
            for n, other in enumerate(self.steps[: number + 1])
            if other.odd_one is not None and other.op is not Op.SEND
            if other.channel == step.channel and step.op is not Op.SEND
        ]
        failing = step.failing & {step.root} if step.op is Op.SEND else step.failing
        earlier = [other for n, other in self.calls[call.rank].items() if n < number]
        if call.op is Op.RECV and any(other.op is Op.RECV and other.expired for other in earlier):
            assert after_death  # it may rightly have been given a withdrawn receive's message
        elif isinstance(outcome, DeadlineError):
            assert call.ended >= call.started + call.timeout
            assert after_death or mismatched or outcome.ranks in self._late_lists(number, call), (
                outcome
            )
        elif isinstance(outcome, PeerLostError):
            assert after_death or (mismatched and mismatched[0] < number), outcome
            assert all(not self.sim.ranks[rank].alive for rank in outcome.ranks)
        elif mismatched:
            odd_one = self.steps[mismatched[0]].odd_one
            assert isinstance(outcome, MismatchError), outcome
            assert outcome.ranks == ([odd_one] if self.size > 2 else [0, 1])
        elif failing:
            assert isinstance(outcome, RemoteError) and outcome.ranks == sorted(failing), outcome
        else:
            assert outcome == self._expected(number, call)

    def _late_lists(self, number, call):
        """Return the answers that are right: a rank that came at the last moment may be in."""
        came = dict.fromkeys(range(self.size), math.inf)
        came |= {r: calls[number].started for r, calls in enumerate(self.calls) if number in calls}
        sure = {rank for rank, when in came.items() if when > call.ended}
        close = {rank for rank, when in came.items() if when > call.ended - 0.1}
        if not sure:  # all came, so it names those still being waited for
            assert close
            return [call.outcome.ranks]
        return [sorted(sure | (close & set(call.outcome.ranks)))]

    def _expected(self, number, call):
        op, rank = call.op, call.rank
        sources = [call.root] if op in FROM_ROOT or op is Op.RECV else range(self.size)
        if op in TO_EVERYONE:
            dst = wire.EVERYONE
        elif op in ONE_EACH or op is Op.RECV or (op in TO_ROOT and rank == call.root):
            dst = rank
        else:
            return {}
        return {src: f"{number} from {src} to {dst}".encode() for src in sources}


@pytest.mark.parametrize("batch", range(4))
def test_random_programs(batch):
    for seed in range(batch, SEEDS, 4):
        try:
            Program(seed).run()
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_on_1024_ranks(seed):
    ops = [Op.ALL_GATHER, Op.GATHER, Op.BROADCAST, Op.SCATTER, Op.BARRIER, Op.SEND]
    Program(seed, 1024, ops, length=3).run()


def match_by_timing(monkeypatch):
    """A payload goes to whichever call is waiting for one from that peer."""
    receive = Collectives.receive

    def planted(self, peer, frame):
        for call in self.calls.values():
            work = call.work
            if work and work.kind == frame.kind == wire.PAYLOAD and peer in work.unheard:
                frame = frame._replace(channel=call.channel, seq=call.seq)
        receive(self, peer, frame)

    monkeypatch.setattr(Collectives, "receive", planted)


def small_messages_overtake(monkeypatch):
    match = Streams._match

    def planted(self, key):
        messages = self._stream(key).messages
        ready = sorted(messages, key=lambda message: message.record.kind == wire.OFFER)
        messages.clear()
        messages.extend(ready)
        match(self, key)

    monkeypatch.setattr(Streams, "_match", planted)


@pytest.mark.parametrize(
    ("plant", "ops"),
    [(match_by_timing, [Op.ALL_GATHER]), (small_messages_overtake, [Op.SEND, Op.BARRIER])],
)
def test_a_planted_ordering_bug_is_caught(plant, ops, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        for seed in range(200):
            Program(seed, ops=ops).run()
    monkeypatch.undo()
    Program(seed, ops=ops).run()


@pytest.mark.parametrize("op", [Op.ALL_GATHER, Op.BROADCAST])
def test_a_capture_that_fails_after_the_sizes_reaches_everyone(op):
    sim = Simulation(6)
    calls = [SimCall(rank, op, nbytes=LARGE, root=1).fill() for rank in sim.ranks]
    calls[1].captured = False
    for call in calls:
        call.owner.start(call)
    sim.at(1, partial(sim.ranks[1].engine.captured, calls[1], "the device failed"))
    sim.run()
    for call in calls:
        assert call.outcome.ranks == [1] and "the device failed" in str(call.outcome)


def test_a_slow_call_warns_once_and_names_the_late_ranks():
    sim = Simulation(7, width=2)
    calls = [rank.start(SimCall(rank, Op.BARRIER)) for rank in sim.ranks if rank.rank not in (0, 5)]
    sim.at(59, lambda: [pytest.fail("warned early") for call in calls if call.warnings])
    for late in (0, 5):
        sim.at(500, partial(lambda rank: rank.start(SimCall(rank, Op.BARRIER)), sim.ranks[late]))
    sim.run()
    for call in calls:
        (warning,) = call.warnings
        assert "waited 60 s for ranks 0, 5," in warning
        assert call.outcome == {}


@pytest.mark.parametrize(("size", "rounds"), [(2, 1), (17, 2), (273, 4), (1024, 6)])
def test_small_calls_are_bounded_by_the_width_of_the_tree(size, rounds):
    counts = count_one_call(size, Op.SCATTER)
    assert counts["links"] <= WIDTH + 1
    assert counts["messages"] <= WIDTH + 1
    assert counts["rounds"] == rounds


def test_a_large_broadcast_leaves_the_root_log_n_times():
    assert count_one_call(256, Op.BROADCAST, LARGE)["payloads"] == 8


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 18, 100, 274])
def test_both_ends_of_every_edge_agree(size):
    trees = [Tree(rank, size) for rank in range(size)]
    edges = sorted((child, tree.rank) for tree in trees for child in tree.children)
    assert edges == [(tree.rank, tree.parent) for tree in trees[1:]]
    for root in {0, size // 2, size - 1}:
        routes = {rank: relay_route(rank, size, root) for rank in range(size)}
        edges = sorted((to, rank) for rank, (_, onward) in routes.items() for to in onward)
        assert edges == [(rank, source) for rank, (source, _) in routes.items() if rank != root]
