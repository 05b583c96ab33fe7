"""Every path through the codec gives the same result for every dtype."""

import numpy as np
import pytest
import torch

from asyncobj import Channel
from asyncobj._codec.dump import IN_BAND_BYTES
from tests.support.dtypes import DTYPES, QUANTIZED, contents, tensor_of

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OPTIONS = [{}, {"copy": False}, {"weights_only": True}, {"map_location": "cpu"}]
# Batching begins with the 17th tensor.
COUNTS = [1, 16, 17, 19]


def with_attribute(tensor):
    tensor.note = "kept"
    return tensor


FORMS = {
    "whole": lambda x: x,
    "rows": lambda x: x.view(1, -1),
    "scalar": lambda x: x[-1],
    "empty": lambda x: x[:0],
    "offset": lambda x: x[1:],
    "gaps": lambda x: x[::2],
    "transposed with gaps": lambda x: x[: len(x) // 4 * 4].view(2, len(x) // 4 * 2)[:, ::2].T,
    "expanded": lambda x: x[0].expand(3),
    "attribute": lambda x: with_attribute(x[::2]),
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
}


def forms_for(dtype):
    # Torch packs several of these values in a byte, which its views do not allow for.
    return ["whole"] if dtype in (torch.quint4x2, torch.quint2x4) else list(FORMS)


def lengths_for(dtype):
    """These are on both sides of the limit of the pickle, for a whole tensor and for half."""
    limit = IN_BAND_BYTES // dtype.itemsize
    return [1, limit - 1, limit, 2 * limit - 2, 2 * limit]


def assert_arrives(tensors, options):
    arrived = Channel(**options).broadcast(tensors).wait(30)
    assert list(map(contents, arrived)) == list(map(contents, tensors))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_form_and_size_alone_and_after_batching_has_begun(dtype):
    lengths = lengths_for(dtype)
    for options in OPTIONS:
        tensors = [FORMS[form](tensor_of(dtype, n)) for form in forms_for(dtype) for n in lengths]
        for start in range(0, len(tensors), COUNTS[1]):
            assert_arrives(tensors[start : start + COUNTS[1]], options)
        assert_arrives([torch.ones(1) for _ in range(COUNTS[1])] + tensors, options)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype not in QUANTIZED], ids=str)
def test_every_dtype_arrives_on_another_device(dtype):
    tensors = [tensor_of(dtype, n) for n in lengths_for(dtype) for _ in range(COUNTS[-1])]
    arrived = Channel(map_location="meta").broadcast(tensors).wait(30)
    assert [(x.dtype, x.shape, x.is_meta) for x in arrived] == [
        (dtype, x.shape, True) for x in tensors
    ]


@st.composite
def runs(draw):
    dtype = draw(st.sampled_from(DTYPES))
    form = FORMS[draw(st.sampled_from(forms_for(dtype)))]
    length = draw(st.sampled_from(lengths_for(dtype)) | st.integers(1, 9))
    return [form(tensor_of(dtype, length, seed)) for seed in range(draw(st.sampled_from(COUNTS)))]


@hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=150)
@hypothesis.given(st.lists(runs(), min_size=1, max_size=4), st.sampled_from(OPTIONS), st.randoms())
def test_any_mix_of_dtypes_counts_and_sizes(runs, options, random):
    tensors = [tensor for run in runs for tensor in run]
    random.shuffle(tensors)
    assert_arrives(tensors, options)


NUMPY_DTYPES = [*"?bBhHiIlLefdgFDG", ">i4", ">f8", "M8[s]", "m8[ns]", "S3", "U2", "V3", "i1,>f8"]


@pytest.mark.parametrize("dtype", list(map(np.dtype, NUMPY_DTYPES)), ids=str)
def test_every_dtype_of_numpys(dtype):
    limit = -(-IN_BAND_BYTES // dtype.itemsize)
    arrays = []
    for length in (1, limit - 1, limit, 10 * limit):
        base = (np.arange(4 * length) % 99).astype(dtype)
        frozen = np.frombuffer(base.tobytes(), dtype)[:length]
        arrays += [base[:length], base[:0], base[0, ...], base[::4], base.reshape(2, -1).T, frozen]
    for sent, arrived in zip(arrays, Channel().broadcast(arrays).wait(30), strict=True):
        assert (arrived.dtype, arrived.shape) == (sent.dtype, sent.shape)
        assert np.array_equal(arrived, sent) and arrived.flags.writeable
