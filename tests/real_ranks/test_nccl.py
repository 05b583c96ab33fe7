"""Where tensors go, on a GPU and on the simulated device. The conformance suite runs there too."""

import asyncio
import concurrent.futures
import gc

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.two_tensor import TwoTensor

import asyncobj
from asyncobj import AsyncObjError, Channel
from tests.support.accelerators import accelerator, contexts, keep_busy, new_stream
from tests.support.objects import assert_same, sample
from tests.support.private import Chain
from tests.support.ranks import MIXED_NCCL, MIXED_SIM, NCCL, SIM, is_simulated, on_ranks, use_device

pytestmark = pytest.mark.parametrize("backend", [NCCL, MIXED_NCCL, SIM, MIXED_SIM])
transports = pytest.mark.parametrize("transport", ["host", "group"])
two_gpus = pytest.mark.usefixtures("two_devices")


@pytest.fixture
def two_devices(backend):
    if not is_simulated(backend) and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.mark.parametrize("cuda_started", [False, True])
@on_ranks(2, fresh=True)
def test_objects_without_gpu_tensors_touch_no_gpu(rank, size, backend, cuda_started):
    if cuda_started:
        accelerator().init()
    before = contexts()
    objs = [sample(src, 10**6) for src in range(size)]
    assert_same(Channel().all_gather(objs[rank]).wait(), objs)
    if backend.startswith("cpu:"):
        channel = Channel(transport="group")
        assert_same(channel.all_gather(objs[rank]).wait(), objs)
        assert_same(channel.scatter(objs).then(lambda done: done.value()).wait(), objs[rank])
        assert_same((channel.recv(0) if rank else channel.send(objs, 1)).wait() or objs, objs)
    assert contexts() == before and not accelerator().memory_reserved()


@transports
@on_ranks(2)
def test_a_tensor_written_on_a_side_stream_just_before_the_call(rank, size, backend, transport):
    device = use_device(backend)
    channel, tensor = Channel(transport=transport), torch.zeros(2**20, device=device)
    channel.all_gather(tensor).wait()  # the first pinned allocation may wait for the GPU
    accelerator().synchronize()
    with accelerator().stream(stream := accelerator().Stream()):
        keep_busy()
        tensor.fill_(rank + 1)
        future = channel.all_gather(tensor)
        assert transport == "group" or not stream.query(), "the caller waited for the GPU"
        tensor.zero_()
    result = future.wait()
    with accelerator().stream(accelerator().Stream()):
        assert [entry.unique().tolist() for entry in result] == [[1], [2]]


@transports
@on_ranks(2)
def test_every_kind_of_gpu_tensor(rank, size, backend, transport):
    device = use_device(backend)
    x = torch.arange(12_000.0, device=device).view(4, -1)
    obj = [x, x.T, x[:, ::2], x[:0], x[1, 1], torch.nn.Parameter(x), x.cpu()]
    if not is_simulated(backend):  # The simulated device has no sparse tensors.
        obj.append(x.to_sparse())
    for weights_only in (False, True):
        channel = Channel(transport=transport, weights_only=weights_only)
        assert_same(channel.all_gather(obj).wait(), [obj, obj])
        assert_same(channel.all_reduce(x).wait(), x * 2)


@two_gpus
@transports
@on_ranks(2, fresh=True)
def test_tensors_arrive_on_the_calling_threads_device_only(rank, size, backend, transport):
    before = contexts()

    def call():
        device = use_device(backend)
        assert device.index != rank
        return device, Channel(transport=transport).all_gather(torch.ones(10**5, device=device))

    with concurrent.futures.ThreadPoolExecutor() as thread:
        device, future = thread.submit(call).result()
    assert [tensor.device for tensor in future.wait()] == [device, device]
    assert set(contexts()) <= {*before, device.index}


@transports
@on_ranks(2, fresh=True)
def test_a_result_may_be_read_and_freed_on_a_thread_with_no_device(rank, size, backend, transport):
    before, device = contexts(), use_device(backend)
    futures = [Channel(transport=transport).all_gather(torch.ones(10**5, device=device))]
    futures.append(futures[0].then(lambda done: sum(done.value())))

    def read_and_free():
        while futures:
            futures.pop().wait()
        asyncobj.close()
        gc.collect()

    with concurrent.futures.ThreadPoolExecutor() as thread:
        thread.submit(read_and_free).result()
    assert set(contexts()) <= {*before, device.index}


@on_ranks(2)
def test_a_collector_delivers_to_the_device_of_its_opening(rank, size, backend):
    device = use_device(backend)
    with Channel().collector() as collector:
        for i in range(3):
            collector.put(torch.full((10,), i, device=device))
    items = [(item.device, item[0].item()) for source, item in collector if source == 1]
    assert items == ([] if rank else [(device, i) for i in range(3)])


@on_ranks(2)
async def test_wrap_waits_for_the_gpu_and_not_for_the_launch(rank, size, backend):
    tensor = torch.ones(2, device=use_device(backend))
    dist.all_reduce(tensor)
    keep_busy()
    work = dist.all_reduce(tensor, async_op=True)
    await asyncobj.aio.wrap(work)
    assert work.is_completed() and tensor.tolist() == [4, 4]


@transports
@on_ranks(2)
def test_raw_storages_arrive_on_the_receivers_device(rank, size, backend, transport):
    device = use_device(backend)
    for length in (0, 5, 10**5):
        tensor = torch.arange(length, dtype=torch.int32, device=device)
        for weights_only in (False, True):
            channel = Channel(transport=transport, weights_only=weights_only)
            storage = tensor.untyped_storage()
            first, again = channel.broadcast([storage, storage], 1).wait()
            assert type(first) is torch.UntypedStorage and first is again
            assert (first.device, first.nbytes()) == (device, tensor.nbytes)
            assert_same(tensor.new_empty(0).set_(first), tensor)


@transports
@on_ranks(2)
def test_a_wrapper_subclass_arrives_on_the_receivers_device(rank, size, backend, transport):
    device = use_device(backend)
    inner = torch.arange(6.0, device=device)
    for map_location, where in [(None, device), ("cpu", torch.device("cpu"))]:
        for weights_only in (False, True):
            options = {"map_location": map_location, "weights_only": weights_only}
            with torch.serialization.safe_globals([TwoTensor]):
                channel = Channel(transport=transport, **options)
                result = channel.broadcast(TwoTensor(inner, inner + 1), 1).wait()
            assert type(result) is TwoTensor and result.device == where
            assert_same([result.a, result.b], [inner.to(where), (inner + 1).to(where)])


@transports
@on_ranks(2)
def test_blocking_calls_on_a_side_stream(rank, size, backend, transport):
    device = use_device(backend)
    channel = Channel(transport=transport)
    objs = [sample(src, 600_000, device) for src in range(size)]
    accelerator().synchronize()
    with new_stream():
        keep_busy(0.1)
        asyncobj.all_gather_object(out := [None] * size, objs[rank], channel)
        assert_same(out, objs)
        asyncobj.scatter_object_list(out := [None], objs, 1, channel)
        assert_same(out, [objs[rank]])
        if rank == 0:
            asyncobj.send_object_list(objs, 1, channel)
        else:
            out = [None] * size
            assert asyncobj.recv_object_list(out, 0, channel) == 0
            assert_same(out, objs)
    assert channel.pending() == []


@on_ranks(2)
async def test_a_cancelled_receive_on_the_group_loses_no_message(rank, size, backend):
    device = use_device(backend)
    channel = Channel(transport="group")
    messages = [sample(i, 600_000, device) for i in range(4)]
    if rank == 0:
        await asyncio.gather(*[channel.send(message, 1) for message in messages])
    else:
        for message in messages:
            for _ in range(2):
                assert asyncobj.aio.wrap(channel.recv(0)).cancel()
            assert_same(await channel.recv(0), message)
    assert await channel.all_gather(rank) == [0, 1] and channel.pending() == []


@on_ranks(2, fresh=True)
def test_ctrl_c_between_launches_breaks_the_channel(rank, size, backend):
    use_device(backend)
    channel = Channel(transport="group")

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Chain, "launch_payloads", interrupt)
        channel.all_gather(rank)
    for call in (channel.barrier, lambda: channel.recv(0) if rank else channel.send(0, 1)):
        with pytest.raises(AsyncObjError, match=r"broken: all_gather.* was interrupted"):
            call().wait()
    assert channel.pending() == []
    assert Channel(dist.new_group(), transport="group").all_gather(rank).wait() == [0, 1]
