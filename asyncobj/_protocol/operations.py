"""The kinds of collective: who sends to whom. Both transports go by this, and nothing else."""

import enum
from dataclasses import dataclass


class Senders(enum.Enum):
    NOBODY = enum.auto()
    ROOT = enum.auto()
    ALL = enum.auto()


class Receivers(enum.Enum):
    ROOT = enum.auto()  # A sender has one object, which goes to the root.
    ALL = enum.auto()  # A sender has one object, which goes to every rank.
    ONE_EACH = enum.auto()  # A sender has a different object for each rank.


@dataclass(frozen=True, slots=True)
class Operation:
    name: str
    senders: Senders
    receivers: Receivers

    @property
    def has_root(self) -> bool:
        return self.senders is Senders.ROOT or self.receivers is Receivers.ROOT

    def sends(self, rank: int, root: int) -> bool:
        return self.senders is Senders.ALL or (self.senders is Senders.ROOT and rank == root)


ALL_GATHER = Operation("all_gather", Senders.ALL, Receivers.ALL)
GATHER = Operation("gather", Senders.ALL, Receivers.ROOT)
BROADCAST = Operation("broadcast", Senders.ROOT, Receivers.ALL)
SCATTER = Operation("scatter", Senders.ROOT, Receivers.ONE_EACH)
ALL_TO_ALL = Operation("all_to_all", Senders.ALL, Receivers.ONE_EACH)
REDUCE = Operation("reduce", Senders.ALL, Receivers.ROOT)
ALL_REDUCE = Operation("all_reduce", Senders.ALL, Receivers.ALL)
SCAN = Operation("scan", Senders.ALL, Receivers.ALL)
BARRIER = Operation("barrier", Senders.NOBODY, Receivers.ALL)
COLLECTOR = Operation("collector", Senders.NOBODY, Receivers.ROOT)
SHARE = Operation("share", Senders.NOBODY, Receivers.ALL)
MAP = Operation("map", Senders.NOBODY, Receivers.ROOT)
IMAP = Operation("imap", Senders.ALL, Receivers.ALL)  # Each says whether it has a function.
LATEST = Operation("latest", Senders.NOBODY, Receivers.ROOT)
FORFEIT = Operation("forfeit", Senders.NOBODY, Receivers.ALL)
