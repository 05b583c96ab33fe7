"""What one call costs on many machines, counted on the simulator."""

from collections import Counter

from asyncobj._protocol.requests import Collective
from asyncobj._protocol.topology import Layout
from tests.support.simulator import Call, Simulation

SMALL = 100  # The bytes of an object that travels with the sizes.


def count_one_call(machines, operation, nbytes=0):
    """Return the most links, messages and rounds at any rank, and bytes into any machine."""
    simulation, layout = Simulation(machines, through_bytes=False), Layout(machines)
    calls = []
    for rank in simulation.ranks:
        call = Call(rank, Collective(operation), nbytes=nbytes)
        if not nbytes:
            call.contribution = dict.fromkeys(call.contribution, bytes(SMALL))
        # The join happens once in a group's life, so it is left out.
        rank.engine.collectives.use_layout(layout)
        calls.append(rank.start(call))
    simulation.run()
    assert all(isinstance(call.outcome, dict) for call in calls)
    entering = Counter()
    for rank in simulation.ranks:
        entering[rank.machine] += rank.bytes_from_afar
    return {
        "links": max(len(rank.linked) - 1 for rank in simulation.ranks),
        "messages": max(rank.messages for rank in simulation.ranks),
        "rounds": max(rank.rounds for rank in simulation.ranks),
        "bytes": max(entering.values()),
    }


def count_large_all_gather(machines, nbytes):
    """Count the payloads' routes at the first machine, since simulating all would take hours."""
    layout = Layout(machines)
    links, entering = [], 0
    for rank in layout.machines[0]:
        routes = [layout.route(origin, rank) for origin in range(len(machines))]
        peers = {peer for route in routes for peer in (route.source, *route.onward)}
        peers.update(layout.local_ranks(rank))
        if rank == layout.local_ranks(rank)[0]:
            peers.update(layout.leaders_tree(rank).neighbours)
        links.append(len(peers - {rank}))
        entering += nbytes * sum(machines[route.source] != machines[rank] for route in routes)
    return {"links": max(links), "bytes": entering}
