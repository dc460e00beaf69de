"""The GPU kernels beside torch, CUB and a copy."""

import ctypes
import itertools
import math
import random
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import torch_ext
from bench.harness import Result, Settings, dtype_name
from torch_ext._extension import build_info
from torch_ext._idioms import values_of

MIB = 2**20
Function = Callable[[Tensor], object]

# Each shape is scanned along its middle axis; -1 takes up the rest of the bytes.
LAYOUTS = {
    "one line": [(1, -1, 1)],
    "few long rows": [(4, -1, 1)],
    "rows": [(-1, 1024, 1), (-1, 50257, 1)],
    "short rows": [(-1, 8, 1), (-1, 100, 1)],
    "narrow columns": [(1, -1, 4), (1, -1, 33)],
    "wide columns": [(1, -1, 4096), (1, -1, 1001), (1, 8, -1), (-1, 197, 768)],
}


def run(settings: Settings) -> Iterator[Result]:
    if not torch.cuda.is_available() or build_info.gpu == "none":
        print("The gpu suite needs a GPU, and a build for it")
        return
    print(f"GPU: {torch.cuda.get_device_name()}", flush=True)
    groups = {
        "GPU cumsum of 2^28, against CUB": against_cub,
        **{f"GPU cumsum, {name}": partial(large_sums, shapes) for name, shapes in LAYOUTS.items()},
        "GPU cumsum, drawn shapes": drawn_sums,
        "GPU cumsum, reverse or exclusive": flagged_sums,
        "GPU cumsum, against torch.compile": compiled_sums,
        "GPU cumsum, below 64 MiB": small_sums,
        "GPU cumsum, segments against none": segments,
        **{f"GPU {name}": partial(others, name) for name in ("cumprod", "logcumsumexp", "cummax")},
        "GPU linear_scan, against cumsum": linear_scans,
        "GPU gcd int32": partial(gcds, torch.int32),
        "GPU gcd int64": partial(gcds, torch.int64),
        "GPU reduce_ranks": reductions,
    }
    for group, results in groups.items():
        if settings.wants(group):
            yield from results(group, settings, settings.random(group))


def seconds_per_call(function: Function, inputs: Iterator[Tensor], calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # This call keeps the GPU busy while the first timed one is being launched.
    if calls > 1:
        function(next(inputs))
    start.record()
    for x in itertools.islice(inputs, calls):
        function(x)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls


def race(
    group: str,
    case: str,
    x: Tensor,
    ours: Function,
    peers: Mapping[str, Function],
    *,
    copied_bytes: int | None = None,
    rival: bool = True,
) -> Result:
    """Medians of five turns. Calls rotate among copies of `x`, so that it is not in the cache."""
    copied_bytes = 2 * x.nbytes if copied_bytes is None else copied_bytes
    copies = min(256 * MIB // x.nbytes, 4)
    inputs = itertools.cycle([x, *(x.clone() for _ in range(copies - 1))])
    functions = {"ours": ours, **peers, "copy": torch.clone}
    # The first call also warms up. One that takes this long needs no second.
    times = {name: [seconds_per_call(f, inputs, 1)] for name, f in functions.items()}
    for name, function in functions.items():
        if times[name][0] < 0.5:
            times[name] = [seconds_per_call(function, inputs, 1)]
    for _, (name, function) in itertools.product(range(5), functions.items()):
        if (latest := times[name][-1]) < 0.02:
            calls = min(math.ceil(0.003 / latest), 100)
            times[name].append(seconds_per_call(function, inputs, calls))
    median = {name: statistics.median(each[-5:]) for name, each in times.items()}
    copy = median["copy"] * copied_bytes / (2 * x.nbytes)
    note = f"{copy / median['ours']:.0%} of copy bandwidth" if x.nbytes >= 63 * MIB else ""
    case = f"{dtype_name(x.dtype)} {tuple(x.shape)} {case}".strip()
    return Result(group, case, median["ours"], {p: median[p] for p in peers}, copy, note, rival)


def draw(shape: tuple[int, ...], dtype: torch.dtype, size: int) -> Tensor:
    """About `size` bytes."""
    rest = math.ceil(size / dtype.itemsize / -math.prod(shape))
    shape = tuple(rest if extent < 0 else extent for extent in shape)
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, device="cuda")
    return torch.randint(100, shape, dtype=dtype, device="cuda")


def check(name: str, x: Tensor) -> None:
    """A few lines, the last among them, against the CPU kernel."""
    lines = (slice(-2, None), slice(2**22), slice(-2, None))
    function = getattr(torch_ext, name)
    got, expected = values_of(function(x, 1))[lines], values_of(function(x[lines].cpu(), 1))
    torch.testing.assert_close(got.cpu(), expected)


def race_scan(group: str, name: str, x: Tensor) -> Result:
    check(name, x)
    ours, theirs = (partial(getattr(module, name), dim=1) for module in (torch_ext, torch))
    outputs = ours(x) if name == "cummax" else [ours(x)]
    copied_bytes = x.nbytes + sum(output.nbytes for output in outputs)
    return race(group, "", x, ours, {"torch": theirs}, copied_bytes=copied_bytes)


def against_cub(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    if torch.version.hip or not shutil.which("nvcc"):
        return
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC", "-o", f"{folder}/cub.so"]
        subprocess.run(["nvcc", *flags, Path(__file__).with_name("cub_scan.cu")], check=True)
        scan = ctypes.CDLL(f"{folder}/cub.so").cub_cumsum
    pointer = ctypes.c_void_p
    scan.argtypes = [
        pointer,
        ctypes.POINTER(ctypes.c_size_t),
        *[pointer] * 2,
        ctypes.c_int,
        pointer,
    ]
    x, size = draw((-1,), torch.float32, 2**30), ctypes.c_size_t()
    scan(None, size, None, None, len(x), None)
    scratch = x.new_empty(size.value, dtype=torch.uint8)

    def cub(x: Tensor) -> Tensor:
        y, stream = torch.empty_like(x), torch.cuda.current_stream().cuda_stream
        assert scan(scratch.data_ptr(), size, x.data_ptr(), y.data_ptr(), len(x), stream) == 0
        return y

    torch.testing.assert_close(torch_ext.cumsum(x, 0), cub(x), atol=1, rtol=0)
    yield race(group, "", x, partial(torch_ext.cumsum, dim=0), {"CUB": cub})


def large_sums(
    shapes: list[tuple[int, ...]], group: str, settings: Settings, rng: random.Random
) -> Iterator[Result]:
    dtypes = [torch.float32, torch.bfloat16, torch.int64]
    for shape, dtype, size in itertools.product(shapes, dtypes, [64 * MIB, 512 * MIB]):
        # With so few lines, torch would take many seconds on the larger size.
        if (size == 64 * MIB or not 1 < shape[2] < 64 or dtype == torch.float32) and (
            not settings.quick or dtype == torch.float32
        ):
            yield race_scan(group, "cumsum", draw(shape, dtype, size))


def drawn_sums(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    for _ in range(4 if settings.quick else 16):
        length, inner = round(2 ** rng.uniform(1, 14)), round(2 ** max(rng.uniform(-5, 10), 0))
        dtype = rng.choice([torch.float32, torch.float16, torch.float64, torch.int32])
        yield race_scan(group, "cumsum", draw((-1, length, inner), dtype, 256 * MIB))


def flagged_sums(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    idioms = {
        "reverse": lambda x: x.flip(1).cumsum(1).flip(1),
        "exclusive": lambda x: x.cumsum(1) - x,
    }
    for shape in [(1, -1, 1), (-1, 1024, 1), (1, -1, 4096)]:
        x = draw(shape, torch.float32, 256 * MIB)
        for flag, idiom in idioms.items():
            ours = partial(torch_ext.cumsum, dim=1, **{flag: True})
            torch.testing.assert_close(ours(x), idiom(x), atol=1, rtol=0)
            yield race(group, flag, x, ours, {"torch": idiom})


def compiled_sums(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    for shape in [] if settings.quick else [(1, -1, 1), (-1, 1024, 1), (1, -1, 4), (1, -1, 4096)]:
        x = draw(shape, torch.float32, 256 * MIB)
        torch.compiler.reset()
        ours = partial(torch_ext.cumsum, dim=1)
        theirs = torch.compile(lambda x: x.cumsum(1), dynamic=False)
        torch.testing.assert_close(ours(x), theirs(x), atol=2, rtol=0)
        yield race(group, "", x, ours, {"torch.compile": theirs})


def small_sums(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    for size in [2**12, 2**18, 2**22, 2**24]:
        for shape in [(1, -1, 1), (-1, 32, 1), (-1, 1024, 1), (1, -1, 256), (1, 8, -1)]:
            yield race_scan(group, "cumsum", draw(shape, torch.float32, size))


def segments(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    whole = partial(torch_ext.cumsum, dim=1)
    for shape, mean in itertools.product([(1, -1, 1), (1, -1, 128)], [64, 4000]):
        x = draw(shape, torch.float32, 256 * MIB)
        offsets = torch.randint(x.size(1), (x.size(1) // mean + 2,), device="cuda").sort().values
        offsets[0], offsets[-1] = 0, x.size(1)
        ours = partial(whole, offsets=offsets)
        yield race(group, f"mean length {mean}", x, ours, {"whole": whole}, rival=False)


def others(name: str, group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    for shape in [(1, -1, 1), (-1, 1024, 1), (-1, 32, 1), (1, -1, 4096), (-1, 64, 1024)]:
        x = draw(shape, torch.float32, 64 * MIB)
        yield race_scan(group, name, 1 + x / 1000 if name == "cumprod" else x)


def linear_scans(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    for shape, dtype in itertools.product(
        [(-1, 2048, 1), (-1, 2048, 1024)], [torch.float32, torch.bfloat16]
    ):
        x = draw(shape, dtype, 256 * MIB)
        ours = partial(torch_ext.linear_scan, torch.rand_like(x), dim=1)
        peers = {"cumsum": partial(torch_ext.cumsum, dim=1)}
        yield race(group, "", x, ours, peers, copied_bytes=3 * x.nbytes, rival=False)


def gcds(
    dtype: torch.dtype, group: str, settings: Settings, rng: random.Random
) -> Iterator[Result]:
    top = torch.iinfo(dtype).max
    for bound, other_shape in [(top, (4096, 4096)), (top, (4096, 1)), (2**20, (4096, 4096))]:
        x = torch.randint(bound, (4096, 4096), dtype=dtype, device="cuda")
        other = torch.randint(bound, other_shape, dtype=dtype, device="cuda")
        ours, theirs = partial(torch_ext.gcd, other), partial(torch.gcd, other)
        assert torch.equal(ours(x), theirs(x))
        case = f"with {other_shape}, {(bound - 1).bit_length()} bits"
        copied_bytes = 2 * x.nbytes + other.nbytes
        yield race(group, case, x, ours, {"torch": theirs}, copied_bytes=copied_bytes)


def reductions(group: str, settings: Settings, rng: random.Random) -> Iterator[Result]:
    if "comm" not in build_info.families:
        return
    for ranks, dtype in itertools.product([8, 64], [torch.float32, torch.bfloat16]):
        x = draw((ranks, -1), dtype, 256 * MIB)
        ours, theirs = torch.ops.torch_ext.reduce_ranks, partial(torch.sum, dim=0)
        torch.testing.assert_close(ours(x), theirs(x), atol=1e-4, rtol=2**-7)
        copied_bytes = x.nbytes + x[0].nbytes
        yield race(group, "", x, ours, {"torch.sum": theirs}, copied_bytes=copied_bytes)
