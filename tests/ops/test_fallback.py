"""A device with no kernel is served by the CPU. Torch's lazy device stands in for MPS or XPU."""

import warnings

import pytest
import torch
import torch._lazy.ts_backend

import torch_ext
from torch_ext._extension import build_info

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:torch_ext was built without")]

INTEGERS = torch.arange(-7, 13, dtype=torch.int32).reshape(4, 5)
REALS = INTEGERS / 8
OFFSETS = torch.tensor([0, 2, 5])

# Each takes a function that moves a tensor to the device.
CALLS = {
    "gcd": {
        "tensors": lambda to: torch_ext.gcd(to(INTEGERS), to(INTEGERS[3])),
        "number": lambda to: torch_ext.lcm(6, to(INTEGERS), dtype=torch.int64),
        "host scalar": lambda to: torch_ext.gcd(torch.tensor(12), to(INTEGERS)),
        "out": lambda to: torch_ext.gcd(to(INTEGERS), 12, out=to(INTEGERS.long())),
    },
    "scan": {
        "cumsum": lambda to: torch_ext.cumsum(to(REALS), 1, reverse=True, offsets=to(OFFSETS)),
        "out": lambda to: torch_ext.cumprod(to(REALS), 0, out=to(REALS.clone())),
        "logcumsumexp": lambda to: torch_ext.logcumsumexp(to(REALS), 0, exclusive=True),
        "cummax": lambda to: tuple(torch_ext.cummax(to(REALS), 1)),
        "linear_scan": lambda to: torch_ext.linear_scan(to(REALS), to(REALS), 1, initial=2.0),
        "constant gate": lambda to: torch_ext.linear_scan(0.5, to(REALS), 1),
        "offsets": lambda to: torch_ext.lengths_to_offsets(to(OFFSETS)),
        "gradient": lambda to: gradient(torch_ext.cumprod, to(REALS)),
    },
    "selective_scan": {"values": lambda to: state_space(to(REALS))},
}
FAMILIES = [family for family in CALLS if family in build_info.families]


def state_space(x):
    x, dt = x.view(1, 4, 5, 1), x.abs()[None]
    return torch_ext.selective_scan(x, dt, -dt[0, 0], x, x, return_final=True)


def gradient(scan, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(scan(x, 1).sum(), x)


@pytest.fixture(scope="module")
def to_lazy():
    torch._lazy.ts_backend.init()
    return lambda tensor: tensor.to("lazy")


@pytest.mark.parametrize(("family", "case"), [(f, case) for f in FAMILIES for case in CALLS[f]])
def test_the_result_is_the_cpus_on_the_inputs_device(family, case, to_lazy):
    call = CALLS[family][case]
    result = call(to_lazy)
    parts = result if isinstance(result, tuple) else (result,)
    assert {part.device.type for part in parts} == {"lazy"}
    torch.testing.assert_close(result, call(torch.clone), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_warns_only_once(family, to_lazy):
    call = next(iter(CALLS[family].values()))
    torch.set_warn_always(True)
    try:
        with pytest.warns(
            UserWarning, match="lazy tensors, so they are copied to the CPU and back"
        ):
            call(to_lazy)
    finally:
        torch.set_warn_always(False)
    call(to_lazy)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(to_lazy)
    assert not caught
