// A selective scan and its backward pass as kernels receive them: checked and allocated. Only
// `length` may be zero. math/selective_scan.h has the recurrence.
#pragma once

#include "math/dtype.h"

namespace torch_ext {

struct SelectiveScanPlan {
  // The limit exists because a GPU block must hold a few steps of B and C in shared memory.
  static constexpr int kMaxStates = 256;

  // Strides are in elements, and zero along an axis that the operand lacks.
  struct Operand {
    void* data = nullptr;  // Null if absent.
    DType dtype = DType::Float32;
    int64_t row = 0;   // Along the batch.
    int64_t step = 0;  // Along time; for `initial` and `final`, along the segments.
    int64_t head = 0;  // For B and C, along the groups.
    int64_t width = 0;
    int64_t state = 0;
  };

  int64_t batch = 0, length = 0, heads = 0, width = 0, groups = 0;
  int states = 0;
  DType state_dtype = DType::Float32;  // Float64 if any operand is.
  bool decay_per_state = false;        // Whether A is [heads, state].

  Operand x, dt, A, B, C;
  Operand D, initial, reset;  // Optional.

  Operand y;      // Contiguous.
  Operand final;  // Optional; contiguous, of state_dtype.

  // Null, or segments + 1 contiguous boundaries. On the CPU they are known to run from 0 to length
  // without decreasing. A GPU kernel must assert that itself, and stay in bounds whatever they
  // hold.
  const int64_t* offsets = nullptr;
  int64_t segments = 1;
};

struct SelectiveScanBackwardPlan {
  using Operand = SelectiveScanPlan::Operand;

  SelectiveScanPlan forward;  // Without y and final.

  Operand grad_y, grad_final;  // Absent ones are zero.

  // The results are contiguous, and all but grad_x have state_dtype.
  Operand grad_x, grad_dt;
  // These start as zeros, and the kernel adds to them in an order that only the shapes decide.
  Operand grad_B, grad_C;
  Operand grad_A;        // [batch, heads] or [batch, heads, state]: the caller sums the rows.
  Operand grad_D;        // Optional; [batch, heads, width].
  Operand grad_initial;  // Optional; of initial's shape.
};

}  // namespace torch_ext
