"""Fuzzes the parser that reads what peers send.

pip install atheris && python -m tests.support.fuzz_wire -max_total_time=60
"""

import contextlib
import inspect
import sys

from asyncobj._protocol import frames, wire

GROUP_SIZE = 9


def check(data):
    """Parse `data`, which may raise only WireError. Return the frames that were accepted."""
    accepted = []
    # A fuzzer cannot guess a checksum, so the data also goes behind a good header.
    code, body = (data[0] if data else 0) % len(wire.FRAME_TYPES), data[1:]
    for stream in (data, wire.pack_header(code, len(body)) + body):
        with contextlib.suppress(wire.WireError):
            accepted += wire.parse(memoryview(stream), GROUP_SIZE)[0]
    for frame in accepted:
        assert wire.parse(memoryview(wire.pack(frame)), GROUP_SIZE)[0] == [frame]
        if isinstance(frame, frames.Sizes):
            assert all(part.src < GROUP_SIZE and part.dst < GROUP_SIZE for part in frame.parts)
    return accepted


if __name__ == "__main__":
    import atheris

    for function in vars(wire).values():
        if inspect.isfunction(function) and function.__module__ == wire.__name__:
            atheris.instrument_func(function)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
