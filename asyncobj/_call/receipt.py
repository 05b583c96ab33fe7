"""The promise of a receive, which delivers its message exactly once however it is cancelled.

A message that comes while an await is in progress is only offered. Whoever first sees it commits
it, which fills the list and sets the outcome. A cancellation before that withdraws the receive, and
the message goes, already unpickled, to the next one. The first of the two verdicts stands.
"""

import weakref
from collections.abc import Callable
from functools import partial

from asyncobj._call.promise import Listener, Outcome, Promise
from asyncobj._errors import ClosedError

_WITHDRAWN = "withdrawn"
_COMMITTED = "committed"


class Receipt(Promise):
    def __init__(self, description: object, give_back: Callable[[], None]) -> None:
        """`give_back` withdraws the receive from the transport, which keeps any message."""
        super().__init__()
        self._give_back = give_back
        self._description = description
        self._commit: Callable[[], Outcome] | None = None
        self._verdicts: list[str] = []
        self._on_drop: weakref.finalize[[], object] | None = None

    def offer(self, commit: Callable[[], Outcome]) -> None:
        """The message is ready. `commit` makes the outcome, and may be called more than once."""
        self._commit = commit
        rings = list(self.awaits)
        for ring in rings:
            ring()
        if rings:
            self.open_gates()
        else:
            self.poll()

    def poll(self) -> Outcome | None:
        if self.outcome is None and (commit := self._commit) and self._decide(_COMMITTED):
            self.settle(commit())
        if self.outcome is not None:
            self._commit = None
        return self.outcome

    def read(self) -> object:
        if self._on_drop:
            self._on_drop.detach()
        return super().read()

    def withdraw(self, even_if_committed: bool = False) -> None:
        if (self.outcome is None and self._decide(_WITHDRAWN)) or even_if_committed:
            self._give_back()
            self.fail(ClosedError(f"{self._description} was withdrawn: its await was cancelled"))
            self._commit = None

    def begin_await(self, ring: Listener) -> None:
        super().begin_await(ring)
        if self._commit:
            ring()

    def end_await(self, ring: Listener, is_cancelled: bool) -> None:
        if is_cancelled:
            self.withdraw()
        super().end_await(ring, is_cancelled)

    def interrupted(self, future: object) -> None:
        """After Ctrl-C the user may wait again, or else drop the future and post a new receive."""
        super().interrupted(future)
        if self._on_drop:
            return
        self._on_drop = weakref.finalize(future, self.withdraw, even_if_committed=True)
        self._on_drop.atexit = False
        if publisher := self.publisher:
            # From now on this promise must not keep the future alive.
            self.publisher = partial(_call_if_alive, weakref.WeakMethod(publisher))

    def _decide(self, verdict: str) -> bool:
        self._verdicts.append(verdict)
        return self._verdicts[0] == verdict


def _call_if_alive(
    method: "weakref.WeakMethod[Callable[[Outcome], None]]", outcome: Outcome
) -> None:
    if publish := method():
        publish(outcome)
