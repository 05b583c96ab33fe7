"""all_gather_single and all_gather_coalesced."""

import asyncio

import pytest
import torch
import torch.distributed as dist

from asyncobj import all_gather_coalesced, all_gather_single
from tests.support.objects import assert_same
from tests.support.ranks import BACKENDS, on_ranks, post, until, use_device


def mixed(rank, device):
    base = torch.arange(12, device=device) + rank
    dtypes = [torch.uint8, torch.float64, torch.bfloat16, torch.complex64, torch.uint16]
    return [base[:3] > 1, base[0], base[:0], base.view(3, 4).T, *(base.to(d) for d in dtypes)]


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks(1, 3)
def test_any_dtype_and_shape_in_order_with_torchs_collectives(rank, size, backend):
    device = use_device(backend)
    inputs, expected = mixed(rank, device), [mixed(src, device) for src in range(size)]
    for async_op in (False, True):
        outputs = [[torch.zeros_like(tensor) for tensor in inputs] for _ in range(size)]
        future = all_gather_coalesced(outputs, inputs, async_op=async_op)
        dist.all_reduce(total := torch.ones(1, device=device))
        assert (future.wait() is outputs) if async_op else future is None
        assert_same(outputs, expected)
        assert total.item() == size
        for i, tensor in enumerate(inputs):
            for shape in [(size, *tensor.shape), (size * tensor.numel(),)]:
                output = tensor.new_zeros(shape)
                future = all_gather_single(output, tensor, async_op=async_op)
                assert (future.wait() is output) if async_op else future is None
                assert_same(list(output.view(size, *tensor.shape)), [row[i] for row in expected])


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks(2)
async def test_await_does_not_block_the_loop(rank, size, backend):
    device = use_device(backend)
    warm_up = [[torch.zeros(2, device=device)] for _ in range(size + 1)]
    all_gather_coalesced(warm_up[1:], warm_up[0])  # NCCL's first launch of a kind waits for all
    if rank == 1:
        until("the loop runs")
    with torch.inference_mode():
        outputs = [[torch.zeros(2, device=device)] for _ in range(size)]
        inputs = [torch.full((2,), float(rank), device=device)]
        future = all_gather_coalesced(outputs, inputs, async_op=True)
    asyncio.get_running_loop().call_soon(post, "the loop runs")
    assert [row[0].tolist() for row in await future] == [[0, 0], [1, 1]]


@on_ranks(2)
def test_checks_name_the_index_and_send_nothing(rank, size):
    x = torch.ones(2)
    cases = [
        (([[x]], [x]), ValueError, "output_tensor_lists has length 1, expected 2"),
        (([[x], []], [x]), ValueError, r"lists\[1\] has length 0"),
        (([[x], [torch.ones(3)]], [x]), ValueError, r"\[1\]\[0\] has shape"),
        (([[x.int()], [x]], [x]), ValueError, r"\[0\]\[0\] has dtype"),
        (([[x], [x.to("meta")]], [x]), ValueError, r"\[1\]\[0\] is on device"),
        (([[x, x]] * 2, [x, x.to("meta")]), ValueError, r"input_tensor_list\[1\]"),
        (([[x], [x]], x), TypeError, "input_tensor_list"),
        (([x, x], [x]), TypeError, r"lists\[0\]"),
        (([[x], [1]], [x]), TypeError, r"\[1\]\[0\]"),
    ]
    singles = [
        ((torch.ones(3), x), ValueError, "shape"),
        ((torch.ones(4).int(), x), ValueError, "dtype"),
        ((torch.ones(8)[::2], x), ValueError, "contiguous"),
        (([x, x], x), TypeError, "output_tensor"),
    ]
    for call, table in [(all_gather_coalesced, cases), (all_gather_single, singles)] * rank:
        for args, kind, text in table:
            with pytest.raises(kind, match=text):
                call(*args)
    all_gather_single(output := torch.zeros(4, 1), x[:, None] * rank)
    assert output.flatten().tolist() == [0, 0, 1, 1]
    assert all_gather_coalesced([[], []], [], async_op=True).wait() == [[], []]


def test_with_no_process_group():
    assert all_gather_single(torch.zeros(2), torch.ones(2), async_op=True).wait().tolist() == [1, 1]
