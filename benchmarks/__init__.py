"""Benchmarks against stock torch and mpi4py: `python -m benchmarks --help`."""
