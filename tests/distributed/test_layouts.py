"""Strides, aliasing and shared tensors change where elements lie, and never what they are."""

import ctypes
import itertools
import os
import random
import resource

import pytest
import torch
import torch.distributed as dist
from ranks import assert_same_bits, contributions, on_ranks, reference

import torch_ext.distributed
from torch_ext._compat.collectives import all_gather_single, reduce_scatter_single
from torch_ext.distributed.launch import join, run_ranks

SENTINEL = 77


def scattered(values, seed):
    """The values in a view with shuffled dimensions and gaps, and a check of those gaps."""
    draw = random.Random(seed)
    order = draw.sample(range(values.dim()), values.dim())
    steps = [draw.choice((1, 1, 2)) for _ in order]
    shape = [values.size(d) * step + 1 for d, step in zip(order, steps, strict=True)]
    base = torch.full(shape, SENTINEL, dtype=values.dtype)
    view = base[tuple(slice(1, None, step) for step in steps)]
    view = view.permute([order.index(d) for d in range(values.dim())]).copy_(values)

    def gaps_untouched():
        view.fill_(SENTINEL)
        return bool((base == SENTINEL).all())

    return view, gaps_untouched


@on_ranks(1, 2, 3, "1x2x2")
def test_each_rank_may_have_its_own_strides(rank, size):
    shapes = [(1,), (7,), (5, 3), (2, 3, 4, 5), (301, 257)]
    dtypes = [torch.int8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
    for case, (shape, dtype) in enumerate(itertools.product(shapes, dtypes)):
        inputs = contributions(size, (size, *shape), dtype, case)
        expected = reference(inputs)
        seeds = itertools.count(1000 * case + 10 * rank)

        x, _ = scattered(inputs[rank], next(seeds))
        output, output_intact = scattered(torch.zeros(shape, dtype=dtype), next(seeds))
        reduce_scatter_single(output, x)
        assert_same_bits(output, expected[rank], case)

        gathered, gathered_intact = scattered(torch.zeros_like(expected), next(seeds))
        all_gather_single(gathered, output)
        assert_same_bits(gathered, expected, case)

        x, x_intact = scattered(inputs[rank], next(seeds))
        dist.all_reduce(x)
        assert_same_bits(x, expected, case)
        x.copy_(inputs[rank])
        dist.broadcast(x, size - 1)
        assert_same_bits(x, inputs[-1], case)
        assert output_intact() and gathered_intact() and x_intact()


@on_ranks(2)
def test_contiguous_beside_transposed_channels_last_and_expanded(rank, size):
    inputs = contributions(size, (4, 6, 50, 70))
    transposed = inputs[1].mT.contiguous().mT
    for other in (transposed, inputs[1].contiguous(memory_format=torch.channels_last)):
        x = other if rank else inputs[0].clone()
        dist.all_reduce(x)
        assert_same_bits(x, reference(inputs))

    output = torch.empty(5)
    reduce_scatter_single(output, torch.tensor(1.0 + rank).expand(10))
    assert output.tolist() == [3] * 5
    dist.broadcast(output if rank else torch.tensor(7.0).expand(5), 0)
    assert rank == 0 or output.tolist() == [7] * 5


@on_ranks(2, 3, "1x2x2")
def test_the_output_may_lie_anywhere_in_the_input(rank, size):
    count = 100_000
    inputs = contributions(size, size * count)
    expected = reference(inputs)
    own = slice(rank * count, (rank + 1) * count)
    for allocate in (torch.empty, torch_ext.distributed.empty):
        for start in (rank * count, 0, 13, (size - 1) * count):
            x = allocate(size * count).copy_(inputs[rank])
            part = x[start : start + count]
            reduce_scatter_single(part, x)
            assert_same_bits(part, expected[own], start)
            all_gather_single(x, part)
            assert_same_bits(x, expected, start)


def kibibytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


@on_ranks(2)
def test_memory_is_bounded_whatever_the_message(size):
    x = torch.ones(4096, 4096)
    output = torch.ones(2048, 4096)
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = kibibytes("VmHWM")
    for view in (x, x.t()):
        reduce_scatter_single(output, view)
        all_gather_single(view, output)
        dist.all_reduce(view)
    assert kibibytes("VmHWM") - before < 16 << 10

    with open("/proc/self/maps") as maps:
        (line,) = (line for line in maps if "torch_ext_staging" in line)
    start, end = (int(address, 16) for address in line.split()[0].split("-"))
    assert end - start <= size * (16 << 20)


def heap_file():
    links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    (path,) = (p for p in links if os.path.exists(p) and "torch_ext_tensors" in os.readlink(p))
    return os.stat(path)


@on_ranks(2)
def test_shared_memory_is_this_users_alone():
    assert heap_file().st_mode & 0o077 == 0


@on_ranks(1, 2, 3, "1x2x2")
def test_shared_tensors_give_the_same_bits(rank, size):
    unrelated = torch_ext.distributed.empty(1 + 5000 * rank)  # Ranks' offsets then differ.
    for count, dtype in itertools.product((0, 3, 300_001), (torch.float32, torch.bfloat16)):
        inputs = contributions(size, (size, count), dtype)
        expected = reference(inputs, "AVG")
        for everyone in (True, False):
            allocate = torch_ext.distributed.empty if everyone or rank else torch.empty
            x = allocate(size + 1, count, dtype=dtype)[1:].copy_(inputs[rank])
            output = allocate(count, dtype=dtype)
            reduce_scatter_single(output, x, dist.ReduceOp.AVG)
            x.zero_()  # No peer may still be reading it.
            assert_same_bits(output, expected[rank])
            all_gather_single(x, output)
            output.zero_()
            assert_same_bits(x, expected)

            dist.all_reduce(x.copy_(inputs[rank]), dist.ReduceOp.AVG)
            assert_same_bits(x, expected)
            dist.reduce(x.copy_(inputs[rank]), size - 1, dist.ReduceOp.AVG)
            dist.broadcast(x, size - 1)
            assert_same_bits(x, expected)
    del unrelated


@on_ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "allocate", [torch.empty, torch_ext.distributed.empty], ids=["own", "shared"]
)
def test_any_alignment_through_the_caches_and_past_them(rank, size, dtype, allocate):
    # A group's first calls try both ways of storing, so some of these take each.
    for offset in range(0, 64, 5):
        block = 40_001 + offset
        inputs = contributions(size, size * block, dtype, seed=offset)
        expected = reference(inputs)
        memory = allocate(offset + size * block + 1, dtype=dtype).zero_()
        whole = memory[offset:-1]
        own = whole[rank * block :][:block]
        dist.all_reduce(whole.copy_(inputs[rank]))
        assert_same_bits(whole, expected)
        reduce_scatter_single(own, whole.copy_(inputs[rank]))
        all_gather_single(whole, own)
        assert_same_bits(whole, expected)
        assert not memory[:offset].any() and not memory[-1]


@on_ranks(2)
def test_peers_read_shared_tensors_in_place(rank):
    x, output = torch_ext.distributed.empty(2 << 20).fill_(1), torch.zeros(1 << 20)
    dist.barrier()
    before = kibibytes("RssShmem")
    reduce_scatter_single(output, x)
    mapped = kibibytes("RssShmem") - before
    dist.barrier()  # A peer that freed its tensor would take the pages away again.
    assert mapped >= output.nbytes >> 10


@on_ranks(2)
def test_a_shared_tensor_is_an_ordinary_one_elsewhere(rank):
    x = torch_ext.distributed.empty((2, 3), dtype=torch.float64).fill_(rank + 1)
    assert (x.shape, x.dtype, x._is_view()) == ((2, 3), torch.float64, False)
    assert torch_ext.distributed.empty(()).shape == ()
    dist.all_reduce(x, group=dist.new_group())
    dist.all_reduce(x.t())
    dist.all_reduce(torch_ext.distributed.empty(4, group=dist.new_group(backend="gloo")))
    dist.destroy_process_group()
    assert x.tolist() == [[6] * 3] * 2
    assert x.resize_(100_000)[:6].tolist() == [6] * 6


@on_ranks(1)
def test_freed_shared_tensors_are_reused_and_then_returned():
    for count in range(1, 200):
        torch_ext.distributed.empty(count * 5_000).fill_(1)
    assert heap_file().st_blocks * 512 <= 16 << 20

    survivor = torch_ext.distributed.empty(1)
    dist.destroy_process_group()
    assert heap_file().st_blocks * 512 <= 64 << 10
    del survivor


@on_ranks(2)
def test_too_large_a_shared_tensor_is_an_exception():
    for count in (1 << 40, 1 << 60):
        with pytest.raises(torch.OutOfMemoryError, match="empty: "):
            torch_ext.distributed.empty(count)
    with pytest.raises(ValueError, match=r"no tensor can have the shape \(-1, -1\)"):
        torch_ext.distributed.empty(-1, -1)
    dist.all_reduce(torch_ext.distributed.empty(10))


@on_ranks(1)
def test_a_forked_child_has_its_own_copy_of_a_shared_tensor():
    freed, kept = (torch_ext.distributed.empty(5000).fill_(value) for value in (1, 2))
    read_end, write_end = os.pipe()
    if (child := os.fork()) == 0:
        os.read(read_end, 1)
        intact = freed.tolist() == [1] * 5000 and kept.tolist() == [2] * 5000
        kept.fill_(5)
        os._exit(0 if intact else 1)
    del freed
    torch_ext.distributed.empty(5000).fill_(3)
    kept.fill_(4)
    os.write(write_end, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert kept.tolist() == [4] * 5000


def test_every_rank_gets_shared_tensors_under_a_limit_on_file_sizes():
    def main():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))
        join("torch_ext")
        x = torch_ext.distributed.empty(1 << 20).fill_(1)
        dist.all_reduce(x)
        with pytest.raises(torch.OutOfMemoryError, match="ulimit -f"):
            torch_ext.distributed.empty(1 << 28)
        return x.unique().tolist()

    assert run_ranks(2, main, backend=None) == [[2]] * 2


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/slurm/job/step", "slurm/job", "max", "anon"),
        ("4:memory:/slurm/job/step", "memory/slurm/job", "limit_in_bytes", "total_rss"),
    ],
)
def test_the_memory_limit_of_a_nested_cgroup_is_an_exception(line, folder, limit, used, tmp_path):
    """The limit is a mock, in a mount namespace of the rank's own."""
    group = tmp_path / "cgroup" / folder
    group.mkdir(parents=True)
    (group / f"memory.{limit}").write_text(f"{64 << 20}\n")
    (group / "memory.stat").write_text(f"{used} {48 << 20}\n")
    (tmp_path / "own").write_text(line + "\n")

    def main():
        libc, new_mounts, bind, all_private = ctypes.CDLL(None), 0x20000, 0x1000, 0x44000
        if libc.unshare(new_mounts) or libc.mount(None, b"/", None, all_private, None):
            return False
        for mock, real in (("cgroup", b"/sys/fs/cgroup"), ("own", b"/proc/self/cgroup")):
            if libc.mount(bytes(tmp_path / mock), real, None, bind, None):
                return False
        join("torch_ext")
        torch_ext.distributed.empty(8 << 20, dtype=torch.uint8)
        with pytest.raises(torch.OutOfMemoryError, match=f"only {16 << 20} are available"):
            torch_ext.distributed.empty(32 << 20, dtype=torch.uint8)
        return True

    if not run_ranks(1, main, backend=None)[0]:
        pytest.skip("needs the right to make a mount namespace")
