"""Runs functions on real threads, one at a time, and changes between them at seeded lines."""

import sys
import threading

import asyncobj

PACKAGE = asyncobj.__path__[0]


class Interleaving:
    def __init__(self, random):
        self._random = random
        self._chance = random.choice([0.01, 0.05, 0.3])  # Of a change at each line of the library.
        self._turns = {}  # By thread, a semaphore that is released when it may run.
        self._errors = []

    def others_are_running(self):
        return len(self._turns) > 1

    def run(self, *functions):
        threads = [threading.Thread(target=self._serve, args=(f,), daemon=True) for f in functions]
        self._turns = {thread: threading.Semaphore(0) for thread in threads}
        for thread in threads:
            thread.start()
        self._wake_one()
        for thread in threads:
            thread.join(60)
        if self._errors:
            raise self._errors[0]
        assert not self._turns, "a thread never ended"

    def switch(self):
        """Let any thread run, which may be this one again."""
        assert not self._errors
        own = self._turns[threading.current_thread()]
        self._wake_one()
        own.acquire()

    def _wake_one(self):
        if self._turns:
            self._random.choice(list(self._turns.values())).release()

    def _serve(self, function):
        self._turns[threading.current_thread()].acquire()
        sys.settrace(self._on_line)
        try:
            function()
        except BaseException as error:
            self._errors.append(error)
        finally:
            sys.settrace(None)
            del self._turns[threading.current_thread()]
            self._wake_one()

    def _on_line(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and self._random.random() < self._chance:
            self.switch()
        return self._on_line
