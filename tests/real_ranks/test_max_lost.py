"""--max-lost, under real torchrun. The programs leave torch alone, which makes them quick."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import torch.distributed as dist

from tests.support.launch import TIME_LIMIT, environment, free_port
from tests.support.ranks import eventually

slow = pytest.mark.slow

PRELUDE = """
import os, pathlib, signal, subprocess, sys, time

rank, output = int(os.environ["RANK"]), pathlib.Path("output")

def post(name, text=""):
    pathlib.Path(f"{rank}.tmp").write_text(str(text))
    os.rename(f"{rank}.tmp", name)

def until(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def until_reported(count):
    while output.read_text().count("The job goes on") < count:
        time.sleep(0.01)

def until_launcher_ended(name):
    until(name)
    while os.path.exists(f"/proc/{pathlib.Path(name).read_text()}"):
        time.sleep(0.01)

def die():
    os.kill(os.getpid(), signal.SIGKILL)
"""


class Job:
    """The agents of one job, which write to one file."""

    def __init__(self, folder):
        self.folder, self.agents, self.port = folder, [], free_port()

    def start(self, program, ranks, max_lost, *options, machines=1, rendezvous="static"):
        (self.folder / "program.py").write_text(PRELUDE + program)
        for machine in range(machines):
            command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
            command += [*options, "--local-addr", "127.0.0.1", "--nnodes", machines]
            if machines == 1:
                command += ["--standalone"]
            elif rendezvous == "static":
                command += ["--node-rank", machine, "--master-port", self.port]
            else:
                command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{self.port}"]
                command += ["--rdzv-conf", f"is_host={machine == 0}"]
            command += ["-m", "asyncobj", "--max-lost", max_lost, "program.py"]
            with open(self.folder / "output", "a") as log:
                pipes = {"stdout": log, "stderr": log}
                env = environment(PYTHONWARNINGS="always::ResourceWarning")
                agent = subprocess.Popen(list(map(str, command)), cwd=self.folder, env=env, **pipes)
            self.agents.append(agent)

    def statuses(self):
        return [agent.wait(TIME_LIMIT) for agent in self.agents]

    def output(self):
        return (self.folder / "output").read_text()

    def reports(self):
        return re.findall(r"^asyncobj: (.*)", self.output(), re.MULTILINE)

    def until(self, name):
        eventually((self.folder / name).exists, TIME_LIMIT)
        return (self.folder / name).read_text()

    def root_cause(self):
        """Return the rank and the status of the failure that torchrun has reported."""
        found = re.search(r"Root Cause.*?rank +: (\d+).*?exitcode +: (-?\d+)", self.output(), re.S)
        return int(found[1]), int(found[2])


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    for agent in job.agents:
        if agent.poll() is None:
            for process in [*psutil.Process(agent.pid).children(recursive=True), agent]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            agent.wait()
    print(job.output())


def goes_on(failure, count, limit):
    return f"{failure}. The job goes on, having lost {count} of at most {limit} (--max-lost)."


def until_launchers_have_started(store, count):
    eventually(
        lambda: store.get("asyncobj/launchers/journal").count(b"started") >= count, TIME_LIMIT
    )


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@slow
def test_the_job_outlives_a_killed_rank_0_and_an_exception(job):
    program = """
post(f"launcher {rank}", os.getppid())
if rank == 0:
    post("grandchild", subprocess.Popen(["sleep", "600"]).pid)
    die()
until_launcher_ended("launcher 0")
if rank == 1:
    raise KeyError("why")
until_launcher_ended("launcher 1")
time.sleep(1)  # torchrun looks at its ranks ten times in this time.
print("the last rank has finished", sys.argv)
"""
    job.start(program, 3, 2)
    assert job.statuses() == [0]
    assert job.reports() == [
        goes_on("rank 0 was killed by SIGKILL", 1, 2),
        goes_on("rank 1 exited with status 1", 2, 2),
    ]
    assert "KeyError: 'why'" in job.output()
    assert "the last rank has finished ['program.py']" in job.output()
    assert has_ended(job.until("grandchild"))


@slow
@pytest.mark.parametrize(
    ("ending", "status", "text"),
    [("sys.exit(7)", 7, "exited with status 7"), ("os.abort()", -6, "was killed by SIGABRT")],
)
def test_one_loss_too_many_fails_as_it_would_without_the_option(job, ending, status, text):
    program = f"""
if rank == 2:
    die()
if rank == 1:
    until_reported(1)
    {ending}
time.sleep(600)
"""
    job.start(program, 3, 1)
    assert job.statuses() == [1] and job.root_cause() == (1, status)
    assert job.reports() == [
        goes_on("rank 2 was killed by SIGKILL", 1, 1),
        f"rank 1 {text}. That is lost rank number 2, above --max-lost 1.",
    ]


@slow
def test_a_program_that_fails_at_once_on_every_rank_fails_the_job(job):
    job.start("import absent", 2, 1)
    assert job.statuses() == [1] and len(job.reports()) == 2


@slow
def test_the_count_begins_anew_at_a_restart(job):
    program = """
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    until_reported(rank)
    sys.exit(3)
if rank == 1:
    sys.exit(4)
until_reported(2)
"""
    job.start(program, 2, 1, "--max-restarts", 1)
    assert job.statuses() == [0] and "is still running" not in job.output()
    assert job.reports() == [
        goes_on("rank 0 exited with status 3", 1, 1),
        "rank 1 exited with status 3. That is lost rank number 2, above --max-lost 1.",
        goes_on("rank 1 exited with status 4", 1, 1),
    ]


@slow
def test_a_machine_that_has_lost_all_its_ranks_keeps_the_store_until_the_job_ends(job):
    program = """
if rank == 0:
    post("launcher", os.getppid())
    die()
until("finish")
"""
    job.start(program, 1, 1, machines=2)
    eventually(job.reports, TIME_LIMIT)
    store = dist.TCPStore("127.0.0.1", job.port, wait_for_workers=False)
    store.wait(["asyncobj/launchers/heartbeat"])  # The first comes after some seconds.
    assert not has_ended(job.until("launcher"))
    (job.folder / "finish").touch()
    assert job.statuses() == [0, 0]
    assert job.reports() == [goes_on("rank 0 was killed by SIGKILL", 1, 1)]


@slow
def test_the_count_is_of_all_machines(job):
    job.start("until_reported(rank); sys.exit(3)", 1, 1, machines=2)
    assert job.statuses() == [1, 1]
    assert job.reports() == [
        goes_on("rank 0 exited with status 3", 1, 1),
        "rank 1 exited with status 3. That is lost rank number 2, above --max-lost 1.",
    ]


@slow
def test_two_machines_whose_restart_counts_differ_share_one_count(job):
    """The agent of the ranks that are still healthy restarts them, and does not count that."""
    program = """
if not os.path.exists(f"first {rank}"):
    post(f"first {rank}")
    for other in range(4):
        until(f"first {other}")
    if rank >= 2:
        until_reported(rank - 2)
        sys.exit(3)
    time.sleep(600)
post(f"restarts {rank}", os.environ["TORCHELASTIC_RESTART_COUNT"])
if rank == 0:
    sys.exit(4)
if rank == 3:
    until_reported(2)
    until("go on")
    sys.exit(5)
until("finish")
"""
    job.start(program, 2, 1, "--max-restarts", 1, machines=2, rendezvous="c10d")
    assert {job.until(f"restarts {rank}") for rank in range(4)} == {"0", "1"}
    (job.folder / "go on").touch()
    eventually(lambda: len(job.reports()) >= 4, TIME_LIMIT)
    assert job.reports()[2:4] == [
        goes_on("rank 0 exited with status 4", 1, 1),
        "rank 3 exited with status 5. That is lost rank number 2, above --max-lost 1.",
    ]


@slow
def test_a_machine_that_has_yet_to_restart_adds_nothing_to_the_new_count(job):
    """With a static rendezvous, an agent restarts its ranks without waiting for the other one."""
    program = """
if not os.path.exists(f"first {rank}"):
    post(f"first {rank}")
    until("all have started")
    if rank >= 2:
        until_reported(rank - 2)
        sys.exit(3)
    until("go on" if rank == 0 else "never")
    sys.exit(4)
if rank == 2:
    until("finish")
    sys.exit(5)
until_reported(2)
"""
    job.start(program, 2, 1, "--max-restarts", 1, machines=2)
    store = dist.TCPStore("127.0.0.1", job.port, wait_for_workers=False)
    for starts, name in [(4, "all have started"), (6, "go on"), (8, "finish")]:
        until_launchers_have_started(store, starts)
        (job.folder / name).touch()
    assert job.statuses() == [0, 0]
    assert job.reports()[2:] == [
        "rank 0 exited with status 4, and the job has restarted without it.",
        goes_on("rank 2 exited with status 5", 1, 1),
    ]


@slow
def test_a_signal_that_follows_another_at_once_is_passed_on_too(job):
    """The system may then give it to any thread of the launcher, and not to the main one."""
    program = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
post(f"launcher {rank}", os.getppid())
if rank == 0:
    sys.exit()
for number in range(50):
    signal.sigwait([signal.SIGUSR2])
    post(f"signal {number}")
"""
    job.start(program, 1, 1, machines=2)
    launcher = int(job.until("launcher 1"))
    until_launchers_have_started(dist.TCPStore("127.0.0.1", job.port, wait_for_workers=False), 2)
    for number in range(50):
        os.kill(launcher, signal.SIGCONT)
        os.kill(launcher, signal.SIGUSR2)
        job.until(f"signal {number}")
    assert job.statuses() == [0, 0]


@slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_to_torchrun_reaches_each_program_once_and_is_no_loss(job, name):
    program = f"""
received = []
signal.signal(signal.{name}, lambda *_: received.append(1))
post(f"program {{rank}}", os.getpid())
while not received:
    time.sleep(0.01)
time.sleep(1)  # A second signal would come in this time.
post(f"signals {{rank}}", len(received))
sys.exit(9)
"""
    job.start(program, 2, 1)
    programs = [job.until(f"program {rank}") for rank in range(2)]
    job.agents[0].send_signal(signal.Signals[name])
    assert job.statuses() == [1] and job.reports() == []
    assert [job.until(f"signals {rank}") for rank in range(2)] == ["1", "1"]
    assert all(map(has_ended, programs))


@slow
def test_a_killed_launcher_takes_its_program_with_it_and_fails_the_job(job):
    program = """
grandchild = subprocess.Popen(["sleep", "600"])
post(f"ids {rank}", f"{os.getppid()} {os.getpid()} {grandchild.pid}")
time.sleep(600)
"""
    job.start(program, 2, 1)
    launchers = [int(job.until(f"ids {rank}").split()[0]) for rank in range(2)]
    descendants = psutil.Process(job.agents[0].pid).children(recursive=True)
    assert {int(pid) for pid in job.until("ids 1").split()} < {each.pid for each in descendants}
    os.kill(launchers[1], signal.SIGKILL)
    assert job.statuses() == [1] and job.root_cause() == (1, -signal.SIGKILL)
    eventually(lambda: all(has_ended(process.pid) for process in descendants))


AS_UNDER_TORCHRUN = {"RANK": 0, "WORLD_SIZE": 2, "GROUP_RANK": 0, "LOCAL_WORLD_SIZE": 2}


@pytest.mark.parametrize(
    ("count", "variables", "text"),
    [
        ("1", {}, "torchrun's store, but torchrun has not started this process"),
        ("1", AS_UNDER_TORCHRUN, "torchrun's store, but torchrun does not share it"),
        ("2", AS_UNDER_TORCHRUN | {"TORCHELASTIC_USE_AGENT_STORE": True}, "below WORLD_SIZE, 2"),
        ("-1", {}, "must be a whole number, 0 or more, not '-1'"),
        ("some", {}, "must be a whole number"),
    ],
)
def test_the_option_is_refused_where_it_cannot_work(count, variables, text):
    command = [sys.executable, "-m", "asyncobj", "--max-lost", count, "echo", "it ran"]
    ended = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=TIME_LIMIT
    )
    assert (ended.returncode, ended.stdout) == (2, "") and text in ended.stderr


def test_with_0_the_launcher_becomes_the_program():
    command = [sys.executable, "-m", "asyncobj", "--max-lost=0", "sh", "-c", "echo $$"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        assert int(process.communicate(timeout=TIME_LIMIT)[0]) == process.pid
