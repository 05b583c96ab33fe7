"""Checks the arguments of `share`, `map` and `imap`, and opens their job."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from asyncobj._api import checks
from asyncobj._api.handle import ChannelBase, Handle, handle_for
from asyncobj._api.item_checksum import checksum_of
from asyncobj._api.start import Checked, new_context, start_service
from asyncobj._call import results
from asyncobj._call.call import Call
from asyncobj._call.future import Future
from asyncobj._call.options import Timeout
from asyncobj._call.session import Session
from asyncobj._protocol import operations
from asyncobj._protocol.requests import EVERYONE, Collective
from asyncobj._services.jobs import running
from asyncobj._services.jobs.job import Job
from asyncobj._services.jobs.mapping import run_map
from asyncobj._services.jobs.records import Terms
from asyncobj._services.jobs.sharing import Share
from asyncobj._services.jobs.source import MAX_AHEAD
from asyncobj._services.jobs.streaming import Items, Stream, Streaming

T = TypeVar("T")
# A job's `chunksize`, `return_exceptions` and `max_retries`.
Options = tuple[int | None, bool, int]


def share(channel: ChannelBase, items: Sequence[T], timeout: Timeout) -> Share[T]:
    def check(_: Handle, __: Session) -> Terms:
        return Terms(0, _length(items), is_share=True, chunksize=1)

    def run(job: Job) -> Share[T]:
        return Share(_by_position(items), job)

    return _start(channel, operations.SHARE, timeout, check, run, items)


def map_items(
    channel: ChannelBase,
    fn: Callable[[T], object],
    items: Sequence[T],
    root: int | None,
    progress: Callable[[int], object] | None,
    options: Options,
    timeout: Timeout,
) -> Future[Any]:
    def check(_: Handle, session: Session) -> Terms:
        if not callable(fn) or not (progress is None or callable(progress)):
            raise TypeError(f"fn and progress must be functions, not {fn!r} and {progress!r}")
        if inspect.iscoroutinefunction(fn):
            raise TypeError(running.NEEDS_ASYNC_FOR)
        rank = EVERYONE if root is None else checks.index(root, "root", session.size)
        return _terms(rank, _length(items), options)

    def run(job: Job) -> Future[Any]:
        return run_map(fn, _by_position(items), progress, job)

    return _start(channel, operations.MAP, timeout, check, run, items)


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
    def check(handle: Handle, session: Session) -> Terms:
        if not (fn is None or callable(fn)):
            raise TypeError(f"fn must be a function or None, not {fn!r}")
        checks.at_least(concurrency, "concurrency", 1)
        rank = checks.index(root, "root", session.size)
        is_iterable = any(hasattr(items, name) for name in ("__iter__", "__aiter__", "__getitem__"))
        if rank == session.rank and not is_iterable:
            raise TypeError(f"the root's items must be iterable, unlike a {type(items).__name__}")
        return _terms(rank, None, options)._replace(
            max_buffered=handle.options.context.max_buffered
        )

    def run(job: Job) -> Stream[Any]:
        return Stream(Streaming(job, fn, items, bool(ordered), concurrency))

    return _start(channel, operations.IMAP, timeout, check, run, has_function=fn is not None)


def _start(
    channel: ChannelBase,
    operation: operations.Operation,
    timeout: Timeout,
    check: Callable[[Handle, Session], Terms],
    run: Callable[[Job], T],
    common_items: object = None,
    has_function: bool = True,
) -> T:
    checked: list[Terms] = []
    jobs: list[Job] = []

    def check_opening(handle: Handle, session: Session) -> Checked:
        context = new_context(handle, session, operation.name, has_records=True)
        checked.append(terms := check(handle, session))
        action = Collective(operation, terms.root, opens=context, length=terms.length)
        if operation is operations.IMAP:
            return action, {EVERYONE: has_function}, results.LIST
        return action._replace(checksum=checksum_of(common_items)), {}, results.NOTHING

    def job_of(opening: Call) -> Job:
        if not jobs:
            jobs.append(Job(opening, checked[0]._replace(root=max(checked[0].root, 0))))
        return jobs[0]

    def give_up(opening: Call, error: BaseException) -> None:
        (job := job_of(opening)).open(at_exit=lambda: None)
        job.leave() if job.terms.is_share else job.stop(error)

    # This refusal takes no turn, since the ranks run different numbers of items.
    if running.is_inside_function() and (session := handle_for(channel).open()):
        running.refuse_nesting(session, handle_for(channel).options.context.name, operation.name)
    return start_service(
        channel, operation.name, timeout, check_opening, lambda call: run(job_of(call)), give_up
    )


def _terms(root: int, length: int | None, options: Options) -> Terms:
    chunksize, return_exceptions, max_retries = options
    if chunksize is not None:
        chunksize = min(checks.at_least(chunksize, "chunksize", 1), MAX_AHEAD)
    retries = checks.at_least(max_retries, "max_retries", 0)
    return Terms(
        root,
        length,
        chunksize=chunksize,
        return_exceptions=bool(return_exceptions),
        max_retries=retries,
    )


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
