"""Seeded property tests of the codec and of the parser that reads what peers send."""

import pytest
import torch

from asyncobj import Channel
from asyncobj._codec import inline, memory
from asyncobj._codec.dump import Capture
from asyncobj._host.payloads.payload import HostPayload
from asyncobj._protocol import frames, wire
from tests.support.fuzz_wire import GROUP_SIZE, check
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
@hypothesis.given(st.lists(st.binary()))
def test_joined_segments_split_again(segments):
    capture = Capture(max_bytes=2**30)
    capture.chunks, capture.segments = [b"\x80", b"a pickle"], [memoryview(s) for s in segments]
    assert inline.split(inline.join(capture)) == [b"\x80a pickle", *segments]


@seeded
@hypothesis.given(st.lists(st.binary(), min_size=1), st.data())
def test_any_range_of_a_payload_lands_in_its_place(segments, data):
    whole = b"".join(segments)
    start, stop = sorted(data.draw(st.integers(0, len(whole))) for _ in range(2))
    sizes = [len(segment) for segment in segments]
    targets = [memoryview(bytearray(size)) for size in sizes]
    memory.copy_all(HostPayload(sizes, targets).slice(start, stop), [memoryview(whole[start:stop])])
    assert b"".join(targets) == bytes(start) + whole[start:stop] + bytes(len(whole) - stop)


ranks = st.integers(0, GROUP_SIZE - 1)
parts = st.builds(
    frames.Part, st.sampled_from(frames.Kind), ranks, ranks | st.just(-1), st.binary()
)
fields = {"data": st.binary(), "parts": st.lists(parts, max_size=3)}
any_frame = st.one_of(
    st.builds(kind, *[fields.get(name, st.integers(-1, 2**63 - 1)) for name in kind._fields])
    for kind in wire.FRAME_TYPES
)


@seeded
@hypothesis.given(st.lists(any_frame, max_size=5), st.integers(1, 60))
def test_frames_survive_any_cutting(sent, read_size):
    data, unparsed, received = b"".join(map(wire.pack, sent)), b"", []
    for at in range(0, len(data), read_size):
        unparsed += data[at : at + read_size]
        parsed, used = wire.parse(memoryview(unparsed), GROUP_SIZE)
        received, unparsed = received + parsed, unparsed[used:]
    assert [(type(frame), frame) for frame in received] == [(type(frame), frame) for frame in sent]


@seeded
@hypothesis.given(any_frame, st.integers(0, 8 * wire.HEADER_SIZE - 1))
def test_any_flipped_bit_or_cut_in_a_header_gives_no_frame(frame, bit):
    data = bytearray(wire.pack(frame))
    assert wire.parse(memoryview(data[: bit // 8]), GROUP_SIZE) == ([], 0)
    data[bit // 8] ^= 1 << bit % 8
    with pytest.raises(wire.WireError, match="wire version" if bit // 8 in (4, 5) else "garbled"):
        wire.parse(memoryview(data), GROUP_SIZE)


@seeded
@hypothesis.given(any_frame, st.binary(max_size=200))
def test_a_good_body_parses_and_any_other_parses_or_raises_wire_error(frame, junk):
    code = bytes([wire.FRAME_TYPES.index(type(frame))])
    assert check(code + wire.pack(frame)[wire.HEADER_SIZE :]) == [frame]
    assert all(type(parsed) is type(frame) for parsed in check(code + junk))
