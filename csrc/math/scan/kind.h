// Names a scan operator at run time, for code that does not need its mathematics.
#pragma once

#include "math/dtype.h"

namespace torch_ext {

enum class ScanKind : uint8_t {
  Sum,
  CheckedSum,
  Product,
  Maximum,
  Minimum,
  RecordSum,
  LogSum,
  SoftmaxSum,
  Recurrence,
};

struct ScanFunction {
  ScanKind kind;
  DType dtype;  // Of the result.
  // See Recurrence.
  bool weighted = false;
  bool transposed = false;
};

}  // namespace torch_ext
