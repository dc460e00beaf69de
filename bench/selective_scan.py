"""selective_scan and kernelize beside `transformers`, with the layers of the 130M Mamba models.

A model here is one of their 24 layers, with a 24th of their vocabulary, so that the output
projection has its true share. `transformers` runs eager and compiled, and the faster counts.
"""

import copy
import dataclasses
import random
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import torch_ext
from bench.growth import peak_bytes
from bench.harness import Call, Result, Settings, race, run_groups
from torch_ext._extension import build_info

_TOKENS = 1024
# heads, width and state.
_SIZES = {"Mamba": (1536, 1, 16), "Mamba-2": (24, 64, 128)}
# Mamba's eager backward pass is quadratic, and takes minutes on 1024 tokens. It is given this many
# times fewer, and its time and memory are scaled up, which understates them.
_SHORTER = 8


def run(settings: Settings) -> Iterator[Result]:
    if "selective_scan" not in build_info.families or not find_spec("kernels"):
        print("selective_scan: needs that family, and pip install 'torch_ext[transformers]'")
        return
    jobs = {
        "selective_scan, forward": _forward,
        "selective_scan, one token": _one_token,
        "selective_scan, forward and backward": _backward,
        "selective_scan, against linear": _growth,
        "selective_scan, strong decay": _strong_decay,
        "model, prefill": _prefill,
        "model, decode": _decode,
        "model, training step": _training,
    }
    groups = {f"{kind} {name}": partial(job, kind) for name, job in jobs.items() for kind in _SIZES}
    yield from run_groups(settings, groups)


def _tokens(settings: Settings) -> int:
    return 16 if settings.tiny else _TOKENS // 4 if settings.quick else _TOKENS


def _peers(settings: Settings, function: Callable[..., Any], *arguments: Any) -> dict[str, Call]:
    peers = {"eager": function}
    if not settings.quick:
        torch.compiler.reset()
        peers["compiled"] = torch.compile(function, dynamic=False)
    return {name: partial(peer, *arguments) for name, peer in peers.items()}


def _assert_close(got: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3 * expected.abs().max().item())


# ---- The op ----


def _operands(kind: str, length: int) -> list[Tensor]:
    """x, dt, A, B, C and D."""
    heads, width, state = _SIZES[kind]
    return [
        torch.randn(1, length, heads, width),
        torch.rand(1, length, heads) / 10,
        -1 - 15 * torch.rand((heads, state) if kind == "Mamba" else (heads,)),
        torch.randn(1, length, 1, state),
        torch.randn(1, length, 1, state),
        torch.randn(heads),
    ]


def _ours(*operands: Tensor, **options: Any) -> Any:
    return torch_ext.selective_scan(*operands[:5], D=operands[5], **options)


def _reference(kind: str) -> Callable[..., Tensor]:
    from transformers.models.mamba.modeling_mamba import mamba_selective_scan
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    def mamba(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
        arguments = (x.squeeze(3).mT, dt.mT, A, B.squeeze(2).mT, C.squeeze(2).mT, D)
        return mamba_selective_scan(*arguments, use_associative_scan=True).mT[..., None]

    def mamba2(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
        return mamba2_chunk_scan(x, dt, A, B, C, chunk_size=256, D=D)

    return mamba if kind == "Mamba" else mamba2


def _forward(kind: str, group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    operands = _operands(kind, length := _tokens(settings))
    peers = _peers(settings, _reference(kind), *operands)
    _assert_close(_ours(*operands), peers["eager"]())
    yield race(group, f"{length} tokens", partial(_ours, *operands), peers, operands[0].clone)


def _one_token(kind: str, group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    from transformers.models.mamba.modeling_mamba import mamba_selective_state_update
    from transformers.models.mamba2.modeling_mamba2 import mamba2_selective_state_update

    x, dt, A, B, C, D = operands = _operands(kind, 1)
    heads, width, states = _SIZES[kind]
    state = torch.randn(1, heads, width, states)
    ours = partial(_ours, *operands, initial=state, return_final=True)
    if kind == "Mamba":
        update = mamba_selective_state_update
        arguments = (state[:, :, 0].clone(), x[:, 0, :, 0], dt[:, 0], A, B[:, 0, 0], C[:, 0, 0], D)
    else:
        update = mamba2_selective_state_update
        dt, A = dt.mT.expand(1, heads, width), A[:, None, None].expand(heads, width, states)
        arguments = (state.clone(), x[:, 0], dt, A, B[:, 0], C[:, 0], D[:, None])
    peers = _peers(settings, lambda *arguments: update(*arguments), *arguments)
    _assert_close(ours()[0].flatten(), peers["eager"]().flatten())
    yield race(group, "batch 1", ours, peers, state.clone)


def _race_backward(
    kind: str,
    group: str,
    settings: Settings,
    ours: Callable[..., Tensor],
    theirs: Callable[..., Tensor],
    step_of: Callable[[Callable[..., Tensor], int], Callable[[], Tensor]],
) -> Result:
    """`step_of(function, tokens)` gives a call that returns a gradient."""
    length, shorter = _tokens(settings), _SHORTER if kind == "Mamba" else 1
    peers = {"eager": step_of(theirs, length // shorter)}
    _assert_close(step_of(ours, length // shorter)(), peers["eager"]())
    if not settings.quick:
        torch.compiler.reset()
        peers["compiled"] = step_of(torch.compile(theirs, dynamic=False), length)
    result = race(group, f"{length} tokens", our_step := step_of(ours, length), peers)
    scale = {"eager": shorter, "compiled": 1}
    least = min(scale[name] * peak_bytes(call) for name, call in peers.items())
    return dataclasses.replace(
        result,
        peers={name: scale[name] * seconds for name, seconds in result.peers.items()},
        note=f"peak memory {peak_bytes(our_step) / 2**20:.0f} MiB against {least / 2**20:.0f}",
    )


def _op_step(kind: str, function: Callable[..., Tensor], length: int) -> Callable[[], Tensor]:
    torch.manual_seed(length)
    operands = [operand.requires_grad_() for operand in _operands(kind, length)]
    grad = torch.randn_like(operands[0])
    return lambda: torch.autograd.grad(function(*operands), operands, grad)[1]


def _backward(kind: str, group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    yield _race_backward(kind, group, settings, _ours, _reference(kind), partial(_op_step, kind))


def _growth(kind: str, group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    length = _tokens(settings)
    short, long = (_op_step(kind, _ours, times * length) for times in (1, 10))
    result = race(group, f"forward and backward, {10 * length} tokens", long, {"short": short})
    yield dataclasses.replace(
        result,
        peers={"10 smaller calls": 10 * result.peers["short"]},
        note=f"peak memory {peak_bytes(short) >> 20}, then {peak_bytes(long) >> 20} MiB",
        rival=False,
    )


def _strong_decay(
    kind: str, group: str, settings: Settings, rng: random.Random
) -> Iterator[Result]:
    x, dt, A, *others = operands = _operands(kind, _tokens(settings))
    impulses = x * (torch.arange(x.shape[1]) % 64 == 0)[:, None, None]
    ours, usual = partial(_ours, impulses, dt, 8 * A, *others), partial(_ours, *operands)
    result = race(group, "states that fall through the subnormals", ours, {"usual decay": usual})
    yield dataclasses.replace(result, rival=False)


# ---- Whole models ----


def _models(kind: str) -> tuple[Any, Any]:
    """Kernelized, and unchanged."""
    from transformers import AutoModelForCausalLM, Mamba2Config, MambaConfig

    sizes = {"vocab_size": 50280 // 24, "hidden_size": 768, "num_hidden_layers": 1}
    mamba2 = Mamba2Config(num_heads=24, n_groups=1, **sizes)
    model = AutoModelForCausalLM.from_config(MambaConfig(**sizes) if kind == "Mamba" else mamba2)
    return torch_ext.transformers.kernelize(copy.deepcopy(model)), model


def _text(length: int) -> Tensor:
    return torch.randint(2000, (1, length), generator=torch.Generator().manual_seed(length))


@torch.no_grad()
def _prefill(kind: str, group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    def prefill(model: Any, text: Tensor) -> Tensor:
        return model(text, use_cache=True, logits_to_keep=1).logits

    ours, theirs = (model.eval() for model in _models(kind))
    peers = _peers(settings, prefill, theirs, text := _text(_tokens(settings)))
    _assert_close(prefill(ours, text), peers["eager"]())
    yield race(group, f"{text.shape[1]} tokens", partial(prefill, ours, text), peers)


@torch.no_grad()
def _decode(kind: str, group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    ours, theirs = (
        partial(model, _text(1), cache=model.eval()(_text(8), use_cache=True).cache)
        for model in _models(kind)
    )
    _assert_close(ours().logits, theirs().logits)
    # Mostly the weights' traffic and Python's overhead, so like is set beside like.
    our_calls = _peers(settings, ours)
    for name, call in _peers(settings, theirs).items():
        yield race(group, f"batch 1, {name}", our_calls[name], {name: call})


def _training(kind: str, group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    def step_of(model: Any, length: int) -> Callable[[], Tensor]:
        text, weights = _text(length), list(model.train().parameters())
        return lambda: torch.autograd.grad(model(text, labels=text, use_cache=False).loss, weights)[
            0
        ]

    yield _race_backward(kind, group, settings, *_models(kind), step_of)
