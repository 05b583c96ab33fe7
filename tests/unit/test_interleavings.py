"""Any two things that can happen to a future at once, with one run at each line of the other."""

import itertools
import pickle
from types import SimpleNamespace

import pytest
import torch

from asyncobj import Channel, ClosedError
from asyncobj._api.handle import handle_for
from asyncobj._call import results
from asyncobj._call.future import future_of
from asyncobj._call.receive import ReceiveCall
from asyncobj._protocol.requests import Receive
from tests.support.interrupts import AtLine
from tests.support.ranks import eventually


class AwaitedReceive:
    def __init__(self):
        self.returns, self.seen, self.callbacks = [], [], []
        transport = SimpleNamespace(pending={}, withdraw=self.returns.append)
        options = handle_for(Channel()).options
        session = SimpleNamespace(transport=transport)
        self.call = ReceiveCall(session, options, "recv", Receive(0), results.ONE, timeout=60)
        self.future = future_of(self.call)
        self.call.listen(lambda: self.callbacks.append(None))

    def arrive(self):
        self.call.deliver({0: pickle.dumps("message")})

    def cancel(self):
        self.future.cancel()

    def look(self):
        if self.future.done():
            self.seen.append(self.call.peek())


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["arrive", "cancel", "look"])), ids="-".join
)
@pytest.mark.parametrize("overlap", [0, 1])
def test_a_message_is_either_delivered_or_given_back(order, overlap):
    for number in itertools.count():
        receive = AwaitedReceive()
        steps = [getattr(receive, name) for name in order]
        for step in steps[:overlap]:
            step()
        with AtLine(number, steps[overlap + 1]) as at_line:
            steps[overlap]()
        if not at_line.where:
            assert number
            return
        for step in (*steps[overlap + 2 :], receive.look):
            step()
        outcome = receive.call.peek()
        eventually(lambda receive=receive: receive.callbacks)
        assert all(seen is outcome for seen in receive.seen) and len(receive.callbacks) == 1
        if receive.returns:
            with pytest.raises(ClosedError):
                torch.futures.wait_all([receive.future])
        else:
            assert torch.futures.wait_all([receive.future]) == ["message"], at_line.where
