"""How every public call begins. Each one reads like this:

    turn = Turn(channel, "all_gather")
    try:
        session = turn.open()
        ...                     # Check the arguments.
        return turn.start(...)  # Pickle the object, and commit the call.
    except BaseException as error:
        turn.abandon(error)
        raise

Other ranks count on a collective or a send, so it takes its turn whatever is raised, at whatever
line. A receive is counted on by nobody, and leaves its message for the next one. The `try` is in
the public function itself, since Ctrl-C could come between a helper's last line and its caller's.

Who may touch what: a turn belongs to the thread that has made it.
"""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from asyncobj._api import actions
from asyncobj._api.checks import Device
from asyncobj._api.handle import ChannelBase, Handle, handle_for, override
from asyncobj._call.call import Call
from asyncobj._call.future import finished, future_of, let_dropped_receives_end
from asyncobj._call.options import Timeout, seconds
from asyncobj._call.receive import ReceiveCall
from asyncobj._call.results import Builder
from asyncobj._call.session import Session
from asyncobj._compat.torch_private import eager
from asyncobj._protocol.operations import FORFEIT
from asyncobj._protocol.requests import Action, Collective, Send
from asyncobj._runtime import call_site

Target = ChannelBase | dist.ProcessGroup | None
# A call's own `weights_only`, `map_location` and `device`.
Overrides = tuple[bool, Device, Device]


class Turn:
    """The start of a collective."""

    handle: Handle  # `open` sets these two.
    session: Session
    _call_class = Call

    def __init__(self, target: Target, name: str) -> None:
        self.call: Call | None = None  # This is set before the call can be committed.
        self._target = target
        self._name = name

    @eager
    def open(self) -> Session | None:
        """Return the session on which the call is made, or None if this rank is not a member."""
        if sys.is_finalizing():
            raise RuntimeError(f"{self._name} cannot run, because the interpreter is shutting down")
        self._site = call_site.find(known_depth=4)  # Past this, `eager` and the public function.
        self.handle = handle = handle_for(self._target)
        session = handle.open()
        if session is None:
            return None
        if session.kind == "group" and handle.options.context.name:
            handle.require_host("a name", session)
        self.session = session
        return session

    def skip(self, async_op: bool = True, result: int | None = None) -> Any:
        """Return what the call gives on a rank that is not a member of its group."""
        text = f"{self._name} does nothing on a rank that does not belong to the given group"
        call_site.warn(text)
        return finished(result) if async_op else result

    @eager
    def start(
        self,
        action: Action,
        objects: Mapping[int, object],
        builder: Builder,
        timeout: Timeout,
        async_op: bool = True,
        overrides: Overrides | None = None,
    ) -> Any:
        """Commit the call. Return its future, or else wait and return its result."""
        call = self.commit(action, objects, builder, timeout, not async_op, overrides)
        if async_op:
            return future_of(call)
        call.wait()
        return call.read()

    def commit(
        self,
        action: Action,
        objects: Mapping[int, object],
        builder: Builder,
        timeout: Timeout,
        is_blocking: bool = False,
        overrides: Overrides | None = None,
    ) -> Call:
        """Pickle the objects, which are by destination, and commit the call."""
        options = self.handle.options
        if overrides:
            options = override(options, *overrides)
        limit = None if timeout is None else seconds(timeout)
        self.call = call = self._call_class(
            self.session, options, self._name, action, builder, limit, is_blocking, self._site
        )
        call.submit(objects)
        return call

    @eager
    def abandon(self, error: BaseException) -> None:
        """The call has raised. Unless it has been committed, commit its failure in its place."""
        if sys.is_finalizing():
            return
        # If the group or the peer is itself at fault, there is nobody to tell.
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            if self.call is None and self.open():
                self.call = Call(self.session, self.handle.options, self._name, self._forfeit())
            if self.call is not None:
                self.call.abandon(error)

    def _forfeit(self) -> Action:
        """Return the action that tells the other ranks of a failure."""
        return Collective(FORFEIT)


class OpeningTurn(Turn):
    """The start of the collective by which a service opens a channel of its own."""

    @property
    def opening(self) -> Call | None:
        """The call that opens the service's channel, if the arguments were right."""
        action = self.call.request.action if self.call else None
        return self.call if isinstance(action, Collective) and action.opens else None

    def open_for_service(self) -> Session:
        session = self.open()
        if session is None:
            raise ValueError(
                f"this process is not a member of the group, so it has no {self._name}"
            )
        return session

    def _forfeit(self) -> Action:
        # Every rank refuses a service on another transport, so none of them takes a turn there.
        self.handle.require_host(self._name, self.session)
        return super()._forfeit()


class SendTurn(Turn):
    """The start of a send. It holds the address, since a failure has to go to the same place."""

    def __init__(self, target: Target, name: str, address: actions.Address) -> None:
        super().__init__(target, name)
        self._address = address

    def action(self) -> Send:
        return self._address.check(self.handle, self.session)

    def _forfeit(self) -> Action:
        return self.action()


class ReceiveTurn(Turn):
    """The start of a receive."""

    _call_class = ReceiveCall

    def __init__(self, target: Target, name: str) -> None:
        super().__init__(target, name)
        let_dropped_receives_end()

    @eager
    def abandon(self, error: BaseException) -> None:
        """The program has had no message, unless `error` is what has come in the place of one."""
        if isinstance(self.call, ReceiveCall) and not self.call.has_failed_with(error):
            self.call.give_back()
