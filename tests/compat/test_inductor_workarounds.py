"""Each fault of Inductor's that _compat works around is still there, and the workaround works."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config

import torch_ext
from torch_ext._compat import compile_cache
from torch_ext._compat.version import TORCH
from torch_ext._extension import build_info

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(TORCH < (2, 11), reason="the features need torch 2.11"),
    pytest.mark.skipif("scan" not in build_info.families, reason="built without the scans"),
]


@pytest.fixture
def is_cached(monkeypatch, tmp_path):
    """Compiles and runs a function, in an empty cache at first, and tells whether it was a hit."""

    def run(function, x):
        torch.compiler.reset()
        counters.clear()
        y = torch.compile(function)(x)
        if y.requires_grad:
            y.backward(x.detach())
        return counters["aot_autograd"]["autograd_cache_hit"] == 1

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    versions = dict(config.unsafe_marked_cacheable_functions)
    with config.patch(unsafe_marked_cacheable_functions=versions):
        yield run
    torch.compiler.reset()


@torch.library.custom_op("compat_test::copy", mutates_args=())
def copy(x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return x.to(dtype or x.dtype, copy=True)


copy.register_fake(lambda x, dtype=None: torch.empty_like(x, dtype=dtype))


def test_torch_still_reuses_a_backward_graph_after_the_derivative_changes(is_cached):
    x = torch.ones(3, requires_grad=True)
    for hit, derivative in [(False, copy), (True, lambda g: copy(copy(g)))]:
        copy.register_autograd(lambda ctx, g, derivative=derivative: (derivative(g), None))
        assert is_cached(lambda x: copy(x, torch.float32), x) == hit


def test_another_build_does_not_reuse_a_backward_graph(is_cached, monkeypatch):
    def model(x):
        return torch_ext.cumsum(x, 0)

    x = torch.ones(3, requires_grad=True)
    assert [is_cached(model, x) for _ in range(2)] == [False, True]
    monkeypatch.setattr(compile_cache, "fingerprint", lambda: "another build")
    compile_cache.key_by_build()
    assert not is_cached(model, x)


@pytest.mark.parametrize("file", ["_C.abi.so", "graph/fusion.py"])
def test_the_fingerprint_follows_the_code(file, monkeypatch, tmp_path):
    monkeypatch.setattr(compile_cache, "_PACKAGE", tmp_path)
    (tmp_path / "graph").mkdir()
    prints = set()
    for text in ("one", "two"):
        (tmp_path / file).write_text(text)
        prints.add(compile_cache.fingerprint.__wrapped__())
    assert len(prints) == 2


@pytest.mark.skipif(TORCH < (2, 13), reason="torch 2.11 does not reuse this graph")
def test_torch_still_shares_a_graph_of_dtensors_between_ranks(is_cached, monkeypatch):
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setattr("torch_ext.graph.dtensor.key_by_rank", lambda: None)
    hits = []
    for rank in range(2):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
        try:
            x = DTensor.from_local(torch.ones(3), dist.init_device_mesh("cpu", (2,)))
            hits.append(is_cached(lambda x: torch_ext.cumsum(x, 0), x))
        finally:
            dist.destroy_process_group()
    assert hits == [False, True]


@pytest.mark.skipif(TORCH >= (2, 13), reason="later releases run without the workaround")
def test_aot_inductor_still_misreads_a_dtype(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return copy(x, torch.int32)

    x = torch.ones(3)
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(Model(), (x,)),
        package_path=str(tmp_path / "model.pt2"),
        inductor_configs={"aot_inductor.compile_wrapper_opt_level": "O0"},
    )
    assert torch._inductor.aoti_load_package(path)(x).dtype != torch.int32
