"""Random shrinks, with deaths at any point, ranks that sleep, and ranks that wait in a pipeline."""

import asyncio

import pytest

from asyncobj import AsyncObjError, DeadlineError, PeerLostError
from asyncobj._protocol import operations
from asyncobj._protocol.requests import Collective, Receive
from asyncobj._services import shrinking
from tests.simulated.seeds import for_each_seed, random_simulation
from tests.support.simulated_services import Control
from tests.support.simulator import Call, Simulation

TIMEOUT = 5


class Survivor:
    """It waits for its neighbour, and shrinks when that fails or the channel is revoked."""

    def __init__(self, rank, wakes_at):
        self.rank, self.control, self.wakes_at = rank, Control(rank), wakes_at
        self.outcome, self.has_called, self.is_told = None, False, False
        rank.on_notice = self._on_notice

    def wait_for_neighbour(self):
        call = Call(self.rank, Receive((self.rank.rank - 1) % self.rank.size))
        call.on_change = self.shrink
        self.rank.start(call)

    def shrink(self):
        if not self.has_called:
            self.has_called = True
            self.control.spawn(self._call())

    def _on_notice(self, *_):
        self.is_told = True
        self.shrink()

    async def _call(self):
        await asyncio.sleep(self.wakes_at - self.rank.sim.now)
        while not self.outcome:
            try:
                self.outcome = await shrink(self.control)
            except DeadlineError:
                pass
            except PeerLostError as error:
                self.outcome = error


async def shrink(control):
    return await shrinking.agree(control, "shrink", TIMEOUT, shrinking.Notifier(control, 2, b""))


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


@pytest.mark.parametrize("is_silent", [False, True])
def test_without_a_store_the_caller_tells_every_rank_itself(is_silent):
    sim, told = Simulation([0, 0, 1, 1]), []
    controls = [Control(rank) for rank in sim.ranks]
    for control in controls:
        control.listen(lambda *_, rank=control.rank: told.append(rank))

    async def append(name, lines):
        await asyncio.sleep(1000 * is_silent)
        raise OSError("it is gone")

    async def call():
        with pytest.raises(AsyncObjError, match="did not answer" if is_silent else "it is gone"):
            await shrink(controls[1])
        return sim.now

    controls[1].append = append
    calling = controls[1].spawn(call())
    sim.run()
    assert sorted(told) == [0, 2, 3] and calling.result() == (TIMEOUT + 2) * is_silent
