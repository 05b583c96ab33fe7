"""Every public function and method says what it takes and gives, with an example that runs."""

import asyncio
import doctest
import inspect

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj.testing import run_ranks

CLASSES = [asyncobj.Channel, asyncobj.Collector, asyncobj.Future]
FUNCTIONS = [f for f in map(vars(asyncobj).get, asyncobj.__all__) if inspect.isfunction(f)]
MEMBERS = [
    getattr(member, "fget", member)
    for owner in CLASSES
    for name, member in vars(owner).items()
    if not name.startswith("_")
]


@pytest.mark.parametrize(
    "thing",
    [*CLASSES, *FUNCTIONS, *MEMBERS, asyncobj.aio.wrap, run_ranks],
    ids=lambda thing: thing.__qualname__,
)
def test_the_docstring_is_whole_and_its_example_runs(thing):
    text = inspect.getdoc(thing)
    if thing is not asyncobj.Collector:  # Users never construct one.
        for name in inspect.signature(thing).parameters.keys() - {"self"}:
            assert name in text.partition("Args:")[2], name
    names = vars(asyncobj) | {"torch": torch, "dist": dist, "asyncio": asyncio}
    names["run_ranks"] = run_ranks
    example = doctest.DocTestParser().get_doctest(text, names, thing.__qualname__, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    asyncobj.close()  # The next example must not get a message that this one left.
    assert attempted and not failed
