"""The services that a session has from its start, since ranks that make no call must answer."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable
from functools import partial

import torch.distributed as dist

from asyncobj._call.control import Control
from asyncobj._call.promise import Promise
from asyncobj._call.session import Session
from asyncobj._errors import ClosedError, DeadlineError, name_ranks, with_more
from asyncobj._protocol.effects import Lateness
from asyncobj._protocol.requests import digest
from asyncobj._runtime import threads
from asyncobj._services import shrinking, stacks, tasks
from asyncobj._services.port import Clock

_REVOKE_TOPIC = 2
_MAX_LISTED = 20

Adopt = Callable[[dist.ProcessGroup, list[int]], object]


class _Port(Clock):
    def __init__(self, control: Control) -> None:
        self.rank, self.size = control.rank, control.size
        self.notify, self.reach = control.notify, control.reach


class Standing:
    def __init__(self, session: Session, control: Control) -> None:
        self._session, self._control, self._port = session, control, _Port(control)
        self._stacks = stacks.Stacks(self._port, threads.describe_main, self._describe)
        self._groups: dict[str, dist.ProcessGroup] = {}  # Of the survivors, by channel name.
        control.listeners[stacks.TOPIC] = self._stacks.on_notice
        control.listeners[_REVOKE_TOPIC] = self._on_revoke
        control.explain = self._stacks.explain

    def stacks(self, ranks: Iterable[int], timeout: float) -> Promise:
        promise = Promise("stacks")
        self._start(
            "stacks", promise, partial(self._stacks.collect, ranks, timeout, promise.succeed)
        )
        return promise

    def shrink(self, name: str, timeout: float, adopt: Adopt) -> Promise:
        """The promise gets what `adopt` makes of the survivors' group and their ranks here."""
        # The task begins later, and this thread's next call on the channel must fail already.
        self._session.revoked.setdefault(name, _revocation(self._control.rank, []))
        return tasks.start(self._control, "shrink", partial(self._shrink, name, timeout, adopt))

    async def _shrink(self, name: str, timeout: float, adopt: Adopt) -> object:
        control, journal = self._control, f"shrink/{digest(name)}"
        notice = json.dumps([name, sorted(control.lost())]).encode()
        self._on_revoke(control.rank, notice)
        await self._require_open("shrink", timeout)
        notifier = shrinking.Notifier(control, _REVOKE_TOPIC, notice)
        try:
            members = await shrinking.agree(control, journal, timeout, notifier)
        except DeadlineError as error:
            places = asyncio.get_running_loop().create_future()
            control.explain(Lateness(set(error.ranks), timeout), places.set_result)
            raise with_more(error, await asyncio.shield(places)) from None
        if name not in self._groups:
            self._groups[name] = control.subgroup(journal, members)
        return adopt(self._groups[name], members)

    async def _require_open(self, name: str, timeout: float) -> None:
        if not await self._control.wait_until_open(timeout):
            raise DeadlineError(
                f"{name} timed out after {timeout:g} s, since this process had no free file "
                "descriptor with which to connect. You may call it again."
            )

    def _start(self, name: str, promise: Promise, event: Callable[[], None]) -> None:
        closers = self._control.closers

        def fail() -> None:
            promise.fail(ClosedError(f"{name} was unfinished when its group closed"))

        def begin() -> None:
            closers[promise] = fail
            promise.listen(partial(closers.pop, promise, None))
            event()

        self._control.run(begin, fail)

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
