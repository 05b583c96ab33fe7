"""Channel: every operation as a method that returns a future."""

import dataclasses
import operator
import pickle
import time
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, Literal, TypeVar, overload

import torch.distributed as dist

from asyncobj._api import actions, checks, jobs, services, sessions
from asyncobj._api.broadcasting import broadcast_into
from asyncobj._api.checks import Device
from asyncobj._api.handle import (
    DEFAULT_MAX_BYTES,
    ChannelBase,
    Handle,
    choose_transport,
    context_for,
    handle_for,
)
from asyncobj._api.lost import lost_ranks
from asyncobj._api.reductions import Op, combiner, is_built_in, name_of
from asyncobj._api.turn import ReceiveTurn, SendTurn, Turn
from asyncobj._call import results
from asyncobj._call.future import Future
from asyncobj._call.options import Options, Timeout, seconds
from asyncobj._call.results import Builder
from asyncobj._compat.torch_private import eager
from asyncobj._protocol import operations
from asyncobj._protocol.requests import DEFAULT_MAX_BUFFERED, Collective
from asyncobj._services.collector import Collector
from asyncobj._services.jobs.sharing import Share
from asyncobj._services.jobs.streaming import Stream
from asyncobj._services.latest import Latest

T = TypeVar("T")
S = TypeVar("S")
ReduceOp = dist.ReduceOp | dist.ReduceOp.RedOpType


@dataclasses.dataclass(frozen=True)
class PendingCall:
    """A call that has not finished. `age` is in seconds."""

    operation: str
    call_site: str
    age: float


class Channel(ChannelBase):
    """Object operations on one process group, each of which returns a `Future`.

    Handles with the same group and name share one order of calls, in which every rank must make the
    same collectives. Different names are independent. With no process group there is one rank.
    The examples here that need several use `asyncobj.testing.run_ranks`, which gives a function
    each rank's channel and returns its results by rank.

    Wrong arguments raise from the call itself. Any other failure is the future's: `RemoteError`,
    `MismatchError`, `DeadlineError`, `PeerLostError`, or whatever pickle raised on this rank.

    Args:
        group: the process group. `None` is whichever is the default at the time of each call.
        name: the order of calls to use.
        transport: `"host"` for private connections, `"group"` for the group's own backend, or
            `"auto"` for the first where it can work. Members must agree.
        timeout: for each call. The default is the group's at the time of that call.
        map_location: the device for every tensor that arrives.
        weights_only: whether to unpickle with torch's restricted loader.
        pickle_module: `cloudpickle` or the like.
        copy: `False` lends tensor and array memory until the call has left `pending()`.
        max_bytes: the largest object to send or receive.
        max_buffered: the most bytes that this rank holds of messages not yet received.

    Raises:
        TypeError, ValueError: an option is wrong.

    Example:
        >>> channel = Channel(name="metrics", timeout=60)
        >>> channel.all_gather({"loss": 0.5}).wait()
        [{'loss': 0.5}]
        >>> from asyncobj.testing import run_ranks
        >>> run_ranks(lambda channel: channel.all_gather(channel.rank).wait(), size=2)
        [[0, 1], [0, 1]]
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        name: str = "",
        *,
        transport: Literal["auto", "host", "group"] = "auto",
        timeout: Timeout = None,
        map_location: Device = None,
        weights_only: bool = False,
        pickle_module: ModuleType = pickle,
        copy: bool = True,
        max_bytes: int = DEFAULT_MAX_BYTES,
        max_buffered: int = DEFAULT_MAX_BUFFERED,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {type(name).__name__}")
        largest = checks.byte_count(max_bytes, "max_bytes")
        options = Options(
            context_for(name, largest, checks.byte_count(max_buffered, "max_buffered")),
            seconds(timeout),
            checks.device(map_location, "map_location"),
            bool(weights_only),
            pickle_module,
            bool(copy),
        )
        super().__init__(Handle(options, checks.group(group), *choose_transport(transport)))
        if name:
            self._handle.require_host("a name")
        # Messages can come before this rank's first call on the channel.
        if max_buffered != DEFAULT_MAX_BUFFERED:
            sessions.apply_bound(group, self._handle.transport, options.context)

    @property
    def rank(self) -> int:
        """This process's rank within the group, or -1 if it is not a member.

        Example:
            >>> run_ranks(lambda channel: channel.rank, size=3)
            [0, 1, 2]
        """
        group = self._handle.resolve_group()
        if group is None:
            return 0
        return -1 if checks.is_non_member(group) else group.rank()

    @property
    def size(self) -> int:
        """The number of ranks in the group, or -1 if this process is not a member.

        Example:
            >>> run_ranks(lambda channel: channel.size, size=3)
            [3, 3, 3]
        """
        group = self._handle.resolve_group()
        if group is None:
            return 1
        return -1 if checks.is_non_member(group) else group.size()

    @property
    def members(self) -> list[int]:
        """This channel's ranks by their numbers in the process group, rising. See `shrink`.

        Example:
            >>> run_ranks(lambda channel: channel.members, size=2)
            [[0, 1], [0, 1]]
        """
        return list(sessions.members_of(self._handle.resolve_group()))

    @property
    def lost(self) -> tuple[int, ...]:
        """The ranks of this channel that this rank knows to be lost, rising. It never waits.

        They have died, exited or closed, or cannot be reached. Messages that they had sent may
        still be waiting. Only the default transport finds losses, from this rank's first call on.

        Example:
            >>> def outlive_rank_1(channel):
            ...     if channel.rank == 0:
            ...         error = channel.recv(1).exception()
            ...         return type(error).__name__, channel.lost
            >>> run_ranks(outlive_rank_1, size=2)
            [('PeerLostError', (1,)), None]
        """
        return lost_ranks(self._handle)

    def all_gather(self, obj: T, *, timeout: Timeout = None) -> Future[list[T]]:
        """Give every rank one object from each rank.

        Args:
            obj: this rank's object.
            timeout: overrides the channel's.

        Returns:
            A future of the objects in rank order.

        Raises:
            TypeError, ValueError: `timeout` is wrong.

        Example:
            >>> run_ranks(lambda channel: channel.all_gather(f"from {channel.rank}").wait(), size=2)
            [['from 0', 'from 1'], ['from 0', 'from 1']]
        """
        return self._collective(operations.ALL_GATHER, obj, 0, timeout, results.LIST)

    def gather(self, obj: T, root: int = 0, *, timeout: Timeout = None) -> Future[list[T] | None]:
        """Give one rank an object from each rank.

        Args:
            obj: this rank's object.
            root: the rank that gets them.
            timeout: overrides the channel's.

        Returns:
            A future of the objects in rank order on `root`, and of `None` elsewhere.

        Raises:
            TypeError, ValueError: `root` is not a rank of the group.

        Example:
            >>> run_ranks(lambda channel: channel.gather(f"from {channel.rank}").wait(), size=2)
            [['from 0', 'from 1'], None]
        """
        return self._collective(operations.GATHER, obj, root, timeout, results.LIST)

    def broadcast(
        self, obj: T | None = None, root: int = 0, *, into: object = None, timeout: Timeout = None
    ) -> Future[T]:
        """Give every rank a copy of one rank's object.

        Args:
            obj: the object, on `root`. It is ignored elsewhere.
            root: the rank that has it.
            into: a model, or anything else with `state_dict()` and `load_state_dict()`, which
                loads the object. Or else nested mappings, lists and tuples of tensors, each of
                which takes the one that arrives for its place. `root` ignores this second form.
            timeout: overrides the channel's.

        Returns:
            A future of the copy, which holds the tensors of `into` that were written. It fails
            with `ValueError` if the object does not suit `into`.

        Raises:
            TypeError, ValueError: `root` is not a rank of the group, or `into` has neither form.

        Example:
            >>> def share_settings(channel):
            ...     return channel.broadcast({"lr": 0.1} if channel.rank == 0 else None).wait()
            >>> run_ranks(share_settings, size=2)
            [{'lr': 0.1}, {'lr': 0.1}]
            >>> import torch
            >>> def share_weights(channel):
            ...     model = torch.nn.Linear(2, 2)
            ...     state = model.state_dict() if channel.rank == 0 else None
            ...     channel.broadcast(state, into=model).wait()
            ...     return model.weight
            >>> torch.equal(*run_ranks(share_weights, size=2))
            True
        """
        if into is None:
            return self._collective(operations.BROADCAST, obj, root, timeout, results.ONE)
        return broadcast_into(self, obj, root, into, timeout)

    def scatter(
        self, objs: Sequence[T] | None = None, root: int = 0, *, timeout: Timeout = None
    ) -> Future[T]:
        """Give each rank its own entry of one rank's list.

        Args:
            objs: one object for each rank, on `root`. It is ignored elsewhere.
            root: the rank that has the list.
            timeout: overrides the channel's.

        Returns:
            A future of this rank's entry.

        Raises:
            TypeError, ValueError: `root` is not a rank, or `objs` has not one entry for each.

        Example:
            >>> def deal(channel):
            ...     return channel.scatter(["a", "b", "c"] if channel.rank == 0 else None).wait()
            >>> run_ranks(deal, size=3)
            ['a', 'b', 'c']
        """
        return self._collective(operations.SCATTER, objs, root, timeout, results.ONE)

    def all_to_all(self, objs: Sequence[T], *, timeout: Timeout = None) -> Future[list[T]]:
        """Send a different object to each rank, and receive one from each.

        Args:
            objs: one object for each rank.
            timeout: overrides the channel's.

        Returns:
            A future of the objects for this rank, in the order of their senders.

        Raises:
            TypeError, ValueError: `objs` has not one entry for each rank.

        Example:
            >>> def exchange(channel):
            ...     mine = [f"{channel.rank} to {peer}" for peer in range(channel.size)]
            ...     return channel.all_to_all(mine).wait()
            >>> run_ranks(exchange, size=2)
            [['0 to 0', '1 to 0'], ['0 to 1', '1 to 1']]
        """
        return self._collective(operations.ALL_TO_ALL, objs, 0, timeout, results.LIST)

    def reduce(
        self,
        obj: T,
        op: Callable[[T, T], T] | ReduceOp = operator.add,
        root: int = 0,
        *,
        timeout: Timeout = None,
    ) -> Future[T | None]:
        """Combine one object from each rank, as `all_reduce` does, for one rank alone.

        Args:
            obj: this rank's object.
            op: a function of two objects, or a `ReduceOp`.
            root: the rank that gets the result.
            timeout: overrides the channel's.

        Returns:
            A future of the result on `root`, and of `None` elsewhere.

        Raises:
            TypeError, ValueError: `op` or `root` is wrong.

        Example:
            >>> run_ranks(lambda channel: channel.reduce({channel.rank}, set.union).wait(), size=3)
            [{0, 1, 2}, None, None]
        """
        return self._reduction(operations.REDUCE, obj, root, timeout, op)

    def all_reduce(
        self, obj: T, op: Callable[[T, T], T] | ReduceOp = operator.add, *, timeout: Timeout = None
    ) -> Future[T]:
        """Combine one object from each rank. Every rank gets `op(op(obj0, obj1), obj2)`, and so on.

        Args:
            obj: this rank's object.
            op: a function of two objects, or torch's `ReduceOp.SUM`, `AVG`, `PRODUCT`, `MIN` or
                `MAX`, which apply leaf by leaf through mappings, dataclasses, lists and tuples.
            timeout: overrides the channel's.

        Returns:
            A future of the result. It fails with `ValueError` if the structures differ.

        Raises:
            TypeError, ValueError: `op` is neither.

        Example:
            >>> def average(channel):
            ...     metrics = {"loss": channel.rank, "hits": [3, 4 * channel.rank]}
            ...     return channel.all_reduce(metrics, dist.ReduceOp.AVG).wait()
            >>> run_ranks(average, size=2)
            [{'loss': 0.5, 'hits': [3.0, 2.0]}, {'loss': 0.5, 'hits': [3.0, 2.0]}]
        """
        return self._reduction(operations.ALL_REDUCE, obj, 0, timeout, op)

    def scan(
        self, obj: T, op: Callable[[T, T], T] | ReduceOp = operator.add, *, timeout: Timeout = None
    ) -> Future[T]:
        """Combine, as `all_reduce` does, the objects of the ranks from 0 up to this one.

        Args:
            obj: this rank's object.
            op: a function of two objects, or a `ReduceOp`.
            timeout: overrides the channel's.

        Returns:
            A future of the result, which differs from rank to rank.

        Raises:
            TypeError, ValueError: `op` is neither.

        Example:
            >>> def first_sample(channel):
            ...     count = [25, 10, 40][channel.rank]
            ...     return channel.scan(count).wait() - count
            >>> run_ranks(first_sample, size=3)
            [0, 25, 35]
        """
        return self._reduction(operations.SCAN, obj, 0, timeout, op)

    def barrier(self, *, timeout: Timeout = None) -> Future[None]:
        """Meet the other ranks. This is also the way to connect early.

        Args:
            timeout: overrides the channel's.

        Returns:
            A future that is done once every rank has made this call.

        Raises:
            TypeError, ValueError: `timeout` is wrong.

        Example:
            >>> arrived = []
            >>> def meet(channel):
            ...     arrived.append(channel.rank)
            ...     channel.barrier().wait()
            ...     return len(arrived)
            >>> run_ranks(meet, size=3)
            [3, 3, 3]
        """
        return self._collective(operations.BARRIER, None, 0, timeout, results.NOTHING)

    def send(
        self, obj: object, peer: int, tag: int = 0, *, timeout: Timeout = None
    ) -> Future[None]:
        """Send an object to one rank. It arrives even if the future is dropped.

        Args:
            obj: the object.
            peer: the rank to send to, which may be this one.
            tag: from 0 to 2**31 - 1. Messages keep their order within a tag.
            timeout: overrides the channel's.

        Returns:
            A future that is done once `peer` holds the message, which `max_buffered` may delay.

        Raises:
            TypeError, ValueError: `peer` or `tag` is wrong.

        Example:
            >>> def greet(channel):
            ...     if channel.rank == 0:
            ...         return channel.send("hello", peer=1).wait()
            ...     return channel.recv(0).wait()
            >>> run_ranks(greet, size=2)
            [None, 'hello']
        """
        turn = SendTurn(self, "send", actions.PeerAddress(peer, tag))
        try:
            session = turn.open()
            if session is None:
                return turn.skip()
            action = turn.action()
            return turn.start(action, {action.peer: obj}, results.NOTHING, timeout)
        except BaseException as error:
            turn.abandon(error)
            raise

    def recv(self, peer: int, tag: int = 0, *, timeout: Timeout = None) -> Future[Any]:
        """Receive the next object from one rank. A deadline or a cancelled await loses nothing.

        Args:
            peer: the rank to receive from, which may be this one.
            tag: the sender's.
            timeout: overrides the channel's. With 0, only a message that is waiting is taken.

        Returns:
            A future of the object.

        Raises:
            TypeError, ValueError: `peer` or `tag` is wrong.

        Example:
            >>> def swap(channel):
            ...     other = 1 - channel.rank
            ...     received = channel.recv(other, tag=7)
            ...     channel.send(f"from {channel.rank}", other, tag=7).wait()
            ...     return received.wait()
            >>> run_ranks(swap, size=2)
            ['from 1', 'from 0']
        """
        turn = ReceiveTurn(self, "recv")
        try:
            session = turn.open()
            if session is None:
                return turn.skip()
            action = actions.receive(turn.handle, session, peer, tag)
            return turn.start(action, {}, results.ONE, timeout)
        except BaseException as error:
            turn.abandon(error)
            raise

    def recv_any(self, tag: int = 0, *, timeout: Timeout = None) -> Future[tuple[int, Any]]:
        """Receive the object that arrived first, from whichever rank.

        Args:
            tag: the sender's.
            timeout: overrides the channel's.

        Returns:
            A future of the sender's rank and its object. It fails with `PeerLostError` only when
            every other rank is lost and nothing is left to deliver.

        Raises:
            TypeError, ValueError: `tag` is wrong, or the transport is `"group"`.

        Example:
            >>> def report(channel):
            ...     if channel.rank == 0:
            ...         return sorted(channel.recv_any().wait() for _ in range(2))
            ...     channel.send("ready", 0).wait()
            >>> run_ranks(report, size=3)
            [[(1, 'ready'), (2, 'ready')], None, None]
        """
        turn = ReceiveTurn(self, "recv_any")
        try:
            session = turn.open()
            if session is None:
                return turn.skip()
            action = actions.receive_any(turn.handle, session, tag)
            return turn.start(action, {}, results.ONE_WITH_SOURCE, timeout)
        except BaseException as error:
            turn.abandon(error)
            raise

    def collector(
        self, root: int = 0, *, max_buffered: int | None = None, timeout: Timeout = None
    ) -> Collector[Any]:
        """Open a stream of items from every rank to one. Every rank calls this.

        Args:
            root: the rank that iterates over the items.
            max_buffered: the most bytes that the root holds of items it has not iterated yet. With
                a bound, the root must iterate while the others put.
            timeout: bounds the opening, each `put`, and the root's wait for each next item.

        Returns:
            The `Collector`.

        Raises:
            TypeError, ValueError: an argument is wrong, or the transport is `"group"`.

        Example:
            >>> def predict(channel):
            ...     with channel.collector() as collector:
            ...         collector.put("a prediction").wait()
            ...     return sorted(collector)
            >>> run_ranks(predict, size=2)
            [[(0, 'a prediction'), (1, 'a prediction')], []]
        """
        return services.collector(self, root, max_buffered, timeout)

    def latest(self, root: int = 0, *, timeout: Timeout = None) -> Latest[Any]:
        """Open a place where one rank publishes versions of an object. Every rank calls this.

        Args:
            root: the rank that publishes.
            timeout: the default for each `get`.

        Returns:
            An object with `publish`, `get`, `version` and `close`, for `with` or `async with`.

        Raises:
            TypeError, ValueError: an argument is wrong, or the transport is `"group"`.

        Example:
            >>> def follow(channel):
            ...     with channel.latest() as weights:
            ...         if channel.rank == 0:
            ...             weights.publish("old"), weights.publish("new")
            ...         newest = weights.get(newer_than=1).wait()
            ...         channel.barrier().wait()  # The root stays until every rank has read.
            ...     return newest
            >>> run_ranks(follow, size=2)
            [(2, 'new'), (2, 'new')]
        """
        return services.latest(self, root, timeout)

    def share(self, items: Sequence[T], *, timeout: Timeout = None) -> Share[T]:
        """Give each item of a sequence to whichever rank asks next. Every rank calls this.

        Only indices travel. A rank that stops early leaves the rest to the others.

        Args:
            items: a sequence, with the same items in the same order on every rank.
            timeout: bounds each wait for an index.

        Returns:
            An iterator, plain or `async`, of `(index, item)` in rising order.

        Raises:
            TypeError, ValueError: `items` has no length, or the transport is `"group"`.

        Example:
            >>> list(Channel().share(["a", "b"]))
            [(0, 'a'), (1, 'b')]
        """
        return jobs.share(self, items, timeout)

    @overload
    def map(
        self,
        fn: Callable[[T], S],
        items: Sequence[T],
        root: int | None = 0,
        *,
        progress: Callable[[int], object] | None = None,
        chunksize: int | None = None,
        return_exceptions: bool = False,
        max_retries: int = 0,
        batch_size: None = None,
        item_timeout: Timeout = None,
        timeout: Timeout = None,
    ) -> Future[list[S] | None]: ...

    @overload
    def map(
        self,
        fn: Callable[[list[T]], Iterable[S]],
        items: Sequence[T],
        root: int | None = 0,
        *,
        progress: Callable[[int], object] | None = None,
        chunksize: int | None = None,
        return_exceptions: bool = False,
        max_retries: int = 0,
        batch_size: int,
        item_timeout: Timeout = None,
        timeout: Timeout = None,
    ) -> Future[list[S] | None]: ...

    def map(
        self,
        fn: Callable[[Any], object],
        items: Sequence[T],
        root: int | None = 0,
        *,
        progress: Callable[[int], object] | None = None,
        chunksize: int | None = None,
        return_exceptions: bool = False,
        max_retries: int = 0,
        batch_size: int | None = None,
        item_timeout: Timeout = None,
        timeout: Timeout = None,
    ) -> Future[Any]:
        """Apply a function to a sequence that the ranks share out. Every rank calls this.

        It runs `fn` on the calling thread, and returns when no item is left.

        Args:
            fn: takes one item, or with `batch_size` a list of them.
            items: a sequence, with the same items in the same order on every rank.
            root: the rank that gets the results, or `None` for every rank.
            progress: called on the root (rank 0 for `None`) with the number of new results.
            chunksize, return_exceptions, max_retries, batch_size, item_timeout: as for `imap`.
            timeout: bounds each wait, and not the whole job.

        Returns:
            A future of all results in the order of `items` on `root`, and of `None` elsewhere.

        Raises:
            Exception: whatever `fn` raised on this rank. The others' futures get `RemoteError`.

        Example:
            >>> Channel().map(len, ["a", "bcd"]).wait()
            [1, 3]
        """
        options = jobs.Options(chunksize, return_exceptions, max_retries, batch_size, item_timeout)
        return jobs.map_items(self, fn, items, root, progress, options, timeout)

    def imap(
        self,
        fn: Callable[[T], object] | Callable[[list[T]], object] | None,
        items: Iterable[T] | AsyncIterable[T] | None = None,
        root: int = 0,
        *,
        ordered: bool = True,
        chunksize: int | None = None,
        concurrency: int = 1,
        return_exceptions: bool = False,
        max_retries: int = 0,
        batch_size: int | None = None,
        item_timeout: Timeout = None,
        timeout: Timeout = None,
    ) -> Stream[Any]:
        """Apply a function to one rank's items on all ranks, and stream the results to that rank.

        Every rank calls this and iterates it, and runs `fn` on the thread that iterates. The job
        ends when the root leaves its loop.

        Args:
            fn: takes one item, or with `batch_size` a list of them. Under `async for` it may be an
                `async def`. With `None`, this rank runs no items.
            items: any iterable, on `root`. It is ignored elsewhere.
            root: the rank that has the items and gets the results.
            ordered: whether the results keep the order of `items`.
            chunksize: how many items a rank takes at once. `None` adapts that to their speed.
            concurrency: how many calls of an `async def` this rank has under way.
            return_exceptions: whether an item's error is its result, so that the job goes on.
            max_retries: how many more times an item is run if it times out or its rank is lost.
            batch_size: `fn` takes a list of up to so many items, and returns as many results. If it
                fails on a batch, those items run again singly.
            item_timeout: bounds one call of `fn`. Past it that try has failed with `DeadlineError`.
            timeout: bounds each wait, and not the whole job.

        Returns:
            An iterator, plain or `async`, of `(index, result)` on `root`, and of nothing elsewhere.
            On `root`, its `cancel(index)` gives up on one item.

        Raises:
            TypeError, ValueError: an argument is wrong, or the transport is `"group"`.

        Example:
            >>> list(Channel().imap(len, iter(["a", "bcd"])))
            [(0, 1), (1, 3)]
            >>> results = Channel().imap(sorted, [1, 2, 3], batch_size=2)
            >>> results.cancel(1), list(results)
            (True, [(0, 1), (2, 3)])
        """
        options = jobs.Options(chunksize, return_exceptions, max_retries, batch_size, item_timeout)
        return jobs.imap(self, fn, items, root, ordered, concurrency, options, timeout)

    def stacks(
        self, ranks: Iterable[int] | None = None, *, timeout: Timeout = None
    ) -> Future[dict[int, str | None]]:
        """Ask where ranks are. Any thread of one rank may call this, and the others make no call.

        Args:
            ranks: the ranks to ask, or `None` for all.
            timeout: how long they get to answer. The default is 5 s.

        Returns:
            A future of each rank's Python stacks and pending calls, as text. It is `None` for a
            rank that did not answer in time or is lost.

        Raises:
            TypeError, ValueError: an argument is wrong, or the transport is `"group"`.

        Example:
            >>> Channel().stacks().wait()[0].startswith("Thread MainThread")
            True
        """
        return services.stacks(self, ranks, timeout)

    def shrink(self, *, timeout: Timeout = None) -> Future["Channel"]:
        """End this channel on every rank, and make a new one of the ranks that are left.

        Each of them calls this, usually after `PeerLostError` or `DeadlineError`.

        Args:
            timeout: after this, a rank that has not called is left out, provided that half or more
                of those not known to be lost have. The default is 30 s.

        Returns:
            A future of the new channel, whose `members` are the same on all of its ranks. It fails
            with `PeerLostError` on a rank that was left out.

        Raises:
            TypeError, ValueError: `timeout` is wrong, or the transport is `"group"`.

        Example:
            >>> def outlive_rank_1(channel):
            ...     if channel.rank != 1:
            ...         survivors = channel.shrink().wait()
            ...         return survivors.members, survivors.all_reduce(1).wait()
            >>> run_ranks(outlive_rank_1, size=3)
            [([0, 2], 2), None, ([0, 2], 2)]
        """
        return services.shrink(self, timeout, _channel_with)

    def pending(self) -> list[PendingCall]:
        """List the unfinished calls of this group and name.

        Returns:
            Each call's `operation`, `call_site` and `age` in seconds, oldest first.

        Example:
            >>> channel = Channel(name="quiet")
            >>> received = channel.recv(0)
            >>> [call.operation for call in channel.pending()]
            ['recv']
            >>> channel.send("done", 0).wait()
        """
        group, name = self._handle.resolve_group(), self._handle.options.context.name
        is_member = not checks.is_non_member(group)
        session = sessions.find(group, self._handle.transport) if is_member else None
        now = time.monotonic()
        calls = session.calls_on(name) if session else []
        return [
            PendingCall(call.request.name, call.request.call_site, now - call.request.started)
            for call in calls
            if call.is_listed and not call.is_forfeit
        ]

    def __repr__(self) -> str:
        name = self._handle.options.context.name
        return f"<asyncobj.Channel {name!r}, {self._handle.describe_rank()}>"

    def _collective(
        self,
        operation: operations.Operation,
        obj: object,
        root: int,
        timeout: Timeout,
        builder: Builder,
    ) -> Future[Any]:
        turn = Turn(self, operation.name)
        try:
            session = turn.open()
            if session is None:
                return turn.skip()
            root = checks.index(root, "root", session.size)
            objects = actions.objects_of(session, operation, obj, root)
            return turn.start(Collective(operation, root), objects, builder, timeout)
        except BaseException as error:
            turn.abandon(error)
            raise

    def _reduction(
        self, operation: operations.Operation, obj: object, root: int, timeout: Timeout, op: Op
    ) -> Future[Any]:
        turn = Turn(self, operation.name)
        try:
            session = turn.open()
            if session is None:
                return turn.skip()
            sources = range(session.rank + 1) if operation is operations.SCAN else None
            builder = results.reduction(combiner(op), is_built_in(op), sources)
            root = checks.index(root, "root", session.size)
            objects = actions.objects_of(session, operation, obj, root)
            return turn.start(
                Collective(operation, root, op=name_of(op)), objects, builder, timeout
            )
        except BaseException as error:
            turn.abandon(error)
            raise


@eager
def close(group: dist.ProcessGroup | Channel | None = None, timeout: Timeout = 30) -> None:
    """Free this process's threads and sockets for a group, under every channel name.

    Once every member has closed, the next call connects afresh. This runs by itself at exit.

    Args:
        group: the group, or a channel on it. `None` is the default group.
        timeout: how long pending collectives and sends get. All else fails with `ClosedError`.

    Raises:
        TypeError, ValueError: an argument is wrong.

    Example:
        >>> gathered = Channel().all_gather(1)
        >>> close()
        >>> gathered.wait()
        [1]
    """
    limit = seconds(timeout)
    chosen = handle_for(group).group if isinstance(group, Channel) else checks.group(group)
    sessions.close(chosen, sessions.EXIT_TIMEOUT if limit is None else limit)


def _channel_with(handle: Handle) -> Channel:
    channel = Channel.__new__(Channel)
    ChannelBase.__init__(channel, handle)
    return channel
