"""Fuzzes the header and record parsers.

pip install atheris && python -m tests.support.fuzz_wire -max_total_time=60
"""

import contextlib
import inspect
import sys

from asyncobj._net import link
from asyncobj._protocol import wire


class Sink:
    """Takes what a link's reader delivers."""

    size = 9

    def __init__(self):
        self.frames, self.allocated = [], 0

    def receive(self, peer, frame):
        self.frames.append(frame)

    def allocate(self, peer, frame, sizes):
        if sum(sizes) > 2**16:
            raise ValueError("over max_bytes")
        self.allocated += sum(sizes)
        return [memoryview(bytearray(size)) for size in sizes]


def check(data):
    """Feed `data` to each parser, which may raise only WireError. Return how many took it."""
    accepted = 0
    # A fuzzer cannot guess a checksum, so the data also goes behind good headers.
    cut = data[0] if data else 0
    body, rest = data[1 : 1 + cut], data[1 + cut :]
    framed = wire.pack_header(wire.PAYLOAD, 0, 0, 0, len(body)) + body
    framed += wire.pack_header(wire.CHUNK, 0, 0, 0, len(rest) // 2) + rest
    for stream in (data, framed):
        with contextlib.suppress(wire.WireError):
            link.Reader(sink := Sink(), 0).feed(stream)
            assert all(0 <= r.src < Sink.size for frame in sink.frames for r in frame.records)
            accepted += 1
    with contextlib.suppress(wire.WireError):
        segments = wire.split(data)
        assert wire.join(segments) == data
        accepted += 1
    return accepted


if __name__ == "__main__":
    import atheris

    for owner in (wire, link.Reader):
        for function in vars(owner).values():
            if inspect.isfunction(function) and function.__module__.startswith("asyncobj"):
                atheris.instrument_func(function)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
