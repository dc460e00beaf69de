"""What needs a real GPU: streams, graphs, assertions and sizes."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import torch_ext
from torch_ext._extension import build_info

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or build_info.gpu == "none" or len(build_info.families) < 4,
    reason="needs a GPU, and every family built for it",
)


def every_op(x, whole, offsets):
    """`x` is float32 and `whole` int64; both span many tiles."""
    return [
        torch_ext.cumsum(x, 0),
        torch_ext.cumsum(x.view(-1, 100), 0, reverse=True, exclusive=True),
        torch_ext.cumprod(x, 0, offsets=offsets),
        torch_ext.logcumsumexp(x, 0),
        *torch_ext.cummax(x, 0),
        torch_ext.linear_scan(0.9, x, 0, offsets=offsets),
        torch_ext.lengths_to_offsets(whole),
        torch_ext.gcd(whole, 360),
        torch_ext.lcm(whole, whole.flip(0)),
        torch.ops.torch_ext.reduce_ranks(x.view(5, -1)),
    ]


def draw_inputs(device="cuda"):
    size = 1_000_000
    offsets = torch.tensor([0, 10, 10, 77_777, size], device=device)
    return torch.randn(size, device=device), torch.randint(1000, (size,), device=device), offsets


def assert_same(got, expected):
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(got, expected, strict=True))


def test_work_goes_to_the_current_stream():
    x, whole, offsets = draw_inputs()
    expected = every_op(x, whole, offsets)
    late_x, late_whole = torch.zeros_like(x), torch.zeros_like(whole)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        got = every_op(late_x.copy_(x), late_whole.copy_(whole), offsets)
    torch.cuda.synchronize()
    assert_same(got, expected)


def test_a_captured_graph_replays_on_new_values():
    inputs = draw_inputs()
    every_op(*inputs)
    graph = torch.cuda.CUDAGraph()
    # A capture fails if anything waits for the GPU, or allocates outside torch's pool.
    with torch.cuda.graph(graph):
        got = every_op(*inputs)
    for _ in range(3):
        for tensor, fresh in zip(inputs, draw_inputs(), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        assert_same(got, every_op(*inputs))


def test_scratch_goes_back_to_the_allocator():
    inputs = draw_inputs()
    before = torch.cuda.memory_allocated()
    every_op(*inputs)
    assert torch.cuda.memory_allocated() == before


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_need_not_be_on_the_current_device():
    inputs = draw_inputs("cuda:0")
    assert_same(every_op(*(x.to("cuda:1") for x in inputs)), every_op(*inputs))
    assert torch.cuda.current_device() == 0


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2**24,), (2**22, 4), (2**14, 1000)], ids=str)
def test_bits_do_not_change_while_other_streams_compete(shape):
    x = torch.randn(shape, dtype=torch.float64, device="cuda")
    expected = torch_ext.cumsum(x, 0)
    torch.cuda.synchronize()
    verdicts = []
    for stream in [torch.cuda.Stream(priority=-i) for i in range(3)] * 50:
        with torch.cuda.stream(stream):
            verdicts.append((torch_ext.cumsum(x, 0) == expected).all())
    torch.cuda.synchronize()
    assert all(verdicts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("lcm(tensor([65537], dtype=torch.int32), 65539)", "does not fit"),
        ("cumsum(tensor([1, 2, 3]), 0, offsets=tensor([0, 2**40, 3]))", "offsets must run from 0"),
        ("lengths_to_offsets(tensor([1, -2]))", "lengths"),
    ],
)
def test_bad_values_assert_on_the_device(call, message):
    setup = "import torch, torch_ext; from torch import tensor; torch.set_default_device('cuda')"
    program = f"{setup}; torch_ext.{call}; torch.cuda.synchronize()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    if not torch.version.hip:  # AMD's GPUs trap without a message.
        assert any(message in line and "Assertion" in line for line in result.stderr.splitlines())


@pytest.fixture
def huge():
    """Over 2^32 bytes, with a period that divides no tile."""
    if torch.cuda.mem_get_info()[0] < 28 << 30:
        pytest.skip("needs 28 GiB of GPU memory")
    yield torch.arange(1, 8, dtype=torch.uint8, device="cuda").repeat(6 * (2**32 // 42 + 1000))
    torch.cuda.empty_cache()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dim"), [((-1,), 0), ((-1, 3), 0), ((-1, 6), 1), ((6, -1), 0)], ids=str
)
@pytest.mark.parametrize("reverse", [False, True])
def test_every_one_of_four_billion_sums(shape, dim, reverse, huge):
    x = huge.view(shape)
    y = torch_ext.cumsum(x, dim, reverse=reverse, dtype=torch.uint8)
    first, steps = -1 if reverse else 0, x.size(dim) - 1
    assert torch.equal(y.select(dim, first), x.select(dim, first))
    later, earlier = (0, 1) if reverse else (1, 0)
    difference = y.narrow(dim, later, steps) - y.narrow(dim, earlier, steps)
    assert torch.equal(difference, x.narrow(dim, later, steps))


@pytest.mark.slow
def test_offsets_gcd_and_reduction_past_four_billion(huge):
    cut = 2**32 + 5
    offsets = torch.tensor([0, cut, len(huge)], device="cuda")
    got = torch_ext.cumsum(huge, 0, dtype=torch.uint8, offsets=offsets)[cut:]
    assert torch.equal(got, huge[cut:].cumsum(0, dtype=torch.uint8))
    del got
    assert torch.equal(torch_ext.gcd(huge, 6), torch.gcd(huge, huge.new_tensor(6)))
    assert torch.equal(torch.ops.torch_ext.reduce_ranks(huge.expand(2, -1)), huge * 2)


@pytest.mark.slow
def test_reduce_scatter_over_nccl():
    import torch_ext.distributed

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x = torch.randn(1000, dtype=torch.bfloat16, device="cuda")
        output = torch.empty_like(x)
        torch_ext.distributed.reduce_scatter(output, x, dist.ReduceOp.AVG)
        assert torch.equal(output, x)
    finally:
        dist.destroy_process_group()
