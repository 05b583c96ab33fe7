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

None of this holds without the GIL, and the library refuses to run there.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Once(dict[None, T]):
    """A value that any thread may propose. The first proposal stands."""

    __slots__ = ()

    def decide(self, proposal: T) -> T:
        """Return the value that stands, which is `proposal` if that is the first."""
        return self.setdefault(None, proposal)

    def peek(self) -> T | None:
        """Return the value that stands, or None if nothing has been proposed."""
        return self.get(None)


def single_step(function: Callable[..., object], *args: object) -> Iterator[object]:
    """Return a call of a built-in function that `run` makes once, however many threads run it.

    The iterator gives up its arguments and calls the function in C, with no bytecode in between.
    So Ctrl-C cannot leave the step used up but not taken.
    """
    return map(function, *[(arg,) for arg in args])


def run(steps: Iterator[object]) -> None:
    """Take those of the steps that no thread has taken yet."""
    for _ in steps:
        pass
