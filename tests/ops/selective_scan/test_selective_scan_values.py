import itertools
import math

import pytest
import torch
from selective_scan_reference import (
    DIFFERENTIABLE,
    assert_near,
    assert_same_bits,
    draw,
    during,
    operands,
    reference,
    scan,
)

import torch_ext

both_decays = pytest.mark.parametrize("per_state", [False, True], ids=["mamba2", "mamba"])


@pytest.mark.parametrize("seed", range(48))
def test_matches_the_definition(seed, device):
    dtype = [torch.float32, torch.float64, torch.float32, torch.bfloat16, torch.float16][seed % 5]
    arguments = draw(seed, device, dtype)
    (y, final), (exact_y, exact_final) = scan(arguments), reference(**arguments)
    assert (y.dtype, final.dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    assert y.is_contiguous() and final.is_contiguous()
    assert_near(y, exact_y)
    assert_near(final, exact_final)
    assert_same_bits(torch_ext.selective_scan(**arguments), y)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_float64_operand_makes_the_state_float64(name, device):
    arguments = operands(device=device, dtype=torch.bfloat16)
    arguments[name] = arguments[name].double()
    y, final = scan(arguments)
    assert (y.dtype, final.dtype) == (arguments["x"].dtype, torch.float64)
    assert_near(final, reference(**arguments)[1])


@both_decays
def test_expanded_operands(per_state, device):
    arguments = operands(heads=16, width=2, state=16, per_state=per_state, device=device)
    for dim in range(4):
        expanded = {
            name: t.narrow(dim % t.dim(), 0, 1).expand(t.shape) for name, t in arguments.items()
        }
        assert_same_bits(scan(expanded), scan({n: t.contiguous() for n, t in expanded.items()}))


@pytest.mark.parametrize("axis", ["batch", "length", "heads", "width"])
def test_an_empty_axis(axis, device):
    arguments = operands(**{axis: 0}, device=device)
    y, final = scan(arguments)
    assert y.shape == arguments["x"].shape
    assert_same_bits(final, arguments["initial"])


def test_no_segments(device):
    offsets = torch.tensor([0], device=device)
    assert scan(operands(length=0, device=device), offsets=offsets)[1].shape == (2, 0, 4, 3, 5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@both_decays
def test_the_decay_over_the_whole_range(per_state, dtype, device):
    limit = 0.99 * math.log(torch.finfo(dtype).max) - 1
    A = torch.cat([torch.linspace(-limit, limit, 500), -torch.logspace(-9, 0, 100)]).to(dtype)
    A = torch.cat([A, torch.tensor([-1e30, -math.inf, 1e30, math.inf, math.nan], dtype=dtype)])
    arguments = operands(1, 1, len(A), 1, 1, 1, per_state, device, dtype)
    ones = {name: torch.ones_like(arguments[name]) for name in ("dt", "initial")}
    A = A.to(device).view_as(arguments["A"])
    decay = scan(arguments | ones, A=A, x=arguments["x"] * 0)[1].flatten().cpu()
    exact = A.flatten().cpu().double().exp()
    # Rounding the exponent costs an error in proportion to it.
    bound = (3 + 1.5 * A.flatten().cpu().abs()) * torch.finfo(dtype).eps * exact
    assert ((decay - exact).abs() <= bound)[:-5].all()
    assert_same_bits(decay[-5:], exact[-5:].to(dtype))


@both_decays
def test_a_slow_decay_does_not_drift(per_state, device):
    arguments = operands(1, 2000, 4, 1, 1, 2, per_state, device)
    arguments |= {"A": arguments["A"] / 500, "x": arguments["x"] * 0}
    torch.testing.assert_close(
        scan(arguments)[1].double(), reference(**arguments)[1], rtol=2e-5, atol=0
    )


@pytest.mark.cpu_only
@both_decays
def test_subnormal_states_count_as_zero_and_the_callers_setting_stays(per_state, threads):
    threads(2)
    arguments = operands(1, 95, 64, 4, 1, 16, per_state)
    arguments |= {name: torch.ones_like(arguments[name]) for name in ("dt", "initial")}
    final = scan(arguments, A=-torch.ones_like(arguments["A"]), x=arguments["x"] * 0)[1]
    assert math.exp(-95) > 2**-149 and not final.any()
    assert (torch.full((1 << 17,), 2.0**-126) / 4).view(torch.int32).all()


@pytest.mark.parametrize("state", [1, 3, 16])
def test_an_infinite_input_stays_infinite(state, device):
    arguments = operands(state=state, device=device)
    arguments |= {name: arguments[name].abs() for name in ("B", "C", "D")}
    arguments["x"][0, 2, 1, 1] = math.inf
    y = scan(arguments)[0]
    assert (y[0, 2:, 1, 1] == math.inf).all() and y.isfinite().sum() == y.numel() - 7


# ---- The same bits, however the work is cut ----


@pytest.mark.parametrize("seed", range(100, 112))
def test_bits_in_chunks_and_token_by_token(seed, device):
    arguments = draw(seed, device, [torch.float32, torch.float64, torch.bfloat16][seed % 3])
    if arguments.pop("offsets", None) is not None:
        arguments.pop("initial", None)
    length = arguments["x"].shape[1]
    whole, final = scan(arguments)
    cuts = sorted([0, *range(min(length, 5)), *torch.randint(length, (3,)).tolist(), length])
    state = arguments.get("initial")
    for begin, end in itertools.pairwise(cuts):
        y, state = scan(during(arguments, begin, end), initial=state)
        assert_same_bits(y, whole[:, begin:end])
    assert_same_bits(state, final)


@both_decays
@pytest.mark.parametrize("how", ["offsets", "reset"])
def test_a_packed_document_has_its_own_bits_whatever_precedes_it(how, per_state, device):
    bounds = [0, 5, 6, 50, 83]
    arguments = operands(1, 83, 6, 3, 2, 19, per_state, device)
    del arguments["initial"]
    arguments["x"][:, 3] = arguments["dt"][:, 5] = math.nan
    offsets = torch.tensor(bounds, device=device)
    reset = torch.isin(torch.arange(83, device=device), offsets)[None]
    y, final = scan(arguments, **{how: {"offsets": offsets, "reset": reset}[how]})
    for segment, (begin, end) in enumerate(itertools.pairwise(bounds)):
        alone, last = scan(during(arguments, begin, end))
        assert_same_bits(y[:, begin:end], alone)
        if how == "offsets":
            assert_same_bits(final[:, segment], last)
    assert y[:, 6:].isfinite().all()
    assert how == "offsets" or torch.equal(final, last)


@both_decays
def test_bits_of_a_row_a_head_and_a_column_alone(per_state, device):
    arguments = operands(3, 40, 5, 21, 1, 20, per_state, device)
    y = scan(arguments)[0]
    x, dt, A, B, C, D, initial = arguments.values()
    alone = torch_ext.selective_scan(
        x[2:, :, 3:4, 17:18],
        dt[2:, :, 3:4],
        A[3:4],
        B[2:],
        C[2:],
        D=D[3:4],
        initial=initial[2:, 3:4, 17:18],
    )
    assert_same_bits(alone, y[2:, :, 3:4, 17:18])


@pytest.mark.cpu_only
@both_decays
def test_bits_on_any_number_of_threads(per_state, threads):
    arguments = operands(1, 40, 30, 24, 1, 32, per_state)
    results = []
    for count in (1, 2, 3, 7):
        threads(count)
        results.append(scan(arguments))
        assert_same_bits(results[-1], results[0])
