"""The services that a session has from its start, since ranks that make no call must answer.

Who may touch what: any thread may call `stacks` and `shrink`. The rest is for the I/O thread.
"""

import asyncio
import json
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch.distributed as dist

from asyncobj._call.control import Control, Reach
from asyncobj._call.promise import Promise
from asyncobj._call.session import Session
from asyncobj._errors import DeadlineError, PeerLostError, name_ranks, with_more
from asyncobj._protocol.effects import Lateness
from asyncobj._protocol.requests import digest
from asyncobj._runtime import threads
from asyncobj._services import shrinking, stacks, tasks

_REVOKE_TOPIC = 2
_MAX_LISTED = 20
_CHECK_EVERY = 0.2

Adopt = Callable[[dist.ProcessGroup, list[int]], object]


class _Survivors(NamedTuple):
    group: dist.ProcessGroup
    ranks: list[int]


class Standing:
    def __init__(
        self, session: Session, control: Control, disconnect: Callable[[], object] | None
    ) -> None:
        """A session that can have only one channel gives `disconnect`, to call once that ends."""
        self._session = session
        self._control = control
        self._disconnect = disconnect
        self._is_disconnected = False
        self._stacks = stacks.Stacks(control, threads.describe_main, self._describe)
        self._survivors: dict[str, _Survivors] = {}  # By channel name.
        control.listeners[stacks.TOPIC] = self._stacks.on_notice
        control.listeners[_REVOKE_TOPIC] = self._on_revoke
        control.explain = self._explain

    def stacks(self, ranks: Iterable[int], timeout: float) -> Promise:
        promise = Promise("stacks")

        async def run() -> None:
            await self._require_open("stacks", timeout)
            promise.succeed(await self._stacks.collect(ranks, timeout))

        tasks.start(self._control, "stacks", run, promise.fail)
        return promise

    def shrink(self, name: str, timeout: float, adopt: Adopt) -> Promise:
        """The promise gets what `adopt` makes of the survivors' group and their ranks here."""
        promise = Promise("shrink")

        async def run() -> None:
            await self._agree_on_survivors(name, timeout)
            promise.succeed(adopt(*self._survivors[name]))

        def on_failure(error: BaseException) -> None:
            # An earlier call may have closed the connections at any point of this one.
            if self._is_disconnected:
                promise.succeed(adopt(*self._survivors[name]))
            else:
                promise.fail(error)

        # The task begins later, and this thread's next call on the channel must fail already.
        self._session.revoked.setdefault(name, _revocation(self._control.rank, []))
        tasks.start(self._control, "shrink", run, on_failure)
        return promise

    async def _agree_on_survivors(self, name: str, timeout: float) -> None:
        control = self._control
        journal = f"shrink/{digest(name)}"
        notice = json.dumps([name, sorted(control.lost())]).encode()
        self._on_revoke(control.rank, notice)  # This rank does as those that it tells will.
        await self._require_open("shrink", timeout)
        notifier = shrinking.Notifier(control, _REVOKE_TOPIC, notice)
        try:
            members = await shrinking.agree(control, journal, timeout, notifier)
        except DeadlineError as error:
            places = await self._stacks.explain(Lateness(set(error.ranks), timeout))
            raise with_more(error, places) from None
        if name not in self._survivors:
            self._survivors[name] = _Survivors(control.subgroup(journal, members), members)
            if self._disconnect:
                self._settle_losses(name, members)
                control.spawn(self._disconnect_once_told(name, notifier.told.difference(members)))

    def _settle_losses(self, name: str, members: list[int]) -> None:
        """The connections are about to close, and then say nothing about who is lost.

        A member may have closed its own already, and the news of a death may be yet to come.
        """
        control = self._control
        left_out = sorted(set(range(control.size)).difference(members))
        self._session.revoked[name] = _revocation(control.rank, left_out)
        control.moved = frozenset(members)

    async def _disconnect_once_told(self, name: str, left_out: set[int]) -> None:
        assert self._disconnect
        # The notice to a rank that was left out has gone only once there is a link to it.
        while {self._control.reach(rank) for rank in left_out} - {Reach.LINKED, Reach.LOST}:
            await asyncio.sleep(_CHECK_EVERY)
        why, lost = self._session.revoked[name]

        def closed_error(what: str) -> Exception:
            return PeerLostError(f"{what} has failed, since {why}", ranks=lost)

        self._control.closed_error = closed_error
        self._is_disconnected = True
        self._disconnect()

    async def _require_open(self, name: str, timeout: float) -> None:
        if not await self._control.wait_until_open(timeout):
            raise DeadlineError(
                f"{name} timed out after {timeout:g} s, since this process had no free file "
                "descriptor with which to connect. You may call it again."
            )

    def _explain(self, lateness: Lateness, done: Callable[[str], object]) -> None:
        """If the group closes first, `done` is not called. Closing fails whatever was waiting."""

        async def explain() -> None:
            done(await self._stacks.explain(lateness))

        if stacks.is_worth_asking(lateness):
            self._control.spawn(explain())
        else:  # A program that polls gets its error without the cost of a task.
            done("")

    def _on_revoke(self, peer: int, data: bytes) -> None:
        name, lost = json.loads(data)
        if name not in self._survivors:  # A notice may come after the ranks have agreed.
            self._session.revoke(name, *_revocation(peer, sorted({*lost, *self._control.lost()})))

    def _describe(self) -> str:
        now = time.monotonic()
        pending = self._session.transport.pending.copy().values()
        calls = [call for call in pending if call.is_listed]
        lines = [
            f"  {call.status()}, made {now - call.request.started:.1f} s ago"
            for call in calls[:_MAX_LISTED]
        ]
        if len(calls) > _MAX_LISTED:
            lines.append(f"  and {len(calls) - _MAX_LISTED} more")
        heading = "Pending calls:" if calls else "Pending calls: none"
        return threads.describe_all() + "".join(f"{line}\n" for line in [heading, *lines])


def _revocation(caller: int, lost: list[int]) -> tuple[str, list[int]]:
    after = f" after the loss of {name_ranks(lost)}" if lost else ""
    return (
        f"rank {caller} has called shrink on this channel{after}. Call shrink here too, and go on "
        "with the channel that it gives.",
        lost,
    )
