"""A user's call from start to finish: capture on the caller's thread, then the result and future.

Between the two a transport has it. It stays among the transport's pending calls until the future is
done and the transport has let go of its memory.
"""

import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, Protocol

import torch

from asyncobj import _devices
from asyncobj._codec import load
from asyncobj._codec.dump import Capture
from asyncobj._errors import ClosedError, name_ranks
from asyncobj._protocol import wire
from asyncobj._protocol.call import FROM_ROOT, ONE_EACH, TO_EVERYONE, TO_ROOT, Call, Op
from asyncobj._protocol.faults import (
    size_error,
)
from asyncobj._protocol.streams import MAX_TAG
from asyncobj._protocol.wire import EVERYONE, Record
from asyncobj._runtime import call_site, options, trace, workers
from asyncobj._runtime.future import Future
from asyncobj._runtime.options import Options

END = object()  # what a collector's receive gives once its rank has closed

_ONE_OBJECT = FROM_ROOT | {Op.RECV, Op.REDUCE, Op.ALL_REDUCE}


class Transport(Protocol):
    rank: int
    size: int
    timeout: float
    closed: bool
    pending: dict["Request", None]

    def submit(self, call: "Request", group: Any) -> None: ...

    def shut(self, store_lives_on: bool) -> None:
        """Stop at once and free what is held. The caller fails what is still pending."""


class Request(Call):
    each = False  # the object is a list whose items are pickled apart
    wants_objects = True
    device: torch.device | None = None  # for the group transport's buffers
    fold: Callable[[Any, Any], Any] | None = None
    out: Any = None  # the list to fill
    answer: Any = None  # the future's value, if not the objects or `out`
    problem: str | None = None  # why this rank cannot do its part, for the other ranks
    sent = received = 0
    take_back: Callable[["Request"], None] | None = None  # set by a transport that can
    _released = False
    _overwritten: Any = ()

    def __init__(self, op: Op, operation: str, options: Options, transport: Transport) -> None:
        super().__init__(op, options.channel, transport.rank, transport.size, time.monotonic())
        self.operation = operation
        self.options = options
        self.transport = transport
        self.timeout = transport.timeout if options.timeout is None else options.timeout
        self.weights_only = options.weights_only
        self.map_location = options.map_location
        self.max_bytes = options.max_bytes
        self.objects: dict[int, Any] = {}  # by destination
        self.caller = _devices.caller()
        self.future: Future[Any] = Future()
        self.future._source = self
        self._trace = self.future._trace = trace.Trace(operation) if trace.is_wanted() else None
        self._lock = threading.RLock()
        self.site = call_site.find()

    @property
    def call_site(self) -> str:
        return f"{self.site[0]}:{self.site[1]}"

    def __str__(self) -> str:
        channel = f" on channel {self.options.name!r}" if self.options.name else ""
        return f"{self.operation}{channel} at {self.call_site}"

    def side(self) -> str:
        return f"{super().side()} at {self.call_site} ({self.operation})"

    def status(self) -> str:
        work = self.work
        ranks = work.unheard | work.unsent if work else set()
        if self.op >= Op.SEND and self.phase != "unpickle":
            ranks = {self.root}
        return f"{self}, waiting for {self.phase}" + (f" ({name_ranks(ranks)})" if ranks else "")

    # On the caller's thread.

    def plan(self, obj: Any = None, root: Any = 0) -> None:
        """Say what this rank puts into a collective."""
        op = self.op
        self.root = options.index(root, "root", self.size)
        if op in FROM_ROOT and self.rank != self.root:
            return
        if op in TO_EVERYONE:
            self.objects = {EVERYONE: obj}
        elif op in TO_ROOT:
            self.objects = {self.root: obj}
        elif op in ONE_EACH:
            self.objects = dict(enumerate(_one_per_rank(obj, self.size)))

    def address(self, peer: Any, tag: Any) -> None:
        """Say whom a send or a receive is with."""
        self.root = options.index(peer, "peer", self.size)
        if self.root == self.rank:
            raise ValueError(f"the peer must be another rank, but {self.root} is this one")
        self.seq = options.index(tag, "tag", MAX_TAG + 1)

    def capture(self, copy: bool, stage: bool) -> dict[int, Capture]:
        """Encode the objects. On an error, fail here and leave `problem` for the other ranks."""
        objects, self.objects = self.objects, {}
        try:
            if not self._trace:
                return self._dump(objects, copy, stage)
            with self._trace.span("capture"):
                return self._dump(objects, copy, stage)
        except Exception as error:
            self.give_up(error)
            return {}

    def give_up(self, error: BaseException) -> None:
        self.problem = describe(error)
        self.fail(error)

    def _dump(self, objects: dict[int, Any], copy: bool, stage: bool) -> dict[int, Capture]:
        captures = {}
        for dst, obj in objects.items():
            capture = captures[dst] = Capture(copy, stage, self.max_bytes)
            capture.dump(obj, self.options.pickle_module, self.weights_only, self.each)
            self.sent += capture.nbytes
        return captures

    def withdraw(self) -> None:
        """Give up a receive, even one whose message has come, as long as nobody has read it."""
        with self._lock:
            if not self.take_back or self.future._source is None:
                return
            for position, before in enumerate(self._overwritten):
                self.out[position] = before
            self.future._overrule(ClosedError(f"{self} was withdrawn: its await was cancelled"))
        self.take_back(self)

    # On any thread.

    def enter(self, phase: str) -> None:
        self.phase = phase
        if self._trace:
            self._trace.enter(phase)

    def warn(self, message: str) -> None:
        workers.submit(partial(workers.logger.warning, message))

    def release(self) -> None:
        self.records, self.large, self.store = [], {}, None
        self._released = True
        if self.future.done():
            self.transport.pending.pop(self, None)

    def fail(self, error: BaseException) -> None:
        self._settle(None, error)

    def deliver(self, objects: Mapping[int, Record]) -> None:
        if self.future.done():
            return
        self.enter("unpickle")
        if not objects or not self.wants_objects:
            return self._settle(None, None)
        try:
            encoded = [self._segments(record) for _, record in sorted(objects.items())]
        except ValueError as error:
            return self.fail(error)
        if values := self._load_quickly(encoded):
            return self._conclude(values)
        workers.submit(partial(self._load, encoded))

    def _segments(self, record: Record) -> Sequence[Any]:
        segments = wire.split(record.data) if record.kind == wire.INLINE else record.data
        nbytes = sum(map(len, segments))
        if nbytes > self.max_bytes:
            raise size_error(self, nbytes, record.src)
        self.received += nbytes
        return segments

    def _load_quickly(self, encoded: list[Sequence[Any]]) -> list[Any] | None:
        """Load small built-in data on this thread, since a hand-over would take longer."""
        if not encoded[0]:  # a collector's end has no object
            return [END]
        if self.weights_only or self.fold or self.received >= load.LARGE_PICKLE:
            return None
        try:
            return [load.load_builtins(segments[0]) for segments in encoded]
        except Exception:
            return None

    def _load(self, encoded: list[Sequence[Any]]) -> None:
        arrival = load.Arrival(self.map_location, self.caller)
        module = self.options.pickle_module
        try:
            with arrival:
                values = [arrival.load(segments, module, self.weights_only) for segments in encoded]
                if self.fold:
                    values = [reduce(self.fold, values)]
            self._conclude(values)
        except BaseException as error:
            self.fail(error)

    def _conclude(self, values: list[Any]) -> None:
        value = values[0] if self.op in _ONE_OBJECT else values
        if self.out is not None and self.op is Op.SCATTER:
            value = [value]
        elif self.each and not (isinstance(value, list) and len(value) == len(self.out)):
            sent = f"{len(value)} objects" if isinstance(value, list) else "no list"
            problem = (
                f"{self}: the list here has length {len(self.out)}, but the sender sent {sent}"
            )
            return self.fail(ValueError(problem))
        self._settle(value, None)

    def _settle(self, value: Any, error: BaseException | None) -> None:
        with self._lock:
            future = self.future
            if future.done():
                return
            if error is None and self.out is not None:
                try:
                    value = self._fill(value or ())
                except Exception as failure:
                    error = failure
            if self._trace:
                outcome = "done" if error is None else f"failed ({type(error).__name__})"
                self._trace.end(str(self), outcome, self.sent, self.received)
            if self.op is not Op.RECV:
                future._source = None
            if self._released:
                self.transport.pending.pop(self, None)
            future._settle(value if self.answer is None else self.answer, error, self)
        if self._released:
            self.transport.pending.pop(self, None)
        if self._trace:
            self._trace.settled()

    def _fill(self, values: Any) -> Any:
        if self.op is Op.RECV:
            self._overwritten = list(self.out)
        for position, value in enumerate(values):
            self.out[position] = value
        return self.out


def describe(error: BaseException) -> str:
    """Return a traceback as text, since the exception itself may not pickle."""
    return "".join(traceback.format_exception(type(error), error, error.__traceback__, limit=-20))


def _one_per_rank(objs: Any, size: int) -> Any:
    if objs is None:
        raise ValueError(f"this rank must give a list of {size} objects, one for each rank")
    if isinstance(objs, (str, bytes, Mapping, set)) or not hasattr(objs, "__len__"):
        raise TypeError(f"expected a list with one object for each rank, not {type(objs).__name__}")
    if len(objs) != size:
        raise ValueError(f"expected {size} objects, one for each rank, but got {len(objs)}")
    return objs
