"""Through Dynamo and Inductor. Most of these graphs leave Inductor no C++ to compile."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config, custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import torch_ext
from torch_ext._compat import inductor
from torch_ext._compat.version import TORCH

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler")]


def scans_called(function, *inputs):
    """The result, and which scans and gcds, ours or torch's, ran to get it."""
    function(*inputs)
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        result = function(*inputs)
    names = {event.name for event in recording.events()}
    words = ("cum", "gcd", "flip", "_recurrence", "_softmax")
    ops = {n for n in names if n.startswith(("aten::", "torch_ext::")) and "backward" not in n}
    return result, {name for name in ops if any(word in name for word in words)}


def compiled(function, **options):
    return torch.compile(function, backend="torch_ext", fullgraph=True, **options)


def with_gradient(function):
    def both(x, weights):
        x = x.detach().requires_grad_()
        result = function(x)
        return result, *torch.autograd.grad(result, x, weights)

    return both


def suffix_sums(x):
    return x.flip(1).cumsum(1).flip(1)


def test_forward_and_backward_are_rewritten_once_for_all_sizes():
    def model(x):
        return F.pad(x.flip(1).cumsum(1), (1, 0))[:, :-1].flip(1)

    function = with_gradient(compiled(model, dynamic=True))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(30, 200), (7, 9)]:
            inputs = torch.randn(2, *shape).unbind()
            inputs = [x.clone() for x in inputs]
            results, called = scans_called(function, *inputs)
            assert_close(results, with_gradient(model)(*inputs), check_stride=True)
            assert called == {"torch_ext::cumsum"}


def test_products_and_log_sums_get_our_derivatives():
    def model(x):
        return torch.logcumsumexp(input=x.cumprod(dim=0), dim=1)

    x, weights = torch.randn(6, 7), torch.randn(6, 7)
    x[2] = 0
    results, called = scans_called(with_gradient(compiled(model)), x, weights)
    assert_close(results, with_gradient(model)(x, weights))
    derivatives = ("_wide_cumprod", "_recurrence", "_softmax_correction", "_softmax_sum")
    ours = ("cumprod", "logcumsumexp", *derivatives)
    assert called == {f"torch_ext::{name}" for name in ours}


def test_outputs_keep_their_strides_and_inputs_their_mutations():
    def model(x, a, b):
        starts = F.pad(x.cumsum(1), (1, 0))[:, :-1]
        x.mul_(2)
        return starts, torch.gcd(a, b), *x.cummax(0)

    x, (a, b) = torch.randn(64, 80), torch.randint(-999, 999, (2, 64, 80)).transpose(1, 2)
    mine, function = x.clone(), compiled(model)
    assert_close(function(mine, a, b), model(x, a, b), check_stride=True)
    assert_close(mine, x)
    _, called = scans_called(function, mine, a, b)
    assert called == {"torch_ext::cumsum", "torch_ext::cummax", "torch_ext::gcd"}


def test_size_and_history_do_not_pick_the_kernel():
    function = compiled(lambda a, b: torch.gcd(a, b))
    for size in (3, 5, 3, 1):
        a, b = (torch.full((size,), n, dtype=torch.int8) for n in (-128, 124))
        assert function(a, b).tolist() == [4] * size


def test_scans_of_constants():
    def model(k, out):
        torch.cumsum(torch.full((50,), 0.1), 0, out=out)
        return torch.full((3,), k).cumsum(0)

    function, out = compiled(model), torch.empty(50)
    assert [function(k, out).tolist() for k in (4, 7)] == [[4, 8, 12], [7, 14, 21]]
    assert torch.equal(out, torch_ext.cumsum(torch.full((50,), 0.1), 0))


def test_gcd_of_constants():
    def model():
        a, b = (torch.full((3,), n, dtype=torch.int8) for n in (-128, 124))
        return torch.gcd(a, b), torch.gcd(*[torch.tensor(n, dtype=torch.int8) for n in (-128, 124)])

    assert [result.tolist() for result in compiled(model)()] == [[4, 4, 4], 4]


def test_scalar_empty_and_data_dependent_shapes():
    def model(scans, number, empty, x):
        chosen = x[x != 1]
        return [
            *(scans.logcumsumexp(y, 0) for y in (number, empty)),
            *(scans.cummax(y, 0)[1] for y in (number, empty)),
            scans.cumprod(chosen, 0),
        ]

    x = torch.tensor([1e300, 1, 1e300, 1e-300], dtype=torch.float64)
    inputs = torch.tensor(0.1), torch.empty(0, 3), x
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        results, called = scans_called(compiled(partial(model, torch)), *inputs)
    assert_close(results, model(torch_ext, *inputs), rtol=0, atol=0)
    assert called == {f"torch_ext::{name}" for name in ("logcumsumexp", "cummax", "cumprod")}


class Spy(CustomGraphPass):
    def __init__(self):
        self.seen = []

    def __call__(self, graph):
        self.seen.append((config.triton.cudagraphs, config.cpp.threads))

    def uuid(self):
        return None


def test_modes_options_and_the_users_own_pass_reach_inductor():
    x, spy = torch.randn(64, 64), Spy()
    with config.patch(post_grad_custom_pre_pass=spy):
        assert_close(compiled(suffix_sums, mode="reduce-overhead")(x), suffix_sums(x))
    options = {"cpp.threads": 3, "post_grad_custom_post_pass": spy}
    assert scans_called(compiled(suffix_sums, options=options), x)[1] == {"torch_ext::cumsum"}
    assert spy.seen == [(True, config.cpp.threads), (False, 3)]
    with pytest.raises(Exception, match="Unexpected optimization option no_such"):
        compiled(suffix_sums, options={"no_such": True})(x)


@pytest.mark.skipif(TORCH < (2, 13), reason="older torch has neither")
@pytest.mark.parametrize("hook", ["post_grad_custom_pre_pass", "post_grad_custom_post_pass"])
def test_inference_aware_passes_and_a_name_reach_inductor(hook):
    seen = []

    class Aware(custom_graph_pass.CustomInferenceAwareGraphPass):
        def __call__(self, graph, is_inference):
            seen.append(is_inference)

        def uuid(self):
            return None

    function = compiled(suffix_sums, options={hook: [Aware()]}, name="sums")
    function(torch.ones(2, 3))
    function(torch.ones(2, 3, requires_grad=True))
    assert seen[:2] == [True, False]


def test_caches_never_serve_another_version_of_the_pass(monkeypatch, tmp_path):
    def run(name="torch_ext"):
        torch.compiler.reset()
        counters.clear()
        _, called = scans_called(torch.compile(lambda x: x.cumsum(0), backend=name), x)
        return called, counters["inductor"]["fxgraph_cache_hit"]

    x = torch.randn(5000)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with config.patch(fx_graph_cache=True):
        assert run() == ({"torch_ext::cumsum"}, 0)
        assert run() == ({"torch_ext::cumsum"}, 1)
        assert run("inductor") == ({"aten::cumsum"}, 0)
        monkeypatch.setattr(inductor, "fingerprint", lambda: "another version")
        assert run() == ({"torch_ext::cumsum"}, 0)


def every_family(x, n):
    sums = torch_ext.cumsum(x.t(), 0, exclusive=True)
    return torch_ext.linear_scan(x.t(), sums, 1), torch_ext.cummax(x, 0), torch_ext.gcd(n, 12)


def test_our_ops_under_plain_inductor(device):
    x, n = torch.rand(5, 9, device=device), torch.randint(99, (9,), device=device)
    assert_close(torch.compile(every_family, fullgraph=True)(x, n), every_family(x, n))


@pytest.mark.parametrize("backend", ["inductor", "torch_ext"])
def test_cuda_graphs(backend, device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    counters.clear()
    function = torch.compile(every_family, backend=backend, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # Warm up, record, replay.
        x, n = torch.rand(50, 9000, device=device), torch.randint(99, (9,), device=device)
        assert_close(function(x, n), every_family(x, n), rtol=0, atol=0)
    assert counters["inductor"]["cudagraph_skips"] == 0
