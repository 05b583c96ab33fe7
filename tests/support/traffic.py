"""The user's own calls on the default group, with which the library's must never be confused."""

import torch
import torch.distributed as dist


def check_users_own_traffic(rank, size, step):
    total, token = torch.tensor([step]), torch.zeros(1)
    dist.all_reduce(total)
    sending = dist.isend(torch.tensor([float(rank)]), (rank + 1) % size)
    dist.recv(token, (rank - 1) % size)
    sending.wait()
    assert (total.item(), token.item()) == (step * size, (rank - 1) % size)
