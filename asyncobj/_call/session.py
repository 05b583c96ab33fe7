"""What a call is made on: one process group's session, and the interface of its transport."""

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch.distributed as dist

from asyncobj._call.control import Control
from asyncobj._call.write_order import WriteOrders
from asyncobj._codec.dump import Capture
from asyncobj._errors import PeerLostError
from asyncobj._protocol.requests import Context, Contribution, Encoded, Request, digest

if TYPE_CHECKING:
    from asyncobj._call.call import Call


class Transport(abc.ABC):
    """Carries one group's calls. Any thread may call its methods.

    Constructing one has no effect and needs no file or thread. So it cannot fail, and a call
    always has somewhere to take its turn.
    """

    control: Control | None = None

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        # A call is here until it has an outcome and the transport has let go of its memory.
        self.pending: dict[Request, Call] = {}

    @abc.abstractmethod
    def pack(self, call: "Call", capture: Capture) -> Encoded:
        """Put an object into the form that this transport carries."""

    @abc.abstractmethod
    def submit(self, call: "Call", contribution: Contribution) -> None:
        """Start the call. If it has been submitted before, only make sure that it goes on."""

    @abc.abstractmethod
    def withdraw(self, call: "Call") -> None:
        """Take back a receive, and keep any message that it was given for the next one.

        On a revoked channel, also let go of any other call whose payloads are not on their way.
        """

    def spin(self, call: "Call", give_up_at: float) -> Iterator[None]:
        """Look for a call's result on this thread for a short while. Yield between two looks."""
        return iter(())

    def configure(self, context: Context) -> None:  # noqa: B027
        """Apply a channel's limits before this rank has made a call on it."""

    def discard(self, channel: int) -> None:  # noqa: B027
        """Free what has come on a revoked channel and on its services, and whatever comes later."""

    def waiting_for(self, request: Request) -> set[int]:
        return set()

    def retire(self) -> None:  # noqa: B027
        """The group has been destroyed. Pending calls go on."""

    def begin_closing(self, linger: float, exits: bool) -> None:  # noqa: B027
        """Stop taking calls, and give what has been sent `linger` seconds to arrive."""

    def wait_until_closed(self, store_lives_on: bool) -> None:  # noqa: B027
        """Return once nothing is held. The caller then fails what is still pending."""


@dataclass(eq=False)
class Session:
    """It never keeps its group alive, and outlives it for as long as calls are pending."""

    transport: Transport
    rank: int
    size: int
    kind: str  # This is "host" or "group".
    why: str  # Why "auto" has chosen "group".
    is_default: bool
    origin: int  # The id of the user's group: its own, or the one that it was shrunk from.
    global_ranks: Sequence[int]
    group_timeout: Callable[[], float] = lambda: math.inf
    unwatch: Callable[[], object] = lambda: None  # Stops waiting for the group's destruction.
    is_closed: bool = False
    standing: object = None  # The services that answer other ranks at any time.
    # Closing calls each of these, and then waits for it to remove itself.
    exit_callbacks: dict[object, Callable[[], object]] = field(default_factory=dict)
    # By name, why a channel takes no more calls, and the ranks that were lost by then.
    revoked: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    write_orders: WriteOrders = field(default_factory=WriteOrders)  # One for each channel name.

    def calls_on(self, name: str) -> list["Call"]:
        """Return the pending calls of a channel and of its services, oldest first."""
        calls = self.transport.pending.copy().values()
        return [call for call in calls if call.request.context.name == name]

    def revoke(self, name: str, why: str, lost: list[int]) -> None:
        """Fail a channel's pending and later calls on this rank, and free its messages."""
        self.revoked[name] = why, lost
        for call in self.calls_on(name):
            self.fail_if_revoked(call)
        self.transport.discard(digest(name))

    def revoked_error(self, request: Request) -> PeerLostError | None:
        if request.context.name not in self.revoked:
            return None
        why, lost = self.revoked[request.context.name]
        return PeerLostError(f"{request} has failed, since {why}", ranks=lost)

    def fail_if_revoked(self, call: "Call") -> bool:
        error = self.revoked_error(call.request)
        if error:
            call.is_owed = False
            call.withdraw(error)
            call.deliver(error, is_held=True)
            if not call.is_cancellable and call.request in self.transport.pending:
                self.transport.withdraw(call)
        return bool(error)
