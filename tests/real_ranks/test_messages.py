"""Send and receive on the default transport."""

import asyncio
import gc
import signal
import threading

import pytest
import torch

import asyncobj
from asyncobj import Channel, ClosedError, DeadlineError
from tests.support.objects import assert_same, sample
from tests.support.private import ignore
from tests.support.ranks import eventually, on_ranks, post, until

both_sizes = pytest.mark.parametrize("nbytes", [10, 3_000_000])


@both_sizes
@on_ranks(5)
def test_both_send_first_or_both_receive_first_while_others_never_call(rank, size, nbytes):
    if rank not in (2, 3):
        return
    channel, peer = Channel(), 5 - rank
    sent = channel.send(sample(rank, nbytes), peer)
    assert_same(channel.recv(peer).wait(), sample(peer, nbytes))
    received = channel.recv(peer)
    assert channel.send(sample(rank, nbytes), peer).wait() is sent.wait() is None
    assert_same(received.wait(), sample(peer, nbytes))


@on_ranks(3)
def test_an_unmatched_receive_or_send_does_not_block_collectives(rank, size):
    channel = Channel()
    unmatched = [channel.recv((rank + 1) % size), channel.send(bytes(10**6), (rank + 1) % size, 9)]
    assert channel.all_gather(rank).wait() == [0, 1, 2]
    assert not any(future.done() for future in unmatched)
    channel.barrier().wait()
    channel.send("at last", (rank - 1) % size)
    assert len(channel.recv((rank - 1) % size, 9).wait()) == 10**6
    assert torch.futures.wait_all(unmatched) == ["at last", None]


@on_ranks(2)
def test_tags_and_names_are_separate_queues(rank, size):
    keys = [(name, tag) for name in ("", "other") for tag in (0, 1, 2**31 - 1)]
    if rank == 0:
        sends = [Channel(name=n).send((n, t, i), 1, t) for i in range(3) for n, t in keys]
        torch.futures.wait_all(sends)
    else:
        for name, tag in reversed(keys):
            received = [Channel(name=name).recv(0, tag).wait() for _ in range(3)]
            assert received == [(name, tag, i) for i in range(3)]
    for peer, tag in [(2, 0), (-1, 0), (1 - rank, -1), (1 - rank, 2**31)]:
        with pytest.raises(ValueError, match="tag" if tag else "peer"):
            Channel().recv(peer, tag)


@both_sizes
@on_ranks(2)
def test_a_send_whose_future_was_dropped_arrives(rank, size, nbytes):
    if rank == 0:
        Channel().send(sample(1, nbytes), 1)
        gc.collect()
        post("dropped")
    else:
        until("dropped")
        assert_same(Channel().recv(0).wait(), sample(1, nbytes))


@on_ranks(2)
def test_100_pending_receives_take_no_threads(rank, size):
    channel = Channel()
    channel.barrier().wait()
    threads = threading.active_count()
    receives = [channel.recv(1 - rank, tag) for tag in range(100)]
    channel.barrier().wait()
    assert threading.active_count() <= threads + 1
    for tag in range(100):
        channel.send(tag, 1 - rank, tag)
    assert torch.futures.wait_all(receives) == list(range(100))


@both_sizes
@on_ranks(2)
def test_a_deadline_withdraws_a_receive_but_not_a_send(rank, size, nbytes):
    channel = Channel()
    if rank == 0:
        with pytest.raises(DeadlineError) as caught:
            channel.send(sample(0, nbytes), 1, timeout=0.05).wait()
        assert caught.value.ranks == [1]
        post("send expired")
        until("receive expired")
        channel.send("second", 1, tag=1)
    else:
        until("send expired")
        with pytest.raises(DeadlineError, match="withdrawn") as caught:
            channel.recv(0, tag=1, timeout=0.05).wait()
        assert caught.value.ranks == [0] and channel.pending() == []
        post("receive expired")
        assert channel.recv(0, tag=1).wait() == "second"
        assert_same(channel.recv(0).wait(), sample(0, nbytes))


@pytest.mark.parametrize("wrap", [asyncio.ensure_future, asyncobj.aio.wrap], ids=["await", "wrap"])
@pytest.mark.parametrize("arrived", [False, True])
@on_ranks(2)
async def test_a_cancelled_await_withdraws_its_receive(rank, size, arrived, wrap):
    if rank == 0:
        until("go")
        return [asyncobj.send_object_list([text], 1) for text in ("first", "second")]
    future = asyncobj.recv_object_list(out := ["untouched"], 0, async_op=True)

    async def receive():
        return await wrap(future)

    task = asyncio.create_task(receive())
    await asyncio.sleep(0)
    if arrived:  # but the loop has not yet resumed the task
        post("go")
        eventually(lambda: not Channel().pending())
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.sleep(0)
    with pytest.raises(ClosedError, match="withdrawn"):
        future.wait()
    assert out == ["untouched"]
    post("go")
    assert [await Channel().recv(0) for _ in range(2)] == [["first"], ["second"]]


@on_ranks(2)
async def test_polling_with_short_timeouts_loses_and_reorders_nothing(rank, size):
    channel = Channel()
    messages = [(i, bytes(600_000 if i % 3 == 0 else 1)) for i in range(200)]
    if rank == 0:
        return [await channel.send(message, 1) for message in messages]
    received, attempt = [], 0
    while len(received) < len(messages):
        attempt += 1
        limit = attempt % 20 * 1e-4 + 1e-5
        try:
            receive = channel.recv(0, timeout=limit if attempt % 2 else None)
            received.append(await (receive if attempt % 2 else asyncio.wait_for(receive, limit)))
        except (asyncio.TimeoutError, DeadlineError):
            continue
    assert received == messages


@on_ranks(2)
def test_ctrl_c_withdraws_a_blocking_receive(rank, size):
    if rank == 0:
        until("interrupted")
        return asyncobj.send_object_list(["first"], 1)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    ignore(Channel().recv(0, tag=1))  # opens the transport before the timer runs
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(KeyboardInterrupt):
        asyncobj.recv_object_list([None], 0)
    post("interrupted")
    assert Channel().recv(0).wait(10) == ["first"]
