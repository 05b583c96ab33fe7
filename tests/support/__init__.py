"""What the tests and benchmarks run on: ranks, machines, objects and the simulator."""
