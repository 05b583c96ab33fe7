"""What becomes of the objects that a call has received: a list, one object or a reduction."""

import operator
from collections.abc import Callable, Iterable, MutableSequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncobj import _atomic
from asyncobj._call.promise import Outcome
from asyncobj._call.write_order import Write
from asyncobj._codec.placing import Destination
from asyncobj._protocol.requests import Request
from asyncobj._runtime.failures import Failed, detach

Objects = dict[int, Any]  # By source, in rank order.


class Into(NamedTuple):
    """Where a call's one object is written, and the call's place in the order of such writes."""

    destination: Destination
    write: Write


@dataclass(slots=True, eq=False)
class Builder:
    """`build` may run on any thread and more than once. `combine` runs once, with unpickling.

    A built-in `combine` has no side effect on built-in data, so for that it runs as `build` does.
    """

    build: Callable[[Request, Objects], Outcome]
    combine: Callable[[Objects], object] | None = None
    sources: Iterable[int] | None = None  # The ranks whose objects it needs, if not all.
    decodes: bool = True  # If not, `build` gets the objects as they have come.
    into: Into | None = None
    is_built_in: bool = False


def constant(value: object) -> Builder:
    return Builder(lambda _, __: Outcome(value), sources=())


NOTHING = constant(None)
LIST = Builder(lambda _, objects: Outcome(list(objects.values()) or None))
ONE = Builder(lambda _, objects: Outcome(next(iter(objects.values()), None)))
ENCODED = Builder(ONE.build, decodes=False)
ONE_WITH_SOURCE = Builder(lambda _, objects: Outcome(next(iter(objects.items()))))


def reduction(
    combine: Callable[[Objects], object], is_built_in: bool, sources: range | None = None
) -> Builder:
    return Builder(ONE.build, combine, sources, is_built_in=is_built_in)


def fill(out: MutableSequence[object]) -> Builder:
    """Put the objects at the start of `out`."""
    filled: _atomic.Once[Outcome] = _atomic.Once()
    return Builder(lambda _, objects: _fill(out, list(objects.values()), out, filled))


def replace_items(out: MutableSequence[object], answer: Callable[[int], object]) -> Builder:
    """Fill `out` with the items of the one list that came. The result is `answer(source)`."""
    filled: _atomic.Once[Outcome] = _atomic.Once()

    def build(request: Request, objects: Objects) -> Outcome:
        ((src, items),) = objects.items()
        if isinstance(items, list) and len(items) == len(out):
            return _fill(out, items, answer(src), filled)
        sent = f"{len(items)} objects" if isinstance(items, list) else "no list"
        text = f"{request}: the list here has length {len(out)}, but the sender sent {sent}"
        return Outcome(failed=Failed(ValueError(text)))

    return Builder(build)


def _fill(
    out: MutableSequence[object], items: list[object], value: object, filled: _atomic.Once[Outcome]
) -> Outcome:
    """The program may reuse `out` once the call is done, so a late thread must not write to it."""
    if type(out) is list:
        fill_once = _atomic.single_step(operator.setitem, out, slice(len(items)), items)
        return Outcome(value, fill=fill_once)
    try:  # Another kind of sequence may refuse an item, which must be known before the outcome is.
        for position, item in enumerate(items):
            _atomic.store_unless(out, position, item, filled)
    except Exception as error:
        return filled.decide(Outcome(failed=Failed(detach(error))))
    return filled.decide(Outcome(value))
