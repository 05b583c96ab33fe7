"""A pair's private Gloo connection is made again after a failure, and never holds up an exit."""

import contextlib
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, PeerLostError
from tests.support.descriptors import no_free_descriptors
from tests.support.failing import fail_once
from tests.support.private import (
    carriers,
    gloo,
    gloo_carrier,
    memory,
    pretend_tls,
    shared_file_count,
    torch_private,
    wait_for_io_thread,
)
from tests.support.ranks import eventually, is_posted, on_ranks, post

PAYLOAD = bytes(range(256)) * 12_000


def record_calls(owner, name):
    """Return a list that gets the arguments of each later call."""
    calls, real = [], getattr(owner, name)
    setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


def exchange(channel):
    """Send a payload each way, and return whether Gloo has brought all of both."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(carriers.LinkCarrier, "send", carriers.LinkCarrier.send)
        by_link = record_calls(carriers.LinkCarrier, "send")
        assert channel.all_gather(PAYLOAD).wait() == [PAYLOAD] * 2
    return not any(channel.all_gather(bool(by_link)).wait())


@pytest.mark.parametrize("has_device", [False, True])
@pytest.mark.parametrize("short", [0, 1])
@on_ranks(2, fresh=True, machines="01")
def test_gloo_is_used_after_a_shortage_during_the_first_connection(rank, size, short, has_device):
    """With a device from another group, one of the two ranks has to accept while it is short."""
    if has_device:
        other = dist.new_group()
        assert exchange(Channel(other))
        eventually(lambda: not shared_file_count())  # Sending from one would wait for descriptors.
    channel = Channel(timeout=20, copy=False)
    channel.barrier().wait()
    with no_free_descriptors() if rank == short else contextlib.nullcontext():
        channel.barrier().wait()
        assert not exchange(channel)
    eventually(lambda: exchange(channel))


@pytest.mark.parametrize("short", [0, 1])
@on_ranks(2, fresh=True, machines="01")
def test_an_encrypted_connection_waits_out_a_shortage(rank, size, short):
    pretend_tls()
    gloo_carrier._HOPELESS_AFTER = 0
    real, shortage = gloo_carrier.GlooCarrier.__init__, contextlib.ExitStack()

    def begin_while_short(*args):
        shortage.enter_context(no_free_descriptors())
        threading.Timer(0.3, shortage.close).start()
        real(*args)

    if rank == short:
        gloo_carrier.GlooCarrier.__init__ = begin_while_short
    assert exchange(Channel(timeout=20))


@pytest.mark.parametrize("is_encrypted", [False, True])
@pytest.mark.parametrize("step", ["device", "connect", "post", "wait"])
@pytest.mark.parametrize("failing", [0, 1])
@on_ranks(2, fresh=True, machines="01")
def test_a_step_that_fails_once(rank, size, failing, step, is_encrypted):
    if is_encrypted:
        pretend_tls()
    channel = Channel(timeout=20)
    error = RuntimeError("Resource temporarily unavailable")
    if step in ("post", "wait"):
        posts = record_calls(gloo_carrier, "_post")
        assert exchange(channel)
    if rank == failing and step == "post":
        fail_once(gloo_carrier, "_post", MemoryError())
    elif rank == failing and step == "wait":
        gloo.disconnect(posts[0][0].backend, [1 - rank])
    elif rank == failing:
        fail_once(torch_private, "gloo_device" if step == "device" else "gloo_pair", error)
    dist.barrier()
    assert exchange(channel) == is_encrypted
    eventually(lambda: exchange(channel))


@pytest.mark.parametrize("failing", [0, 1])
@on_ranks(2, fresh=True, machines="01")
def test_encrypted_messages_keep_their_order_when_a_connection_fails(rank, size, failing):
    """The first message fails only once the I/O thread has had many later ones, one at a time."""
    pretend_tls()
    channel, real = Channel(timeout=20), gloo_carrier._post

    def fail_late(*_):
        gloo_carrier._post = real
        eventually(partial(is_posted, "all are sent"))
        raise MemoryError

    channel.barrier().wait()
    dist.barrier()
    if rank == failing:
        gloo_carrier._post = fail_late
    dist.barrier()
    if rank == 0:
        sends = []
        for number in range(20):
            sends.append(channel.send(number, 1))
            wait_for_io_thread()
        post("all are sent")
        torch.futures.wait_all(sends)
    else:
        assert [channel.recv(0).wait() for _ in range(20)] == list(range(20))
    dist.barrier()


@on_ranks(2, fresh=True, machines="01")
def test_encrypted_frames_that_find_no_memory_are_not_skipped(rank, size):
    pretend_tls()
    channel = Channel(timeout=5)
    channel.barrier().wait()
    dist.barrier()
    if rank == 1:
        fail_once(memory, "allocate", MemoryError())
    dist.barrier()
    with pytest.raises(PeerLostError, match="memory" if rank else None):
        (channel.recv(0) if rank else channel.send("the first", 1)).wait()
    dist.barrier()


@on_ranks(2, fresh=True, machines="01")
def test_a_pair_that_can_never_connect_tries_ever_less_often(rank, size):
    attempts = []

    def refuse(_):
        attempts.append(time.monotonic())
        raise RuntimeError("this way is out of order")

    if rank == 0:
        torch_private.gloo_device = refuse
    channel = Channel(timeout=20)
    while channel.broadcast(len(attempts)).wait() < 6:
        channel.broadcast(PAYLOAD).wait()
    assert rank or attempts[5] - attempts[0] > 1.5  # The pauses are at least 0.1, 0.1, 0.2, ...


@on_ranks(2, fresh=True, machines="01")
def test_payloads_do_not_wait_for_a_later_attempt(rank, size):
    channel, may_connect, real = Channel(timeout=20), threading.Event(), torch_private.gloo_pair
    torch_private.gloo_pair = lambda *args: may_connect.wait() and real(*args)
    attempts = record_calls(torch_private, "gloo_pair")
    fail_once(torch_private, "gloo_device", RuntimeError("this way is out of order"))
    while not all(channel.all_gather(bool(attempts)).wait()):
        assert not exchange(channel)
    assert not exchange(channel)
    may_connect.set()
    eventually(lambda: exchange(channel))


@on_ranks(2, fresh=True, machines="01")
def test_closing_while_gloo_waits_for_a_peer_leaves_no_worker(rank, size):
    """Gloo chooses by address which end waits for the other. So each rank stops in turn."""

    class Stopping(dist.Store):
        """It gives its own address, and goes no further once it has the other end's."""

        def __init__(self, store):
            super().__init__()
            self.set, self.real_wait = store.set, store.wait

        def wait(self, keys, timeout=None):
            self.real_wait(keys)
            if keys[0].endswith(str(1 - rank)):
                post(f"stopped {rank}")
                threading.Event().wait()

        def get(self, key):
            return b""

    def stop_halfway(store, *args):
        return real(Stopping(store), *args)

    real, device = torch_private.gloo_pair, torch_private.gloo_device("127.0.0.1")
    torch_private.gloo_device = lambda _: device
    for stopping in range(size):
        torch_private.gloo_pair = stop_halfway if rank == stopping else real
        broadcasting = Channel(timeout=20).broadcast(PAYLOAD)
        eventually(partial(is_posted, f"stopped {stopping}"))
        asyncobj.close(timeout=0)
        assert broadcasting.exception(20)
        eventually(lambda: "asyncobj-worker" not in [t.name for t in threading.enumerate()], 5)
        dist.barrier()
