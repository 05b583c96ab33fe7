"""What the program's threads do for a call: commit it, write its frame, and look for its result.

Changing threads takes longer than all the rest of a small call. So its caller writes its frame to a
log, and its waiter reads the peers' logs and judges the result, by the same functions as the
engine.

One step commits a call: its ticket wins a place in an order. Every later step may be repeated, and
the ticket is cleared only after the last. So whenever the engine takes a ticket that is not
cleared, it simply does it all. A caller that is interrupted may not have told the I/O thread of its
ticket yet. Its `Turn.abandon` leads to `submit_again`, which does so.

Who may touch what: any thread may call any method, and so may a signal handler.
"""

from operator import attrgetter

from asyncobj._call.call import Call
from asyncobj._host.logs import Logs
from asyncobj._host.polling import Polling
from asyncobj._protocol import agreement, wire
from asyncobj._protocol.matching import Place, Posted
from asyncobj._protocol.outbox import MAX_WINDOW, envelope_of
from asyncobj._protocol.requests import Collective, Contribution, Send
from asyncobj._protocol.shared import SharedState, own_sizes
from asyncobj._protocol.table import REMOTE
from asyncobj._protocol.tickets import Ticket

_MAX_AHEAD = MAX_WINDOW // 4  # Past this many bytes, the engine is due to return credit.
_DATA = attrgetter("data")


class Callers:
    def __init__(self, shared: SharedState, logs: Logs, polling: Polling) -> None:
        self._shared = shared
        self._logs = logs
        self._polling = polling
        self._waited_sites: set[object] = set()  # The call sites whose last call was waited for.

    def issue_ticket(self, call: Call, contribution: Contribution) -> Ticket:
        request = call.request
        action = request.action
        if type(action) is Collective:
            return Ticket(request, contribution, call)
        if type(action) is Send:
            ticket = Ticket(request, contribution, call)
            ticket.credit = self._shared.credit_for(request, action.peer, contribution)
            return ticket
        return Posted(request, call)

    def submit(self, call: Call, ticket: Ticket, contribution: Contribution) -> None:
        """Commit a call, do what this thread can for it, and tell the I/O thread as is needed."""
        action, site = call.request.action, call.request.site
        if type(action) is Collective:
            needs_engine = not self._start_collective(ticket, action, contribution)
        elif type(action) is Send:
            needs_engine = not self._start_send(call, ticket, action, contribution)
        else:
            assert isinstance(ticket, Posted)
            self._shared.commit_receive(ticket)
            needs_engine = False
        # A future may be read in a way that never looks, as by `wait_all`. The best guess is what
        # became of the last one from the same line.
        will_be_waited_for = site in self._waited_sites
        if needs_engine or not (call.outcome or will_be_waited_for):
            self._polling.stop_and_wake()
            return
        if not call.outcome:
            self._waited_sites.discard(site)  # `look` puts it back.
        # The I/O thread turns polling off before it takes the tickets. So if polling is on here,
        # that thread has yet to come once more, and will find this one.
        if not self._polling.is_on:
            self._polling.wake()

    def submit_again(self, ticket: Ticket) -> None:
        """Make sure that a call which was interrupted is committed, and leave it to the engine.

        An interrupted receive never comes here, since it is withdrawn instead.
        """
        action = ticket.request.action
        if type(action) is Collective:
            self._shared.commit_collective(ticket, action)
        elif type(action) is Send:
            self._shared.commit_send(ticket, action)
        self._polling.stop_and_wake()

    def look(self, call: Call) -> bool:
        """Deliver a call's result if the logs have it. Return whether they may yet bring it."""
        ticket = call.ticket
        if ticket is None or call.phase != "sizes":
            return False
        self._waited_sites.add(call.request.site)
        try:
            if type(ticket) is Posted:
                return self._look_for_message(call, ticket)
            if type(call.request.action) is Collective:
                return self._look_for_verdict(call, ticket)
        except wire.WireError:
            pass  # The I/O thread meets the same frame, and gives the peer up.
        return False

    def _start_collective(
        self, ticket: Ticket, action: Collective, contribution: Contribution
    ) -> bool:
        """Return whether the call may end with no help from the engine."""
        shared, request = self._shared, ticket.request
        turn = shared.commit_collective(ticket, action)
        table = shared.tables[request.context.number]
        if shared.is_closing or not shared.log_reaches_all or turn >= table.first_refused:
            return False
        frame = own_sizes(shared.rank, request, action, turn, contribution)
        writer = self._logs.sizes_writer  # There is none if no other rank is local.
        if writer and not writer.append(frame):
            return False
        # The row becomes whole only now, so the call cannot end before the others have its frame.
        table.file_frame(shared.rank, frame)
        # If the engine takes the ticket before this line, it writes and files the frame again.
        ticket.is_written = True
        return all(map(_DATA, frame.parts))  # An offer of a payload has no data.

    def _start_send(
        self, call: Call, ticket: Ticket, action: Send, contribution: Contribution
    ) -> bool:
        """Return whether the call needs nothing from the engine until the peer has answered."""
        number = self._shared.commit_send(ticket, action)
        writer = self._logs.message_writers.get(action.peer)
        # Envelopes are read in the order of their numbers, so none may pass an earlier one.
        if writer is None or writer.envelopes_written != number or self._shared.is_closing:
            return False
        has_credit = ticket.credit > 0
        if not writer.append(envelope_of(call.request, action, number, contribution, has_credit)):
            return False
        writer.envelopes_written = number + 1
        ticket.is_written = True
        if has_credit:
            call.deliver({})
            ticket.clear()
        return has_credit

    def _look_for_verdict(self, call: Call, ticket: Ticket) -> bool:
        turn = ticket.number
        if turn is None or not ticket.is_written:
            return False
        senders, readers = self._shared.senders, self._logs.sizes_readers
        table = self._shared.tables[call.request.context.number]
        row = table.rows.get(turn)
        if row is None:  # The engine has judged it.
            return False
        leader = senders[0]  # Its log also has the frame for the ranks that are not local.
        for sender in senders:
            while sender not in row:
                reader = readers.get(leader if sender == REMOTE else sender)
                if reader is None:  # It comes by a link, and only the I/O thread can file it.
                    return bool(readers)
                if not reader.read():
                    return True
        verdict = table.verdict(turn, len(senders))
        if verdict is None or verdict.offers or verdict.is_mismatch:  # These need the engine.
            return False
        contents = verdict.contents
        error = agreement.content_error(call.request, contents) if verdict.has_failed else None
        call.deliver(error or contents)
        ticket.clear()  # This comes last, so that after Ctrl-C the engine still ends the call.
        return False

    def _look_for_message(self, call: Call, posted: Posted) -> bool:
        matcher, readers = self._shared.matcher, self._logs.message_readers
        if posted.src is None:
            sources = list(readers.values())
        else:
            sources = [readers[posted.src]] if posted.src in readers else []
        for reader in sources:
            if reader.read() and reader.unconfirmed_bytes() > _MAX_AHEAD:
                self._polling.wake()
        matcher.match(posted.address, posted.src)
        place = posted.result.peek()
        if place is None:
            # A message that suits it and is not paired is one whose object the engine must fetch.
            return bool(sources) and not matcher.has_message_for(posted)
        if type(place) is Place:
            call.deliver(agreement.received(call.request, place.message))
            posted.clear()
        return False
