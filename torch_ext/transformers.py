"""Runs the Mamba layers of `transformers` models on `torch_ext.selective_scan`.

`transformers` marks some functions of those layers as replaceable, model by model, through the
`kernels` package. Each class below stands in for one of them, and has its signature.
"""

import importlib.util
import itertools
import warnings
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_ext._extension import require
from torch_ext.ops.selective_scan import selective_scan

try:
    import kernels
    from transformers import PreTrainedModel
    from transformers.activations import ACT2FN
except ImportError as error:
    raise ImportError(
        f"torch_ext.transformers needs the package {error.name}: "
        "pip install --upgrade 'transformers[kernels]'"
    ) from error

__all__ = ["kernelize"]

Model = TypeVar("Model", bound=nn.Module)


def kernelize(model: Model) -> Model:
    """Switches the Mamba and Mamba-2 layers of `model` to our kernels, in place, and returns it.

    No other model changes. Layers on a GPU are left as they are if `mamba_ssm` is installed. Warns
    if there is nothing to replace.
    """
    require("selective_scan", "kernelize")
    if not isinstance(model, nn.Module):
        raise TypeError(f"kernelize: model must be a torch.nn.Module, not {type(model).__name__}")
    mixers = [module for module in model.modules() if _hooks_of(module).keys() & _SCANS]
    ours = [mixer for mixer in mixers if not _has_mamba_ssm(mixer)]
    if not ours:
        cause = (
            "its layers are on a GPU, where mamba_ssm serves them"
            if mixers
            else "it has no Mamba or Mamba-2 layer that transformers marks as replaceable. If it "
            "should have, run: pip install --upgrade 'transformers[kernels]'"
        )
        warnings.warn(f"kernelize: {type(model).__name__} is unchanged: {cause}", stacklevel=2)
        return model

    hooks = [named for mixer in ours for named in _hooks_of(mixer).items()]
    for name, hook in hooks:
        if name in _FUSED:
            hook.forward = MethodType(_decline, hook)
    # Given the whole model, `kernels` would also undo whatever else had been replaced in it.
    replaced = nn.ModuleList(hook for name, hook in hooks if name in _LAYERS)
    # The device only picks an entry of this mapping. The layers serve every device.
    mapping: Any = {name: {"cpu": _Repository(name)} for name in _LAYERS}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        mode = kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE
        kernels.kernelize(replaced, mode=mode, device="cpu", use_fallback=False)
    _pass_packing_down(model, [mixer for mixer in ours if "mamba_scan_forward" in _hooks_of(mixer)])
    return model


def _hooks_of(module: nn.Module) -> dict[str, nn.Module]:
    """The module's own copies of its replaceable functions, by name."""
    return {hook.kernel_layer_name: hook for hook in vars(module).get("_kernel_funcs", {}).values()}


def _has_mamba_ssm(mixer: nn.Module) -> bool:
    is_on_gpu = any(parameter.is_cuda for parameter in mixer.parameters())
    return is_on_gpu and importlib.util.find_spec("mamba_ssm") is not None


# ---- Packed sequences ----

_PACKING = ("seq_idx", "cu_seqlens")


def _document_starts(options: dict[str, Any], x: Tensor) -> Tensor | None:
    """A bool [batch or 1, steps]: where a document follows another. `x` is [batch, steps, ...]."""
    if (seq_idx := options.get("seq_idx")) is not None:
        if seq_idx.shape not in (x.shape[:2], (1, x.shape[1])):
            raise ValueError(
                f"seq_idx has shape {list(seq_idx.shape)}, but the input has {list(x.shape[:2])}"
            )
        return seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)
    if (cu_seqlens := options.get("cu_seqlens")) is None:
        return None
    if x.shape[0] != 1:
        raise ValueError(
            f"cu_seqlens describes one packed row, but the batch has {x.shape[0]}; pass seq_idx"
        )
    return torch.isin(torch.arange(x.shape[1], device=x.device), cu_seqlens[1:])[None]


def _pass_packing_down(model: nn.Module, mixers: list[nn.Module]) -> None:
    """Models of the first Mamba drop their keywords on the way to a mixer, but pass on the mask.

    So the mask carries them, which also holds when gradient checkpointing runs a layer again.
    """
    for module in model.modules():
        model_type = module.config.model_type if isinstance(module, PreTrainedModel) else None
        if module in mixers:
            hook = _take_packing_from_mask
        elif any(child in mixers for child in module.children()) or (
            model_type in ("mamba", "falcon_mamba")
        ):
            hook = _put_packing_on_mask
        else:
            continue
        if not vars(module).get("_torch_ext_packs"):
            vars(module)["_torch_ext_packs"] = True
            module.register_forward_pre_hook(hook, with_kwargs=True)


def _put_packing_on_mask(module: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
    packing = {name: options[name] for name in _PACKING if options.get(name) is not None}
    if not packing:
        return None
    mask = options.get("attention_mask")
    if mask is None:
        tokens = (*arguments, *map(options.get, ("input_ids", "inputs_embeds", "hidden_states")))
        first = next(tensor for tensor in tokens if tensor is not None)
        mask = torch.ones(first.shape[:2], dtype=torch.bool, device=first.device)
    carrier: Any = mask.clone()
    carrier.packing = packing
    return arguments, options | {"attention_mask": carrier}


def _take_packing_from_mask(module: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
    return arguments, options | getattr(options.get("attention_mask"), "packing", {})


# ---- The replacements ----


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _scan(
    mixer: Any, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, cache: Any, options: dict[str, Any]
) -> Tensor:
    """Scans from the state in `cache`, and leaves the new one there."""
    A, reset = -_widened(mixer.A_log).exp(), _document_starts(options, x)
    if cache is None:
        return selective_scan(x, dt, A, B, C, D=mixer.D, reset=reset)

    # The cache has no axis for Mamba's width of 1, and writes over the state that it holds.
    cached_shape = (x.shape[0], *A.shape) if A.dim() == 2 else (x.shape[0], *x.shape[2:], -1)
    state = cache.get_recurrent_state(mixer.layer_idx, state_idx=0)
    if state is not None:
        state = state.unflatten(1, (-1, 1)) if A.dim() == 2 else state
        state = state.clone() if torch.is_grad_enabled() else state

    # Speculative decoding may take back the last few tokens, so it wants the state before each.
    length = x.shape[1]
    kept = cache.get_recurrent_states_to_keep(mixer.layer_idx)
    outputs, states = [], []
    for begin, end in itertools.pairwise([0, *range(max(length - kept, 1), length), length]):
        xs, dts, Bs, Cs = (tensor[:, begin:end] if kept else tensor for tensor in (x, dt, B, C))
        resets = None if reset is None else reset[:, begin:end]
        y, state = selective_scan(
            xs, dts, A, Bs, Cs, D=mixer.D, initial=state, reset=resets, return_final=True
        )
        outputs.append(y)
        states.append(state.view(cached_shape))
    cache.update_recurrent_state(states if kept else states[0], mixer.layer_idx)
    return torch.cat(outputs, 1) if kept else outputs[0]


class _Convolve(torch.autograd.Function):
    """The last `length` steps of a causal depthwise convolution of [batch, steps, channels].

    Adding shifted copies keeps the channels adjacent, as the projections on both sides want them.
    That is many times as fast as `conv1d` and the two transposes that it needs.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor, taps: Tensor, bias: Tensor | None, length: int, documents: Tensor | None
    ) -> Tensor:
        new = x[:, -length:]
        y = new * taps[-1] if bias is None else torch.addcmul(bias, new, taps[-1])
        for back in range(1, min(len(taps), x.shape[1])):
            count = min(length, x.shape[1] - back)
            earlier = _within_documents(x[:, -back - count : -back], documents, back)
            y[:, -count:].addcmul_(earlier, taps[-1 - back])
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, taps, _, _, documents = inputs
        ctx.save_for_backward(x, taps, documents)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        """Autograd's own would pad and copy a whole tensor several times for each tap."""
        x, taps, documents = ctx.saved_tensors
        if grad.shape[1] < x.shape[1]:
            grad = F.pad(grad, (0, 0, x.shape[1] - grad.shape[1], 0))
        grad_x, grad_taps = grad * taps[-1], [(grad * x).sum((0, 1))]
        for back in range(1, len(taps)):
            later = _within_documents(grad[:, back:], documents, back)
            grad_x[:, :-back].addcmul_(later, taps[-1 - back])
            grad_taps.insert(0, (later * x[:, :-back]).sum((0, 1)))
        grad_bias = grad.sum((0, 1)) if ctx.needs_input_grad[2] else None
        return grad_x, torch.stack(grad_taps), grad_bias, None, None


def _within_documents(terms: Tensor, documents: Tensor | None, back: int) -> Tensor:
    """Takes a term for each of the last steps, and zeroes it if a document starts within `back`."""
    if documents is None:
        return terms
    is_same = documents[:, back:] == documents[:, :-back]
    return torch.where(is_same[:, is_same.shape[1] - terms.shape[1] :, None], terms, 0)


class _MambaScan(nn.Module):
    can_torch_compile = True

    def forward(
        self,
        module: Any,
        hidden_states: Tensor,  # [batch, channels, steps], as are time_step and gate
        time_step: Tensor,
        B: Tensor,
        C: Tensor,
        gate: Tensor,
        cache: Any,
        **kwargs: Any,
    ) -> Tensor:
        if module.dt_proj.bias is not None:
            time_step = time_step + _widened(module.dt_proj.bias)[:, None]
        x, dt = hidden_states.mT[..., None], F.softplus(time_step).mT
        y = _scan(module, x, dt, B[:, :, None], C[:, :, None], cache, kwargs)
        return (y.squeeze(3) * F.silu(gate.mT)).mT


class _Mamba2Scan(nn.Module):
    can_torch_compile = True

    def forward(
        self,
        module: Any,
        hidden_states: Tensor,  # [batch, steps, channels]
        B: Tensor,
        C: Tensor,
        dt: Tensor,
        cache: Any,
        **kwargs: Any,
    ) -> Tensor:
        x = hidden_states.unflatten(2, (module.num_heads, module.head_dim))
        dt = F.softplus(dt + _widened(module.dt_bias)).clamp(*module.time_step_limit)
        B, C = B.unflatten(2, (module.n_groups, -1)), C.unflatten(2, (module.n_groups, -1))
        return _scan(module, x, dt, B, C, cache, kwargs).flatten(2)


class _Convolution(nn.Module):
    can_torch_compile = True

    def forward(
        self,
        conv1d: nn.Conv1d,
        hidden_states: Tensor,  # [batch, channels, steps]
        cache: Any,
        layer_idx: int,
        activation: str | None = None,
        state_idx: int = 0,
        **kwargs: Any,
    ) -> Tensor:
        x, length, size = hidden_states, hidden_states.shape[2], conv1d.kernel_size[0]
        if cache is not None:  # It puts the steps that it holds in front.
            x = cache.update_conv_state(x, layer_idx, state_idx=state_idx, conv_kernel_size=size)
        documents = None
        if (starts := _document_starts(kwargs, hidden_states.mT)) is not None:
            documents = F.pad(starts.cumsum(1), (x.shape[2] - length, 0))
            if cache is not None and not cache.is_recording_past(layer_idx):
                is_over = documents[:, None, -size:] != documents[:, None, -1:]
                cache.get_conv_state(layer_idx, state_idx=state_idx).masked_fill_(is_over, 0)
        taps = _widened(conv1d.weight).squeeze(1).t().contiguous()
        convolve = _Convolve.apply if torch.is_grad_enabled() else _Convolve.forward
        y = convolve(_widened(x.mT), taps, conv1d.bias, length, documents)
        return (y if activation is None else ACT2FN[activation](y)).to(hidden_states.dtype).mT


def _decline(hook: nn.Module, *arguments: Any, **options: Any) -> None:
    """A mixer in training first offers a whole layer to a fused kernel, and goes on if given None.

    transformers' own stand-in also warns that the layer will be slow, and refuses packed sequences.
    """


_SCANS = {"mamba_scan_forward": _MambaScan, "mamba2_scan_forward": _Mamba2Scan}
_LAYERS = {**_SCANS, "causal_conv1d_forward": _Convolution}
_FUSED = ("mamba_inner_fn", "mamba_split_conv1d_scan_combined")


@dataclass(frozen=True)
class _Repository:
    """What `kernels` loads a layer from."""

    layer_name: str

    def load(self) -> type[nn.Module]:
        return _LAYERS[self.layer_name]
