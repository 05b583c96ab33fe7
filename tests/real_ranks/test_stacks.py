"""Where a late rank is: in a DeadlineError, in the warning, and from Channel.stacks."""

import ctypes
import logging
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from asyncobj import AsyncObjError, Channel, DeadlineError, PeerLostError
from tests.support.private import deadlines
from tests.support.ranks import die, eventually, is_posted, on_ranks, post, until


def sleeps(is_freed):
    while not is_freed.locked():
        time.sleep(0.2)


def spins(is_freed):
    while not is_freed.locked():
        pass


def waits_for_a_lock(is_freed):
    with ThreadPoolExecutor() as pool:
        pool.submit(sleeps, is_freed).result()


def is_in_torch(is_freed):
    dist.all_reduce(torch.ones(1))


def is_stopped(is_freed):
    os.kill(os.getpid(), signal.SIGSTOP)


def holds_the_gil(is_freed):
    ctypes.PyDLL(None).pause()  # A signal ends this.


@pytest.mark.parametrize(
    "stuck", [sleeps, spins, waits_for_a_lock, is_in_torch, is_stopped, holds_the_gil]
)
@on_ranks(3, fresh=True)
def test_a_deadline_shows_where_the_late_rank_is(rank, size, stuck):
    channel, is_freed, secret = Channel(), threading.Lock(), "the value of a " + "variable"
    pid = channel.broadcast(os.getpid(), 1).wait()
    signal.signal(signal.SIGUSR1, lambda *_: is_freed.acquire(blocking=False))
    if rank == 1:
        post("going")
        return stuck(is_freed)
    until("going")
    with pytest.raises(DeadlineError) as caught:
        channel.barrier(timeout=1).wait()
    text, stack = str(caught.value), channel.stacks([1], timeout=1).wait()[1]
    channel.send(None, 2 - rank), channel.recv(2 - rank).wait()
    os.kill(pid, signal.SIGCONT)
    dist.all_reduce(torch.ones(1)) if stuck is is_in_torch else os.kill(pid, signal.SIGUSR1)
    assert caught.value.ranks == [1] and "GLOO_SOCKET_IFNAME" not in text and secret not in text
    if stuck in (is_stopped, holds_the_gil):
        assert "rank 1: no answer; stopped, or holding the GIL" in text and stack is None
    else:
        place = rf'File "{re.escape(__file__)}", line \d+, in {stuck.__name__}'
        assert re.search(place, text) and re.search(place, stack), text
        assert len(text.splitlines()) <= 7 and secret not in stack


@pytest.mark.parametrize("call", ["barrier", "recv"])
@on_ranks(3, fresh=True)
def test_a_rank_that_has_never_called_the_library(rank, size, call):
    if rank == 1:
        return until("gave up 0"), until("gave up 2")
    Channel().send(None, 2 - rank), Channel().recv(2 - rank).wait()
    with pytest.raises(DeadlineError, match=r"rank 1: has never used asyncobj.*unpatched"):
        (Channel().recv(1, timeout=1) if call == "recv" else Channel().barrier(timeout=1)).wait()
    assert Channel().stacks([1], timeout=0.1).wait() == {1: None}
    post(f"gave up {rank}")


@on_ranks(2, fresh=True)
def test_the_warning_shows_it_too(rank, size):
    Channel().barrier().wait()
    if rank == 1:
        until("warned")
    deadlines.WARN_AFTER = 0.2
    logging.getLogger("asyncobj").addHandler(handler := logging.Handler())
    handler.emit = lambda record: post("warned", record.getMessage())
    future = Channel().barrier()
    eventually(lambda: is_posted("warned"))
    assert re.search(r"(?s)has waited.*rank 1, in the main thread.*, in until", until("warned"))
    future.wait()


@on_ranks(2)
def test_the_deadline_of_a_collector_and_of_a_map_show_it_too(rank, size):
    Channel().barrier().wait()
    collector = Channel().collector(timeout=None if rank else 0.3)
    if rank == 0:
        with pytest.raises(DeadlineError, match="rank 1, in the main thread"):
            next(collector)
        post("gave up")
    until("gave up")
    collector.close().wait()
    fn = (lambda _: until("gave up again")) if rank else None
    with pytest.raises(AsyncObjError, match=r"(?s)rank 1, in the main thread.*in until"):
        list(Channel().imap(fn, [0], timeout=None if rank else 0.5))
    post("gave up again")


@on_ranks(3, fresh=True)
def test_stacks_from_a_thread_with_pending_calls_and_a_lost_rank(rank, size):
    channel = Channel()
    channel.barrier().wait()
    if rank == 2:
        until("asked")
        die()
    if rank == 1:
        threading.Thread(target=time.sleep, args=(60,), name="loader", daemon=True).start()
        received = channel.recv(0, tag=3)
        post("receiving")
        return received.wait()
    until("receiving")
    with ThreadPoolExecutor() as thread:
        stacks = thread.submit(lambda: channel.stacks().wait()).result()
    assert list(stacks) == [0, 1, 2] and "asyncobj-" not in "".join(stacks.values())
    assert re.search(r"(?s)^Thread MainThread.*Thread loader.*Pending calls:\n  recv at", stacks[1])
    assert stacks[2].endswith("Pending calls: none\n")
    post("asked")
    with pytest.raises(PeerLostError):
        channel.recv(2).wait()
    assert channel.stacks([2], timeout=3600).wait() == {2: None}
    with pytest.raises(DeadlineError, match=r"waiting for rank 1\. Lost.*rank 2") as caught:
        channel.recv_any(timeout=0.01).wait()
    assert caught.value.ranks == [1]
    channel.send(None, 1, tag=3).wait()


@on_ranks(2)
def test_what_a_timeout_says_of_the_call(rank, size):
    channel = Channel()
    if rank == 1:
        channel.send(None, 0, tag=8).wait()
    channel.barrier().wait()
    if rank == 1:
        return until("gave up")
    with pytest.raises(DeadlineError, match=r"with tag 7.*waiting: tag 8 from rank 1"):
        channel.recv(1, tag=7, timeout=0.01).wait()
    with pytest.raises(DeadlineError, match=r"call still stands.*A retry is a new call"):
        channel.broadcast(None, 1, timeout=0.01).wait()
    post("gave up")


@on_ranks(1)
def test_wrong_arguments(rank, size):
    with pytest.raises(ValueError, match="ranks"):
        Channel().stacks([1])
    for name in ("stacks", "shrink"):
        with pytest.raises(ValueError, match=rf'transport="group".*{name}'):
            getattr(Channel(transport="group"), name)()
