"""Any two things that can happen to a future at once, with one run at each line of the other."""

import itertools

import pytest
import torch

from asyncobj import ClosedError
from asyncobj._call.future import future_of
from asyncobj._call.promise import Outcome
from asyncobj._call.receipt import Receipt
from tests.support.interrupts import AtLine


class AwaitedReceive:
    def __init__(self):
        self.returns, self.seen, self.callbacks = [], [], []
        self.receipt = Receipt("a receive", lambda: self.returns.append("message"))
        self.future = future_of(self.receipt)
        self.receipt.listen(lambda: self.callbacks.append(self.receipt.outcome))
        self.receipt.begin_await(self.ring)

    def ring(self):
        pass

    def arrive(self):
        self.receipt.offer(lambda: Outcome("message"))

    def cancel(self):
        self.receipt.end_await(self.ring, is_cancelled=True)

    def look(self):
        if self.future.done():
            self.seen.append(self.receipt.outcome)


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
        outcome = receive.receipt.outcome
        assert all(seen is outcome for seen in receive.seen) and receive.callbacks == [outcome]
        if receive.returns:
            with pytest.raises(ClosedError):
                torch.futures.wait_all([receive.future])
        else:
            assert torch.futures.wait_all([receive.future]) == ["message"], at_line.where
