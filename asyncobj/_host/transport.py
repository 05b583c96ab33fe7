"""Runs one group's engine on the I/O thread, and carries out its effects."""

import asyncio
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch.distributed as dist

from asyncobj._call.call import Call
from asyncobj._call.receive import ReceiveCall
from asyncobj._call.session import Transport
from asyncobj._codec import inline
from asyncobj._codec.dump import Capture
from asyncobj._compat import torch_private
from asyncobj._errors import AsyncObjError, ClosedError, DeadlineError, with_more
from asyncobj._host.connect import listener, turns
from asyncobj._host.connect.connector import Connector
from asyncobj._host.control import HostControl
from asyncobj._host.link import Link, SocketLink
from asyncobj._host.payloads import payload, shared_files
from asyncobj._host.peer import Peer
from asyncobj._host.polling import Polling
from asyncobj._host.submissions import Submissions
from asyncobj._protocol import effects
from asyncobj._protocol.agreement import Cause, Loss
from asyncobj._protocol.collectives import MACHINE_ID_BYTES
from asyncobj._protocol.engine import Engine
from asyncobj._protocol.requests import (
    Context,
    Contribution,
    Encoded,
    Failure,
    Received,
    Request,
    inline_limit,
)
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
        self.polling = Polling(self._io, self._do_work)
        self.submissions = Submissions(self._io, self.size, self.polling)
        self._contexts: dict[int, Context] = {}  # By channel, until the mailbox has them.
        # The rest belongs to the I/O thread.
        self._is_open = False
        self._is_closing = False
        self._calls: dict[Request, Call] = {}  # Those that the engine has.
        self._lent: dict[Request, list[shared_files.SharedFile]] = {}
        self._peers: dict[int, Peer] = {}
        self._lost: set[int] = set()
        self._backlog: defaultdict[int, list[effects.Transmit]] = defaultdict(list)
        self._endings: list[effects.Finish | effects.Release] = []
        self._timer: asyncio.TimerHandle | None = None
        self._reading_turns: asyncio.Task[None] | None = None

    def pack(self, call: Call, captures: Mapping[int, Capture]) -> Mapping[int, Encoded]:
        copy = call.options.copy
        limit = inline_limit(call.request.action, self.size)
        contribution: dict[int, Encoded] = {}
        for dst, capture in captures.items():
            if capture.uses_accelerator:
                with torch_private.real_tensors():
                    staged, copied = payload.from_accelerator(capture, copy)
                contribution[dst] = staged
                completion.when(copied.has_run, partial(self._on_staged, call, staged))
            elif capture.nbytes <= limit:
                contribution[dst] = inline.join(capture)
            else:
                made = payload.from_host(capture, copy or _is_worth_copying(call, capture))
                contribution[dst], made.made_for = made, call.request
        return contribution

    def submit(self, call: Call, contribution: Contribution) -> None:
        self.pending[call.request] = call
        self._io.users.add(self)
        self.submissions.add(call, contribution)

    def withdraw(self, call: Call) -> None:
        self._io.users.add(self)
        self.submissions.add(call, None)

    def look_ahead(self, call: Call, give_up_at: float) -> Iterator[Received | None]:
        return self.submissions.look_ahead(call, give_up_at)

    def configure(self, context: Context) -> None:
        self._contexts[context.number] = context
        if self._is_open:
            self._io.post(self._take_contexts)

    def waiting_for(self, request: Request) -> set[int]:
        return self.engine.waiting_for(request) if self._is_open else set()

    def when_open(self, event: Callable[[], object], if_closed: Callable[[], object]) -> None:
        def run() -> None:
            self._do_work()
            event() if self.is_usable() else if_closed()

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
            return self._io.post(partial(staged.fill, staged.nbytes))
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
        # The news goes out first, so that the ranks downstream of a payload know why it has ended.
        self.engine.lose(peer, loss)
        self._apply()
        if lost:
            if loss.cause is Cause.UNUSABLE:
                lost.say_goodbye(exits=False)  # Otherwise the peer would take this rank for dead.
            lost.close()

    def crash(self, error: BaseException) -> None:
        """A collective or a send that the engine has yet to start still goes out, in its turn."""
        for call in self.pending.copy().values():
            failure = AsyncObjError(f"{call.request} failed on the library's I/O thread: {error!r}")
            call.withdraw(failure)
            call.deliver(failure, is_held=not (call.is_started or call.is_cancellable))

    def _do_work(self) -> None:
        try:
            if not self._is_open and not self._is_closing:
                self._open()
        except OSError as error:  # The process is out of descriptors, which may pass.
            self._set_timer(time.monotonic() + io_thread.RETRY_AFTER, self._do_work)
            return self.crash(error)
        self.polling.update()
        self.start_submitted()
        self._read_logs()
        if self._closed.is_set():
            self._io.leave(self)

    def start_submitted(self) -> None:
        for call, contribution in self.submissions.take():
            try:
                self._withdraw(call) if contribution is None else self._start(call, contribution)
            except Exception as error:  # The later calls must take their turns all the same.
                self._io.report(error)

    def _read_logs(self) -> None:
        for peer in [peer for peer in self._peers.values() if peer.reader]:
            peer.read_log()

    def _open(self) -> None:
        introduction = bytes(MACHINE_ID_BYTES)
        if connector := self._connector:
            connector.open()
            introduction = bytes.fromhex(connector.endpoint.machine) + connector.endpoint.encode()
        self.engine = self.submissions.engine = Engine(self.rank, self.size, introduction)
        self._peers[self.rank] = Peer(self, self.rank, Link)
        self._is_open = True
        self._take_contexts()
        for peer in connector.dead_members() if connector else ():
            self._connect(peer)

    def _take_contexts(self) -> None:
        while self._contexts:
            _, context = self._contexts.popitem()
            self.engine.mailbox.configure(context)
            self.apply_soon()

    def _start(self, call: Call, contribution: Contribution) -> None:
        request = call.request
        if call.is_started:  # An interrupted call has been submitted again.
            return None if request in self._calls else call.release()
        if not self.is_usable():
            return call.deliver(ClosedError(f"{request} was made after its group had closed"))
        call.is_started = True
        if call.is_delivered_early and not call.is_cancellable:
            return self.engine.count_finished(request, contribution)
        self._calls[request] = call
        for encoded in () if isinstance(contribution, Failure) else contribution.values():
            if (
                isinstance(encoded, payload.HostPayload)
                and encoded.file
                and encoded.made_for is request
            ):
                self._lent.setdefault(request, []).append(encoded.file)
        self.engine.start(request, contribution, call.is_written)
        self.apply_soon()

    def _withdraw(self, call: Call) -> None:
        if self.is_usable():
            self._read_logs()  # A waiter may have seen its message there, or a later one.
            self._apply()
            message = call.take_message() if isinstance(call, ReceiveCall) else None
            self.engine.withdraw(call.request, message)
            self.apply_soon()

    def _on_decided(self, peer: int, outcome: socket.socket | Loss) -> None:
        if isinstance(outcome, Loss):
            return self.lose(peer, outcome)
        linked = Peer(self, peer, lambda owner: SocketLink(owner, outcome, self.size))
        self._peers[peer] = linked
        for _, frame, confirm in self._backlog.pop(peer, ()):
            linked.transmit(frame, confirm)
        self.engine.linked(peer)
        self.apply_soon()

    def _connect(self, peer: int) -> None:
        if self._connector and peer not in self._peers:
            self._connector.dial(peer)

    def _apply(self) -> None:
        while batch := self.engine.take_effects():
            for effect in () if self._is_closing else batch:
                self._carry_out(effect)
        # Calls end only after the writes, since a rank may exit the moment that its call has ended.
        if self._endings:
            self._io.unflushed.pop(self._end_calls, None)
            self._io.unflushed[self._end_calls] = None

    def _carry_out(self, effect: effects.Effect) -> None:
        connector = self._connector
        match effect:
            case effects.Transmit() if peer := self._peers.get(effect.peer):
                peer.transmit(effect.frame, effect.confirm)
            case effects.Transmit() if effect.peer not in self._lost:
                self._backlog[effect.peer].append(effect)
                self._connect(effect.peer)
            case effects.Finish() | effects.Release() if call := self._calls.get(effect.request):
                if isinstance(effect, effects.Finish) and isinstance(call, ReceiveCall):
                    call.message = effect.message
                self._endings.append(effect)
            case effects.Connect():
                self._connect(effect.peer)
            case effects.PayloadStarted() if call := self._calls.get(effect.request):
                call.enter("payload")
            case effects.SetTimer():
                self._set_timer(effect.when, self._tick)
            case effects.GiveUp() if connector and effect.rank != self.rank:
                connector.note_loss(effect.rank, effect.loss)
                connector.give_up(effect.rank, effect.loss)
            case effects.Joined() if connector:
                connector.learn(effect.addresses)
            case effects.PublishTurns() if connector:
                turns.publish(connector, effect.turns)
            case effects.ReadTurns():
                self._reading_turns = self._io.spawn(self._read_turns())
            case effects.Warn() if (call := self._calls.get(effect.request)) and not call.outcome:
                self.control.explain(effect.lateness, partial(_warn, effect.text))
            case effects.Noticed() if listen := self.control.listeners.get(effect.notice.topic):
                listen(effect.peer, effect.notice.data)

    def _end_calls(self) -> None:
        endings, self._endings = self._endings, []
        for effect in endings:
            if not (call := self._calls.get(effect.request)):
                continue
            if isinstance(effect, effects.Finish) and effect.is_held:
                self._deliver(call, effect)
                continue
            del self._calls[effect.request]
            for file in self._lent.pop(effect.request, ()):
                if not self._lost:  # A rank that has been written off may still be reading it.
                    shared_files.recycle(file)
            self._deliver(call, effect) if isinstance(effect, effects.Finish) else call.release()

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
        self.start_submitted()
        self._read_logs()  # A waiter may have seen a message there, so its receive must not expire.
        self.engine.tick(time.monotonic())
        self.apply_soon()

    async def _read_turns(self) -> None:
        made = await turns.read(self._connector, self.size) if self._connector else None
        self.apply_soon()
        self._io.run(self.engine.on_turns, made)

    def _begin_closing(self, exits: bool) -> None:
        if self._is_closing:
            return
        self.start_submitted()
        if self._is_open:
            self._read_logs()
            self._apply()
            self._io.spawn(self._close(exits))
        else:
            self._io.leave(self)
            self._closed.set()
        self._is_closing, self.submissions.engine = True, None
        for close in self.control.closers.copy().values():
            close()

    async def _close(self, exits: bool) -> None:
        began = time.monotonic()
        if self._timer:
            self._timer.cancel()
        await listener.cancel([self._reading_turns] if self._reading_turns else [])
        if self._connector:
            await self._connector.close()
        for peer in list(self._peers.values()):
            self._io.run(peer.say_goodbye, exits)
        # A peer hangs up when it reads the goodbye. Closing sooner could discard what came before.
        while links := [p.link for p in self._peers.values() if isinstance(p.link, SocketLink)]:
            now = time.monotonic()
            is_safe = now > began + MIN_LINGER and not any(link.has_unsent for link in links)
            if is_safe or now > self._close_by:
                break
            await asyncio.sleep(min(0.001 + (now - began) / 10, 0.05))
        while self._peers:
            self._peers.popitem()[1].close()
        self.polling.close()
        self._backlog.clear()
        self._calls.clear()
        self._lent.clear()
        self._is_open = False
        # Replacing the engine frees what it held.
        self.engine = Engine(self.rank, self.size, b"")
        shared_files.free_all()
        self._io.leave(self)
        self._closed.set()


def _warn(text: str, more: str) -> None:
    workers.submit(partial(logger.warning, text + more))


def _is_worth_copying(call: Call, capture: Capture) -> bool:
    """A caller that waits anyway loses nothing by one copy, which then serves every receiver."""
    return call.is_blocking and capture.nbytes <= _MAX_SPARE_COPY
