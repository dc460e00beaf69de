"""Fake tensors stand in for devices that the machine lacks: autocast runs ahead of any kernel."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import torch_ext

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.int32]


@pytest.fixture(params=["cpu", "cuda"])
def autocast_device(request):
    # torch.autocast turns itself off for a device that is absent.
    torch.set_autocast_enabled(request.param, True)
    yield request.param
    torch.set_autocast_enabled(request.param, False)


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"])
def test_results_have_the_dtype_of_torchs(name, autocast_device):
    is_extremum = name in ("cummax", "cummin")
    with FakeTensorMode():
        for dtype in DTYPES[:4] if name not in ("cumsum", "cumprod") else DTYPES:
            for device in ("cpu", "cuda"):
                x = torch.empty(4, dtype=dtype, device=device)
                ours, theirs = getattr(torch_ext, name)(x, 0), getattr(torch, name)(x, 0)
                if is_extremum:
                    ours, theirs = ours.values, theirs.values
                assert ours.dtype == theirs.dtype


def test_a_gpu_sum_widens_unless_told_otherwise(autocast_device):
    with FakeTensorMode():
        x = torch.empty(4, dtype=torch.float16, device=autocast_device)
        widened = torch.float32 if autocast_device == "cuda" else torch.float16
        assert torch_ext.cumsum(x, 0, reverse=True).dtype == widened
        assert torch_ext.cumsum(x, 0, dtype=torch.float16).dtype == torch.float16


def test_values_and_gradients(device):
    x = torch.rand(50, dtype=torch.bfloat16, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = torch_ext.cumsum(x, 0), x.cumsum(0)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))
