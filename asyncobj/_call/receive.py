"""A receive: a call whose message is used up only once the program has seen it.

    WAITING ──deliver──► ARRIVED ───see──► SEEN
       │                    │
       └──────withdraw──────┴────────────► WITHDRAWN

`outcome` is set on arrival, as for any call, and that wakes the readers. But each reader then goes
through `see`, and so do torch's `wait_all` and `collect_all`. `see` and `withdraw` both propose
an ending to one `Once`. So a cancellation on any thread either comes first, and the message goes to
the next receive, or finds that the program has it.

SEEN has one way out. If Ctrl-C has come in every read and the program can make no other, it has had
nothing. `give_back` then returns the message too, and the state stays as it is.

Who may touch what: any thread may call any method.
"""

import enum
from typing import Any

from asyncobj import _atomic
from asyncobj._call.call import Call
from asyncobj._call.loading import Unpickling
from asyncobj._call.promise import Outcome, WithdrawnError
from asyncobj._protocol.matching import Place, Posted
from asyncobj._runtime.failures import Failed


class State(enum.Enum):
    WAITING = enum.auto()
    ARRIVED = enum.auto()
    SEEN = enum.auto()
    WITHDRAWN = enum.auto()


class _Filler(enum.Enum):
    """Who fills the list of `recv_object_list`, which the program can see with no call of ours."""

    ARRIVAL = enum.auto()
    READER = enum.auto()


class ReceiveCall(Call):
    is_cancellable = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ending: _atomic.Once[tuple[State, Outcome]] = _atomic.Once()
        self._filler: _atomic.Once[_Filler] = _atomic.Once()
        self._readers: set[object] = set()  # It is empty until the program has read the outcome.

    @property
    def state(self) -> State:
        ending = self._ending.peek()
        if ending:
            return ending[0]
        return State.ARRIVED if self.outcome else State.WAITING

    def peek(self) -> Outcome | None:
        ending = self._ending.peek()
        return ending[1] if ending else self.outcome

    def see(self, reader: object = None) -> Outcome | None:
        if not self.outcome:
            return None
        self._readers.add(reader)
        return self._use_up(self.outcome)

    def note_await(self) -> None:
        # A list that was filled while a task slept would use the message up, and the task could
        # still be cancelled. So either the task fills it, or the task does not sleep at all.
        super().note_await()
        if self._filler.decide(_Filler.READER) is _Filler.ARRIVAL:
            self.recover()

    def cancel(self) -> bool:
        error = WithdrawnError(f"{self.request} was withdrawn: its await was cancelled")
        return self.withdraw(error, is_reported=True)

    def withdraw(self, error: Exception, is_reported: bool = False) -> bool:
        """Unless the receive has ended, fail it and keep its message for the next one.

        Return whether this did so. With `is_reported`, the error need not be read.
        """
        if self.is_inherited():
            return False
        failed = Failed(error)
        if is_reported:
            failed.mark_read()
        proposal = State.WITHDRAWN, Outcome(failed=failed)
        if self._ending.decide(proposal) is not proposal:
            return False
        self._return_message()
        return True

    def give_back(self) -> None:
        """The program has been interrupted, and has lost its only way to read the outcome."""
        if not self.is_inherited():
            self.ignore()
            self.cancel()
            self._return_message()  # It may have been seen by the read that was interrupted.

    def forget_reader(self, reader: object) -> None:
        self._readers.discard(reader)

    def give_back_unless_read(self) -> None:
        if not self._readers:
            self.give_back()

    def recover(self) -> None:
        if self.state is State.WITHDRAWN:
            self._return_message()
        super().recover()

    def _fill_list(self, decided: Outcome) -> None:
        if self._filler.decide(_Filler.ARRIVAL) is _Filler.ARRIVAL:
            self._use_up(decided)

    def _use_up(self, arrived: Outcome) -> Outcome:
        _, outcome = self._ending.decide((State.SEEN, arrived))
        if outcome.fill:
            _atomic.run(outcome.fill)
        return outcome

    def _return_message(self) -> None:
        """Put any message back for the next receive, and only then wake this one's readers.

        Each of these steps may be repeated, which `recover` does after Ctrl-C.
        """
        outcome = self.peek()
        assert outcome
        self._decision.decide(outcome)  # From here on, `deliver` ignores what it is brought.
        self.session.transport.withdraw(self)
        self.release()
        self._end(outcome)
        # If an error had arrived, it is now the next receive's to report.
        if self.outcome and self.outcome is not outcome and self.outcome.failed:
            self.outcome.failed.mark_read()

    def _choose_unpickling(self, fresh: Unpickling) -> Unpickling:
        """A receive that was withdrawn may have unpickled the message, or may still be doing so."""
        assert isinstance(self.ticket, Posted)
        place = self.ticket.result.value()
        assert isinstance(place, Place)
        shared: Unpickling = place.message.unpickled.setdefault(fresh.settings, fresh)
        return shared

    def _may_unpickle_on_caller(self) -> bool:
        # Ctrl-C would stop the unpickling halfway, and the next receive would have to repeat it.
        return False
