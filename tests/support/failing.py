"""Makes a function fail and then work again, on fresh ranks."""

import time


def fail_once(owner, name, error):
    real = getattr(owner, name)

    def fail(*_):
        setattr(owner, name, real)
        raise error

    setattr(owner, name, fail)


def fail_briefly(owner, name, error):
    """Make a function raise for 0.3 s from its next call. Return a list of when it has done so."""
    real, failures = getattr(owner, name), []

    def call(*args):
        if failures and time.monotonic() > failures[0] + 0.3:
            return real(*args)
        failures.append(time.monotonic())
        raise error

    setattr(owner, name, call)
    return failures
