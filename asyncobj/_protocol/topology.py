"""Who passes what to whom. Every route takes an object into each machine at most once.

Ranks that are *local* to each other read each other's sizes directly. Those are the ranks of one
machine, or on a machine with more than twice WIDTH, a run of that many. The first is their
*leader*. If the group has several such sets, their leaders relay the sizes over a tree.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# The tree for sizes is wide, since each level costs a round trip and the frames are small.
WIDTH = 16
# The tree for payloads is binary: each further child is another copy on the sender's cable.
RELAY_WIDTH = 2


class Tree(NamedTuple):
    """One rank's place in the tree over which sizes and small objects travel.

    The ranks below any node are a range of `positions`, so routing is a range check. A node has one
    parent, except that two nodes at the top may be each other's parents, which saves a hop.
    """

    parents: dict[int, range]  # With the positions that are reached through each.
    children: dict[int, range]
    subtree: range
    positions: Sequence[int]  # By rank.

    @property
    def neighbours(self) -> list[int]:
        return [*self.parents, *self.children]


class Route(NamedTuple):
    """One rank's place on the way of a payload that goes to everyone."""

    source: int  # The rank that it comes from, which at its origin is that rank itself.
    onward: list[int]


class Layout:
    """Which ranks share a machine. A machine's ranks need not be numbered consecutively."""

    def __init__(self, machine_ids: Sequence[Hashable]) -> None:
        by_id: dict[Hashable, list[int]] = {}
        for rank, machine_id in enumerate(machine_ids):
            by_id.setdefault(machine_id, []).append(rank)
        self.machines = list(by_id.values())
        self._machine_of = [0] * len(machine_ids)
        self._positions = [0] * len(machine_ids)
        self._starts = [0]  # The position of each machine's first rank, and then the end.
        for machine, ranks in enumerate(self.machines):
            for position, rank in enumerate(ranks, self._starts[-1]):
                self._machine_of[rank] = machine
                self._positions[rank] = position
            self._starts.append(self._starts[-1] + len(ranks))

    def local_ranks(self, rank: int) -> list[int]:
        """Return the ranks that are local to this one, itself included and their leader first."""
        start = self._local_index(rank) // (2 * WIDTH) * (2 * WIDTH)
        return self.machines[self._machine_of[rank]][start : start + 2 * WIDTH]

    def leaders_tree(self, leader: int) -> Tree:
        """Return a tree over the leaders, in which every rank has its leader's position."""
        leaders, layout, positions = self._leaders
        tree = layout.tree(leaders.index(leader))
        parents = {leaders[node]: beyond for node, beyond in tree.parents.items()}
        children = {leaders[node]: below for node, below in tree.children.items()}
        return Tree(parents, children, tree.subtree, positions)

    def tree(self, rank: int) -> Tree:
        """Return a tree over the machines' first ranks, each of which tops its own machine's."""
        everyone = range(len(self._positions))
        machine = self._machine_of[rank]
        ranks, start = self.machines[machine], self._starts[machine]
        local = _node(self._local_index(rank), len(ranks), WIDTH, len(self.machines) == 1)
        children = {ranks[b.start]: range(start + b.start, start + b.stop) for b in local.branches}
        if local.parent is not None:
            subtree = range(start + local.subtree.start, start + local.subtree.stop)
            return Tree({ranks[local.parent]: everyone}, children, subtree, self._positions)
        top = _node(machine, len(self.machines), WIDTH, may_pair=True)
        children |= {self.machines[b.start][0]: self._span(b) for b in top.branches}
        parents = {} if top.parent is None else {self.machines[top.parent][0]: everyone}
        return Tree(parents, children, self._span(top.subtree), self._positions)

    def route(self, origin: int, rank: int) -> Route:
        """Return a binary tree over one gateway per machine, which serves its machine directly.

        Different origins have different gateways, which spreads the work over a machine's ranks.
        """
        count, first = len(self.machines), self._machine_of[origin]

        def gateway(place: int) -> int:
            ranks = self.machines[(first + place) % count]
            return ranks[self._local_index(origin) % len(ranks)]

        place = (self._machine_of[rank] - first) % count
        if rank != gateway(place):
            return Route(gateway(place), [])
        node = _node(place, count, RELAY_WIDTH, may_pair=False)
        neighbours = [other for other in self.machines[self._machine_of[rank]] if other != rank]
        onward = [gateway(branch.start) for branch in node.branches] + neighbours
        return Route(rank if node.parent is None else gateway(node.parent), onward)

    @functools.cached_property
    def _leaders(self) -> tuple[list[int], "Layout", list[int]]:
        """The leaders, their own layout, and the position there of each rank's leader."""
        leaders = [leader for ranks in self.machines for leader in ranks[:: 2 * WIDTH]]
        layout = Layout([self._machine_of[leader] for leader in leaders])
        positions = [0] * len(self._positions)
        for node, leader in enumerate(leaders):
            for rank in self.local_ranks(leader):
                positions[rank] = layout._positions[node]
        return leaders, layout, positions

    def _local_index(self, rank: int) -> int:
        return self._positions[rank] - self._starts[self._machine_of[rank]]

    def _span(self, machines: range) -> range:
        return range(self._starts[machines.start], self._starts[machines.stop])


class _Node(NamedTuple):
    parent: int | None
    subtree: range
    branches: list[range]


def _node(index: int, count: int, width: int, may_pair: bool) -> _Node:
    """Place `index` in a tree of `count` nodes, where each subtree is a range led by its first."""
    if may_pair and count == 2:
        return _Node(1 - index, range(index, index + 1), [])
    parent, subtree = None, range(count)
    while subtree.start != index:
        parent = subtree.start
        subtree = next(branch for branch in _branches(subtree, width) if index in branch)
    return _Node(parent, subtree, _branches(subtree, width))


def _branches(subtree: range, width: int) -> list[range]:
    below = subtree[1:]
    count = min(width, len(below))
    return [below[len(below) * i // count : len(below) * (i + 1) // count] for i in range(count)]
