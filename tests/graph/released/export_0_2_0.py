"""Writes 0_2_0.pt2 beside this file: every overload of that release, and the results it gave.

Run it only with release 0.2.0 installed.
"""

import json
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import torch_ext  # noqa: F401

ops = torch.ops.torch_ext


class EveryOverload(torch.nn.Module):
    def forward(self, x, lengths):
        offsets = ops.lengths_to_offsets(lengths)
        results = [offsets]
        for scan in (ops.cumsum, ops.cumprod, ops.logcumsumexp):
            results.append(scan(x, 1, True, True, offsets, torch.float64))
            results.append(scan.out(x, 0, out=torch.empty_like(x)))
        sums, (_, indices) = ops.logcumsumexp(x, 1), ops.cummax(x, 1, False, offsets)
        results += [
            indices,
            ops.cummin(x, 1, True),
            ops.linear_scan(x[0], x, 1, x[:, 0], True, offsets),
            ops.linear_scan.Scalar(0.9, x, 0),
            *(ops._recurrence(x, x[1], 1, None, sums, form, True, offsets) for form in range(3)),
            ops._recurrence(x, x, 1, x[:, 1], None, 1, False, None),
            ops._softmax_sum(x, sums, x, 1, False, True, None),
            ops._record_sum(x, indices, 1, True, offsets),
        ]
        results += [ops.reduce_ranks(x, "MAX"), torch.empty_like(x[0])]
        ops.reduce_ranks_into(x, "SUM", 1.0, results[-1])
        for op in (ops.gcd, ops.lcm):
            for a, b in [(lengths, offsets[1:]), (lengths, 6), (4, lengths), (4, 6)]:
                results.append(op(a, b, dtype=torch.int64))
                results.append(op(a, b, out=torch.empty_like(results[-1])))
        return tree_leaves(results)


if __name__ == "__main__":
    inputs = torch.arange(14.0).view(2, 7).sin(), torch.tensor([2, 0, 5], dtype=torch.int32)
    program = torch.export.export(EveryOverload(), inputs)
    for node in program.graph.nodes:  # The rest of the metadata names local files.
        node.meta = {key: value for key, value in node.meta.items() if key == "val"}
        if node.op == "call_function":
            node.meta["nn_module_stack"] = {}
    results = [(str(y.dtype), y.tolist()) for y in EveryOverload()(*inputs)]
    path = Path(__file__).with_name("0_2_0.pt2")
    torch.export.save(program, path, extra_files={"results.json": json.dumps(results)})
