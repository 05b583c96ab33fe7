"""Late, dead, unreachable and misbehaving ranks on the default transport."""

import contextlib
import datetime
import errno
import logging
import math
import os
import resource
import socket
import time

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, ClosedError, DeadlineError, PeerLostError
from tests.support.descriptors import no_free_descriptors
from tests.support.objects import Unpicklable, assert_same, sample
from tests.support.private import (
    addresses,
    deadlines,
    frames,
    link_frames,
    listener,
    memory,
    own_endpoint,
    socket_to,
    topology,
    transfers,
    wire,
)
from tests.support.ranks import die, eventually, on_ranks, post, until

OPERATIONS = {
    "all_gather": lambda c, obj, **k: c.all_gather(obj, **k),
    "gather": lambda c, obj, **k: c.gather(obj, 1, **k),
    "broadcast": lambda c, obj, **k: c.broadcast(obj, 1, **k),
    "scatter": lambda c, obj, **k: c.scatter([obj] * c.size, 1, **k),
    "all_to_all": lambda c, obj, **k: c.all_to_all([obj] * c.size, **k),
    "reduce": lambda c, obj, **k: c.reduce([obj], root=1, **k),
    "all_reduce": lambda c, obj, **k: c.all_reduce([obj], **k),
    "barrier": lambda c, obj, **k: c.barrier(**k),
}


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("late", [[0], [2, 4]], ids=str)
@on_ranks(5)
def test_a_deadline_names_exactly_the_late_ranks_who_can_still_come(rank, size, late, connected):
    channel = Channel()
    if connected:
        channel.barrier().wait()
    dist.barrier()
    if rank in late:
        until("expired 1"), until("expired 3")
    timeout = 1 if rank in (1, 3) else math.inf
    futures = {name: call(channel, rank, timeout=timeout) for name, call in OPERATIONS.items()}
    out = [None] * size
    futures["all_gather_object"] = asyncobj.all_gather_object(
        out, 0, async_op=True, timeout=timeout
    )
    if rank in (1, 3):
        for name, future in futures.items():
            with pytest.raises(DeadlineError, match=f"{name} at {__file__}") as caught:
                future.wait()
            assert caught.value.ranks == late and isinstance(caught.value, TimeoutError)
        assert len(channel.pending()) == len(futures)
        post(f"expired {rank}")
    else:
        assert futures["all_reduce"].wait() == list(range(size))
    assert channel.all_gather(-rank).wait() == [-r for r in range(size)]
    eventually(lambda: not channel.pending())
    assert out == [None if rank in (1, 3) else 0] * size


@on_ranks(2)
def test_the_default_deadline_is_the_groups(rank, size):
    group = dist.new_group(timeout=datetime.timedelta(seconds=1.5))
    if rank == 0:
        with pytest.raises(DeadlineError, match=r"after 1\.5 s"):
            Channel(group).barrier().wait()
        asyncobj.close(group, timeout=0)


@on_ranks(2, fresh=True)
def test_a_change_to_the_groups_timeout_is_followed(rank, size):
    Channel().barrier().wait()
    if rank == 0:
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.5))
        with pytest.raises(DeadlineError, match=r"after 0\.5 s"):
            Channel().barrier().wait()
        post("expired")
    until("expired")


@on_ranks(3)
def test_a_slow_call_logs_one_warning(rank, size):
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("asyncobj").addHandler(handler)
    dist.barrier()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deadlines, "WARN_AFTER", 0.7)
        if rank == 2:
            until("warned")
        future = Channel().barrier()
        if rank == 1:
            eventually(lambda: lines)
            post("warned")
        future.wait()
    logging.getLogger("asyncobj").removeHandler(handler)
    if rank == 1:
        (line,) = [line for line in lines if "waited" in line]
        assert f"barrier at {__file__}" in line and "for rank 2," in line


def assert_lost_soon(futures, victim, since):
    for future in futures:
        with pytest.raises(PeerLostError) as caught:
            future.wait(10)
        assert caught.value.ranks == [victim]
    assert time.monotonic() - since < 2


@pytest.mark.parametrize(("victim", "width"), [(0, 16), (1, 16), (1, 2), (4, 2)])
@on_ranks(5, fresh=True)
def test_a_rank_killed_before_a_call(rank, size, victim, width, tmp_path):
    topology.WIDTH = width
    channel = Channel()
    channel.barrier().wait()
    dist.barrier()
    if rank == victim:
        eventually(lambda: len(os.listdir(tmp_path)) == size - 1)
        (tmp_path / "died").symlink_to(str(time.monotonic()))
        die()
    # The hub of the tree makes no call, and the news must get past it all the same.
    futures = [call(channel, rank) for call in OPERATIONS.values()] if rank else []
    futures += [channel.recv(victim), channel.send(bytes(10**6), victim)]
    (tmp_path / str(rank)).touch()
    eventually((tmp_path / "died").is_symlink)
    assert_lost_soon(futures, victim, float(os.readlink(tmp_path / "died")))
    later = [Channel(name="new").barrier(), channel.all_gather(0), channel.send(0, victim)]
    assert_lost_soon(later, victim, time.monotonic())
    if victim not in (2, 3) and rank in (2, 3):  # survivors can still talk
        channel.send(rank, 5 - rank)
        assert channel.recv(5 - rank).wait() == 5 - rank


@pytest.mark.parametrize(
    ("operation", "victim", "survivors_that_need_it"),
    [
        ("all_gather", 0, [1, 2, 3, 4]),
        ("all_to_all", 3, [0, 1, 2, 4]),
        ("broadcast", 1, [0, 2, 3, 4]),
        ("broadcast", 0, [1, 2, 4]),  # The gateway of the other machine.
        ("gather", 1, [0, 2, 3, 4]),
        ("gather", 3, [1]),
        ("scatter", 1, [0, 2, 3, 4]),
        ("send", 0, [1]),
        ("send", 1, [0]),
    ],
    ids=str,
)
@on_ranks(5, fresh=True, machines="01")
def test_a_rank_killed_in_mid_payload(
    rank, size, operation, victim, survivors_that_need_it, tmp_path
):
    def dying(real):
        """Die once a payload has got past 8 MiB, in either direction."""

        def handle(transfers, frame):
            if frame.stop > 2**23:
                (tmp_path / "died").symlink_to(str(time.monotonic()))
                die()
            real(transfers, frame)

        return handle

    if rank == victim:
        transfers.Receiver.on_piece = dying(transfers.Receiver.on_piece)
        transfers.Sender.on_answer = dying(transfers.Sender.on_answer)
    channel, obj = Channel(copy=False), torch.ones(2**24)
    if operation != "send":
        future = OPERATIONS[operation](channel, obj)
    elif rank < 2:
        future = channel.recv(0) if rank else channel.send(obj, 1)
    else:
        return
    with contextlib.suppress(PeerLostError):
        assert future.wait(30) is None or torch.equal(future.value(), obj)
    if rank in survivors_that_need_it:
        assert_lost_soon([future], victim, float(os.readlink(tmp_path / "died")))
    eventually(lambda: not channel.pending())


@on_ranks(5)
def test_a_rank_that_closes_after_its_part_fails_nobody(rank, size):
    for turn in range(10):
        root = turn % size
        result = Channel().broadcast(sample(turn, 10 if turn % 2 else 10**6), root).wait()
        asyncobj.close()  # with no barrier on either side
        assert result["seed"] == turn


@on_ranks(3)
def test_a_rank_that_is_back_first_does_not_link_to_one_yet_to_close(rank, size):
    Channel().barrier().wait()  # ranks 1 and 2 have no link
    dist.barrier()
    if rank != 1:
        until("refused")
    asyncobj.close()
    if rank == 1:
        sent = Channel().send("for the next life", 2)
        with pytest.raises(TimeoutError):
            sent.wait(0.3)
        post("refused")
    assert rank != 2 or Channel().recv(1).wait() == "for the next life"
    assert Channel().all_gather(rank).wait() == [0, 1, 2]


@on_ranks(3)
def test_close_waits_for_collectives_and_sends_and_fails_the_rest(rank, size):
    channel = Channel(name="any")
    channel.barrier().wait()
    if rank == 0:
        futures = [channel.all_gather(rank), channel.send(sample(0, 10**6), 1)]
        unmatched = channel.recv(2)
        post("closing")
        asyncobj.close()
        assert [future.value() for future in futures] == [[0, 1, 2], None]
        with pytest.raises(ClosedError):
            unmatched.value()
    else:
        until("closing")
        assert channel.all_gather(rank).wait() == [0, 1, 2]
        if rank == 1:
            assert_same(channel.recv(0).wait(), sample(0, 10**6))
        with pytest.raises(PeerLostError) as caught:
            channel.barrier().wait()
        assert caught.value.ranks == [0]
        dist.barrier()
        asyncobj.close()
    if rank == 0:
        dist.barrier()
    assert channel.all_gather(rank).wait() == [0, 1, 2]


@on_ranks(2)
def test_close_that_runs_out_of_time(rank, size):
    if rank == 0:
        futures = [Channel().barrier(), Channel().send(1, 1), Channel().collector().close()]
        asyncobj.close(timeout=0.05)
        for future in futures:
            with pytest.raises(ClosedError, match=__file__):
                future.value()
        assert Channel().pending() == []


@pytest.mark.parametrize("damage", ["garbled", "truncated", "wire version", "cannot be used"])
@on_ranks(2, fresh=True)
def test_a_bad_header_is_a_clear_error_and_allocates_nothing(rank, size, damage):
    """A link that is cut looks like a death, which later tests on these ranks would inherit."""
    channel = Channel()
    channel.barrier().wait()
    huge = link_frames.Manifest(0, 0, 1, 0, 0, wire.pack_numbers([2**40]))
    data = bytearray(wire.pack(huge))
    if damage == "truncated":
        del data[20:]
    elif damage == "cannot be used":
        data = wire.pack(frames.Accept(0))
    else:
        data[4 if damage == "wire version" else 12] += 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "allocate", lambda _: os._exit(1))
        dist.barrier()
        if rank == 0:
            sock = socket_to(1)
            sock.send(data)
            if damage == "truncated":  # In the other cases the peer hangs up, perhaps already.
                sock.shutdown(socket.SHUT_WR)
            return asyncobj.close()
        with pytest.raises(PeerLostError, match=damage) as caught:
            channel.all_gather(1).wait()
    assert caught.value.ranks == [0]


@on_ranks(2)
def test_ranks_on_different_wire_versions(rank, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "VERSION", wire.VERSION + rank)
        for transport in ("host", "group"):
            with pytest.raises(PeerLostError, match=r"wire version.*same asyncobj") as caught:
                Channel(transport=transport).barrier().wait()
            assert caught.value.ranks == [1 - rank]


def no_route(endpoint, own_machine):
    return [(socket.AF_INET, (endpoint.host, 0))]


@pytest.mark.parametrize("cause", ["no such interface", "no route"])
@on_ranks(2)
def test_a_connection_that_cannot_be_made(rank, size, cause):
    with pytest.MonkeyPatch.context() as patch:
        if cause == "no route":
            patch.setattr(addresses, "routes", no_route)
        elif rank == 1:
            patch.setenv("GLOO_SOCKET_IFNAME", "nothing0")
        with pytest.raises(PeerLostError) as caught:
            Channel().barrier().wait(10)
    assert caught.value.ranks == [1 - rank]
    for hint in (f"connect to rank {1 - rank}", "GLOO_SOCKET_IFNAME", 'transport="group"'):
        assert hint in str(caught.value)


@on_ranks(2)
def test_one_direction_is_enough_to_connect(rank, size):
    with pytest.MonkeyPatch.context() as patch:
        if rank == 0:
            patch.setattr(addresses, "routes", no_route)
        assert Channel().all_gather(rank).wait(10) == [0, 1]


@on_ranks(2)
def test_a_hello_without_the_nonce_gets_no_link(rank, size):
    if rank == 0:
        future = Channel().all_gather(rank)
        endpoint = own_endpoint()
        eventually(lambda: endpoint.port)
        with socket.create_connection((endpoint.host, endpoint.port), timeout=10) as stranger:
            stranger.send(listener.Hello(wire.VERSION, 1, "a", "stale", False).pack())
            assert stranger.recv(1) == b""
        post("refused")
    else:
        until("refused")
        future = Channel().all_gather(rank)
    assert future.wait() == [0, 1]


@on_ranks(3, fresh=True)
def test_a_receiver_that_is_really_out_of_memory(rank, size):
    channel = Channel(copy=False)
    channel.all_gather(torch.ones(10**6)).wait()
    if rank == 1:
        with open("/proc/self/statm") as statm:
            used = int(statm.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**27, resource.RLIM_INFINITY))
    future = channel.scatter([1, torch.empty(2**26), 3] if rank == 0 else None)
    if rank == 1:
        with pytest.raises(MemoryError, match="cannot allocate"):
            future.wait()
    else:
        assert future.wait() == rank + 1
    assert channel.all_gather(rank).wait() == [0, 1, 2]


@pytest.mark.parametrize("has_io_thread", [False, True])
@on_ranks(2, fresh=True, machines="0")
def test_a_first_call_with_no_free_descriptors_takes_its_turn(rank, size, has_io_thread):
    channel, group = Channel(timeout=20), dist.new_group()
    if has_io_thread:
        Channel(group).barrier().wait()
    if rank == 0:
        with no_free_descriptors():
            for future in (channel.all_gather("first"), channel.recv(1)):
                with pytest.raises(asyncobj.AsyncObjError, match="Too many open files"):
                    future.wait()
    else:
        assert channel.all_gather("first").wait() == ["first"] * 2
        channel.send("for the next receive", 0)
    assert channel.all_gather("second").wait() == ["second"] * 2
    assert rank or channel.recv(1).wait() == "for the next receive"


@on_ranks(2, fresh=True)
def test_running_out_of_descriptors_for_the_store_passes(rank, size):
    errors, connect = [OSError(errno.EMFILE, "Too many open files")] * 2, socket.create_connection

    def connect_or_fail(*args):
        if errors:
            raise errors.pop()
        return connect(*args)

    socket.create_connection = connect_or_fail
    assert Channel().all_gather(rank).wait() == [0, 1] and not errors


@on_ranks(1)
def test_ctrl_c_on_the_group_transport_leaves_nothing_pending(rank, size):
    channel = Channel(transport="group")
    with pytest.raises(KeyboardInterrupt):
        channel.all_gather(Unpicklable(KeyboardInterrupt()))
    assert channel.pending() == []
