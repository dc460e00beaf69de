"""torch_ext.transformers.kernelize, on small models with random weights."""

import copy
import functools
import importlib.machinery
import pickle
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import torch_ext

ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 24}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 6}
MAMBA2 |= {"mamba_chunk_size": 8, **ATTENTION}
CONFIGS = {
    "mamba": {"state_size": 6},
    "falcon_mamba": {"state_size": 6},
    "mamba2": {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 6, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, **ATTENTION},
    "bamba": {"attn_layer_indices": [1], **MAMBA2},
    "falcon_h1": {"mamba_d_ssm": 32, "head_dim": 8, **MAMBA2},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 24,
        **MAMBA2,
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        **{"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 6},
        **{"chunk_size": 8, "head_dim": 8, **ATTENTION},
    },
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"],
        **{"n_mamba_heads": 4, "mamba_d_state": 6, "chunk_size": 8, **ATTENTION},
        "time_step_min": 1e-6,  # transformers leaves this limit out when it decodes.
    },
}
every_model = pytest.mark.parametrize("name", CONFIGS)
pure_models = pytest.mark.parametrize("name", ["mamba", "falcon_mamba", "mamba2"])
TOKENS = torch.randint(3, 50, (2, 19), generator=torch.Generator().manual_seed(0))
near = functools.partial(assert_close, rtol=1e-4, atol=1e-4)


def unchanged(name):
    config = transformers.AutoConfig.for_model(
        name, vocab_size=50, hidden_size=16, num_hidden_layers=2, **CONFIGS[name]
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # With the initial weights the state would hardly reach the logits.
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "A_log" not in key:
                parameter.normal_(float("norm" in key), 0.3)
    return model


def pair(name):
    model = unchanged(name)
    return model, torch_ext.transformers.kernelize(copy.deepcopy(model))


def scans_in(function):
    with torch.profiler.profile() as profile:
        function()
    return sum(event.name == "torch_ext::selective_scan" for event in profile.events())


def parameter_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {key: p.grad for key, p in model.named_parameters() if p.grad is not None}


@every_model
@torch.no_grad()
def test_logits_and_generated_tokens_match(name):
    theirs, ours = pair(name)
    mask = torch.ones_like(TOKENS)
    mask[1, :5] = 0
    options = {"attention_mask": mask, "max_new_tokens": 5, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected, got = theirs.generate(TOKENS, **options), ours.generate(TOKENS, **options)
    near(got.logits, expected.logits)
    assert torch.equal(got.sequences, expected.sequences)
    near(ours(TOKENS, use_cache=False).logits, theirs(TOKENS, use_cache=False).logits)
    assert scans_in(lambda: ours(TOKENS)) > 0
    assert scans_in(lambda: theirs(TOKENS)) == 0


@every_model
def test_gradients_match(name):
    expected, got = (
        parameter_gradients(model.train(), model(TOKENS, labels=TOKENS, use_cache=False).loss)
        for model in pair(name)
    )
    near(got, expected)


@every_model
@torch.no_grad()
def test_a_prompt_in_parts_matches_the_whole(name):
    theirs, ours = pair(name)
    cache, logits = transformers.DynamicCache(config=ours.config), []
    for part in torch.arange(19).split([2, 9, 1, 7]):
        output = ours(TOKENS[:, part], position_ids=part[None], cache=cache, use_cache=True)
        logits.append(output.logits)
    near(torch.cat(logits, 1), theirs(TOKENS).logits)


@pure_models
def test_gradients_through_a_cache_match_those_of_the_whole(name):
    theirs, ours = pair(name)
    cache = transformers.DynamicCache(config=ours.config)
    parts = [ours(part, cache=cache, use_cache=True).logits for part in TOKENS.split([2, 1, 16], 1)]
    near(
        parameter_gradients(ours, torch.cat(parts, 1).square().mean()),
        parameter_gradients(theirs, theirs(TOKENS, use_cache=False).logits.square().mean()),
    )


@pure_models
def test_training_under_autocast_on_fewer_tokens_than_taps(name):
    gradients = []
    for model in pair(name):
        with torch.autocast("cpu"):
            loss = model.train()(TOKENS[:, :2], labels=TOKENS[:, :2]).loss
        gradients.append(
            torch.cat([g.flatten() for g in parameter_gradients(model, loss).values()])
        )
    assert (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()


@pure_models
@torch.no_grad()
def test_speculated_tokens_can_be_taken_back(name):
    theirs, ours = pair(name)
    cache = transformers.DynamicCache(config=ours.config)
    ours(TOKENS[:, :6], cache=cache, use_cache=True)
    cache.activate_past_recording(recurrent_states_to_keep=4)
    ours(torch.cat([TOKENS[:, 6:10], TOKENS[:, :3]], 1), cache=cache, use_cache=True)
    cache.crop(-3)
    near(ours(TOKENS[:, 10:], cache=cache, use_cache=True).logits, theirs(TOKENS).logits[:, 10:])


@pure_models
@pytest.mark.parametrize("how", ["seq_idx", "cu_seqlens", "checkpointing"])
def test_packed_documents_train_as_they_do_alone(name, how):
    theirs, ours = (model.train() for model in pair(name))
    lengths = [7, 1, 2, 9]
    packing = {"seq_idx": torch.arange(4).repeat_interleave(torch.tensor(lengths))[None]}
    if how == "cu_seqlens":
        packing = {"cu_seqlens": torch.tensor([0, 7, 8, 10, 19])}
    if how == "checkpointing":
        ours.gradient_checkpointing_enable()
    expected = torch.cat([theirs(part).logits for part in TOKENS[:1].split(lengths, 1)], 1)
    got = ours(TOKENS[:1], **packing).logits
    ours(TOKENS[:, :3])  # A later call must not change what the backward pass recomputes.
    near(got, expected)
    near(
        parameter_gradients(ours, got.square().mean()),
        parameter_gradients(theirs, expected.square().mean()),
    )


@pytest.mark.parametrize("name", ["jamba", "bamba"])
@torch.no_grad()
def test_a_hybrid_keeps_packed_documents_apart(name):
    theirs, ours = pair(name)
    seq_idx = (torch.arange(19) >= 8).int()[None]
    positions = torch.arange(19) - 8 * seq_idx
    got = ours(TOKENS[:1], seq_idx=seq_idx, position_ids=positions, use_cache=False).logits
    near(got[:, 8:], theirs(TOKENS[:1, 8:]).logits)


@pure_models
@torch.no_grad()
def test_the_cache_continues_the_last_packed_document(name):
    theirs, ours = pair(name)
    seq_idx = (torch.arange(10) >= 9).int()[None]
    cache = ours(TOKENS[:, :10], seq_idx=seq_idx, use_cache=True).cache
    near(ours(TOKENS[:, 10:], cache=cache).logits, theirs(TOKENS[:, 9:]).logits[:, 1:])


def test_packing_that_does_not_fit_raises():
    model = pair("mamba")[1]
    with pytest.raises(
        ValueError, match=r"seq_idx has shape \[2, 5\], but the input has \[2, 19\]"
    ):
        model(TOKENS, seq_idx=torch.zeros(2, 5))
    with pytest.raises(ValueError, match="one packed row, but the batch has 2; pass seq_idx"):
        model(TOKENS, cu_seqlens=torch.tensor([0, 19, 38]))


@pure_models
@torch.no_grad()
def test_bfloat16_is_as_close_as_before(name):
    theirs, ours = pair(name)
    exact = theirs(TOKENS).logits
    errors = [(model.bfloat16()(TOKENS).logits - exact).norm() for model in (theirs, ours)]
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba", "mamba2"])
def test_a_kernelized_model_compiles_whole(name):
    theirs, ours = pair(name)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    near(compiled(TOKENS, use_cache=False).logits, theirs(TOKENS).logits)
    assert scans_in(lambda: compiled(TOKENS, use_cache=False)) == 2


def test_it_may_be_repeated_copied_and_pickled():
    model = pair("mamba")[1]
    assert torch_ext.transformers.kernelize(model) is model
    assert len(model._forward_pre_hooks) == 1
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert scans_in(lambda duplicate=duplicate: duplicate(TOKENS)) == 2


def test_it_says_if_there_is_nothing_to_replace():
    with pytest.warns(UserWarning, match="Linear is unchanged: it has no Mamba or Mamba-2 layer"):
        torch_ext.transformers.kernelize(torch.nn.Linear(2, 2))


def test_mamba_ssm_keeps_its_layers_on_a_gpu(monkeypatch):
    on_cpu, on_gpu = unchanged("mamba2"), unchanged("mamba2")
    installed = types.ModuleType("mamba_ssm")
    installed.__spec__ = importlib.machinery.ModuleSpec("mamba_ssm", None)
    monkeypatch.setitem(sys.modules, "mamba_ssm", installed)
    assert scans_in(lambda: torch_ext.transformers.kernelize(on_cpu)(TOKENS)) == 2
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="mamba_ssm serves them"):
        patch.setattr(torch.nn.Parameter, "is_cuda", True)
        torch_ext.transformers.kernelize(on_gpu)
    assert scans_in(lambda: on_gpu(TOKENS)) == 0


def test_the_example(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "transformers_model.py"))
    example["main"](["--layers", "1", "--tokens", "16", "--hidden-size", "32"])
    assert capsys.readouterr().out.count("times as fast") == 6
