"""The GPU kernels beside torch, CUB and a copy. A brief run has time for the first groups only."""

import ctypes
import dataclasses
import itertools
import math
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import torch_ext
from bench import gpu_cases
from bench.gpu_cases import OPS, Function, Op, Shape, assert_agrees, outputs_of
from bench.harness import Group, Result, Settings, dtype_name, run_groups
from bench.scan_cases import associative_scan
from torch_ext._extension import build_info

MIB = 2**20

LAYOUTS = {
    "one line": [(1, -1, 1)],
    "few long rows": [(4, -1, 1)],
    "rows": [(-1, 1024, 1), (-1, 50257, 1)],
    "short rows": [(-1, 8, 1), (-1, 100, 1)],
    "narrow columns": [(1, -1, 4), (1, -1, 33)],
    "wide columns": [(1, -1, 4096), (1, -1, 1001), (1, 8, -1), (-1, 197, 768)],
}


def run(settings: Settings) -> Iterator[Result]:
    if settings.device != "cpu":
        if not torch.cuda.is_available() or build_info.gpu == "none":
            print("The gpu suite needs a GPU, and a build for it")
            return
        print(f"GPU: {torch.cuda.get_device_name()}", flush=True)
    groups: dict[str, Group] = {f"GPU {name}": partial(every_op, op) for name, op in OPS.items()}
    if "scan" in build_info.families:
        groups["GPU cumsum of 2^28, against CUB"] = against_cub
        groups["GPU cumsum, below 64 MiB"] = small_sums
    if "scan" in build_info.families and not settings.quick:
        groups |= {f"GPU cumsum, {name}": partial(large_sums, s) for name, s in LAYOUTS.items()}
        groups["GPU cumsum, drawn shapes"] = drawn_sums
        groups["GPU cumsum, segments against none"] = segments
        if not settings.tiny:
            groups["GPU scans, against torch.compile"] = compiled_scans
    yield from run_groups(settings, groups)


def seconds_per_call(function: Function, inputs: Iterator[Sequence[Tensor]], calls: int) -> float:
    operands = next(inputs)
    if not operands[0].is_cuda:  # A rehearsal.
        started = time.perf_counter()
        function(*operands)
        return time.perf_counter() - started
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # This call keeps the GPU busy while the first timed one is being launched.
    if calls > 1:
        function(*operands)
    start.record()
    for operands in itertools.islice(inputs, calls):
        function(*operands)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls


def race(
    group: str, case: str, operands: Sequence[Tensor], ours: Function, peers: Mapping[str, Function]
) -> Result:
    """Medians of five turns. Calls rotate among copies, so that no operand is in the cache."""
    x, got = operands[0], outputs_of(ours(*operands))
    assert_agrees(got, ours(*(operand.cpu() for operand in operands)))
    moved_bytes = sum(tensor.nbytes for tensor in (*operands, *got))
    copies = [[t.clone() for t in operands] for _ in range(min(256 * MIB // x.nbytes, 4) - 1)]
    inputs = itertools.cycle([operands, *copies])
    functions = {"ours": ours, **peers, "copy": lambda x, *others: x.clone()}
    # The first call also warms up. One that takes this long needs no second, unless it compiles.
    times = {name: [seconds_per_call(f, inputs, 1)] for name, f in functions.items()}
    for name, function in functions.items():
        if times[name][0] < 0.5 or "compile" in name:
            times[name] = [seconds_per_call(function, inputs, 1)]
    for _, (name, function) in itertools.product(range(5), functions.items()):
        if (latest := times[name][-1]) < 0.02:
            calls = min(math.ceil(0.003 / latest), 100)
            times[name].append(seconds_per_call(function, inputs, calls))
    median = {name: statistics.median(each[-5:]) for name, each in times.items()}
    copy = median["copy"] * moved_bytes / (2 * x.nbytes)
    note = f"{copy / median['ours']:.0%} of copy bandwidth" if x.nbytes >= 63 * MIB else ""
    return Result(group, case, median["ours"], {p: median[p] for p in peers}, copy, note)


def draw(settings: Settings, shape: Sequence[int], dtype: torch.dtype, size: int) -> Tensor:
    """About `size` bytes."""
    if settings.tiny:
        shape = [min(extent, 9) for extent in shape]
    rest = math.ceil(settings.size(size) / dtype.itemsize / -math.prod(shape))
    return gpu_cases.draw([rest if n < 0 else n for n in shape], dtype, settings.device)


def race_op(
    op: Op, group: str, settings: Settings, shape: Shape, dtype: torch.dtype, size: int
) -> Iterator[Result]:
    with settings.case(f"{group}: {dtype_name(dtype)} {shape}, {size} bytes"):
        operands = op.operands(draw(settings, shape, dtype, size))
        case = f"{dtype_name(dtype)} {tuple(operands[0].shape)}"
        yield race(group, case, operands, op.ours, op.rivals)


def every_op(op: Op, group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    for dtype, shape in itertools.product(op.dtypes, op.shapes):
        yield from race_op(op, group, settings, shape, dtype, 128 * MIB)


def against_cub(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    from torch.utils.cpp_extension import CUDA_HOME

    nvcc = shutil.which(f"{CUDA_HOME}/bin/nvcc") or shutil.which("nvcc")
    if settings.device == "cpu" or torch.version.hip or not nvcc:
        print(f"{group}: left out, since it needs an NVIDIA GPU and nvcc")
        return
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC", "-o", f"{folder}/cub.so"]
        subprocess.run([nvcc, *flags, Path(__file__).with_name("cub_scan.cu")], check=True)
        scan = ctypes.CDLL(f"{folder}/cub.so").cub_cumsum
    pointer, size_pointer = ctypes.c_void_p, ctypes.POINTER(ctypes.c_size_t)
    scan.argtypes = [pointer, size_pointer, pointer, pointer, ctypes.c_int, pointer]
    x, size = draw(settings, (-1,), torch.float32, 2**30), ctypes.c_size_t()
    scan(None, size, None, None, len(x), None)
    scratch = x.new_empty(size.value, dtype=torch.uint8)

    def cub(x: Tensor) -> Tensor:
        y, stream = torch.empty_like(x), torch.cuda.current_stream().cuda_stream
        assert scan(scratch.data_ptr(), size, x.data_ptr(), y.data_ptr(), len(x), stream) == 0
        return y

    assert_agrees(cub(x), torch_ext.cumsum(x, 0), tolerance=1e-3)
    yield race(group, "float32", [x], partial(torch_ext.cumsum, dim=0), {"CUB": cub})


def small_sums(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    for size in [2**12, 2**18, 2**22, 2**24]:
        for shape in [(1, -1, 1), (-1, 32, 1), (-1, 1024, 1), (1, -1, 256), (1, 8, -1)]:
            yield from race_op(OPS["cumsum"], group, settings, shape, torch.float32, size)


def large_sums(
    shapes: list[Shape], group: str, settings: Settings, rng: random.Random
) -> Iterator[Result]:
    op = OPS["cumsum"]
    for shape, dtype, size in itertools.product(shapes, op.dtypes, [64 * MIB, 512 * MIB]):
        # With so few lines, torch would take many seconds on the larger size.
        if size == 64 * MIB or not 1 < shape[2] < 64 or dtype == torch.float32:
            yield from race_op(op, group, settings, shape, dtype, size)


def drawn_sums(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    for _ in range(16):
        length, inner = round(2 ** rng.uniform(1, 14)), round(2 ** max(rng.uniform(-5, 10), 0))
        dtype = rng.choice([torch.float32, torch.float16, torch.float64, torch.int32])
        yield from race_op(OPS["cumsum"], group, settings, (-1, length, inner), dtype, 256 * MIB)


def segments(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    whole = {"whole": lambda x, offsets: torch_ext.cumsum(x, 1)}

    def ours(x: Tensor, offsets: Tensor) -> Tensor:
        return torch_ext.cumsum(x, 1, offsets=offsets)

    for shape, mean in itertools.product([(1, -1, 1), (1, -1, 128)], [64, 4000]):
        case = f"float32 {shape}, mean length {mean}"
        with settings.case(f"{group}: {case}"):
            x = draw(settings, shape, torch.float32, 256 * MIB)
            offsets = torch.randint(x.size(1), (x.size(1) // mean + 2,), device=x.device).sort()[0]
            offsets[0], offsets[-1] = 0, x.size(1)
            yield dataclasses.replace(race(group, case, [x, offsets], ours, whole), rival=False)


def compiled_scans(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    mode = "generic" if settings.device == "cpu" else "pointwise"
    rivals = {
        "cumsum": lambda x: x.cumsum(1),
        "linear_scan": lambda a, b: associative_scan(a, b, 1, mode),
    }
    shapes = [(1, -1, 1), (-1, 1024, 1), (1, -1, 4), (-1, 2048, 1024)]
    for (name, rival), shape in itertools.product(rivals.items(), shapes):
        torch.compiler.reset()
        peers = {f"compiled {name}": torch.compile(rival, dynamic=False)}
        op = dataclasses.replace(OPS[name], rivals=peers)
        yield from race_op(op, group, settings, shape, torch.float32, 256 * MIB)
