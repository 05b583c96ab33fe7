"""Links, rounds and bytes for one call, on one machine and on many."""

import pytest

from asyncobj._protocol import operations
from asyncobj._protocol.topology import RELAY_WIDTH, WIDTH, Layout
from tests.support.counting import SMALL, count_large_all_gather, count_one_call

LARGE = 2**20
LAYOUTS = {
    "equal": [rank // 4 for rank in range(24)],
    "interleaved": [rank % 5 for rank in range(23)],
    "unequal": [0] * 9 + [1] + [2] * 3 + [0] * 2,
    "one each": list(range(20)),
}


@pytest.mark.parametrize(("size", "rounds"), [(2, 1), (17, 1), (33, 2), (273, 4), (1024, 6)])
def test_small_calls_are_bounded_by_the_width_of_the_tree(size, rounds):
    counts = count_one_call([0] * size, operations.SCATTER)
    assert counts["links"] <= 3 * WIDTH  # A leader has its local ranks beside the tree's.
    assert counts["messages"] <= 5 * WIDTH
    assert counts["rounds"] == rounds


@pytest.mark.parametrize("nbytes", [0, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_object_enters_each_other_machine_once(layout, nbytes):
    machines, each = LAYOUTS[layout], nbytes or SMALL
    assert count_one_call(machines, operations.BROADCAST, nbytes)["bytes"] == each
    elsewhere = len(machines) - min(map(machines.count, machines))
    assert count_one_call(machines, operations.ALL_GATHER, nbytes)["bytes"] == each * elsewhere


def test_a_large_broadcast_leaves_each_machine_at_most_twice():
    layout = Layout(machines := [rank // 8 for rank in range(4096)])
    for rank in range(len(machines)):
        afar = [peer for peer in layout.route(5, rank).onward if machines[peer] != machines[rank]]
        assert len(afar) <= RELAY_WIDTH


def test_a_large_all_gather_does_not_link_every_pair():
    few = [rank // 4 for rank in range(64)]
    simulated = count_one_call(few, operations.ALL_GATHER, LARGE)
    assert count_large_all_gather(few, LARGE).items() <= simulated.items()
    counts = count_large_all_gather([rank // 8 for rank in range(4096)], LARGE)
    assert counts["links"] < 64 and counts["bytes"] == 4088 * LARGE


@pytest.mark.parametrize("machines", [*LAYOUTS.values(), [0], [0, 0], [0, 1], [0] * 274], ids=len)
def test_both_ends_of_every_edge_agree(machines):
    layout, ranks = Layout(machines), range(len(machines))
    trees = [layout.tree(rank) for rank in ranks]
    edges = {(rank, other) for rank in ranks for other in trees[rank].neighbours}
    assert edges == {(other, rank) for rank, other in edges} and len(edges) == 2 * ranks[-1]
    for origin in {0, len(ranks) // 2, ranks[-1]}:
        routes = {rank: layout.route(origin, rank) for rank in ranks}
        edges = sorted((to, rank) for rank, (_, onward) in routes.items() for to in onward)
        assert edges == [(rank, source) for rank, (source, _) in routes.items() if rank != origin]
