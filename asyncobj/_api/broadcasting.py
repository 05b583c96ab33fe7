"""A broadcast that has an `into`."""

from typing import Any

from asyncobj._api.handle import ChannelBase, Handle
from asyncobj._api.start import Checked, collective, start
from asyncobj._call import results
from asyncobj._call.future import Future, promise_of
from asyncobj._call.options import Timeout
from asyncobj._call.session import Session
from asyncobj._call.write_order import Write
from asyncobj._codec import models, placing
from asyncobj._protocol.operations import BROADCAST


def broadcast_into(
    channel: ChannelBase, obj: object, root: int, into: object, timeout: Timeout
) -> Future[Any]:
    write = Write()

    def check(handle: Handle, session: Session) -> Checked:
        action, objects, builder = collective(session, BROADCAST, obj, root, results.ONE)
        is_root = action.root == session.rank
        destination: placing.Destination
        if models.is_model(into):
            write.join(session.write_orders, handle.options.context.name)
            # An earlier call that has yet to write may change the tensors that are sent here.
            destination = models.Model(into, obj if is_root and write.is_due() else None)
        else:
            destination = placing.Containers(into)
            if is_root:
                return action, objects, builder
            write.join(session.write_orders, handle.options.context.name)
        builder = builder._replace(into=results.Into(destination, write))
        return action._replace(borrows=True), objects, builder

    # Later calls wait for this write, so it must end even if the call never gets its object.
    try:
        future: Future[Any] = start(channel, "broadcast", timeout, check)
        promise_of(future).listen(write.skip)
        return future
    except BaseException:
        write.skip()
        raise
