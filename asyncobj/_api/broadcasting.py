"""A broadcast that has an `into`."""

import dataclasses
from typing import Any

from asyncobj._api import actions, checks
from asyncobj._api.handle import ChannelBase
from asyncobj._api.turn import Turn
from asyncobj._call import results
from asyncobj._call.future import Future, promise_of
from asyncobj._call.options import Timeout
from asyncobj._call.write_order import Write
from asyncobj._codec import models, placing
from asyncobj._protocol.operations import BROADCAST
from asyncobj._protocol.requests import Collective


def broadcast_into(
    channel: ChannelBase, obj: object, root: int, into: object, timeout: Timeout
) -> Future[Any]:
    turn, write = Turn(channel, "broadcast"), Write()
    try:
        session = turn.open()
        if session is None:
            return turn.skip()
        root = checks.index(root, "root", session.size)
        is_root, name = root == session.rank, turn.handle.options.context.name
        destination: placing.Destination | None
        if models.is_model(into):
            write.join(session.write_orders, name)
            # An earlier call that has yet to write may change the tensors that are sent here.
            destination = models.Model(into, obj if is_root and write.is_due() else None)
        elif is_root:
            placing.Containers(into)  # The root ignores this form, but checks it as others do.
            destination = None
        else:
            destination = placing.Containers(into)
            write.join(session.write_orders, name)
        builder = results.ONE
        if destination is not None:
            builder = dataclasses.replace(builder, into=results.Into(destination, write))
        action = Collective(BROADCAST, root, borrows=destination is not None)
        objects = actions.objects_of(session, BROADCAST, obj, root)
        future: Future[Any] = turn.start(action, objects, builder, timeout)
        # Later calls wait for this write, so it must end even if the call never gets its object.
        promise_of(future).listen(write.skip)
        return future
    except BaseException as error:
        turn.abandon(error)
        write.skip()
        raise
