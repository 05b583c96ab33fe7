"""`Channel.latest`: one rank publishes versions of an object, and the others take the newest.

Who may touch what: any thread may call the public methods. They pickle there and leave the rest to
tasks on the I/O thread, and a worker unpickles.
"""

import asyncio
import dataclasses
import enum
import itertools
import operator
import weakref
from functools import partial
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from asyncobj import _atomic
from asyncobj._call.call import Call
from asyncobj._call.future import Future, future_of
from asyncobj._call.options import Timeout, seconds
from asyncobj._call.promise import Promise, WithdrawnError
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
from asyncobj._services import tasks
from asyncobj._services.channel_port import ChannelPort
from asyncobj._services.coding import Coder
from asyncobj._services.get_queue import Answer
from asyncobj._services.subchannel import Subchannel
from asyncobj._services.versions import Publisher, Reader
from asyncobj._services.waiting import on_io_thread

T = TypeVar("T")


class Ends:
    """This rank's ends of the protocol. They do not wait for the opening, and so for no late rank.

    Constructing them has no effect, and `start` and `close` may be repeated after Ctrl-C.
    """

    def __init__(self, opening: Call) -> None:
        self.channel = Subchannel(opening)
        self.coder = Coder(opening)
        self.is_root = self.channel.session.rank == self.channel.root
        port = ChannelPort(self.channel, owes_payloads=False)
        self.publisher = Publisher(port)
        self.reader = Reader(port, self.channel.root)
        self.write_orders = WriteOrders()  # The gets that have an `into` are all in one.
        self.is_closed = False
        self._has_started = False

    def start(self) -> None:
        on_io_thread(self._start)

    def version(self) -> int:
        return max(self.reader.version, self.publisher.newest()[0])

    def refusal(self) -> Exception | None:
        """Return the opening's error, if it means that the ranks have not all opened this."""
        error = self.channel.error()
        return error if isinstance(error, (MismatchError, RemoteError)) else None

    def close(self) -> None:
        if not self.is_closed and not self.channel.opening.is_inherited():
            # An exit must wait until the other ranks have been sent the news.
            self.channel.session.exit_callbacks[self] = partial(on_io_thread, self._close)
            on_io_thread(self._close)
            self.is_closed = True

    # The rest runs on the I/O thread.

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self.channel.opening.ignore()  # The gets and `publish` report its error.
            tasks.start(self.channel.control, "latest", self._run, self.reader.fail)

    async def _run(self) -> None:
        await tasks.run_first(self._run_protocol(), self._raise_if_refused())

    async def _run_protocol(self) -> None:
        if self.is_root:
            await tasks.run_all(self.publisher.run(self.reader), self.reader.run())
        else:
            await self.reader.run()

    async def _raise_if_refused(self) -> None:
        await tasks.when_done(self.channel.opening)
        refusal = self.refusal()
        if refusal:
            raise refusal
        await tasks.forever()

    def _close(self) -> None:
        self._start()
        if self.is_root:
            self.publisher.close()
        else:
            self.reader.leave("this rank has closed it")
        self.channel.session.exit_callbacks.pop(self, None)


class _Ender(enum.Enum):
    CANCELLATION = enum.auto()
    TASK = enum.auto()


class _Get(Promise):
    """One call of `get`.

    Any thread may cancel it just as its task has a value. Both propose to `_ender`. So either the
    get is cancelled and writes nothing to `into`, or it cannot be cancelled any more.
    """

    is_cancellable = True

    def __init__(
        self, owner: object, ends: Ends, newer_than: int, into: placing.Destination | None
    ) -> None:
        self._name = "get at {}:{}".format(*call_site.find())
        super().__init__(self._name)
        self._owner = owner  # Dropping the `Latest` would close it.
        self._ends = ends
        self._newer_than = newer_than
        self._into = into
        self._caller = devices.caller()
        self._ender: _atomic.Once[_Ender] = _atomic.Once()

    def status(self) -> str:
        return f"{self._name}, waiting for a version above {self._newer_than}"

    def start(self, timeout: float) -> None:
        run = partial(self._run, timeout)
        tasks.start(self._ends.channel.control, self._name, run, self._on_failure)

    def cancel(self) -> bool:
        if self.decided() or self._ender.decide(_Ender.CANCELLATION) is _Ender.TASK:
            return False
        self._fail_as_cancelled()
        return True

    def recover(self) -> None:
        if self._ender.peek() is _Ender.CANCELLATION:
            self._fail_as_cancelled()
        super().recover()

    def _fail_as_cancelled(self) -> None:
        self.ignore()
        self.fail(WithdrawnError(f"{self._name} was withdrawn: its await was cancelled"))

    async def _run(self, timeout: float) -> None:
        answer = await self._wait_for_answer(timeout)
        destination = self._into
        self._owner = self._into = None  # The program may keep the future long after these.
        if self._ender.decide(_Ender.TASK) is _Ender.CANCELLATION:
            return
        if answer is None:
            raise await self._late(timeout)
        if type(answer.value) is ClosedError:  # The reader's text gives only the reason.
            raise ClosedError(f"{self._name} has failed: {answer.value}")
        if isinstance(answer.value, BaseException):
            self.fail(clone(answer.value))
        elif destination is None:
            workers.submit(partial(self._load, answer.version, answer.value, None))
        else:
            write = Write()
            write.join(self._ends.write_orders)
            into = Into(destination, write)
            write.when_due(partial(self._load, answer.version, answer.value, into))

    async def _wait_for_answer(self, timeout: float) -> Answer | None:
        """Return None if the time is up, or if the get has been cancelled."""
        answer = self._ends.reader.get(self._newer_than)
        either: list[asyncio.Future[Any]] = [answer, tasks.when_done(self)]
        try:
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            # A poll takes a version that exists, as `recv(timeout=0)` takes a message that does.
            if timeout == 0 and self._ends.version() > self._newer_than:
                await asyncio.wait(
                    either, timeout=FETCH_TIMEOUT, return_when=asyncio.FIRST_COMPLETED
                )
            return answer.result() if answer.done() else None
        finally:
            answer.cancel()

    async def _late(self, timeout: float) -> BaseException:
        channel = self._ends.channel
        text = (
            f"{self._name} timed out after {timeout:g} s waiting for a version above "
            f"{self._newer_than} from rank {channel.root}. The newest that it has heard of is "
            f"{self._ends.version()}."
        )
        where = await channel.where({channel.root}, timeout)
        return DeadlineError(text + where, ranks=[channel.root])

    def _on_failure(self, error: BaseException) -> None:
        self._owner = self._into = None
        if self._ender.decide(_Ender.TASK) is _Ender.TASK:
            self.fail(error)

    def _load(self, version: int, value: Encoded, into: Into | None) -> None:
        outcome = self._ends.coder.load(value, self._caller, into)
        if not outcome.failed:
            outcome = dataclasses.replace(outcome, value=(version, outcome.value))
        self.settle(outcome)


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
        error = ends.refusal() or ends.channel.session.revoked_error(request)
        if error:
            raise error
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
        get.start(self._ends.channel.timeout if limit is None else limit)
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
