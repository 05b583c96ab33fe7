"""How the launchers count lost ranks, in orders of events that real torchrun gives only rarely."""

import torch.distributed as dist

from asyncobj._launch import supervisor
from asyncobj._launch.journal import Journal, Place


def launchers(store, size, started):
    journals = [Journal(store, Place(rank, size, rank, 1)) for rank in range(size)]
    for rank in started:
        journals[rank].write("started")
    return journals


def test_a_rank_that_starts_late_does_not_reset_the_count():
    journals = launchers(dist.HashStore(), 3, started=[2])
    journals[2].write("failed")
    journals[0].write("started")
    journals[0].write("failed")
    assert list(journals[0].read().failed) == [2, 0]


def test_the_first_start_of_a_new_attempt_resets_the_count():
    store = dist.HashStore()
    launchers(store, 3, started=[0, 1, 2])[0].write("failed")
    journals = launchers(store, 3, started=[1])
    journals[1].write("failed")
    assert list(journals[1].read().failed) == [1]


def test_a_new_rank_of_a_job_that_has_grown_resets_the_count():
    store = dist.HashStore()
    launchers(store, 2, started=[0, 1])[0].write("failed")
    assert not launchers(store, 4, started=[3])[3].read().failed


def test_the_end_of_a_launcher_of_an_earlier_attempt_does_not_count():
    store = dist.HashStore()
    earlier = launchers(store, 3, started=[0, 1, 2])
    restarted = launchers(store, 3, started=[2])[2]
    earlier[0].write("failed")
    earlier[1].write("succeeded")
    restarted.write("failed")
    assert earlier[0].read() is None
    assert list(restarted.read().failed) == [2] and not restarted.read().is_over()


def test_a_machines_last_launcher_fails_once_another_machine_has_restarted():
    store = dist.HashStore()
    staying = launchers(store, 2, started=[0, 1])[0]
    staying.write("failed")
    launchers(store, 2, started=[1])[1].write("succeeded")
    assert not supervisor.wait_for_other_machines(staying, max_lost=1)


def test_a_machines_last_launcher_stays_while_it_hears_heartbeats(monkeypatch, capfd):
    journals = launchers(dist.HashStore(), 2, started=[0, 1])
    journals[0].write("failed")

    class Clock:
        now = 0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds
            if self.now <= 1000:
                journals[1].send_heartbeat()

    clock = Clock()
    monkeypatch.setattr(supervisor, "time", clock)
    assert not supervisor.wait_for_other_machines(journals[0], max_lost=1)
    assert clock.now == 1060 and "for 60 s" in capfd.readouterr().err
