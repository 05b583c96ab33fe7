"""Tensors of every dtype of torch's, made and read as bytes, since many dtypes have no kernels."""

import numpy as np
import torch

DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
QUANTIZED = [dtype for dtype in DTYPES if str(dtype).startswith("torch.q")]


def tensor_of(dtype, length, seed=0):
    """Its bits are random, so floats include NaNs with all sorts of payloads."""
    random = np.random.default_rng(seed)
    if dtype in QUANTIZED:
        values = torch.tensor(random.integers(0, 4, length), dtype=torch.float32)
        return torch.quantize_per_tensor(values, 1.0, 0, dtype)
    data = random.integers(0, 2 if dtype is torch.bool else 256, (length, dtype.itemsize))
    return torch.tensor(data, dtype=torch.uint8).view(-1).view(dtype)


def contents(tensor):
    """Return all that must be the same after a transfer."""
    if tensor.is_quantized:
        data = tensor.int_repr().numpy().tobytes(), tensor.q_scale(), tensor.q_zero_point()
    else:
        raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        size = tensor.itemsize
        strides = [step * size for step in tensor.stride()]
        shown = raw.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)
        data = shown.numpy().tobytes()
    return type(tensor), tensor.dtype, tensor.shape, vars(tensor), data
