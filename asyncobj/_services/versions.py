"""The protocol of `Channel.latest`: the root announces versions, and readers fetch them.

The root has at most one announcement and one value on its way to a reader. So a reader that is
slow or stopped costs it one version, and holds up nobody. The root is also a reader of its own.

Who may touch what: any thread may construct either end, call the publisher's `store` and `newest`,
and read the reader's `version`. The rest is for the thread that runs the loop.
"""

import asyncio
import contextlib
import enum

from asyncobj._errors import AsyncObjError, ClosedError
from asyncobj._protocol.requests import Encoded
from asyncobj._runtime.failures import clone
from asyncobj._services import records, tasks
from asyncobj._services.get_queue import Answer, GetQueue
from asyncobj._services.records import Header, Port, Record

_TO_ROOT, _TO_READER = 0, 1  # These are tags.


class _Says(enum.IntEnum):
    """Each side marks its last record, so that no receive or message is left behind."""

    # A reader says these.
    HEARD = 1
    FETCH = 2
    LEAVE = 3  # This is the last.
    # The root says these.
    VERSION = 4  # With the number, and whether the root has closed.
    VALUE = 5  # With the number.
    END = 6  # This answers LEAVE, and is the last.


class Reader:
    def __init__(self, port: Port, root: int) -> None:
        self.version = 0
        self._port = port
        self._root = root
        self._gets = GetQueue()
        self._is_fetching = False
        self._is_last = False  # Whether the root has closed, so that `version` is its last.
        self._error: BaseException | None = None  # Why this rank reads no more.

    async def run(self) -> None:
        """Follow the root until this rank has left, or the root is lost."""
        try:
            while self._on_record(await records.receive(self._port, self._root, _TO_READER)):
                self._advance()
        except AsyncObjError as error:
            self.fail(ClosedError("the root has closed it and gone") if self._is_last else error)

    def get(self, newer_than: int) -> "asyncio.Future[Answer]":
        """Ask for a version above `newer_than`. Cancelling the future withdraws the request."""
        answer = self._gets.add(newer_than)
        self._advance()
        return answer

    def leave(self, why: str) -> None:
        if not self._error:
            self._say(_Says.LEAVE)
            self.fail(ClosedError(why))

    def fail(self, error: BaseException) -> None:
        """Refuse every get, now and later."""
        if not self._error:
            self._error = clone(error)  # Its traceback would keep the last record alive.
        self._advance()

    def _on_record(self, record: Record) -> bool:
        """Return whether more follow."""
        match record.header:
            case [_Says.VERSION, version, is_last]:
                self.version = max(self.version, version)
                self._is_last = is_last
                if not is_last and not self._error:
                    self._say(_Says.HEARD)
            case [_Says.VALUE, version]:
                self.version = max(self.version, version)
                self._is_fetching = False
                self._gets.mark_due(version)
                # Loading uses a value up, so each get fetches one of its own.
                self._gets.answer_first_due(Answer(version, record.objects[0]))
            case [_Says.END]:
                return False
        return True

    def _advance(self) -> None:
        self._gets.mark_due(self.version)
        if self._error:
            self._gets.refuse_all(self._error)
            return
        if self._is_last:
            text = f"the root has closed it, and its last version is {self.version}"
            self._gets.refuse_undue(ClosedError(text))
        if self._gets.has_due() and not self._is_fetching:
            self._is_fetching = True
            self._say(_Says.FETCH)

    def _say(self, what: _Says) -> None:
        records.send(self._port, self._root, _TO_ROOT, [what])


class Publisher:
    def __init__(self, port: Port) -> None:
        self._port = port
        self._versions: dict[int, Encoded] = {0: b""}
        self._readers = set(range(port.size))  # Those that have neither left nor been lost.
        self._is_closed = False
        self._changed = tasks.Condition()

    def store(self, version: int, encoded: Encoded) -> None:
        """Keep only the highest version, in whatever order threads come here."""
        self._versions[version] = encoded
        for old in sorted(self._versions)[:-1]:
            self._versions.pop(old, None)

    def newest(self) -> tuple[int, Encoded]:
        return max(self._versions.copy().items(), key=lambda entry: entry[0])

    def announce(self) -> None:
        """Let the readers know of what has been stored."""
        self._changed.notify()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            # The root may exit next, so this waits neither for a task nor for earlier answers.
            for rank in self._readers:
                self._say(rank, [_Says.VERSION, self.newest()[0], True])
            self._changed.notify()

    async def run(self, own_reader: Reader) -> None:
        """Serve the readers until none is left, and then free the last version."""
        serving = [self._serve(rank) for rank in range(self._port.size)]
        try:
            await tasks.run_all(*serving, self._leave_last(own_reader))
        finally:
            self.store(self.newest()[0], b"")

    async def _leave_last(self, own_reader: Reader) -> None:
        """After closing, the root can still fetch its last version for as long as anyone can."""

        def is_unread() -> bool:
            return not self._readers or (self._is_closed and self._readers == {self._port.rank})

        await self._changed.until(is_unread)
        if self._readers:
            own_reader.leave("every rank has closed it")

    async def _serve(self, rank: int) -> None:
        has_heard = asyncio.Event()
        with contextlib.suppress(AsyncObjError):  # The reader is lost.
            await tasks.run_first(self._announce_to(rank, has_heard), self._answer(rank, has_heard))
            self._say(rank, [_Says.END])
        self._readers.remove(rank)
        if len(self._readers) <= 1:  # Only this matters to a waiter, and each reader has one.
            self._changed.notify()

    async def _announce_to(self, rank: int, has_heard: asyncio.Event) -> None:
        """This goes on until it is cancelled."""
        told = 0

        def has_news() -> bool:
            return self.newest()[0] > told and not self._is_closed

        while True:
            await self._changed.until(has_news)
            told = self.newest()[0]
            has_heard.clear()
            self._say(rank, [_Says.VERSION, told, False])
            await has_heard.wait()

    async def _answer(self, rank: int, has_heard: asyncio.Event) -> None:
        """Return once the reader has left."""
        while True:
            record = await records.receive(self._port, rank, _TO_ROOT)
            match record.header:
                case [_Says.HEARD]:
                    has_heard.set()
                case [_Says.FETCH]:
                    self._send_newest(rank)
                case [_Says.LEAVE]:
                    return

    def _send_newest(self, rank: int) -> None:
        """As a local variable of `_answer`, the value would stay alive until the next fetch."""
        version, encoded = self.newest()
        records.send(self._port, rank, _TO_READER, [_Says.VALUE, version], [encoded])

    def _say(self, rank: int, header: Header) -> None:
        records.send(self._port, rank, _TO_READER, header)
