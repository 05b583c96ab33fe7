"""`Channel.latest`: one rank publishes versions of an object, and the others take the newest."""

import itertools
import math
import operator
import weakref
from functools import partial
from typing import Generic, TypeVar

from typing_extensions import Self

from asyncobj._call.call import Call
from asyncobj._call.future import Future, future_of
from asyncobj._call.options import Timeout, seconds
from asyncobj._call.promise import Outcome, Promise, WithdrawnError
from asyncobj._call.results import Into
from asyncobj._call.write_order import Write, WriteOrders
from asyncobj._codec import models, placing
from asyncobj._compat import devices
from asyncobj._compat.torch_private import eager
from asyncobj._errors import ClosedError, DeadlineError, MismatchError, RemoteError
from asyncobj._protocol.deadlines import FETCH_TIMEOUT
from asyncobj._protocol.requests import Encoded
from asyncobj._runtime import call_site, workers
from asyncobj._runtime.failures import clone
from asyncobj._services.coding import Coder
from asyncobj._services.mail import Arrived, Timer
from asyncobj._services.port import ChannelPort
from asyncobj._services.subchannel import Subchannel
from asyncobj._services.versions import Publisher, Reader
from asyncobj._services.waiting import on_io_thread

T = TypeVar("T")


class Ends:
    """This rank's state machines. They do not wait for the opening, and so for no late rank."""

    def __init__(self, opening: Call) -> None:
        self.channel = channel = Subchannel(opening)
        self.port, self.coder = ChannelPort(channel, owes_payloads=False), Coder(opening)
        self.is_root = channel.session.rank == channel.root
        self.publisher, self.reader = Publisher(self.port), Reader(self.port, channel.root)
        self.write_orders = WriteOrders()  # The gets that have an `into` are all in one.
        self.is_closed = self._has_started = False

    def start(self) -> None:
        on_io_thread(self._start)

    def version(self) -> int:
        return max(self.reader.version, self.publisher.newest()[0])

    def close(self) -> None:
        if not self.is_closed and not self.channel.opening.is_inherited():
            # An exit must wait until the other ranks have been sent the news.
            self.channel.session.exit_callbacks[self] = partial(on_io_thread, self._close)
            on_io_thread(self._close)
            self.is_closed = True

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            if self.is_root:
                self.publisher.start()
            self.reader.start()
            self.channel.opening.ignore()
            self.channel.opening.listen(partial(on_io_thread, self._on_opened))

    def _on_opened(self) -> None:
        if isinstance(error := self.channel.error(), (MismatchError, RemoteError)):
            self.reader.fail(error)

    def _close(self) -> None:
        self._start()
        self.publisher.close() if self.is_root else self.reader.leave()
        self.channel.session.exit_callbacks.pop(self, None)


class _Get(Promise):
    """Its deadline, a cancellation and its value may come together, and the first one counts."""

    is_cancellable = True

    def __init__(
        self, owner: object, ends: Ends, newer_than: int, into: placing.Destination | None
    ) -> None:
        self._name = "get at {}:{}".format(*call_site.find())
        super().__init__(self._name)
        self.newer_than = newer_than
        self._owner = owner  # Dropping it would close it.
        self._ends = ends
        self._into = into
        self._caller = devices.caller()
        self._timer: Timer | None = None
        self._claims: dict[None, object] = {}

    def status(self) -> str:
        return f"{self._name}, waiting for a version above {self.newer_than}"

    def start(self, timeout: float) -> None:
        if timeout < math.inf:
            self._timer = self._ends.port.call_later(timeout, partial(self._expire, timeout))
        self._ends.reader.add(self)

    def cancel(self) -> bool:
        if not self._claim():
            return False
        self.ignore()
        self.fail(WithdrawnError(f"{self._name} was withdrawn: its await was cancelled"))
        return True

    def take(self, version: int, value: Arrived) -> None:
        if isinstance(value, Exception):
            self.refuse(value)
        elif self._claim():
            into, self._into = self._into, None
            if into is None:
                return workers.submit(partial(self._load, version, value, None))
            write = Write()
            write.join(self._ends.write_orders)
            write.when_due(partial(self._load, version, value, Into(into, write)))

    def refuse(self, error: Exception) -> None:
        if self._claim():
            is_bare = type(error) is ClosedError
            self.fail(ClosedError(f"{self._name} has failed: {error}") if is_bare else clone(error))

    def _claim(self) -> bool:
        on_io_thread(self._forget)
        return self._claims.setdefault(None, claim := object()) is claim

    def _forget(self) -> None:
        self._ends.reader.withdraw(self)
        self._owner = None
        if self._timer:
            self._timer.cancel()

    def _expire(self, timeout: float) -> None:
        version, root = self._ends.version(), self._ends.channel.root
        if timeout == 0 and version > self.newer_than:  # As for `recv(timeout=0)`.
            return self.start(FETCH_TIMEOUT)
        if self._claim():
            text = (
                f"{self._name} timed out after {timeout:g} s waiting for a version above "
                f"{self.newer_than} from rank {root}. The newest that it has heard of is "
                f"{version}."
            )
            explained = self._ends.channel.explained(DeadlineError(text, ranks=[root]), timeout)
            explained.listen(lambda: self.settle(explained.outcome or Outcome()))

    def _load(self, version: int, value: Encoded, into: Into | None) -> None:
        outcome = self._ends.coder.load(value, self._caller, into)
        self.settle(outcome if outcome.failed else outcome._replace(value=(version, outcome.value)))


class Latest(Generic[T]):
    """Made by `Channel.latest`. A `with` or `async with` block closes it, and so does dropping it.

    Example:
        >>> with Channel().latest() as weights:
        ...     weights.publish({"lr": 0.1}), weights.publish({"lr": 0.2}), weights.get().wait()
        (1, 2, (2, {'lr': 0.2}))
    """

    def __init__(self, ends: Ends) -> None:
        self._ends = ends
        self._numbers = itertools.count(1)
        weakref.finalize(self, ends.close).atexit = False
        ends.start()

    @property
    def version(self) -> int:
        """The newest version that this rank has heard of, or 0 for none."""
        return self._ends.version()

    @eager
    def publish(self, obj: T, version: int | None = None) -> int:
        """Capture `obj` as the next version, and return its number. This waits for nobody.

        Args:
            obj: the object.
            version: its number, such as a training step. The default is the last plus 1.

        Raises:
            TypeError: `version` is not an integer.
            ValueError: this rank is not the root, or `version` is not above the last.
            ClosedError: it has closed.
            PeerLostError: some rank has called `shrink` on the channel.
        """
        ends, request = self._ends, self._ends.channel.opening.request
        ends.channel.refuse_if_inherited()
        if not ends.is_root:
            raise ValueError(f"only rank {ends.channel.root} may publish to the {request}")
        if ends.is_closed or ends.channel.session.is_closed:
            raise ClosedError(f"publish after close, on the {request}")
        if isinstance(error := ends.channel.error(), (MismatchError, RemoteError)):
            raise error
        if revoked := ends.channel.session.revoked_error(request):
            raise revoked
        if version is not None:
            version = self._check_version(version)
        encoded = ends.coder.encode(obj)
        if version is None:
            version = next(self._numbers)  # This is one step, so no two threads get one number.
        else:
            self._numbers = itertools.count(version + 1)
        ends.publisher.store(version, encoded)
        on_io_thread(ends.publisher.announce)
        return version

    @eager
    def get(
        self, newer_than: int = 0, *, into: object = None, timeout: Timeout = None
    ) -> Future[tuple[int, T]]:
        """Return a future of the newest version and its object, once one is above `newer_than`.

        `into` is a model or containers of tensors, as for `Channel.broadcast`, and applies on every
        rank. The future fails with `ClosedError` once the root has closed and has no such version.
        """
        self._ends.channel.refuse_if_inherited()
        limit = seconds(timeout)
        destination: placing.Destination | None = None
        if into is not None:
            destination = models.Model(into) if models.is_model(into) else placing.Containers(into)
        get = _Get(self, self._ends, max(operator.index(newer_than), 0), destination)
        on_io_thread(partial(get.start, self._ends.channel.timeout if limit is None else limit))
        return future_of(get)

    def close(self) -> None:
        """On the root, say that no version follows. Elsewhere, stop reading."""
        self._ends.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _check_version(self, version: int) -> int:
        try:
            number = operator.index(version)
        except TypeError:
            raise TypeError(f"version must be an integer, not {type(version).__name__}") from None
        if number <= self.version:
            raise ValueError(f"version must be above the last, {self.version}, but is {number}")
        return number
