"""What only the emulator can show of selective_scan. Run by test_emulated.py."""

import random

import pytest
import torch
from emulation import ORDERS, emulate

from tests.ops.selective_scan.selective_scan_reference import (
    assert_same_bits,
    gradients,
    operands,
    scan,
)


@pytest.mark.parametrize("per_state", [False, True])
def test_bits_do_not_depend_on_the_order_of_blocks_and_threads(per_state):
    arguments = operands(1, 140, 4, 10, 1, 12, per_state)
    results = []
    for order in ORDERS:
        emulate(order=order)
        results.append((scan(arguments), gradients(scan, arguments, [1, 1])))
        assert_same_bits(results[-1], results[0])


def test_invalid_offsets_assert_and_stay_in_bounds():
    rng, limits = random.Random(0), torch.iinfo(torch.int64)
    arguments = operands(1, 140) | {"initial": torch.randn(1, 3, 4, 3, 5)}
    valid = torch.tensor([0, 20, 130, 140])
    for trial in range(16):
        invalid = valid.clone()
        invalid[trial % 4] = rng.choice(
            [-1, 141, limits.min, limits.max, 135 if trial % 4 < 2 else 7]
        )
        emulate(trial, offsets=invalid)
        with pytest.raises(RuntimeError, match="offsets must run from 0"):
            scan(arguments, offsets=valid)
