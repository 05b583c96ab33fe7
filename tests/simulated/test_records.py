"""What the services are built on: records between ranks, and the ways in which tasks wait."""

import asyncio
import math

import pytest

from asyncobj import PeerLostError
from asyncobj._protocol.requests import Context
from asyncobj._services import records, tasks
from tests.simulated.seeds import for_each_seed, random_simulation
from tests.support.simulated_services import Loop, Port
from tests.support.simulator import Payload, Simulation

CONTEXT = Context("", 77, math.inf, math.inf, buffers_large=True)


def run_alone(coroutine):
    sim = Simulation([0])
    task = Loop(sim.ranks[0]).start(coroutine)
    sim.run()
    return task.result()


def test_records_come_whole_and_in_order_until_their_sender_is_lost():
    def run(seed):
        sim = random_simulation(seed, 2)
        sender, receiver = sim.ranks

        async def send(port):
            for number in range(3):
                await records.send(port, 1, 0, [number], [b"a", Payload(b"b", 10**6), b"c"])
            sender.leave()

        async def receive(port):
            await tasks.run_first(port.receive(0, 1), asyncio.sleep(0.001))
            for number in range(3):
                assert await records.receive(port, 0, 0) == ([number], [b"a", b"b", b"c"])
            with pytest.raises(PeerLostError):
                await records.receive(port, 0, 0)

        Loop(sender).start(send(Port(sender, CONTEXT)))
        receiving = Loop(receiver).start(receive(Port(receiver, CONTEXT)))
        sim.run()
        assert receiving.done() and not receiver.has_mail_left()

    for_each_seed(run, share=0.1)


def test_a_condition_is_met_or_times_out():
    async def main():
        changed, items = tasks.Condition(), []
        asyncio.get_running_loop().call_later(3, lambda: items.append(1) or changed.notify())
        assert not await changed.until(lambda: items, timeout=2) and tasks.now() == 2
        assert await changed.until(lambda: items, timeout=2) and tasks.now() == 3

    run_alone(main())


def test_a_task_that_raises_ends_those_beside_it():
    ended = []

    async def sleep():
        try:
            await asyncio.sleep(100)
        finally:
            ended.append(tasks.now())

    async def fail():
        await asyncio.sleep(1)
        raise KeyError

    async def main():
        with pytest.raises(KeyError):
            await tasks.run_all(sleep(), fail(), asyncio.sleep(0))
        assert ended == [1]

    run_alone(main())
