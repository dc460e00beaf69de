"""Runs every op and its backward on one tile and on many, against torch in float64 on the CPU.

Usage: python -m tests.gpu.smoke DEVICE. Each case is named before it starts, so a hang shows where.
"""

import itertools
import sys

import torch

from bench.gpu_cases import OPS, assert_agrees, draw, outputs_of
from bench.harness import Settings, dtype_name
from bench.scan_cases import widened


def with_gradients(function, operands, differentiable):
    leaves = [x.detach().requires_grad_(differentiable and x.is_floating_point()) for x in operands]
    outputs = outputs_of(function(*leaves))
    if not outputs[0].requires_grad:
        return outputs, []
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return outputs, torch.autograd.grad(outputs[0].sum(), wanted)


def check(op, shape, dtype, device):
    operands = op.operands(draw(shape, dtype, device))
    # Gradients are computed from results, which half precision rounds too much to compare.
    differentiable = op.differentiable and dtype == torch.float32
    outputs, gradients = with_gradients(op.ours, operands, differentiable)
    reference = next(iter(op.rivals.values()))
    expected = with_gradients(reference, [widened(x.cpu()) for x in operands], differentiable)
    assert_agrees(outputs, expected[0])
    assert_agrees(gradients, expected[1], tolerance=1e-3)
    again = outputs_of(op.ours(*operands))
    assert all(map(torch.equal, outputs, again)), "a second call gave other bits"


def main(device):
    settings = Settings(seed=0, quick=True)
    torch.manual_seed(settings.seed)
    for name, op in OPS.items():
        for shape, dtype in itertools.product(op.smoke_shapes, op.dtypes):
            print(label := f"{name}, {dtype_name(dtype)}, {shape}", flush=True)
            with settings.case(label):
                check(op, shape, dtype, device)
    print(*settings.failures, f"{len(settings.failures)} cases failed", sep="\n")
    sys.exit(bool(settings.failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
