"""asyncio futures for torch's own futures and Work handles."""

from asyncobj._api.waiting import wrap

__all__ = ["wrap"]
