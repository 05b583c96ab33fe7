"""The ways in which a piece of a payload crosses to a peer. Each keeps its pieces in order."""

import abc
import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from asyncobj._codec import memory
from asyncobj._compat import system
from asyncobj._host.link import Link
from asyncobj._host.payloads import shared_files
from asyncobj._host.payloads.payload import HostPayload
from asyncobj._host.payloads.shared_files import SharedFile
from asyncobj._protocol import wire
from asyncobj._protocol.link_frames import Piece
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared
from asyncobj._runtime.workers import SerialQueue

OnPiece = Callable[[bool], None]  # Says whether a piece has come whole.

_FILE_PIECE = 2**21


class CarrierKind(enum.IntEnum):
    LINK = 1
    FILE = 2
    GLOO = 3


class Carrier(abc.ABC):
    """Its methods and the callbacks that it is given all run on the I/O thread."""

    def __init__(self, link: Link) -> None:
        self.link = link

    @abc.abstractmethod
    def piece_bytes(self, payload: HostPayload) -> int: ...

    @abc.abstractmethod
    def send(self, piece: Piece, payload: HostPayload, failed: Callable[[], None]) -> None:
        """Announce a piece on the link and move it, or else call `failed` later.

        In a shortage this may raise instead, and has then done nothing.
        """

    @abc.abstractmethod
    def receive(self, piece: Piece, targets: Sequence[memoryview] | None, done: OnPiece) -> None:
        """Move an announced piece into `targets`. With None, drop it and do not call `done`."""

    def answered(self, transfer: int, start: int) -> None:  # noqa: B027
        """The peer has no more use for a piece."""

    def close(self) -> None:  # noqa: B027
        pass


class LinkCarrier(Carrier):
    """Puts the bytes in the frame. This suits small payloads, and it always works."""

    def piece_bytes(self, payload: HostPayload) -> int:
        return 2**18

    def send(self, piece: Piece, payload: HostPayload, failed: Callable[[], None]) -> None:
        self.link.send(piece._replace(data=b"".join(payload.slice(piece.start, piece.stop))))

    def receive(self, piece: Piece, targets: Sequence[memoryview] | None, done: OnPiece) -> None:
        if targets is not None:
            memory.copy_all(targets, [memoryview(piece.data)])
            done(len(piece.data) == piece.stop - piece.start)


class FileCarrier(Carrier):
    """Passes a shared file. The frame's data is the piece's offset in it."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._writing = SerialQueue()
        self._reading = SerialQueue()
        self._own_files: dict[tuple[int, int], SharedFile] = {}

    def piece_bytes(self, payload: HostPayload) -> int:
        return payload.nbytes if payload.file else _FILE_PIECE

    def send(self, piece: Piece, payload: HostPayload, failed: Callable[[], None]) -> None:
        if payload.file:
            data = wire.pack_numbers([piece.start])
            return self.link.send(piece._replace(data=data), file=payload.file)
        views = payload.slice(piece.start, piece.stop)

        def announce(file: SharedFile | None) -> None:
            if file is None:
                return failed()
            self._own_files[piece.transfer, piece.start] = file
            self.link.send(piece._replace(data=wire.pack_numbers([0])), file=file)

        def write() -> None:
            file = shared_files.write(views, may_exceed_limit=True)
            shared(IoThread).post(partial(announce, file))

        self._writing.submit(write)

    def receive(self, piece: Piece, targets: Sequence[memoryview] | None, done: OnPiece) -> None:
        file, (offset,) = self.link.files.popleft(), wire.parse_numbers(piece.data)

        def read() -> bool:
            try:
                if file and targets:
                    system.read_file(file.descriptor, targets, offset)
                    return True
            except OSError:
                pass  # The sender then takes another way.
            return False

        if targets is None:
            return
        # A short read takes less time than changing threads. Only a first piece overtakes none.
        if piece.start == 0 and piece.stop <= _FILE_PIECE:
            done(read())
        else:
            self._reading.submit(lambda: shared(IoThread).post(partial(done, read())))

    def file_of(self, transfer: int, payload: HostPayload) -> SharedFile:
        """Return the file that holds a payload which went in one piece."""
        return self._own_files.get((transfer, 0)) or cast(SharedFile, payload.file)

    def answered(self, transfer: int, start: int) -> None:
        file = self._own_files.pop((transfer, start), None)
        if file:
            shared_files.recycle(file)

    def close(self) -> None:
        self._own_files.clear()
