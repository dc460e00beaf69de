"""Training steps that live on send, receive and all-to-all: a pipeline and a mixture of experts.

Each is timed on two ranks beside Gloo, and beside the same step with no communication. Without
communication a pipeline's stages do not wait for each other either, so no backend can reach that.
"""

import importlib
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.collectives.clock import time_together
from bench.harness import Result, Settings, run_groups
from torch_ext._extension import build_info
from torch_ext.distributed.launch import run_ranks

Step = Callable[[], Tensor]
"""Runs forwards and backwards, and returns a gradient."""

MakeStep = Callable[[dist.ProcessGroup | None, int, int], Step]
"""Takes a group, or None for no communication, the tokens per rank and the model's width."""

_MICROBATCHES = 4
_EXPERTS_PER_RANK = 2


def run(settings: Settings) -> Iterator[Result]:
    if "comm" in build_info.families:
        groups = {
            "pipeline, a step on 2 ranks": partial(_race, _pipeline),
            "mixture of experts, a step on 2 ranks": partial(_race, _mixture_of_experts),
        }
        yield from run_groups(settings, groups)


def _race(make: MakeStep, name: str, settings: Settings, _: random.Random) -> Iterator[Result]:
    width, seconds = (8, 0.01) if settings.tiny else (256, 0.2 if settings.quick else 1)

    def main(tokens: int) -> dict[str, float]:
        groups = {"ours": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo"), "none": None}
        steps = {label: make(group, tokens, width) for label, group in groups.items()}
        assert torch.equal(steps["ours"](), steps["Gloo"]())
        return time_together(steps, seconds)

    for tokens in (16,) if settings.quick or settings.tiny else (16, 256):
        times = run_ranks(2, main, tokens, timeout=300)[0]
        note = f"{times['none'] * 1e6:.0f} us with no communication"
        yield Result(name, f"{tokens} tokens", times["ours"], {"Gloo": times["Gloo"]}, note=note)


def _feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


def _pipeline(group: dist.ProcessGroup | None, tokens: int, width: int) -> Step:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.manual_seed(rank := dist.get_rank())
    model, x = _feed_forward(width), torch.randn(tokens, width)
    stage = PipelineStage(model, rank, 2, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, _MICROBATCHES, loss_fn=nn.functional.mse_loss)

    def step() -> Tensor:
        model.zero_grad()
        schedule.step(target=x) if rank else schedule.step(x)
        return next(model.parameters()).grad

    step()  # The stages tell each other their shapes.
    if group is None:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        stage.group = dist.new_group(backend="fake")
    return step


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        if group is None:
            return x.view_as(x)
        y = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(y, x.contiguous(), received, sent, group)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None


def _mixture_of_experts(group: dist.ProcessGroup | None, tokens: int, width: int) -> Step:
    """Each token goes to its best expert and back. With no group, this rank's experts serve all."""
    torch.manual_seed(dist.get_rank())
    router = nn.Linear(width, 2 * _EXPERTS_PER_RANK)
    experts = nn.ModuleList(_feed_forward(width) for _ in range(_EXPERTS_PER_RANK))
    x = torch.randn(tokens, width, requires_grad=True)

    def step() -> Tensor:
        x.grad = None
        experts.zero_grad()
        weight, choice = router(x).softmax(-1).max(-1)
        order = choice.argsort(stable=True)
        counts = choice.bincount(minlength=router.out_features).view(2, -1)
        arriving = _AllToAll.apply(counts, [1, 1], [1, 1], group)
        sent, received = counts.sum(1).tolist(), arriving.sum(1).tolist()
        parts = _AllToAll.apply(x[order], sent, received, group).split(arriving.flatten().tolist())
        y = torch.cat([experts[i % len(experts)](part) for i, part in enumerate(parts)])
        y = _AllToAll.apply(y, received, sent, group) * weight[order, None]
        y.square().mean().backward()
        return x.grad

    return step
