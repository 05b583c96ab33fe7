"""The two ways to launch a collective's later steps: as collectives, or as tagged messages."""

import abc
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from asyncobj._compat import torch_private
from asyncobj._protocol.operations import Receivers, Senders
from asyncobj._protocol.requests import EVERYONE, Collective
from asyncobj._protocol.topology import Layout
from asyncobj._runtime.gloo import PAYLOAD_TAG


class Comm(abc.ABC):
    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, accelerator_serves: bool
    ) -> None:
        """`device` is where sizes travel, and payloads too unless a rank wants the accelerator."""
        self.accelerator_serves = accelerator_serves
        self.group = group
        self.device = device
        self.rank, self.size = group.rank(), group.size()

    @abc.abstractmethod
    def share(self, row: torch.Tensor) -> torch.Tensor:
        """All-gather one row from each rank, and wait for it."""

    def slots(self, action: Collective, lengths: list[int]) -> list[int]:
        """Return the room to leave for each rank's object in the buffer that receives them."""
        return lengths

    @abc.abstractmethod
    def move(
        self,
        action: Collective,
        outgoing: Mapping[int, torch.Tensor],
        buffer: torch.Tensor,
        slots: list[int],
    ) -> Sequence[dist.Work]:
        """Launch the payloads. `outgoing` is by destination."""


class CollectiveComm(Comm):
    """Works on every backend, but only from the calling thread."""

    def share(self, row: torch.Tensor) -> torch.Tensor:
        rows = torch.zeros(self.size * len(row), dtype=row.dtype, device=self.device)
        torch_private.all_gather_flat(rows, row.to(self.device), group=self.group)
        return rows.view(self.size, -1)

    def slots(self, action: Collective, lengths: list[int]) -> list[int]:
        # Padding to the largest buys one all-gather in place of a broadcast for each rank.
        is_cheap = max(lengths) * self.size <= 1.25 * sum(lengths) + 2**16
        return [max(lengths)] * self.size if is_cheap and _is_all_gather(action) else lengths

    def move(
        self,
        action: Collective,
        outgoing: Mapping[int, torch.Tensor],
        buffer: torch.Tensor,
        slots: list[int],
    ) -> Sequence[dist.Work]:
        if action.operation.receivers is not Receivers.ALL:
            splits = [len(outgoing.get(dst, ())) for dst in range(self.size)]
            pieces = [outgoing[dst] for dst in sorted(outgoing)] or [buffer[:0]]
            data = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
            return [dist.all_to_all_single(buffer, data, slots, splits, self.group, async_op=True)]
        views = buffer.split(slots)
        if EVERYONE in outgoing:
            views[self.rank][: len(outgoing[EVERYONE])].copy_(outgoing[EVERYONE])
        if _is_all_gather(action) and len(set(slots)) == 1:
            own = views[self.rank]
            return [torch_private.all_gather_flat(buffer, own, group=self.group, async_op=True)]
        return [
            dist.broadcast(view, group=self.group, group_src=src, async_op=True)
            for src, view in enumerate(views)
            if len(view)
        ]


class TaggedComm(Comm):
    """Works on Gloo from any thread. One tag serves all calls, since ranks take them in turn."""

    def share(self, row: torch.Tensor) -> torch.Tensor:
        rows = row.repeat(self.size, 1)
        others = [peer for peer in range(self.size) if peer != self.rank]
        works = [self._receive(rows[src], src) for src in others]
        for work in works + [self._send(row, dst) for dst in others]:
            work.wait()
        return rows

    def move(
        self,
        action: Collective,
        outgoing: Mapping[int, torch.Tensor],
        buffer: torch.Tensor,
        slots: list[int],
    ) -> Sequence[dist.Work]:
        views = buffer.split(slots)
        own = outgoing.get(self.rank, outgoing.get(EVERYONE))
        if own is not None:
            views[self.rank].copy_(own)
        if action.operation.senders is Senders.ROOT and action.operation.receivers is Receivers.ALL:
            return self._relay(views[action.root], action.root)
        others = [(self.rank + step) % self.size for step in range(1, self.size)]
        works = [self._receive(views[src], src) for src in others if slots[src]]
        for dst in others:
            data = outgoing.get(dst, outgoing.get(EVERYONE))
            if data is not None:
                works.append(self._send(data, dst))
        return works

    def _relay(self, data: torch.Tensor, root: int) -> list[dist.Work]:
        route = Layout(range(self.size)).route(root, self.rank)
        if self.rank != root:
            self._receive(data, route.source).wait()
        return [self._send(data, dst) for dst in route.onward]

    def _send(self, data: torch.Tensor, dst: int) -> dist.Work:
        return self.group.send([data], dst, PAYLOAD_TAG)

    def _receive(self, data: torch.Tensor, src: int) -> dist.Work:
        return self.group.recv([data], src, PAYLOAD_TAG)


def _is_all_gather(action: Collective) -> bool:
    operation = action.operation
    return operation.senders is Senders.ALL and operation.receivers is Receivers.ALL
