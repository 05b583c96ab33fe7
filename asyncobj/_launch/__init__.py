"""Puts the library under programs that cannot be edited."""
