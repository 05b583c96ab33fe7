"""The one way by which tests on real ranks reach private names, to inject a fault or to look."""

import gc
import itertools
import os
import sys
import threading
from collections.abc import Mapping

import torch.distributed as dist

from asyncobj._api import sessions
from asyncobj._call.call import Call
from asyncobj._call.future import promise_of
from asyncobj._codec import flat, load, memory
from asyncobj._codec.dump import Capture
from asyncobj._compat import system, torch_private
from asyncobj._group import messages as group_messages
from asyncobj._group.chain import Chain
from asyncobj._group.comms import CollectiveComm
from asyncobj._host import backoff, link, log, polling, spinning
from asyncobj._host.connect import addresses, directory, listener, turns
from asyncobj._host.payloads import carriers, gloo_carrier, shared_files, transfers
from asyncobj._host.peer import Peer
from asyncobj._protocol import deadlines, frames, link_frames, operations, topology, wire
from asyncobj._protocol.requests import inline_limits
from asyncobj._runtime import gloo, workers
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared
from asyncobj._services.jobs.job import Job


def _world_transport():
    return sessions.find(dist.group.WORLD, "host").transport


def own_endpoint():
    return _world_transport()._connector.endpoint


def published_turns(store, rank):
    key = f"asyncobj/{rank}"
    return addresses.Endpoint.decode(store.get(key)).turns if store.check([key]) else {}


def fail_store_jobs(count):
    """Make the next jobs on the store fail. Return a list with an entry for each that is to."""
    failures, real = [None] * count, directory.Directory._run

    def run(*args):
        if failures:
            failures.pop()
            raise dist.DistStoreError("it is out of order for now")
        return real(*args)

    directory.Directory._run = run
    return failures


def pretend_tls():
    """Ask for TLS. This build of torch may have none, so the device is made as if it had not."""
    device = torch_private.gloo_device("127.0.0.1")
    torch_private.gloo_device = lambda _: device
    os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP_TLS"


def socket_to(peer):
    return _world_transport()._peers[peer].link.sock


def has_a_replaced_job():
    opened = shared(sessions._Registry).sessions()
    return any(session.transport._connector.job.is_replaced() for session in opened)


def on_io_loop(callback):
    io = shared(IoThread)
    io.post(lambda: io.loop.call_soon(callback))


def wait_for_io_thread():
    """Return once the I/O thread has handled all that was posted to it before."""
    is_handled = threading.Event()
    on_io_loop(is_handled.set)
    is_handled.wait()


def service_lines_run(action):
    """Count the lines of the services that the I/O thread runs during `action`."""
    lines, is_set = itertools.count(), threading.Event()

    def on_line(frame, event, _):
        next(lines)
        return on_line

    def on_call(frame, event, _):
        return on_line if "_services" in frame.f_code.co_filename else None

    on_io_loop(lambda: sys.settrace(on_call) or is_set.set())
    is_set.wait()
    action()
    on_io_loop(lambda: sys.settrace(None))
    return next(lines)


def shared_file_count():
    return len(shared(shared_files._Files).made)


def count_spins():
    """Every spin counts as long, though on a busy machine it may get little of a core."""
    spinning._LONG_SPIN, spinning._UNTIMED_LOOKS = -1, 0
    spins, spin = [], spinning.Spinning._spin
    spinning.Spinning._spin = lambda *args: spins.append(None) or spin(*args)
    return spins


def spin_without_limit_and_count_loads():
    """Return a list that says, for each later call, whether the main thread took its result."""
    _world_transport()._spinning._spin_time = spinning._LONG_SPIN = 20
    _world_transport()._spinning._skips_left = 0
    polling.POLL_EVERY = 0.1
    loads, real = [], Call._load
    Call._load = lambda *args: loads.append(workers.is_main_thread()) or real(*args)
    return loads


def logs():
    return _world_transport().logs


def is_traced(future):
    return promise_of(future).trace is not None


def ignore(future):
    """Keep a failure that the test does not care about out of the log."""
    promise_of(future).ignore()


def has_an_index(share):
    return bool(share._job.runner.todo)


def engine_entries():
    """Count what the default group's engine holds, which a finished job must not add to."""
    engine = _world_transport().engine
    shared = engine.shared
    parts = [engine.collectives, engine.mailbox, engine.outbox, shared.arrivals]
    parts += [shared.matcher._messages, shared.matcher._receives, *shared.tables.values()]
    values = [value for part in parts for value in vars(part).values()]
    tables = [value for value in values if isinstance(value, Mapping)]
    return sum(map(len, tables)) + len(_world_transport().pending)


def mail_bytes():
    """Count the messages that the default group holds here with no receive for them."""
    return sum(_world_transport().engine.mailbox.buffered.copy().values())


def service_task_set():
    return _world_transport().control._tasks


def service_tasks():
    return len(service_task_set())


def unread_items(collector):
    return len(collector._reader._streams.arrived)


def channels_with_limits():
    return len(_world_transport().engine.mailbox._contexts)


def is_scheduling():
    """Return whether any job of this process, or any call, has yet to be freed."""
    if _world_transport().pending or service_tasks() > 0:
        return True
    gc.collect()
    return Job in map(type, gc.get_objects())


def after_a_remote_piece(action):
    """Call `action` once another machine has taken the first piece of a payload of this rank's."""
    real = transfers.Sender.on_answer

    def on_answer(sender, answer):
        real(sender, answer) if sender._owner.link.is_local else action()

    transfers.Sender.on_answer = on_answer


def before_a_payload(action):
    real = transfers.Receiver.on_manifest
    transfers.Receiver.on_manifest = lambda *args: action() or real(*args)
