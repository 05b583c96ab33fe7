"""The turns that ranks with slow collectives publish in the store, so that late ones can be named.

A key may be left from before a restart, a re-init or a `close`, and nothing in the store tells it
from that of a rank which came early. So turns count only if their endpoint is in use. Once the
group has joined, every rank's nonce is known. Until then, the endpoint itself has to be asked.

Who may touch what: all of this is for the I/O thread.
"""

import asyncio
import socket

from asyncobj._host.connect import addresses, listener
from asyncobj._host.connect.addresses import Endpoint
from asyncobj._host.connect.connector import Connector
from asyncobj._protocol.effects import Turns

_READ_TIMEOUT = 2.0
_CONNECT_TIMEOUT = 0.5
_ANSWER_TIMEOUT = 0.25
_MAX_ASKING = 64  # Each question holds a descriptor.


def publish(connector: Connector, turns: Turns) -> None:
    connector.endpoint.turns = {str(channel): turn for channel, turn in turns.items()}
    connector.directory.publish(connector.endpoint)


async def read(connector: Connector, size: int) -> dict[int, Turns] | None:
    """Return the turns that are not stale, by rank, or None if they cannot be had in time."""
    try:
        return await asyncio.wait_for(_read(connector, size), _READ_TIMEOUT)
    except (OSError, asyncio.TimeoutError):  # The store has failed, or descriptors are short.
        return None


async def _read(connector: Connector, size: int) -> dict[int, Turns]:
    endpoints = await connector.directory.read(range(size))
    made: dict[int, Turns] = {}
    asking = asyncio.Semaphore(_MAX_ASKING)

    async def take(rank: int, endpoint: Endpoint) -> None:
        async with asking:
            if await _is_in_use(connector, rank, endpoint):
                made[rank] = {int(channel): turn for channel, turn in endpoint.turns.items()}

    await asyncio.gather(*[take(rank, found) for rank, found in endpoints.items() if found.turns])
    return made


async def _is_in_use(connector: Connector, rank: int, endpoint: Endpoint) -> bool:
    if rank in connector.nonces:
        return endpoint.nonce == connector.nonces[rank]
    if endpoint.nonce == connector.endpoint.nonce:
        return True
    if not endpoint.host:  # It cannot listen, and so cannot be asked.
        return False
    for route in addresses.routes(endpoint, connector.endpoint.machine):
        if await _is_found_by(route, connector.question(endpoint.nonce), endpoint.nonce):
            return True
    return False


async def _is_found_by(route: addresses.SocketAddress, question: bytes, nonce: str) -> bool:
    family, address = route
    with addresses.adopt(socket.socket(family)) as sock:
        try:
            connecting = asyncio.get_running_loop().sock_connect(sock, address)
            await asyncio.wait_for(connecting, _CONNECT_TIMEOUT)
            sock.send(question)
        except (OSError, asyncio.TimeoutError):
            return False
        try:
            answer = await asyncio.wait_for(listener.read_hello(sock), _ANSWER_TIMEOUT)
        except asyncio.TimeoutError:
            return True  # Its port is open, so its process is only busy or stopped.
        except OSError:
            return False
        return answer is not None and answer.nonce == nonce
