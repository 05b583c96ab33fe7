"""A simulated accelerator and backend, with the rules of CUDA and NCCL and no hardware.

Importing `plugin` gives a process `torch.device("sim")` and the backend "simnccl" for good, so
only ranks do that.

It models two devices, memory that the host cannot read, a thread for each stream, events, pinned
memory, a caching allocator that poisons freed blocks, and contexts. It does not model CUDA graphs,
NCCL's buffering, sparse tensors or speed. Most operators go through the CPU and block.

SIM_LAG_US delays every job on a stream. SIM_EAGER=1 orders sends with collectives, as a group made
with `device_id` does.
"""
