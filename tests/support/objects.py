"""Objects to send, and a strict comparison for what arrives."""

import pickle

import numpy as np
import torch


class Unpicklable:
    def __init__(self, error=None):
        self.error = error or pickle.PicklingError("this object refuses")

    def __reduce__(self):
        raise self.error


def _refuse():
    raise KeyError("this object will not load")


class Unloadable:
    def __reduce__(self):
        return _refuse, ()


def sample(seed, nbytes, device="cpu"):
    """Return an object of about `nbytes` that differs with `seed`, in and out of band."""
    values = np.random.default_rng(seed).integers(0, 256, nbytes, dtype=np.uint8)
    a, b, c = np.array_split(values, 3)
    return {"seed": seed, "bytes": a.tobytes(), "array": b, "tensor": torch.tensor(c).to(device)}


def assert_same(actual, expected):
    assert type(actual) is type(expected), (type(actual), type(expected))
    if isinstance(expected, torch.Tensor):
        _assert_same_tensor(actual, expected)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected, (actual, expected)


def _assert_same_tensor(actual, expected):
    for name in ("dtype", "device", "layout", "requires_grad", "is_nested", "is_leaf"):
        assert getattr(actual, name) == getattr(expected, name), name
    assert (actual.is_conj(), actual.is_neg()) == (expected.is_conj(), expected.is_neg())
    assert_same(actual.__dict__, expected.__dict__)
    if expected.is_nested:
        return assert_same(actual.unbind(), expected.unbind())
    assert actual.shape == expected.shape
    if not expected.is_meta:
        assert torch.equal(_bits(actual), _bits(expected))


def _bits(tensor):
    tensor = tensor.detach().as_subclass(torch.Tensor) if tensor.layout is torch.strided else tensor
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    dense = tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
