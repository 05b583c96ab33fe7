"""How many messages it takes to say where the late ranks are, when all the others time out."""

import asyncio
from collections import Counter
from functools import partial

import pytest

from asyncobj._protocol.effects import Lateness
from asyncobj._services.stacks import Stacks
from tests.support.simulated_services import Control
from tests.support.simulator import Simulation


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_late_rank_is_not_asked_by_all_of_4096(is_stopped):
    sim, late = Simulation([rank // 8 for rank in range(4096)], through_bytes=False), {0, 1234}
    lateness = Lateness(late, 10, [rank for rank in range(4096) if rank not in late])
    received, texts = Counter(), {}

    def on_notice(rank, stacks, peer, data):
        received[rank] += 1
        if not (is_stopped and rank in late):
            stacks.on_notice(peer, data)

    async def time_out(rank, stacks):
        await asyncio.sleep(sim.random.random() * 0.1)
        began = sim.now
        texts[rank] = await stacks.explain(lateness)
        assert sim.now - began < 0.5

    for control in map(Control, sim.ranks):
        stacks = Stacks(control, lambda: "  in load_batch", lambda: "")
        control.listen(partial(on_notice, control.rank, stacks))
        if control.rank not in late:
            control.spawn(time_out(control.rank, stacks))
    sim.run()
    (text,) = set(texts.values())
    assert len(texts) == 4094 and text.startswith("\nranks 0, 1234")
    assert ("holding the GIL" if is_stopped else "in load_batch") in text
    assert [received[rank] for rank in late] == [1, 1]
    assert max(received.values()) <= 18 and received.total() <= 2 * 4096


def test_31_ranks_at_one_place_and_one_at_another_fit_on_a_screen():
    sim = Simulation([0] * 33)
    for control in map(Control, sim.ranks):
        frames = "\n".join([f"  in {'load_batch' if control.rank == 7 else 'all_reduce'}"] * 5)
        stacks = Stacks(control, partial(str, frames), lambda: "")
        control.listen(stacks.on_notice)
    explaining = control.loop.start(stacks.explain(Lateness(set(range(32)), 10)))
    sim.run()
    lines = explaining.result().splitlines()[1:]
    assert len(lines) == 12 and lines[:2] == ["rank 7, in the main thread:", "  in load_batch"]


@pytest.mark.parametrize("dies", [False, True])
def test_a_silent_rank_is_waited_for_until_the_timeout_or_its_loss(dies):
    sim = Simulation([0, 0, 1])
    for control in map(Control, sim.ranks):
        stacks = Stacks(control, lambda: "", partial(str, control.rank))
        control.listen(stacks.on_notice if control.rank else lambda *_: None)
    if dies:
        sim.at(1, sim.ranks[0].leave)

    async def collect():
        return await stacks.collect(range(3), 5), round(sim.now)

    collecting = control.loop.start(collect())
    sim.run()
    assert collecting.result() == ({0: None, 1: "1", 2: "2"}, 1 if dies else 5)
