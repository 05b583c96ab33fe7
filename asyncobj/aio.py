"""asyncio futures for torch's own futures and Work handles."""

from asyncobj._api.bridge import wrap

__all__ = ["wrap"]
