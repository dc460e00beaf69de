"""The passes alone, on graphs traced as Inductor traces them. Nothing is compiled here."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.fx.experimental.proxy_tensor import make_fx

import torch_ext
from torch_ext.graph.rewrite import fuse_scans, swap_ops

SHAPE = (64, 128)


def floats(*shape, dtype=torch.float32):
    return (torch.rand(shape or SHAPE) * 0.2 + 0.9).to(dtype)


def integers(*shape, dtype=torch.int32):
    return torch.randint(-100, 100, shape or SHAPE).to(dtype)


def describe(node):
    if node.target is operator.getitem:
        return f"[{node.args[1]}]"
    if node.target.namespace != "torch_ext":
        return node.target._opname
    flags = [k if v is True else str(v) for k, v in node.kwargs.items()]
    return f"ours.{node.target._opname}({', '.join(flags)})"


def rewritten(function, *inputs, dynamic=False):
    """The ops that are left, once the graph is shown to give what the function gives."""
    mode = "symbolic" if dynamic else "fake"
    module = make_fx(function, select_decomp_table(), tracing_mode=mode)(*inputs)
    remove_noop_ops(module.graph)
    module.graph.eliminate_dead_code()
    swap_ops(module.graph)
    fuse_scans(module.graph)
    module.graph.lint()
    module.recompile()
    torch.testing.assert_close(module(*inputs), function(*inputs))
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    return " ".join(describe(n) for n in calls if not isinstance(n.meta["val"], int | torch.SymInt))


def test_torchs_ops_become_ours():
    def model(x, n):
        scans = x.cumsum(0), x.cumprod(1), x.logcumsumexp(-1), x.cummax(0)[1], x.cummin(1)[0]
        return *scans, n.cumsum(1, dtype=torch.int16), torch.gcd(n, n[0])

    assert_expected_inline(
        rewritten(model, floats(), integers()).replace(" ours", "\nours"),
        """\
ours.cumsum()
ours.cumprod()
ours.logcumsumexp()
ours.cummax() [1]
ours.cummin() [0]
ours.cumsum(torch.int16) select
ours.gcd()""",
    )


def test_every_size_is_swapped():
    for shape, dynamic in itertools.product([(), (0,), (1,), (4,), (3, 1), (3, 0)], [False, True]):
        x, n = torch.rand(shape), torch.randint(9, shape)
        assert rewritten(lambda x: x.cumprod(-1), x, dynamic=dynamic) == "ours.cumprod()"
        assert rewritten(torch.gcd, n, n + 1, dynamic=dynamic) == "ours.gcd()"


def test_gcd_with_a_scalar_of_another_dtype_still_wraps_it():
    assert rewritten(torch.gcd, integers(dtype=torch.int8), torch.tensor(1000)) == "gcd"


def test_a_result_whose_storage_is_read_keeps_torchs_layout():
    a, b = integers(4, 3).t(), integers(2, 1, 4)
    graph = rewritten(lambda a, b: torch.gcd(a, b).as_strided((24,), (1,)), a, b)
    assert graph.startswith("ours.gcd()")


def test_nodes_without_fake_values_are_left_alone():
    module = make_fx(lambda x: x.flip(0).cumsum(0).flip(0), tracing_mode="fake")(floats())
    source, *_ = module.graph.nodes
    del source.meta["val"]
    swap_ops(module.graph)
    fuse_scans(module.graph)
    assert [describe(n) for n in list(module.graph.nodes)[1:-1]] == [
        "flip",
        "ours.cumsum()",
        "flip",
    ]


def test_lcm_still_wraps():
    a, b = (torch.full(SHAPE, n, dtype=torch.int32) for n in (65537, 65539))
    assert "lcm" not in rewritten(torch.lcm, a, b)


def test_flips():
    def twice(x):
        return x.flip(0).flip(0).cumsum(0).flip(0).flip(0)

    graphs = [
        rewritten(lambda x: x.flip(1).cumsum(-1).flip(-1), floats()),
        rewritten(lambda x: x.flip(0, 1).cumprod(0).flip(1, 0), floats()),
        rewritten(lambda x: x.flip(0).logcumsumexp(0).flip(0), floats(), dynamic=True),
        rewritten(lambda x: x.flip(1).cummax(1).values.flip(1), floats()),
        rewritten(lambda x: torch_ext.cumsum(x.flip(0), 0, reverse=True).flip(0), floats(4)),
        rewritten(twice, floats()),
    ]
    assert_expected_inline(
        "\n".join(graphs),
        """\
ours.cumsum(reverse)
ours.cumprod(reverse)
ours.logcumsumexp(reverse)
ours.cummax(reverse) [0]
ours.cumsum()
ours.cumsum()""",
    )


def test_flips_that_do_not_fuse():
    def input_used_again(x):
        flipped = x.flip(1)
        return flipped.cumsum(1).flip(1), flipped

    def sums_used_again(x):
        sums = x.flip(1).cumsum(1)
        return sums.flip(1), sums

    def indices_used(x):
        values, indices = x.flip(1).cummax(1)
        return values.flip(1), indices.flip(1)

    def segmented(x, offsets):
        return torch_ext.cumsum(x.flip(0), 0, offsets=offsets).flip(0)

    graphs = [
        rewritten(lambda x: x.flip(0).cumsum(1).flip(0), floats()),
        rewritten(lambda x: x.flip(1).cumsum(1).flip(0), floats()),
        rewritten(lambda x: x.flip(0, 1).cumsum(1).flip(1), floats()),
        rewritten(lambda x: x.flip(1).cumsum(1), floats()),
        rewritten(input_used_again, floats()),
        rewritten(sums_used_again, floats()),
        rewritten(indices_used, floats()),
        rewritten(segmented, floats(), torch.tensor([0, 3, 64])),
    ]
    assert_expected_inline(
        "\n".join(graphs),
        """\
rev ours.cumsum() rev
rev ours.cumsum() rev
rev ours.cumsum() rev
rev ours.cumsum()
rev ours.cumsum() rev
rev ours.cumsum() rev
rev ours.cummax() [0] [1] rev rev
rev ours.cumsum() rev""",
    )


def test_nothing_is_flipped_or_shifted_past_a_mask_or_a_state():
    x, reset, initial = floats(), floats() > 1.05, floats(64)

    def flipped(x, **options):
        return torch_ext.cumsum(x.flip(0, 1), 1, **options).flip(0, 1)

    def shifted(x, **options):
        return F.pad(torch_ext.cumprod(x, 1, **options), (1, 0), value=1)[:, :-1]

    def with_final(x):
        sums, final = torch_ext.cumsum(x.flip(1), 1, return_final=True)
        return sums.flip(1), final

    graphs = [
        rewritten(lambda x, r: flipped(x, reset=r), x, reset),
        rewritten(lambda x, h: flipped(x, initial=h), x, initial),
        rewritten(lambda x, r: shifted(x, reset=r), x, reset),
        rewritten(lambda x, h: shifted(x, initial=h), x, initial),
        rewritten(with_final, x),
        rewritten(
            lambda x, r, h: torch_ext.cumsum(x.double(), 1, reset=r, initial=h), x, reset, initial
        ),
    ]
    assert_expected_inline(
        "\n".join(graphs),
        """\
rev ours.cumsum() rev
rev ours.cumsum() rev
ours.cumprod() constant_pad_nd slice
ours.cumprod() constant_pad_nd slice
rev ours.cumsum(return_final) [0] [1] rev
ours.cumsum(torch.float64, r_1, h_1)""",
    )


GROW = {
    "pad": lambda x, start: F.pad(x, (1, 0), value=start),
    "cat": lambda x, start: torch.cat([x.new_full((x.size(0), 1), start), x], 1),
}


@pytest.mark.parametrize(
    "name, start", [("cumsum", 0), ("cumprod", 1), ("logcumsumexp", -math.inf)]
)
@pytest.mark.parametrize("grow", GROW)
@pytest.mark.parametrize(
    "order", list(itertools.permutations(["grow", "scan", "drop"])), ids="-".join
)
def test_every_spelling_of_exclusive(name, start, grow, order):
    steps = {
        "grow": lambda x: GROW[grow](x, start),
        "scan": lambda x: getattr(x, name)(1),
        "drop": lambda x: x[:, :-1],
    }

    def model(x):
        for step in order:
            x = steps[step](x)
        return x

    assert rewritten(model, floats(), dynamic=name == "cumsum") == f"ours.{name}(exclusive)"


def test_shifts_with_flips_and_casts():
    def gradient(x, grad):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(F.pad(x.cumsum(1), (1, 0))[:, :-1], x, grad)

    graphs = [
        rewritten(lambda x: F.pad(x.cumsum(0), (0, 0, 1, -1)), floats()),
        rewritten(lambda x: F.pad(x.flip(1).cumsum(1), (1, 0))[:, :-1].flip(1), floats()),
        rewritten(lambda x: F.pad(x.flip(1).cumsum(1).flip(1)[:, 1:], (0, 1)), floats()),
        rewritten(lambda x: F.pad(x.long().flip(1)[:, :-1], (1, 0)).cumsum(1).flip(1), integers()),
        rewritten(gradient, floats(), floats()),
    ]
    assert_expected_inline(
        "\n".join(graphs),
        """\
ours.cumsum(exclusive)
ours.cumsum(exclusive, reverse)
ours.cumsum(exclusive, reverse)
ours.cumsum(exclusive, reverse, torch.int64)
ours.cumsum(exclusive, reverse)""",
    )


def test_shifts_that_do_not_fuse():
    def sums_used_again(x):
        sums = x.cumsum(1)
        return F.pad(sums[:, :-1], (1, 0)), sums[:, -1]

    def reads_past_the_slice(x):
        return F.pad(x.cumsum(1), (1, 0))[:, :-1].as_strided((64,), (129,), 128)

    graphs = [
        rewritten(lambda x: F.pad(x.cumsum(0), (1, 0))[:, :-1], floats()),
        rewritten(lambda x: F.pad(x.cumsum(1), (1, 0))[:-1], floats()),
        rewritten(lambda x: F.pad(x.cumsum(1), (1, 0), value=1)[:, :-1], floats()),
        rewritten(lambda x: F.pad(x.cumprod(1), (1, 0))[:, :-1], floats()),
        rewritten(lambda x: F.pad(x.cumsum(1), (2, 0))[:, :-2], floats()),
        rewritten(lambda x: F.pad(x.cumsum(1), (1, 0))[:, 1:], floats()),
        rewritten(lambda x: F.pad(x.cumsum(1), (0, 1))[:, 1:], floats()),
        rewritten(lambda x: F.pad(x.cumsum(1), (1, 0)), floats()),
        rewritten(lambda x: F.pad(x.cummax(1).values, (1, 0))[:, :-1], floats()),
        rewritten(lambda x: torch.cat([x[:, :1], x.cumsum(1)[:, :-1]], 1), floats()),
        rewritten(lambda x: torch.cat([torch.zeros(64, 1), x.cumsum(1)[:, :-1]], 1), integers()),
        rewritten(sums_used_again, floats()),
        rewritten(reads_past_the_slice, floats()),
    ]
    assert_expected_inline(
        "\n".join(graphs),
        """\
ours.cumsum() constant_pad_nd slice
ours.cumsum() constant_pad_nd slice
ours.cumsum() constant_pad_nd slice
ours.cumprod() constant_pad_nd slice
ours.cumsum() constant_pad_nd slice
ours.cumsum() constant_pad_nd slice
ours.cumsum() constant_pad_nd slice
ours.cumsum() constant_pad_nd
ours.cummax() [0] constant_pad_nd slice
slice ours.cumsum() slice cat
full ours.cumsum() slice cat
ours.cumsum() slice constant_pad_nd select
ours.cumsum() constant_pad_nd slice as_strided""",
    )


def test_casts():
    graphs = [
        rewritten(lambda x: x.float().cumsum(1), floats(dtype=torch.bfloat16)),
        rewritten(lambda x: x.half().cumsum(1), floats()),
        rewritten(lambda x: x.int().cumsum(1), floats() > 1),
        rewritten(lambda x: x.long().cumsum(1), floats() * 3),
        rewritten(lambda x: x.double().logcumsumexp(1), integers()),
    ]
    assert_expected_inline(
        "\n".join(graphs),
        """\
ours.cumsum(torch.float32)
ours.cumsum(torch.float16)
ours.cumsum(torch.int64)
ours.cumsum(torch.int64)
ours.logcumsumexp(torch.float64)""",
    )


def test_a_computed_mask_is_widened_but_an_input_is_not():
    assert (
        rewritten(lambda x: (x > 1).cumsum(1), floats()) == "gt convert_element_type ours.cumsum()"
    )
    assert rewritten(lambda x: x.cumsum(1), floats() > 1) == "ours.cumsum()"


def test_casts_that_do_not_fuse():
    def used_again(x):
        wide = x.double()
        return wide.cumsum(1), wide

    graphs = [
        rewritten(lambda x: x.to(torch.uint8).cumsum(1), integers()),
        rewritten(lambda x: x.to(torch.uint8).cumsum(1), integers(dtype=torch.int8)),
        rewritten(lambda x: x.half().cumsum(1, dtype=torch.float32), floats()),
        rewritten(lambda x: x.exp().half().cumsum(1), floats()),
        rewritten(lambda x: (x > 1).int().cumsum(1), floats()),
        rewritten(lambda x: x.double().cummax(1).values, floats()),
        rewritten(used_again, floats()),
    ]
    assert_expected_inline(
        "\n".join(graphs),
        """\
convert_element_type ours.cumsum()
convert_element_type ours.cumsum()
convert_element_type ours.cumsum(torch.float32)
exp convert_element_type ours.cumsum()
gt convert_element_type ours.cumsum()
convert_element_type ours.cummax() [0]
convert_element_type ours.cumsum()""",
    )
