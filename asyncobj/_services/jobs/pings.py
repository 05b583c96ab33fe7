"""Finds out that a rank has stopped answering, as it does when it is stopped or holds the GIL.

Pings have tags of their own, so that none waits behind a large item or result. Each of two ranks
runs `exchange` with the other.

Who may touch what: all of this is for the thread that runs the loop.
"""

import asyncio
from collections.abc import Awaitable, Callable

from asyncobj._services import tasks
from asyncobj._services.records import Port

_PING, _PONG = 2, 3  # These are tags.
_AGAIN, _LAST = b"again", b"last"  # The last ping has no answer, so that nothing is left behind.
_STEPS = 4


async def exchange(
    port: Port,
    peer: int,
    patience: float,
    is_over: asyncio.Event,
    on_silence: Callable[[], Awaitable[object]],
) -> None:
    """Call `on_silence` whenever the peer leaves a ping unanswered for `patience` seconds.

    This returns once both ranks have set their `is_over`, or the peer is lost.
    """
    await tasks.run_all(_ping(port, peer, patience, is_over, on_silence), _answer(port, peer))


async def _answer(port: Port, peer: int) -> None:
    while await port.receive(peer, _PING) == _AGAIN:
        port.send(peer, _PONG, _AGAIN)


async def _ping(
    port: Port,
    peer: int,
    patience: float,
    is_over: asyncio.Event,
    on_silence: Callable[[], Awaitable[object]],
) -> None:
    async def report_silence() -> None:
        # The steps are counted, and not the time. If this rank is itself paused, that uses up only
        # one of them, and the answer is read during the next.
        for _ in range(_STEPS):
            await asyncio.sleep(patience / _STEPS)
        await on_silence()

    while not await _is_set_within(is_over, patience / _STEPS):
        port.send(peer, _PING, _AGAIN)
        reporting = asyncio.create_task(report_silence())
        try:
            answer = await port.receive(peer, _PONG)
        finally:
            reporting.cancel()
        if isinstance(answer, Exception):
            break
    port.send(peer, _PING, _LAST)


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    await tasks.run_first(event.wait(), asyncio.sleep(seconds))
    return event.is_set()
