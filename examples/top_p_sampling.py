"""Top-p sampling: keep the likeliest tokens until their probability reaches p."""

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import torch_ext


def usual(sorted_probs: Tensor, p: float) -> Tensor:
    # The subtraction rounds, so the mass before a token can come out on the wrong side of p.
    before = sorted_probs.cumsum(-1) - sorted_probs
    return before < p


def ours(sorted_probs: Tensor, p: float) -> Tensor:
    return torch_ext.cumsum(sorted_probs, -1, exclusive=True) < p


torch.manual_seed(0)
probs, tokens = (4 * torch.randn(16, 50_257)).softmax(-1).sort(descending=True)
kept = ours(probs, 0.9)
assert (kept != usual(probs, 0.9)).sum(-1).max() <= 1  # Only the token at the edge may differ.
print("sampled", tokens.gather(-1, torch.multinomial(probs * kept, 1)).flatten()[:4].tolist())

for function in (usual, ours):
    timer = Timer("function(probs, 0.9)", globals=globals(), num_threads=torch.get_num_threads())
    print(f"{function.__name__}: {timer.blocked_autorange().median * 1e6:.0f} us")
