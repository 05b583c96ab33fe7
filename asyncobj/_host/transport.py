"""Runs one group's engine on the I/O thread, and carries out its effects.

Who may touch what: any thread may call the methods of `Transport`, which only add to the shared
state and wake the I/O thread. Everything below the comment that says so belongs to that thread.
"""

import asyncio
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator
from functools import partial

import torch.distributed as dist

from asyncobj._call.call import Call
from asyncobj._call.session import Transport
from asyncobj._codec import inline
from asyncobj._codec.dump import Capture
from asyncobj._compat import torch_private
from asyncobj._errors import AsyncObjError, ClosedError, DeadlineError, with_more
from asyncobj._host.callers import Callers
from asyncobj._host.connect import listener, turns
from asyncobj._host.connect.connector import Connector
from asyncobj._host.control import HostControl
from asyncobj._host.link import Link, SocketLink
from asyncobj._host.logs import Logs, Purpose
from asyncobj._host.payloads import payload, shared_files
from asyncobj._host.peer import Peer
from asyncobj._host.polling import Polling
from asyncobj._host.spinning import Spinning
from asyncobj._protocol import effects
from asyncobj._protocol.agreement import Cause, Loss
from asyncobj._protocol.collectives import MACHINE_ID_BYTES
from asyncobj._protocol.engine import Engine
from asyncobj._protocol.frames import Sizes
from asyncobj._protocol.matching import Posted
from asyncobj._protocol.requests import (
    Context,
    Contribution,
    Encoded,
    Failure,
    Request,
    inline_limits,
)
from asyncobj._protocol.shared import SharedState
from asyncobj._protocol.tickets import Ticket
from asyncobj._runtime import completion, io_thread, workers
from asyncobj._runtime.failures import describe
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import logger, shared

MIN_LINGER = 2.0
_MAX_SPARE_COPY = 2**28


class HostTransport(Transport):
    engine: Engine
    control: HostControl

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__(group)
        self._io = shared(IoThread)
        on_decided = partial(self._io.run, self._on_decided)
        self._connector = Connector(group, on_decided) if group and self.size > 1 else None
        self.control = HostControl(self, self._connector)
        self._closed = threading.Event()
        self._close_by = 0.0
        self._inline_limits = inline_limits(self.size)
        self._shared = SharedState(self.rank, self.size)
        self._polling = Polling(self._io, self._do_work)
        self.logs = Logs(self._shared, self._polling)
        self._callers = Callers(self._shared, self.logs, self._polling)
        self._spinning = Spinning(self.size, self._callers, self._polling)
        self._withdrawn: deque[Ticket] = deque()  # Those that the engine has yet to hear of.
        self._contexts: dict[int, Context] = {}  # By channel, until the mailbox has them.
        # The rest belongs to the I/O thread.
        self._is_open = False
        self._is_closing = False
        self._calls: dict[Request, Call] = {}  # Those that the engine has.
        self._lent: dict[Request, list[shared_files.SharedFile]] = {}
        self._peers: dict[int, Peer] = {}
        self._lost: set[int] = set()
        self._unread: set[int] = set()  # The peers whose wakeups are taken, but logs not yet read.
        self._local_ranks: Container[int] = ()
        self._backlog: defaultdict[int, list[effects.Transmit]] = defaultdict(list)
        self._endings: list[effects.Finish | effects.Release] = []
        self._timer: asyncio.TimerHandle | None = None
        self._reading_turns: asyncio.Task[None] | None = None

    def pack(self, call: Call, capture: Capture) -> Encoded:
        if capture.uses_accelerator:
            with torch_private.real_tensors():
                staged, copied = payload.from_accelerator(capture, call.options.copy)
            completion.when(copied.has_run, partial(self._on_staged, call, staged))
            return staged
        if capture.nbytes <= self._inline_limits[type(call.request.action)]:
            return inline.join(capture)
        made = payload.from_host(capture, call.options.copy or _is_worth_copying(call, capture))
        made.made_for = call.request
        return made

    def submit(self, call: Call, contribution: Contribution) -> None:
        self._io.users.add(self)
        ticket = call.ticket
        if ticket is None:
            # Other threads withdraw the calls that are pending, and need the ticket for that.
            ticket = call.ticket = self._callers.issue_ticket(call, contribution)
            self.pending[call.request] = call
            call.is_started = True
            self._callers.submit(call, ticket, contribution)
        else:  # The first try was interrupted. Its ticket has the contribution that counts.
            if not call.is_started:
                self.pending[call.request] = call
                call.is_started = True
            self._callers.submit_again(ticket)

    def withdraw(self, call: Call) -> None:
        ticket = call.ticket
        if ticket is None:
            return
        if isinstance(ticket, Posted):
            # The message is back in its queue before this returns, and so before the next receive.
            self._shared.matcher.withdraw(ticket)
        self._withdrawn.append(ticket)
        self._io.users.add(self)
        self._polling.stop_and_wake()

    def spin(self, call: Call, give_up_at: float) -> Iterator[None]:
        return self._spinning.wait(call, give_up_at)

    def configure(self, context: Context) -> None:
        self._contexts[context.number] = context
        if self._is_open:
            self._io.post(self._take_contexts)

    def discard(self, channel: int) -> None:
        self.when_open(partial(self._discard, channel), lambda: None)

    def waiting_for(self, request: Request) -> set[int]:
        return self.engine.waiting_for(request) if self._is_open else set()

    def when_open(self, event: Callable[[], object], if_closed: Callable[[], object]) -> None:
        def run() -> None:
            self._do_work()
            if self._is_closing:
                if_closed()
            else:  # If it could not open for want of descriptors, it goes on trying.
                event()

        self._io.users.add(self)
        self._io.post(run)

    def is_usable(self) -> bool:
        return self._is_open and not self._is_closing

    def retire(self) -> None:
        # Calls that have yet to find their peers still need the store, which rank 0 may be hosting.
        if self._connector and (self._connector.known or not self.pending):
            self._connector.directory.let_go()

    def begin_closing(self, linger: float, exits: bool) -> None:
        self._close_by = time.monotonic() + max(linger, MIN_LINGER)
        if self in self._io.users:
            self._io.post(partial(self._begin_closing, exits))
        else:
            self._is_closing = True
            self._closed.set()

    def wait_until_closed(self, store_lives_on: bool) -> None:
        self._closed.wait(min(self._close_by + 1 - time.monotonic(), threading.TIMEOUT_MAX))
        if self._connector:
            self._connector.directory.close(store_lives_on)
        self._io.join(1)

    def _on_staged(self, call: Call, staged: payload.HostPayload, error: Exception | None) -> None:
        if error is None:
            self._io.post(partial(staged.fill, staged.nbytes))
            return
        failure = Failure(self.rank, describe(error))
        call.deliver(error, is_held=True)
        self._io.post(partial(staged.fill, 0, failure))

    # The rest runs on the I/O thread.

    def apply_soon(self) -> None:
        self._io.unflushed[self._apply] = None

    def lose(self, peer: int, loss: Loss) -> None:
        self._lost.add(peer)
        self._backlog.pop(peer, None)
        # A peer that hangs up in answer to this rank's goodbye has not died.
        if self._connector and not self._is_closing:
            self._connector.note_loss(peer, loss)
        lost = self._peers.pop(peer, None)
        self.logs.remove(peer)  # The engine counts on no frame of a lost peer's coming later.
        self.start_submitted()  # The peer may have finished a call that the engine has yet to get.
        # The news goes out first, so that the ranks downstream of a payload know why it has ended.
        self.engine.lose(peer, loss)
        self._apply()
        if lost:
            if loss.cause is Cause.UNUSABLE:
                lost.say_goodbye(exits=False)  # Otherwise the peer would take this rank for dead.
            lost.close()

    def crash(self, error: BaseException) -> None:
        """A collective or a send that the engine has yet to get still goes out, in its turn."""
        for call in self.pending.copy().values():
            failure = AsyncObjError(f"{call.request} failed on the library's I/O thread: {error!r}")
            call.withdraw(failure)
            is_untaken = call.ticket is not None and call.ticket.call is not None
            call.deliver(failure, is_held=is_untaken and not call.is_cancellable)

    def start_submitted(self) -> None:
        """Give the engine the calls that have been made, and then those that are withdrawn."""
        withdrawn_count = len(self._withdrawn)  # Each of these has been committed by now.
        for ticket in self._shared.take_tickets():
            try:
                self._start(ticket)
            except Exception as error:  # The later calls must take their turns all the same.
                self._io.report(error)
        for _ in range(withdrawn_count):
            ticket = self._withdrawn.popleft()
            if self.is_usable():
                self.engine.withdraw(ticket)

    def _do_work(self) -> None:
        try:
            if not self._is_open and not self._is_closing:
                self._open()
        except OSError as error:  # The process is out of descriptors, which may pass.
            self._set_timer(time.monotonic() + io_thread.RETRY_AFTER, self._do_work)
            self.crash(error)
            return
        self._polling.update()
        self._catch_up()
        if self._closed.is_set():
            self._io.leave(self)

    def _catch_up(self) -> None:
        self.start_submitted()
        if self._is_open:
            # A wakeup is reported only once, so a peer stays unread if reading its logs raises.
            self._unread |= self._polling.take_writers()
            for rank in self._unread.copy():
                if rank in self._peers:  # Reading one peer's logs may end another's link.
                    self._peers[rank].read_logs()
                self._unread.discard(rank)
            self.apply_soon()

    def _open(self) -> None:
        introduction = bytes(MACHINE_ID_BYTES)
        connector = self._connector
        if connector:
            connector.open()
            introduction = bytes.fromhex(connector.endpoint.machine) + connector.endpoint.encode()
        self.engine = Engine(self._shared, introduction)
        self._peers[self.rank] = Peer(self, self.rank, Link)
        self._is_open = True
        self._take_contexts()
        if connector:
            for peer in connector.dead_members():
                self._connect(peer)

    def _take_contexts(self) -> None:
        while self._contexts:
            _, context = self._contexts.popitem()
            self.engine.mailbox.configure(context)
            self.apply_soon()

    def _discard(self, channel: int) -> None:
        if self._is_open:
            self.engine.discard(channel)
            self.apply_soon()

    def _start(self, ticket: Ticket) -> None:
        # A waiter clears the call first, so if that is still there, the contribution was too.
        contribution = ticket.contribution
        call = ticket.call
        ticket.clear()
        if not self.is_usable():
            if call:
                call.deliver(ClosedError(f"{call.request} was made after its group had closed"))
        elif call is None:
            self.engine.count_finished(ticket)
        else:
            self._calls[call.request] = call
            self._note_lent_files(call.request, contribution)
            self.engine.start(ticket, contribution)

    def _note_lent_files(self, request: Request, contribution: Contribution) -> None:
        if isinstance(contribution, Failure):
            return
        for encoded in contribution.values():
            if not isinstance(encoded, payload.HostPayload):
                continue
            if encoded.file and encoded.made_for is request:
                self._lent.setdefault(request, []).append(encoded.file)

    def _on_decided(self, peer: int, outcome: socket.socket | Loss) -> None:
        if isinstance(outcome, Loss):
            self.lose(peer, outcome)
            return
        linked = Peer(self, peer, lambda owner: SocketLink(owner, outcome, self.size))
        self._peers[peer] = linked
        if peer in self._local_ranks:
            linked.offer_log(Purpose.SIZES)
        for _, frame, confirm in self._backlog.pop(peer, ()):
            linked.transmit(frame, confirm)
        self.engine.linked(peer)
        self.apply_soon()

    def _connect(self, peer: int) -> None:
        if self._connector and peer not in self._peers:
            self._connector.dial(peer)

    def _apply(self) -> None:
        batch = self.engine.take_effects()
        while batch and not self._is_closing:
            for effect in batch:
                self._carry_out(effect)
            batch = self.engine.take_effects()
        # Calls end only after the writes, since a rank may exit the moment that its call has ended.
        if self._endings:
            self._io.unflushed.pop(self._end_calls, None)
            self._io.unflushed[self._end_calls] = None

    def _carry_out(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Finish() | effects.Release():
                self._endings.append(effect)
            case effects.Transmit():
                self._transmit(effect)
            case effects.Append():
                self._append(effect.frame)
            case effects.Connect():
                self._connect(effect.peer)
            case effects.PayloadStarted() if effect.request in self._calls:
                self._calls[effect.request].enter("payload")
            case effects.SetTimer():
                self._set_timer(effect.when, self._tick)
            case effects.GiveUp() if self._connector and effect.rank != self.rank:
                self._connector.note_loss(effect.rank, effect.loss)
                self._connector.give_up(effect.rank, effect.loss)
            case effects.Joined():
                self._on_joined(effect)
            case effects.PublishTurns() if self._connector:
                turns.publish(self._connector, effect.turns)
            case effects.ReadTurns():
                self._reading_turns = self._io.spawn(self._read_turns())
            case effects.Warn() if effect.request in self._calls:
                if not self._calls[effect.request].outcome:
                    self.control.explain(effect.lateness, partial(_warn, effect.text))
            case effects.Noticed() if effect.notice.topic in self.control.listeners:
                self.control.listeners[effect.notice.topic](effect.peer, effect.notice.data)

    def _transmit(self, effect: effects.Transmit) -> None:
        if effect.peer in self._peers:
            self._peers[effect.peer].transmit(effect.frame, effect.confirm)
        elif effect.peer not in self._lost:
            self._backlog[effect.peer].append(effect)
            self._connect(effect.peer)

    def _append(self, frame: Sizes) -> None:
        if self.logs.append_sizes(frame):
            self.engine.sent(self.rank, frame)
            return
        self.engine.append_failed(frame)
        for rank, peer in self._peers.items():
            if rank in self._local_ranks:
                peer.offer_log_later(Purpose.SIZES)

    def _on_joined(self, joined: effects.Joined) -> None:
        if self._connector:
            self._connector.learn(joined.addresses)
        self._local_ranks = joined.local_ranks
        for rank in joined.local_ranks:
            if rank in self._peers:
                self._peers[rank].offer_log(Purpose.SIZES)
        # Other machines wait for a leader to relay its local ranks' frames.
        is_relaying = self.rank == joined.local_ranks[0] and len(joined.local_ranks) < self.size
        self._polling.is_allowed = not is_relaying

    def _end_calls(self) -> None:
        endings, self._endings = self._endings, []
        for effect in endings:
            call = self._calls.get(effect.request)
            if call is None:
                continue
            if isinstance(effect, effects.Release):
                self._let_go(call)
                call.release()
            else:
                if not effect.is_held:
                    self._let_go(call)
                self._deliver(call, effect)

    def _let_go(self, call: Call) -> None:
        del self._calls[call.request]
        for file in self._lent.pop(call.request, ()):
            if not self._lost:  # A rank that has been written off may still be reading it.
                shared_files.recycle(file)

    def _deliver(self, call: Call, finish: effects.Finish) -> None:
        outcome, is_held = finish.outcome, finish.is_held
        if finish.lateness and isinstance(outcome, DeadlineError) and not call.outcome:
            self.control.explain(
                finish.lateness, lambda text: call.deliver(with_more(outcome, text), is_held)
            )
        else:
            call.deliver(outcome, is_held)

    def _set_timer(self, when: float, event: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._io.loop.call_at(when, self._io.run, event)

    def _tick(self) -> None:
        self._catch_up()  # A call whose frames are in the logs must not expire.
        self.engine.tick(time.monotonic())

    async def _read_turns(self) -> None:
        made = await turns.read(self._connector, self.size) if self._connector else None
        self.apply_soon()
        self._io.run(self.engine.on_turns, made)

    def _begin_closing(self, exits: bool) -> None:
        if self._is_closing:
            return
        # A caller commits and then reads this flag, and here the tickets are taken after it is set.
        # So each frame that a caller writes is also written here, before the peers stop reading.
        self._shared.is_closing = True
        self._catch_up()
        if self._is_open:
            self._apply()
        # Even a transport that could never open may have tasks, which must end before the loop.
        self._io.spawn(self._close(exits))
        self._is_closing = True
        self.control.close()

    async def _close(self, exits: bool) -> None:
        began = time.monotonic()
        if self._timer:
            self._timer.cancel()
        await listener.cancel([self._reading_turns] if self._reading_turns else [])
        await self.control.wait_until_closed()
        if self._connector:
            await self._connector.close()
        for peer in list(self._peers.values()):
            self._io.run(peer.say_goodbye, exits)
        # A peer hangs up when it reads the goodbye. Closing sooner could discard what came before.
        while True:
            links = [p.link for p in self._peers.values() if isinstance(p.link, SocketLink)]
            now = time.monotonic()
            is_safe = now > began + MIN_LINGER and not any(link.has_unsent for link in links)
            if not links or is_safe or now > self._close_by:
                break
            await asyncio.sleep(min(0.001 + (now - began) / 10, 0.05))
        while self._peers:
            self._peers.popitem()[1].close()
        self._polling.close()
        self.logs.close()
        self._backlog.clear()
        self._calls.clear()
        self._lent.clear()
        self._is_open = False
        # Replacing the engine frees what it held.
        self._shared.drop_frames()
        self.engine = Engine(self._shared, b"")
        shared_files.free_all()
        self._io.leave(self)
        self._closed.set()


def _warn(text: str, more: str) -> None:
    workers.submit(partial(logger.warning, text + more))


def _is_worth_copying(call: Call, capture: Capture) -> bool:
    """A caller that waits anyway loses nothing by one copy, which then serves every receiver."""
    return call.is_blocking and capture.nbytes <= _MAX_SPARE_COPY
