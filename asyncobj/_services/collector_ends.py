"""A rank's two ends of a collector: it sends its own stream, and the root also reads them all.

Who may touch what: any thread may call the public methods, and may repeat them after Ctrl-C. The
reader's task runs on the I/O thread.
"""

import math
from functools import partial
from typing import cast

from asyncobj import _atomic
from asyncobj._call import results
from asyncobj._call.call import Call
from asyncobj._call.loading import END
from asyncobj._call.promise import Outcome, Promise
from asyncobj._errors import ClosedError, DeadlineError, name_ranks
from asyncobj._protocol.requests import Failure, Receive, Request, Send
from asyncobj._runtime.failures import Failed, clone, describe
from asyncobj._services import channel_port, tasks
from asyncobj._services.streams import Streams
from asyncobj._services.subchannel import Subchannel
from asyncobj._services.waiting import Changes, NothingYet, on_io_thread


def _end_or_nothing(_: Request, contents: results.Objects) -> Outcome:
    ((src, content),) = contents.items()
    return Outcome((src, END if content == b"" else None))


_ENDS_ONLY = results.Builder(_end_or_nothing, decodes=False)


class Sender:
    """It has no task, since a program may close its group the moment that its last send is done."""

    def __init__(self, channel: Subchannel) -> None:
        self.is_closed = False
        self.all_sent = Promise("collector.close")
        self._channel = channel
        channel.opening.listen(self._fail_sends_if_broken)

    def put(self, obj: object) -> Promise:
        channel = self._channel
        error = channel.error()
        if error:
            refused = Promise("collector.put")
            refused.fail(error)
            return refused
        if self.is_closed:
            raise ClosedError(f"put after close, on the {channel.opening.request}")
        sent = channel.start("collector.put", Send(channel.root), {channel.root: obj})
        error = channel.error()
        if error:  # The opening has failed meanwhile, and its listener may have missed this send.
            sent.deliver(error, is_held=True)
        return sent

    def close(self) -> None:
        """End this rank's stream. After Ctrl-C it may be ended twice, which does no harm."""
        if self.is_closed:
            return
        channel = self._channel
        unfinished = {channel.opening}
        if not channel.error():
            end = channel.start_encoded("collector.close", Send(channel.root), {channel.root: b""})
            unfinished.add(end)
        unfinished.update(self._unfinished_sends())
        for call in list(unfinished):
            call.listen(partial(self._on_done, call, unfinished))
        self.is_closed = True

    def abort(self, error: BaseException) -> None:
        """Tell the root why this rank's stream ends, and end it."""
        if self.is_closed:
            return
        channel = self._channel
        if not channel.error():
            failure = Failure(channel.session.rank, describe(error))
            channel.start_encoded("collector.close", Send(channel.root), failure)
        self.close_unwatched()

    def close_unwatched(self) -> None:
        """Close on behalf of a program that has no future with which to read a failure."""
        if not self.is_closed:
            self.all_sent.ignore()
            self.close()

    def _unfinished_sends(self) -> list[Call]:
        calls = self._channel.session.transport.pending.copy().values()
        ours = [call for call in calls if call.request.context is self._channel.context]
        return [call for call in ours if type(call.request.action) is Send and not call.outcome]

    def _fail_sends_if_broken(self) -> None:
        error = self._channel.error()
        if error:
            for call in self._unfinished_sends():
                call.deliver(cast(Exception, clone(error)), is_held=True)

    def _on_done(self, call: Call, unfinished: set[Call]) -> None:
        assert call.outcome
        failed = call.outcome.failed
        if failed:
            failed.mark_read()
            self.all_sent.fail(clone(failed.copy))
        unfinished.discard(call)
        if not unfinished:
            self.all_sent.succeed()


class Reader:
    """On any rank but the root it is empty. Constructing it has no effect."""

    def __init__(self, channel: Subchannel) -> None:
        self._channel = channel
        self._changes = Changes()
        self._reads_ahead = channel.context.max_buffered == math.inf
        self._is_root = channel.session.rank == channel.root
        size = channel.session.size if self._is_root else 0
        self._streams = Streams(size, self._reads_ahead, self._changes.announce)
        self._has_started = False

    def start(self) -> None:
        if self._is_root:
            on_io_thread(self._start)

    def discard(self, own: Sender) -> None:
        """The program can read no more, so keep no item, now or later. A finalizer calls this."""
        if self._is_root and not self._channel.opening.is_inherited():
            self._streams.arrived.clear()  # The items' own finalizers stay off the I/O thread.
            if self._streams.open:
                on_io_thread(partial(self._discard, own))

    def next(self) -> object:
        attempt = partial(self._attempt, StopIteration)
        return self._changes.take(attempt, self._channel.timeout, self._late)

    async def next_async(self) -> object:
        attempt = partial(self._attempt, StopAsyncIteration)
        return await self._changes.take_async(attempt, self._channel.timeout, self._late)

    def _attempt(self, stop: type[Exception]) -> object:
        offered: list[Promise] = []
        try:
            return self._take(stop, offered)
        except BaseException as error:
            # Unless this is the item's own error, the program has been interrupted and has had
            # none.
            if offered and not offered[0].has_failed_with(error):
                self._streams.arrived.appendleft(offered[0])
            raise

    def _take(self, stop: type[Exception], offered: list[Promise]) -> object:
        is_open = bool(self._streams.open)  # This must be read first, or the last item is missed.
        _atomic.move_first(self._streams.arrived, offered)
        if offered:
            return offered[0].read()
        if not is_open:
            raise stop
        if not self._reads_ahead:
            on_io_thread(self._streams.ask)
        raise NothingYet

    def _late(self) -> Promise:
        late = self._streams.open
        if not late:  # The last stream has ended just as the time ran out.
            look_again = Promise()
            look_again.succeed()
            return look_again
        error = DeadlineError(
            f"{self._channel.opening.request} had no item for {self._channel.timeout:g} s, and "
            f"{name_ranks(late)} had not closed it. The root must close it too before its "
            "iteration can end.",
            ranks=late,
        )
        return self._channel.explained(error)

    # The rest runs on the I/O thread.

    def _discard(self, own: Sender) -> None:
        self._start()
        self._streams.discard()
        own.close_unwatched()  # Otherwise the task would wait for the root's own stream for ever.

    def _start(self) -> None:
        if self._has_started:
            return
        self._has_started = True
        name = str(self._channel.opening.request)
        tasks.start(self._channel.control, name, self._run, self._on_failure)

    async def _run(self) -> None:
        await tasks.run_first(self._streams.run(self._receive), self._watch_opening())

    async def _receive(self, ranks: frozenset[int]) -> Outcome:
        is_discarding = self._streams.is_discarding
        builder = _ENDS_ONLY if is_discarding else results.ONE_WITH_SOURCE
        call = self._channel.call("collector.next", Receive(None, needs=ranks), builder, math.inf)
        if is_discarding:
            call.ignore()
        return await channel_port.complete(self._channel, call)

    async def _watch_opening(self) -> None:
        """Return only if the opening fails for good."""
        await tasks.when_done(self._channel.opening)
        outcome = self._channel.opening.outcome
        assert outcome
        if self._channel.error():
            self._streams.end(outcome)
            return
        if outcome.failed:  # The late ranks may still come.
            self._streams.add(outcome)
        await tasks.forever()

    def _on_failure(self, error: BaseException) -> None:
        self._streams.end(Outcome(failed=Failed(error)))
