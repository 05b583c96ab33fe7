"""The program as a child of the launcher: its signals, its status, and its end with the launcher's.

torchrun gives a rank a session of its own and signals the whole process group. The launcher does
the same to its child. The child is thus outside the group that torchrun signals, and gets each
signal once.

Who may touch what: everything here belongs to the main thread, where signal handlers run too.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from typing import NoReturn

_REQUESTS_TO_STOP = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
_OTHER_SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGALRM", "SIGABRT", "SIGXCPU", "SIGCONT", "SIGWINCH")
_POLL_EVERY = 0.05

# SIGKILL cannot be passed on, so a third process kills the child's group if the launcher dies. Its
# input holds the child's id, and ends when the launcher does.
_GUARD = """
import os, signal, sys
try:
    os.killpg(int(sys.stdin.read()), signal.SIGKILL)
except (ValueError, ProcessLookupError):
    pass
"""


class Child:
    def __init__(self, pid: int, guard: "subprocess.Popen[bytes]") -> None:
        self.was_told_to_stop = False
        self._pid = pid
        self._guard = guard
        self._earlier_handlers = {
            number: signal.signal(number, self._pass_on)
            for number in [signal.Signals[name] for name in _REQUESTS_TO_STOP + _OTHER_SIGNALS]
        }

    def wait(self, timeout: float) -> int | None:
        """Return the exit status, minus the number of a fatal signal, or None if it still runs."""
        # The system may give a signal to a thread that torch has started, which would not wake a
        # blocking `waitpid`. Python runs the handler only once the main thread is awake.
        give_up_at = time.monotonic() + timeout
        while time.monotonic() < give_up_at:
            ended_pid, wait_status = os.waitpid(self._pid, os.WNOHANG)
            if ended_pid:
                status = os.waitstatus_to_exitcode(wait_status)
                self._clean_up(status)
                return status
            time.sleep(_POLL_EVERY)
        return None

    def _clean_up(self, status: int) -> None:
        for number, handler in self._earlier_handlers.items():
            is_pythons = handler is signal.default_int_handler
            signal.signal(number, signal.SIG_DFL if is_pythons else handler)
        if status != 0:
            # The job may go on for long, and what the program has forked holds its memory and its
            # sockets. While those are open, other ranks cannot see that it has died.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
        self._guard.kill()
        self._guard.wait()

    def _pass_on(self, number: int, _: object) -> None:
        if signal.Signals(number).name in _REQUESTS_TO_STOP:
            self.was_told_to_stop = True
        try:
            os.killpg(self._pid, number)
        except (ProcessLookupError, PermissionError):
            # The child has yet to make its group, or it has just ended.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)


def fork() -> Child | None:
    """Return the child in the launcher, and None in the child, which must then call `exec`."""
    command = [sys.executable, "-I", "-S", "-c", _GUARD]
    guard = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    assert guard.stdin
    pid = os.fork()
    if pid != 0:
        return Child(pid, guard)
    os.setsid()
    # The child gives its own id, since the launcher could be killed just after the fork.
    guard.stdin.write(str(os.getpid()).encode())
    guard.stdin.close()
    guard.poll()  # This finds that the guard is not this process's child, and spares a warning.
    return None


def describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:  # Most real-time signals have no name.
        return f"was killed by signal {-status}"


def exit_with(status: int) -> NoReturn:
    """End this process with a status that `Child.wait` has given, by the same signal if any."""
    if status < 0:
        import resource  # Windows lacks this module.

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # It would replace the program's core.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    # An ordinary exit would take long to unload torch, and torchrun would learn of a failure late.
    os._exit(status if status >= 0 else 128 - status)
