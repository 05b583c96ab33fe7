"""Without the GIL the library refuses to start. Any Python can be made to say that it has none."""

import sys

import pytest

from asyncobj import Channel
from tests.support.every_call import CALLS
from tests.support.ranks import on_ranks


@on_ranks(2, fresh=True)
def test_a_first_call_refuses_until_the_gil_is_on(rank, size):
    sys._is_gil_enabled = lambda: False
    channel = Channel()
    for call in CALLS if rank else ():
        with pytest.raises(RuntimeError, match="PYTHON_GIL=1"):
            call(channel)
    sys._is_gil_enabled = lambda: True  # Importing an extension can turn it on.
    assert channel.all_gather(rank).wait() == [0, 1]
