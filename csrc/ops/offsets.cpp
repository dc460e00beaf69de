#include "ops/offsets.h"

#include <algorithm>

#include "ops/operands.h"

namespace torch_ext {
namespace {

template <typename T>
void check_offset_values(const char* op, const T* offsets, int64_t count, int64_t length) {
  TORCH_CHECK(offsets[0] == 0 && offsets[count - 1] == length, op, ": offsets must run from 0 to ",
              length, ", the length of the scanned axis, but run from ", offsets[0], " to ",
              offsets[count - 1]);
  const int64_t i = std::is_sorted_until(offsets, offsets + count) - offsets;
  TORCH_CHECK(i == count, op, ": offsets must not decrease, but offsets[", i - 1, "] is ",
              offsets[i - 1], " and offsets[", i, "] is ", offsets[i]);
}

}  // namespace

void check_offsets(const char* op, const at::Tensor& offsets) {
  const at::ScalarType type = offsets.scalar_type();
  TORCH_CHECK_TYPE(type == at::kInt || type == at::kLong, op,
                   ": offsets must be int32 or int64, not ", dtype_name(type));
  TORCH_CHECK(offsets.dim() == 1, op, ": offsets must have one dimension, not shape ",
              offsets.sym_sizes());
}

void check_offset_values(const char* op, const at::Tensor& offsets, int64_t length) {
  if (offsets.scalar_type() == at::kInt) {
    check_offset_values(op, offsets.const_data_ptr<int32_t>(), offsets.numel(), length);
  } else {
    check_offset_values(op, offsets.const_data_ptr<int64_t>(), offsets.numel(), length);
  }
}

}  // namespace torch_ext
