"""What only a GPU can show. The conformance suite runs on NCCL as well."""

import concurrent.futures

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel
from tests.support.objects import assert_same, sample
from tests.support.ranks import needs_gpu, on_ranks, use_device

pytestmark = [needs_gpu, pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])]
transports = pytest.mark.parametrize("transport", ["host", "group"])
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

BUSY_CYCLES = 2 * 10**9  # about a second


def contexts():
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]


@pytest.mark.parametrize("cuda_started", [False, True])
@on_ranks(2, fresh=True)
def test_objects_without_gpu_tensors_touch_no_gpu(rank, size, backend, cuda_started):
    if cuda_started:
        torch.cuda.init()
    before = contexts()
    objs = [sample(src, 10**6) for src in range(size)]
    assert_same(Channel().all_gather(objs[rank]).wait(), objs)
    assert contexts() == before and not torch.cuda.memory_reserved()


@transports
@on_ranks(2)
def test_a_tensor_written_on_a_side_stream_just_before_the_call(rank, size, backend, transport):
    device = use_device(backend)
    channel, tensor = Channel(transport=transport), torch.zeros(2**20, device=device)
    channel.all_gather(tensor).wait()  # the first pinned allocation may wait for the GPU
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        tensor.fill_(rank + 1)
        future = channel.all_gather(tensor)
        assert transport == "group" or not stream.query(), "the caller waited for the GPU"
        tensor.zero_()
    result = future.wait()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert [entry.unique().tolist() for entry in result] == [[1], [2]]


@transports
@on_ranks(2)
def test_every_kind_of_gpu_tensor(rank, size, backend, transport):
    device = use_device(backend)
    x = torch.arange(12_000.0, device=device).view(4, -1)
    obj = [x, x.T, x[:, ::2], x[:0], x[1, 1], x.to_sparse(), torch.nn.Parameter(x), x.cpu()]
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
    torch.cuda._sleep(BUSY_CYCLES)
    work = dist.all_reduce(tensor, async_op=True)
    await asyncobj.aio.wrap(work)
    assert work.is_completed() and tensor.tolist() == [4, 4]
