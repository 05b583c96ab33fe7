"""One round of a collective: every rank's parts go up the tree and come down again.

A part travels only towards its destination. A rank that sees two different signatures adds a part
for everyone, so all ranks learn of a mismatch in the same round.
"""

from asyncobj._protocol.agreement import signatures_agree
from asyncobj._protocol.frames import Kind, Part, Sizes
from asyncobj._protocol.requests import EVERYONE
from asyncobj._protocol.topology import Tree


class Exchange:
    def __init__(self, rank: int, tree: Tree, signature: int, parts: list[Part]) -> None:
        self.signature = signature
        self.unheard = set(tree.children)
        self.is_over = False
        self._rank = rank
        self._tree = tree
        self._parts = parts.copy()
        self._has_gone_up = False

    def hear(self, peer: int, frame: Sizes) -> None:
        self.unheard.remove(peer)
        self._parts += frame.parts
        if frame.signature != self.signature:
            if not signatures_agree([self.signature, frame.signature]):
                self._parts.append(Part(Kind.DISAGREED, self._rank, EVERYONE))
            else:  # A rank that has left a term open speaks for those that have not.
                self.signature |= frame.signature

    def advance(self) -> dict[int, list[Part]]:
        """Take the next step, once nobody is unheard. Return what to send to each neighbour."""
        parents, children, subtree, positions = self._tree
        if parents and not self._has_gone_up:
            self._has_gone_up = True
            self.unheard.update(parents)
            outward = [p for p in self._parts if p.dst < 0 or positions[p.dst] not in subtree]
            return {
                parent: [part for part in outward if part.dst < 0 or positions[part.dst] in beyond]
                for parent, beyond in parents.items()
            }
        self.is_over = True
        return {
            child: [
                part
                for part in self._parts
                if positions[part.src] not in below
                and (part.dst == EVERYONE or positions[part.dst] in below)
            ]
            for child, below in children.items()
        }

    def result(self) -> list[Part]:
        return [part for part in self._parts if part.dst in (self._rank, EVERYONE)]
