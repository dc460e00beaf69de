import pytest
import torch

from torch_ext._extension import build_info


@pytest.mark.once
@pytest.mark.skipif("comm" not in build_info.families, reason="this build leaves out comm")
@pytest.mark.parametrize(
    "view", [torch.conj, lambda z: z.conj().imag], ids=["conjugate", "negative"]
)
def test_a_reduction_reads_and_writes_lazy_views(view, device):
    x = view(torch.randn(2, 5, dtype=torch.complex64, device=device))
    for out in (view(torch.zeros(5, dtype=torch.complex64, device=device)), x.new_zeros(5)):
        torch.ops.torch_ext.reduce_ranks_into(x, "SUM", 1.0, out)
        assert torch.equal(out, x[0] + x[1])


@pytest.mark.once
@pytest.mark.skipif("comm" not in build_info.families, reason="this build leaves out comm")
def test_autograd_notices_a_reduction_into_a_saved_tensor():
    out = torch.ones(3)
    product = torch.ones(3, requires_grad=True) * out
    torch.ops.torch_ext.reduce_ranks_into(torch.ones(2, 3), "SUM", 1.0, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
