"""asyncobj.testing.run_ranks."""

import asyncio
import contextlib
import datetime
import gc
import math
import threading
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, DeadlineError, MismatchError, PeerLostError
from asyncobj.testing import run_ranks
from tests.support.ranks import eventually, on_ranks


def holdings():
    gc.collect()
    return psutil.Process().num_fds(), psutil.Process().num_threads()


@pytest.fixture(autouse=True)
def _leaves_no_rank_running():
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rank ")]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_each_rank_has_a_channel_on_which_everything_works(size, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")

    def program(channel):
        rank = channel.rank
        large = channel.all_gather(torch.full((200_000,), rank)).wait()
        channel.send(rank, (rank + 1) % size).wait()
        asyncobj.all_gather_single(tensor := torch.empty(size), torch.tensor(1.0 * rank), channel)
        asyncobj.broadcast_object_list(objects := [rank], src=size - 1, group=channel)
        assert [each[-1] for each in large] == tensor.tolist() == list(range(size))
        assert channel.map(abs, range(-9, 0), None).wait() == list(range(9, 0, -1))
        return rank, channel.size, objects[0], channel.recv_any().wait()[1]

    expected = [(rank, size, size - 1, (rank - 1) % size) for rank in range(size)]
    assert run_ranks(program, size) == expected and not dist.is_initialized()


async def test_an_async_def_gets_a_loop_of_its_own():
    async def program(channel):
        return await channel.all_reduce(1), asyncio.get_running_loop()

    totals, loops = zip(*run_ranks(program, 3), strict=True)
    assert totals == (3, 3, 3) and len({*loops, asyncio.get_running_loop()}) == 4
    assert run_ranks(lambda channel: program(channel))[0][0] == 2


def test_a_send_that_its_rank_never_waited_for_still_arrives():
    def program(channel):
        if channel.rank == 0:
            channel.send(bytes(10**6), 1)
        else:
            return len(channel.recv(0).wait())

    assert run_ranks(program) == [None, 10**6]


def test_a_rank_that_returns_early_is_lost_to_the_others_as_if_it_had_exited():
    def program(channel):
        if channel.rank != 0:
            with pytest.raises(PeerLostError):
                channel.barrier().wait()
            return channel.lost, channel.shrink().wait().all_reduce(1).wait()

    assert run_ranks(program, 3) == [None, ((0,), 2), ((0,), 2)]


WAITS = {
    "collective": lambda channel: channel.barrier().wait(),
    "any rank": lambda channel: channel.recv_any().wait(),
    "each other": lambda channel: channel.recv(1 - channel.rank).wait(),
    "later call": lambda channel: (channel.recv_any().exception(), channel.recv_any().wait()),
    "shrink": lambda channel: channel.shrink().wait().recv_any().wait(),
    "job": lambda channel: list(channel.imap(abs, range(9))),
    "tensors": lambda channel: asyncobj.all_gather_single(torch.ones(3), torch.ones(1), channel),
    "coroutine": lambda channel: asyncio.sleep(600),
}


@pytest.mark.parametrize("wait", WAITS)
def test_the_first_exception_ends_the_other_ranks_waits_and_is_raised(wait):
    failure = KeyError("why")

    def program(channel):
        if channel.rank == 2:
            raise failure
        return WAITS[wait](channel)

    with pytest.raises(KeyError) as caught:
        run_ranks(program, 3, timeout=None)
    assert caught.value is failure and failure.__notes__ == ["Raised on rank 2 of 3 in run_ranks."]


def test_an_exception_ends_the_waits_on_a_shrunk_channel_too():
    def program(channel):
        channel = channel.shrink().wait()
        channel.barrier().wait()
        assert channel.rank != 2
        channel.recv_any().wait()

    with pytest.raises(AssertionError):
        run_ranks(program, 3)


@pytest.mark.parametrize("error", [DeadlineError, KeyError])
def test_ranks_that_go_on_after_every_loss_are_ended_too(error):
    def program(channel):
        if error is KeyError and channel.rank == 2:
            raise KeyError
        while True:
            with contextlib.suppress(PeerLostError):
                while True:
                    channel.barrier().wait()
                    time.sleep(0.05)  # A rank that is between two calls has none to fail.
            channel = channel.shrink().wait()

    with pytest.raises(error) as caught:
        run_ranks(program, 3, timeout=0.5 if error is DeadlineError else None)
    assert "Still running" not in str(getattr(caught.value, "__notes__", ""))


def test_a_ranks_own_error_is_raised_though_the_others_remote_error_comes_first():
    has_raised = threading.Event()

    def program(channel):
        try:
            channel.all_gather(threading.Lock() if channel.rank else None).wait()
        except TypeError:
            has_raised.wait()
            eventually(lambda: channel.lost)
            raise
        finally:
            has_raised.set()

    with pytest.raises(TypeError, match="pickle") as caught:
        run_ranks(program)
    assert caught.value.__notes__ == ["Raised on rank 1 of 2 in run_ranks."]


def test_a_mismatch_and_pytests_own_failure_come_through():
    with pytest.raises(MismatchError):
        run_ranks(lambda channel: channel.gather(1, root=channel.rank).wait())
    with pytest.raises(pytest.fail.Exception, match="why"):
        run_ranks(lambda channel: pytest.fail("why"))


def test_past_the_timeout_it_shows_where_each_unfinished_rank_is():
    async def forget_to_send():
        await asyncio.sleep(600)

    def program(channel):
        if channel.rank == 1:
            channel.recv(2).wait()
        if channel.rank == 2:
            return forget_to_send()

    with pytest.raises(DeadlineError, match="after 1 s waiting for ranks 1, 2") as caught:
        run_ranks(program, 3, timeout=datetime.timedelta(seconds=1))
    _, first, second = str(caught.value).split("\nrank ")
    assert "channel.recv(2).wait()" in first and "Pending calls: recv at" in first
    assert "in forget_to_send" in second and caught.value.ranks == [1, 2]


@pytest.mark.parametrize("has_shrunk", [False, True])
def test_a_rank_that_cannot_be_ended_is_named_and_holds_nothing_up(has_shrunk):
    released, ready, threads = threading.Event(), threading.Barrier(2), []

    def program(channel):
        threads.append(threading.current_thread())
        if has_shrunk:
            channel = channel.shrink().wait()
        ready.wait()
        assert channel.rank == 1
        released.wait()
        channel.barrier().wait()  # This fails at once, however late it comes.

    with pytest.raises(AssertionError) as caught:
        run_ranks(program, timeout=math.inf)
    released.set()
    for thread in threads:
        thread.join(20)
    assert "rank 1" in caught.value.__notes__[1] and "released.wait()" in caught.value.__notes__[1]


@on_ranks(1, fresh=True)
def test_it_leaves_no_thread_and_no_descriptor(rank, size):
    def run_each_way():
        run_ranks(lambda channel: channel.all_gather(bytes(10**6)).wait(), 3)
        with pytest.raises(ZeroDivisionError):
            run_ranks(lambda channel: 1 / channel.rank and channel.recv_any().wait(), 3)
        with pytest.raises(DeadlineError):
            run_ranks(lambda channel: channel.recv_any().wait(), 3, timeout=0.05)

    before = holdings()
    for _ in range(3):
        run_each_way()
    eventually(lambda: holdings() == before)


@pytest.mark.parametrize("error", [DeadlineError, PeerLostError])
def test_a_failed_receive_does_not_keep_its_callers_variables(error):
    def receive(channel, tensor):
        try:
            channel.recv(1 if error is PeerLostError else 0, timeout=timeout).wait()
        except error:
            return weakref.ref(tensor)

    timeout = 0 if error is DeadlineError else None
    kept, _ = run_ranks(lambda channel: channel.rank or receive(channel, torch.ones(1)))
    gc.collect()
    assert kept() is None


@on_ranks(2)
def test_it_leaves_the_processs_own_group_alone(rank, size):
    received = Channel().recv(1 - rank)
    assert run_ranks(lambda channel: channel.all_reduce(1).wait(), 3) == [3, 3, 3]
    Channel().send(rank, 1 - rank).wait()
    assert received.wait() == 1 - rank


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"fn": None}, TypeError, "fn must be callable"),
        ({"size": 0}, ValueError, "size must be 1 or more"),
        ({"size": 2.0}, TypeError, "size must be an int"),
        ({"timeout": -1}, ValueError, "timeout must be 0 or more"),
    ],
)
def test_wrong_arguments_are_refused(arguments, error, text):
    with pytest.raises(error, match=text):
        run_ranks(**{"fn": print} | arguments)
