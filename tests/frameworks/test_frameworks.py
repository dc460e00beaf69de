"""Whole jobs give what they give on Gloo. With two ranks a sum has one order, so even the bits."""

import os
import socket

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

from bench import steps
from bench.harness import Settings
from torch_ext.distributed.launch import join, run_ranks

pytestmark = pytest.mark.slow


def on_both_backends(job, *arguments):
    """Runs `job(backend, *arguments)` on two ranks, as torchrun would, and returns our results."""

    def main(backend):
        os.environ["LOCAL_RANK"] = os.environ["RANK"]
        torch.manual_seed(0)
        result = job(backend, *arguments)
        assert dist.get_backend() == backend
        return result

    results = []
    for backend in ("torch_ext", "gloo"):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        threads = {"LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        results.append(run_ranks(2, main, backend, backend=None, environment=address | threads))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return results[0]


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

    def training_step(self, x):
        loss = (self.net(x) - x[:, :1]).square().mean()
        self.log("loss", loss, sync_dist=True, on_step=True, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_lightning_trains_logs_and_saves(tmp_path):
    def job(backend):
        model, data = Regression(), DataLoader(torch.randn(32, 8), batch_size=4)
        before = weights_of(model)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=DDPStrategy(process_group_backend=backend),
            max_epochs=2,
            logger=False,
            enable_progress_bar=False,
            default_root_dir=tmp_path / backend,
        )
        trainer.fit(model, data)
        assert not torch.equal(weights_of(model), before)
        return weights_of(model), trainer.callback_metrics["loss_epoch"]

    torch.testing.assert_close(*on_both_backends(job), rtol=0, atol=0)
    assert len(list(tmp_path.glob("torch_ext/**/*.ckpt"))) == 1


def tiny_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.3, **sizes)
    return LlamaForCausalLM(config)


def test_the_hugging_face_trainer_trains_and_evaluates(tmp_path):
    def job(backend):
        join(backend)
        model = tiny_llama()
        data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (18, 8))]
        options = {"use_cpu": True, "max_steps": 4, "learning_rate": 0.01, "disable_tqdm": True}
        arguments = TrainingArguments(tmp_path / backend, per_device_train_batch_size=2, **options)
        trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        before = trainer.train().training_loss
        after = trainer.evaluate()["eval_loss"]
        assert arguments.world_size == 2 and after < before
        return weights_of(model), after

    torch.testing.assert_close(*on_both_backends(job), rtol=0, atol=0)


def test_the_benchmark_of_whole_steps_runs():
    settings = Settings(seed=0, quick=True, tiny=True)
    assert len(list(steps.run(settings))) == 2
    assert settings.failures == []


# From here on this process has run a backward pass, so it cannot fork ranks that run one.
def test_a_pipeline_gives_the_gradients_of_one_process():
    torch.manual_seed(0)
    halves = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)]
    x, target = torch.randn(2, 16, 8)

    def job(backend):
        join(backend)
        rank = dist.get_rank()
        stage = PipelineStage(halves[rank], rank, 2, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
        for _ in range(3):
            halves[rank].zero_grad()
            schedule.step(target=target) if rank else schedule.step(x)
        return [parameter.grad for parameter in halves[rank].parameters()]

    gradients = on_both_backends(job)
    nn.functional.mse_loss(halves[1](halves[0](x)), target).backward()
    torch.testing.assert_close(gradients, [[p.grad for p in half.parameters()] for half in halves])


def test_tensor_parallel_generation_gives_the_tokens_of_one_process(tmp_path):
    (whole := tiny_llama()).save_pretrained(tmp_path)
    prompts = torch.randint(3, 64, (2, 5))

    def generate(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        result = model.generate(prompts, max_new_tokens=8, do_sample=False, **options)
        return result.sequences, torch.stack(result.logits)

    def job(backend):
        join(backend)
        config = DistributedConfig(tp_size=2)
        model = LlamaForCausalLM.from_pretrained(tmp_path, distributed_config=config)
        weight = model.model.layers[0].mlp.up_proj.weight
        assert getattr(weight, "to_local", lambda: weight)().shape == (32, 32), "half of the rows"
        return generate(model)

    for result in on_both_backends(job):
        torch.testing.assert_close(result, generate(whole), rtol=1e-4, atol=1e-4)
