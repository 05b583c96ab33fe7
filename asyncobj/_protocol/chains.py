"""A collective's chain of Work: sizes, then payloads. The caller unpickles what it returns.

Every collective opens with the same exchange over the same tree, so ranks that disagree still
meet, and all of them reach the same verdict on a mismatch or a failure.
"""

from collections.abc import Callable, Generator

from asyncobj._protocol import wire
from asyncobj._protocol.call import ANY_CALL, Call, Op, Work, encode_text
from asyncobj._protocol.tree import Tree, relay_route
from asyncobj._protocol.wire import EVERYONE, Record

Chain = Generator[Work, None, list[Record]]


def collective(call: Call, tree: Tree, on_sizes: Callable[[Call, list[Record]], None]) -> Chain:
    """Return the objects and failures for this rank, or after a mismatch each rank's call."""
    call.enter("sizes")
    records = yield from _exchange(tree, wire.SIZES, call.signature, call.records)
    on_sizes(call, records)
    kinds = {record.kind for record in records}
    if wire.DISAGREED in kinds:
        side = Record(wire.DISAGREED, tree.rank, EVERYONE, encode_text(call.side()))
        return (yield from _exchange(tree, wire.SIDES, ANY_CALL, [side]))
    if wire.FAILED in kinds or not (wire.OFFER in kinds or call.large):
        return records
    call.enter("payload")
    if call.op is Op.BROADCAST:
        return (yield from _relay(call))
    return (yield from _direct(call, records))


def _exchange(tree: Tree, kind: int, signature: int, mine: list[Record]) -> Chain:
    """Route every rank's records up the tree and down again, only towards their destinations."""
    records = list(mine)

    def absorb(work: Work) -> None:
        nonlocal signature
        for frame in work.heard.values():
            records.extend(frame.records)
            signature = signature or frame.signature
            if frame.signature not in (signature, ANY_CALL):
                records.append(Record(wire.DISAGREED, tree.rank, EVERYONE))

    # Two ranks have nothing to pass on, so each treats the other as its parent: one hop, not two.
    pair = tree.size == 2
    parent = 1 - tree.rank if pair else tree.parent
    children = {} if pair else tree.children
    if children:
        yield (work := Work(kind, {}, children))
        absorb(work)
    if parent is not None:
        inside = (tree.rank,) if pair else tree.subtree
        upward = [record for record in records if record.dst not in inside]
        yield (work := Work(kind, {parent: upward}, (parent,), signature))
        absorb(work)
    if children:
        downward = {
            child: [r for r in records if r.src not in below and (r.dst < 0 or r.dst in below)]
            for child, below in children.items()
        }
        yield Work(kind, downward, (), signature)
    return [record for record in records if record.dst in (tree.rank, EVERYONE)]


def _direct(call: Call, records: list[Record]) -> Chain:
    """Move each large object straight from its source to each rank that gets it."""
    rank, size = call.rank, call.size
    yield Work(wire.PAYLOAD, {}, ())  # completes once this rank's own objects are captured
    to_everyone = call.large.get(EVERYONE)
    # Each rank starts with its successor, so that no receiver has everyone at once.
    others = (peer % size for peer in range(rank + 1, rank + size))
    sends = {peer: [part] for peer in others if (part := call.large.get(peer, to_everyone))}
    senders = [r.src for r in records if r.kind == wire.OFFER and r.src != rank]
    yield (work := Work(wire.PAYLOAD, sends, senders))
    own = call.large.get(rank, to_everyone)
    arrived = [record for frame in work.heard.values() for record in frame.records]
    return records + arrived + ([own] if own else [])


def _relay(call: Call) -> Chain:
    source, onward = relay_route(call.rank, call.size, call.root)
    is_root = call.rank == call.root
    yield (work := Work(wire.PAYLOAD, {}, () if is_root else (source,)))
    records = [call.large[EVERYONE]] if is_root else work.heard[source].records
    # A relay that could not take the object must still answer those who wait for it.
    passed = [call.failure(repr(r.data)) if r.kind == wire.REFUSED else r for r in records]
    yield Work(wire.PAYLOAD, dict.fromkeys(onward, passed), ())
    return records
