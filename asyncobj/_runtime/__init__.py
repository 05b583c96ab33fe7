"""Threads, futures, the two transports and their lifetimes."""
