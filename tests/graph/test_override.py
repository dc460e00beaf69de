import itertools
import math
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_ext
from torch_ext.graph.table import OPS

NAMES = [op.name for op in OPS if op.in_torch]


def is_routed():
    # Torch's own answer is -2.
    a, b = torch.tensor([-(2**31), 6], dtype=torch.int32)
    return torch.gcd(a, b).item() == 2 and "torch_ext::gcd" in ops_called(lambda: torch.gcd(a, b))


def ops_called(function):
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        function()
    return {event.name for event in recording.events()}


def arguments_for(name, device):
    if name in ("gcd", "lcm"):
        return tuple(torch.randint(-99, 99, (5, 7), device=device) for _ in range(2))
    return torch.randn(5, 7, device=device), 1


def outputs_like(result):
    parts = [result] if isinstance(result, torch.Tensor) else result
    outs = tuple(x.new_empty(x.shape[::-1]).t() for x in parts)
    return outs[0] if len(outs) == 1 else outs


@pytest.mark.parametrize("name", NAMES)
def test_every_form_runs_our_kernel(name, device):
    x, second = arguments_for(name, device)
    expected = getattr(torch_ext, name)(x, second)
    out, target = outputs_like(expected), x.clone()
    forms = [
        (lambda: getattr(torch, name)(x, second), None),
        (lambda: getattr(x, name)(second), None),
        (lambda: getattr(torch.ops.aten, name)(x, second), None),
        (lambda: getattr(torch, name)(x, second, out=out), out),
    ]
    if hasattr(x, f"{name}_"):
        forms.append((lambda: getattr(target.copy_(x), f"{name}_")(second), target))
    for form, written in forms:
        assert f"torch_ext::{name}" not in ops_called(form)
        with torch_ext.override():
            assert f"torch_ext::{name}" in ops_called(form)
            assert_close(form(), expected, rtol=0, atol=0)
            if written is not None:
                assert_close(written, expected, rtol=0, atol=0)
            with torch.inference_mode():
                assert f"torch_ext::{name}" in ops_called(form)


def test_it_nests_and_restores():
    assert not is_routed()
    with torch_ext.override():
        with torch_ext.override():
            assert is_routed()
        assert is_routed()
    assert not is_routed()
    with pytest.raises(ZeroDivisionError), torch_ext.override():
        raise ZeroDivisionError
    assert not is_routed()


def test_a_plain_call_lasts_until_it_is_removed():
    first, second = torch_ext.override(), torch_ext.override()
    try:
        first.remove()
        first.remove()
        seen = []
        thread = threading.Thread(target=lambda: seen.append(is_routed()))
        thread.start()
        thread.join()
        assert seen == [True]
    finally:
        second.remove()
    assert not is_routed()


def test_traced_graphs_hold_torchs_ops():
    with torch_ext.override():
        module = make_fx(lambda x: x.cumsum(0))(torch.ones(3))
    assert "torch_ext" not in module.code
    assert "aten.cumsum" in module.code


def test_transforms_and_in_place_gradients():
    x = torch.rand(3, 4, dtype=torch.float64, requires_grad=True)
    expected = torch.func.vmap(torch.func.jacrev(lambda row: row.cumprod(0)))(x)
    with torch_ext.override():
        assert_close(torch.func.vmap(torch.func.jacrev(lambda row: row.cumprod(0)))(x), expected)
        assert torch.autograd.gradcheck(lambda x: x.clone().cumprod_(1), x, check_forward_ad=True)
        with pytest.raises(RuntimeError, match="leaf Variable"):
            x.cumsum_(0)


def test_dispatch_modes_do_not_bring_torchs_derivative_back():
    x = torch.tensor([-math.inf, 0], requires_grad=True)
    with torch_ext.override(), FlopCounterMode(display=False):
        x.logcumsumexp(0)[-1].backward()
    assert x.grad.tolist() == [0, 1]


def test_vmap_does_not_wrap_a_scalar_operand():
    tens, wide = torch.full((2, 3), 10, dtype=torch.int8), torch.tensor([1001, 1005])
    with torch_ext.override():
        assert torch.vmap(torch.gcd)(tens, wide).tolist() == [[1] * 3, [5] * 3]


def test_other_subclasses_see_torchs_op():
    x = TwoTensor(torch.ones(3), torch.ones(3))
    with torch_ext.override():
        assert x.cumsum(0).a.tolist() == [1, 2, 3]


CHECKPOINTS = {
    "plain": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": {
        "use_reentrant": False,
        "context_fn": lambda: create_selective_checkpoint_contexts([torch.ops.aten.sin.default]),
    },
}


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("gcd", "lcm")])
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_a_checkpoint_is_recomputed_as_it_first_ran(name, kind, inside):
    def model(x, scans=torch):
        return tree_leaves(getattr(scans, name)(x.sin(), 0))[0].sin()

    x = (torch.rand(200, dtype=torch.float64) + 1).requires_grad_()
    scans = torch_ext if inside == "forward" else torch
    (expected,) = torch.autograd.grad(model(x, scans).sum(), x)
    with torch_ext.override() if inside == "forward" else nullcontext():
        loss = checkpoint(model, x, **CHECKPOINTS[kind]).sum()
    with torch_ext.override() if inside == "backward" else nullcontext():
        loss.backward()
    # A reentrant checkpoint makes new nodes, whose backward then runs under the active override.
    exact = {} if (kind, inside) == ("reentrant", "backward") else {"rtol": 0, "atol": 0}
    assert_close(x.grad, expected, **exact)


def test_a_checkpoint_made_in_another_thread():
    x = torch.tensor([1.0, 3, 2], requires_grad=True)
    with torch_ext.override(), ThreadPoolExecutor(1) as other:
        y = other.submit(checkpoint, lambda x: x.cummax(0)[0], x, use_reentrant=False).result()
    y.sum().backward()
    assert x.grad.tolist() == [1, 2, 0]


@pytest.mark.parametrize("function", [torch.gcd, torch.lcm])
def test_elementwise_results_have_torchs_strides(function):
    dense = torch.randint(1, 99, (2, 3, 4, 5))
    last = dense.contiguous(memory_format=torch.channels_last)
    operands = [dense, last, last[:, :, :1], last[0], last[:1].expand_as(last), dense[0, 0, 0, 0]]
    for a, b in itertools.product(operands, repeat=2):
        expected = function(a, b)
        with torch_ext.override():
            results = function(a, b), function(a, b, out=a.new_empty(0))
        assert_close(results, (expected, expected), check_stride=True)


def test_calls_that_ours_would_refuse_are_still_torchs():
    a = torch.tensor([12, 18])
    with torch_ext.override():
        assert_close(torch.gcd(a, a.flip(0), out=torch.empty(2)), torch.tensor([6.0, 6.0]))
        with pytest.warns(UserWarning, match="resized"):
            assert_close(torch.cumsum(a, 0, out=a.new_empty(5)), torch.tensor([12, 30]))
        with pytest.raises(RuntimeError, match="broadcast shape"):
            a[:0].gcd_(a.new_empty(3, 0))
        with pytest.raises(RuntimeError, match="Long but found Float"):
            torch.cummax(a, 0, out=(torch.empty(2), torch.empty_like(a)))
        assert torch.empty(3, device="meta").cumsum(0).is_meta


def test_the_deliberate_differences():
    def int32(n):
        return torch.tensor([n], dtype=torch.int32)

    with torch_ext.override():
        assert torch.gcd(int32(-(2**31)), int32(6)) == 2
        assert torch.gcd(torch.tensor([10], dtype=torch.int8), torch.tensor(1001)) == 1
        assert torch.gcd(int32(12).to(torch.uint16), int32(8).to(torch.uint16)).item() == 4
        with pytest.raises(RuntimeError, match=r"lcm: result does not fit int32, and under torch_"):
            torch.lcm(int32(65537), int32(65539))
        with pytest.raises(RuntimeError, match="gcd: result does not fit int8"):
            torch.gcd(int32(1000), int32(0), out=torch.empty(1, dtype=torch.int8))

        factors = torch.tensor([1e300, 1e300, 1e-300], dtype=torch.float64)
        assert factors.cumprod(0)[-1] == pytest.approx(1e300)
        x = torch.tensor([-math.inf, 0, 1], requires_grad=True)
        x.logcumsumexp(0)[-1].backward()
        assert_close(x.grad, x.detach().softmax(0))


@pytest.fixture(scope="module")
def opinfos():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Importing it would otherwise forbid other tests to set torch.backends flags.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.backends, "disable_global_flags", lambda: None)
            from torch.testing._internal.common_methods_invocations import op_db
    return {info.name: info for info in op_db if info.name in NAMES}


def widened(x):
    """Torch rounds half types at every step of some scans, so its float32 is the reference."""
    is_half = isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)
    return x.float() if is_half else x


def assert_agrees(name, actual, expected):
    if name == "logcumsumexp" and actual.is_complex():  # The angle is wrapped.
        actual, expected = actual.exp(), expected.exp()
    assert_close(actual, expected, check_dtype=False, equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
def test_torchs_own_samples(name, opinfos, device):
    info, count = opinfos[name], 0
    for dtype in sorted(info.supported_dtypes(device), key=str):
        for sample in info.sample_inputs(device, dtype):
            x, args, kwargs = sample.input, sample.args, sample.kwargs
            own = info.op(x, *args, **kwargs)
            expected = info.op(widened(x), *args, **kwargs)
            first = own if isinstance(own, torch.Tensor) else own[0]
            expected = expected.to(own.dtype) if own is first else own
            with torch_ext.override():
                result = info.op(x, *args, **kwargs)
                assert_close(result, own, rtol=0, atol=math.inf, check_stride=True)
                assert_agrees(name, result, expected)
                assert_agrees(name, info.method_variant(x, *args, **kwargs), expected)
                out = outputs_like(own) if first.dim() == 2 else torch.empty_like(first)
                if own is not first and first.dim() != 2:
                    out = tuple(part.new_empty(0) for part in own)
                info.op(x, *args, **kwargs, out=out)
                assert_agrees(name, out, expected)
                if info.inplace_variant and (first.shape, first.dtype) == (x.shape, x.dtype):
                    assert_agrees(name, info.inplace_variant(x.clone(), *args, **kwargs), expected)
            count += 1
    assert count > 10


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("gcd", "lcm")])
def test_gradients_of_torchs_own_samples(name, opinfos, device):
    info = opinfos[name]
    for dtype in {torch.float64, torch.complex128} & info.supported_backward_dtypes(device):
        for sample in info.sample_inputs(device, dtype, requires_grad=True):

            def gradient(sample=sample):
                result = info.op(sample.input, *sample.args, **sample.kwargs)
                values = result if isinstance(result, torch.Tensor) else result[0]
                torch.manual_seed(1)
                return torch.autograd.grad(values, sample.input, torch.randn_like(values))

            expected = gradient()
            with torch_ext.override():
                assert_close(gradient(), expected)


def test_torchs_own_error_inputs(opinfos, device):
    cases = [
        (info, case)
        for info in opinfos.values()
        if info.error_inputs_func
        for case in info.error_inputs(device)
    ]
    assert cases
    with torch_ext.override():
        for info, case in cases:
            sample = case.sample_input
            with pytest.raises(case.error_type, match=case.error_regex or None):
                info.op(sample.input, *sample.args, **sample.kwargs)
