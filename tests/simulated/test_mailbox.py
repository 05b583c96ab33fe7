"""Random senders and one receiver, with any-source receives, withdrawals, bounds and deaths."""

import math
from collections import defaultdict
from functools import partial

from asyncobj import DeadlineError, PeerLostError, RemoteError
from asyncobj._protocol import operations
from asyncobj._protocol.matching import Place
from asyncobj._protocol.outbox import MESSAGE_OVERHEAD
from asyncobj._protocol.requests import Collective, Context, Receive, Send
from asyncobj._protocol.shared import number_channel
from tests.simulated.seeds import for_each_seed, random_simulation
from tests.support.simulator import CHANNELS, Call, Simulation

LARGE = 3000


class Traffic:
    """Rank 0 receives one message at a time, and changes its mind about some of its receives."""

    def __init__(self, seed):
        size = seed % 4 + 1
        self.sim = sim = random_simulation(seed, size)
        self.random, self.root = sim.random, sim.ranks[0]
        bound = self.random.choice([1, 2000, 20_000, 2**20])
        self.context = Context("", 5, math.inf, bound, buffers_large=self.random.random() < 0.5)
        self.sends = defaultdict(list)  # By source and tag.
        self.received = defaultdict(list)
        self.given_up = set()
        self.is_over = False

    def run(self):
        sim = self.sim
        for rank in sim.ranks:
            rank.start(Call(rank, Collective(operations.BARRIER), context=self.context))
        sim.run()
        self.counts = defaultdict(int)
        for rank in sim.ranks:
            for _ in range(self.random.randrange(12)):
                self.counts[rank.rank, tag := self.random.randrange(2)] += 1
                sim.at(sim.now + self.random.random() * 0.05, partial(self._send, rank, tag))
            if rank.rank and self.random.random() < 0.15:
                sim.at(sim.now + self.random.random() * 0.06, rank.leave)
        sim.at(sim.now + self.random.choice([0, 0.1]), self._receive)
        sim.run()
        assert self.is_over, "the receiver hung"
        for key, sends in self.sends.items():
            texts = [f"{number} from {key[0]} to 0".encode() for number in range(len(sends))]
            is_alive, got = sim.ranks[key[0]].alive, self.received[key]
            assert got == texts or not is_alive
            # None stands for a message that died with its sender. No other may take its place.
            assert all(entry in (texts[number], None) for number, entry in enumerate(got))
            assert all(text in got for text, s in zip(texts, sends, strict=True) if s.outcome == {})
            assert not is_alive or all(send.outcome == {} for send in sends)

    def _send(self, rank, tag):
        sends, nbytes = self.sends[rank.rank, tag], LARGE * (self.random.random() < 0.3)
        sends.append(rank.start(Call(rank, Send(0, tag), len(sends), nbytes, self.context)))

    def _receive(self):
        self._check_bound()
        due = [k for k, n in self.counts.items() if len(self.received[k]) < n]
        if not (due := [key for key in due if key not in self.given_up]):
            self.is_over = True
            return
        src, tag = self.random.choice(due)
        is_any = self.sim.ranks[src].alive and self.random.random() < 0.4
        timeout = self.random.choice([0, 0.001, 1 if is_any else math.inf])
        action = Receive(None if is_any else src, tag)
        call = Call(self.root, action, context=self.context, timeout=timeout)
        look = partial(self._look, call, src, tag)
        if self.random.random() < 0.3:
            self.sim.soon(partial(self._cancel, call))
        else:
            call.on_change = lambda: self.sim.soon(look)
        self.root.start(call)

    def _cancel(self, call):
        self.root.withdraw(call)
        self.sim.soon(self._receive)

    def _look(self, call, src, tag):
        if isinstance(call.outcome, PeerLostError):
            assert not any(self.sim.ranks[rank].alive for rank in call.outcome.ranks)
            if call.action.src is not None:
                self.given_up.add((src, tag))
            else:
                assert not any(rank.alive for rank in self.sim.ranks[1:])
        elif isinstance(call.outcome, RemoteError):
            self.received[call.outcome.ranks[0], tag].append(None)
        elif not isinstance(call.outcome, DeadlineError):
            ((source, text),) = call.outcome.items()
            self.received[source, tag].append(text)
        self.sim.at(self.sim.now + 0.001, self._receive)

    def _check_bound(self):
        self.root.progress()
        matcher, sources = self.root.shared.matcher, range(self.root.size)
        addresses = matcher.addresses_with_messages(10)
        places = {p for a in addresses for s in sources for p in matcher.messages(a, s, None)}
        messages = [place.message for place in places if not place.claim]
        sizes = [message.nbytes for message in messages if message.is_accepted and message.nbytes]
        held = sum(sizes) + len(sizes) * MESSAGE_OVERHEAD
        assert held == self.root.engine.mailbox.buffered[self.context.number]
        # Each queue of each source may have one message that a withdrawn receive had asked for.
        asked_for = 2 * len(self.sim.ranks) + 1
        assert held <= self.context.max_buffered + asked_for * (LARGE + MESSAGE_OVERHEAD)


def test_every_message_is_delivered_once_and_in_order():
    for_each_seed(lambda seed: Traffic(seed).run())


def test_a_discarded_channel_keeps_nothing_and_returns_its_credit():
    def run(seed):
        sim = random_simulation(seed, seed % 3 + 1)
        random, root = sim.random, sim.ranks[0]
        bound, opened = random.choice([2000, 2**30]), Context("", 0, math.inf, math.inf, True)
        number_channel(opened, 5, turn=3)
        ended, other = Context("", 5, math.inf, bound), Context("", 2**40, math.inf, 2**30)
        for rank in sim.ranks:
            rank.start(Call(rank, Collective(operations.BARRIER), context=other))
        sim.run()
        for rank in sim.ranks:
            for _ in range(20):
                nbytes, context = random.choice([0, LARGE]), random.choice([ended, opened])
                call = Call(rank, Send(0, random.randrange(2)), nbytes=nbytes, context=context)
                sim.at(sim.now + random.random() * 0.05, partial(rank.start, call))
            sim.at(sim.now + 0.02, partial(rank.start, Call(rank, Send(0), context=other)))
        receive = root.start(Call(root, Receive(None), context=ended))
        moment = sim.now + random.random() * 0.06
        sim.at(moment + random.choice([-0.001, 0.001]), partial(root.withdraw, receive))
        sim.at(moment, partial(root.handle, root.engine.discard, 5))
        sim.run()
        kept = [root.start(Call(root, Receive(rank.rank), context=other)) for rank in sim.ranks]
        sim.run()
        assert all(isinstance(call.outcome, dict) for call in kept)
        mailbox = root.engine.mailbox
        assert not (
            root.has_mail_left() or mailbox.buffered or mailbox._incomplete or mailbox._wanted
        )
        for rank in sim.ranks:
            repaid = rank.shared.credit_returned.get(0, 0) + mailbox._owed[rank.rank]
            assert repaid == sum(call.ticket.credit for call in rank.calls.values())

    for_each_seed(run, share=0.3)


def test_a_lost_ranks_offers_are_dropped_without_a_search(monkeypatch):
    """The search would be in C, where no count of lines would show it."""
    sim, count, compared = Simulation([0, 0]), 50, []
    sim.pause_chance = 0
    root, sender = sim.ranks
    for nbytes in [0] * count + [LARGE] * count:
        sender.start(Call(sender, Send(0), nbytes=nbytes))
    root.listen()
    sim.run()
    monkeypatch.setattr(Place, "__eq__", lambda *_: compared.append(None))
    sender.leave()
    sim.run()
    assert len(root.shared.matcher.messages((CHANNELS[0].number, 0), 1, None)) == count
    assert len(compared) < count
