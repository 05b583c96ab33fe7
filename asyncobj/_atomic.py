"""The steps that CPython takes whole. Code that shares state without a lock relies on no others.

While a thread holds the GIL, other Python code can run only at these points:

- between two bytecodes, where another thread or a signal handler may come;
- before Python 3.12, wherever a container is allocated. That may start the cyclic collector, which
  runs finalizers.

So one call of a built-in method is a single step if it calls no Python code, and allocates no
container once it has begun to read. That holds for reading or setting an attribute, and for `get`,
`setdefault`, `pop`, `copy`, `append`, `popleft`, `add`, `remove` and indexing, provided that the
keys and items are numbers, text, tuples of those, or objects that equal only themselves.

It does not hold for `list(d.items())`, which allocates as it iterates, so write `d.copy().items()`.
Nor does it hold for `obj.__dict__.setdefault`, since the first read of `__dict__` allocates.

A C function that is called through `ctypes.PyDLL` keeps the GIL, and so is a single step too. The
logs rely on that, in `append` and `file_length` of `_compat/system.py`.

None of this holds without the GIL, and the library refuses to run there.
"""

import contextlib
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, filterfalse, islice, starmap
from typing import Any, TypeVar

T = TypeVar("T")


class Once(dict[None, T]):
    """A value that any thread may propose. The first proposal stands.

    It is true once there has been a proposal, even of None.
    """

    __slots__ = ()

    def decide(self, proposal: T) -> T:
        """Return the value that stands, which is `proposal` if that is the first."""
        return self.setdefault(None, proposal)

    def peek(self) -> T | None:
        """Return the value that stands, or None if nothing has been proposed."""
        return self.get(None)

    def value(self) -> T:
        """Return the value that stands. There must be one."""
        return self[None]


def single_step(function: Callable[..., T], *args: object) -> Iterator[T]:
    """Return a call of a built-in function that `run` makes once, however many threads run it.

    The iterator gives up its arguments and calls the function in C, with no bytecode in between.
    So Ctrl-C cannot leave the step used up but not taken.
    """
    return starmap(function, [args])


def run(steps: Iterator[object]) -> None:
    """Take those of the steps that no thread has taken yet."""
    for _ in steps:
        pass


def store_result(
    table: dict[T, Any], key: T, function: Callable[..., object], *args: object
) -> None:
    """Do `table[key] = function(*args)` for a built-in function, with no Ctrl-C in between."""
    table.update(zip([key], single_step(function, *args), strict=False))


def store_unless(container: Any, key: object, value: object, decided: Once[Any]) -> None:
    """Do `container[key] = value` unless there is a decision, with no chance for one in between.

    A `__setitem__` that is written in Python can still be stopped after it has been entered.
    """
    is_undecided = map(operator.not_, [decided])
    run(starmap(operator.setitem, compress([(container, key, value)], is_undecided)))


def first(queue: Iterable[T]) -> T | None:
    """Return the first item of a deque or a dict that other threads change, or None.

    `next(iter(queue))` is two steps, and raises if the queue changes between them. A `chain` makes
    its iterator only inside `next`.
    """
    return next(chain(queue), None)


def front(queue: Iterable[T], count: int | None) -> list[T]:
    """Return up to `count` first items of such a queue, as they were at one moment."""
    items: list[T] = []
    items.extend(islice(chain(queue), count))
    return items


def drain(queue: deque[T]) -> Iterator[T]:
    """Take a queue's entries one at a time, while other threads may add and take too.

    It takes no more than there were at first, so a thread that keeps adding cannot hold it up.
    """
    with contextlib.suppress(IndexError):
        for _ in range(len(queue)):
            yield queue.popleft()


def append_unless(queue: deque[T], item: T, flag: str) -> None:
    """Append an item unless its attribute `flag` is true, with no chance for that to change."""
    queue.extend(filterfalse(operator.attrgetter(flag), (item,)))


def drop_if_empty(queues: dict[T, Any], key: T) -> None:
    """Remove a key whose value is empty, with no chance for an item to be added in between."""
    run(map(queues.pop, filterfalse(queues.get, (key,)), (None,)))


def move_first(queue: deque[T], taken: list[T]) -> None:
    """Move the queue's first entry, if it has one, so that Ctrl-C finds it in one of the two."""
    with contextlib.suppress(IndexError):
        taken.extend(single_step(queue.popleft))
