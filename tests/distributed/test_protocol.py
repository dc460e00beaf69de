"""The protocol under ThreadSanitizer, on aarch64, and in real processes that get killed."""

import contextlib
import dataclasses
import os
import platform
import random
import shutil
import signal
import subprocess
import threading
import time
import typing
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import run_layout

import torch_ext.distributed
from torch_ext._compat.collectives import all_gather_single, reduce_scatter_single
from torch_ext.distributed import planner
from torch_ext.distributed.schedule import Buffer, Collective, Place, Step
from torch_ext.distributed.topology import Topology

CSRC = Path(__file__).parents[2] / "csrc"
ALLOCATORS = (torch.empty, torch_ext.distributed.empty)
ACTIONS = typing.get_args(Step)
GROUPS = [("aa", None), ("aaaaa", "halving"), ("aabb", None), ("abacb", "halving")]


def compile_soak(folder, compiler):
    """All of csrc/comm but c10d/, and soak/, as one unit: that compiles three times as fast."""
    program = folder / "protocol_soak"
    sources = [path for path in sorted(CSRC.glob("comm/*/*.cpp")) if path.parent.name != "c10d"]
    sources += sorted(Path(__file__).with_name("soak").glob("*.cpp"))
    unit = "".join(f'#include "{source}"\n' for source in sources)
    command = [*compiler, "-std=c++20", "-pthread", f"-I{CSRC}", "-xc++", "-", "-o", program]
    subprocess.run(command, input=unit.encode(), check=True)
    return program


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    compiler = [*os.environ.get("CXX", "c++").split(), "-O1", "-g1", "-fsanitize=thread"]
    program = compile_soak(tmp_path_factory.mktemp("tsan"), compiler)
    # Older sanitizer runtimes cannot live with the address randomisation of newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    allowed = subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode == 0
    return [*fixed_addresses, program] if allowed else [program]


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    compiler, emulator = "aarch64-linux-gnu-g++", "qemu-aarch64"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip(f"needs {compiler} and {emulator}")
    return [emulator, compile_soak(tmp_path_factory.mktemp("arm"), [compiler, "-O2", "-static"])]


def listed(items, encode=lambda item: [item]):
    return [len(items), *(number for item in items for number in encode(item))]


def encode_schedule(schedule, rank):
    def place(p):
        return [p.buffer, p.slot, rank if p.rank is None else p.rank]

    def step(s):
        has = {field.name: getattr(s, field.name) for field in dataclasses.fields(s)}
        return [
            *(ACTIONS.index(type(s)), s.lag, has.get("tag", 0)),
            *listed(has.get("blocks", ())),
            *listed([s.peer] if "peer" in has else has.get("peers", ())),
            *place(has.get("target", Place(Buffer.INPUT))),
            *listed([s.source] if "source" in has else has.get("sources", ()), place),
        ]

    chunk_bytes = 128  # Many rounds, from little data.
    sizes = (schedule.stage_slots, schedule.partial_slots, schedule.depth, chunk_bytes)
    return [schedule.collective, *listed(schedule.steps, step), *sizes, schedule.shared]


def run_soak(command, labels, algorithm=None, mutate=lambda schedule: schedule):
    topology = Topology.from_labels([(0, label) for label in labels])
    choices = [
        # Thresholds come 256 times as soon, so that small messages meet every recipe.
        (shared, size // 256, planner.build(topology, recipe))
        for collective in Collective
        for shared in (False, True)
        for size, recipe in planner.pick(topology, collective, algorithm, shared=shared)
    ]

    def repertoire(rank):
        return listed(choices, lambda c: [*c[:2], *encode_schedule(mutate(c[2][rank]), rank)])

    numbers = [3, 150, *listed(topology.hosts, listed), *listed(range(topology.size), repertoire)]
    return subprocess.run(
        command,
        input=" ".join(str(int(number)) for number in numbers),
        env={**os.environ, "TSAN_OPTIONS": "halt_on_error=1"},
        capture_output=True,
        text=True,
        timeout=200,
    )


@pytest.mark.parametrize(("labels", "algorithm"), GROUPS)
def test_thread_sanitizer_finds_no_race(sanitized, labels, algorithm):
    done = run_soak(sanitized, labels, algorithm)
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr


def test_thread_sanitizer_would_find_one(sanitized):
    done = run_soak(sanitized, "aa", mutate=lambda s: dataclasses.replace(s, depth=1))
    assert "ThreadSanitizer: data race" in done.stderr or "a wrong result" in done.stderr


@pytest.mark.parametrize(("labels", "algorithm"), GROUPS)
def test_the_protocol_holds_on_aarch64(emulated, labels, algorithm):
    done = run_soak(emulated, labels, algorithm)
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr


def mixed_collectives(seed, count):
    """Runs `count` checked collectives, and then more until a rank that kills itself is missed."""
    rank, size = dist.get_rank(), dist.get_world_size()
    together, alone = random.Random(seed), random.Random(f"{seed} {rank}")
    victim = together.randrange(size)
    longest, total = 40_000, size * (size + 1) // 2
    pattern = torch.arange(size * longest + 1000, dtype=torch.int32)
    multiples = {factor: pattern * factor for factor in (*range(1, size + 1), total)}
    buffers = [allocate(size * longest, dtype=torch.int32) for allocate in ALLOCATORS]

    def one(step):
        n = together.randrange(longest if step % 100 == 0 else 50)
        kind, root, shared = together.randrange(8), together.randrange(size), step % 3 == 0
        window, own = slice(step % 1000, step % 1000 + size * n), slice(rank * n, (rank + 1) * n)
        x = buffers[shared][: size * n].copy_(multiples[rank + 1][window])
        result, expected, later = x, multiples[total][window], alone.random() < 0.1
        if alone.random() < 0.002:
            time.sleep(alone.random() / 500)
        if kind == 0:
            result, expected = x[own], expected[own]
            work = reduce_scatter_single(result, x, async_op=later)
        elif kind == 1:
            work = all_gather_single(x, expected[own], async_op=later)
        elif kind == 2:
            work = dist.all_reduce(x, async_op=later)
        elif kind == 3:
            expected = expected if rank == root else multiples[rank + 1][window]
            work = dist.reduce(x, root, async_op=later)
        elif kind == 4:
            expected = multiples[root + 1][window]
            work = dist.broadcast(x, root, async_op=later)
        elif kind == 5:
            expected = torch.cat([multiples[peer + 1][window][own] for peer in range(size)])
            work = dist.all_to_all_single(x, x, async_op=later)
        elif kind == 6:
            before = (rank - 1) % size
            expected = multiples[before + 1][window]
            send = dist.isend(multiples[rank + 1][window], (rank + 1) % size, tag=step)
            work = dist.irecv(x, None if step % 2 else before, tag=step)
            send.wait()
        else:
            expected = multiples[rank + 1][window]
            work = dist.barrier(async_op=later)
        if work:
            work.wait()
        assert torch.equal(result, expected), f"step {step} of seed {seed}"

    for step in range(count):
        one(step)
    # The victim may leave this barrier, and die, before a slower rank has left it.
    with contextlib.suppress(dist.DistBackendError):
        dist.barrier()
    if rank == victim:
        threading.Timer(alone.random() / 50, os.kill, (os.getpid(), signal.SIGKILL)).start()
    with pytest.raises(dist.DistBackendError, match=f"rank {victim}"):
        while True:
            step += 1
            one(step)
    return count


def test_a_soak_of_100_000_collectives_with_delays_and_kills():
    lives = [(2, 2, 14_000)] * 6 + [(3, 3, 4_000)] * 3 + [("1x2x2", 4, 1_000)] * 4
    finished = 0
    for seed, (layout, size, count) in enumerate(lives):
        victim = random.Random(seed).randrange(size)
        results = run_layout(layout, mixed_collectives, seed, count, lost=[victim])
        assert results.count(count) == size - 1
        finished += count
    assert finished == 100_000
