"""Random shrinks, with deaths at any point, ranks that sleep, and ranks that wait in a pipeline."""

from functools import partial

from asyncobj import DeadlineError, PeerLostError
from asyncobj._protocol import operations
from asyncobj._protocol.requests import Collective, Receive
from asyncobj._services.shrinking import Shrinking
from tests.simulated.seeds import for_each_seed, random_simulation
from tests.support.simulator import Call, Port

TIMEOUT = 5


class Survivor:
    """It waits for its neighbour, and shrinks when that fails or the channel is revoked."""

    def __init__(self, rank, wakes_at):
        self.rank, self.port, self.wakes_at = rank, Port(rank), wakes_at
        self.outcome, self.has_called, self.is_told = None, False, False
        rank.on_notice = self._on_notice

    def wait_for_neighbour(self):
        call = Call(self.rank, Receive((self.rank.rank - 1) % self.rank.size))
        call.on_change = self.shrink
        self.rank.start(call)

    def shrink(self):
        if not self.has_called:
            self.has_called = True
            self.port.call_later(max(self.wakes_at - self.port.now(), 0), self._call)

    def _on_notice(self, *_):
        self.is_told = True
        self.shrink()

    def _call(self):
        tell = partial(self.port.notify, topic=2, data=b"")
        Shrinking(self.port, "shrink", TIMEOUT, tell, self._on_outcome)

    def _on_outcome(self, outcome):
        if isinstance(outcome, DeadlineError):
            self._call()
        else:
            self.outcome = outcome


def shrink_once(seed, size):
    """Return how many ranks go on."""
    sim = random_simulation(seed, size)
    random = sim.random
    for rank in sim.ranks:
        rank.start(Call(rank, Collective(operations.BARRIER)))
    sim.run()
    began, sleepers = sim.now, random.sample(sim.ranks, random.choice([0, 0, 1, size // 2 + 1]))
    survivors = [Survivor(r, began + random.choice([1, 20]) * (r in sleepers)) for r in sim.ranks]
    for survivor in survivors:
        survivor.wait_for_neighbour()
    victims = random.sample(sim.ranks, random.randrange(size))
    for victim in victims:
        sim.at(began + random.choice([0, 0.02, 0.1, 6]) * random.random(), victim.leave)
    if not victims:
        random.choice(survivors).shrink()
    sim.run()
    alive = [survivor for survivor in survivors if survivor.rank.alive]
    assert all(survivor.outcome for survivor in alive), "a rank hung"
    (members,) = {tuple(s.outcome) for s in survivors if isinstance(s.outcome, list)} or {()}
    for survivor in alive:
        is_member = isinstance(survivor.outcome, list)
        assert is_member == (survivor.rank.rank in members) or not members
        assert is_member or (
            type(survivor.outcome) is PeerLostError and survivor.wakes_at > began + TIMEOUT
        )
    return len(members)


def test_all_who_go_on_have_the_same_members():
    def shrink_repeatedly(seed):
        size = seed % 9 + 1
        for step in range(3):  # The survivors' group has engines and a journal of its own.
            size = size and shrink_once(3 * seed + step, size)

    for_each_seed(shrink_repeatedly)
