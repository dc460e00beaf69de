"""A reinforcement-learning batch, from rewards, values and episode ends to advantages."""

import random
from collections.abc import Iterator
from functools import partial

import torch

from bench.harness import Result, Settings, race, run_groups
from examples import packed_advantages as example


def run(settings: Settings) -> Iterator[Result]:
    return run_groups(settings, {"advantages of an RL batch": advantages})


def advantages(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    drawn = [(rng.randint(16, 4096), rng.randint(4, 512)) for _ in range(3)]
    for steps, environments in [(2048, 8), (2048, 64), (128, 1024), (24, 4096), *drawn]:
        steps, label = settings.size(steps), f"{steps} steps of {environments} environments"
        with settings.case(label):
            rewards, values = torch.randn(steps, environments), torch.randn(steps + 1, environments)
            done = torch.rand(steps, environments) < 1 / 200
            ours, usual = (partial(f, rewards, values, done) for f in (example.ours, example.usual))
            torch.testing.assert_close(ours(), usual(), atol=1e-4, rtol=1e-4)
            yield race(group, label, ours, {"a loop over time": usual})
