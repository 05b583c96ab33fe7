"""How results, callbacks and the library's own copies are ordered with a caller's streams."""

import threading

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

import asyncobj
from asyncobj import Channel, DeadlineError, Future
from tests.support.accelerators import accelerator, keep_busy, new_stream, stream_held
from tests.support.private import flat
from tests.support.ranks import NCCL, SIM, eventually, on_ranks, post, until, use_device

pytestmark = pytest.mark.parametrize("backend", [NCCL, SIM])
transports = pytest.mark.parametrize("transport", ["host", "group"])

DELAY = 0.2
PATIENCE = 20  # A wait that depends on a held stream would never end.


def late_copy(tensor):
    """Return a copy whose memory stays unwritten for a while."""
    copy = torch.empty_like(tensor)
    keep_busy(DELAY)
    return copy.copy_(tensor)


def values(tensor):
    return set(tensor.tolist())


class CopiedOnArrival:
    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        self.stream = accelerator().current_stream()
        self.tensor = late_copy(state["tensor"])


@transports
@on_ranks(2)
def test_callbacks_are_ordered_with_their_caller_and_their_readers(rank, size, backend, transport):
    device = use_device(backend)
    channel = Channel(transport=transport)
    with new_stream() as stream:
        mine = torch.zeros(100, device=device)
        start, ahead = Future(), torch.zeros(100, device=device)
        future = channel.broadcast(mine.fill_(rank + 1), 1)
        keep_busy(DELAY)
        ahead.fill_(5)

        def callback(_):
            assert accelerator().current_stream() == stream
            return {"ahead": late_copy(ahead), "sent": late_copy(future.wait())}

        chained = start.then(callback)
    start.set_result(None)
    with new_stream():
        further = chained.then(lambda done: values(done.value()["sent"]))
    with new_stream():
        assert [values(tensor) for tensor in chained.wait().values()] == [{5}, {2}]
    assert further.wait() == {2}


@pytest.mark.parametrize("reader", ["wait", "value", "await", "wrap", "wait_all", "collect_all"])
@on_ranks(2)
async def test_every_way_to_read_orders_the_readers_stream(rank, size, backend, reader):
    device = use_device(backend)
    with new_stream():
        future = Channel().broadcast(torch.full((100,), 7.0 + rank, device=device))
        future = future.then(lambda done: {"copy": late_copy(done.value())})
    with new_stream():
        if reader == "wait":
            result = future.wait()
        elif reader == "value":
            eventually(future.done)
            result = future.value()
        elif reader == "await":
            result = await future
        elif reader == "wrap":
            result = await asyncobj.aio.wrap(future)
        elif reader == "wait_all":
            (result,) = torch.futures.wait_all([future])
        else:
            result = torch.futures.collect_all([future]).wait()[0].wait()
        assert values(result["copy"]) == {7}


@transports
@on_ranks(2)
def test_a_callback_reads_its_own_calls_tensor(rank, size, backend, transport):
    device = use_device(backend)
    channel, futures = Channel(transport=transport), []
    with new_stream():
        for step in range(4):
            tensor = torch.full((100,), float(step), device=device)
            futures.append(channel.broadcast(tensor).then(lambda done: late_copy(done.value())))
        assert [values(future.wait()) for future in futures] == [{0}, {1}, {2}, {3}]


@transports
@on_ranks(2)
def test_a_fold_runs_on_the_callers_stream(rank, size, backend, transport):
    device = use_device(backend)

    def last(_, second):
        assert accelerator().current_stream() == stream
        return late_copy(second)

    with new_stream() as stream:
        mine = torch.full((100,), 1.0 + rank, device=device)
        future = Channel(transport=transport).all_reduce(mine, last)
    with new_stream():
        assert values(future.wait()) == {2}


@transports
@on_ranks(2)
def test_setstate_runs_on_the_callers_stream(rank, size, backend, transport):
    device = use_device(backend)
    channel = Channel(transport=transport)
    with new_stream() as stream:
        obj = CopiedOnArrival(torch.full((100,), 3.0, device=device))
        futures = [channel.broadcast(obj), channel.recv(0) if rank else channel.send(obj, 1)]
    for future in futures[: 1 + rank]:
        with new_stream():
            assert future.wait().stream == stream
            assert values(future.wait().tensor) == {3}


@pytest.mark.parametrize("own_stream", [False, True])
@on_ranks(2)
def test_a_ddp_hook_gives_the_right_gradients(rank, size, backend, own_stream):
    device = use_device(backend)
    channel = Channel()

    def hook(_, bucket):
        gathered = channel.all_gather(bucket.buffer())
        return gathered.then(lambda done: late_copy(sum(done.value()) / size))

    stream = accelerator().Stream() if own_stream else accelerator().current_stream()
    with accelerator().stream(stream):
        model = DistributedDataParallel(torch.nn.Linear(8, 1, bias=False).to(device))
        model.register_comm_hook(None, hook)
        for step in range(3):
            model.zero_grad()
            model(torch.full((1, 8), 2.0 * rank + step, device=device)).sum().backward()
            assert values(model.module.weight.grad[0]) == {1 + step}


@on_ranks(1)
def test_a_future_with_devices_orders_its_readers(rank, size, backend):
    device = use_device(backend)
    other = torch.device(device.type, (device.index + 1) % accelerator().device_count())
    for named, where in [(device, device), (device.type, device), (other.index, other)]:
        future = Future(devices=[named])
        with accelerator().device(where), new_stream():
            copy = late_copy(torch.full((100,), 4.0, device=where))
            with accelerator().device(device):
                future.set_result(lambda copy=copy: copy)  # Only `devices` says where this is.
        assert values(future.wait()()) == {4}


@pytest.mark.parametrize("form", ["future", "blocking"])
@transports
@on_ranks(2)
def test_a_dropped_result_outlives_the_work_queued_on_it(rank, size, backend, transport, form):
    device = use_device(backend)
    channel = Channel(transport=transport)
    if rank == 0:
        for value in (1.0, 2.0):
            asyncobj.broadcast_object_list([torch.full((2**18,), value, device=device)], 0, channel)
        return
    copy, box = torch.zeros(2**18, device=device), [None]
    future = form == "future" and asyncobj.broadcast_object_list(box, 0, channel, async_op=True)
    accelerator().synchronize()
    with new_stream():
        future.wait() if future else asyncobj.broadcast_object_list(box, 0, channel)
        with stream_held():
            copy.copy_(box[0])
            storage = StorageWeakRef(box.pop().untyped_storage())
            del future
            eventually(storage.expired)
            with new_stream():
                asyncobj.broadcast_object_list([None], 0, channel)  # This wants the same memory.
        assert values(copy) == {1}


@pytest.mark.parametrize("weights_only", [False, True])
@transports
@on_ranks(2)
def test_a_result_does_not_wait_for_later_work(rank, size, backend, transport, weights_only):
    device = use_device(backend)
    channel = Channel(transport=transport, weights_only=weights_only)
    tensor = torch.ones(10, device=device)
    if rank == 0:
        if transport == "host":
            until("held")
        return channel.send(tensor, 1).wait()
    is_held, unpack = threading.Event(), flat.unpack
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat, "unpack", lambda buffer: is_held.wait() and unpack(buffer))
        future = channel.recv(0)
        with stream_held():
            is_held.set(), post("held")
            future.wait(PATIENCE)
            if not weights_only:  # The restricted loader may have run any allowed class's code.
                torch.futures.wait_all([future])
                with new_stream():
                    assert values(future.wait()) == {1}
    assert values(future.wait()) == {1}


@on_ranks(2, fresh=True)
def test_receives_behind_a_busy_stream_hold_no_threads(rank, size, backend):
    device = use_device(backend)
    channel, tensor = Channel(), torch.ones(10, device=device)
    channel.all_gather(tensor).wait()
    if rank == 0:
        until("held")
        torch.futures.wait_all([channel.send(tensor, 1) for _ in range(200)])
        return until("received")
    futures = [channel.recv(0) for _ in range(200)]
    with stream_held():
        post("held")
        results = [future.wait(PATIENCE) for future in futures]
        assert threading.active_count() < 30
    post("received")
    assert all(values(result) == {1} for result in results)


@pytest.mark.parametrize("impatient", [0, 1])
@on_ranks(2)
def test_a_deadline_names_the_rank_whose_device_is_busy(rank, size, backend, impatient):
    device = use_device(backend)
    channel, tensor = Channel(), torch.ones(10, device=device)
    channel.all_gather(tensor).wait()

    def call():
        if rank != impatient:
            future = channel.all_gather(tensor if rank else None)
            post("called"), until("timed out")
            return future
        until("called")
        with pytest.raises(DeadlineError, match="rank 1, whose accelerator was busy") as caught:
            channel.all_gather(tensor if rank else None, timeout=1).wait()
        assert caught.value.ranks == [1] and "stopped answering" not in str(caught.value)
        post("timed out")

    with stream_held():
        future = call()
    assert future is None or values(future.wait()[1]) == {1}
    assert channel.all_gather(rank).wait() == [0, 1]
