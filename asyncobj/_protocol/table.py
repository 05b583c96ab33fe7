"""The sizes phase of a channel's collectives: a table of frames, and the function that judges them.

Each turn has a row, with one frame from each local rank. If the group has other ranks too, the row
has one more frame, in which the leader sums up all of theirs. A frame's parts for this rank are the
same whether it has come by a log or by a link. So filing it twice changes nothing, and a row that
is whole keeps its meaning. The verdict depends on the rows alone. So a waiter, an event loop and
the I/O thread all call `verdict`, and whichever comes first ends the call.

Who may touch what: any thread may call `file_frame`, `verdict` and `missing`. Only the engine's
thread calls `refuse_from`, `forget_first` and `discard`, which are all that ever takes something
away.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from asyncobj._protocol.agreement import signatures_agree
from asyncobj._protocol.frames import Kind, Part, Sizes, decode_text
from asyncobj._protocol.requests import EVERYONE, Content, Failure
from asyncobj._protocol.tickets import Order

REMOTE = -1  # The sender under which a row has the leader's frame for the ranks that are not local.

_INLINE = int(Kind.INLINE)  # Looking up an enum's member is slow.

Row = dict[int, Sizes]  # By sender.


@dataclass(slots=True)
class Verdict:
    """What a whole row means for this rank."""

    contents: dict[int, Content]  # By source: the small objects, or else only the failures.
    offers: list[Part]  # The large objects that this rank has yet to send or to receive.
    has_failed: bool = False
    is_mismatch: bool = False


def judge(row: Mapping[int, Sizes], rank: int) -> Verdict:
    """Every rank has the same signatures and failures in its row, and so decides alike."""
    contents: dict[int, Content] = {}
    failures: dict[int, Content] = {}
    offers = []
    signatures = set()
    for frame in row.values():
        signatures.add(frame.signature)
        for part in frame.parts:
            kind, src, dst, data = part
            is_for_this_rank = dst in (EVERYONE, rank)
            if kind == _INLINE:
                if is_for_this_rank:
                    contents[src] = data
            elif kind == Kind.FAILED:
                failures[src] = Failure(src, decode_text(data))
            elif kind == Kind.DISAGREED:
                return Verdict({}, [], is_mismatch=True)
            elif is_for_this_rank or src == rank:
                offers.append(part)
    if len(signatures) > 1 and not signatures_agree(signatures):
        return Verdict({}, [], is_mismatch=True)
    if failures:
        return Verdict(failures, [], has_failed=True)
    return Verdict(contents, offers)


class Table:
    def __init__(self, channel: int, rank: int) -> None:
        self.channel = channel
        self.turns = Order()  # This rank's own calls.
        self.rows: dict[int, Row] = {}  # By turn.
        self.first_kept = 0  # The rows before this turn have been judged and forgotten.
        self.first_refused: float = math.inf  # No turn from this one on can succeed.
        self._is_discarded = False
        self._rank = rank
        # No turn before this one is a mismatch. A slow thread may put back an earlier value, which
        # is still true, and only makes the next thread judge some rows again.
        self._agreed = 0

    def file_frame(self, sender: int, frame: Sizes) -> None:
        turn = frame.turn
        self.rows.setdefault(turn, {})[sender] = frame
        # This may be a repeat of a frame whose row is forgotten. Checking first would leave the row
        # behind if `forget_first` came between the check and the filing.
        if turn < self.first_kept or self._is_discarded:
            self.rows.pop(turn, None)

    def verdict(self, turn: int, width: int) -> Verdict | None:
        """Judge a turn whose row has all `width` frames, or else return None.

        After a mismatch the ranks' later calls may be paired wrongly, although they look alike. So
        a turn has no verdict until every earlier one is known to be no mismatch.
        """
        row = self.rows.get(turn)
        if row is None or len(row) < width:
            return None
        # The engine refuses a bad turn before it forgets the row, so this reads in the other order.
        first_unknown = max(self._agreed, self.first_kept)
        if turn >= self.first_refused:
            return None
        for earlier in range(first_unknown, turn):
            earlier_row = self.rows.get(earlier)
            if earlier_row is None or len(earlier_row) < width:
                return None
            if judge(earlier_row, self._rank).is_mismatch:
                return None
        verdict = judge(row, self._rank)
        if not verdict.is_mismatch and turn >= self._agreed:
            self._agreed = turn + 1
        return verdict

    def missing(self, turn: int, senders: Iterable[int]) -> set[int]:
        row = self.rows.get(turn, {})
        return {sender for sender in senders if sender not in row}

    def refuse_from(self, turn: int) -> None:
        self.first_refused = min(self.first_refused, turn)

    def discard(self) -> None:
        """Keep no row, now or later. No call of this rank's may be waiting for one."""
        self._is_discarded = True
        self.rows.clear()

    def forget_first(self) -> None:
        """Drop the oldest row. Its turn must have been judged no mismatch, or else refused."""
        self.first_kept += 1
        self.rows.pop(self.first_kept - 1, None)
