"""Jobs written for Gloo run unchanged."""

import copy
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from ranks import assert_same_bits, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

import torch_ext.distributed
from torch_ext._compat.collectives import reduce_scatter_single
from torch_ext.distributed.launch import join, run_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_fsdp2.py"


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 33), nn.Tanh(), nn.Linear(33, 7))


def batch_of(rank):
    return torch.randn(4, 10, generator=torch.Generator().manual_seed(rank))


def mean_gradients(size):
    """What one process gets from all the ranks' batches."""
    model = new_model()
    model(torch.cat([batch_of(rank) for rank in range(size)])).square().mean().backward()
    return [p.grad for p in model.parameters()]


def sharded(mesh, prepare=lambda module: None, per_layer=True, **options):
    model = new_model()
    for module in (model[0], model[2], model) if per_layer else (model,):
        prepare(fully_shard(module, mesh=mesh, **options))
    return model


def gradients(model):
    model(batch_of(dist.get_rank())).float().square().mean().backward()
    grads = [p.grad for p in model.parameters()]
    return [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]


@on_ranks(3, "1x2x2")
def test_ddp(size):
    model = DistributedDataParallel(new_model(), find_unused_parameters=True, bucket_cap_mb=0.001)
    for _ in range(3):
        model.zero_grad()
        torch.testing.assert_close(gradients(model), mean_gradients(size))


@on_ranks(2)
def test_ddp_with_sparse_gradients_uneven_inputs_and_a_hook(rank):
    embedding = DistributedDataParallel(nn.Embedding(5, 2, sparse=True))
    embedding(torch.tensor([rank])).sum().backward()
    assert embedding.module.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0, 0, 0]

    model = DistributedDataParallel(new_model())
    with model.join():
        for _ in range(1 + 2 * rank):
            gradients(model)

    model = DistributedDataParallel(new_model())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for _ in range(4):
        own = gradients(model)[0]
    both = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(both, own)
    assert_same_bits(*both)


def test_powersgd_with_a_bucket_per_layer_keeps_the_replicas_equal_on_every_run():
    def main():
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(8)))
        model = DistributedDataParallel(layers, bucket_cap_mb=0.001)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(1 + dist.get_rank())
        for _ in range(20):
            optimizer.zero_grad()
            (model(torch.randn(4, 32)) - 1).square().mean().backward()
            optimizer.step()
        return nn.utils.parameters_to_vector(model.parameters()).tolist()

    first, *others = [replica for _ in range(2) for replica in run_ranks(2, main)]
    assert others == [first] * 3


@on_ranks(3)
def test_fsdp2(size):
    mesh = init_device_mesh("cpu", (size,))
    expected = mean_gradients(size)
    plain = gradients(sharded(mesh))
    torch.testing.assert_close(plain, expected)

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    mixed = gradients(sharded(mesh, mp_policy=policy))
    torch.testing.assert_close(mixed, expected, rtol=0.05, atol=0.003)

    halved = gradients(sharded(mesh, lambda m: m.set_gradient_divide_factor(2.0 * size)))
    torch.testing.assert_close(halved, [grad / 2 for grad in expected])


@on_ranks(4, "1x2x2")
def test_fsdp2_with_hybrid_sharding(size):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    torch.testing.assert_close(gradients(sharded(mesh)), mean_gradients(size))


@on_ranks(3)
def test_fsdp2_takes_shared_buffers_and_the_fixed_order(size):
    mesh = init_device_mesh("cpu", (size,))
    gloo = dist.DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu")
    expected = gradients(sharded(mesh))

    def from_group(module):
        module.set_allocate_memory_from_process_group_for_comm(True)

    def custom(group=None):
        reducer = torch_ext.distributed.FixedOrderReduceScatter(group)
        return lambda module: module.set_custom_reduce_scatter(reducer)

    for model in (
        sharded(mesh, from_group),
        sharded(mesh, custom(mesh.get_group())),
        sharded(gloo, custom()),
        sharded(gloo, custom(), per_layer=False),
    ):
        for actual, wanted in zip(gradients(model), expected, strict=True):
            assert_same_bits(actual, wanted)
    assert "torch_ext_tensors" in Path("/proc/self/maps").read_text()


@on_ranks(4)
def test_dtensor_on_a_mesh(rank):
    mesh = init_device_mesh("cpu", (2, 2))
    a, b = torch.arange(30.0).view(5, 6), torch.arange(42.0).view(6, 7)
    product = distribute_tensor(a, mesh, [Shard(0), Shard(1)]) @ distribute_tensor(
        b, mesh, [Replicate(), Shard(0)]
    )
    assert product.placements == (Shard(0), Partial())
    for placements in ([Shard(1), Shard(0)], [Replicate(), Replicate()], [Shard(0), Shard(1)]):
        assert torch.equal(product.redistribute(mesh, placements).full_tensor(), a @ b)


@on_ranks(2)
def test_blocking_calls_under_a_dispatch_mode_and_as_graph_inputs(size):
    x = torch.ones(2)
    with CommDebugMode() as mode:
        dist.all_reduce(x)
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True)
        functional.wait_tensor(x)
    assert mode.get_total_counts() == 1 and x.tolist() == [size**3] * 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@on_ranks(2, timeout=400, environment={"TORCHINDUCTOR_COMPILE_THREADS": "1"})
def test_functional_collectives_under_torch_compile(rank):
    def step(x):
        part = functional.reduce_scatter_tensor(x, "avg", 0, dist.group.WORLD)
        whole = functional.all_gather_tensor(part, 0, dist.group.WORLD)
        return functional.all_reduce(whole, "sum", dist.group.WORLD)

    x = torch.arange(6.0) + rank
    assert torch.equal(torch.compile(step, fullgraph=True)(x), 2 * torch.arange(6.0) + 1)


@on_ranks(3)
def test_a_checkpoint_saved_by_three_ranks_loads_on_two(rank, size, tmp_path):
    saved = sharded(init_device_mesh("cpu", (size,)))
    checkpoint.save(saved.state_dict(), checkpoint_id=tmp_path / "now")
    checkpoint.async_save(saved.state_dict(), checkpoint_id=tmp_path / "later").result()
    pair = dist.new_group([0, 1])
    for name in ("now", "later") if rank < 2 else ():
        state = copy.deepcopy(sharded(dist.DeviceMesh.from_group(pair, "cpu")).state_dict())
        for value in state.values():
            value.zero_()
        checkpoint.load(state, checkpoint_id=tmp_path / name, process_group=pair)
        for key, value in new_model().state_dict().items():
            assert torch.equal(state[key].full_tensor(), value)


def test_debug_level_detail():
    def main():
        dist.set_debug_level_from_env()
        join("torch_ext")
        assert "Wrapper" in type(dist.group.WORLD._get_backend(torch.device("cpu"))).__name__
        torch.testing.assert_close(
            gradients(DistributedDataParallel(new_model())), mean_gradients(2)
        )
        output = torch.empty(2)
        reduce_scatter_single(output, torch_ext.distributed.empty(4).fill_(1))
        dist.barrier()
        return output.tolist()

    environment = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    assert run_ranks(2, main, backend=None, environment=environment) == [[2, 2]] * 2


@on_ranks(2)
def test_the_profiler_shows_the_collectives():
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(4))
        reduce_scatter_single(torch.empty(2), torch.ones(4), async_op=True).wait()
    names = {event.name for event in profile.events()}
    assert {"torch_ext:all_reduce", "torch_ext:reduce_scatter"} <= names


@on_ranks(2)
def test_dataloader_workers_and_other_forked_children(size):
    shared = torch_ext.distributed.empty(6).copy_(torch.arange(6.0))
    loader = torch.utils.data.DataLoader(shared, batch_size=2, num_workers=1)
    for _ in range(2):
        for index, batch in enumerate(loader):
            dist.all_reduce(batch)
            assert batch.tolist() == [size * 2 * index, size * (2 * index + 1)]
    del loader

    if (child := os.fork()) == 0:
        try:
            with pytest.raises(dist.DistBackendError, match="a forked child cannot use"):
                dist.barrier()
            del shared
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    dist.all_reduce(shared)
    assert shared.tolist() == [size * i for i in range(6)]


def test_the_example_under_torchrun_learns_as_it_does_on_gloo():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost"]
    options = ["--steps=20", "--width=64", "--layers=2", "--batch=8"]
    done = subprocess.run(
        [*torchrun, *local, EXAMPLE, *options],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    ours = re.findall(r"loss (\S+)", done.stdout)
    assert float(ours[-1]) < float(ours[0]) - 0.5

    # Not under torchrun, where a Gloo job of torch 2.16 fails now and then on a busy machine.
    def on_gloo():
        example = runpy.run_path(str(EXAMPLE))
        mesh = init_device_mesh("cpu", (2,))
        trainer = example["Trainer"](mesh, example["make_parser"]().parse_args(options))
        return [f"{trainer.step():.9g}" for _ in range(20)]

    # Two ranks have only one order in which to add.
    losses = run_ranks(2, on_gloo, backend="gloo")[0]
    assert ours == [losses[step - 1] for step in (1, 10, 20)]
