"""Ranks on threads, for `asyncobj.testing`."""
