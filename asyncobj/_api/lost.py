"""Which ranks of a channel this rank knows to be lost.

Who may touch what: any thread may ask. This only reads, and it opens no connection.
"""

from asyncobj._api import checks, sessions
from asyncobj._api.handle import Handle


def lost_ranks(handle: Handle) -> tuple[int, ...]:
    group = handle.resolve_group()
    if checks.is_non_member(group):
        return ()
    # Only private connections show a loss. What they show holds for all channels of the group.
    session = sessions.find(group, "host")
    if session is None or session.transport.control is None:
        return ()
    lost = set(session.transport.control.lost())
    # A rank that calls `shrink` names its losses, perhaps before the news has come by another way.
    revocation = session.revoked.get(handle.options.context.name)
    if revocation is not None:
        lost.update(revocation[1])
    # The news that another rank has lost its connection to this one also comes here.
    return tuple(sorted(lost - {session.rank}))
