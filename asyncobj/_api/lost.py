"""Which ranks of a channel this rank knows to be lost.

Who may touch what: any thread may ask. This only reads, and it opens no connection.
"""

from asyncobj._api import checks, sessions
from asyncobj._api.handle import Handle
from asyncobj._protocol.agreement import Cause


def lost_ranks(handle: Handle) -> tuple[int, ...]:
    group = handle.resolve_group()
    if checks.is_non_member(group):
        return ()
    # Only private connections show a loss. What they show holds for all channels of the group.
    session = sessions.find(group, "host")
    if session is None or session.transport.control is None:
        return ()
    losses = session.transport.control.lost()
    lost = set(losses)
    revocation = session.revoked.get(handle.options.context.name)
    if revocation is not None:
        if session.origin != id(group):
            # This channel came from `shrink`, so its survivors close it once it is shrunk again.
            lost = {rank for rank in lost if losses[rank].cause != Cause.CLOSED}
        # A rank that calls `shrink` names its losses, perhaps before other news of them has come.
        lost.update(revocation[1])
    # The news that another rank has lost its connection to this one also comes here.
    return tuple(sorted(lost - {session.rank}))
