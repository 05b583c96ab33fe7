"""Threads of one rank use the real table, matcher and logs, with their lines interleaved."""

import itertools
import random
from functools import partial

import pytest

from asyncobj import MismatchError
from asyncobj._compat import system
from asyncobj._host import log
from asyncobj._protocol import matching, operations, tickets
from asyncobj._protocol.frames import Envelope, Kind
from asyncobj._protocol.requests import Collective, Receive, Send
from tests.simulated.seeds import for_each_seed
from tests.support.interrupts import AtLine
from tests.support.simulator import CHANNELS, Call, Simulation
from tests.support.threads import Interleaving

ALL_GATHER = Collective(operations.ALL_GATHER)


class Threads:
    """Rank 0 has the program's threads, and one more thread runs all ranks' engines."""

    def __init__(self, seed, machines):
        self.sim = Simulation(machines, seed, has_logs=True)
        self.sim.pause_chance = 0
        self.random, self.rank = self.sim.random, self.sim.ranks[0]
        for rank in self.sim.ranks:
            rank.start(Call(rank, Collective(operations.BARRIER), context=CHANNELS[9]))
        self.sim.run()
        self.interleaving = Interleaving(self.random)

    def run(self, *programs):
        self.interleaving.run(self._run_engines, *programs)
        self.sim.run()

    def submit(self, call):
        self.rank.calls[call.request] = call
        call.ticket = self.rank.callers.issue_ticket(call, call.contribution)
        self.rank.callers.submit(call, call.ticket, call.contribution)
        return call

    def wait(self, call, looks):
        for _ in range(looks):
            if call.ended is None:
                self.rank.callers.look(call)
                self.interleaving.switch()

    def _run_engines(self):
        while self.interleaving.others_are_running():
            if self.sim.has_events():
                self.sim.step()
            self.interleaving.switch()


def collectives_pair_by_turn(seed):
    threads = Threads(seed, [[0, 0], [0, 0, 0], [0, 0, 1], [0, 1, 1]][seed % 4])
    calls, odd_turn = [], threads.random.randrange(12)
    for peer in threads.sim.ranks[1:]:
        for turn in range(6):
            is_odd = turn == odd_turn and peer.rank == 1
            peer.start(Call(peer, Collective(operations.BARRIER) if is_odd else ALL_GATHER, turn))

    def program(name):
        for number in range(3):
            calls.append(threads.submit(call := Call(threads.rank, ALL_GATHER, name + str(number))))
            threads.wait(call, threads.random.choice([0, 20]))

    threads.run(partial(program, "a"), partial(program, "b"))
    assert sorted(call.ticket.number for call in calls) == list(range(6))
    for call in calls:
        turn = call.ticket.number
        if turn >= odd_turn:
            assert isinstance(call.outcome, MismatchError)
        else:
            theirs = {p.rank: f"{turn} from {p.rank} to -1".encode() for p in threads.sim.ranks[1:]}
            assert call.outcome == {0: call.contribution[-1], **theirs}
    assert odd_turn < 6 or not any(table.rows for table in threads.rank.shared.tables.values())


def messages_come_once_and_in_order(seed):
    """With one receiving thread, a withdrawal keeps the order too."""
    threads, count, receiver_count = Threads(seed, [0, 0, seed // 2 % 2]), 4, 1 + seed % 2
    for peer in threads.sim.ranks[1:]:
        for number in range(count):
            peer.start(Call(peer, Send(0), number, threads.random.choice([0, 0, 0, 3000])))
    received = []

    def program():
        for _ in range(1000):
            if len(received) == 2 * count:
                return
            call = threads.submit(Call(threads.rank, Receive(threads.random.choice([1, 2, None]))))
            threads.wait(call, threads.random.choice([0, 2, 8]))
            if call.ended is None or threads.random.random() < 0.3:
                threads.rank.withdraw(call)
            else:
                received.extend(call.outcome.items())

    threads.run(*[program] * receiver_count)
    for src in (1, 2):
        texts = [text for sender, text in received if sender == src]
        expected = [f"{number} from {src} to 0".encode() for number in range(count)]
        assert (texts if receiver_count == 1 else sorted(texts)) == expected
    assert not threads.rank.has_mail_left() and not threads.rank.engine.mailbox.buffered


def receives_are_served_in_the_order_posted(seed):
    threads, calls = Threads(seed, [0, 0]), []
    sender = threads.sim.ranks[1]
    for number in range(5):
        sender.start(Call(sender, Send(0), number))

    def post():
        for _ in range(5):
            action = Receive(threads.random.choice([1, None]))
            calls.append(threads.submit(Call(threads.rank, action)))

    def look():
        for _ in range(10):
            threads.wait(
                threads.random.choice(calls), 1
            ) if calls else threads.interleaving.switch()

    threads.run(post, look)
    assert [call.outcome for call in calls] == [{1: f"{n} from 1 to 0".encode()} for n in range(5)]


def sends_of_two_threads_all_arrive(seed):
    threads = Threads(seed, [0, 0])
    receiver = threads.sim.ranks[1]
    receives = [receiver.start(Call(receiver, Receive(0))) for _ in range(6)]

    def program(name):
        for number in range(3):
            threads.submit(Call(threads.rank, Send(1), name + str(number)))

    threads.run(partial(program, "a"), partial(program, "b"))
    labels = [call.outcome[0][:2] for call in receives]
    for name in (b"a", b"b"):
        assert [label for label in labels if name in label] == [name + b"%d" % n for n in range(3)]


PROGRAMS = [
    collectives_pair_by_turn,
    messages_come_once_and_in_order,
    receives_are_served_in_the_order_posted,
    sends_of_two_threads_all_arrive,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_interleaving_is_right(program):
    for_each_seed(program, share=0.1)


def test_no_queue_is_left_at_whatever_line_of_a_waiter_the_engine_comes():
    for number in itertools.count():
        threads = Threads(0, [0, 0])
        rank, sender = threads.sim.ranks
        sender.start(Call(sender, Send(0)))
        call = threads.submit(Call(rank, Receive(1)))
        at_line = AtLine(number, threads.sim.run)
        with at_line:
            rank.callers.look(call)
        threads.sim.run()
        assert call.outcome and not rank.has_mail_left(), at_line.where
        if not at_line.where:
            break
    assert number > 50


def a_turn_is_read_and_then_written(monkeypatch):
    append = tickets.Order.append

    def planted(self, ticket):
        number = self._end[0]
        append(self, ticket)
        return number

    monkeypatch.setattr(tickets.Order, "append", planted)


def a_lost_claim_drops_its_message(monkeypatch):
    put_back = matching.Matcher._put_back
    monkeypatch.setattr(
        matching.Matcher,
        "_put_back",
        lambda self, place: None if place.claim.peek() else put_back(self, place),
    )


@pytest.mark.parametrize(
    ("plant", "program"),
    [
        (a_turn_is_read_and_then_written, collectives_pair_by_turn),
        (a_lost_claim_drops_its_message, messages_come_once_and_in_order),
    ],
)
def test_a_planted_race_is_caught(plant, program, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        for seed in range(400):
            program(seed)


@pytest.mark.skipif(not system.IS_LINUX, reason="only Linux has logs")
def test_slow_readers_of_a_log_that_is_being_freed_miss_nothing(monkeypatch):
    monkeypatch.setattr(log, "FREE_BYTES", 4096)

    def run(seed):
        writer, filed, interleaving = log.LogWriter(), {}, Interleaving(random.Random(seed))
        start = writer.add_reader(0)
        reader = log.LogReader(0, writer.file, start, 2, lambda _, f: filed.setdefault(f.number, f))
        frames = [Envelope(0, 0, n, 0, Kind.INLINE, 0, bytes([n]) * 3000) for n in range(8)]

        def confirm():
            offset = reader.read_to_end()
            if offset is not None:
                writer.on_read(0, offset)

        def repeat(action):
            return lambda: [action() for _ in frames]

        interleaving.run(
            lambda: list(map(writer.append, frames)), *map(repeat, [reader.read, confirm])
        )
        confirm()
        assert list(filed.values()) == frames

    for_each_seed(run, share=0.1)


@pytest.mark.skipif(not system.IS_LINUX, reason="only Linux has logs")
def test_a_slow_reader_files_nothing_new_of_a_peer_that_was_given_up():
    early, late = [Envelope(0, 0, number, 0, Kind.INLINE, 0, b"") for number in range(2)]

    def is_reached(line):
        writer, filed = log.LogWriter(), set()
        reader = log.LogReader(0, writer.file, 0, 2, lambda _, frame: filed.add(frame))
        writer.append(early)

        def give_up():
            reader.close()
            assert filed == {early}
            writer.append(late)

        with AtLine(line, give_up) as at_line:
            reader.read()
        assert filed == {early}, at_line.where
        return at_line.where

    assert len(list(itertools.takewhile(is_reached, itertools.count()))) > 10
