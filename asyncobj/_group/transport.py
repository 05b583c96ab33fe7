"""The group transport's three forms: for Gloo, for any other backend, and for the fake one.

Who may touch what: as with torch's own collectives, one thread at a time makes a group's calls.
Only that thread launches a collective. On Gloo, all that follows runs in a `SerialQueue`, which
keeps the calls' order. Any thread may withdraw a receive.

A call that Ctrl-C has interrupted is submitted again, so each `submit` first checks how far it got.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from asyncobj import _atomic
from asyncobj._call.call import Call
from asyncobj._call.receive import ReceiveCall
from asyncobj._call.session import Transport
from asyncobj._codec import flat
from asyncobj._codec.dump import Capture
from asyncobj._compat import devices, torch_private
from asyncobj._errors import AsyncObjError, ClosedError, MismatchError
from asyncobj._group import messages
from asyncobj._group.chain import Chain, payload_device
from asyncobj._group.comms import CollectiveComm, Comm, TaggedComm
from asyncobj._group.header import Packed, objects_of
from asyncobj._group.inbox import Inbox, source_of
from asyncobj._protocol.agreement import Mismatch
from asyncobj._protocol.matching import Message
from asyncobj._protocol.operations import Receivers, Senders
from asyncobj._protocol.requests import (
    EVERYONE,
    Collective,
    Contribution,
    Encoded,
    Receive,
    Received,
    Request,
    Send,
)
from asyncobj._runtime import completion, gloo
from asyncobj._runtime.failures import detach
from asyncobj._runtime.process import shared
from asyncobj._runtime.workers import SerialQueue

T = TypeVar("T")


class _Backlog:
    """What is under way on a backend. It outlives `close`, which cannot cancel a launch."""

    def __init__(self) -> None:
        self.collectives = SerialQueue()
        self.sends: defaultdict[int, SerialQueue] = defaultdict(SerialQueue)
        self.receives: defaultdict[int, SerialQueue] = defaultdict(SerialQueue)
        self.inbox = Inbox()
        self.spare_fetches: defaultdict[int, set[Call]] = defaultdict(set)


class _Backlogs:
    def __init__(self) -> None:
        self.by_group: weakref.WeakKeyDictionary[object, _Backlog] = weakref.WeakKeyDictionary()


def group_transport(group: dist.ProcessGroup) -> Transport:
    backends = torch_private.backends(group)
    on_cpu, on_accelerator = backends.get("cpu"), backends.get(devices.accelerator() or "")
    if torch_private.is_fake(on_cpu):
        return _FakeTransport(group)
    # Gloo takes accelerator memory through the host anyway.
    if on_accelerator is on_cpu or torch_private.is_gloo(on_accelerator):
        on_accelerator = None
    if torch_private.is_gloo(on_cpu) and on_accelerator is None:
        return _GlooTransport(group)
    return _WaitingTransport(group, on_cpu is not None, on_accelerator is not None)


class _GroupTransport(Transport):
    _has_accelerator = False  # Whether buffers may go by an accelerator's backend.

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self._group = weakref.ref(group)
        self._backlog = shared(_Backlogs).by_group.setdefault(group, _Backlog())
        self._mismatch: Mismatch | None = None

    def pack(self, call: Call, capture: Capture) -> Encoded:
        with torch_private.real_tensors():
            buffer = flat.pack(capture, self._device_for(call, capture), self._has_accelerator)
        return Packed(capture.nbytes, buffer)

    def withdraw(self, call: Call) -> None:
        assert isinstance(call, ReceiveCall)
        self._backlog.inbox.withdraw(call)

    def waiting_for(self, request: Request) -> set[int]:
        if isinstance(request.action, Send):
            return {request.action.peer}
        return {source_of(request)} if isinstance(request.action, Receive) else set()

    def begin_closing(self, linger: float, exits: bool) -> None:
        for call in self.pending.copy().values():
            call.withdraw(call.closed_error())

    def _device_for(self, call: Call, capture: Capture) -> torch.device:
        return devices.CPU

    def _live_group(self, call: Call) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise ClosedError(f"{call.request} was made after its group was destroyed")
        return group

    def _note_mismatch(self, call: Call, outcome: Received) -> Received:
        """Return a collective's outcome, which after a mismatch is always a refusal."""
        if self._mismatch:
            return self._mismatch.refuse(call.request)
        if isinstance(outcome, MismatchError):
            self._mismatch = Mismatch(str(outcome), outcome.ranks)
        return outcome


class _GlooTransport(_GroupTransport):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self._chains: dict[Call, tuple[Chain, torch.Tensor]] = {}  # With the rows of sizes.
        self._launched: dict[Call, dist.Work] = {}

    def submit(self, call: Call, contribution: Contribution) -> None:
        if call.is_started:
            return
        self.pending[call.request] = call
        comm = TaggedComm(self._live_group(call), devices.CPU, accelerator_serves=False)
        match call.request.action:
            case Collective() as action:
                self._launch_sizes(call, action, contribution, comm)
                self._queue(self._backlog.collectives, call, partial(self._continue, call, comm))
            case Send(peer):
                job = partial(self._send, call, comm, peer, contribution)
                self._queue(self._backlog.sends[peer], call, job)
            case Receive() if isinstance(call, ReceiveCall):
                self._backlog.inbox.post(call, partial(self._start_fetch, call, comm))

    def _launch_sizes(
        self, call: Call, action: Collective, contribution: Contribution, comm: Comm
    ) -> None:
        """Launch even after a mismatch, since ranks learn of one at different times."""
        if call in self._launched or call.is_started:
            return
        with torch_private.real_tensors():
            chain = Chain(call, action, contribution, comm)
            rows = chain.header.repeat(self.size, 1)
            self._chains[call] = chain, rows
            # A launch that Ctrl-C had left unrecorded would be made twice.
            launch = comm.group.allgather
            _atomic.store_result(self._launched, call, launch, [list(rows)], [chain.header])
        if self._mismatch:
            call.deliver(self._mismatch.refuse(call.request), is_held=True)

    def _queue(self, serial_queue: SerialQueue, call: Call, job: Callable[[], Received]) -> None:
        def run() -> None:
            if not call.is_started:  # A call that was submitted again is in the queue twice.
                call.is_started = True
                call.deliver(job())

        serial_queue.submit(run)

    def _continue(self, call: Call, comm: Comm) -> Received:
        def follow() -> Received:
            chain, rows = self._chains.pop(call)
            self._launched.pop(call).wait()
            works, _, contents = chain.launch_payloads(rows)
            for payload in works:
                payload.wait()
            return contents

        return self._note_mismatch(call, _on_gloo(comm, follow))

    def _send(self, call: Call, comm: Comm, peer: int, contribution: Contribution) -> Received:
        def send() -> Received:
            call.enter("payload")
            for piece in messages.post_message(comm, call, peer, contribution):
                piece.wait()
            return {}

        return _on_gloo(comm, send)

    def _start_fetch(self, call: Call, comm: Comm, message: Message) -> None:
        src, inbox = source_of(call.request), self._backlog.inbox

        def fetch() -> messages.Fetch:
            fetched = messages.fetch_message(comm, call, src)
            call.enter("payload")
            for piece in fetched.works:
                piece.wait()
            return fetched._replace(works=())

        serial_queue = self._backlog.receives[src]
        serial_queue.submit(lambda: inbox.fill(message, _on_gloo(comm, fetch)))


def _on_gloo(comm: Comm, job: Callable[[], T]) -> T | Exception:
    """Run a job that waits inside Gloo, and return its result or its error."""
    others = [peer for peer in range(comm.size) if peer != comm.rank]
    try:
        with completion.blocked(partial(gloo.disconnect, comm.group, others)):
            return job()
    except Exception as error:
        return detach(error)


class _WaitingTransport(_GroupTransport):
    def __init__(self, group: dist.ProcessGroup, has_cpu: bool, has_accelerator: bool) -> None:
        super().__init__(group)
        self._has_cpu = has_cpu or not has_accelerator
        self._has_accelerator = has_accelerator
        self._launching: set[Call] = set()  # A call that stays here was interrupted.
        self._interrupted: str | None = None
        self._withdrawn: weakref.WeakSet[Call] = weakref.WeakSet()

    def submit(self, call: Call, contribution: Contribution) -> None:
        if call.is_started:
            if call in self._launching:
                self._interrupted = str(call.request)
                call.deliver({})
            return
        self.pending[call.request] = call
        self._launching.add(call)
        call.is_started = True
        try:
            if self._interrupted:
                raise AsyncObjError(
                    f"{call.request} was refused, because the channel is broken: "
                    f"{self._interrupted} was interrupted between two launches on the backend, so "
                    "the ranks may be out of step. Go on with a new process group."
                )
            device = devices.CPU if self._has_cpu else payload_device(call)
            comm = CollectiveComm(self._live_group(call), device, self._has_accelerator)
            with torch_private.real_tensors():
                self._launch(call, contribution, comm)
        except (AsyncObjError, ValueError, MemoryError, RuntimeError) as error:
            outcome: Received = detach(error)
            if isinstance(call.request.action, Collective):
                outcome = self._note_mismatch(call, outcome)
            call.deliver(outcome)
        self._launching.discard(call)

    def withdraw(self, call: Call) -> None:
        if call.is_started and call in self._launching:
            self._interrupted = str(call.request)
        elif call.is_started and call not in self._withdrawn:
            self._withdrawn.add(call)  # Withdrawing may be repeated, and frees only one fetch.
            self._backlog.spare_fetches[source_of(call.request)].add(call)
        super().withdraw(call)

    def _device_for(self, call: Call, capture: Capture) -> torch.device:
        device = call.options.device
        wants = capture.uses_accelerator if device is None else device.type != "cpu"
        if self._has_accelerator and (wants or not self._has_cpu):
            return payload_device(call)
        return devices.CPU

    def _launch(self, call: Call, contribution: Contribution, comm: Comm) -> None:
        keep = comm.group, contribution
        match call.request.action:
            case Collective() if self._mismatch:
                call.deliver(self._mismatch.refuse(call.request))
            case Collective() as action:
                chain = Chain(call, action, contribution, comm)
                works, device, contents = chain.launch_payloads(comm.share(chain.header))
                completion.after(works, device, lambda error: call.deliver(error or contents), keep)
            case Send(peer):
                works = messages.post_message(comm, call, peer, contribution)
                call.enter("payload")
                buffers = [packed.buffer for packed in objects_of(contribution).values()]
                device = buffers[0].device if buffers else comm.device
                completion.after(works, device, lambda error: call.deliver(error or {}), keep)
            case Receive() if isinstance(call, ReceiveCall):
                self._receive(call, comm)

    def _receive(self, call: ReceiveCall, comm: Comm) -> None:
        src, inbox = source_of(call.request), self._backlog.inbox
        spares = self._backlog.spare_fetches[src]
        if spares:
            spares.pop()  # A withdrawn receive has already asked for the next message.
        else:
            fetch = messages.fetch_message(comm, call, src)
            done = partial(inbox.fill, inbox.expect(call))
            call.enter("payload")
            completion.after(fetch.works, fetch.device, lambda error: done(error or fetch), comm)
        inbox.post(call, None)


class _FakeTransport(_GroupTransport):
    """The fake backend has no other ranks. As in torch, each seems to send what this one does."""

    def submit(self, call: Call, contribution: Contribution) -> None:
        action, objects = call.request.action, objects_of(contribution)
        is_empty = isinstance(action, Collective) and action.operation.senders is Senders.NOBODY
        if isinstance(action, Send) or is_empty:
            return call.deliver({})
        if not isinstance(action, Collective) or not objects:
            error = AsyncObjError(f"{call.request} has no other rank to hear from in a fake group")
            return call.deliver(error)
        operation = action.operation
        if operation.receivers is Receivers.ROOT and action.root != self.rank:
            return call.deliver({})
        own = objects[EVERYONE if operation.receivers is Receivers.ALL else self.rank]
        call.deliver({src: own for src in range(self.size) if operation.sends(src, action.root)})
