"""What a service's coroutines run on in the simulator: an asyncio loop for each rank, and a port.

    loop = Loop(rank)
    task = loop.start(serve(Port(rank, context)))
    sim.run()
    assert task.done() or not rank.alive

A rank's loop stops where it is when the rank dies or exits.
"""

import asyncio
import math

from asyncobj import RemoteError
from asyncobj._call.control import Reach
from asyncobj._protocol.agreement import lost_error
from asyncobj._protocol.requests import Receive, Send
from tests.support.simulator import Call

_MAX_TIME = 5000


class Loop(asyncio.AbstractEventLoop):
    """Each callback is an event of the simulation, and the time is the simulation's."""

    def __init__(self, rank):
        self._rank, self._sim = rank, rank.sim
        self._timers = {}  # The simulation's event for each, by the id of its handle.

    def start(self, coroutine):
        """Run a coroutine as a task. If it raises, so does `Simulation.run`."""
        task = self.create_task(coroutine)
        task.add_done_callback(lambda _: task.cancelled() or task.result())
        return task

    def time(self):
        return self._sim.now

    def call_soon(self, callback, *args, context=None):
        handle = asyncio.Handle(callback, args, self, context)
        self._sim.at(self._sim.now, lambda: self._run(handle))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._sim.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        assert self._sim.now < _MAX_TIME, "the service never ends"
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        if when < math.inf:
            self._timers[id(handle)] = self._sim.at(when, lambda: self._run(handle))
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        return asyncio.Task(coroutine, loop=self, **options)

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def is_running(self):
        return True

    def call_exception_handler(self, context):
        """A task that is dropped unfinished has no exception. Its rank has died, as a rule."""
        if "exception" in context:
            raise context["exception"]

    def _timer_handle_cancelled(self, handle):
        self._timers.pop(id(handle), [None] * 3)[2] = None

    def _run(self, handle):
        self._timers.pop(id(handle), None)
        if self._rank.alive and not handle.cancelled():
            asyncio._set_running_loop(self)
            try:
                handle._run()
            finally:
                asyncio._set_running_loop(None)


class Control:
    """One simulated rank's notices, what it knows of its peers, and the store."""

    def __init__(self, owner):
        self.owner, self.rank, self.size = owner, owner.rank, owner.size
        self.loop = Loop(owner)
        self.spawn = self.loop.start

    def listen(self, listener):
        """Call `listener` on the loop with the sender and the data of each notice."""
        self.owner.on_notice = lambda *notice: self.loop.call_soon(listener, *notice)
        self.owner.listen()

    def notify(self, peer, topic, data):
        self.owner.handle(self.owner.engine.notify, peer, topic, data)

    def lost(self):
        return self.owner.engine.losses.known

    def reach(self, peer):
        if peer in self.lost():
            return Reach.LOST
        return Reach.LINKED if peer in self.owner.linked else Reach.NOT_OPENED

    async def append(self, name, lines):
        """A rank that dies may or may not have reached the store."""
        sim = self.owner.sim
        await asyncio.sleep(sim.delay())
        sim.journals[name].extend(lines)
        journal = sim.journals[name].copy()
        await asyncio.sleep(sim.delay())
        return journal


class Port:
    """One simulated rank's sends and receives on one channel."""

    def __init__(self, owner, context):
        self.owner, self.context, self.rank, self.size = owner, context, owner.rank, owner.size

    def send(self, peer, tag, content):
        call = Call(self.owner, Send(peer, tag), context=self.context)
        call.contribution = {peer: content}
        return self._start(call)

    async def receive(self, peer, tag):
        call = await self.complete(Receive(peer, tag))
        lost = self.owner.engine.losses.known
        if isinstance(call.outcome, RemoteError) and peer in lost:
            return lost_error(call.request, {peer: lost[peer]})
        return call.outcome if isinstance(call.outcome, Exception) else call.outcome[peer]

    async def complete(self, receive):
        """Post a receive, and return its call once that has an outcome."""
        call = Call(self.owner, receive, context=self.context)
        try:
            await self._start(call)
        except asyncio.CancelledError:
            self.owner.withdraw(call)
            raise
        return call

    def _start(self, call):
        loop = asyncio.get_running_loop()
        done = loop.create_future()

        def finish():
            if not done.done():
                done.set_result(None)

        call.on_change = lambda: loop.call_later(self.owner.sim.delay(), finish)
        self.owner.start(call)
        return done
