"""The state machines of `Channel.latest`: the root announces versions, and readers fetch them.

The root has at most one announcement and one value on its way to a reader. So a reader that is
slow or stopped costs it one version, and holds up nobody.
"""

import enum
from functools import partial
from typing import Protocol

from asyncobj._errors import ClosedError
from asyncobj._protocol.requests import Encoded
from asyncobj._services import mail
from asyncobj._services.mail import Arrived, Header, Port

_TO_ROOT, _TO_READER = 0, 1  # These are tags.


class _Says(enum.IntEnum):
    # A reader says these.
    HEARD = 1
    FETCH = 2
    LEAVE = 3
    BYE = 4  # This answers END, and is the last.
    # The root says these.
    VERSION = 5  # With the number, and whether it is the last.
    VALUE = 6  # With the number.
    END = 7  # This is the last.


class Publisher:
    """Any thread may call `store` and `newest`."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self._versions: dict[int, Encoded] = {0: b""}
        self._told: dict[int, int] = {}  # The version that each reader was last told of.
        self._unanswered: set[int] = set()
        self._is_closed = False

    def start(self) -> None:
        self._told = dict.fromkeys(range(self._port.size), 0)
        for rank in self._told:
            on_record, on_lost = partial(self._on_record, rank), partial(self._on_lost, rank)
            mail.Listener(self._port, rank, _TO_ROOT, on_record, on_lost)

    def store(self, version: int, encoded: Encoded) -> None:
        self._versions[version] = encoded
        for old in sorted(self._versions)[:-1]:
            self._versions.pop(old, None)

    def newest(self) -> tuple[int, Encoded]:
        return max(self._versions.copy().items(), key=lambda entry: entry[0])

    def announce(self) -> None:
        for rank in self._told:
            self._announce_to(rank)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            # The root may exit next, so this does not wait for earlier answers.
            for rank in self._told:
                self._say(rank, [_Says.VERSION, self.newest()[0], True])
            self._end_if_unread()

    def _announce_to(self, rank: int) -> None:
        version = self.newest()[0]
        if version > self._told[rank] and rank not in self._unanswered and not self._is_closed:
            self._told[rank] = version
            self._unanswered.add(rank)
            self._say(rank, [_Says.VERSION, version, False])

    def _on_record(self, rank: int, header: Header, _: list[Arrived]) -> bool:
        match header if rank in self._told else None:
            case [_Says.HEARD]:
                self._unanswered.discard(rank)
                self._announce_to(rank)
            case [_Says.FETCH]:
                version, encoded = self.newest()
                mail.send(self._port, rank, _TO_READER, [_Says.VALUE, version], [encoded])
            case [_Says.LEAVE]:
                self._say(rank, [_Says.END])
                self._on_lost(rank)
        return bool(header[0] != _Says.BYE)

    def _on_lost(self, rank: int, _: object = None) -> None:
        self._told.pop(rank, None)
        self._end_if_unread()

    def _end_if_unread(self) -> None:
        if self._is_closed and self._told.keys() == {self._port.rank}:
            self._told.clear()
            self._say(self._port.rank, [_Says.END])
        if not self._told:
            self.store(self.newest()[0], b"")

    def _say(self, rank: int, header: Header) -> None:
        mail.send(self._port, rank, _TO_READER, header)


class Get(Protocol):
    newer_than: int

    def take(self, version: int, value: Arrived) -> None: ...

    def refuse(self, error: Exception) -> None: ...


class Reader:
    """Other threads may read `version`."""

    def __init__(self, port: Port, root: int) -> None:
        self.version = 0
        self._port = port
        self._root = root
        self._gets: dict[Get, None] = {}
        self._is_fetching = False
        self._is_last = False  # Whether the root has closed, so that `version` is its last.
        self._error: Exception | None = None

    def start(self) -> None:
        mail.Listener(self._port, self._root, _TO_READER, self._on_record, self._on_lost)

    def add(self, get: Get) -> None:
        self._gets[get] = None
        self._serve()

    def withdraw(self, get: Get) -> None:
        self._gets.pop(get, None)

    def leave(self) -> None:
        if not self._error:
            self._say(_Says.LEAVE)
            self.fail(ClosedError("this rank has closed it"))

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._serve()

    def _serve(self) -> None:
        for get in list(self._gets):
            is_there = self.version > get.newer_than
            if self._error or (self._is_last and not is_there):
                del self._gets[get]
                last = ClosedError(
                    f"the root has closed it, and its last version is {self.version}"
                )
                get.refuse(self._error or last)
            elif is_there and not self._is_fetching:
                self._is_fetching = True
                self._say(_Says.FETCH)

    def _on_record(self, header: Header, objects: list[Arrived]) -> bool:
        match header:
            case [_Says.VERSION, version, is_last]:
                self.version, self._is_last = max(self.version, version), is_last
                if not is_last and not self._error:
                    self._say(_Says.HEARD)
            case [_Says.VALUE, version]:
                self.version, self._is_fetching = max(self.version, version), False
                # Loading uses a value up, so each get has one of its own.
                if get := next((get for get in self._gets if get.newer_than < version), None):
                    del self._gets[get]
                    get.take(version, objects[0])
            case [_Says.END]:
                self._say(_Says.BYE)
                self.fail(ClosedError("every rank has closed it"))
        self._serve()
        return bool(header[0] != _Says.END)

    def _on_lost(self, error: Exception) -> None:
        self.fail(ClosedError("the root has closed it and gone") if self._is_last else error)

    def _say(self, what: _Says) -> None:
        mail.send(self._port, self._root, _TO_ROOT, [what])
