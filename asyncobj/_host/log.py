"""A log: a file in memory that one process appends frames to, and others of its machine read.

Unlike a socket, it takes a whole frame in one step from any thread, and reading it changes nothing.
So the thread that makes a call can write its frame, and any thread can read the answers. A writer
that dies in mid-frame spoils only the log's end, and all that came before stays readable.

Who may touch what: any thread may call `LogWriter.append` and `LogReader.read`. All other methods
are for the I/O thread.
"""

import contextlib
import copy
import errno
import os
from collections.abc import Callable
from typing import Any

from asyncobj._compat import system
from asyncobj._host import log_format
from asyncobj._host.payloads.shared_files import SharedFile
from asyncobj._protocol.frames import Envelope, Sizes
from asyncobj._protocol.wire import WireError

FREE_BYTES = 2**18  # A log is freed in steps of this size.
_READ_BYTES = 2**14


class LogWriter:
    """It frees the start of the log once every reader has said that it is past that."""

    # For a log of messages, a number that all envelopes before it have been written. A slow thread
    # may put back an earlier one, which is still true.
    envelopes_written = 0

    def __init__(self) -> None:
        """This raises OSError where the system cannot provide a log."""
        self.file = SharedFile(system.create_log_file())
        if system.limits_file_sizes():  # A log's length only ever grows.
            raise OSError(errno.EFBIG, "this process has a limit on the size of its files")
        self.wakeup = SharedFile(system.create_event())
        self._failures: list[int] = []
        self._needed_from: dict[int, int] = {}  # By reader.
        self._freed = 0

    def append(self, frame: Sizes | Envelope) -> bool:
        """Write a frame and wake the readers. After one failure, nothing more is written."""
        if not self._failures:
            system.append(self.file.descriptor, log_format.pack(frame), self._failures)
        # Another thread's write may have failed since the check, and no reader gets past that one.
        if self._failures:
            return False
        system.set_event(self.wakeup.descriptor)
        return True

    def add_reader(self, peer: int) -> int:
        """Return the offset at which the peer is to begin."""
        # An append keeps the GIL, so the length that this sees is the end of a frame.
        self._needed_from[peer] = system.file_length(self.file.descriptor)
        return self._needed_from[peer]

    def on_read(self, peer: int, offset: int) -> None:
        self._needed_from[peer] = offset
        self._free()

    def remove_reader(self, peer: int) -> None:
        self._needed_from.pop(peer, None)
        self._free()

    def _free(self) -> None:
        needed_from = min(self._needed_from.values(), default=0)
        unused = needed_from - needed_from % FREE_BYTES
        if unused > self._freed:
            system.free_range(self.file.descriptor, self._freed, unused)
            self._freed = unused


class LogReader:
    def __init__(
        self,
        peer: int,
        file: SharedFile,
        offset: int,
        group_size: int,
        file_frame: Callable[[int, Any], None],
    ) -> None:
        """`file_frame` is that of `SharedState`, which ignores a frame that it has had before."""
        self.peer = peer
        self._file = file
        self._group_size = group_size
        self._file_frame = file_frame
        # Every frame before either of these two has been filed. Any thread writes the first, and a
        # slow one may move it back, even into a part that has been freed. The I/O thread alone
        # writes the second, and lets nothing after it be freed.
        self._offset = offset
        self._confirmed = offset
        self._reported = offset

    def read(self) -> bool:
        """File some of the frames that are new. Return whether there were any."""
        offset = max(self._offset, self._confirmed)
        data = os.pread(self._file.descriptor, _READ_BYTES, offset)
        if not data:
            return False
        frames, used = log_format.parse(data, self._group_size)
        if not frames and len(data) == _READ_BYTES:
            data = os.pread(self._file.descriptor, log_format.declared_size(data), offset)
            frames, used = log_format.parse(data, self._group_size)
        for frame in frames:
            self._file_frame(self.peer, frame)
        # This comes last, so that another thread repeats whatever this one is stopped in.
        self._offset = offset + used
        return bool(frames)

    def unconfirmed_bytes(self) -> int:
        """Return how far waiters have read ahead of the I/O thread."""
        return self._offset - self._confirmed

    def read_to_end(self) -> int | None:
        """File all new frames. Return an offset to tell the writer of, if it is time for that."""
        while self.read():
            pass
        self._confirmed = max(self._offset, self._confirmed)
        if self._confirmed - self._reported < FREE_BYTES:
            return None
        self._reported = self._confirmed
        return self._reported

    def close(self) -> None:
        """File the last frames that count. No thread files a new one after this has returned.

        A waiter may be stopped between reading a frame and filing it. It then either finds that
        frames are ignored, or has read its frame before the last reading here, and only repeats it.
        """
        last = copy.copy(self)
        self._file_frame = lambda peer, frame: None
        with contextlib.suppress(WireError):
            last.read_to_end()
