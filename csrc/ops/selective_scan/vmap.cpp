#include <ATen/ops/stack.h>

#include "ops/batch.h"
#include "ops/selective_scan/call.h"

namespace torch_ext::selective {
namespace {

// One call, with the samples as further rows of the batch.
Tensors as_rows(Results results, Arguments in, const Batch& batch, int64_t count) {
  const c10::SymInt rows = in[kX].sym_size(0);
  if (in[kReset].defined()) {
    const at::Tensor& reset = in[kReset];
    const at::Tensor all = batch.varies(reset) ? batch.samples(reset, 2) : reset;
    in[kReset] = all.expand_symint({count, rows, in[kX].sym_size(1)}).flatten(0, 1);
  }
  for (const Argument i : {kX, kDt, kB, kC, kInitial}) {
    if (!in[i].defined()) continue;
    c10::SymDimVector shape(in[i].sym_sizes());
    shape.insert(shape.begin(), count);
    in[i] = (batch.varies(in[i]) ? batch.samples(in[i]) : in[i].expand_symint(shape)).flatten(0, 1);
  }
  Tensors out = dispatch(results, in);
  for (at::Tensor& tensor : out) tensor = batch.wrap(tensor.unflatten_symint(0, {count, rows}));
  return out;
}

// A call for each sample, where they differ in what rows share or sum over.
Tensors one_by_one(Results results, const Arguments& arguments, const Batch& batch, int64_t count) {
  std::vector<Tensors> by_result;
  // With no samples, one of zeros gives the shapes.
  for (int64_t sample = 0; sample < std::max<int64_t>(count, 1); ++sample) {
    Arguments in = arguments;
    for (at::Tensor& tensor : in) {
      if (!batch.varies(tensor)) continue;
      tensor = count > 0 ? batch.samples(tensor)[sample] : batch.samples(tensor).sum(0);
    }
    const Tensors out = dispatch(results, in);
    by_result.resize(out.size());
    for (size_t i = 0; i < out.size(); ++i) by_result[i].push_back(out[i]);
  }
  Tensors out;
  for (const Tensors& samples : by_result) {
    out.push_back(batch.wrap(at::stack(samples).narrow(0, 0, count)));
  }
  return out;
}

}  // namespace

Tensors vectorize(Results results, const Arguments& in) {
  const Batch batch;
  const auto varying = std::find_if(in.begin(), in.end(),
                                    [&](const at::Tensor& tensor) { return batch.varies(tensor); });
  if (varying == in.end()) return dispatch(results, in);
  check(in);  // So that an error names the shapes of one sample.
  const int64_t count = batch.samples(*varying).sym_size(0).guard_int(__FILE__, __LINE__);
  const bool rows_fit = results != Results::Gradients && !batch.varies(in[kA]) &&
                        !batch.varies(in[kD]) && !batch.varies(in[kOffsets]);
  return rows_fit ? as_rows(results, in, batch, count) : one_by_one(results, in, batch, count);
}

}  // namespace torch_ext::selective
