import math
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_ext
from torch_ext._extension import build_info


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, *inputs, **options):
    table = torch_ext.onnx.translations()
    model = torch.onnx.export(
        Model(function).eval(), inputs, custom_translation_table=table, verbose=False, **options
    ).model_proto
    onnx.checker.check_model(model, full_check=True)
    assert not model.functions
    assert {node.domain for node in model.graph.node} == {""}
    return model


def session_of(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


def run(model, *inputs):
    session = session_of(model) if isinstance(model, onnx.ModelProto) else model
    feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(y) for y in session.run(None, feed)]


def test_cumsum_is_one_node_with_its_flags():
    flags = [(False, False), (True, False), (False, True), (True, True)]

    def sums(x):
        return [torch_ext.cumsum(x, -1, exclusive=e, reverse=r) for e, r in flags]

    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    model = export(sums, torch.randn(3, 5), dynamic_shapes=((sizes,),))
    assert [node.op_type for node in model.graph.node] == ["CumSum"] * 4
    attributes = [{a.name: a.i for a in node.attribute} for node in model.graph.node]
    assert [(a.get("exclusive", 0), a.get("reverse", 0)) for a in attributes] == flags
    x = torch.randn(4, 9)
    assert_close(run(model, x), sums(x))


def test_scans_of_other_types():
    def scans(mask, lengths, halves, number):
        return [
            torch_ext.cumsum(mask, 0),
            torch_ext.cumsum(lengths, 1),
            torch_ext.cumsum(lengths * 20, 1, dtype=torch.int8),
            torch_ext.cumsum(lengths, 0, dtype=torch.float64, reverse=True),
            torch_ext.cumsum(halves, 0),
            torch_ext.cumsum(number, 0),
            torch_ext.cumsum(number, -1, exclusive=True),
            torch_ext.lengths_to_offsets(lengths),
        ]

    lengths = torch.tensor([[3, 0, 2, 6], [1, 1, 0, 5]], dtype=torch.int32)
    inputs = torch.rand(9) > 0.5, lengths, torch.full((9999,), 0.1).half(), torch.tensor(2.5)
    assert_close(run(export(scans, *inputs), *inputs), scans(*inputs))


def every_option(name, x, gates, reset, offsets, states):
    """Calls along the middle axis of x, which has one entry of `states` per segment."""
    scan, is_extremum = getattr(torch_ext, name), name in ("cummax", "cummin")
    choices = [{}, {"reset": reset}, {"offsets": offsets}, {"reset": reset[0], "offsets": offsets}]
    if not is_extremum:
        choices += [
            {"initial": 0.1},
            {"initial": states[:, 0], "reset": reset},
            {"initial": states, "offsets": offsets},
        ]
    results = []
    for i, options in enumerate([*choices, choices[-1]]):
        options = options | {"reverse": i % 3 == 1 or i == len(choices)}
        if not is_extremum:
            options["return_final"] = i > 0
        if name == "linear_scan":
            results.append(scan(gates if i % 3 else 0.9, x, 1, **options))
        else:
            results.append(
                scan(x, -2, **options, **({} if is_extremum else {"exclusive": i % 2 == 1}))
            )
    return tree_leaves(results)


def inputs_of(*lengths, batch=2):
    x, gates = torch.randn(batch, sum(lengths), 3), torch.rand(sum(lengths), 1)
    offsets = torch_ext.lengths_to_offsets(torch.tensor(lengths, dtype=torch.int32))
    reset = torch.rand(batch, sum(lengths), 1) < 0.2
    return x, gates, reset, offsets, torch.randn(batch, len(lengths), 3, dtype=torch.float64)


@pytest.mark.parametrize(
    "name", ["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin", "linear_scan"]
)
def test_every_scan_matches_at_other_lengths(name):
    free = torch.export.Dim.DYNAMIC
    sizes = ({1: free}, {0: free}, {1: free}, {0: free}, {1: free})
    scans = partial(every_option, name)
    session = session_of(export(scans, *inputs_of(2, 0, 5, 1), dynamic_shapes=(sizes,)))
    for lengths in [(0, 4, 0, 0, 30, 1, 0), (1,), (0, 0)]:
        inputs = inputs_of(*lengths)
        if sum(lengths) > 30:
            inputs[0][0, 5:12, 0] = torch.tensor(
                [-math.inf, -math.inf, 1, 1, math.nan, 0, math.inf]
            )
            inputs[0][1, :3, 1] = inputs[1][4] = -math.inf
        assert_close(run(session, *inputs), scans(*inputs), equal_nan=True)


def test_other_dtypes_and_shapes_in_a_loop():
    def scans(n, half, number, near_zero):
        results = [
            torch_ext.cumprod(n, 1, dtype=torch.int8, initial=3, return_final=True),
            torch_ext.cumsum(n, 0, reset=n > 3, initial=2**53 + 1, return_final=True),
            torch_ext.cummin(n * 2**40, 1, reverse=True),
            torch_ext.cummax(n > 3, 0),
            torch_ext.linear_scan(0.99, half, 0, dtype=torch.float32),
            torch_ext.linear_scan(n > 2, half[:4], 1, initial=number),
            torch_ext.cumprod(number, 0, exclusive=True, return_final=True),
            torch_ext.cummax(number, -1),
            torch_ext.logcumsumexp(near_zero, 0) * 1e22,
        ]
        return tree_leaves(results)

    inputs = torch.randint(1, 9, (3, 4)), torch.rand(500).half(), torch.tensor(2.5)
    inputs = *inputs, torch.tensor([0.0, -50])
    assert_close(run(export(scans, *inputs), *inputs), scans(*inputs))


@pytest.mark.parametrize("opset, operator", [(18, "Scan"), (26, "CumProd")])
def test_cumprod_is_the_standard_operator_where_there_is_one(opset, operator):
    def products(x):
        plain = torch_ext.cumprod(x, 0, exclusive=True, reverse=True)
        # The exporter writes amax as a function of opset 18.
        return [plain.amax(0), *torch_ext.cumprod(x, 1, initial=2.0, return_final=True)]

    x = torch.randn(4, 5)
    model = export(products, x, opset_version=opset)
    assert [n.op_type for n in model.graph.node if n.op_type in ("Scan", "CumProd")] == [
        operator
    ] * 2
    assert_close(run(model, x), products(x))


def test_a_model_that_needs_converting_to_opset_26_gets_a_scan():
    def model(x, grid):
        return [torch_ext.cumprod(F.grid_sample(x, grid, align_corners=True), 2)]

    inputs = torch.rand(1, 1, 3, 3), torch.rand(1, 2, 2, 2)
    assert_close(run(export(model, *inputs, opset_version=26), *inputs), model(*inputs))


def test_gcd_is_a_loop_that_is_exact_at_the_limits():
    sizes = {0: torch.export.Dim.DYNAMIC}
    example = torch.tensor([[4], [6]]), torch.tensor([4, 6, 8])
    model = export(torch_ext.gcd, *example, dynamic_shapes=((sizes, sizes),))
    assert [node.op_type for node in model.graph.node].count("Loop") == 1

    fibonacci = [7540113804746346429, 4660046610375530309]
    edges = [0, 1, -1, 2, 6, -(2**63), 2**63 - 1, -(2**62), 2**53 + 1, *fibonacci]
    values = edges + (torch.randint(-(2**40), 2**40, (40,)) * 360).tolist()
    (result,) = run(model, torch.tensor(values)[:, None], torch.tensor(values))
    expected = [[math.gcd(a, b) for b in values] for a in values]
    assert result.view(torch.uint64).tolist() == expected
    assert run(model, example[0][:0], example[1])[0].shape == (0, 3)


def test_gcd_and_lcm_in_their_other_forms():
    def forms(a, b):
        return [
            torch_ext.gcd(a, b),
            torch_ext.gcd(12, b),
            torch_ext.gcd(b, a[0]),
            torch_ext.lcm(a, b),
            torch_ext.lcm(b, 1000, dtype=torch.int64),
            torch.gcd(a, b),
            torch.lcm(a, b),
        ]

    inputs = torch.arange(-30, 30, dtype=torch.int32), torch.arange(60, dtype=torch.uint8) % 31
    assert_close(run(export(forms, *inputs), *inputs), forms(*inputs))


@pytest.mark.parametrize(
    "named, function",
    [
        ("cummax with dtype torch.uint64", lambda x: torch_ext.cummax(x.to(torch.uint64), 0)[0]),
        ("gcd of uint64", lambda x: torch_ext.gcd(x.to(torch.uint64), 6)),
    ],
)
def test_the_export_names_what_has_no_standard_form(named, function):
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"torch_ext.{named} has no simple form"):
        export(function, torch.ones(3))


@pytest.mark.skipif("selective_scan" not in build_info.families, reason="built without it")
def test_the_export_names_selective_scan():
    with pytest.raises(torch.onnx.OnnxExporterError, match="torch_ext.selective_scan"):
        export(
            lambda x: torch_ext.selective_scan(x, x[0], x[0, 0, 0], x, x), torch.ones(1, 1, 1, 1)
        )


def test_cumsum_passes_onnxs_own_node_tests():
    # Importing an operator's module makes its cases; collect_testcases would make every operator's.
    from onnx.backend.test.case.node import _NodeTestCases, cumsum  # noqa: F401

    cases = [case for case in _NodeTestCases if case.model.graph.node[0].op_type == "CumSum"]
    assert len(cases) >= 7
    for case in cases:
        (operator,) = case.model.graph.node
        flags = {attribute.name: bool(attribute.i) for attribute in operator.attribute}
        for (x, axis), (expected,) in case.data_sets:
            x, axis = torch.from_numpy(x), torch.from_numpy(np.asarray(axis))
            result = torch_ext.cumsum(x, axis, dtype=x.dtype, **flags)
            assert_close(result, torch.from_numpy(expected), rtol=case.rtol, atol=case.atol)
