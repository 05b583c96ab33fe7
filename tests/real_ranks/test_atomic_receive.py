"""However a receive is cancelled or timed out, its message comes once, in order, unpickled once."""

import asyncio
import contextlib
import random
import threading
import time

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, ClosedError, DeadlineError
from tests.support.interrupts import each_line, raising
from tests.support.ranks import eventually, on_ranks, post, until

both_transports = pytest.mark.parametrize("transport", ["host", "group"])


class Slow:
    loads = 0

    def __init__(self, number, seconds=0.0):
        self.number, self.seconds = number, seconds

    def __setstate__(self, state):
        Slow.loads += 1
        time.sleep(state["seconds"])
        self.__dict__.update(state)


@both_transports
@on_ranks(2)
async def test_polling_delivers_what_takes_longer_than_a_poll_to_unpickle(rank, size, transport):
    channel, Slow.loads = Channel(transport=transport), 0
    if rank == 1:
        return await channel.send([Slow(0, 0.3), *torch.ones(60_000, 2)], 0)
    received, most_threads = None, 0
    while received is None:
        with contextlib.suppress(asyncio.TimeoutError):
            received = await asyncio.wait_for(channel.recv(1), 0.01)
        most_threads = max(most_threads, threading.active_count())
    assert (len(received), Slow.loads) == (60_001, 1) and most_threads < 12


async def cancelled_after(seconds, awaitable):
    """Cancel the awaiting task itself, as `asyncio.timeout` does."""

    async def direct():
        return await awaitable

    task = asyncio.ensure_future(direct())
    await asyncio.sleep(0)
    asyncio.get_running_loop().call_later(seconds, task.cancel)
    try:
        return await task
    except asyncio.CancelledError:
        raise asyncio.TimeoutError from None


async def waited_with(seconds, wrapped):
    await asyncio.wait([wrapped], timeout=seconds)
    if wrapped.cancel():
        raise asyncio.TimeoutError
    return wrapped.result()


WAYS = [
    lambda channel, limit: cancelled_after(limit, channel.recv(1)),
    lambda channel, limit: cancelled_after(limit, asyncobj.aio.wrap(channel.recv(1))),
    lambda channel, limit: asyncio.wait_for(asyncobj.aio.wrap(channel.recv(1)), limit),
    lambda channel, limit: waited_with(limit, asyncobj.aio.wrap(channel.recv(1))),
    lambda channel, limit: channel.recv(1, timeout=limit),
]


@both_transports
@on_ranks(2)
async def test_2000_messages_under_seeded_cancellations(rank, size, transport):
    channel, Slow.loads, seeded = Channel(transport=transport), 0, random.Random(0)
    if rank == 1:
        for number in range(2000):
            await channel.send(Slow(number) if number % 2 else number, 0)
        return
    received = []
    while len(received) < 2000:
        with contextlib.suppress(asyncio.TimeoutError, DeadlineError):
            received.append(await seeded.choice(WAYS)(channel, seeded.random() * 5e-4))
    assert [getattr(item, "number", item) for item in received] == list(range(2000))
    assert Slow.loads == 1000


@on_ranks(1)
async def test_a_receive_that_has_been_seen_done_stays_done(rank, size):
    channel = Channel()
    future = channel.recv(0)

    async def receive():
        return await future

    task = asyncio.ensure_future(receive())
    await asyncio.sleep(0)
    channel.send("first", 0), channel.send("second", 0)
    eventually(future.done)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert [future.wait(), *torch.futures.wait_all([future])] == ["first", "first"]
    assert await channel.recv(0) == "second"


@pytest.mark.parametrize("has_arrived", [False, True])
@on_ranks(1)
def test_ctrl_c_at_each_line_of_a_cancelled_await_loses_nothing(rank, size, has_arrived):
    channel = Channel(timeout=5)
    for number, at_line in each_line(rank, raising(KeyboardInterrupt)):
        awaiting = channel.recv(0).__await__()
        next(awaiting)
        if has_arrived:
            channel.send(number, 0).wait()
            eventually(lambda: not channel.pending())
        with pytest.raises((asyncio.CancelledError, KeyboardInterrupt)), at_line:
            awaiting.throw(asyncio.CancelledError())
        if not has_arrived:
            channel.send(number, 0).wait()
        receiving = channel.recv(0)
        assert not receiving.exception() and receiving.wait() == number, at_line.where


@on_ranks(1)
async def test_a_withdrawn_receive_has_failed_for_torch_too(rank, size):
    channel = Channel()
    wrapped = asyncobj.aio.wrap(future := channel.recv(0))
    channel.send("only", 0).wait()
    eventually(lambda: not channel.pending())
    wrapped.cancel()
    with pytest.raises(ClosedError):
        torch.futures.wait_all([future])
    assert await channel.recv(0) == "only"


@on_ranks(2)
def test_a_timeout_of_zero_drains_messages_of_any_size(rank, size):
    channel = Channel()
    if rank == 1:
        sends = [channel.send(torch.full((2**22,), float(i)), 0) for i in range(10)]
        channel.send("all offered", 0, tag=1)
        return torch.futures.wait_all(sends)
    channel.recv(1, tag=1).wait()
    assert [channel.recv(1, timeout=0).wait()[-1] for _ in range(10)] == list(range(10))
    with pytest.raises(DeadlineError):
        channel.recv(1, timeout=0).wait()


@on_ranks(2, machines="0")
def test_blocking_and_asynchronous_messages_keep_one_order(rank, size):
    seeded, own = random.Random(0), random.Random(rank + 1)
    for number in range(1500):
        src, nbytes = seeded.randrange(2), seeded.choice([1, 1, 1, 20_000, 600_000])
        message, out = [(number, bytes(nbytes))], [None]
        is_async = own.random() < 0.2
        if own.random() < 0.02:
            time.sleep(0.002)  # This is long enough for the other rank to stop spinning.
        if rank == src:
            asyncobj.send_object_list(message, 1 - rank, async_op=is_async)
        else:
            future = asyncobj.recv_object_list(out, src if number % 7 else None, async_op=is_async)
            assert (future.wait() if is_async else future) == src and out == message
    post(f"done {rank}"), until(f"done {1 - rank}")


@on_ranks(2, fresh=True)
def test_a_message_that_is_being_unpickled_at_close_comes_once(rank, size):
    channel = Channel(transport="group", timeout=20)
    if rank == 1:
        sent = [channel.send(Slow(0, seconds=1), 0), channel.send(Slow(1), 0)]
        torch.futures.wait_all(sent)
        return until("received")
    first, numbers = channel.recv(1), []
    eventually(lambda: Slow.loads)
    asyncobj.close(timeout=0)
    with contextlib.suppress(ClosedError):
        numbers.append(first.wait().number)
    while len(numbers) < 2:
        numbers.append(channel.recv(1).wait().number)
    post("received")
    assert numbers == [0, 1]


@both_transports
@on_ranks(2)
async def test_a_message_that_has_come_survives_a_timeout_of_zero(rank, size, transport):
    channel = Channel(transport=transport, timeout=20)
    if rank == 1:
        return await asyncio.gather(*[channel.send(text, 0) for text in ("first", "second")])
    future = channel.recv(1)
    eventually(lambda: not channel.pending())
    asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)  # As `timeout(0)` does.
    assert await asyncobj.aio.wrap(future) == "first"
    with pytest.raises(asyncio.CancelledError):
        await asyncio.sleep(1)
    assert await channel.recv(1) == "second"


@both_transports
@on_ranks(2)
async def test_a_receive_that_is_cancelled_before_its_await_takes_nothing(rank, size, transport):
    channel = Channel(transport=transport, timeout=20)
    if rank == 1:
        until("cancelled")
        return await asyncio.gather(*[channel.send(text, 0) for text in ("first", "second")])
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(future := channel.recv(1), 0)
    post("cancelled")
    assert future.cancelled() and isinstance(future.exception(), ClosedError)
    assert [await channel.recv(1), await channel.recv(1)] == ["first", "second"]


@pytest.mark.parametrize("return_exceptions", [False, True])
@on_ranks(1)
async def test_a_cancelled_gather_keeps_the_messages_that_had_come(rank, size, return_exceptions):
    channel = Channel(timeout=20)
    receives = [channel.recv(0, tag) for tag in (0, 1)]
    both = asyncio.gather(*receives, return_exceptions=return_exceptions)
    await channel.send("early", 0)
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(both, 0.05)
    assert await channel.recv(0) == "early"


@on_ranks(1)
async def test_ensure_future_gives_a_receive_that_behaves_as_asyncios_futures_do(rank, size):
    channel, threads = Channel(timeout=20), []
    task = asyncio.ensure_future(channel.recv(0))
    task.add_done_callback(lambda _: threads.append(threading.current_thread()))
    assert task.cancel() and not task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    while not threads:
        await asyncio.sleep(0.001)
    assert threads == [threading.current_thread()]


@on_ranks(1)
def test_a_loop_that_is_not_running_yet_takes_a_receive(rank, size):
    channel = Channel(timeout=20)
    channel.send("hello", 0)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        assert loop.run_until_complete(channel.recv(0)) == "hello"


@on_ranks(1)
def test_a_receive_that_is_dropped_after_an_expired_wait_takes_nothing(rank, size):
    channel = Channel(timeout=20)
    for _ in range(3):
        with contextlib.suppress(TimeoutError):
            channel.recv(0).wait(0.001)
    channel.send("first", 0), channel.send("second", 0)
    assert [channel.recv(0).wait() for _ in range(2)] == ["first", "second"]


@pytest.mark.parametrize("wraps", [False, True])
@on_ranks(1)
async def test_a_gather_keeps_a_message_that_came_before_it_began(rank, size, wraps):
    channel = Channel(timeout=20)
    receives = [channel.recv(0, tag) for tag in (0, 1)]
    await channel.send("early", 0)
    eventually(lambda: "done" in repr(receives[0]))
    if wraps:
        receives = list(map(asyncobj.aio.wrap, receives))
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(asyncio.gather(*receives), 0.05)
    assert await channel.recv(0, timeout=1) == "early"


@on_ranks(2)
def test_after_an_expired_wait_a_list_is_filled_only_by_reading_its_future(rank, size):
    channel = Channel(timeout=20)
    if rank == 1:
        until("expired")
        return [asyncobj.send_object_list([text], 0) for text in ("first", "second", "third")]
    dropped, kept = [None], [None]
    futures = [asyncobj.recv_object_list(out, 1, async_op=True) for out in (kept, dropped)]
    for position in (0, 1):
        with contextlib.suppress(TimeoutError):
            futures[position].wait(0.001)
    post("expired")
    eventually(lambda: not channel.pending())
    del futures[1]
    assert futures[0].done() and (kept, dropped) == (["first"], [None])
    assert [channel.recv(1).wait() for _ in range(2)] == [["second"], ["third"]]


@on_ranks(1)
def test_collect_all_ends_when_its_receive_is_dropped_after_an_expired_wait(rank, size):
    channel = Channel(timeout=20)
    future = channel.recv(0)
    collected = torch.futures.collect_all([future])
    with contextlib.suppress(TimeoutError):
        future.wait(0.001)
    del future
    eventually(collected.done)
    with pytest.raises(ClosedError, match="withdrawn"):
        collected.wait()[0].wait()
    channel.send("kept", 0)
    assert channel.recv(0).wait() == "kept"


@on_ranks(2, fresh=True)
def test_a_receive_that_close_ends_as_it_starts_takes_no_message_on_gloo(rank, size):
    channel = Channel(transport="group", timeout=5)
    for number, at_line in each_line(rank, lambda: asyncobj.close(timeout=0), after_try=True):
        if rank == 0:
            with at_line:
                first = channel.recv(1)
            first.cancel(), first.exception()
        dist.barrier()
        if rank == 0:
            assert channel.recv(1).wait() == number, at_line.where
        else:
            channel.send(number, 0).wait()
