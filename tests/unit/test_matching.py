"""The matcher on one thread, which is interrupted at each line in turn."""

import contextlib
import itertools
import math

import pytest

from asyncobj._protocol import matching
from asyncobj._protocol.matching import Matcher, Message, Place, Posted
from asyncobj._protocol.requests import Context, Receive, Request
from tests.support.interrupts import AtLine, raising

ADDRESS = 0, 0


def post(matcher, src):
    context = Context("", 0, math.inf, math.inf)
    posted = Posted(Request(Receive(src), context, "recv", ("", 0), 0, math.inf, False), None)
    matcher.post(posted)
    return posted


def add(matcher, src):
    matcher.add(Place(Message(matcher.now(), ADDRESS, src, b"a message")))


@pytest.mark.parametrize("src", [1, None])
@pytest.mark.parametrize("ending", ["withdraw", "fail"])
def test_a_receive_that_ends_leaves_no_pair_half_made(src, ending):
    for number in itertools.count():
        matcher = Matcher()
        add(matcher, 1)
        posted = post(matcher, src)
        at_line = AtLine(number, raising(KeyboardInterrupt))
        with contextlib.suppress(KeyboardInterrupt), at_line:
            matcher.match(ADDRESS, src)
        if ending == "withdraw":
            matcher.withdraw(posted)
        elif not matcher.fail(posted, TimeoutError()):
            assert posted in matcher.paired, at_line.where
        assert not any(place.claim.peek() for place in matcher.messages(ADDRESS, 1, None))
        if not at_line.where:
            break


def test_a_new_message_does_not_search_its_queue(monkeypatch):
    """A deque is walked to reach its middle, in C, where no count of lines would show it."""
    monkeypatch.setattr(matching, "_ARRIVAL", lambda _: pytest.fail("it was searched"))
    matcher = Matcher()
    for _ in range(3):
        add(matcher, 1)
    assert [place.message.arrival for place in matcher.messages(ADDRESS, 1, None)] == [1, 2, 3]
