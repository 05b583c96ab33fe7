"""Payloads between and inside machines: which way they take, and what happens when it fails."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, DeadlineError, PeerLostError
from tests.support.launch import ROOT, environment
from tests.support.namespaces import Cable
from tests.support.objects import assert_same, sample
from tests.support.private import (
    addresses,
    carriers,
    gloo_carrier,
    own_endpoint,
    pretend_tls,
    system,
    torch_private,
)
from tests.support.ranks import eventually, on_ranks, post, until

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")


def count_bytes(patch, carrier):
    """Return a list that gets the length of each piece that this rank receives by `carrier`."""
    lengths, receive = [], carrier.receive

    def counting(self, piece, targets, done):
        lengths.append(piece.stop - piece.start)
        receive(self, piece, targets, done)

    patch.setattr(carrier, "receive", counting)
    return lengths


def assert_gathers(channel, nbytes=3 * 10**6):
    result = channel.all_gather(sample(channel.rank, nbytes)).wait(30)
    assert_same(result, [sample(src, nbytes) for src in range(channel.size)])


@on_ranks(5, machines="01102")
def test_gloo_brings_each_object_into_each_other_machine_once(rank, size):
    with pytest.MonkeyPatch.context() as patch:
        by_gloo = count_bytes(patch, gloo_carrier.GlooCarrier)
        by_link = count_bytes(patch, carriers.LinkCarrier)
        dist.barrier()
        assert_gathers(Channel())
    dist.all_reduce(total := torch.tensor(sum(by_gloo)))
    assert total // (3 * 10**6) == 2 * size and not by_link


@on_ranks(2, machines="0")
def test_shared_files_carry_payloads_inside_a_machine(rank, size):
    with pytest.MonkeyPatch.context() as patch:
        by_file = count_bytes(patch, carriers.FileCarrier)
        dist.barrier()
        assert_gathers(Channel())
    assert sum(by_file) // (3 * 10**6) == size


def test_they_do_so_on_a_python_that_lacks_the_newer_system_calls():
    test = f"{__file__}::test_shared_files_carry_payloads_inside_a_machine"
    run_pytest([test], WITHOUT_LINUX="conda")


def refuse(*_, **__):
    raise OSError("this way is out of order")


def refuse_as_torch_does(*_):
    raise RuntimeError("this way is out of order")


BREAKAGES = {
    "no shared files": lambda patch: patch.setattr(system, "create_memory_file", refuse),
    "unreadable files": lambda patch: patch.setattr(system, "read_file", refuse),
    "no local sockets": lambda patch: patch.setattr(addresses, "local_address", lambda *_: None),
    "no Gloo device": lambda patch: patch.setattr(
        torch_private, "gloo_device", refuse_as_torch_does
    ),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
@on_ranks(5)
def test_another_way_is_taken_where_one_fails(rank, size, breakage):
    with pytest.MonkeyPatch.context() as patch:
        if rank in (1, 2):
            BREAKAGES[breakage](patch)
        for copy in (True, False):
            assert_gathers(Channel(copy=copy))


@pytest.mark.parametrize("victim", ["sender", "receiver"])
@on_ranks(3, fresh=True, machines="012")
def test_a_freeze_and_then_a_kill_while_gloo_is_moving_bytes(rank, size, victim):
    channel, loser = Channel(copy=False), 1 + (victim == "receiver")
    assert_gathers(channel)
    pids = channel.all_gather(os.getpid()).wait()
    if rank == 0:
        until("moving")
        os.kill(pids[loser], signal.SIGSTOP)
        post("frozen"), until("expired")
        os.kill(pids[loser], signal.SIGKILL)
        post("killed", time.monotonic())
        assert channel.recv(3 - loser).wait().sum() == 10**6
        return
    if rank == 1:
        future = channel.send(torch.empty(2**28), 2)
    else:
        arriving = count_bytes(pytest.MonkeyPatch(), gloo_carrier.GlooCarrier)
        future = channel.recv(1)
        eventually(lambda: len(arriving) > 16)
        post("moving")
    until("never" if rank == loser else "frozen")
    with pytest.raises(DeadlineError):
        channel.recv(loser, tag=1, timeout=0.05).wait()
    post("expired")
    with pytest.raises(PeerLostError):
        future.wait(20)
    assert time.monotonic() - float(until("killed")) < 2
    channel.send(torch.ones(10**6), 0).wait()
    asyncobj.close()
    assert threading.active_count() == 1  # No thread is left inside Gloo.


@on_ranks(2, fresh=True)
def test_with_tls_asked_for_nothing_of_an_object_passes_outside_gloo(rank, size):
    seen, send = [], system.send
    system.send = lambda sock, data, file: seen.append(bytes(data)) or send(sock, data, file)
    pretend_tls()
    channel = Channel()
    for nbytes in (1, 10**6):
        assert channel.all_gather(b"secret" * nbytes).wait() == [b"secret" * nbytes] * 2
        sent = channel.send(b"secret" * nbytes, 1 - rank)
        assert (channel.recv(1 - rank).wait(), sent.wait()) == (b"secret" * nbytes, None)
    with pytest.raises(asyncobj.RemoteError if rank else TypeError, match="secret"):
        channel.all_reduce(0, max if rank else "secret").wait()
    dist.barrier()
    assert seen and not any(b"secret" in data for data in seen)


@on_ranks(2, fresh=True)
def test_with_tls_asked_for_and_not_to_be_had_nothing_is_sent(rank, size):
    torch_private.gloo_device = refuse_as_torch_does
    os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP_TLS"
    with pytest.raises(PeerLostError) as caught:
        Channel().all_gather("secret").wait(20)
    assert any("TLS" in text for text in gathered_by_torch(str(caught.value)))


def gathered_by_torch(obj):
    dist.all_gather_object(out := [None] * dist.get_world_size(), obj)
    return out


@on_ranks(2)
def test_idle_connections_do_not_use_up_descriptors(rank, size):
    Channel().barrier().wait()
    endpoint = own_endpoint()
    host, port = Channel().broadcast((endpoint.host, endpoint.port)).wait()
    before = len(os.listdir("/proc/self/fd"))
    strangers = [socket.create_connection((host, port)) for _ in range(900 * rank)]
    group = dist.new_group()
    assert Channel(group).all_gather(rank).wait() == [0, 1]
    assert rank or len(os.listdir("/proc/self/fd")) < before + 100
    dist.barrier()
    for stranger in strangers:
        stranger.close()
    asyncobj.close(group)


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize("program", ["a_file_store_and_no_interface", "a_root_that_holds_the_gil"])
def test_on_two_real_networks(program, tmp_path):
    with Cable([0, 1, 1]) as cable:
        processes = cable.start("-m", "tests.support.two_machines", program, FOLDER=tmp_path)
        assert [process.wait(100) for process in processes] == [0, 0, 0]


SUITES = [f"tests/real_ranks/test_{name}.py" for name in ("conformance", "faults", "messages")]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "setting",
    [
        {"RANKS_MACHINES": "0"},
        {"RANKS_MACHINES": "00112"},
        {"RANKS_MACHINES": "01200"},
        {"WITHOUT_LINUX": 1},
        {"WITHOUT_LINUX": "conda"},
    ],
    ids=str,
)
def test_the_suites_on_other_machines(setting):
    run_pytest(SUITES[:1] if "WITHOUT_LINUX" in setting else SUITES, **setting)


def run_pytest(tests, **setting):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "not slow", *tests]
    result = subprocess.run(
        command, cwd=ROOT, env=environment(**setting), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-5000:]
