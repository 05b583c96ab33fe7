"""Runs your distributed code on several ranks inside one process, for unit tests."""

from asyncobj._testing.run import run_ranks

__all__ = ["run_ranks"]
