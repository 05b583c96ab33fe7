"""Channel.latest."""

import asyncio
import contextlib
import os
import signal
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

import asyncobj
from asyncobj import Channel, ClosedError, DeadlineError, MismatchError, PeerLostError
from tests.support.private import before_a_payload, engine_entries, service_lines_run
from tests.support.ranks import die, eventually, is_posted, on_ranks, post, until, until_async


class Counted:
    captures = 0

    def __reduce__(self):
        Counted.captures += 1
        return Counted, ()


def read_all(weights, **options):
    """Yield each version that a reader gets, until the root has closed."""
    version = 0
    with contextlib.suppress(ClosedError):
        while True:
            version, value = weights.get(version, **options).wait()
            yield version, value


@pytest.mark.parametrize("length", [1, 200_000])
@pytest.mark.parametrize("has_into", [False, True])
@on_ranks(3)
def test_readers_get_whole_versions_rising_to_the_last(rank, size, length, has_into):
    with Channel().latest(root=1) as weights:
        if rank == 1:
            value, Counted.captures = {"w": torch.zeros(length), "x": Counted()}, 0
            for version in range(1, 101):
                value["w"].fill_(version)
                assert weights.publish(value) == version == weights.version
            assert Counted.captures == 100 and weights.get().wait()[0] == 100
        else:
            into, versions = {"w": torch.zeros(length)} if has_into else None, []
            for version, value in read_all(weights, into=into):
                assert value["w"].unique() == version <= weights.version
                assert not into or value["w"] is into["w"]
                versions.append(version)
            assert versions == sorted(set(versions)) and versions[-1] == 100
    Channel().barrier().wait()


@on_ranks(2)
def test_a_late_reader_holds_up_nobody_and_finds_the_last_version(rank, size):
    if rank == 1:
        until("closed")
    with Channel().latest() as weights:
        if rank == 0:
            assert weights.version == 0
            weights.publish("old"), weights.publish("new")
        else:
            gets = [weights.get(), weights.get(1)]
            eventually(lambda: weights.version == 2)
            assert [get.wait() for get in gets] == [(2, "new")] * 2
            assert weights.get(timeout=0).wait() == (2, "new")
            with pytest.raises(ClosedError, match="last version is 2"):
                weights.get(2).wait()
            with pytest.raises(ValueError, match="only rank 0 may publish"):
                weights.publish("mine")
    post("closed")
    with pytest.raises(ClosedError):
        weights.get().wait() if rank else weights.publish("newer")
    Channel().barrier().wait()


@on_ranks(2)
async def test_a_get_that_times_out_or_is_cancelled_writes_nothing(rank, size):
    with Channel().latest() as weights:
        if rank == 0:
            until("gave up")
            with pytest.raises(TypeError, match="pickle"):
                weights.publish(threading.Lock())
            assert weights.publish([torch.ones(200_000)]) == 1
        else:
            into = [torch.zeros(200_000)]
            with pytest.raises(DeadlineError, match=r"(?s)above 0 from rank 0.*main thread"):
                await weights.get(into=into, timeout=0.2)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(weights.get(into=into), 0.01)
            post("gave up")
            with pytest.raises(ValueError, match=r"into\[0\] has shape"):
                await weights.get(into=[torch.zeros(1)])
            assert (await weights.get())[1][0].all() and not into[0].any()
    await Channel().barrier()


class Gate:
    def __reduce__(self):
        return wait_for_the_retry, ()


def wait_for_the_retry():
    post("loading")
    eventually(lambda: is_posted("retried"))


@on_ranks(2)
async def test_a_get_that_was_cancelled_as_it_loaded_overwrites_no_newer_one(rank, size):
    with Channel().latest() as weights:
        if rank == 0:
            weights.publish([torch.ones(3), Gate()])
            until("loading")
            weights.publish([torch.full((3,), 2)])
        else:
            into = [torch.zeros(3)]
            first = asyncio.ensure_future(weights.get(into=into))
            await until_async("loading")
            first.cancel()
            second = weights.get(1, into=into)
            with pytest.raises(TimeoutError):
                second.wait(0.2)
            post("retried")
            assert (await second)[0] == into[0].unique() == 2
    await Channel().barrier()


@on_ranks(2)
async def test_versions_that_the_root_numbers_go_into_a_model(rank, size):
    model = torch.nn.Linear(300, 300)
    async with Channel().latest() as weights:
        if rank == 0:
            with pytest.raises(ValueError, match="above the last, 0, but is 0"):
                weights.publish("too low", 0)
            assert weights.publish("first", version=500) == 500 == weights.version
            for wrong, kind in [(500, ValueError), (499, ValueError), (501.0, TypeError)]:
                with pytest.raises(kind, match="version must be"):
                    weights.publish("wrong", wrong)
            assert await weights.get() == (500, "first")
            state = {"weight": torch.ones(300, 300), "bias": torch.ones(300)}
            assert weights.publish(state) == 501
        with pytest.raises(TypeError, match="into must be"):
            weights.get(into=model.parameters())
        version, state = await weights.get(500, into=model)
        assert version == 501 and model.weight.unique() == model.bias.unique() == 1
        assert state["weight"].data_ptr() == model.weight.data_ptr()
    with pytest.raises(ClosedError):
        await weights.get(501)
    await Channel().barrier()


def test_the_root_may_poll_for_what_it_has_just_published():
    with Channel().latest() as weights:
        for version in range(1, 50):
            assert weights.get(weights.publish(-version) - 1, timeout=0).wait() == (
                version,
                -version,
            )


@pytest.mark.parametrize("has_closed", [False, True])
@on_ranks(2, fresh=True)
def test_a_root_that_is_gone(rank, size, has_closed):
    weights = Channel().latest(root=1)
    if rank == 1:
        weights.publish("last")
        if has_closed:
            weights.close()
        until("heard")
        die()
    assert weights.get().wait() == (1, "last")
    if has_closed:
        with pytest.raises(ClosedError):
            weights.get(1).wait()
    waiting = weights.get(1)
    post("heard")
    with pytest.raises(ClosedError if has_closed else PeerLostError):
        waiting.wait()


@on_ranks(3)
def test_roots_that_differ_and_the_group_transport(rank, size):
    with pytest.raises(ValueError, match=r'transport="group".*latest'):
        Channel(transport="group").latest()
    with pytest.raises(MismatchError):
        Channel().latest(root=rank // 2).get().wait()
    post(f"refused {rank}")
    for other in range(size):
        until(f"refused {other}")


@on_ranks(2, fresh=True)
def test_nothing_is_left_behind(rank, size):
    def use():
        with Channel().latest() as weights:
            list(read_all(weights)) if rank else weights.publish(torch.ones(200_000))
        Channel().barrier().wait()

    use()
    before = engine_entries()
    for _ in range(30):
        use()
    eventually(lambda: engine_entries() < before + 10)


@pytest.mark.parametrize("ending", ["one version", "a version for each", "close"])
@on_ranks(1)
def test_the_work_for_pending_gets_grows_as_their_number(rank, size, ending):
    def use(count):
        with Channel().latest() as weights:
            steps = range(count) if ending == "a version for each" else [0] * count
            gets = [weights.get(newer_than) for newer_than in steps]
            for get, newer_than in zip(gets, steps, strict=True):
                if ending == "close":
                    weights.close()
                    assert isinstance(get.exception(), ClosedError)
                    continue
                if weights.version <= newer_than:
                    weights.publish("weights")
                assert get.wait() == (newer_than + 1, "weights")

    Channel().barrier().wait()
    few, many = [service_lines_run(partial(use, count)) for count in (50, 500)]
    assert few > 50 and many < 12 * few


@on_ranks(2)
def test_a_get_fails_when_its_group_closes(rank, size):
    weights = Channel().latest(root=1)
    Channel().barrier().wait()
    if rank == 0:
        pending = weights.get()
        asyncobj.close()
        for get in (pending, weights.get()):
            assert isinstance(get.exception(20), ClosedError)
        post("closed")
    until("closed")


class Signalling:
    news = None

    def __reduce__(self):
        return signal_if_chosen, ()


def signal_if_chosen():
    if Signalling.news:
        post(Signalling.news)
        os.kill(os.getpid(), signal.SIGSTOP if Signalling.news == "stopping" else signal.SIGKILL)


@on_ranks(2, fresh=True, machines="01")
def test_close_does_not_wait_for_a_reader_that_has_stopped_in_mid_fetch(rank, size):
    pid = Channel().broadcast(os.getpid(), 1).wait()
    weights = Channel().latest()
    if rank == 1:
        before_a_payload(lambda: os.kill(pid, signal.SIGSTOP))
        with pytest.raises(PeerLostError):
            weights.get().wait()
        return
    weights.publish(torch.ones(10**6))
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    asyncobj.close(timeout=3600)
    os.kill(pid, signal.SIGCONT)


def held_bytes():
    """Return this process's own memory, with the files in memory that it holds."""
    nbytes = (info := psutil.Process().memory_info()).rss - info.shared
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            nbytes += path.stat().st_blocks * 512 * ("memfd:" in os.readlink(path))
    return nbytes


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
@on_ranks(5, fresh=True, machines="0")
def test_a_stopped_reader_and_a_killed_one_hold_up_nobody(rank, size, count):
    channel, value = Channel(), torch.zeros(2**24).fill_(-1)
    pids = channel.all_gather(os.getpid()).wait()
    with channel.latest() as weights:
        if rank == 0:
            before, peak = held_bytes(), 0
            for version in range(1, count + 1):
                weights.publish([value.fill_(version), Signalling()])
                peak = max(peak, held_bytes() - before)
                if version == 1:
                    until("stopping"), until("dying")
            assert peak <= 4.1 * value.nbytes, peak / value.nbytes
        elif rank in (1, 2):
            # The signal comes while this rank is reading the root's first version.
            Signalling.news = "stopping" if rank == 1 else "dying"
            weights.get().wait()
        else:
            versions = []
            for version, (got, _) in read_all(weights, into=[value]):
                assert got.aminmax() == (version, version)
                versions.append(version)
            assert versions[-1] == count and len(versions) > count / 10
            post(f"done {rank}")
    if rank == 0:
        until("done 3"), until("done 4")
        os.kill(pids[1], signal.SIGCONT)
