"""The logs through which two ranks of one machine pass the first frame of each call.

A log is a file in memory that one process appends to and another reads. Unlike a socket, it takes a
whole frame in one step from any thread, and reading it changes nothing. So the thread that makes a
call can write its frame, and a thread that waits can read ahead of the engine.

Each log has one writing process. A writer that dies in mid-frame therefore spoils only its end, and
all that came before stays readable. The reader frees what its engine has taken. A log holds no more
than a socket's queue would: the credit for messages, and one frame for each pending collective.
"""

import os

from asyncobj._compat import system
from asyncobj._host.payloads.shared_files import SharedFile
from asyncobj._protocol import wire
from asyncobj._protocol.frames import Frame
from asyncobj._protocol.link_frames import LinkFrame

Frames = list[Frame | LinkFrame]

_READ_BYTES = 2**14
_FREE_BYTES = 2**18  # The reader frees this much at a time.


class LogWriter:
    def __init__(self, file: SharedFile, wakeup: SharedFile) -> None:
        self._file, self._wakeup = file, wakeup
        self._is_broken = False

    def append(self, data: bytes) -> bool:
        """Write a frame and wake the reader. After one failure, nothing more is written."""
        if self._is_broken or not system.append(self._file.descriptor, data):
            self._is_broken = True
            return False
        system.set_event(self._wakeup.descriptor)
        return True


class LogReader:
    def __init__(self, group_size: int) -> None:
        self.file = SharedFile(system.create_log_file())
        self.offset = 0  # The engine has had every frame before this.
        self._group_size = group_size
        self._freed = 0
        self._parsed: dict[int, tuple[Frames, int]] = {}  # What `read` has returned, by offset.

    def read(self, offset: int) -> tuple[Frames, int]:
        """Return some of the whole frames at `offset`, and where they end. Any thread may ask."""
        if parsed := self._parsed.get(offset):
            return parsed
        if not (data := os.pread(self.file.descriptor, _READ_BYTES, offset)):
            return [], offset
        frames, used = wire.parse(data, self._group_size)
        if not frames and len(data) == _READ_BYTES:
            data = os.pread(self.file.descriptor, wire.frame_size(data), offset)
            frames, used = wire.parse(data, self._group_size)
        if frames:
            self._parsed[offset] = frames, offset + used
        return frames, offset + used

    def take(self) -> Frames:
        """Return the frames that the engine has yet to get. This is for the I/O thread."""
        taken: Frames = []
        while (parsed := self.read(self.offset))[0]:
            taken += parsed[0]
            self.offset = parsed[1]
        self._parsed.clear()
        if (unused := self.offset - self.offset % _FREE_BYTES) > self._freed:
            system.free_range(self.file.descriptor, self._freed, unused)
            self._freed = unused
        return taken
