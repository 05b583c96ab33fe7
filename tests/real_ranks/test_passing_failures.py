"""A shortage of descriptors, memory or threads, or a store's error, must leave nothing broken."""

import asyncio
import contextlib
import errno
import os
import socket
import threading
import time
from functools import partial

import pytest
import torch.distributed as dist

import asyncobj
from asyncobj import AsyncObjError, Channel, ClosedError, DeadlineError, PeerLostError
from tests.support.descriptors import no_free_descriptors
from tests.support.failing import fail_briefly, fail_once
from tests.support.private import (
    Peer,
    addresses,
    carriers,
    directory,
    fail_store_jobs,
    memory,
    own_endpoint,
    service_task_set,
    socket_to,
    system,
    wire,
    workers,
)
from tests.support.processes import free_port, run_processes
from tests.support.ranks import eventually, on_ranks, post, until


def run_out_of_threads():
    return fail_briefly(threading.Thread, "start", RuntimeError("can't start new thread"))


def shrinks_while_short(rank, size, address):
    dist.init_process_group("gloo", address, rank=rank, world_size=size)
    channel = Channel(timeout=20)
    channel.barrier().wait()
    for _ in range(2):  # The second time, the store's client has yet to be made.
        dist.barrier()
        with no_free_descriptors():
            shrinking = channel.shrink()
            time.sleep(0.3)
        channel = shrinking.wait()
        assert channel.all_gather(rank).wait() == [0, 1]
    dist.barrier()


@pytest.mark.parametrize("store", ["file", "tcp"])
def test_shrink_outlasts_a_shortage(store, tmp_path):
    address = f"file://{tmp_path}/store" if store == "file" else f"tcp://127.0.0.1:{free_port()}"
    assert run_processes(2, shrinks_while_short, address) == [0, 0]


@on_ranks(2, fresh=True)
def test_shrink_and_stacks_as_first_calls_time_out_and_work_afterwards(rank, size):
    Channel(dist.new_group()).barrier().wait()
    channel = Channel(timeout=20)
    with no_free_descriptors():
        for future in (channel.stacks(timeout=0.1), channel.shrink(timeout=0.1)):
            with pytest.raises(DeadlineError, match="no free file descriptor"):
                future.wait()
    assert channel.shrink().wait().all_gather(rank).wait() == [0, 1]
    assert all(channel.stacks().wait().values())
    dist.barrier()


@pytest.mark.parametrize("root", [0, 1])
@on_ranks(2, fresh=True)
def test_a_latest_that_is_opened_during_a_shortage(rank, size, root):
    Channel(dist.new_group()).barrier().wait()
    channel = Channel(timeout=20)
    if rank == 0:
        with no_free_descriptors():
            weights = channel.latest(root)
            time.sleep(0.3)
    else:
        weights = channel.latest(root)
    if rank == root:
        weights.publish("weights")
    assert weights.get().wait() == (1, "weights")
    dist.barrier()


@on_ranks(2, fresh=True)
def test_closing_a_group_that_could_never_connect_ends_its_tasks(rank, size):
    other = dist.new_group()
    Channel(other).barrier().wait()
    with no_free_descriptors():
        weights = Channel().latest()
        getting = weights.get()
        tasks = service_task_set()
        eventually(lambda: len(tasks) == 2)
        asyncobj.close(other, timeout=0)
        asyncobj.close(timeout=0)
    assert isinstance(getting.exception(20), ClosedError)
    assert not tasks
    dist.barrier()


@on_ranks(2, fresh=True, machines="0")
def test_two_ranks_that_cannot_dial_for_a_while_do_not_give_each_other_up(rank, size):
    channel, real = Channel(timeout=20), socket.socket
    channel.stacks([rank]).wait()

    class Short(real):
        def __init__(self, *args, **options):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    # A client of the store needs a socket too, so each rank first makes its own.
    eventually(lambda: dist.group.WORLD.get_group_store().check(["asyncobj/0", "asyncobj/1"]))
    socket.socket = Short
    gathering = channel.all_gather(rank)
    time.sleep(1.5)  # This is longer than a dial that seems hopeless goes on.
    socket.socket = real
    assert gathering.wait() == [0, 1] and own_endpoint().unreachable == []
    assert socket_to(1 - rank).family == socket.AF_UNIX


@pytest.mark.parametrize("short", [0, 1])
@on_ranks(2, fresh=True, machines="0")
def test_shared_files_are_used_again_after_a_shortage(rank, size, short):
    channel, by_link, receive = Channel(timeout=20), [], carriers.LinkCarrier.receive
    carriers.LinkCarrier.receive = lambda *args: by_link.append(None) or receive(*args)

    def goes_by_link():
        by_link.clear()
        assert channel.broadcast(bytes(10**6)).wait() == bytes(10**6)
        return any(channel.all_gather(bool(by_link)).wait())

    channel.barrier().wait()
    channel.barrier().wait()
    with no_free_descriptors() if rank == short else contextlib.nullcontext():
        channel.barrier().wait()
        assert goes_by_link()
    eventually(lambda: not goes_by_link())


@on_ranks(2, fresh=True, machines="01")
def test_a_payload_whose_file_cannot_be_mapped_for_a_while(rank, size):
    """A file that is kept for reuse needs no new descriptor, but mapping it does."""
    channel = Channel(timeout=20)
    channel.broadcast(bytes(10**6)).wait()
    channel.barrier().wait()
    with no_free_descriptors() if rank == 0 else contextlib.nullcontext():
        broadcasting = channel.broadcast(b"x" * 10**6)
        time.sleep(0.3)
    assert broadcasting.wait() == b"x" * 10**6


@pytest.mark.parametrize("is_name_found", [True, False])
def test_a_shortage_does_not_choose_loopback(monkeypatch, tmp_path, is_name_found):
    found = socket.getaddrinfo("127.0.0.1", 1, type=socket.SOCK_DGRAM)

    def look_up(*_, **__):
        if not is_name_found:  # So ends a process's first lookup if it can open no file.
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return found

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    store = dist.FileStore(str(tmp_path / "store"))
    with pytest.raises(OSError, match="Too many open files"), no_free_descriptors():
        addresses.choose_host(store)


@pytest.mark.parametrize("job", ["read", "append"])
@on_ranks(1, fresh=True)
async def test_a_failure_of_the_store_is_not_hidden_by_the_next_job(rank, size, job):
    store = dist.HashStore()
    keys = directory.Directory(store, rank, size)
    fail_store_jobs(1)
    failing = asyncio.create_task(keys.read([0]) if job == "read" else keys.append("a", "b", []))
    await asyncio.sleep(0)
    keys.publish(addresses.Endpoint("nonce"))
    eventually(lambda: store.check(["asyncobj/0"]) and not keys.error)  # This blocks the task.
    with pytest.raises(OSError, match="out of order for now"):
        await failing


@on_ranks(2, fresh=True)
def test_a_store_that_fails_once_fails_one_shrink(rank, size):
    channel = Channel(timeout=20)
    channel.barrier().wait()
    dist.barrier()
    if rank == 0:
        failures = fail_store_jobs(1000)
        with pytest.raises(AsyncObjError, match=r"needs the group's store.*for now"):
            channel.shrink().wait()
        failures.clear()
        post("failed")
    until("failed")
    assert channel.shrink().wait().all_gather(rank).wait() == [0, 1]


@on_ranks(2, fresh=True)
def test_a_store_that_fails_briefly_loses_no_late_rank(rank, size):
    if rank == 0:
        failures = fail_store_jobs(3)
        gathering = Channel(timeout=20).all_gather(rank)
        eventually(lambda: not failures)
        time.sleep(1.5)  # This is longer than a dial that seems hopeless goes on.
        assert dist.group.WORLD.get_group_store().check(["asyncobj/0"])
        post("recovered")
    else:
        until("recovered")
        gathering = Channel(timeout=20).all_gather(rank)
    assert gathering.wait() == [0, 1]


@pytest.mark.parametrize("name", ["send", "receive_local"])
@on_ranks(2, fresh=True, machines="0")
def test_a_link_outlasts_a_shortage_of_the_kernels_memory(rank, size, name):
    channel = Channel(timeout=10)
    channel.barrier().wait()
    failures = fail_briefly(system, name, OSError(errno.ENOBUFS, os.strerror(errno.ENOBUFS)))
    assert channel.all_gather(bytes(10**6)).wait() == [bytes(10**6)] * 2 and failures
    dist.barrier()


@pytest.mark.parametrize("step", ["pack", "catch_up"])
@on_ranks(2, fresh=True, machines="01")
def test_a_link_that_has_dropped_a_frame_for_want_of_memory_ends(rank, size, step):
    """If it went on, the receiver would wait for ever for a message that had been sent."""
    channel = Channel(timeout=10)
    channel.send("links the two", 1 - rank)
    channel.recv(1 - rank).wait()
    channel.barrier().wait()
    dist.barrier()
    failing_rank, owner = (0, wire) if step == "pack" else (1, Peer)
    if rank == failing_rank:
        fail_once(owner, step, MemoryError())
    dist.barrier()
    with pytest.raises(PeerLostError, match="no memory" if rank == failing_rank else None):
        (channel.send("dropped", 1) if rank == 0 else channel.recv(0)).wait()
    dist.barrier()


@pytest.mark.parametrize("transport", ["host", "group"])
@pytest.mark.parametrize("has_workers", [False, True])
@on_ranks(2, fresh=True)
def test_a_first_call_outlasts_a_shortage_of_threads(rank, size, has_workers, transport):
    if has_workers:
        other = dist.new_group()
        Channel(other, transport="group").barrier().wait()
    if rank == 0:
        run_out_of_threads()
    assert Channel(transport=transport).all_gather(rank).wait(10) == [0, 1]


@on_ranks(1, fresh=True)
def test_a_job_that_finds_every_worker_blocked_gets_a_thread_after_a_shortage(rank, size):
    has_run = threading.Event()
    Channel().barrier().wait()
    failures = run_out_of_threads()
    for _ in range(threading.active_count()):
        workers.submit_blocking(partial(has_run.wait))
    workers.submit_blocking(has_run.set)
    assert has_run.wait(10) and failures


@on_ranks(2, fresh=True)
def test_a_message_of_the_group_that_finds_no_memory_spoils_no_later_one(rank, size):
    channel = Channel(transport="group", timeout=10)
    if rank == 0:
        for future in [channel.send(bytes(10**6), 1), channel.send("the next", 1)]:
            future.wait()
    else:
        fail_briefly(memory, "allocate", MemoryError())
        with pytest.raises(MemoryError):
            channel.recv(0).wait()
        assert channel.recv(0).wait() == "the next"
    dist.barrier()
