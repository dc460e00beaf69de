"""Four real processes over Gloo. The reference is the same op on the whole tensor."""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_ext
from torch_ext._compat.version import TORCH
from torch_ext._extension import build_info
from torch_ext.graph.sharded_sum import accumulator_dtype
from torch_ext.graph.swap import swap_before_autograd
from torch_ext.graph.table import OPS

RANKS = 4
FLAGS = [{"exclusive": e, "reverse": r} for e, r in itertools.product([False, True], repeat=2)]


def join(rank, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(path, RANKS)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)


def seeded(function):
    torch.manual_seed(0)
    function()


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("dtensor") / "store")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.tensor", "torch._inductor.compile_fx"])
    ranks = [ProcessPoolExecutor(1, context, join, (rank, path)) for rank in range(RANKS)]

    def run(function, *arguments):
        for future in [rank.submit(seeded, partial(function, *arguments)) for rank in ranks]:
            future.result()

    yield run
    for rank in ranks:
        rank.shutdown()


@cache
def mesh_of(*shape):
    return DeviceMesh("cpu", torch.arange(RANKS).view(shape))


def spread(x, *placements):
    mesh = mesh_of(4) if len(placements) == 1 else mesh_of(2, 2)
    return distribute_tensor(x.detach(), mesh, placements, src_data_rank=None)


def assert_part_of(result, whole, *placements, **tolerance):
    assert result.placements == placements
    assert result.shape == whole.shape
    assert_close(result.to_local(), spread(whole, *placements).to_local(), **tolerance)


class Traffic(TorchDispatchMode):
    """Lists how many elements this rank puts into each collective."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in op.namespace and op._opname.startswith(("all_", "reduce", "broadcast")):
            self.sent.append(args[0].numel())
        return op(*args, **(kwargs or {}))


def stays_sharded(placements):
    # With four shards, a length of 5 leaves one empty, and a length of 1 three.
    for length, flags in itertools.product([0, 1, 5, 14], FLAGS):
        x = torch.randn(length, 3, dtype=torch.float64, requires_grad=True)
        weights = torch.randn(length, 3, dtype=torch.float64)
        expected = torch_ext.cumsum(x, 0, **flags)
        expected.backward(weights)
        part = spread(x, *placements).requires_grad_()
        result = torch_ext.cumsum(part, -2, **flags)
        result.backward(spread(weights, *placements))
        assert_part_of(result, expected, *placements)
        assert_part_of(part.grad, x.grad, *placements)


@pytest.mark.parametrize(
    "placements",
    [(Shard(0),), (Shard(0), Shard(0)), (Shard(1), Shard(0)), (Shard(0), Replicate())],
    ids=str,
)
def test_cumsum_along_a_sharded_axis_stays_sharded(on_ranks, placements):
    on_ranks(stays_sharded, placements)


def traffic():
    x = torch.randn(3, 1000)
    with Traffic() as along:
        torch_ext.cumsum(spread(x, Shard(1)), 1)
    with Traffic() as across:
        torch_ext.cumsum(spread(x, Shard(1)), 0)
    with Traffic() as resumed:
        torch_ext.cumsum(spread(x, Shard(1)), 1, initial=1.0, return_final=True)
    assert (along.sent, across.sent, resumed.sent) == ([3], [], [3])


def test_cumsum_exchanges_one_total_per_line_and_rank(on_ranks):
    on_ranks(traffic)


def accuracy():
    cases = [
        (torch.tensor([1e9, 1, -1e9, 1, 1, 1, 1, 1]), {}),
        (torch.tensor([0, -3e38, 3e38, 3e38, -3e38, 0, 0, 0]), {}),
        (torch.tensor([0, -1, 1, 1, -1, 0, 0, 0], dtype=torch.float64) * 1.5e308, {}),
        (torch.tensor([1, 1e9, 1, torch.inf, 1]), {"exclusive": True}),
        (torch.full((20000,), 0.1, dtype=torch.bfloat16), {}),
        (torch.rand(11) > 0.5, {"exclusive": True}),
        (torch.rand(11) * 100, {"dtype": torch.int8, "exclusive": True}),
        (torch.randn(11, dtype=torch.complex64), {"reverse": True}),
    ]
    for x, options in cases:
        result = torch_ext.cumsum(spread(x, Shard(0)), 0, **options)
        assert_part_of(result, torch_ext.cumsum(x, 0, **options), Shard(0))

    sparse = torch.rand(200, 40, dtype=torch.float64) * (torch.rand(200, 40) < 0.5)
    steps = torch_ext.cumsum(spread(sparse, Shard(1)), 1).full_tensor().diff()
    assert (steps >= 0).all()
    assert (steps[sparse[:, 1:] == 0] == 0).all()


def test_sharding_costs_cumsum_no_accuracy(on_ranks):
    on_ranks(accuracy)


def scans(name):
    scan = getattr(torch_ext, name)
    offsets = torch.tensor([0, 2, 2, 6])
    for placement, options in itertools.product(
        [Shard(0), Shard(1), Replicate()], [{}, {"reverse": True, "offsets": offsets}]
    ):
        x = torch.randn(5, 6, dtype=torch.float64, requires_grad=True)
        part = spread(x, placement).requires_grad_()
        expected, results = (
            tree_leaves(scan(x, 1, **options)),
            tree_leaves(scan(part, 1, **options)),
        )
        for result, whole in zip(results, expected, strict=True):
            assert_part_of(result, whole, placement)
        expected[0].square().sum().backward()
        results[0].square().sum().backward()
        assert_close(part.grad.full_tensor(), x.grad)


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"])
def test_scans_keep_their_placement(on_ranks, name):
    on_ranks(scans, name)


def recurrences():
    shapes = [((6, 1), (5, 6, 3), (5, 3)), ((5, 6, 3), (3,), (5, 1, 1))]
    for (a, b, initial), dim in itertools.product(shapes, range(3)):
        wholes = [torch.rand(s, dtype=torch.float64, requires_grad=True) for s in (a, b, initial)]
        axes = [min(dim, x.dim() - 1) for x in wholes]
        parts = [
            spread(x, Shard(axis) if x.size(axis) > 1 else Replicate()).requires_grad_()
            for x, axis in zip(wholes, axes, strict=True)
        ]
        results = [torch_ext.linear_scan(a, b, 1, initial=h) for a, b, h in (wholes, parts)]
        assert_close(results[1].full_tensor(), results[0])
        for result in results:
            result.square().sum().backward()
        assert_close([x.grad.full_tensor() for x in parts], [x.grad for x in wholes])
    x = torch.randn(5, 6)
    result = torch_ext.linear_scan(0.9, spread(x, Shard(0)), 1, initial=2.0)
    assert_part_of(result, torch_ext.linear_scan(0.9, x, 1, initial=2.0), Shard(0))


def test_linear_scan_with_broadcasting(on_ranks):
    on_ranks(recurrences)


def states(name):
    def call(x, reset, initial, **options):
        options |= {"reset": reset, "initial": initial, "return_final": True}
        if name == "linear_scan":
            return torch_ext.linear_scan(x.sin(), x, 1, **options)
        return getattr(torch_ext, name)(x, 1, exclusive=True, **options)

    mask, offsets = torch.rand(3, 6) < 0.3, torch.tensor([0, 2, 2, 6])
    for dim, (reset, options) in itertools.product(
        [0, 1], [(None, {}), (None, {"reverse": True}), (mask, {}), (mask[0], {"offsets": offsets})]
    ):
        shapes = (3, 6), (3, 3) if "offsets" in options else (3,)
        x, initial = wholes = [
            torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes
        ]
        parts = [
            spread(x, Shard(dim)).requires_grad_(),
            spread(initial, Replicate()).requires_grad_(),
        ]
        expected = call(x, reset, initial, **options)
        reset = spread(mask, Shard(dim)) if reset is mask else reset  # A shared one may be plain.
        results = call(parts[0], reset, parts[1], **options)
        assert_part_of(results[0], expected[0], Shard(dim))
        assert_part_of(results[1], expected[1], Replicate() if dim else Shard(0))
        for pair in (results, expected):
            torch.autograd.backward(pair, [part.detach().cos() for part in pair])
        assert_close([part.grad.full_tensor() for part in parts], [whole.grad for whole in wholes])


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "linear_scan"])
def test_resets_and_states(on_ranks, name):
    on_ranks(states, name)


def integers():
    a, b = torch.randint(99, (5, 6)), torch.randint(99, (6,), dtype=torch.int32)
    for op in (torch_ext.gcd, torch_ext.lcm):
        assert_part_of(op(spread(a, Shard(0)), spread(b, Shard(0))), op(a, b), Shard(0))
        assert_part_of(op(spread(b, Shard(0)), spread(a, Replicate())), op(a, b), Shard(1))
        assert_part_of(op(12, spread(a, Shard(1), Shard(0))), op(a, 12), Shard(1), Shard(0))
    for dim, placement in enumerate([Shard(0), Replicate()]):
        offsets = torch_ext.lengths_to_offsets(spread(a, Shard(dim)))
        assert_part_of(offsets, torch_ext.lengths_to_offsets(a), placement)
    quarters = DTensor.from_local(a, mesh_of(4), [Partial()])
    assert_part_of(torch_ext.gcd(quarters, 6), torch_ext.gcd(4 * a, 6), Replicate())
    with torch.inference_mode():  # Composite overloads then reach DTensor whole.
        assert_part_of(torch_ext.gcd(12, spread(a, Shard(1))), torch_ext.gcd(a, 12), Shard(1))
    out = spread(a, Shard(1))
    torch_ext.cumsum(out, 1, out=out)
    assert_part_of(out, a.cumsum(1), Shard(1))


def test_integer_ops_partial_sums_and_out(on_ranks):
    on_ranks(integers)


def bad_calls():
    a = spread(torch.ones(5, 6, dtype=torch.int64), Shard(0))
    with pytest.raises(IndexError, match="dim must be from -2 to 1"):
        torch_ext.cumsum(a, 2)
    with pytest.raises(RuntimeError, match="b is a plain tensor"):
        torch_ext.gcd(a, torch.ones(6, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="operands are on both"):
        torch_ext.gcd(a, spread(torch.ones(6, dtype=torch.int64), Shard(0), Shard(0)))
    if "selective_scan" in build_info.families:
        x, dt, A = (spread(torch.ones([1] * rank), Replicate()) for rank in (4, 3, 1))
        with pytest.raises(NotImplementedError, match="selective_scan"):
            torch_ext.selective_scan(x, dt, A, x, x)


def test_bad_calls_raise_on_every_rank(on_ranks):
    on_ranks(bad_calls)


def submesh():
    mesh = DeviceMesh("cpu", [1, 3])
    result = torch_ext.cumsum(distribute_tensor(torch.ones(4), mesh, [Shard(0)]), 0)
    assert result.placements == (Shard(0),)
    assert result.to_local().tolist() == [[], [1, 2], [], [3, 4]][dist.get_rank()]


def test_ranks_outside_the_mesh_hold_nothing(on_ranks):
    on_ranks(submesh)


def compiled():
    def model(x):
        return torch_ext.cumsum(x, 0, exclusive=True) * 2

    x = torch.randn(9, 3, requires_grad=True)
    part = spread(x, Shard(0)).requires_grad_()
    result = torch.compile(model, backend="aot_eager", fullgraph=True)(part)
    assert_part_of(result, model(x), Shard(0))
    result.backward(spread(x, Shard(0)))
    assert_part_of(part.grad, torch.autograd.grad(model(x), x, x)[0], Shard(0))


def test_under_compile(on_ranks):
    on_ranks(compiled)


def cached():
    x = torch.arange(8)
    for hits in (0, 1):
        torch.compiler.reset()
        counters.clear()
        result = torch.compile(lambda x: torch_ext.cumsum(x, 0))(spread(x, Shard(0), Replicate()))
        assert_close(result.full_tensor(), x.cumsum(0))
        assert counters["inductor"]["fxgraph_cache_hit"] >= hits


@pytest.mark.slow
def test_ranks_that_share_a_cache_get_their_own_graphs(on_ranks):
    on_ranks(cached)


def test_every_op_that_reaches_a_graph_has_a_row():
    listed = {overload.name() for op in OPS for overload in op.traced}
    primitive = {
        name
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("torch_ext::")
        and not any(other in name for other in ("reduce", "selective_scan"))
        and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
    }
    assert listed == primitive


def doors(name):
    def model(x):
        results = tree_leaves(tuple(y) if isinstance(y := getattr(x, name)(-1), tuple) else y)
        return [part.full_tensor() for part in results]

    def direct(x):
        return [part.full_tensor() for part in tree_leaves(getattr(torch_ext, name)(x, -1))]

    def with_gradient(function, placement):
        x = spread(whole, placement).requires_grad_()
        results = function(x)
        results[0][:, 2:].sum().backward()
        return *results, x.grad.full_tensor()

    whole = torch.randn(4, 8)
    whole[0, 0] = -torch.inf if name == "logcumsumexp" else 0
    for placement in (Shard(0), Shard(1)):
        expected = with_gradient(direct, placement)
        with torch_ext.override():
            assert_close(with_gradient(model, placement), expected, rtol=0, atol=0)
            with torch.inference_mode():
                assert_close(model(spread(whole, placement))[0], expected[0], rtol=0, atol=0)
        if name == "cumsum" or TORCH >= (2, 13):  # Dynamo needs torch to have a rule of its own.
            torch.compiler.reset()
            function = torch.compile(model, backend=swap_and_trace, fullgraph=True)
            assert_close(with_gradient(function, placement), expected, rtol=0, atol=0)


def swap_and_trace(module, inputs):
    """The backend without Inductor, whose C++ four ranks would take long to compile."""
    swap_before_autograd(module.graph)
    module.recompile()
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)


@pytest.mark.parametrize("name", ["cumsum", "logcumsumexp", "cummax"])
def test_the_override_and_the_backend_give_the_direct_answer(on_ranks, name):
    on_ranks(doors, name)


def other_forms():
    ones, counts = torch.ones(2, 8), torch.arange(1.0, 9).expand(2, 8)
    with torch_ext.override():
        assert_part_of(spread(ones, Shard(1)).cumsum_(-1), counts, Shard(1))
        out = spread(ones * 0, Shard(1))
        torch.cumsum(spread(ones, Shard(1)), -1, out=out)
        assert_part_of(out, counts, Shard(1))
        n = spread(counts.long(), Shard(1))
        assert_part_of(torch.gcd(n, n * 3), counts.long(), Shard(1))

    def model(x):  # The traced graph holds the placements of torch's op.
        return x.cumsum(1).to_local()

    function = torch.compile(model, backend=swap_and_trace, fullgraph=True)
    assert_close(function(spread(ones, Shard(1))), model(spread(ones, Shard(1))))


def test_other_forms_of_torchs_ops(on_ranks):
    on_ranks(other_forms)


def through_inductor():
    result = torch.compile(lambda x: x.cumsum(-1), backend="torch_ext")(
        spread(torch.ones(2, 6), Replicate(), Shard(1))
    )
    assert result.full_tensor().tolist() == [[1, 2, 3, 4, 5, 6]] * 2


@pytest.mark.slow
def test_the_backend_scans_across_shards(on_ranks):
    on_ranks(through_inductor)


def test_totals_travel_in_float64_on_a_gpu_too():
    assert accumulator_dtype(torch.float32, torch.device("cuda")) == torch.float64
