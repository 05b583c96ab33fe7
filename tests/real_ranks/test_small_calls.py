"""Small calls between the ranks of one machine, in every form and under interruptions."""

import _thread
import asyncio
import concurrent.futures
import contextlib
import logging
import os
import random
import resource
import signal
import sys
import threading
import time
from collections import deque
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, DeadlineError, MismatchError, PeerLostError
from tests.support.interrupts import each_line, raising
from tests.support.objects import Unloadable
from tests.support.private import count_spins, ignore, spin_without_limit_and_count_loads
from tests.support.ranks import die, eventually, on_ranks, post, until


def warm_up(size):
    for _ in range(3):
        asyncobj.all_gather_object([None] * size, 0)


@pytest.mark.parametrize("beside", ["nothing", "a receive", "the log", "the profiler"])
@on_ranks(2, 3, fresh=True, machines="0")
def test_every_form_ends_on_the_thread_that_waits(rank, size, beside):
    named, out, ahead, behind = Channel(name="named"), [None] * size, (rank + 1) % size, rank - 1

    async def awaited():
        assert await named.all_gather(rank) == list(range(size))
        await named.send(rank, ahead, tag=5)
        assert await named.recv(behind % size, tag=5) == behind % size

    def calls():
        asyncobj.all_gather_object(out, torch.tensor(rank))
        assert out == list(range(size))
        assert named.scatter(list(range(size)), root=1).wait() == rank
        in_flight = [named.all_reduce(rank), Channel().barrier()]
        assert [future.wait() for future in in_flight] == [sum(range(size)), None]
        asyncobj.send_object_list([rank], ahead)
        assert asyncobj.recv_object_list([None], behind % size) == behind % size
        asyncio.run(awaited())

    if beside == "a receive":
        ignore(named.recv_any())
    logging.getLogger("asyncobj").setLevel(logging.DEBUG if beside == "the log" else 0)
    calls()
    with torch.profiler.profile() if beside == "the profiler" else contextlib.nullcontext():
        on_this_thread = spin_without_limit_and_count_loads()
        for _ in range(30):
            calls()
    # The I/O thread ends a few, when it happens to come first.
    assert on_this_thread.count(True) > 0.6 * len(on_this_thread) > 100


@on_ranks(3, fresh=True, machines="0")
def test_a_call_that_the_others_finish_before_they_leave_cannot_fail(rank, size):
    """Rank 0 is held up at one line after another of its wait, until the others have gone."""

    def hold_up():
        until(f"closed {number} 1"), until(f"closed {number} 2")

    for number, at_line in each_line(rank, hold_up):
        warm_up(size)
        future = Channel().all_gather(rank)
        with at_line:
            assert future.wait() == [0, 1, 2], at_line.where
        asyncobj.close()
        post(f"closed {number} {rank}")


@on_ranks(2, fresh=True, machines="0")
def test_a_rank_that_keeps_waiting_long_stops_spinning(rank, size):
    warm_up(size)
    spins = count_spins()
    for number in range(100):
        if rank == 1:
            time.sleep(0.01)
            Channel().send(number, 0)
        else:
            assert Channel().recv(1).wait() == number
    assert len(spins) < 30


@on_ranks(2, 5, machines="0")
def test_blocking_asynchronous_large_and_late_calls_pair(rank, size):
    shared, own, futures = random.Random(0), random.Random(rank + 1), []
    for step in range(400):
        root, name = shared.randrange(size), shared.choice(["all", "gather", "broadcast"])
        objs = [(step, src, bytes(shared.choices([1, 200_000], [60, 1])[0])) for src in range(size)]
        options = {"async_op": own.random() < 0.2}
        if own.random() < 0.03:
            time.sleep(0.003)
        out = [None] * size
        if name == "all":
            future, expected = asyncobj.all_gather_object(out, objs[rank], **options), objs
        elif name == "gather":
            out, expected = (out, objs) if rank == root else (None, None)
            future = asyncobj.gather_object(objs[rank], out, root, **options)
        else:
            out, expected = [objs[rank]], [objs[root]]
            future = asyncobj.broadcast_object_list(out, root, **options)
        if future and own.random() < 0.7:
            future.wait()
        futures += [(future, expected)] if future else []
        assert future or out == expected
    assert all(future.wait() == expected for future, expected in futures)


@on_ranks(3, fresh=True, machines="0")
def test_turns_stay_paired_however_often_threads_switch(rank, size):
    sys.setswitchinterval(1e-6)
    own, steps = random.Random(rank), range(1500)

    def other_channel():
        for step in steps[::20]:
            assert Channel(name="other").all_gather(step).wait(60) == [step] * size
            time.sleep(0.005)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        other = pool.submit(other_channel)
        for step in steps:
            out, is_async = [None] * size, own.random() < 0.7
            future = asyncobj.all_gather_object(out, (step, rank), async_op=is_async, timeout=60)
            sum(range(own.randrange(2000)))
            assert (future.wait() if future else out) == [(step, src) for src in range(size)]
        other.result()


@on_ranks(3, machines="0")
def test_a_deadline_names_the_late_rank_and_the_call_keeps_its_turn(rank, size):
    warm_up(size)
    out = [None] * size
    if rank == 2:
        until("expired 0"), until("expired 1")
        asyncobj.all_gather_object(out, rank)
        assert out == [0, 1, 2]
    else:
        with pytest.raises(DeadlineError) as caught:
            asyncobj.all_gather_object(out, rank, timeout=0.5)
        assert caught.value.ranks == [2]
        post(f"expired {rank}")
    for step in range(5):
        asyncobj.all_gather_object(out, step)
        assert out == [step] * size


@on_ranks(3, machines="0")
def test_a_mismatch_is_reported(rank, size):
    warm_up(size)
    for _ in range(2):
        with pytest.raises(MismatchError) as caught:
            asyncobj.broadcast_object_list([0], src=int(rank == 2))
        assert caught.value.ranks == [2]
    dist.barrier()


@on_ranks(3, fresh=True, machines="0")
def test_a_death_is_reported_and_what_was_sent_before_it_arrives(rank, size):
    warm_up(size)
    out = [None]
    for number in range(3):
        if rank == 1:
            asyncobj.send_object_list([number], 0)
        elif rank == 0 and number < 2:
            asyncobj.recv_object_list(out, 1)
        dist.barrier()
    if rank == 1:
        die()
    with pytest.raises(PeerLostError) as caught:
        asyncobj.all_gather_object([None] * size, 0)
    assert caught.value.ranks == [1]
    assert rank or (Channel().recv(1).wait(), out) == ([2], [1])


def memory_files():
    files = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return [path.stat() for path in files if "memfd:" in os.readlink(path)]


def bytes_in_memory_files():
    return sum(file.st_blocks * 512 for file in memory_files())


@on_ranks(3, fresh=True, machines="0")
def test_a_rank_has_one_log_for_all_readers_and_frees_what_they_have_read(rank, size):
    warm_up(size)
    for _ in range(200):
        Channel().all_gather(bytes(100_000)).wait()
    assert [file.st_size > 2 * 10**7 for file in memory_files() if file.st_size] == [True] * size
    eventually(lambda: bytes_in_memory_files() < 2**21)


@on_ranks(2, fresh=True, machines="0")
def test_a_stopped_reader_does_not_make_a_log_grow(rank, size):
    channel, count = Channel(timeout=60), 2000
    warm_up(size)
    pids = channel.all_gather(os.getpid()).wait()
    if rank == 1:
        assert [channel.recv(0).wait()[0] for _ in range(count)] == list(range(count))
        return
    os.kill(pids[1], signal.SIGSTOP)
    try:
        sends = [channel.send((number, bytes(20_000)), 1) for number in range(count)]
        assert bytes_in_memory_files() < 2**22
    finally:
        os.kill(pids[1], signal.SIGCONT)
    torch.futures.wait_all(sends)


@on_ranks(3, fresh=True, machines="0")
def test_a_rank_with_a_limit_on_file_sizes_does_without_a_log(rank, size):
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, resource.RLIM_INFINITY))
    for step in range(30):
        assert Channel().all_gather(bytes([step]) * 100_000).wait() == [bytes([step]) * 100_000] * 3


@on_ranks(2, machines="0")
def test_a_call_needs_no_python_frame_of_the_programs(rank, size):
    """The thread begins in the call itself, as a function that `atexit` runs does."""
    out = [None] * size
    _thread.start_new_thread(asyncobj.all_gather_object, (out, rank))
    eventually(lambda: out == [0, 1])


@on_ranks(2, machines="0")
def test_two_threads_may_block_on_one_channel(rank, size):
    warm_up(size)
    results = []

    def gather():
        for _ in range(300):
            asyncobj.all_gather_object(out := [None] * size, torch.tensor(rank).item(), timeout=20)
            results.append(out)

    threads = [threading.Thread(target=gather) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [[0, 1]] * 600
    eventually(lambda: not Channel().pending())


@pytest.mark.parametrize("form", ["collective", "message"])
@on_ranks(2, fresh=True, machines="0")
def test_a_signal_handler_may_make_calls_at_any_line_of_a_blocking_one(rank, size, form):
    inner, heard = Channel(name="handler"), []

    def handler():
        inner.send("from the handler", rank)
        heard.append(inner.recv(rank).wait(20))

    for number, at_line in each_line(rank, handler):
        out = [None] * size
        for context in (contextlib.nullcontext(), at_line):
            with context:
                if form == "collective":
                    asyncobj.all_gather_object(out, (number, rank))
                else:
                    asyncobj.send_object_list([(number, 0), (number, 1)], 1 - rank)
                    asyncobj.recv_object_list(out, 1 - rank)
            assert out == [(number, 0), (number, 1)], at_line.where
        assert not at_line.where or heard.pop() == "from the handler"


@pytest.mark.parametrize("make", [int, torch.tensor])
@on_ranks(2, fresh=True, machines="0")
def test_a_wait_that_is_interrupted_at_any_line_harms_nothing(rank, size, make):
    for number, at_line in each_line(rank, raising(KeyboardInterrupt)):
        warm_up(size)
        future = Channel().all_gather(make(number + rank))
        chained = future.then(lambda _: "called")
        with contextlib.suppress(KeyboardInterrupt), at_line:
            future.wait()
        # This reads through torch, so the call has to end with no further help from this thread.
        assert torch.futures.wait_all([future]) == [[number, number + 1]], at_line.where
        assert chained.wait(20) == "called" and not Channel().pending(), at_line.where


@on_ranks(2, fresh=True, machines="0")
def test_an_interrupted_wait_leaves_a_failure_for_other_readers(rank, size):
    for _, at_line in each_line(rank, raising(KeyboardInterrupt)):
        future = Channel().all_gather(Unloadable())
        with contextlib.suppress(KeyboardInterrupt, KeyError), at_line:
            future.wait()
        with pytest.raises(KeyError):
            torch.futures.wait_all([future])


@pytest.mark.parametrize(
    ("awaited", "kind"),
    [
        ("the same call", list),
        ("the same call", deque),
        ("its callback", list),
        ("the next call", list),
    ],
)
@on_ranks(2, fresh=True, machines="0")
def test_a_signal_handler_may_wait_at_any_line_of_a_wait(rank, size, awaited, kind):
    out, futures = kind([None] * size), []

    def handler():
        if awaited == "the next call":
            futures.append(Channel().all_gather(-rank))
        futures[-1].wait(20)
        if awaited != "the next call":
            out[0] = "reused"

    for number, at_line in each_line(rank, handler):
        warm_up(size)
        futures[:] = [asyncobj.all_gather_object(out, (number, rank), async_op=True)]
        if awaited == "its callback":
            futures.append(futures[0].then(lambda _: None))
        with at_line:
            futures[0].wait(20)
        is_reused = at_line.where and awaited != "the next call"
        assert list(out) == ["reused" if is_reused else (number, 0), (number, 1)], at_line.where
        if awaited == "the next call":
            following = futures[1] if at_line.where else Channel().all_gather(-rank)
            assert following.wait(20) == [0, -1], at_line.where
