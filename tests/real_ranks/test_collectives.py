"""What the default transport adds: no waiting, any number in flight, independent channels."""

import concurrent.futures
import datetime
import pickle
import random

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel
from tests.support.objects import assert_same, sample
from tests.support.private import (
    Capture,
    inline_limits,
    load,
    shared_files,
    topology,
)
from tests.support.ranks import eventually, on_ranks, post, until
from tests.support.traffic import check_users_own_traffic


def bytes_taking(nbytes, fill):
    """Return bytes that encode to `nbytes`, or as little more as is possible."""
    for length in range(nbytes - 100, nbytes):
        capture = Capture(max_bytes=2**40)
        capture.dump(obj := bytes([fill]) * length, pickle, weights_only=False)
        if capture.nbytes >= nbytes:
            return obj
    raise AssertionError(nbytes)


@on_ranks(2, 5)
def test_no_call_waits_for_another_rank_not_even_the_first(rank, size):
    if rank != size - 1:
        until("returned")
    out, one = [None] * size, [rank]
    futures = [
        asyncobj.all_gather_object(out, sample(rank, 10**6), async_op=True),
        asyncobj.broadcast_object_list(one, async_op=True),
        asyncobj.scatter_object_list([None], list(range(size)), async_op=True),
        asyncobj.gather_object(rank, None if rank else [None] * size, async_op=True),
    ]
    if rank == size - 1:
        assert not any(future.done() for future in futures)
        assert (out, one) == ([None] * size, [rank])
        post("returned")
    gathered = None if rank else list(range(size))
    everyones = [sample(src, 10**6) for src in range(size)]
    assert_same(torch.futures.wait_all(futures), [everyones, [0], [rank], gathered])


@on_ranks(2, 3, 5)
def test_sizes_on_both_sides_of_each_threshold(rank, size):
    channel = Channel()
    limits = [*inline_limits(size).values(), shared_files.MIN_BYTES, 2**21]
    for limit in (*limits, load.LARGE_PICKLE // size):
        objs = [bytes_taking(limit - 1 + src % 3, src) for src in range(size)]
        assert channel.all_gather(objs[rank]).wait() == objs
        assert channel.all_to_all(objs).wait() == [objs[rank]] * size
        for root in range(size):
            assert channel.broadcast(objs[rank], root).wait() == objs[root]
            assert channel.scatter(objs, root).wait() == objs[rank]
            assert channel.gather(objs[rank], root).wait() == (objs if rank == root else None)
        channel.send(objs[rank], (rank + 1) % size)
        assert channel.recv((rank - 1) % size).wait() == objs[rank - 1]


@on_ranks(2)
def test_more_segments_than_one_system_call_takes(rank, size):
    objs = [[torch.full((600,), src + i) for i in range(3000)] for src in range(size)]
    assert torch.equal(torch.cat(Channel().all_gather(objs[rank]).wait()[1]), torch.cat(objs[1]))


@pytest.mark.parametrize("width", [2, 16])
@on_ranks(5)
def test_hundreds_in_flight_beside_the_users_own_traffic(rank, size, width):
    shared, own = random.Random(0), random.Random(rank)
    channel, expected = Channel(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(topology, "WIDTH", width)
        channel.barrier().wait()
    for step in range(300):
        root, nbytes = shared.randrange(size), shared.choice([10, 10, 100_000])
        objs = [(step, src, b"x" * nbytes) for src in range(size)]
        call, value = shared.choice(
            [
                (lambda o, _: channel.all_gather(o[rank]), objs),
                (lambda o, r: channel.gather(o[rank], r), objs if rank == root else None),
                (lambda o, r: channel.broadcast(o[rank], r), objs[root]),
                (channel.scatter, objs[rank]),
            ]
        )
        expected.append((call(objs, root), value))
        if step % 30 == 0:
            check_users_own_traffic(rank, size, step)
            dist.barrier()
    own.shuffle(expected)
    for future, value in expected:
        assert future.wait() == value


@on_ranks(3)
def test_names_are_independent_and_handles_with_one_name_share_an_order(rank, size):
    names = ["a", "b", "c"]
    futures = {name: Channel(name=name).all_gather(name) for name in names[rank:] + names[:rank]}
    assert {name: f.wait() for name, f in futures.items()} == {n: [n] * 3 for n in names}

    def loop(name):
        return [Channel(name=name).all_reduce([name, i]).wait() for i in range(50)]

    with concurrent.futures.ThreadPoolExecutor() as threads:
        for name, results in zip(names, threads.map(loop, names), strict=True):
            assert results == [[name, i] * 3 for i in range(50)]

    out = [None] * size
    future = Channel().all_gather(0) if rank else asyncobj.all_gather_object(out, 0, async_op=True)
    assert future.wait() == [0, 0, 0]


@on_ranks(2)
def test_pending_lists_unfinished_calls_of_its_name(rank, size):
    if rank == 1:
        until("looked")
    channel = Channel(name="listed")
    futures = [channel.barrier(), channel.gather(1)]
    if rank == 0:
        first, second = Channel(name="listed").pending()
        assert (first.operation, second.operation) == ("barrier", "gather")
        assert first.call_site.startswith(f"{__file__}:") and first.age >= second.age >= 0
        assert Channel().pending() == []
        post("looked")
    torch.futures.wait_all(futures)
    assert channel.pending() == []


@on_ranks(2)
def test_lent_memory_is_in_use_until_the_call_leaves_pending(rank, size):
    channel, tensor = Channel(copy=False), torch.zeros(10**6)
    if rank == 0:
        with pytest.raises(asyncobj.DeadlineError):
            channel.broadcast(tensor, timeout=0.01).wait()
        assert len(channel.pending()) == 1
        tensor += 1
        post("changed")
        eventually(lambda: not channel.pending())
        tensor += 1
    else:
        until("changed")
        assert channel.broadcast().wait().unique().tolist() == [1]


@on_ranks(5)
def test_a_group_built_outside_the_default_world(rank, size):
    if rank < 2:
        return
    store = dist.PrefixStore("outside", dist.group.WORLD.get_group_store())
    group = dist.ProcessGroup(store, 4 - rank, 3)
    gloo = dist.ProcessGroupGloo(store, 4 - rank, 3, datetime.timedelta(seconds=60))
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    for transport in ("host", "group"):
        channel = Channel(group, transport=transport)
        assert channel.all_gather(rank).wait() == [4, 3, 2]
        asyncobj.broadcast_object_list(out := [rank], group=channel)
        assert out == [4]
    asyncobj.close(group)


def test_with_no_process_group_there_is_one_rank():
    channel, obj = Channel(), {"tensor": torch.ones(3)}
    assert (channel.rank, channel.size) == (0, 1)
    assert_same(channel.all_gather(obj).wait(), [obj])
    assert channel.all_reduce(obj).wait()["tensor"] is not obj["tensor"]
    assert channel.barrier().wait() is None
    for call in (asyncobj.all_gather_object, lambda out, obj: asyncobj.gather_object(obj, out)):
        call(out := [None], obj)
        assert_same(out, [obj])
    asyncobj.scatter_object_list(out := [None], [5])
    asyncobj.broadcast_object_list(out)
    assert out == [5]
    assert (channel.send(1, 0).wait(), channel.recv(0).wait()) == (None, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"group": "world"}, TypeError, "ProcessGroup"),
        ({"name": 3}, TypeError, "name"),
        ({"transport": "nccl"}, ValueError, "transport"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"map_location": "gpu"}, ValueError, "map_location"),
        ({"map_location": {}}, TypeError, "map_location"),
        ({"pickle_module": random}, TypeError, "pickle_module"),
        ({"max_bytes": 0}, ValueError, "max_bytes"),
        ({"transport": "group", "name": "a"}, ValueError, "name"),
    ],
)
def test_bad_options_are_named(arguments, error, text):
    with pytest.raises(error, match=text):
        Channel(**arguments)


@on_ranks(2)
def test_without_gloo_auto_means_group(rank, size):
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="without Gloo"):
        patch.setattr(dist, "is_gloo_available", lambda: False)
        channel = Channel()
    assert channel.all_gather(rank).wait() == [0, 1]
    with pytest.raises(ValueError, match="tag"):
        channel.send(1, 1 - rank, tag=1)
    with pytest.raises(ValueError, match="collector"):
        channel.collector()
