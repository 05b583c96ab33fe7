"""The record in torchrun's store by which the launchers of all machines count the lost ranks.

Each launcher appends one line when it starts and one when its program has ended. The store puts
the lines in one order, so all launchers agree on which ranks were lost first.

The store outlives a restart, and no variable of torchrun's numbers the attempts alike on every
machine. So a new attempt begins where a rank starts for the second time, or where the number of
ranks changes. With a static rendezvous one machine may restart while the others' ranks still run.
Those have not started in the new attempt, and their ends do not count in it.
"""

import dataclasses
import datetime
import os
from typing import Any, Literal, NamedTuple

Event = Literal["started", "succeeded", "failed"]

_LINES_KEY = "asyncobj/launchers/journal"
_HEARTBEAT_KEY = "asyncobj/launchers/heartbeat"
_STORE_TIMEOUT = datetime.timedelta(seconds=60)


class Place(NamedTuple):
    """Where torchrun has put a rank."""

    rank: int
    size: int
    machine: int
    ranks_on_machine: int

    @classmethod
    def from_environment(cls) -> "Place":
        """Raise `KeyError` for a variable that is not set."""
        names = "RANK", "WORLD_SIZE", "GROUP_RANK", "LOCAL_WORLD_SIZE"
        return cls(*[int(os.environ[name]) for name in names])


@dataclasses.dataclass
class Attempt:
    """What has happened since torchrun last started the ranks."""

    size: int
    started: set[int] = dataclasses.field(default_factory=set)
    succeeded: set[int] = dataclasses.field(default_factory=set)
    # The machine of each rank that has failed, in the order of the failures.
    failed: dict[int, int] = dataclasses.field(default_factory=dict)

    def is_over(self) -> bool:
        return len(self.succeeded) + len(self.failed) >= self.size


class Journal:
    """Its methods raise `RuntimeError` if the store cannot be reached."""

    def __init__(self, store: Any, place: Place) -> None:
        self._store = store
        self._place = place

    def write(self, event: Event) -> None:
        place = self._place
        self._store.append(_LINES_KEY, f"{event} {place.rank} {place.size} {place.machine}\n")

    def read(self) -> Attempt | None:
        """Return this launcher's attempt, or None if a newer one has begun."""
        attempt = Attempt(size=0)
        for line in self._store.get(_LINES_KEY).decode().splitlines():
            event, *numbers = line.split()
            rank, size, machine = map(int, numbers)
            if event == "started":
                if rank in attempt.started or size != attempt.size:
                    attempt = Attempt(size)
                attempt.started.add(rank)
            elif rank not in attempt.started:
                continue
            elif event == "succeeded":
                attempt.succeeded.add(rank)
            else:
                attempt.failed[rank] = machine
        return attempt if self._place.rank in attempt.started else None

    def send_heartbeat(self) -> None:
        # Unlike `add`, this waits for no answer, so a store that has stopped holds nothing up.
        self._store.set(_HEARTBEAT_KEY, os.urandom(8).hex())

    def last_heartbeat(self) -> bytes:
        """Return a value that changes with each heartbeat of any launcher."""
        if not self._store.check([_HEARTBEAT_KEY]):
            return b""
        return bytes(self._store.get(_HEARTBEAT_KEY))


def connect(place: Place) -> Journal:
    """Join the store that torchrun's agent hosts."""
    from torch.distributed import TCPStore  # The launcher starts its program before this wait.

    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return Journal(TCPStore(host, port, timeout=_STORE_TIMEOUT, wait_for_workers=False), place)
