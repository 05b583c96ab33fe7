"""What needs the simulated device's switches and counters: faults, odd Works, and costs."""

import asyncio
import contextlib
import threading

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, RemoteError
from tests.support.accelerators import accelerator, keep_busy, simulator, stream_held
from tests.support.objects import assert_same, sample
from tests.support.private import CollectiveComm
from tests.support.ranks import MIXED_SIM, SIM, SIMULATED, on_ranks, post, until, use_device

pytestmark = SIMULATED
on_sim = pytest.mark.parametrize("backend", [SIM])
on_mixed = pytest.mark.parametrize("backend", [MIXED_SIM])
kinds_of_work = pytest.mark.parametrize(
    "switches",
    [[], ["unknown_op_type"], ["null_future"], ["unknown_op_type", "null_future"]],
    ids=lambda switches: "+".join(switches) or "plain",
)


@on_ranks(2, fresh=True)
def test_a_plugin_imported_after_the_first_call(rank, size):
    channel = Channel()
    channel.all_gather(torch.ones(3)).wait()
    simulator()
    tensor = torch.zeros(10**5, device="sim")
    keep_busy(0.3)
    result = channel.all_gather(tensor.fill_(rank + 1)).wait()
    assert [(t.device.type, set(t.tolist())) for t in result] == [("sim", {1}), ("sim", {2})]


@on_sim
@kinds_of_work
@on_ranks(2)
async def test_wrap_ends_when_the_work_has_run(rank, size, backend, switches):
    tensor = torch.ones(2, device=use_device(backend))
    dist.all_reduce(tensor)
    with simulator().switched_on(*switches):
        with stream_held():
            work = dist.all_reduce(tensor, async_op=True)
            wrapped = [asyncobj.aio.wrap(work) for _ in range(100)]
            done, _ = await asyncio.wait(wrapped, timeout=0.2)
            assert not done and threading.active_count() < 30
        value, *_ = await asyncio.gather(*wrapped)
    assert work.is_completed() and tensor.tolist() == [4, 4]
    assert_same(value, None if "null_future" in switches else [tensor])


@on_sim
@on_ranks(2)
async def test_a_work_that_has_far_to_go_holds_up_no_other(rank, size, backend):
    device = use_device(backend)
    message, tensor = torch.ones(2, device=device), torch.ones(2, device=device)
    exchange = dist.irecv if rank else dist.isend
    exchange(message, 1 - rank).wait()
    if rank:
        with simulator().switched_on("unknown_op_type"):
            waiting = asyncobj.aio.wrap(dist.irecv(message, 0))
    for _ in range(70):  # This goes round the pool of streams twice.
        await asyncobj.aio.wrap(dist.all_reduce(tensor, async_op=True))
    await (waiting if rank else asyncobj.aio.wrap(dist.isend(message, 1)))


@on_mixed
@pytest.mark.parametrize("operation", ["all_reduce", "barrier", "message"])
@on_ranks(2)
async def test_wrap_of_a_cpu_work_uses_no_stream(rank, size, backend, operation):
    torch.ones(1, device=use_device(backend))
    gloo, tensors = dist.group.WORLD._get_backend(torch.device("cpu")), [torch.ones(2)]
    launch = {
        "all_reduce": lambda: gloo.allreduce(tensors),
        "barrier": gloo.barrier,
        "message": lambda: (gloo.recv if rank else gloo.send)(tensors, 1 - rank, 0),
    }
    with stream_held(), simulator().counting() as counts:
        if rank:
            until("wrapped")
        wrapped = asyncobj.aio.wrap(launch[operation]())
        post("wrapped")
        await wrapped
    assert not counts


class FailedWork(dist.Work):
    def get_future(self):
        future = torch.futures.Future()
        future.set_exception(KeyError("failed"))
        return future

    def wait(self, timeout=None):
        raise KeyError("failed")


@on_sim
@on_ranks(1)
async def test_wrap_of_a_work_that_has_already_failed(rank, size, backend):
    torch.ones(1, device=use_device(backend))
    wrapped = asyncobj.aio.wrap(FailedWork())
    with pytest.raises(KeyError, match="failed"):
        await wrapped


@pytest.mark.parametrize("backend", [SIM, MIXED_SIM])
@kinds_of_work
@on_ranks(2)
def test_the_group_transport_follows_any_work(rank, size, backend, switches):
    device = use_device(backend)
    channel = Channel(transport="group")
    objs = [sample(src, 600_000, device) for src in range(size)]
    with simulator().switched_on(*switches):
        assert_same(channel.all_gather(objs[rank]).wait(), objs)
        future = channel.recv(0) if rank else channel.send(objs[0], 1)
        assert_same(future.wait(), objs[0] if rank else None)


@contextlib.contextmanager
def payloads_launched_with(*switches):
    move = CollectiveComm.move

    def switched_move(*args):
        with simulator().switched_on(*switches):
            return move(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CollectiveComm, "move", switched_move)
        yield


@on_sim
@pytest.mark.parametrize("variable", ["TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"])
@on_ranks(2)
def test_a_blocking_wait_notices_a_stalled_payload(rank, size, backend, variable):
    channel, tensor = Channel(transport="group"), torch.ones(2, device=use_device(backend))
    for value in ("1", "y", "Yes", "T", "TRUE"):
        with pytest.MonkeyPatch.context() as patch, payloads_launched_with("stalled_works"):
            patch.setenv(variable, value)
            with pytest.raises(RuntimeError, match="the sim Work has timed out"):
                channel.all_gather(tensor).wait(10)


@on_sim
@kinds_of_work
@on_ranks(2)
async def test_a_failed_work_fails_its_future(rank, size, backend, switches):
    device = use_device(backend)
    channel, tensor = Channel(transport="group"), torch.ones(2, device=device)
    with simulator().switched_on(*switches):
        with simulator().switched_on("failing_works"):
            futures = [
                asyncobj.aio.wrap(dist.all_reduce(tensor, async_op=True)),
                asyncobj.all_gather_single(tensor.new_zeros(4), tensor, async_op=True),
            ]
        with payloads_launched_with("failing_works"):
            futures.append(channel.all_gather(tensor))
        for future in futures:
            with pytest.raises(RuntimeError, match="the sim Work has failed"):
                await future
    assert channel.pending() == []


@pytest.mark.parametrize("backend", [SIM, MIXED_SIM])
@on_ranks(2)
def test_an_aborted_payload_is_never_unpickled(rank, size, backend):
    channel, tensor = Channel(transport="group"), torch.ones(10**5, device=use_device(backend))
    for _ in range(3):  # The allocator may then hand out a buffer that holds an earlier object.
        channel.all_gather(tensor).wait()
    with payloads_launched_with("aborted_works"):
        for call in (lambda: channel.all_gather(tensor), lambda: channel.all_to_all([tensor] * 2)):
            with pytest.raises(dist.DistBackendError, match="aborted"):
                call().wait()
    if not backend.startswith("cpu:"):
        return  # A message's sizes would be aborted too, and its sender left waiting.
    if rank == 0:
        return channel.send(tensor, 1).wait()
    with simulator().switched_on("aborted_works"), pytest.raises(RuntimeError, match="aborted"):
        channel.recv(0).wait()


@on_sim
@on_ranks(2)
def test_aborted_sizes_fail_the_call(rank, size, backend):
    use_device(backend)
    (channel := Channel(transport="group")).barrier().wait()
    with simulator().switched_on("aborted_works"), pytest.raises(RuntimeError, match="aborted"):
        channel.barrier().wait()


@on_sim
@pytest.mark.parametrize("state", ["aborted_works", "stalled_works"])
@on_ranks(2)
async def test_a_work_that_the_watchdog_has_given_up_fails(rank, size, backend, state):
    channel, tensor = Channel(transport="group"), torch.ones(2, device=use_device(backend))
    with simulator().switched_on(state, "timed_out_works"):
        futures = [
            asyncobj.aio.wrap(dist.all_reduce(tensor, async_op=True)),
            asyncobj.all_gather_single(tensor.new_zeros(4), tensor, async_op=True),
        ]
    with payloads_launched_with(state, "timed_out_works"):
        futures.append(channel.gather(tensor))
    for future in futures:
        with pytest.raises(dist.DistBackendError, match="timed out"):
            await asyncio.wait_for(future, 10)


@on_sim
@pytest.mark.parametrize("fault", ["failing_copies", "failing_events"])
@pytest.mark.parametrize("length", [10, 10**6])
@on_ranks(3)
def test_a_failed_staging_copy_fails_that_call_on_all(rank, size, backend, fault, length):
    channel, tensor = Channel(), torch.ones(length, device=use_device(backend))
    calls = [lambda: channel.all_gather(tensor), lambda: channel.broadcast(tensor, 1)]
    if rank:
        calls.append(lambda: channel.send(tensor, 2) if rank == 1 else channel.recv(1))
    for call in calls:
        with (
            simulator().switched_on(fault) if rank == 1 else contextlib.nullcontext(),
            pytest.raises(RuntimeError if rank == 1 else RemoteError, match="the sim") as caught,
        ):
            call().wait()
        assert rank == 1 or caught.value.ranks == [1]
    assert_same(channel.all_gather(tensor).wait(), [tensor] * size)


@on_sim
@pytest.mark.parametrize("weights_only", [False, True])
@on_ranks(2)
def test_many_small_tensors_share_one_copy_each_way(rank, size, backend, weights_only):
    device = use_device(backend)
    channel = Channel(weights_only=weights_only)
    dtypes = [torch.uint8, torch.float64, torch.bfloat16]
    obj = [torch.full((1 + i % 7,), i, dtype=dtypes[i % 3], device=device) for i in range(200)]
    accelerator().synchronize()
    with simulator().counting() as counts:
        result = (channel.recv(0) if rank else channel.send(obj, 1)).wait()
    moved = [counts[name] for name in ("pinned_allocations", "copies_to_host", "copies_to_device")]
    assert moved == ([0, 0, 1] if rank else [1, 1, 0])
    if rank:
        assert_same(result, obj)
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in result)


@on_sim
@pytest.mark.parametrize("form", ["containers", "model"])
@pytest.mark.parametrize("transport", ["host", "group"])
@on_ranks(2, machines="0")
def test_into_waits_no_more_often_for_more_weights(rank, size, backend, transport, form):
    device, channel, waits = use_device(backend), Channel(transport=transport), []

    def make(count, length, value, dtypes):
        tensors = [
            torch.full((n,), value, dtype=dtype, device=device)
            for n in [length, 5] * count
            for dtype in dtypes
        ]
        return torch.nn.ParameterList(tensors)

    for count, length in [(1, 2**17), (4, 2**20)]:
        sent = make(count, length, 7.0, [torch.float32] * 2).state_dict()
        model = make(count, length, 0.0, [torch.float32, torch.bfloat16])
        into = model if form == "model" else model.state_dict()
        channel.barrier().wait()
        with simulator().counting() as counts:
            channel.broadcast(sent, into=into if rank else None).wait()
        waits.append(counts["waits"])
        assert all(tensor.detach().cpu().eq(7 * rank).all() for tensor in model)
    assert rank == 0 or waits[0] == waits[1]


@on_sim
@on_ranks(2, machines="0")
def test_a_write_that_waits_for_the_users_stream_holds_up_no_other_arrival(rank, size, backend):
    device, channel = use_device(backend), Channel()
    sent, into = torch.ones(10**5, device=device), torch.zeros(10**5, device=device)
    with stream_held() if rank else contextlib.nullcontext():
        written = channel.broadcast(sent, into=into)
        arrived = channel.broadcast(sent).wait()
        assert rank == 0 or not written.done()
    assert written.wait().cpu().all() and arrived.cpu().all()


@on_sim
@on_ranks(2, fresh=True, machines="01")
def test_little_pinned_memory_is_wasted(rank, size, backend):
    device, channel = use_device(backend), Channel()
    for sizes in ([2**16], [2**22 + 1], [70_001, 3 * 2**20, 2**20 + 7, 9], [2**22 - 1]):
        obj = [torch.arange(nbytes).to(torch.uint8).to(device) for nbytes in sizes]
        with simulator().counting() as counts:
            assert_same(channel.all_gather(obj).wait(), [obj] * size)
        assert sum(sizes) <= counts["pinned_kib"] * 1024 <= 1.1 * sum(sizes)


@on_mixed
@on_ranks(2)
def test_a_mixed_group_uses_the_device_only_when_asked(rank, size, backend):
    device = use_device(backend)
    channel, large = Channel(transport="group"), torch.ones(10**5, device=device)
    for obj, where, launches in [(1, None, 0), (1, device, 1), (large if rank else 1, None, 1)]:
        with simulator().counting() as counts:
            asyncobj.broadcast_object_list([obj], 1, channel, device=where)
        assert counts["launches"] == launches
