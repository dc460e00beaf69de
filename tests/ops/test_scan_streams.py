"""`initial` and `return_final`: a scan that stops and resumes."""

import itertools
import math

import numpy as np
import pytest
import scan_reference as ref
import torch
from torch.testing import assert_close

import torch_ext

NAMES = [*ref.ACCUMULATING, "linear_scan"]
STREAMS = pytest.mark.parametrize("name", NAMES)
EMPTY_STATE = {"cumsum": 0, "cumprod": 1, "logcumsumexp": -math.inf, "linear_scan": 0}


def scan(name, x, dim, **options):
    """Always with its final state, and with a result whose dtype `initial` does not change."""
    if name == "linear_scan":
        options["dtype"] = x.dtype
    return ref.call(name, x, dim, return_final=True, **options)


def step_by_step(name, x, initial, reset, exclusive):
    """Along axis 0, in extended precision. Returns the outputs and the final state."""
    gates = ref.widened(x.mul(0.5) if x.is_complex() else x.clamp(-1, 1))
    state, outputs = ref.widened(initial), []
    for value, gate, cut in zip(ref.widened(x), gates, reset.cpu().numpy(), strict=True):
        before = np.where(cut, EMPTY_STATE[name], state)
        if name == "logcumsumexp":
            state = np.logaddexp(before, value)
        else:
            state = (
                before * value
                if name == "cumprod"
                else value + before * (gate if name == "linear_scan" else 1)
            )
        outputs.append(before if exclusive else state)
    return np.reshape(outputs, x.shape), state


@STREAMS
def test_outputs_and_final_states_match_a_loop(name, device):
    dtypes = [torch.float32, torch.float64, torch.bfloat16]
    dtypes += [] if name == "logcumsumexp" else ref.COMPLEX
    for rng in ref.draws(name, "streams", 30):
        shape, dim = ref.draw_shape(rng)
        shape[dim], dtype = min(shape[dim], 700), rng.choice(dtypes)
        x = ref.scattered(rng, 1 + ref.draw_values(shape, dtype, device) / 40)[0]
        reset = torch.rand(shape, device=device) < rng.choice([0, 0, 0.01])
        bounds = [
            0,
            *sorted(rng.choices(range(shape[dim] + 1), k=rng.choice([0, 0, 3]))),
            shape[dim],
        ]
        reverse, exclusive = rng.random() < 0.5, name != "linear_scan" and rng.random() < 0.5
        states = list(shape)
        states[dim] = len(bounds) - 1
        initial = torch.rand(states, dtype=torch.float64, device=device)
        options = {"exclusive": True} if exclusive else {}
        options |= {"reset": reset} if reset.any() else {}
        options |= {"offsets": torch.tensor(bounds, device=device)} if len(bounds) > 2 else {}
        y, final = scan(name, x, dim, reverse=reverse, initial=initial, **options)
        assert y.dtype == dtype and final.dtype == torch.promote_types(dtype, torch.float64)
        final = final if "offsets" in options else final.unsqueeze(dim)

        for i, (begin, end) in enumerate(itertools.pairwise(bounds)):
            parts = [t.movedim(dim, 0)[begin:end].flip([0] * reverse) for t in (x, reset, y)]
            outputs, state = step_by_step(
                name, parts[0], initial.select(dim, i), parts[1], exclusive
            )
            # A GPU's inner loop is float32, for data that is no wider.
            single = 64 * torch.finfo(torch.float32).eps if dtype.itemsize <= 8 else 0
            error = 2.0**-40 if dtype == torch.float64 else max(single, 2.0**-40)
            np.testing.assert_allclose(ref.widened(final.select(dim, i)), state, rtol=error)
            error += torch.finfo(dtype).eps
            np.testing.assert_allclose(ref.widened(parts[2]), outputs, rtol=error)


@STREAMS
@pytest.mark.cpu_only
def test_a_stream_cut_at_multiples_of_32_keeps_its_bits(name):
    for rng in ref.draws(name, "cuts", 25):
        shape, dim = ref.draw_shape(rng)
        x = ref.draw_values(shape, rng.choice(ref.DTYPES[name]), "cpu")
        x = 1 + x / 40 if x.is_floating_point() or x.is_complex() else x
        reverse = rng.random() < 0.5
        whole, expected = scan(name, x, dim, reverse=reverse)
        state, parts = None, []
        for part in x.flip([dim] * reverse).split(32 * rng.choice([1, 3, 20]), dim):
            y, state = scan(name, part.flip([dim] * reverse), dim, reverse=reverse, initial=state)
            parts.append(y)
        joined = torch.cat(parts[:: -1 if reverse else 1], dim)
        if name == "logcumsumexp":
            assert_close(joined, whole)
            assert_close(state, expected, rtol=1e-12, atol=1e-13)
        else:
            ref.assert_same_bits(joined, whole)
            ref.assert_same_bits(state, expected)


def test_a_bfloat16_moving_average_ends_the_same_step_by_step(device):
    terms, state = torch.full((400,), 0.01, dtype=torch.bfloat16, device=device), None
    for term in terms.split(1):
        h, state = torch_ext.linear_scan(
            0.99, term, 0, initial=state, return_final=True, dtype=term.dtype
        )
    assert h.dtype == torch.bfloat16 and h == torch_ext.linear_scan(0.99, terms, 0)[-1]
    assert state.item() == pytest.approx(terms[0].item() * (1 - 0.99**400) / 0.01, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
def test_integers_give_segment_totals_and_wrap(dtype, device):
    x = torch.tensor([[100, 100, 3, 4], [1, 2, 3, 4]], dtype=dtype, device=device)
    offsets = torch.tensor([0, 2, 2, 4], device=device)
    options = {"offsets": offsets, "return_final": True, "dtype": dtype}
    totals = torch.tensor([[200, 0, 7], [3, 0, 7]], device=device)
    assert_close(torch_ext.cumsum(x, 1, **options)[1], totals.to(dtype))
    y, final = torch_ext.cumsum(x, 1, exclusive=True, initial=2**60 + 1, **options)
    assert_close(final, (totals + 2**60 + 1).to(dtype))
    assert_close(y[1], (torch.tensor([0, 1, 0, 3], device=device) + 2**60 + 1).to(dtype))
    assert torch_ext.cumprod(x, 1, initial=-1, **options)[1][1].tolist() == [-2, -1, -12]


@STREAMS
@pytest.mark.once
def test_a_scan_of_nothing_gives_its_starting_state(name, device):
    x = torch.ones(2, 0, device=device)
    assert scan(name, x, 1)[1].tolist() == [EMPTY_STATE[name]] * 2
    initial = torch.tensor([0.1, 3], dtype=torch.float64, device=device, requires_grad=True)
    final = scan(name, x, 1, initial=initial)[1]
    assert final.tolist() == [0.1, 3]
    assert torch.autograd.grad(final.sum(), initial)[0].tolist() == [1, 1]
    assert scan(name, x, 0)[1].shape == (0,)
    assert scan(name, torch.tensor(0.5, device=device), 0)[1].item() == pytest.approx(0.5)


@STREAMS
@pytest.mark.once
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_derivatives_reach_initial_and_come_from_final(name, dtype, device):
    reset = torch.tensor([[1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]], device=device).bool()
    offsets = torch.tensor([0, 1, 1, 4], device=device)
    cases = [
        ((3,), {}),
        ((), {"reverse": True, "reset": reset}),
        ((3, 3), {"offsets": offsets, "reset": reset}),
        ((3,), {"offsets": offsets, "reverse": True}),
    ]
    for (shape, options), exclusive in itertools.product(cases, [False, True]):
        if exclusive and name == "linear_scan":
            continue

        def function(x, initial, options=options | ({"exclusive": True} if exclusive else {})):
            y, final = scan(name, x, 1, initial=initial, **options)
            return y.masked_fill(y.isinf(), 0), final

        x, initial = (torch.rand(s, dtype=dtype, device=device) for s in [(3, 4), shape])
        ref.check_derivatives(function, x, initial)


@STREAMS
@pytest.mark.once
def test_gradients_through_a_stream_are_those_of_one_call(name, device):
    x = (1 + torch.randn(3, 90, device=device) / 20).requires_grad_()
    first, state = scan(name, x[:, :37], 1)
    second, state = scan(name, x[:, 37:], 1, initial=state)
    whole = ref.call(name, x, 1)
    for parts, one in [(torch.cat([first, second], 1), whole), (state, whole[:, -1])]:
        assert_close(*(torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (parts, one)))


@STREAMS
@pytest.mark.once
def test_vmap_matches_a_loop(name, device):
    def function(x, initial, offsets):
        return scan(name, x, 0, initial=initial, offsets=offsets)

    x, initial = torch.rand(3, 4, 2, device=device), torch.rand(3, 2, 2, device=device)
    offsets = torch.tensor([[0, 1, 4], [0, 4, 4], [0, 2, 4]], device=device)
    for dims in [(0, 0, None), (None, 0, None), (0, None, 0)]:
        inputs = [t if d == 0 else t[0] for t, d in zip((x, initial, offsets), dims, strict=True)]
        samples = [
            [t if d is None else t[i] for t, d in zip(inputs, dims, strict=True)] for i in range(3)
        ]
        expected = zip(*itertools.starmap(function, samples), strict=True)
        assert_close(torch.vmap(function, dims)(*inputs), tuple(map(torch.stack, expected)))
    assert torch.vmap(function)(x[:0], initial[:0], offsets[:0])[1].shape == (0, 2, 2)


@STREAMS
@pytest.mark.once
def test_out_goes_with_final(name, device):
    x = torch.rand(50, 3, device=device)
    expected, out = scan(name, x, 0, initial=0.5), torch.empty_like(x)
    got = scan(name, x, 0, initial=0.5, out=out)
    assert got[0] is out
    assert_close(got, expected, rtol=0, atol=0)


def test_dtype_of_linear_scan_casts_no_operand(device):
    a, b = torch.tensor([0.0, 1], device=device), torch.tensor([1000.25, -1000], device=device)
    assert torch_ext.linear_scan(a, b, 0, dtype=torch.bfloat16).tolist() == [1000, 0.25]
    counts = torch.tensor([2**40 + 1, -(2**40)], device=device)
    assert torch_ext.linear_scan(1, counts, 0, dtype=torch.float64)[1] == 1


@pytest.mark.parametrize("written", ["a", "b", "initial"])
def test_out_of_linear_scan_may_be_an_operand(written, device):
    given = {name: torch.rand(70, 5, device=device) for name in "ab"}
    out = given.get(written, torch.rand(70, 5, device=device))
    given["initial"] = out[-1] if written == "initial" else None
    expected = torch_ext.linear_scan(dim=0, **given)
    assert_close(torch_ext.linear_scan(dim=0, **given, out=out), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.once
def test_a_stream_compiles_with_dynamic_shapes(device):
    def model(x, state, reset):
        results = [scan(name, x, 1, initial=state, reset=reset) for name in NAMES]
        return sum(y for y, _ in results), sum(final for _, final in results)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(3, 9), (5, 40)]:
        x = torch.rand(shape, device=device, requires_grad=True)
        state = torch.rand(shape[0], dtype=torch.float64, device=device, requires_grad=True)
        reset = torch.rand(shape, device=device) < 0.2
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = compiled(x, state, reset), model(x, state, reset)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(y.sum() + f.sum(), (x, state)) for y, f in results))


def test_an_initial_int_may_be_beyond_int64(device):
    ones = torch.ones(1, device=device)
    assert torch_ext.cumsum(ones, 0, initial=-(2**70)).item() == -(2.0**70)
    assert torch_ext.linear_scan(1, ones, 0, initial=2**70).item() == 2.0**70
    assert torch_ext.cumsum(ones, 0, initial=2**63 + 5, dtype=torch.uint64).item() == 2**63 + 6
