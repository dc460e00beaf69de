// A scan as a kernel receives it: checked, allocated and not empty. A line is the elements along
// the scanned axis that share all their other indices, and `offsets` cut it into segments.
#pragma once

#include "math/scan/kind.h"
#include "plan/layout.h"

namespace torch_ext {

struct ScanPlan {
  // An operand's role is its index in `operand`. Any but kOutput and the first input may be absent.
  enum Role {
    // Has function.dtype. It may be input 0 itself, and overlaps nothing else.
    kOutput,
    // int64: where each extremum lies.
    kPositions,
    // Written for each segment that is not empty: the state after the last element scanned, also in
    // an exclusive scan. For Recurrence it is h alone, whether or not the scan is weighted or
    // transposed. It is float64, complex128, or function.dtype if that is an integer.
    kFinal,
    // The state before each segment, as a value like the outputs (a logarithm for LogSum). It may
    // have any dtype, and is not rounded to function.dtype.
    kInitial,
    // bool. Where it is true, the state becomes the identity (not kInitial) before that position's
    // element is combined. Recurrence then ignores that position's gate, unless it is transposed.
    kReset,
    // kInput + i is the operator's input i. Input 0 is first cast to function.dtype, as torch's
    // `dtype=` does, unless the operator is Recurrence. The others go straight to the accumulator.
    kInput,
    kRoles = kInput + 3
  };

  struct Operand {
    void* data = nullptr;  // Null if the scan has no such operand.
    DType dtype = DType::Bool;
    // Elements from one position to the next; for kInitial and kFinal, from one segment to the
    // next.
    int64_t step = 0;
  };

  ScanFunction function;
  Operand operand[kRoles];

  bool exclusive = false;
  bool reverse = false;

  int64_t length = 0;
  Layout<kRoles> lines;  // Every dimension but the scanned one.

  // Null, or segments + 1 contiguous int32 or int64 boundaries at which every line restarts. On
  // the CPU they are known to run from 0 to length without decreasing. A GPU kernel must assert
  // that itself, and stay in bounds whatever they hold.
  const void* offsets = nullptr;
  DType offsets_dtype = DType::Int64;
  int64_t segments = 1;
};

}  // namespace torch_ext
