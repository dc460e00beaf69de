import math

import pytest
import torch
from selective_scan_reference import (
    assert_near,
    assert_same_bits,
    draw,
    during,
    gradients,
    operands,
    reference,
    scan,
)

import torch_ext

both_decays = pytest.mark.parametrize("per_state", [False, True], ids=["mamba2", "mamba"])


@pytest.mark.parametrize("seed", range(200, 236))
def test_gradients_match_those_of_the_definition(seed, device):
    dtype = [torch.float32, torch.float64, torch.float64, torch.bfloat16][seed % 4]
    arguments = draw(seed, device, dtype)
    grads = [torch.randn_like(output) for output in scan(arguments)]
    if seed % 5 < 2:
        grads[seed % 5] = None
    wide = {name: t.double() if t.is_floating_point() else t for name, t in arguments.items()}
    exact = gradients(lambda arguments: reference(**arguments), wide, grads)
    for name, got in gradients(scan, arguments, grads).items():
        assert got.dtype == dtype
        # A sum of many random terms may happen to be small.
        assert_near(got, exact[name], math.sqrt(max(1, arguments["x"].numel() / got.numel())))


@pytest.mark.once
@both_decays
def test_gradcheck(per_state, device):
    arguments = operands(2, 5, 2, 2, 1, 3, per_state, device, torch.float64)
    options = {
        "offsets": torch.tensor([0, 2, 2, 5], device=device),
        "reset": torch.tensor([[0, 0, 1, 0, 0], [0, 0, 0, 1, 0]], device=device).bool(),
    }
    torch.autograd.gradcheck(
        lambda *tensors: scan(dict(zip(arguments, tensors, strict=True)), **options),
        [tensor.requires_grad_() for tensor in arguments.values()],
        fast_mode=True,
    )


@pytest.mark.parametrize("axis", ["batch", "length", "heads", "width"])
def test_gradients_with_an_empty_axis(axis, device):
    arguments = operands(**{axis: 0}, device=device)
    for name, gradient in gradients(scan, arguments, [1, 1]).items():
        assert_same_bits(gradient, torch.full_like(arguments[name], name == "initial"))


@both_decays
@pytest.mark.parametrize("how", ["offsets", "reset"])
def test_a_nan_stays_in_its_document(how, per_state, device):
    arguments = operands(1, 60, per_state=per_state, device=device)
    offsets = torch.tensor([0, 20, 45, 60], device=device)
    reset = torch.isin(torch.arange(60, device=device), offsets)[None]
    del arguments["initial"]
    arguments["x"][:, 18] = arguments["dt"][:, 45] = arguments["C"][:, 50] = math.nan
    packed = gradients(scan, arguments | {how: offsets if how == "offsets" else reset}, [1, None])
    alone = gradients(scan, during(arguments, 20, 45), [1, None])
    for name in ("x", "dt", "B", "C"):
        assert alone[name].isfinite().all()
        assert_same_bits(packed[name][:, 20:45], alone[name])


@pytest.mark.cpu_only
@both_decays
@pytest.mark.parametrize(("heads", "width"), [(700, 1), (14, 40), (3, 150)])
def test_sums_have_the_same_bits_on_any_number_of_threads(heads, width, per_state, threads):
    arguments = operands(2, 1100 if heads == 3 else 70, heads, width, 1, 48, per_state)
    grads = [torch.randn_like(output) for output in scan(arguments)]
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(gradients(scan, arguments, grads))
        assert_same_bits(results[-1], results[0])


@both_decays
def test_sums_have_the_same_bits_on_every_run(per_state, device):
    arguments = operands(2, 140, 5, 9, 1, 20, per_state, device)
    assert_same_bits(gradients(scan, arguments, [1, 1]), gradients(scan, arguments, [1, 1]))


@pytest.mark.once
def test_only_the_operands_are_saved():
    arguments = {name: tensor.requires_grad_() for name, tensor in operands().items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        scan(arguments)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in arguments.values()]


@pytest.mark.once
def test_higher_and_forward_derivatives_raise():
    arguments = operands()
    x = arguments["x"].requires_grad_()
    (gradient,) = torch.autograd.grad(scan(arguments)[0].square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="selective_scan: derivatives beyond the first"):
        gradient.sum().backward()

    def loss(dt):
        return torch_ext.selective_scan(**arguments | {"dt": dt}).sum()

    with pytest.raises(NotImplementedError, match="selective_scan: derivatives beyond the first"):
        torch.func.grad(lambda dt: torch.func.grad(loss)(dt).sum())(arguments["dt"])
    with pytest.raises(NotImplementedError, match="selective_scan: forward-mode"):
        torch.func.jvp(loss, (arguments["dt"],), (arguments["dt"],))
