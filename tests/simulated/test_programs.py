"""Random programs on the simulator. Every call must end with the right value or the right error."""

import math
from dataclasses import dataclass
from functools import partial

import pytest

from asyncobj import DeadlineError, MismatchError, PeerLostError, RemoteError
from asyncobj._protocol import matching, operations, table, topology
from asyncobj._protocol.agreement import Cause
from asyncobj._protocol.collectives import Collectives
from asyncobj._protocol.operations import Operation, Receivers
from asyncobj._protocol.requests import EVERYONE, Collective, Failure, Receive, Send
from tests.simulated.seeds import for_each_seed, random_simulation
from tests.support.simulator import CHANNELS, Call, Simulation

COLLECTIVES = [
    row
    for row in vars(operations).values()
    if isinstance(row, Operation) and row is not operations.FORFEIT
]
MESSAGE = None  # A step that is not a collective.
BARRIER = Collective(operations.BARRIER)
LARGE = 2**20


@dataclass
class Step:
    op: Operation | None
    channel: int
    root: int
    large: float  # The share of ranks whose objects are large.
    failing: set
    odd_one: int | None  # The rank that makes another call.
    peer: int  # The rank to which `root` sends a message.
    tag: int


class Program:
    """The same steps on every rank, each at its own pace, waiting for some calls and not others."""

    def __init__(self, seed, size=None, ops=(*COLLECTIVES, MESSAGE, MESSAGE, MESSAGE), length=12):
        size = size or seed % 9 + 1
        small = size < 100
        self.sim = random_simulation(seed, size, small)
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
        op = random.choice([op for op in ops if size > 1 or op is not MESSAGE])
        root = random.randrange(size) if op is MESSAGE or op.has_root else 0
        failing = {random.randrange(size) for _ in range(2) if random.random() < 0.05}
        odd = random.randrange(size) if size > 1 and random.random() < 0.03 else None
        large = random.choice([0, 0, 0.5, 1]) if size < 100 else 0.002
        peer = (root + random.randrange(1, max(size, 2))) % size
        return Step(op, random.randrange(2), root, large, failing, odd, peer, random.randrange(2))

    def run(self):
        if self.connected_first:
            for rank in self.sim.ranks:
                rank.start(Call(rank, BARRIER, context=CHANNELS[9]))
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
            if all(call.is_released and call.ended is not None for call in calls):
                self.sim.soon(partial(rank.leave, Cause.EXITED))

        for call in calls:
            call.on_change = check
        check()

    def _make_call(self, rank, number):
        step = self.steps[number]
        if step.op is not MESSAGE:
            action = Collective(step.op, step.root)
            if rank.rank == step.odd_one:
                action = Collective(operations.ALL_GATHER) if action == BARRIER else BARRIER
        elif rank.rank == step.root:
            action = Send(step.peer, step.tag)
        elif rank.rank == step.peer:
            action = Receive(step.root, step.tag)
        else:
            return None
        nbytes = LARGE * (self.random.random() < step.large)
        timeout = self.timeout if step.op is not MESSAGE or self.connected_first else 1000
        call = Call(rank, action, number, nbytes, CHANNELS[step.channel], timeout)
        if rank.rank in step.failing and not isinstance(action, Receive):
            call.contribution = Failure(rank.rank, "no")
        elif nbytes and self.random.random() < 0.2:
            self.sim.at(self.sim.now + 0.01, call.stage())
        return call

    def _check(self, number, call):
        step, outcome = self.steps[number], call.outcome
        deaths = [self.sim.ranks[victim].gone_at for victim in self.victims]
        after_death = any(when <= call.ended for when in deaths)
        mismatched = [
            n
            for n, other in enumerate(self.steps[: number + 1])
            if other.odd_one is not None and other.op is not MESSAGE
            if other.channel == step.channel and step.op is not MESSAGE
        ]
        failing = step.failing & {step.root} if step.op is MESSAGE else step.failing
        earlier = [other for n, other in self.calls[call.owner.rank].items() if n < number]
        ended = [c for c in earlier if c.ended is not None and c.ended <= call.ended]
        expired = [other for other in ended if isinstance(other.outcome, DeadlineError)]
        if type(call.action) is Receive and any(type(c.action) is Receive for c in expired):
            assert after_death  # It may rightly have been given a withdrawn receive's message.
        elif isinstance(outcome, DeadlineError):
            assert call.ended >= call.request.started + call.request.timeout
            assert after_death or mismatched or outcome.ranks in self._late_lists(number, call), (
                outcome
            )
        elif isinstance(outcome, PeerLostError):
            assert after_death or (mismatched and mismatched[0] < number), outcome
            assert all(not self.sim.ranks[rank].alive for rank in outcome.ranks)
        elif type(call.action) is Receive and "lost before the whole message" in str(outcome):
            assert after_death and outcome.ranks == [step.root]
        elif mismatched:
            odd_one = self.steps[mismatched[0]].odd_one
            assert isinstance(outcome, MismatchError), outcome
            assert outcome.ranks == ([odd_one] if self.size > 2 else [0, 1])
        elif failing and type(call.action) is Send:
            assert outcome == {}  # Its own future has failed already, and this only told the peer.
        elif failing:
            assert isinstance(outcome, RemoteError) and outcome.ranks == sorted(failing), outcome
        elif self.sim.through_bytes:
            assert outcome == self._expected(number, call)
        else:
            assert outcome.keys() == self._expected(number, call).keys()

    def _late_lists(self, number, call):
        """Return the answers that are right: a rank that came at the last moment may be in."""
        came = dict.fromkeys(range(self.size), math.inf)
        came |= {
            r: calls[number].request.started
            for r, calls in enumerate(self.calls)
            if number in calls
        }
        sure = {rank for rank, when in came.items() if when > call.ended}
        close = {rank for rank, when in came.items() if when > call.ended - 0.1}
        if not sure:  # All came, so it names those that it was still waiting for.
            assert close
            return [call.outcome.ranks]
        return [sorted(sure | (close & set(call.outcome.ranks)))]

    def _expected(self, number, call):
        step, rank = self.steps[number], call.owner.rank
        if step.op is MESSAGE:
            sources = [step.root] if rank == step.peer else []
        elif step.op.receivers is Receivers.ROOT and rank != step.root:
            sources = []
        else:
            sources = [src for src in range(self.size) if step.op.sends(src, step.root)]
        dst = EVERYONE if step.op and step.op.receivers is Receivers.ALL else rank
        return {src: f"{number} from {src} to {dst}".encode() for src in sources}


def test_random_programs():
    for_each_seed(lambda seed: Program(seed).run())


class SmallProgram(Program):
    """Many small calls on one machine, most of which their waiters can finish."""

    def __init__(self, seed, ops=(*COLLECTIVES, *[MESSAGE] * 8)):
        super().__init__(seed, seed % 3 + 2, ops, length=30)
        self.sim = Simulation([0] * self.size, seed, has_logs=True)
        self.connected_first, self.timeout = True, math.inf
        for step in self.steps:
            step.large *= self.random.random() < 0.1


def test_random_programs_of_small_calls():
    early_results = []

    def run(seed):
        (program := SmallProgram(seed)).run()
        early_results.append(program.sim.early_results)

    for_each_seed(run)
    assert sum(early_results) > 3 * len(early_results)


@pytest.mark.parametrize("first_is_posted", [False, True])
def test_a_message_does_not_take_the_place_of_one_that_died_with_its_sender(first_is_posted):
    sim = Simulation([0, 0])
    sender, receiver = sim.ranks
    receives = [Call(receiver, Receive(0)) for _ in range(3)]
    never_written = Call(sender, Send(1), 1, LARGE)
    never_written.stage()
    sender.start(never_written)
    sender.start(Call(sender, Send(1), 2))
    receiver.start(receives[0] if first_is_posted else Call(receiver, Receive(None, tag=9)))
    sim.at(1, sender.leave)
    sim.run()
    for call in receives[first_is_posted:]:
        receiver.start(call)
    sim.run()
    first, second, third = (call.outcome for call in receives)
    assert isinstance(first, RemoteError) and first.ranks == [0]
    assert second == {0: b"2 from 0 to 1"}
    assert isinstance(third, PeerLostError)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("size", [300, pytest.param(1024, marks=pytest.mark.slow)])
def test_random_programs_on_many_ranks(seed, size):
    ops = [operations.ALL_GATHER, operations.GATHER, operations.BROADCAST, operations.SCATTER]
    Program(seed, size, [*ops, operations.BARRIER, MESSAGE], length=3).run()


def match_by_timing(monkeypatch):
    """A payload goes to whichever call is waiting for one from that rank."""
    on_received = Collectives.on_received

    def planted(self, addressed, content):
        for call in self.calls.values():
            if addressed.src in self._payloads_of(call).awaited:
                addressed = addressed._replace(channel=call.channel, turn=call.turn)
        on_received(self, addressed, content)

    monkeypatch.setattr(Collectives, "on_received", planted)


def small_messages_overtake(monkeypatch):
    add = matching.Matcher.add

    def planted(self, place, is_returned=False):
        if place.message.content is not None:
            place.message.arrival = -1
        add(self, place, is_returned=True)

    monkeypatch.setattr(matching.Matcher, "add", planted)


def a_verdict_skips_earlier_turns(monkeypatch):
    """It gives a result although an earlier call on the channel was a mismatch."""
    verdict = table.Table.verdict

    def planted(self, turn, width):
        self._agreed = 10**6
        return verdict(self, turn, width)

    monkeypatch.setattr(table.Table, "verdict", planted)


@pytest.mark.parametrize(
    ("plant", "kind", "ops"),
    [
        (a_verdict_skips_earlier_turns, SmallProgram, [operations.BARRIER]),
        (match_by_timing, Program, [operations.ALL_GATHER]),
        (small_messages_overtake, Program, [MESSAGE, operations.BARRIER]),
    ],
)
def test_a_planted_ordering_bug_is_caught(plant, kind, ops, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        for seed in range(400):
            kind(seed, ops=ops).run()
    monkeypatch.undo()
    kind(seed, ops=ops).run()


@pytest.mark.parametrize("op", [operations.ALL_GATHER, operations.BROADCAST])
def test_a_capture_that_fails_after_the_sizes_reaches_everyone(op):
    sim = Simulation([0, 0, 1, 1, 2, 2])
    calls = [Call(rank, Collective(op, 1 * op.has_root), nbytes=LARGE) for rank in sim.ranks]
    sim.at(1, partial(calls[1].stage(), Failure(1, "the device failed")))
    for call in calls:
        call.owner.start(call)
    sim.run()
    for call in calls:
        assert call.outcome.ranks == [1] and "the device failed" in str(call.outcome)


def test_a_deadline_tells_a_busy_accelerator_from_a_silent_rank():
    sim = Simulation([0, 0, 1])
    action = Collective(operations.ALL_GATHER)
    calls = [Call(rank, action, nbytes=LARGE, timeout=1) for rank in sim.ranks]
    sim.at(5, calls[1].stage())
    for call in calls:
        call.owner.start(call)
    sim.run()
    for call in calls:
        assert call.outcome.ranks == [1] and "accelerator was busy" in str(call.outcome)


@pytest.mark.parametrize("seed", range(10))
def test_a_deadline_spares_the_ranks_that_only_relay_for_a_silent_one(seed):
    sim, action = Simulation([0, 1, 2, 3], seed), Collective(operations.ALL_GATHER)
    for rank in sim.ranks:
        rank.start(Call(rank, action, nbytes=LARGE))  # This makes every link.
    sim.run()
    calls = [Call(rank, action, nbytes=LARGE, timeout=1) for rank in sim.ranks]
    # Rank 2 vanishes, with no word to its links, when the first payload reaches it.
    sim.ranks[2].engine.admit = lambda *_: setattr(sim.ranks[2], "gone_at", sim.now)
    for call in calls:
        call.owner.start(call)
    sim.run()
    errors = [call.outcome for call in calls if isinstance(call.outcome, DeadlineError)]
    assert errors and all(error.ranks == [2] for error in errors)


def test_a_slow_call_warns_once_and_names_the_late_ranks(monkeypatch):
    monkeypatch.setattr(topology, "WIDTH", 2)
    sim = Simulation([0] * 7)
    calls = [rank.start(Call(rank, BARRIER)) for rank in sim.ranks if rank.rank not in (0, 5)]
    sim.at(59, lambda: [pytest.fail("warned early") for rank in sim.ranks if rank.warnings])
    for late in (0, 5):
        sim.at(500, partial(lambda rank: rank.start(Call(rank, BARRIER)), sim.ranks[late]))
    sim.run()
    for call in calls:
        (warning,) = call.owner.warnings
        assert "waited 60 s for ranks 0, 5," in warning
        assert call.outcome == {}


@pytest.mark.parametrize(("timeout", "warnings"), [(math.inf, 0), (1000, 1)])
def test_a_receive_without_a_limit_is_no_stall(timeout, warnings):
    sim = Simulation([0, 0])
    receiver, sender = sim.ranks
    call = receiver.start(Call(receiver, Receive(1), timeout=timeout))
    sim.at(500, lambda: sender.start(Call(sender, Send(0))))
    sim.run()
    assert list(call.outcome) == [1] and len(receiver.warnings) == warnings
