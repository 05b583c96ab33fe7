"""Seeded property tests of the codec and of the parser that reads what peers send."""

import pytest
import torch

from asyncobj import Channel
from asyncobj._net import link
from asyncobj._protocol import wire
from tests.support.fuzz_wire import Sink, check
from tests.support.objects import assert_same

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
seeded = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=200)

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.float16, torch.float64, torch.complex64]


@st.composite
def tensors(draw):
    """Any view at all of a storage: permuted, expanded, overlapping or with gaps."""
    shape = draw(st.lists(st.integers(0, 12), max_size=3))
    stride = [draw(st.sampled_from([0, 1, 2, 12, 144])) for _ in shape]
    storage = torch.arange(6000).remainder(251).to(draw(st.sampled_from(DTYPES)))
    return storage.as_strided(shape, stride, draw(st.integers(0, 9)))


leaves = st.none() | st.integers() | st.text() | st.binary(min_size=1) | tensors()
objects = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@seeded
@hypothesis.given(objects, st.booleans(), st.booleans())
def test_any_object_comes_back_the_same(obj, copy, weights_only):
    assert_same(Channel(copy=copy, weights_only=weights_only).all_gather(obj).wait(30), [obj])


@seeded
@hypothesis.given(st.lists(st.binary(), min_size=1))
def test_joined_segments_split_again(segments):
    assert wire.split(wire.join(segments)) == segments


numbers = st.integers(0, 2**64 - 1)
ranks = st.integers(0, Sink.size - 1)
small = st.builds(wire.Record, st.just(wire.INLINE), ranks, ranks | st.just(-1), st.binary())
segments = st.tuples(st.binary(min_size=1), st.binary(), st.binary()).map(
    lambda pieces: [memoryview(piece) for piece in pieces]
)
large = st.builds(wire.Record, st.just(wire.SEGMENTS), ranks, ranks, segments)
frames = st.builds(
    wire.Frame,
    st.integers(wire.SIZES, wire.LOSS),
    *[numbers] * 3,
    st.lists(small, max_size=3) | st.lists(large, min_size=1, max_size=1),
)


class Trickle(bytearray):
    """A socket that takes at most `limit` bytes at a time."""

    limit = 2**20

    def sendmsg(self, views, *_):
        taken = b"".join(views)[: self.limit]
        self.extend(taken)
        return len(taken)


def written(frames, limit=2**20):
    sock, writer = Trickle(), link.Writer()
    sock.limit = limit
    for frame in frames:
        writer.put(frame, None)
    while writer:
        writer.write(sock)
    return bytes(sock)


@seeded
@hypothesis.given(st.lists(frames, max_size=5), *[st.integers(1, 60)] * 3)
def test_frames_survive_any_cutting(frames, chunk, write_size, read_size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link, "CHUNK_BYTES", chunk)
        data = written(frames, write_size)
    sink = Sink()
    reader = link.Reader(sink, 0)
    for at in range(0, len(data), read_size):
        reader.feed(data[at : at + read_size])
    assert sink.frames == sorted(frames, key=lambda f: any(r.kind == wire.SEGMENTS for r in f[-1]))


@seeded
@hypothesis.given(frames, st.integers(0, 8 * wire.HEADER_SIZE - 1))
def test_any_flipped_bit_or_cut_in_a_header_is_refused_before_allocating(frame, bit):
    data = bytearray(written([frame]))
    with pytest.raises(wire.WireError, match="truncated"):
        wire.parse_header(data[: bit // 8])
    data[bit // 8] ^= 1 << bit % 8
    sink = Sink()
    with pytest.raises(wire.WireError, match="wire version" if bit // 8 in (4, 5) else "garbled"):
        link.Reader(sink, 0).feed(data)
    assert not sink.frames and not sink.allocated


@seeded
@hypothesis.given(st.binary(max_size=200))
def test_arbitrary_bytes_parse_or_raise_wire_error(data):
    assert check(data) <= 3
