"""The fixed order with three ranks on one device. NCCL refuses that, so Gloo carries the bytes."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_ext
from torch_ext._extension import build_info
from torch_ext.distributed.launch import run_ranks


def check_bits(device):
    rank = dist.get_rank()
    for dtype in (torch.float32, torch.bfloat16):
        columns = torch.randn(3, 101, generator=torch.Generator().manual_seed(0)).to(dtype)
        sums = (columns[0].float() + columns[1].float() + columns[2].float()).to(dtype)
        # Gathered whole; one padded piece; several pieces.
        for count in (1, 200_000, 9_000_003):
            index = torch.arange(count) % 101
            x = columns[rank, index].to(device)
            if count % 3 == 0:
                torch_ext.distributed.reduce_scatter(part := x.new_empty(count // 3), x)
                assert torch.equal(part.cpu(), sums[index].chunk(3)[rank]), (dtype, count)
            torch_ext.distributed.all_reduce(x)
            assert torch.equal(x.cpu(), sums[index]), (dtype, count)


class WeightedSum(nn.Module):
    """Each weight's gradient is its row of the input."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(100_000) for _ in range(4))

    def forward(self, rows):
        return sum((w * row).sum() for w, row in zip(self.weights, rows, strict=True))


def check_hook(device):
    model = WeightedSum().to(device)
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.1)
    ddp.register_comm_hook(None, torch_ext.distributed.fixed_order_hook)
    for step in range(3):
        rows = torch.randn(3, 4, 100_000, generator=torch.Generator().manual_seed(step))
        ddp.zero_grad()
        ddp(rows[dist.get_rank()].to(device)).backward()
        gradients = torch.stack([weight.grad for weight in model.weights]).cpu()
        assert torch.equal(gradients, (rows[0] + rows[1] + rows[2]) / 3)


@pytest.mark.skipif("comm" not in build_info.families, reason="built without comm")
def test_three_ranks_on_one_device_get_the_promised_bits(device):
    # A process that has used a GPU cannot fork ranks that do.
    done = subprocess.run([sys.executable, __file__, device], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    run_ranks(3, lambda: (check_bits(sys.argv[1]), check_hook(sys.argv[1])), backend="gloo")
