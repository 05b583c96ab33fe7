"""The `Port` of real ranks: a subchannel's sends and receives, made on the I/O thread."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial
from typing import cast

from asyncobj._call import results
from asyncobj._call.call import Call
from asyncobj._errors import RemoteError
from asyncobj._protocol import agreement
from asyncobj._protocol.requests import Encoded, Receive, Send
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared
from asyncobj._services.mail import Arrived, Event, Timer
from asyncobj._services.subchannel import Subchannel
from asyncobj._services.waiting import on_io_thread


class Clock:
    def now(self) -> float:
        return time.monotonic()

    def call_later(self, seconds: float, event: Event) -> Timer:
        return asyncio.get_running_loop().call_later(seconds, shared(IoThread).run, event)


class ChannelPort(Clock):
    def __init__(self, channel: Subchannel, owes_payloads: bool = True) -> None:
        """`owes_payloads` says whether `close` and an exit wait for large objects to be taken."""
        self._owes_payloads = owes_payloads
        self.rank, self.size = channel.session.rank, channel.session.size
        self._channel = channel
        self._name = channel.opening.request.name

    def send(self, peer: int, tag: int, content: Encoded, done: Event) -> None:
        call = self._channel.notify(self._name, Send(peer, tag), {peer: content})
        call.is_owed &= self._owes_payloads or type(content) is bytes
        call.listen(partial(on_io_thread, done))

    def receive(self, peer: int, tag: int, done: Callable[[Arrived], None]) -> None:
        call = self._channel.call(self._name, Receive(peer, tag), results.ENCODED, math.inf)
        call.is_listed = False
        call.ignore()  # `done` gets the error, unless the process is exiting.
        call.listen(partial(on_io_thread, partial(self._on_received, call, peer, done)))
        call.commit({})

    def _on_received(self, call: Call, peer: int, done: Callable[[Arrived], None]) -> None:
        assert call.outcome
        failed, lost = call.outcome.failed, self._channel.control.lost()
        arrived = cast(Arrived, failed.take() if failed else call.outcome.value)
        # The mailbox puts this error in the place of an object that its sender died in sending.
        if isinstance(arrived, RemoteError) and peer in lost:
            arrived = agreement.lost_error(call.request, {peer: lost[peer]})
        done(arrived)
