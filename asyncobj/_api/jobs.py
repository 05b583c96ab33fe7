"""Checks the arguments of `share`, `map` and `imap`, and opens their job."""

import dataclasses
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from asyncobj._api import actions, checks
from asyncobj._api.handle import ChannelBase, handle_for
from asyncobj._api.item_checksum import checksum_of
from asyncobj._api.turn import OpeningTurn
from asyncobj._call import results
from asyncobj._call.future import Future
from asyncobj._call.options import Timeout, seconds
from asyncobj._protocol import operations
from asyncobj._protocol.requests import EVERYONE, Collective
from asyncobj._services.jobs import running
from asyncobj._services.jobs.job import Job
from asyncobj._services.jobs.mapping import run_map
from asyncobj._services.jobs.messages import MAX_ITEMS, Terms
from asyncobj._services.jobs.sharing import Share
from asyncobj._services.jobs.streaming import Items, Stream, Streaming

T = TypeVar("T")


class Options(NamedTuple):
    """The options that `map` and `imap` have in common, as the user has given them."""

    chunksize: int | None
    return_exceptions: bool
    max_retries: int
    batch_size: int | None
    item_timeout: Timeout


def share(channel: ChannelBase, items: Sequence[T], timeout: Timeout) -> Share[T]:
    turn = _JobTurn(channel, operations.SHARE)
    try:
        turn.open_for_job()
        terms = Terms(0, _length(items), is_share=True, chunksize=1)
        return Share(_by_position(items), turn.start_job(terms, timeout, items))
    except BaseException as error:
        turn.abandon(error)
        raise


def map_items(
    channel: ChannelBase,
    fn: Callable[[T], object],
    items: Sequence[T],
    root: int | None,
    progress: Callable[[int], object] | None,
    options: Options,
    timeout: Timeout,
) -> Future[Any]:
    turn = _JobTurn(channel, operations.MAP)
    try:
        size = turn.open_for_job()
        if not callable(fn) or not (progress is None or callable(progress)):
            raise TypeError(f"fn and progress must be functions, not {fn!r} and {progress!r}")
        if inspect.iscoroutinefunction(fn):
            raise TypeError(running.NEEDS_ASYNC_FOR)
        rank = EVERYONE if root is None else checks.index(root, "root", size)
        job = turn.start_job(_terms(rank, _length(items), options), timeout, items)
        return run_map(fn, _by_position(items), progress, job)
    except BaseException as error:
        turn.abandon(error)
        raise


def imap(
    channel: ChannelBase,
    fn: Callable[[Any], object] | None,
    items: Items | None,
    root: int,
    ordered: bool,
    concurrency: int,
    options: Options,
    timeout: Timeout,
) -> Stream[Any]:
    turn = _JobTurn(channel, operations.IMAP)
    try:
        size = turn.open_for_job()
        if not (fn is None or callable(fn)):
            raise TypeError(f"fn must be a function or None, not {fn!r}")
        checks.at_least(concurrency, "concurrency", 1)
        rank = checks.index(root, "root", size)
        is_iterable = any(hasattr(items, name) for name in ("__iter__", "__aiter__", "__getitem__"))
        if rank == turn.session.rank and not is_iterable:
            raise TypeError(f"the root's items must be iterable, unlike a {type(items).__name__}")
        max_buffered = turn.handle.options.context.max_buffered
        terms = _terms(rank, None, options)._replace(max_buffered=max_buffered)
        job = turn.start_job(terms, timeout, has_function=fn is not None)
        return Stream(Streaming(job, fn, items, bool(ordered), concurrency))
    except BaseException as error:
        turn.abandon(error)
        raise


class _JobTurn(OpeningTurn):
    _terms: Terms
    _job: Job | None = None

    def __init__(self, channel: ChannelBase, operation: operations.Operation) -> None:
        # This refusal takes no turn, since the ranks run different numbers of items.
        handle = handle_for(channel)
        session = handle.open() if running.is_inside_function() else None
        if session:
            running.refuse_nesting(session, handle.options.context.name, operation.name)
        super().__init__(channel, operation.name)
        self._operation = operation

    def open_for_job(self) -> int:
        """Return the number of ranks."""
        session, name = self.open_for_service(), self._operation.name
        self._context = actions.new_context(self.handle, session, name, has_records=True)
        return session.size

    def start_job(
        self, terms: Terms, timeout: Timeout, items: object = None, has_function: bool = True
    ) -> Job:
        """`items` are those that every rank has."""
        self._terms = terms._replace(root=max(terms.root, 0))
        action = Collective(self._operation, terms.root, opens=self._context, length=terms.length)
        if self._operation is operations.IMAP:
            opening = self.commit(action, {EVERYONE: has_function}, results.LIST, timeout)
        else:
            action = dataclasses.replace(action, checksum=checksum_of(items))
            opening = self.commit(action, {}, results.NOTHING, timeout)
        self._job = Job(opening, self._terms)
        return self._job

    def abandon(self, error: BaseException) -> None:
        super().abandon(error)
        if self.opening:  # The other ranks may have begun the job, and would wait for this one.
            job = self._job or Job(self.opening, self._terms)
            job.open(at_exit=lambda: None)
            if job.terms.is_share:
                job.leave()
            else:
                job.stop(error)


def _terms(root: int, length: int | None, options: Options) -> Terms:
    return Terms(
        root,
        length,
        chunksize=_item_count(options.chunksize, "chunksize"),
        return_exceptions=bool(options.return_exceptions),
        max_retries=checks.at_least(options.max_retries, "max_retries", 0),
        batch_size=_item_count(options.batch_size, "batch_size"),
        item_timeout=_item_timeout(options.item_timeout),
    )


def _item_count(value: int | None, name: str) -> int | None:
    return None if value is None else min(checks.at_least(value, name, 1), MAX_ITEMS)


def _item_timeout(value: Timeout) -> float:
    try:
        limit = seconds(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"item_timeout is wrong: {error}") from None
    if limit == 0:
        raise ValueError("item_timeout must be above 0, or None for no limit")
    return math.inf if limit is None else float(limit)


def _length(items: Any) -> int:
    kind = type(items).__name__
    if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise TypeError(
            f"items must have a length and take an index, unlike a {kind}; pass a list, or use "
            "imap, which takes any iterable"
        )
    if _is_a(items, "pandas", "DataFrame"):
        raise TypeError(
            "items[i] of a DataFrame is a column; pass frame.to_dict('records') for its rows, or "
            "one column"
        )
    has_keys = isinstance(items, Mapping) and not _is_a(items, "tensordict", "TensorDictBase")
    if has_keys and not all(key in items for key in range(len(items))):
        raise TypeError(
            f"items is a {kind} whose keys are not 0 to {len(items) - 1}; pass "
            "list(items.values()) or list(items.items())"
        )
    return len(items)


def _by_position(items: Any) -> Any:
    return items.iloc if _is_a(items, "pandas", "Series") else items


def _is_a(items: object, package: str, class_name: str) -> bool:
    return isinstance(items, getattr(sys.modules.get(package), class_name, ()))
