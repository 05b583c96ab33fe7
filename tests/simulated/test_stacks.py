"""How many messages it takes to say where the late ranks are, when all the others time out."""

from collections import Counter
from functools import partial

import pytest

from asyncobj._protocol.effects import Lateness
from asyncobj._services.stacks import Stacks
from tests.support.simulator import Port, Simulation


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_late_rank_is_not_asked_by_all_of_4096(is_stopped):
    sim, late = Simulation([rank // 8 for rank in range(4096)], through_bytes=False), {0, 1234}
    lateness = Lateness(late, 10, [rank for rank in range(4096) if rank not in late])
    received, texts = Counter(), {}

    def on_notice(rank, stacks, peer, data):
        received[rank] += 1
        if not (is_stopped and rank in late):
            stacks.on_notice(peer, data)

    def on_text(rank, began, text):
        texts[rank] = text
        assert sim.now - began < 0.5

    def time_out(rank, stacks):
        stacks.explain(lateness, partial(on_text, rank, sim.now))

    for rank in sim.ranks:
        stacks = Stacks(Port(rank), lambda: "  in load_batch", lambda: "")
        rank.on_notice = partial(on_notice, rank.rank, stacks)
        rank.listen()
        if rank.rank not in late:
            sim.at(sim.random.random() * 0.1, partial(time_out, rank.rank, stacks))
    sim.run()
    (text,) = set(texts.values())
    assert len(texts) == 4094 and text.startswith("\nranks 0, 1234")
    assert ("holding the GIL" if is_stopped else "in load_batch") in text
    assert [received[rank] for rank in late] == [1, 1]
    assert max(received.values()) <= 18 and received.total() <= 2 * 4096


def test_31_ranks_at_one_place_and_one_at_another_fit_on_a_screen():
    sim, texts = Simulation([0] * 33), []
    for rank in sim.ranks:
        frames = "\n".join([f"  in {'load_batch' if rank.rank == 7 else 'all_reduce'}"] * 5)
        stacks = Stacks(Port(rank), partial(str, frames), lambda: "")
        rank.on_notice = stacks.on_notice
        rank.listen()
    stacks.explain(Lateness(set(range(32)), 10), texts.append)
    sim.run()
    lines = texts[0].splitlines()[1:]
    assert len(lines) == 12 and lines[:2] == ["rank 7, in the main thread:", "  in load_batch"]
