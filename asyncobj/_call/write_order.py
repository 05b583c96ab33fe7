"""Makes the calls that have an `into` write one after another, in the order in which they joined.

Each write knows only the one before it, so the work is linear in the number of calls. A write that
is not yet due leaves a listener behind, and holds no thread.
"""

import weakref
from collections.abc import Callable
from functools import partial

from asyncobj._call.promise import Promise
from asyncobj._runtime import workers

# By the name of each order, the promise that its newest write and all before that one have ended.
# A write keeps its own promise alive, so an order whose writes are gone takes no room.
WriteOrders = weakref.WeakValueDictionary[str, Promise]


class Write:
    """One call's place in an order. It must either be skipped, or begun and then ended.

    Any thread may call its methods, and may repeat them.
    """

    def __init__(self) -> None:
        self._earlier: Promise | None = None  # This is done once all earlier writes have ended.
        self._ended = Promise()
        self._choices: list[str] = []  # Of "begin" and "skip", only the first to be added counts.

    def join(self, orders: WriteOrders, name: str = "") -> None:
        self._earlier = orders.get(name)
        orders[name] = self._ended

    def is_due(self) -> bool:
        return self._earlier is None or self._earlier.outcome is not None

    def when_due(self, job: Callable[[], object]) -> None:
        """Run a job on a worker, once all earlier writes have ended."""
        if self._earlier is None:
            workers.submit(job)
        else:
            self._earlier.listen(partial(workers.submit, job))

    def begin(self) -> bool:
        """Return whether the write may go ahead, which it may not once it has been skipped."""
        self._choices.append("begin")
        return self._choices[0] == "begin"

    def skip(self) -> None:
        """The call is over. Unless it has begun to write, it never will."""
        self._choices.append("skip")
        if self._choices[0] == "skip":
            self.end()

    def end(self) -> None:
        # The next write watches only this one, so this one must not end before the earlier ones.
        if self.is_due():
            self._ended.succeed()
        else:
            self.when_due(self._ended.succeed)
