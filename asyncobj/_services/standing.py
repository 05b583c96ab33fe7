"""The services that a session has from its start, since ranks that make no call must answer.

Who may touch what: any thread may call `stacks` and `shrink`. The rest is for the I/O thread.
"""

import json
import time
from collections.abc import Callable, Iterable
from functools import partial

import torch.distributed as dist

from asyncobj._call.control import Control
from asyncobj._call.promise import Promise
from asyncobj._call.session import Session
from asyncobj._errors import DeadlineError, name_ranks, with_more
from asyncobj._protocol.effects import Lateness
from asyncobj._protocol.requests import digest
from asyncobj._runtime import threads
from asyncobj._services import shrinking, stacks, tasks

_REVOKE_TOPIC = 2
_MAX_LISTED = 20

Adopt = Callable[[dist.ProcessGroup, list[int]], object]


class Standing:
    def __init__(self, session: Session, control: Control) -> None:
        self._session = session
        self._control = control
        self._stacks = stacks.Stacks(control, threads.describe_main, self._describe)
        self._groups: dict[str, dist.ProcessGroup] = {}  # Of the survivors, by channel name.
        control.listeners[stacks.TOPIC] = self._stacks.on_notice
        control.listeners[_REVOKE_TOPIC] = self._on_revoke
        control.explain = self._explain

    def stacks(self, ranks: Iterable[int], timeout: float) -> Promise:
        return tasks.start(self._control, "stacks", partial(self._collect, ranks, timeout))

    def shrink(self, name: str, timeout: float, adopt: Adopt) -> Promise:
        """The promise gets what `adopt` makes of the survivors' group and their ranks here."""
        # The task begins later, and this thread's next call on the channel must fail already.
        self._session.revoked.setdefault(name, _revocation(self._control.rank, []))
        return tasks.start(self._control, "shrink", partial(self._shrink, name, timeout, adopt))

    async def _collect(self, ranks: Iterable[int], timeout: float) -> dict[int, str | None]:
        await self._require_open("stacks", timeout)
        return await self._stacks.collect(ranks, timeout)

    async def _shrink(self, name: str, timeout: float, adopt: Adopt) -> object:
        control, journal = self._control, f"shrink/{digest(name)}"
        notice = json.dumps([name, sorted(control.lost())]).encode()
        self._on_revoke(control.rank, notice)
        await self._require_open("shrink", timeout)
        notifier = shrinking.Notifier(control, _REVOKE_TOPIC, notice)
        try:
            members = await shrinking.agree(control, journal, timeout, notifier)
        except DeadlineError as error:
            places = await self._stacks.explain(Lateness(set(error.ranks), timeout))
            raise with_more(error, places) from None
        if name not in self._groups:
            self._groups[name] = control.subgroup(journal, members)
        return adopt(self._groups[name], members)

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
        self._session.revoke(name, *_revocation(peer, sorted({*lost, *self._control.lost()})))

    def _describe(self) -> str:
        now, pending = time.monotonic(), self._session.transport.pending.copy().values()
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
