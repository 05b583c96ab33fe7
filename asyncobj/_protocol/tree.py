"""The tree over which a group exchanges sizes and small objects.

Every subtree is a contiguous range of ranks led by its first, so routing is a range check.
"""

WIDTH = 16


class Tree:
    """One rank's place in a tree of `size` ranks rooted at rank 0."""

    def __init__(self, rank: int, size: int, width: int = WIDTH) -> None:
        self.rank = rank
        self.size = size
        self.parent: int | None = None
        self.subtree = range(size)
        while self.subtree.start != rank:
            self.parent = self.subtree.start
            self.subtree = next(part for part in _branches(self.subtree, width) if rank in part)
        self.children = {part.start: part for part in _branches(self.subtree, width)}

    def is_neighbour(self, rank: int) -> bool:
        return rank == self.parent or rank in self.children


def _branches(subtree: range, width: int) -> list[range]:
    below = subtree[1:]
    count = min(width, len(below))
    return [below[len(below) * i // count : len(below) * (i + 1) // count] for i in range(count)]


def relay_route(rank: int, size: int, root: int) -> tuple[int, list[int]]:
    """Return whom a large broadcast comes from and goes on to.

    The tree is binomial: the number of holders doubles at each step, and the root sends log2(size)
    copies.
    """
    place = (rank - root) % size
    reach = 1 << place.bit_length()
    onward = []
    step = reach
    while place + step < size:
        onward.append((rank + step) % size)
        step *= 2
    return (rank - reach // 2) % size, onward
