import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import torch_ext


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


def run(model, *inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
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
        ("cumsum with offsets", lambda x: torch_ext.cumsum(x, 0, offsets=torch.tensor([0, 1, 3]))),
        ("logcumsumexp", lambda x: torch_ext.logcumsumexp(x, 0)),
        ("linear_scan", lambda x: torch_ext.linear_scan(0.5, x, 0)),
        ("gcd of uint64", lambda x: torch_ext.gcd(x.to(torch.uint64), 6)),
    ],
)
def test_the_export_names_what_has_no_standard_form(named, function):
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"torch_ext.{named} has no simple form"):
        export(function, torch.ones(3))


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
