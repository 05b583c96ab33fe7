"""Each rank's card in the group's store: where it listens, and how far it has got.

Store calls can block, so they have a thread and a client of their own, and none waits for a key.
Keys outlive a re-init or a restart, so any card may be stale; its nonce tells whose it is.
"""

import asyncio
import concurrent.futures
import contextlib
import json
import os
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from torch.distributed import Store


@dataclass
class Card:
    nonce: str
    host: str = ""  # empty if this rank cannot listen
    port: int = 0
    attempt: str = ""
    turns: dict[str, int] = field(default_factory=dict)
    unreachable: list[str] = field(default_factory=list)  # nonces that this rank failed to dial

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, text: bytes) -> "Card":
        # Fields of other versions are dropped, so that the hello gets to report the difference.
        known = {f.name for f in fields(cls)}
        return cls(**{name: value for name, value in json.loads(text).items() if name in known})


class Directory:
    def __init__(self, store: Store, rank: int, size: int) -> None:
        self.card = Card(os.urandom(16).hex(), attempt=os.getenv("TORCHELASTIC_RESTART_COUNT", ""))
        self.error: str | None = None  # set for good once the store has failed
        self._store: Any = store  # its stubs lack clone and admit no bytes
        self._rank = rank
        self._size = size
        self._published = b""
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="asyncobj-store", daemon=True)
        self._thread.start()
        self._submit(self._clone)

    def publish(self) -> None:
        text = self.card.encode()
        self._submit(lambda: self._replace(text))

    async def read(self, ranks: Sequence[int]) -> dict[int, Card]:
        """Return the cards that exist; none if the store has failed."""
        return await asyncio.wrap_future(self._submit(lambda: self._read(ranks))) or {}

    async def turns(self) -> Mapping[int, Mapping[int, int]] | None:
        cards = await self.read(range(self._size))
        if self.error:
            return None
        return {
            rank: {int(channel): turn for channel, turn in card.turns.items()}
            for rank, card in cards.items()
            if card.attempt == self.card.attempt
        }

    def close(self, store_lives_on: bool, timeout: float) -> None:
        # Old turns would make this rank look punctual to the next users of these keys. But torch
        # prints a stack trace when a store is gone, as rank 0's often is by the end of a job.
        if self.card.turns and (
            store_lives_on or os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
        ):
            self._submit(lambda: self._replace(b""))
        self._jobs.put(None)
        self._thread.join(timeout)

    def _submit(self, job: Callable[[], Any]) -> "concurrent.futures.Future[Any]":
        result: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._jobs.put((job, result))
        return result

    def _serve(self) -> None:
        for job, result in iter(self._jobs.get, None):
            if result.set_running_or_notify_cancel():
                value = None
                try:
                    value = None if self.error else job()
                except Exception as error:
                    self.error = str(error).partition("\n")[0]
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    result.set_result(value)
        del self._store

    def _clone(self) -> None:
        # Sharing the user's client would block their store calls, and on rank 0 holding it would
        # keep the old server alive across a re-init.
        self._store = self._store.clone()

    def _replace(self, text: bytes) -> None:
        if self._published:  # a newer card of this rank's must not be overwritten
            self._store.compare_set(_key(self._rank), self._published, text)
        else:
            self._store.set(_key(self._rank), text)
        self._published = text

    def _read(self, ranks: Sequence[int]) -> dict[int, Card]:
        keys = [_key(rank) for rank in ranks]
        if self._store.check(keys):
            texts = self._store.multi_get(keys)
        else:  # reads without waiting, and leaves an empty value where there was none
            texts = [self._store.compare_set(key, "", "") for key in keys]
        return {rank: Card.decode(text) for rank, text in zip(ranks, texts, strict=True) if text}


def _key(rank: int) -> str:
    return f"asyncobj/{rank}"
