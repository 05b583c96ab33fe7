"""What every operation does, on each backend and each transport."""

import asyncio
import copy
import dataclasses
import operator
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import asyncobj
from asyncobj import Channel, MismatchError, RemoteError
from tests.support.objects import Unloadable, Unpicklable, assert_same, sample
from tests.support.private import flat, group_messages, memory, torch_private
from tests.support.ranks import BACKENDS, on_ranks, post, until, use_device

pytestmark = [
    pytest.mark.parametrize("backend", BACKENDS),
    pytest.mark.parametrize("transport", ["host", "group"]),
]

SIZES = [0, 100, 6000, 30_000, 200_000, 5_000_000]


def each_collective(channel, obj, root):
    """Return, by name, a call of every collective that sends `obj` from at least `root`."""
    objs = [obj] * channel.size
    return {
        "all_gather": lambda: channel.all_gather(obj),
        "gather": lambda: channel.gather(obj, root),
        "broadcast": lambda: channel.broadcast(obj, root),
        "scatter": lambda: channel.scatter(objs, root),
        "all_to_all": lambda: channel.all_to_all(objs),
        "reduce": lambda: channel.reduce(obj, lambda a, _: a, root),
        "all_reduce": lambda: channel.all_reduce(obj, lambda a, _: a),
    }


def assert_works(channel):
    assert channel.all_gather(channel.rank).wait() == list(range(channel.size))


@on_ranks(1, 2, 3, 5)
def test_every_collective_at_every_root_with_unequal_sizes(rank, size, backend, transport):
    device = use_device(backend)
    channel = Channel(transport=transport)
    ranks = range(size)
    for shift in range(len(SIZES)):

        def obj(src, dst=0, shift=shift):
            return sample(src * 10 + dst, SIZES[(src + dst + shift) % len(SIZES)] + src, device)

        root = shift % size
        everyones = [obj(src) for src in ranks]
        mine = [obj(rank, dst) for dst in ranks]
        expected = [
            (channel.all_gather(obj(rank)), everyones),
            (channel.gather(obj(rank), root), everyones if rank == root else None),
            (channel.broadcast(obj(rank), root), obj(root)),
            (channel.scatter(mine if rank == root else None, root), obj(root, rank)),
            (channel.all_to_all(mine), [obj(src, rank) for src in ranks]),
            (channel.reduce([obj(rank)], root=root), everyones if rank == root else None),
            (channel.all_reduce([obj(rank)]), everyones),
            (channel.scan([obj(rank)]), everyones[: rank + 1]),
            (channel.barrier(), None),
        ]
        for future, value in reversed(expected):
            assert_same(future.wait(), value)
    assert channel.pending() == []


@on_ranks(2, 3)
def test_torch_style_calls_fill_their_lists(rank, size, backend, transport):
    use_device(backend)
    channel = Channel(transport=transport)
    last = size - 1
    out = [None] * size
    assert asyncobj.all_gather_object(out, rank, channel, async_op=True).wait() is out
    assert out == list(range(size))
    out = [None] * size if rank == last else None
    assert asyncobj.gather_object(-rank, out, last, channel, async_op=True).wait() is out
    assert out == ([-r for r in range(size)] if rank == last else None)
    out = [[rank], "b"]
    first = out[0]
    assert asyncobj.broadcast_object_list(out, last, channel, async_op=True).wait() is out
    assert out == [[last], "b"] and (out[0] is first) == (rank == last)
    out = [None, "kept"]
    asyncobj.scatter_object_list(out, [r * 2 for r in range(size)], last, channel)
    assert out == [rank * 2, "kept"]
    if rank == 0:
        assert asyncobj.send_object_list([1, "a"], last, channel, async_op=True).wait() is None
    elif rank == last:
        assert asyncobj.recv_object_list(out, 0, channel) == 0
        assert out == [1, "a"]


@on_ranks(3)
def test_messages_of_any_size_keep_their_order(rank, size, backend, transport):
    device = use_device(backend)
    channel = Channel(transport=transport)
    messages = [sample(i, n, device) for i, n in enumerate([*SIZES, *reversed(SIZES)])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group_messages, "PIECE_BYTES", 2**20)
        if rank == 2:
            torch.futures.wait_all([channel.send(message, 1) for message in messages])
        elif rank == 1:
            assert_same(torch.futures.wait_all([channel.recv(2) for _ in messages]), messages)


@on_ranks(1, 2)
def test_the_object_is_captured_at_the_call_and_results_are_copies(rank, size, backend, transport):
    device = use_device(backend)
    for n in (4, 100_000):
        obj = {"list": [rank], "tensor": torch.ones(n, device=device), "array": np.ones(n)}
        before = copy.deepcopy(obj)
        future = Channel(transport=transport).all_gather(obj)
        obj["list"].clear(), obj["tensor"].zero_(), obj["array"].fill(0)
        assert_same(future.wait()[rank], before)

        own = Channel(transport=transport, copy=False).all_gather(before).wait()[rank]
        own["tensor"].zero_(), own["array"].fill(0)
        assert before["tensor"].all() and before["array"].all()


@on_ranks(2)
def test_calls_in_flight_during_ddp_training(rank, size, backend, transport):
    device = use_device(backend)
    channel = Channel(transport=transport)
    torch.manual_seed(rank)
    model = DistributedDataParallel(torch.nn.Linear(64, 64).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    futures = []
    for step in range(30):
        futures.append(channel.all_gather((step, rank, model.module.weight)))
        model(torch.randn(8, 64, device=device)).square().mean().backward()
        futures.append(channel.broadcast(step, step % size))
        optimizer.step()
        total = torch.tensor([rank + step], device=device)
        dist.all_reduce(total)
        assert total.item() == 1 + 2 * step
    for step in reversed(range(30)):
        zero, one = futures[2 * step].wait()
        assert (zero[:2], one[:2]) == ((step, 0), (step, 1))
        assert_same(zero[2], one[2])
        assert futures[2 * step + 1].wait() == step


class _WillNotPickleEither(Exception):
    def __init__(self, needs, two):
        super().__init__("an exception that will not pickle")
        self.lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class _FrozenError(Exception):
    reason: str


def _too_deep():
    nested = []
    for _ in range(200_000):
        nested = [nested]
    return nested


@on_ranks(3)
def test_an_object_that_will_not_pickle_fails_that_call_on_all(rank, size, backend, transport):
    use_device(backend)
    channel = Channel(transport=transport, max_bytes=2**21)
    faults = [
        (threading.Lock(), TypeError, "cannot pickle"),
        (Unpicklable(_WillNotPickleEither(1, 2)), _WillNotPickleEither, "will not pickle"),
        (Unpicklable(_FrozenError("frozen")), _FrozenError, "frozen"),
        (_too_deep(), RecursionError, "recursion|Stack overflow"),
        (torch.ones(2**20), ValueError, "max_bytes=2097152"),
    ]
    for bad, kind, text in faults:
        for culprit, root in [(1, 1), (2, 0)]:
            obj = bad if rank == culprit else torch.ones(200_000)
            for name, call in each_collective(channel, obj, root).items():
                if culprit != root and name in ("broadcast", "scatter"):
                    continue
                with pytest.raises(kind if rank == culprit else RemoteError, match=text) as caught:
                    call().wait()
                if rank != culprit:
                    assert caught.value.ranks == [culprit]
                    assert name in str(caught.value) and __file__ in str(caught.value)
                assert_works(channel)
        if rank < 2:
            with pytest.raises(RemoteError if rank else kind, match=text):
                (channel.recv(0) if rank else channel.send(bad, 1)).wait()
            assert (channel.recv(0) if rank else channel.send(0, 1)).wait() == (0 if rank else None)


@on_ranks(3)
def test_wrong_arguments_on_one_rank_take_their_turn(rank, size, backend, transport):
    use_device(backend)
    channel = Channel(transport=transport)
    bad = rank == 1
    out = ["untouched"] * size
    calls = [
        (lambda: channel.gather(0, 7 if bad else 2), ValueError),
        (lambda: channel.broadcast(0, "2" if bad else 2), TypeError),
        (lambda: channel.scatter([0] * (2 if bad else 3), 1), ValueError),
        (lambda: channel.all_to_all(5 if bad else [0] * 3), TypeError),
        (lambda: channel.all_reduce(0, None if bad else operator.add), TypeError),
        (lambda: channel.barrier(timeout=-1 if bad else None), ValueError),
        (lambda: asyncobj.all_gather_object([] if bad else out, 0, channel), ValueError),
        (lambda: asyncobj.gather_object(0, out if rank < 2 else None, 0, channel), ValueError),
    ]
    for call, kind in calls:
        with pytest.raises(kind if bad else RemoteError) as caught:
            future = call()
            assert not bad, "wrong arguments raise from the call itself"
            future.wait()
        assert bad or (caught.value.ranks == [1] and kind.__name__ in str(caught.value))
        assert_works(channel)
    assert out == ["untouched"] * size
    if rank < 2:
        with pytest.raises(TypeError if bad else RemoteError, match="timeout"):
            channel.send(0, 0, timeout="soon") if bad else channel.recv(1).wait()


@on_ranks(3)
def test_an_object_that_will_not_load_fails_only_where_loaded(rank, size, backend, transport):
    use_device(backend)
    channel = Channel(transport=transport)
    futures = {
        0: channel.gather(Unloadable() if rank == 2 else 1, 0),
        1: channel.scatter([1, Unloadable(), 1], 2),
        2: channel.reduce("key", lambda a, b: {}[a], 2),
    }
    for loser, future in futures.items():
        if rank == loser:
            with pytest.raises(KeyError):
                future.wait()
        else:
            assert future.wait() in (None, 1)
    assert_works(channel)


@on_ranks(3)
def test_a_list_of_the_wrong_length_fails_on_its_receiver(rank, size, backend, transport):
    use_device(backend)
    channel = Channel(transport=transport)
    for length in (1, 3):
        out = ["mine"] * (length if rank == 1 else 2)
        calls = [asyncobj.broadcast_object_list(out, 0, channel, async_op=True)]
        if rank < 2:
            call = asyncobj.recv_object_list if rank else asyncobj.send_object_list
            calls.append(call(out, 1 - rank, channel, async_op=True))
        for future in calls:
            if rank == 1:
                with pytest.raises(ValueError, match=f"length {length}.* 2 objects"):
                    future.wait()
                assert out == ["mine"] * length
            else:
                future.wait()


@pytest.mark.parametrize("difference", ["operation", "root", "weights_only"])
@on_ranks(2, 3)
def test_a_mismatch_fails_on_all_until_close(rank, size, backend, transport, difference):
    use_device(backend)
    odd = rank == size - 1
    channel = Channel(transport=transport, weights_only=odd and difference == "weights_only")
    if odd and difference == "operation":
        future = channel.all_gather(torch.ones(200_000))
    else:
        future = channel.gather(rank, root=int(odd and difference == "root"))
    later = channel.barrier()
    with pytest.raises(MismatchError) as caught:
        future.wait()
    theirs = {"operation": "all_gather()", "root": "root=1", "weights_only": "weights_only=True"}
    assert theirs[difference] in str(caught.value) and "gather(root=0) at" in str(caught.value)
    assert caught.value.ranks == ([2] if size == 3 else [0, 1])
    for refused in (later, channel.barrier()):
        with pytest.raises(MismatchError, match="close"):
            refused.wait()
    dist.barrier()
    asyncobj.close()
    assert_works(Channel(transport=transport))


@pytest.mark.parametrize("cause", ["max_bytes", "memory"])
@on_ranks(5)
def test_a_receiver_that_cannot_take_an_object_strands_nobody(
    rank, size, backend, transport, cause
):
    use_device(backend)
    limited = rank == 1 and cause == "max_bytes"
    channel = Channel(transport=transport, max_bytes=2**20 if limited else 2**30)
    obj = torch.ones(2**20) if rank == 0 else 0
    calls = each_collective(channel, obj, 0) | {"gather": lambda: channel.gather(obj, 1)}
    del calls["reduce"]
    if rank < 2:
        calls["message"] = lambda: channel.recv(0) if rank else channel.send(obj, 1)
    allocate, empty = memory.allocate, flat.empty
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group_messages, "PIECE_BYTES", 2**20)
        if rank == 1 and cause == "memory":
            patch.setattr(memory, "allocate", lambda n: allocate(n if n < 2**21 else 2**55))
            patch.setattr(flat, "empty", lambda n, on: empty(n if n < 2**21 else 2**55, on))
        for call in calls.values():
            if rank == 1:
                with pytest.raises(ValueError if limited else MemoryError, match="rank 0's object"):
                    call().wait()
                continue
            try:
                call().wait()
            except RemoteError as error:
                assert error.ranks == [1]
    assert_works(channel)


@on_ranks(2)
def test_weights_only_holds_whatever_the_peer_sends(rank, size, backend, transport):
    device = use_device(backend)
    strict = Channel(transport=transport, weights_only=True)
    safe = {"t": torch.arange(5000, device=device)[::2], "p": torch.nn.Parameter(torch.ones(2))}
    assert_same(strict.all_gather(safe).wait(), [safe, safe])
    with pytest.raises(Exception, match="Unsupported global"):
        strict.all_gather(Unloadable()).wait()
    if rank == 0:
        Channel(transport=transport).send(Unloadable(), 1).wait()
    else:
        with pytest.raises(MismatchError, match="weights_only"):
            strict.recv(0).wait()


@on_ranks(2)
def test_map_location_overrides_where_tensors_go(rank, size, backend, transport):
    device = use_device(backend)
    obj = [torch.ones(3), torch.ones(5000, device=device), torch.nn.Parameter(torch.ones(2))]
    for weights_only in (False, True):
        for target in ("cpu", "meta", device.type):
            channel = Channel(transport=transport, map_location=target, weights_only=weights_only)
            result = channel.broadcast(obj).wait()
            where = device if target == device.type else torch.device(target)
            assert [(t.device, t.shape) for t in result] == [(where, t.shape) for t in obj]
    asyncobj.broadcast_object_list(obj, 0, Channel(transport=transport), map_location="meta")
    assert obj[0].is_meta == (rank == 1)


@on_ranks(2)
def test_calls_under_torch_modes(rank, size, backend, transport):
    from torch._subclasses.fake_tensor import FakeTensorMode

    device = use_device(backend)
    channel = Channel(transport=transport)
    base = torch.arange(9000.0, device=device)
    obj = [base, base[:3], base[::2], torch.nn.Parameter(base.clone()), np.arange(5000)]
    for mode in (torch.inference_mode, lambda: torch.device("meta"), FakeTensorMode):
        with mode():
            result = channel.all_gather(obj).wait()
        assert_same(result, [obj, obj])
        assert not any(t.is_inference() for entry in result for t in entry[:4])
    assert not torch_private.in_dispatch_mode()


@pytest.mark.filterwarnings("ignore::UserWarning")
@on_ranks(2)
def test_a_blocking_call_ignores_the_default_device(rank, size, backend, transport):
    use_device(backend)
    dense = torch.eye(3)
    obj = [dense, dense.to_sparse(), dense.to_sparse_csr()]
    obj.append(torch.quantize_per_tensor(dense, 1, 0, torch.qint8))
    with torch.device("meta"):
        asyncobj.all_gather_object(out := [None] * size, obj, Channel(transport=transport))
        assert torch.empty(1).is_meta
    assert_same(out, [obj, obj])


@on_ranks(2)
def test_calls_inside_a_compiled_function(rank, size, backend, transport):
    device = use_device(backend)
    channel = Channel(transport=transport)

    @torch.compile(backend="eager")
    def step(x):
        out = [None, None]
        asyncobj.all_gather_object(out, x + 1, channel)
        return out[0] + out[1] + channel.broadcast(x * 2, 1).wait()

    for i in range(3):
        x = torch.full((2,), float(rank + i), device=device)
        assert step(x).tolist() == [(i + 1) + (i + 2) + 2 * (i + 1)] * 2


@on_ranks(3)
async def test_await_leaves_the_loop_running(rank, size, backend, transport):
    device = use_device(backend)
    channel = Channel(transport=transport)
    # The others come only once rank 0's loop has run while its calls were pending. On NCCL the
    # group transport waits for the sizes, so there they cannot be held back.
    can_be_late = transport == "host" or backend == "gloo"
    if rank and can_be_late:
        until("the loop ran")
    futures = [channel.all_gather(sample(rank + i, 600_000, device)) for i in range(5)]
    if rank == 0:
        asyncio.get_running_loop().call_later(0.01, post, "the loop ran")
        assert not can_be_late or not futures[0].done()
    for i, result in enumerate(await asyncio.gather(*futures)):
        assert_same(result, [sample(src + i, 600_000, device) for src in range(size)])


@on_ranks(2)
def test_a_call_pending_at_destruction_finishes(rank, size, backend, transport):
    device = use_device(backend)
    group = dist.new_group()
    future = Channel(group, transport=transport).all_gather(sample(rank, 5_000_000, device))
    dist.destroy_process_group(group)
    del group
    assert_same(future.wait(), [sample(src, 5_000_000, device) for src in range(size)])


@on_ranks(5)
def test_subgroups(rank, size, backend, transport):
    use_device(backend)
    group = dist.new_group([1, 3, 4])
    if rank in (1, 3, 4):
        channel = Channel(group, transport=transport)
        assert (channel.rank, channel.size) == ([1, 3, 4].index(rank), 3)
        assert channel.all_gather(rank).wait() == [1, 3, 4]
        out = [rank]
        asyncobj.broadcast_object_list(out, src=3, group=channel)
        assert out == [3]
        if rank == 4:
            asyncobj.send_object_list(["hello"], group=channel, group_dst=0)
        elif rank == 1:
            assert asyncobj.recv_object_list(out, src=4, group=channel) == 4
    dist.barrier()
    asyncobj.close(group)
    dist.destroy_process_group(group)
