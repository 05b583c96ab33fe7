"""A message, a result, a deadline or a loss that comes at any line of a call loses nothing."""

import asyncio
import contextlib
import logging
import time
from fractions import Fraction

import pytest
import torch

import asyncobj
from asyncobj import Channel, ClosedError, DeadlineError, PeerLostError, aio
from tests.support.pauses import each_pause
from tests.support.ranks import eventually, on_ranks, post, until

# The quick tests try one line in seven, and the slow ones all.
strides = pytest.mark.parametrize("every", [7, pytest.param(1, marks=pytest.mark.slow)])


async def cancelled_soon(pause, awaiting):
    """Run a coroutine in a task that is cancelled right after the event. Return what it has got."""
    got = []

    async def run():
        got.append(await awaiting())

    task = asyncio.create_task(run())
    pause.after_event = task.cancel
    with pause.paused():
        await asyncio.wait([task], timeout=0.002)
        task.cancel()
        await asyncio.wait([task])
    # While this rank is paused in a share, the other may take every index.
    with contextlib.suppress(asyncio.CancelledError, asyncio.TimeoutError, StopAsyncIteration):
        task.result()
    return got


async def by_asyncio_wait(future):
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        if future.cancel():
            raise
    return future.result()


AWAITS = {
    "await": lambda future: future,
    "wrap": aio.wrap,
    "wait_for 0": lambda future: asyncio.wait_for(future, 0),
    "wait_for": lambda future: asyncio.wait_for(future, 0.001),
    "wait_for wrap": lambda future: asyncio.wait_for(aio.wrap(future), 0.001),
    "asyncio.wait": by_asyncio_wait,
}


@strides
@pytest.mark.parametrize(
    ("way", "make"), [*[(way, int) for way in AWAITS], ("await", Fraction), ("wrap", Fraction)]
)
@on_ranks(2, fresh=True, machines="0")
async def test_a_cancelled_receive_keeps_its_message(rank, size, way, make, every):
    channel = Channel(timeout=20)
    for pause in each_pause(rank, every):
        sent = [make(pause.number), make(-pause.number - 1)]
        if rank == 1:
            with pause.event():
                torch.futures.wait_all([channel.send(message, 0) for message in sent])
            continue
        got = await cancelled_soon(pause, lambda: AWAITS[way](channel.recv(1)))
        while len(got) < 2:
            got.append(await channel.recv(1, timeout=5))
        assert got == sent, pause.where


@strides
@pytest.mark.parametrize("way", ["await", "wrap", "wait_for 0"])
@on_ranks(2, fresh=True, machines="0")
async def test_a_cancelled_receive_fills_no_list(rank, size, way, every):
    for pause in each_pause(rank, every):
        if rank == 1:
            with pause.event():
                asyncobj.send_object_list([pause.number], 0)
            continue
        out = [None]

        def receive(out=out):
            return AWAITS[way](asyncobj.recv_object_list(out, 1, async_op=True, timeout=5))

        if not await cancelled_soon(pause, receive):
            assert out == [None] or way == "wait_for 0", pause.where
            if out == [None]:
                asyncobj.recv_object_list(out, 1, timeout=5)
        assert out == [pause.number], pause.where


@strides
@pytest.mark.parametrize("form", ["deadline", "expired wait", "any source"])
@on_ranks(2, fresh=True, machines="0")
def test_a_receive_that_runs_out_of_time_keeps_its_message(rank, size, form, every):
    channel = Channel(timeout=20)
    receive = {
        "deadline": lambda: channel.recv(1, timeout=0.001).wait(),
        "expired wait": lambda: channel.recv(1).wait(0.001),
        "any source": lambda: channel.recv_any(timeout=0.001).wait()[1],
    }[form]
    for pause in each_pause(rank, every):
        sent, got = [pause.number, -pause.number - 1], []
        if rank == 1:
            with pause.event():
                torch.futures.wait_all([channel.send(message, 0) for message in sent])
            continue
        with pause.paused(), contextlib.suppress(TimeoutError):
            got.append(receive())
        while len(got) < 2:
            got.append(channel.recv(1, timeout=5).wait())
        assert got == sent, pause.where


@strides
@pytest.mark.parametrize("form", ["blocking", "wait", "await", "wrap"])
@on_ranks(2, fresh=True, machines="0")
async def test_a_collective_has_its_result_whenever_that_comes(rank, size, form, every):
    for pause in each_pause(rank, every):
        out, mine, futures = [None, None], (pause.number, rank), []

        def start(out=out, mine=mine, futures=futures):
            futures.append(asyncobj.all_gather_object(out, mine, async_op=True, timeout=20))
            return futures[0]

        if rank == 1:
            with pause.event():
                start()
        elif form == "blocking":
            with pause.paused():
                asyncobj.all_gather_object(out, mine, timeout=20)
        elif form == "wait":
            with pause.paused():
                start().wait()
        else:
            await cancelled_soon(pause, lambda start=start: AWAITS[form](start()))
        torch.futures.wait_all(futures)
        assert out == [(pause.number, 0), (pause.number, 1)], pause.where
        assert not Channel().pending(), pause.where


@pytest.mark.slow
@on_ranks(2, fresh=True, machines="0")
def test_a_collective_keeps_its_turn_whenever_its_deadline_comes(rank, size):
    channel = Channel(timeout=20)
    for pause in each_pause(rank, every=3):
        if rank == 1:
            with pause.event():
                time.sleep(0.21)  # A collective is given 0.2 s at least.
                late = channel.all_gather(pause.number)
            assert late.wait() == [pause.number] * 2
        else:
            with pause.paused(), contextlib.suppress(DeadlineError):
                assert channel.all_gather(pause.number, timeout=0).wait() == [pause.number] * 2
        assert channel.all_gather(rank).wait() == [0, 1], pause.where


@strides
@pytest.mark.parametrize("form", ["collective", "receive", "send"])
@on_ranks(2, fresh=True, machines="0")
def test_a_call_ends_whenever_its_peer_is_lost(rank, size, form, every):
    logging.getLogger("asyncobj").disabled = True
    channel = Channel(timeout=20)
    for pause in each_pause(rank, every):
        channel.barrier().wait()
        if rank == 1:
            with pause.event():
                channel.send("the last", 0).wait()
                asyncobj.close()
                pause.has_left = True
        else:
            with pause.paused(), pytest.raises(PeerLostError):
                if form == "collective":
                    channel.all_gather(0).wait()
                elif form == "receive":
                    channel.recv(1, tag=1).wait()
                else:
                    channel.send(torch.ones(200_000), 1).wait()
            assert channel.recv(1).wait() == "the last", pause.where
            asyncobj.close()


@strides
@pytest.mark.parametrize("max_buffered", [None, 2**20])
@on_ranks(2, fresh=True, machines="0")
async def test_a_cancelled_collector_keeps_its_item(rank, size, max_buffered, every):
    channel = Channel(timeout=20)
    for pause in each_pause(rank, every):
        collector = channel.collector(max_buffered=max_buffered)
        if rank == 1:
            with pause.event():
                collector.put("first"), collector.put("second")
            await collector.close()
            continue
        got = await cancelled_soon(pause, collector.__anext__)
        await collector.close()
        assert [*got, *collector] == [(1, "first"), (1, "second")], pause.where


@strides
@on_ranks(2, fresh=True, machines="0")
async def test_a_cancelled_share_keeps_its_index(rank, size, every):
    channel = Channel(timeout=20)
    for pause in each_pause(rank, every):
        if rank == 1:
            with pause.event():
                shared = channel.share(range(4))
            mine = []
        else:
            shared = channel.share(range(4))
            mine = await cancelled_soon(pause, shared.__anext__)
        mine += shared
        assert sorted(await channel.all_reduce(mine)) == list(enumerate(range(4))), pause.where


@strides
@on_ranks(2, fresh=True, machines="0")
async def test_a_cancelled_imap_keeps_its_result(rank, size, every):
    channel = Channel(timeout=20)
    for pause in each_pause(rank, every):
        if rank == 1:
            results = channel.imap(str)
            with pause.event():
                running = asyncio.create_task(asyncio.to_thread(list, results))
                await asyncio.sleep(0.005)
            assert await running == []
            continue
        results = channel.imap(None, range(3))
        got = await cancelled_soon(pause, results.__anext__)
        got += [pair async for pair in results]
        assert got == [(0, "0"), (1, "1"), (2, "2")], pause.where


@strides
@pytest.mark.parametrize("way", ["await", "wait_for 0"])
@on_ranks(2, fresh=True, machines="0")
async def test_a_cancelled_get_writes_all_or_nothing(rank, size, way, every):
    with Channel(timeout=20).latest(root=1) as weights:
        for version, pause in enumerate(each_pause(rank, every)):
            if rank == 1:
                with pause.event():
                    weights.publish([torch.ones(2), torch.ones(2)])
                continue
            into, gets = [torch.zeros(2), torch.zeros(2)], []

            def get(version=version, into=into, gets=gets):
                gets.append(weights.get(version, into=into))
                return AWAITS[way](gets[0])

            await cancelled_soon(pause, get)
            has_written = gets[0].exception(20) is None
            assert has_written or isinstance(gets[0].exception(), ClosedError), pause.where
            assert (await weights.get(version))[0] == version + 1
            assert torch.stack(into).unique().tolist() == [has_written], pause.where
        post(f"done {rank}"), until(f"done {1 - rank}")
    eventually(lambda: not Channel().pending())
