"""One record in shared memory, which one process writes again and again and others read.

A record counts only if its checksum holds, so no fence is needed and a half-written one is
harmless. Reading changes nothing, so Ctrl-C may come at any line.
"""

import mmap
import struct
import zlib

from asyncobj._protocol.requests import MAX_INLINE

BYTES = 4 * MAX_INLINE  # Any call's inline objects fit. Only written pages take memory.

_HEAD = struct.Struct("<qqq")  # The serial number, the length of the data, and the checksum.


class Cell:
    def __init__(self, memory: mmap.mmap, at: int, terms: struct.Struct) -> None:
        """A record is a serial number above 0, some fields laid out as `terms`, and data."""
        self._memory, self._terms = memory, terms
        self._at, self._terms_at, self._data_at = at, at + _HEAD.size, at + _HEAD.size + terms.size

    def serial(self) -> int:
        return int(_HEAD.unpack_from(self._memory, self._at)[0])

    def write(self, serial: int, terms: tuple[int, ...], data: bytes) -> None:
        packed = self._terms.pack(*terms)
        self._memory[self._data_at : self._data_at + len(data)] = data
        checksum = zlib.crc32(data, zlib.crc32(packed, serial & 0xFFFF))
        self._memory[self._at : self._data_at] = _HEAD.pack(serial, len(data), checksum) + packed

    def read(self, serial: int) -> tuple[tuple[int, ...], bytes] | None:
        """Return the terms and the data of the record with this number, if it is there whole."""
        written, length, checksum = _HEAD.unpack_from(self._memory, self._at)
        if written != serial:
            return None
        body = self._memory[self._terms_at : self._data_at + length]
        if zlib.crc32(body, serial & 0xFFFF) != checksum:
            return None
        return self._terms.unpack_from(body), body[self._terms.size :]
