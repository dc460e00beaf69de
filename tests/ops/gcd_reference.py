"""Inputs for gcd and lcm, and their results in Python's own integers."""

import math

import numpy as np
import pytest
import torch

import torch_ext

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
INTEGERS = SIGNED + UNSIGNED


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def bounds(dtype):
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def tensor(values, dtype, device="cpu"):
    return torch.from_numpy(np.array(values, dtype=name_of(dtype))).to(device)


def random_tensor(generator, shape, dtype, bits=64, device="cpu"):
    """Uniform over the values of `dtype` whose magnitude is below 2**bits."""
    low, high = bounds(dtype)
    low, high = max(low, 1 - 2**bits), min(high, 2**bits - 1)
    values = generator.integers(low, high, shape, dtype=name_of(dtype), endpoint=True)
    return tensor(values, dtype, device)


def integers_of(operand):
    values = operand.cpu().numpy() if isinstance(operand, torch.Tensor) else operand
    return np.asarray(values).astype(object)


def exact(name, a, b):
    """An array of Python ints, broadcast by NumPy."""
    function = np.frompyfunc(getattr(math, name), 2, 1)
    return np.asarray(function(integers_of(a), integers_of(b)), dtype=object)


def assert_holds(result, expected):
    """Allows only the one documented stand-in: the most negative value for its magnitude."""
    low = bounds(result.dtype)[0]
    assert result.shape == expected.shape
    wanted = [low if value == -low else value for value in expected.flat]
    assert integers_of(result).ravel().tolist() == wanted


def assert_exact(name, a, b, **options):
    expected = exact(name, a, b)
    result = getattr(torch_ext, name)(a, b, **options)
    assert_holds(result, expected)
    return result


def skip_where_overflow_asserts(device):
    if torch.device(device).type != "cpu":
        pytest.skip("a device-side assertion would end the whole process")
