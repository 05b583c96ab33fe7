"""Every dtype of torch's crosses between ranks, by each transport and at each size."""

import pytest

from asyncobj import Channel
from tests.support.dtypes import DTYPES, contents, tensor_of
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("transport", ["host", "group"])
@on_ranks(3)
def test_every_dtype_arrives_bit_for_bit(rank, size, transport, weights_only):
    channel = Channel(transport=transport, weights_only=weights_only)
    for dtype in DTYPES:
        # The tensors are in the pickle, in a batch, in inline segments, and in a payload.
        for count, nbytes in [(1, 48), (19, 48), (2, 2064), (1, 270_000)]:
            tensors = [tensor_of(dtype, nbytes // dtype.itemsize, seed) for seed in range(count)]
            # The odd byte puts all that follows it out of alignment in a flat buffer.
            _, arrived = channel.broadcast((b"x", tensors) if rank == 0 else None).wait()
            assert list(map(contents, arrived)) == list(map(contents, tensors)), (dtype, nbytes)
