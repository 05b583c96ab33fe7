"""Wherever torch's own object calls work, these do. Where torch fails promptly, so do these."""

import asyncio
import datetime
import os
import socket
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, PeerLostError
from tests.support.processes import free_port, run_processes
from tests.support.ranks import die, eventually, on_ranks, post, until

MINUTE = datetime.timedelta(seconds=60)


def assert_gathers(rank, size, group=None):
    asyncobj.all_gather_object(out := [None] * size, (rank, torch.ones(200_000)), group)
    assert [entry[0] for entry in out] == list(range(size))


class FolderStore(dist.Store):
    """It has only the five methods that etcd's has."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def _path(self, key):
        return self.folder / key.encode().hex()

    def set(self, key, value):
        (draft := self.folder / f"draft {threading.get_native_id()}").write_bytes(value)
        draft.rename(self._path(key))

    def get(self, key):
        self.wait([key])
        return self._path(key).read_bytes()

    def add(self, key, amount):
        with self._path(key).open("ab") as file:
            file.write(bytes(amount))
            return file.tell()

    def wait(self, keys, timeout=None):
        eventually(lambda: self.check(keys))

    def check(self, keys):
        return all(self._path(key).exists() for key in keys)


def with_a_python_store(rank, size, folder):
    store = FolderStore(folder)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    assert_gathers(rank, size)
    assert Channel(name="only the host transport has names").all_gather(1).wait() == [1] * size


def with_the_bare_store_of_an_mpi_group(rank, size, folder):
    gloo = dist.ProcessGroupGloo(dist.FileStore(f"{folder}/store", size), rank, size, MINUTE)
    group = dist.ProcessGroup(dist.Store(), rank, size)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    assert_gathers(rank, size, group)
    with pytest.raises(ValueError, match="because this group has no store"):
        Channel(group).collector()


def init_again_on_the_same_file(rank, size, folder):
    for life in range(3):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        assert_gathers(rank, size)
        dist.destroy_process_group()
        # Torch too needs every rank to have let go of the file before any makes it anew.
        (folder / f"{life} {rank}").touch()
        eventually(lambda life=life: (folder / f"{life} {1 - rank}").exists())


@pytest.mark.parametrize(
    "program",
    [with_a_python_store, with_the_bare_store_of_an_mpi_group, init_again_on_the_same_file],
)
def test_two_ranks(program, tmp_path):
    assert run_processes(2, program, tmp_path) == [0, 0]


def with_the_fake_backend(rank, size):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    asyncobj.all_gather_object(out := [None] * 4, "mine")
    assert out == Channel().gather("mine").wait() == ["mine"] * 4
    asyncobj.broadcast_object_list(out, src=0)
    assert Channel().scatter(["a", "b", "c", "d"]).wait() == "a"
    output = torch.zeros(4, 2)
    assert asyncobj.all_gather_single(output, torch.ones(2), async_op=True).wait(20) is output

    async def wrapped():
        await asyncio.wait_for(asyncobj.aio.wrap(dist.all_reduce(output, async_op=True)), 20)

    asyncio.run(wrapped())


def with_ranks_as_threads(rank, size):
    from torch.testing._internal.distributed import multi_threaded_pg

    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    store, results = dist.HashStore(), {}

    def thread_rank(rank):
        dist.init_process_group("threaded", store=store, rank=rank, world_size=3)
        assert_gathers(rank, 3)
        results[rank] = Channel().broadcast(rank, 1).wait(20), Channel().gather(rank).wait(20)

    threads = [threading.Thread(target=thread_rank, args=(rank,)) for rank in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {0: (1, [0, 1, 2]), 1: (1, None), 2: (1, None)}


@pytest.mark.parametrize("program", [with_the_fake_backend, with_ranks_as_threads])
def test_one_process(program):
    assert run_processes(1, program) == [0]


def init_by_tcp(rank, size, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", MINUTE, size, rank)


def after_the_stores_host_has_left(rank, size, port):
    init_by_tcp(rank, size, port)
    group = dist.new_group([1, 2])
    host = Channel().broadcast(os.getpid()).wait()
    if rank:
        eventually(lambda: not psutil.pid_exists(host))
        time.sleep(1.5 * (rank - 1))  # Being late must not be mistaken for being lost.
        assert_gathers(rank - 1, 2, group)


def test_a_subgroups_first_call_needs_no_store():
    assert run_processes(3, after_the_stores_host_has_left, free_port()) == [0, 0, 0]


def assert_fails_soon(call, ranks, match=None):
    began = time.monotonic()
    with pytest.raises(PeerLostError, match=match) as caught:
        call().wait(20)
    assert caught.value.ranks == ranks and time.monotonic() - began < 5


def a_rank_leaves_before_the_first_call(rank, size, port, leaver):
    init_by_tcp(rank, size, port)
    dist.barrier()
    if rank != leaver:
        assert_fails_soon(lambda: Channel().all_gather(0), [leaver])


@pytest.mark.parametrize("leaver", [0, 1])
def test_gloo_tells_of_a_rank_that_left_before_the_first_call(leaver):
    assert run_processes(2, a_rank_leaves_before_the_first_call, free_port(), leaver) == [0, 0]


def the_stores_host_leaves_while_a_rank_connects(rank, size, port):
    init_by_tcp(rank, size, port)
    if rank == 0:
        return dist.barrier()
    connect = socket.create_connection

    def has_left():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    def connect_and_see_the_host_leave(*args):
        socket.create_connection = connect
        connection = connect(*args)
        dist.barrier()
        eventually(has_left)
        return connection

    socket.create_connection = connect_and_see_the_host_leave
    assert_fails_soon(lambda: Channel().all_gather(0), [0])


def test_a_store_that_goes_just_after_answering_holds_nobody_up():
    assert run_processes(2, the_stores_host_leaves_while_a_rank_connects, free_port()) == [0, 0]


@on_ranks(3, fresh=True)
def test_a_death_that_one_group_has_seen_is_known_to_the_others(rank, size):
    from tests.support.private import gloo

    gloo.has_hung_up = lambda *_: False  # This is how it is on any other backend.
    group = dist.new_group()
    Channel().barrier().wait()
    dist.barrier()
    if rank == 2:
        die()
    assert_fails_soon(Channel().barrier, [2])
    assert_fails_soon(Channel(group).barrier, [2])
    # Closing must neither make the errors slow nor shift the blame.
    post(f"seen {rank}"), until(f"seen {1 - rank}")
    asyncobj.close()
    assert_fails_soon(Channel().barrier, [2], match="new group of the survivors")
    post(f"done {rank}"), until(f"done {1 - rank}")


@on_ranks(2)
def test_a_rank_that_closed_is_not_said_to_have_died(rank, size):
    Channel().barrier().wait()
    if rank == 0:
        assert_fails_soon(lambda: Channel().recv(1), [1], match="has closed.*not died")
    asyncobj.close()


@on_ranks(2, fresh=True)
def test_a_garbled_key_is_named(rank, size):
    if rank == 0:
        dist.group.WORLD.get_group_store().set("asyncobj/1", "not a card")
        assert_fails_soon(Channel().barrier, [1], match="asyncobj/1 is garbled")
    dist.barrier()


@on_ranks(2, fresh=True)
def test_threads_and_ports_do_not_grow_with_the_number_of_groups(rank, size):
    def held():
        ports = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
        return len(ports), threading.active_count()

    groups = [dist.new_group() for _ in range(60)]
    before = held()
    for group in groups:
        assert Channel(group).all_gather(rank).wait() == [0, 1]
    eventually(lambda: held() == (before[0] + 1, before[1] + 4))
    dist.barrier()
