"""Mamba-2 from `transformers`, unchanged, on our kernels: under the override, and compiled.

Its state-space layers call `torch.cumsum` along the columns of large masked matrices. The weights
are random, so nothing is downloaded.
"""

import torch
from transformers import Mamba2Config, Mamba2Model

import torch_ext


def make_model() -> Mamba2Model:
    config = Mamba2Config(
        vocab_size=100,
        hidden_size=32,
        num_hidden_layers=1,
        num_heads=4,
        head_dim=16,
        state_size=8,
        n_groups=1,
        chunk_size=64,
        use_cache=False,
    )
    return Mamba2Model(config).eval()


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model, tokens = make_model(), torch.randint(100, (2, 256))
    expected = model(tokens).last_hidden_state

    def check(name: str, variant: torch.nn.Module) -> None:
        torch.testing.assert_close(variant(tokens).last_hidden_state, expected)
        with torch.profiler.profile() as profile:
            variant(tokens)
        calls = sum(event.name == "torch_ext::cumsum" for event in profile.events())
        print(f"{name}: same outputs, with {calls} calls of our cumsum")

    with torch_ext.override():
        check("override", model)
    check("compiled", torch.compile(model, backend="torch_ext"))


if __name__ == "__main__":
    main()
