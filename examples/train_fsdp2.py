"""Trains a small transformer with FSDP2 on the CPU, to continue arithmetic sequences.

torchrun --standalone --nproc-per-node 2 examples/train_fsdp2.py --backend torch_ext

Nothing here imports torch_ext: the backend's name is the only change from a Gloo job.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

VOCABULARY = 128


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(length, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.size(1)
        x = self.tokens(tokens) + self.positions(torch.arange(length))
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x.flatten(0, 1))


class Trainer:
    def __init__(self, mesh: DeviceMesh, options: argparse.Namespace) -> None:
        torch.manual_seed(0)
        self.model = Transformer(options.width, options.layers, options.length)
        for module in (*self.model.blocks, self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3, fused=True)
        self.data = torch.Generator().manual_seed(dist.get_rank())
        self.batch, self.length = options.batch, options.length

    def step(self) -> float:
        """Returns this rank's loss."""
        start = torch.randint(VOCABULARY, (self.batch, 1), generator=self.data)
        tokens = (start + 3 * torch.arange(self.length + 1)) % VOCABULARY
        logits = self.model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="torch_ext", help="torch_ext (default) or gloo")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=1, help="sequences per rank and step")
    parser.add_argument("--length", type=int, default=16)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    return parser


def main() -> None:
    options = make_parser().parse_args()
    dist.init_process_group(options.backend)
    trainer = Trainer(init_device_mesh("cpu", (dist.get_world_size(),)), options)
    seconds = []
    for step in range(1, options.steps + 1):
        start = time.perf_counter()
        loss = trainer.step()
        seconds.append(time.perf_counter() - start)
        if dist.get_rank() == 0 and (step in (1, options.steps) or step % 10 == 0):
            print(f"step {step}: loss {loss:.9g}")
    if dist.get_rank() == 0 and seconds:
        print(f"{options.backend}: {statistics.median(seconds) * 1e3:.1f} ms per step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
