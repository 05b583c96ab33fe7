"""Exit, re-init, restart, fork, and what the library holds meanwhile."""

import asyncio
import contextlib
import gc
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel
from tests.support.hosts import LOCAL_ONLY
from tests.support.launch import run_program, torchrun
from tests.support.objects import Unloadable, Unpicklable
from tests.support.private import has_a_replaced_job, listener, on_io_loop, shared_file_count
from tests.support.ranks import context, die, eventually, on_ranks, post, until


@pytest.mark.parametrize(
    ("program", "codes"),
    [
        ("unmatched_receive", [0, 3]),
        ("right_after_a_send", [0, 0]),
        ("uncaught_while_connecting", [1, 0]),
        ("uncaught_wrong_argument", [0, 1]),
        ("uncaught_during_a_backend_send", [1, 0]),
        ("ctrl_c", [-signal.SIGINT, 0]),
        ("killed_root", [-signal.SIGKILL, 7]),
        ("destroy_and_init_again", [0, 0]),
        ("uncaught_while_workers_are_in_torch", [1, 1]),
        ("a_call_from_a_finalizer_at_shutdown", [0, 0]),
        ("under_gevent", [0, 0]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_programs_end_with_their_own_code_and_before_the_wait_at_exit(program, codes, tmp_path):
    actual, output = run_program(program, tmp_path)
    assert actual == codes and "terminate called" not in output, output


def test_an_exit_that_waits_says_what_for(tmp_path):
    codes, output = run_program("exit_with_a_call_pending", tmp_path)
    assert codes == [1, 0] and "exit is waiting up to 30 s for all_gather at" in output, output


@on_ranks(2, fresh=True)
def test_a_child_forked_before_the_first_call_does_not_speak_as_the_rank(rank, size):
    def child():
        for channel in (Channel(), Channel(group), Channel(transport="group")):
            with pytest.raises(RuntimeError, match="fork"):
                channel.all_gather("from the child")

    group = dist.new_group()
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(20)
    assert process.exitcode == 0 and Channel().all_gather(rank).wait() == [0, 1]


@pytest.mark.parametrize("seed", range(3))
@on_ranks(5)
def test_seeded_handshakes_and_closes(rank, size, seed):
    """In each life the ranks come, link and close in another order, with no barrier between."""
    shared, own = random.Random(seed), random.Random(seed * size + rank)
    for life in range(8):
        pairs = [shared.sample(range(size), 2) for _ in range(4)]
        obj = life, bytes(shared.choice([1, 10**6]))
        time.sleep(own.random() * 0.01)
        gathered = Channel().all_gather(obj)
        sends = [Channel().send(obj, dst) for src, dst in pairs if src == rank]
        receives = [Channel().recv(src) for src, dst in pairs if dst == rank]
        assert torch.futures.wait_all(receives) == [obj] * len(receives)
        time.sleep(own.random() * 0.01)
        asyncobj.close()
        assert [gathered.wait(), *torch.futures.wait_all(sends)] == [[obj] * size] + [None] * len(
            sends
        )


@on_ranks(2, fresh=True)
def test_a_connection_that_comes_as_the_listener_closes_is_no_error(rank, size):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger().addHandler(handler)
    leave = listener.Listener.leave

    async def leave_with_a_connection_waiting(self, nonce):
        with socket.create_connection((self.hosts[0], self.port)):
            await asyncio.sleep(0)  # The loop has now queued the accept, behind this task.
            await leave(self, nonce)

    listener.Listener.leave = leave_with_a_connection_waiting
    Channel().barrier().wait()
    asyncobj.close()
    assert not records


@on_ranks(1, fresh=True)
def test_an_error_in_asyncios_own_callbacks_fails_no_call(rank, size):
    received, raised = Channel().recv(0), threading.Event()
    on_io_loop(lambda: raised.set() or 1 / 0)
    assert raised.wait(20)
    Channel().send("unharmed", 0)
    assert received.wait(20) == "unharmed"


@pytest.mark.slow
def test_a_torchrun_restart_after_a_killed_worker(tmp_path):
    torchrun(2, "--max-restarts", "1", "-m", "tests.support.programs", "restart", FOLDER=tmp_path)
    assert (tmp_path / "restarted 0").exists() and (tmp_path / "restarted 1").exists()


@on_ranks(3, fresh=True)
def test_the_same_keys_serve_world_after_world(rank, size):
    store = dist.group.WORLD.get_group_store()
    dist.ProcessGroup.get_group_store = lambda _: store  # Gloo itself gets new keys each time
    channel, kept = Channel(), []
    for life in range(4):
        kept += [dist.group.WORLD] * (life % 2)  # as a DDP model would
        if life == 1:  # still dialling when the next world comes, whose rank 2 it must not meet
            stale = channel.recv(2) if rank == 0 else None
        else:
            future = channel.all_gather((life, rank))
        dist.destroy_process_group()
        if life == 2 and rank == 0:  # the old world stays replaced once its successor is gone too
            assert has_a_replaced_job()
        assert life == 1 or future.wait() == [(life, r) for r in range(size)]
        keys = dist.PrefixStore(str(life), store)
        dist.init_process_group("gloo", store=keys, rank=rank, world_size=size)
        dist.barrier()
    assert rank or not stale.done()


@on_ranks(2, fresh=True)
def test_a_destroyed_group_frees_its_threads_and_sockets(rank, size):
    group = dist.new_group()
    future = Channel(group).all_gather(torch.ones(10**6))
    dist.destroy_process_group(group)
    del group
    assert len(future.wait()) == 2
    eventually(lambda: "asyncobj-io" not in {t.name for t in threading.enumerate()})


class Numbers(torch.utils.data.Dataset):
    future = None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        for use in (Channel().barrier, self.future.wait):
            with pytest.raises(RuntimeError, match="fork"):
                use()
        return index


@on_ranks(2)
def test_forked_dataloader_workers_while_calls_are_pending(rank, size):
    channel, numbers = Channel(), Numbers()
    channel.barrier().wait()
    numbers.future = channel.recv(1 - rank)
    loader = torch.utils.data.DataLoader(numbers, num_workers=2, multiprocessing_context="fork")
    futures = [channel.all_gather(batch + rank) for _ in range(2) for batch in loader]
    assert torch.futures.wait_all(futures) == [[i, i + 1] for i in range(8)] * 2
    channel.send("still works", 1 - rank)
    assert numbers.future.wait() == "still works"


@on_ranks(2, fresh=True, machines="0")
def test_a_forked_child_sends_nothing_through_its_parents_collector_or_share(rank, size):
    channel = Channel(timeout=20)
    collector, shares = channel.collector(), [channel.share(range(4))]
    channel.barrier().wait()
    received = channel.recv(1 - rank)

    async def receive():
        await received

    def child():
        for use in (lambda: collector.put("the child's"), collector.close, shares[0].__next__):
            with pytest.raises(RuntimeError, match="fork"):
                use()
        with pytest.raises(RuntimeError, match="fork"):
            asyncio.run(receive())
        shares.clear()
        gc.collect()

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(20)
    assert process.exitcode == 0
    channel.barrier().wait()
    channel.send("the parent's", 1 - rank)
    collector.close().wait()
    assert received.wait() == "the parent's" and list(collector) == []
    assert sorted(channel.all_reduce([index for index, _ in shares[0]]).wait()) == [0, 1, 2, 3]


@on_ranks(2, fresh=True)
def test_a_forked_child_does_not_hide_its_parents_death(rank, size):
    Channel().barrier().wait()
    if rank == 1:
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(2.5,)).start()
        until("receiving")
        die()
    future = Channel().recv(1)
    post("receiving")
    with pytest.raises(asyncobj.PeerLostError):
        future.wait(2)


def send_and_leave(path, rank, results):
    os.environ.update(LOCAL_ONLY)
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    if rank == 0:
        Channel().send(torch.ones(10**7), 1)
    else:
        results.put(len(Channel().recv(0).wait(20)))


def test_a_multiprocessing_child_delivers_before_it_leaves(tmp_path):
    results = context.SimpleQueue()
    args = [(tmp_path / "store", rank, results) for rank in range(2)]
    processes = [context.Process(target=send_and_leave, args=a, daemon=True) for a in args]
    for process in processes:
        process.start()
    for process in processes:
        process.join(40)
    assert [process.exitcode for process in processes] == [0, 0]
    assert results.get() == 10**7


def library_cpu_seconds():
    threads = [t for t in threading.enumerate() if t.name.startswith("asyncobj")]
    return {t: time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in threads}


@on_ranks(2)
def test_an_idle_channel_uses_no_cpu(rank, size):
    channel = Channel()
    channel.all_gather(torch.ones(10**6)).wait()
    unmatched = channel.recv(1 - rank)

    def not_one_instruction_runs():
        with contextlib.suppress(OSError):  # a spare worker has just left
            before = library_cpu_seconds()
            time.sleep(0.5)
            return library_cpu_seconds() == before

    eventually(not_one_instruction_runs, limit=5)
    dist.barrier()
    channel.send(1, 1 - rank)
    assert unmatched.wait() == 1


def held():
    gc.collect()
    return len(os.listdir("/proc/self/fd")), threading.active_count()


@pytest.mark.slow
@on_ranks(2, fresh=True)
def test_50000_calls_leave_nothing_behind(rank, size):
    at_start = held()
    dist.barrier()
    channel = Channel()

    def make_calls(count):
        for _ in range(count // 200):
            futures = [channel.all_gather(rank) for _ in range(186)]
            futures += [channel.send(rank, 1 - rank, tag) for tag in range(4)]
            futures += [channel.recv(1 - rank, tag) for tag in range(4)]
            futures += [channel.gather(torch.ones(200_000)), channel.broadcast(torch.ones(2))]
            futures += [channel.all_gather(Unloadable()), channel.recv(1 - rank, 9, timeout=0)]
            futures += [channel.all_gather(Unpicklable() if rank else 0), channel.barrier()]
            for future in futures:
                with contextlib.suppress(Exception):
                    future.wait()
        eventually(lambda: threading.active_count() == at_start[1] + 4)
        eventually(lambda: not shared_file_count())
        sys._clear_type_cache()
        return held(), sys.getallocatedblocks(), resident_bytes()

    warm = make_calls(2000)
    after = make_calls(50_000)
    assert after[0] == warm[0]
    # One block for each failed call would be 750. Python 3.10 takes longer to level off.
    assert after[1] - warm[1] < (200 if sys.version_info >= (3, 11) else 500), (warm, after)
    assert after[2] - warm[2] < 2**24
    dist.barrier()
    asyncobj.close()
    if rank == 0:  # the store's server, which holds a socket for each rank until that hangs up
        eventually(lambda: held() == at_start)
    assert held() == at_start


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
