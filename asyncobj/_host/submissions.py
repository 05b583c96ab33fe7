"""The calls that the engine has yet to get, and the work that their callers do ahead of it.

One append to the queue commits a call and gives it its place in the order. If a `Lookahead` can
follow the call, its caller then writes its frames to the logs, and its waiter reads the answers.

Both only save time. A frame that is written twice is ignored, and so is a result that is delivered
twice. So if a caller is interrupted or stopped anywhere here, the I/O thread just does it all.
"""

import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from asyncobj._call.call import Call
from asyncobj._call.loading import Contents
from asyncobj._compat import system
from asyncobj._host.log import LogReader, LogWriter
from asyncobj._host.polling import Polling
from asyncobj._protocol import wire
from asyncobj._protocol.engine import Engine
from asyncobj._protocol.lookahead import CannotTell, Lookahead
from asyncobj._protocol.outbox import MAX_WINDOW
from asyncobj._protocol.requests import Contribution, Send
from asyncobj._runtime import call_site
from asyncobj._runtime.io_thread import IoThread

SPIN_PER_RANK = 0.001  # Ranks that share a core each need their turn on it.
_MAX_AHEAD = MAX_WINDOW // 4  # Past this many bytes, the engine is due to return credit.
# A spin is long if it uses this much of a core, beyond the time to copy what it has waited for.
_LONG_SPIN, _COPY_PER_BYTE = 0.0005, 4e-9
# How many waits do not spin, by the number of long spins less the short ones since.
_SKIPS = (0, 0, 0, 4, 16, 64)

Submission = tuple[Call, Contribution | None]  # With None, the call is being withdrawn.

# The others come from reading an engine while it changes, or a log while it is being freed.
_CANNOT_TELL = (CannotTell, RuntimeError, LookupError, StopIteration, wire.WireError)


class _Progress:
    """How far a lookahead has got. One thread has it at a time, and drops it if interrupted."""

    def __init__(self, epoch: object, lookahead: Lookahead) -> None:
        self.epoch = epoch
        self.lookahead = lookahead
        self.followed = 0  # The number of submissions.
        self.offsets: dict[int, int] = {}  # In each peer's log.


class Submissions:
    def __init__(self, io: IoThread, size: int, polling: Polling) -> None:
        # The I/O thread sets these two.
        self.engine: Engine | None = None
        self.logs: dict[int, tuple[LogReader, LogWriter]] = {}
        self._io = io
        self._polling = polling
        self._spin_time = SPIN_PER_RANK * size
        self._queue: list[Submission] = []
        self._progress: dict[object, _Progress] = {}  # By epoch. A thread takes it out to use it.
        self._waiting_sites: set[object] = set()  # The call sites whose last call was waited for.
        self._long_spins = self._skips_left = 0

    def add(self, call: Call, contribution: Contribution | None) -> None:
        self._queue.append((call, contribution))
        try:
            if progress := self._follow(call):
                self._progress[progress.epoch] = progress
        except _CANNOT_TELL as error:
            if not call_site.is_own(error):
                raise
        if contribution is None or not call.is_written:
            return self._polling.stop()
        if type(call.request.action) is Send:
            call.deliver({})
            call.is_delivered_early = True
        elif call.request.site in self._waiting_sites:
            self._waiting_sites.discard(call.request.site)
        else:  # Its future may be read in a way that does not look ahead, as `wait_all` does.
            return self._polling.stop()
        if not self._polling.is_on:
            self._polling.wake()

    def take(self) -> list[Submission]:
        """Empty the queue. This is for the I/O thread."""
        taken = self._queue.copy()
        del self._queue[: len(taken)]
        self._progress.clear()
        return taken

    def look_ahead(self, call: Call, give_up_at: float) -> Iterator[Contents | None]:
        """Yield None for each look that finds nothing, and at last the result, if it comes soon."""
        self._waiting_sites.add(call.request.site)
        try:
            contents = None if call.outcome or call.phase != "sizes" else self.look(call)
            if contents is None and self._skips_left:
                self._skips_left -= 1
            elif contents is None:
                contents = yield from self._spin(call, give_up_at)
        except CannotTell:
            contents = None
        if contents is not None:
            self._polling.last_look = time.monotonic()
            yield contents
            call.is_delivered_early = True
        elif call.phase == "sizes" and not call.outcome and self._polling.may_be_on():
            self._polling.stop()  # The waiter is about to sleep.

    def _spin(self, call: Call, give_up_at: float) -> Generator[None, None, Contents | None]:
        began, contents = time.thread_time(), None
        deadline = call.request.started + call.request.timeout
        give_up_at = min(time.monotonic() + self._spin_time, give_up_at, deadline)
        while contents is None and call.phase == "sizes" and not call.outcome:
            self._polling.last_look = now = time.monotonic()
            if now > give_up_at:
                break
            system.yield_processor()
            yield
            contents = self.look(call)
        nbytes = sum(map(len, contents.values())) if contents else 0
        if time.thread_time() - began > _LONG_SPIN + nbytes * _COPY_PER_BYTE:
            self._long_spins = min(self._long_spins + 1, len(_SKIPS) - 1)
            self._skips_left = _SKIPS[self._long_spins]
        else:
            self._long_spins = max(self._long_spins - 1, 0)
        return contents

    def look(self, call: Call) -> Contents | None:
        """Return what the engine will deliver to a call, or None if that is not known yet."""
        epoch = self._io.epoch
        try:
            if not (progress := self._follow(None)):
                return None
            lookahead, offsets = progress.lookahead, progress.offsets
            for peer in lookahead.sources(call.request):
                reader = self.logs[peer][0]
                frames, offsets[peer] = reader.read(offsets.get(peer, reader.offset))
                if offsets[peer] - reader.offset > _MAX_AHEAD:
                    self._polling.wake()
                for frame in frames:
                    lookahead.receive(peer, frame)
            contents = lookahead.result(call.request)
        except _CANNOT_TELL as error:
            if not call_site.is_own(error):
                raise
            if self._io.epoch is epoch:
                raise CannotTell from None
            return None
        if self._io.epoch is not progress.epoch:
            return None
        self._progress[progress.epoch] = progress
        return contents

    def _follow(self, own: Call | None) -> _Progress | None:
        """Bring a lookahead up to date with the queue, and write the frames of the call `own`.

        There is none while the I/O thread is handling an event.
        """
        epoch, engine = self._io.epoch, self.engine
        if engine is None or (engine.size > 1 and not self.logs):
            raise CannotTell
        if epoch is None:
            return None
        progress = self._progress.pop(epoch, None) or _Progress(epoch, Lookahead(engine, self.logs))
        for call, contribution in self._queue[progress.followed :]:
            if contribution is None or call.is_started or not (call.is_written or call is own):
                break
            frames = progress.lookahead.start(call.request, contribution)
            progress.followed += 1
            if not call.is_written:
                if self._io.epoch is not epoch or not self._write(frames):
                    return None
                call.is_written = True
        return progress

    def _write(self, frames: Mapping[int, Any]) -> bool:
        packed, data = None, b""
        for peer, frame in frames.items():
            if frame is not packed:
                packed, data = frame, wire.pack(frame)
            if not self.logs[peer][1].append(data):
                return False
        return True
