"""What becomes of the objects that a call has received: a list, one object or a fold."""

from collections.abc import Callable, Container, MutableSequence
from typing import Any, NamedTuple

from asyncobj._protocol.requests import Request

Objects = dict[int, Any]  # By source, in rank order.


class Builder(NamedTuple):
    """`build` runs just before the future completes, on whichever thread completes it."""

    build: Callable[[Request, Objects], object]
    runs_user_code: bool = False
    sources: Container[int] | None = None  # The ranks whose objects it needs, if not all.


def constant(value: object) -> Builder:
    return Builder(lambda _, __: value, sources=())


NOTHING = constant(None)
LIST = Builder(lambda _, objects: list(objects.values()) or None)
ONE = Builder(lambda _, objects: objects[min(objects)])
ONE_WITH_SOURCE = Builder(lambda _, objects: next(iter(objects.items())))


def fold(combine: Callable[[Objects], object], sources: range | None = None) -> Builder:
    return Builder(lambda _, objects: combine(objects) if objects else None, True, sources)


def fill(out: MutableSequence[object]) -> Builder:
    """Put the objects at the start of `out`."""

    def build(_: Request, objects: Objects) -> object:
        for position, obj in enumerate(objects.values()):
            out[position] = obj
        return out

    return Builder(build)


def replace_items(out: MutableSequence[object], answer: Callable[[int], object]) -> Builder:
    """Fill `out` with the items of the one list that came. The result is `answer(source)`."""

    def build(request: Request, objects: Objects) -> object:
        ((src, items),) = objects.items()
        if not isinstance(items, list) or len(items) != len(out):
            sent = f"{len(items)} objects" if isinstance(items, list) else "no list"
            raise ValueError(
                f"{request}: the list here has length {len(out)}, but the sender sent {sent}"
            )
        for position, item in enumerate(items):
            out[position] = item
        return answer(src)

    return Builder(build)
