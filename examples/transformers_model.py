"""Mamba and Mamba-2 from `transformers`, before and after `torch_ext.transformers.kernelize`.

The layers have the sizes of the 130M models. The weights are random, so nothing is downloaded.
"""

import argparse
import copy
import time
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import Mamba2Config, Mamba2Model, MambaConfig, MambaModel, PreTrainedModel

import torch_ext


@torch.no_grad()
def prefill(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    return model.eval()(tokens, use_cache=True).last_hidden_state


@torch.no_grad()
def decode(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    output = model.eval()(tokens[:, :1], use_cache=True)
    for token in tokens[:, 1:16].split(1, 1):
        output = model(token, cache=output.cache)
    return output.last_hidden_state


def training_step(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    model.train().zero_grad()
    model(tokens).last_hidden_state[..., 0].mean().backward()
    return model.layers[0].mixer.in_proj.weight.grad


def timed(
    job: Callable[..., Tensor], model: PreTrainedModel, tokens: Tensor
) -> tuple[Tensor, float]:
    job(model, tokens[:, :2])  # The first call pays for loading code.
    start = time.perf_counter()
    result = job(model, tokens)
    return result, time.perf_counter() - start


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2, help="the 130M models have 24")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--hidden-size", type=int, default=768, help="a multiple of 32")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    tokens = torch.randint(1000, (1, options.tokens))
    hidden = options.hidden_size
    sizes = {"vocab_size": 1000, "hidden_size": hidden, "num_hidden_layers": options.layers}
    models = {
        "Mamba": MambaModel(MambaConfig(**sizes)),
        "Mamba-2": Mamba2Model(Mamba2Config(num_heads=hidden // 32, n_groups=1, **sizes)),
    }
    for name, usual in models.items():
        ours = torch_ext.transformers.kernelize(copy.deepcopy(usual))
        for job in (prefill, decode, training_step):
            (expected, before), (got, after) = timed(job, usual, tokens), timed(job, ours, tokens)
            torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
            print(
                f"{name}, {job.__name__.replace('_', ' ')}: {before * 1e3:.0f} ms, then "
                f"{after * 1e3:.0f} ms; {before / after:.1f} times as fast"
            )


if __name__ == "__main__":
    main()
