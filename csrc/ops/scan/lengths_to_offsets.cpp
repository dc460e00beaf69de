// lengths_to_offsets: a checked sum of integers. It shares the scans' kernels, but has none of
// their arguments and no derivative, so it registers itself.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/batch.h"
#include "ops/operands.h"
#include "ops/scan/shared/layers.h"
#include "plan/device_kernel.h"
#include "plan/scan.h"

namespace torch_ext {
namespace {

// Writes the first of each row of offsets, and tells whether the last are valid. Torch's ops would
// take longer than a small scan does.
template <typename T>
bool finish_rows(const at::Tensor& offsets) {
  const int64_t width = offsets.size(-1);
  bool valid = true;
  for (T *row = offsets.mutable_data_ptr<T>(), *end = row + offsets.numel(); row < end;
       row += width) {
    row[0] = 0;
    valid &= row[width - 1] >= 0;
  }
  return valid;
}

// The kernel leaves -1 from the first bad length on.
void finish_offsets(const at::Tensor& lengths, const at::Tensor& offsets) {
  if (offsets.numel() == 0) return;
  const bool is_int32 = offsets.scalar_type() == at::kInt;
  if (is_int32 ? finish_rows<int32_t>(offsets) : finish_rows<int64_t>(offsets)) return;
  const auto shortest = lengths.min().item<int64_t>();
  TORCH_CHECK(shortest >= 0, "lengths_to_offsets: lengths must not be negative, but one is ",
              shortest);
  throw std::overflow_error(c10::str("lengths_to_offsets: the total does not fit ",
                                     dtype_name(lengths.scalar_type()),
                                     is_int32 ? "; pass lengths.long()" : ""));
}

at::Tensor compute_offsets(const at::Tensor& lengths) {
  const char* op = "lengths_to_offsets";
  check_strided(op, "lengths", lengths);
  const at::ScalarType type = lengths.scalar_type();
  const c10::Device device = lengths.device();
  TORCH_CHECK_TYPE(type == at::kInt || type == at::kLong, op,
                   ": lengths must be int32 or int64, not ", dtype_name(type));
  TORCH_CHECK(lengths.dim() > 0, op, ": lengths must have at least one dimension");
  if (!device.is_meta() && DeviceKernel<ScanPlan>::falls_back_to_cpu(device)) {
    return compute_offsets(lengths.cpu()).to(device);
  }
  c10::SymDimVector shape(lengths.sym_sizes());
  shape.back() += 1;
  at::Tensor offsets = new_output(shape, type, device);
  if (device.is_meta()) return offsets;
  if (!device.is_cpu()) {
    if (lengths.numel() == 0) return offsets.zero_();
    // The last offset is the final state of an exclusive scan. The kernel asserts that it is valid.
    run_scan_kernel(op, ScanKind::CheckedSum, {nullptr, {lengths}, -1, ScanForm::Exclusive},
                    {offsets.slice(-1, 0, -1), {}, offsets.slice(-1, -1)});
    return offsets;
  }
  run_scan_kernel(op, ScanKind::CheckedSum, {nullptr, {lengths}, -1}, {offsets.slice(-1, 1)});
  finish_offsets(lengths, offsets);
  return offsets;
}

at::Tensor vectorize_offsets(const at::Tensor& lengths) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("torch_ext::lengths_to_offsets", "")
                             .typed<decltype(compute_offsets)>();
  const Batch batch;
  if (!batch.varies(lengths)) return op.call(lengths);
  TORCH_CHECK(lengths.dim() > 0, "lengths_to_offsets: lengths must have at least one dimension");
  return batch.wrap(op.call(batch.samples(lengths)));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  using Key = c10::DispatchKey;
  const char* name = "lengths_to_offsets";
  library.def("lengths_to_offsets(Tensor lengths) -> Tensor",
              {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  for (const Key key : kComputingKeys) library.impl(name, torch::dispatch(key, &compute_offsets));
  library.impl(name, torch::dispatch(Key::FuncTorchBatched, &vectorize_offsets));
  library.impl(name, torch::dispatch(Key::Autograd, torch::CppFunction::makeFallthrough()));
}

}  // namespace torch_ext
