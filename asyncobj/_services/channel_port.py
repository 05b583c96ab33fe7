"""The `Port` of real ranks: a subchannel's sends and receives.

Who may touch what: any thread may construct one. Its methods are for tasks on the I/O thread.
"""

import asyncio
import math
from typing import cast

from asyncobj._call import results
from asyncobj._call.call import Call
from asyncobj._call.promise import Outcome
from asyncobj._call.receive import ReceiveCall
from asyncobj._errors import RemoteError
from asyncobj._protocol import agreement
from asyncobj._protocol.requests import Encoded, Receive, Send
from asyncobj._services import tasks
from asyncobj._services.records import Arrived
from asyncobj._services.subchannel import Subchannel


class ChannelPort:
    def __init__(self, channel: Subchannel, owes_payloads: bool = True) -> None:
        """`owes_payloads` says whether `close` and an exit wait for large objects to be taken."""
        self.rank = channel.session.rank
        self.size = channel.session.size
        self._channel = channel
        self._owes_payloads = owes_payloads
        self._name = channel.opening.request.name

    def send(self, peer: int, tag: int, content: Encoded) -> "asyncio.Future[None]":
        call = self._channel.start_encoded(self._name, Send(peer, tag), {peer: content})
        if not self._owes_payloads and type(content) is not bytes:
            call.is_owed = False
        return tasks.when_done(call)

    async def receive(self, peer: int, tag: int) -> Arrived:
        call = self._channel.call(self._name, Receive(peer, tag), results.ENCODED, math.inf)
        call.ignore()  # The service gets the error.
        outcome = await complete(self._channel, call)
        if not outcome.failed:
            return cast(Encoded, outcome.value)
        error = cast(Exception, outcome.failed.take())
        lost = self._channel.control.lost()
        # The mailbox puts this error in the place of an object that its sender died in sending.
        if isinstance(error, RemoteError) and peer in lost:
            return agreement.lost_error(call.request, {peer: lost[peer]})
        return error


async def complete(channel: Subchannel, call: Call) -> Outcome:
    """Post a receive that the program does not see among its pending calls, and wait for it."""
    assert isinstance(call, ReceiveCall)
    # Until then a receive fails at once, and the service would take its peer for lost.
    await channel.control.wait_until_open()
    call.is_listed = False
    call.commit({})
    try:
        await tasks.when_done(call)
    except asyncio.CancelledError:
        call.give_back()
        raise
    assert call.outcome
    return call.outcome
