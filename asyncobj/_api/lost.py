"""Which ranks of a channel this rank knows to be lost."""

from asyncobj._api import checks, sessions
from asyncobj._api.handle import Handle


def lost_ranks(handle: Handle) -> tuple[int, ...]:
    group = handle.resolve_group()
    session = None if checks.is_non_member(group) else sessions.find(group, handle.transport)
    control = session.transport.control if session else None
    return tuple(sorted(control.lost())) if control else ()
