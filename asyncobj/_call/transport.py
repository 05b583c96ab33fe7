"""The interface between a call and its transport."""

import abc
from collections.abc import Callable, Mapping
from typing import Protocol

import torch
import torch.distributed as dist

from asyncobj._codec.dump import Capture
from asyncobj._codec.load import Segment
from asyncobj._compat.devices import Caller
from asyncobj._errors import name_ranks
from asyncobj._protocol.matching import Message
from asyncobj._protocol.requests import Context, Contribution, Payload, Received, Request
from asyncobj._runtime.trace import Trace


class Arrived(Payload, Protocol):
    """A payload as a transport delivers it."""

    def segments(self) -> list[Segment]:
        """This may copy from an accelerator, so it is not for the I/O thread."""


class Work:
    """One request in a transport's hands, from its sizes to its payloads.

    The call fills in the first group of fields before it submits. From then on only the
    transport writes, on its own thread. A Work is pending until the transport has
    let go of its memory and the call has an outcome.
    """

    device: torch.device | None = None  # Where the user wants the backend's buffers.
    trace: Trace | None = None
    is_blocking = False  # Whether the calling thread is about to wait for it.
    is_forfeit = False  # Whether it only tells other ranks that this one has failed.

    phase = "sizes"
    contribution: Contribution | None = None  # What it is to send, until it has started.
    is_started = False  # An interrupted call submits again, and then this tells the two apart.
    message: Message | None = None  # What a receive was given, in case it is withdrawn.
    _is_released = False
    _is_settled = False

    def __init__(
        self,
        transport: "Transport",
        request: Request,
        caller: Caller,
        deliver: Callable[[Received], None],
    ) -> None:
        self.request = request
        self.caller = caller
        self.launched: list[object] = []  # The transport's own notes.
        self._transport = transport
        self._deliver = [deliver]

    @property
    def is_finished(self) -> bool:
        return not self._deliver

    def status(self) -> str:
        ranks = self._transport.waiting_for(self.request) if self.phase != "unpickle" else None
        whom = f" ({name_ranks(ranks)})" if ranks else ""
        return f"{self.request}, waiting for {self.phase}{whom}"

    def enter(self, phase: str) -> None:
        self.phase = phase
        if self.trace:
            self.trace.enter(phase)

    def finish(self, outcome: Received, is_held: bool = False) -> None:
        """Hand the outcome to the call, unless it has had one. `is_held` defers the release."""
        if not is_held:
            self.release()
        try:
            deliver = self._deliver.pop()
        except IndexError:
            return
        deliver(outcome)

    def release(self) -> None:
        self._is_released = True
        if self._is_settled:
            self._transport.pending.pop(self.request, None)

    def settle(self) -> None:
        """The call is about to have its outcome, and wants nothing more from the transport."""
        self._deliver.clear()
        self._is_settled = True
        if self._is_released:
            self._transport.pending.pop(self.request, None)


class Transport(abc.ABC):
    """One group's carrier. Constructing one has no effect, and any thread may call its methods."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.pending: dict[Request, Work] = {}

    @abc.abstractmethod
    def pack(self, work: Work, captures: Mapping[int, Capture], copy: bool) -> Contribution:
        """Put objects into the form that this transport carries. With `copy`, borrow nothing."""

    @abc.abstractmethod
    def submit(self, work: Work, contribution: Contribution) -> None:
        """Start the work. If it has been submitted before, only make sure that it goes on."""

    @abc.abstractmethod
    def withdraw(self, work: Work) -> None:
        """Take back a receive, and keep any message that it was given for the next one."""

    def configure(self, context: Context) -> None:  # noqa: B027
        """Apply a channel's limits before this rank has made a call on it."""

    def waiting_for(self, request: Request) -> set[int]:
        return set()

    def retire(self) -> None:  # noqa: B027
        """The group has been destroyed. Pending calls go on."""

    def begin_closing(self, linger: float, exits: bool) -> None:  # noqa: B027
        """Stop taking calls, and give what has been sent `linger` seconds to arrive."""

    def wait_until_closed(self, store_lives_on: bool) -> None:  # noqa: B027
        """Return once nothing is held. The caller then fails what is still pending."""
