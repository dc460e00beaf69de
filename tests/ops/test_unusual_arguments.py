"""Whatever form each argument of each op takes, the result is right or the error is clear."""

import inspect
import random
import re

import numpy as np
import pytest
import scan_reference as ref
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves

import torch_ext
from torch_ext.graph.table import OPS

NAMES = [op.name for op in OPS if not op.name.startswith("_")]
pytestmark = [
    pytest.mark.once,
    pytest.mark.parametrize("name", NAMES),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:Sparse CSR"),
    pytest.mark.filterwarnings("ignore:Casting complex values to real", "ignore:ComplexHalf"),
]


class Marked(torch.Tensor):
    pass


def negated(x):
    return torch._neg_view(-x) if x.dtype.is_signed else x


def made_in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


# Each gives another tensor with the same values.
FORMS = {
    "plain": torch.clone,
    "conjugate": lambda x: x.conj().resolve_conj().conj(),
    "negative": negated,
    "subclass": lambda x: x.clone().as_subclass(Marked),
    "wrapper": lambda x: TwoTensor(x.clone(), x.clone()),
    "parameter": lambda x: torch.nn.Parameter(x.clone(), requires_grad=False),
    "inference": made_in_inference_mode,
}
REFUSED_FORMS = {
    "Sparse": torch.Tensor.to_sparse,
    "SparseCsr": lambda x: x.reshape(1, -1).to_sparse_csr(),
    "nested": lambda x: torch.nested.nested_tensor([x]),
    "nested, jagged": lambda x: torch.nested.nested_tensor([x.flatten()], layout=torch.jagged),
}


def draw_arguments(rng, name, device="cpu"):
    """Valid ones, by name. Operands may repeat their elements through their strides."""
    shape = [rng.choice([0, 1, 2, 3, 3, 9, 9, 40]) for _ in range(rng.choice([1, 1, 2, 2, 3]))]
    parameters = inspect.signature(getattr(torch_ext, name)).parameters

    def operand(dtypes):
        dtype = rng.choice(dtypes)
        memory = ref.draw_values([40 * 3 * 3], dtype, device)
        if "dim" not in parameters:
            memory = torch.randint_like(memory, 11)
        if rng.random() < 0.4:
            return memory.as_strided(shape, [rng.randrange(4) for _ in shape])
        values = memory[torch.randint(len(memory), shape)]
        return ref.scattered(rng, values)[0]

    if name == "lengths_to_offsets":
        return {"lengths": operand([torch.int32, torch.int64])}
    if "dim" not in parameters:
        arguments = {key: operand(ref.INTEGERS[1:]) for key in "ab"}
    else:
        dtypes = [dtype for dtype in ref.DTYPES[name] if dtype not in ref.UNSIGNED]
        dim = rng.randrange(-len(shape), len(shape))
        arguments = {key: operand(dtypes) for key in ("x", "a", "b") if key in parameters}
        arguments |= {"dim": dim, "offsets": ref.draw_offsets(rng, shape[dim], device)}
        arguments |= {k: rng.random() < 0.5 for k in ("exclusive", "reverse") if k in parameters}
        arguments["reset"] = ~operand([torch.bool])
        if "initial" in parameters:
            del shape[dim]
            arguments["initial"] = operand(
                [arguments["x"].dtype] if "x" in arguments else ref.FLOATS
            )
    if "out" in parameters:
        arguments["out"] = torch.zeros_like(getattr(torch_ext, name)(**arguments))
    return arguments


def tensor_names(arguments):
    return [key for key, value in arguments.items() if torch.is_tensor(value)]


def test_views_subclasses_and_inference_mode_change_no_bit(name, device):
    function = getattr(torch_ext, name)
    for rng in ref.draws(name, "forms", 60):
        arguments = draw_arguments(rng, name, device)
        for key in ("offsets", "reset", "initial", "out"):
            if rng.random() < 0.5:
                arguments.pop(key, None)
        keys = tensor_names(arguments)
        expected = function(
            **arguments | {key: arguments[key].contiguous().clone() for key in keys}
        )
        in_inference_mode = rng.random() < 0.3
        # One kind of subclass at a time, and an `out` that can hold what the inputs give.
        forms = sorted(FORMS.keys() - {rng.choice(["subclass", "wrapper"])})
        chosen = {key: rng.choice(forms) for key in keys if rng.random() < 0.7}
        if "out" in keys and "wrapper" in chosen.values():
            chosen["out"] = "wrapper"
        elif chosen.get("out") == "inference":
            in_inference_mode = True
        arguments |= {key: FORMS[form](arguments[key]) for key, form in chosen.items()}
        with torch.inference_mode(in_inference_mode):
            got = function(**arguments)
        results = tree_leaves(arguments.get("out", got))
        for result, wanted in zip(results, tree_leaves(expected), strict=True):
            result = result.b if isinstance(result, TwoTensor) else result.as_subclass(torch.Tensor)
            torch.testing.assert_close(result, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("form", REFUSED_FORMS)
def test_other_layouts_are_refused_by_name(name, form):
    if form == "nested, jagged" and name not in ("gcd", "lcm"):
        pytest.skip("the scans take jagged tensors")
    arguments = draw_arguments(random.Random(1), name)
    for key in tensor_names(arguments):
        odd = REFUSED_FORMS[form](torch.ones(3, dtype=arguments[key].dtype))
        with pytest.raises(RuntimeError, match=f"{name}: {key} .*{form.split(',')[0]}"):
            getattr(torch_ext, name)(**arguments | {key: odd})


def test_wrong_python_types_are_refused_by_name(name):
    arguments = draw_arguments(random.Random(1), name)
    function = getattr(torch_ext, name)
    for key, parameter in inspect.signature(function).parameters.items():
        for value in ["0", [0], *[None] * (parameter.default is parameter.empty)]:
            with pytest.raises(TypeError, match=f"^{name}: {key} must be .*, not \\w+$"):
                function(**arguments | {key: value})
            with pytest.raises(RuntimeError, match=name):
                getattr(torch.ops.torch_ext, name)(**arguments | {key: value})


def test_any_mix_of_dtypes_is_taken_or_refused_by_the_op(name):
    every = [*ref.DTYPES["cumsum"], torch.float8_e5m2, torch.complex32]
    function, refusals = getattr(torch_ext, name), []
    for rng in ref.draws(name, "dtypes", 100):
        arguments = draw_arguments(rng, name)
        key, dtype = rng.choice(tensor_names(arguments)), rng.choice(every)
        arguments[key] = arguments[key].to(dtype)
        try:
            got = function(**arguments)
        except (TypeError, OverflowError) as error:
            refusals.append(str(error))
            continue
        out = arguments.pop("out", None)
        assert out is None or got is out
        dense = arguments | {key: arguments[key].contiguous() for key in tensor_names(arguments)}
        expected = function(**dense, **({} if out is None else {"dtype": out.dtype}))
        for result, wanted in zip(tree_leaves(got), tree_leaves(expected), strict=True):
            assert result.dtype == wanted.dtype
            np.testing.assert_equal(result.tolist(), wanted.tolist())
    assert 0 < len(refusals) < 100
    assert all(re.match(f"{name}: .*(int|float|complex|bool)", words) for words in refusals)


def test_torch_ops_takes_the_same_names(name):
    arguments = draw_arguments(random.Random(2), name)
    arguments.pop("out", None)
    op, expected = getattr(torch.ops.torch_ext, name), getattr(torch_ext, name)(**arguments)
    shuffled = dict(reversed(arguments.items()))
    for call in (op, op.default):
        np.testing.assert_equal(*(tree_leaves(x)[0].tolist() for x in (call(**shuffled), expected)))
        for wrong in ({**arguments, "axis": 0}, dict(list(arguments.items())[1:])):
            with pytest.raises(RuntimeError, match="torch_ext::"):
                call(**wrong)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* deprecated")
def test_torchscript_compiles_a_call(name):
    arguments = draw_arguments(random.Random(2), name)
    arguments.pop("out", None)
    parameters = ", ".join(f"{key}: {type(value).__name__}" for key, value in arguments.items())
    call = f"torch.ops.torch_ext.{name}({', '.join(f'{key}={key}' for key in arguments)})"
    scripted = torch.jit.CompilationUnit(f"def run({parameters}):\n    return {call}\n").run
    assert f"torch_ext::{name}" in str(scripted.graph)
    results = scripted(**arguments), getattr(torch_ext, name)(**arguments)
    np.testing.assert_equal(*(tree_leaves(result)[0].tolist() for result in results))


def test_out_works_under_functionalize(name):
    arguments = draw_arguments(random.Random(3), name)
    function, out = getattr(torch_ext, name), arguments.pop("out", None)
    options = {} if out is None else {"out": out}
    got = torch.func.functionalize(lambda given: function(**given))(arguments | options)
    expected = tree_leaves(function(**arguments))[0].tolist()
    np.testing.assert_equal(tree_leaves(got)[0].tolist(), expected)
    assert out is None or np.array_equal(out.tolist(), expected, equal_nan=True)
