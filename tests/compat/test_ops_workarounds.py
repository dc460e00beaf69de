import pytest
import torch

from torch_ext._compat.version import TORCH
from torch_ext._extension import build_info


def test_torch_still_tells_the_level_of_a_vmap():
    from torch_ext._compat.vmap import current_level

    assert current_level() is None
    assert torch.vmap(lambda x: x * current_level())(torch.ones(1)) == 1


@pytest.mark.skipif("gcd" not in build_info.families, reason="built without gcd")
@pytest.mark.skipif(TORCH != (2, 5) and TORCH < (2, 11), reason="only 2.5 is known to refuse it")
def test_only_old_releases_refuse_a_large_int():
    try:
        taken = torch.ops.torch_ext.gcd(torch.tensor([2], dtype=torch.uint64), 2**63).item() == 2
    except RuntimeError:
        taken = False
    assert taken == (TORCH >= (2, 11))


@pytest.mark.skipif(TORCH != (2, 5) and TORCH < (2, 11), reason="only 2.5 is known to misbuild it")
def test_only_old_releases_misbuild_a_return_type():
    @torch.compile(backend="eager", fullgraph=True)
    def first(x):
        return torch.return_types.cummax((x + 1, x))[0]

    assert torch.is_tensor(first(torch.ones(1))) == (TORCH >= (2, 11))
