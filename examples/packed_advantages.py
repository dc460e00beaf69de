"""Generalised advantage estimation for a rollout in which each environment has its own episodes."""

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import torch_ext

GAMMA, LAMBDA = 0.99, 0.95


def usual(rewards: Tensor, values: Tensor, done: Tensor) -> Tensor:
    errors = rewards + GAMMA * values[1:] * ~done - values[:-1]
    gates = GAMMA * LAMBDA * ~done
    for t in reversed(range(len(errors) - 1)):
        errors[t].addcmul_(gates[t], errors[t + 1])
    return errors


def ours(rewards: Tensor, values: Tensor, done: Tensor) -> Tensor:
    errors = rewards.add(values[1:].masked_fill(done, 0), alpha=GAMMA).sub_(values[:-1])
    return torch_ext.linear_scan(GAMMA * LAMBDA, errors, 0, reverse=True, reset=done)


if __name__ == "__main__":
    torch.manual_seed(0)
    steps, environments = 2048, 64
    rewards, values = torch.randn(steps, environments), torch.randn(steps + 1, environments)
    done = torch.rand(steps, environments) < 1 / 200
    rollout = rewards, values, done
    torch.testing.assert_close(ours(*rollout), usual(*rollout), atol=1e-4, rtol=1e-4)

    for function in (usual, ours):
        timer = Timer("function(*rollout)", globals=globals(), num_threads=torch.get_num_threads())
        print(f"{function.__name__}: {timer.blocked_autorange().median * 1e6:.0f} us")
