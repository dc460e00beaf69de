// Finds a scan's operator in the table of kind.h. Every device goes through here.
#pragma once

#include <stdexcept>

#include "math/scan/extremum.h"
#include "math/scan/log_sum.h"
#include "math/scan/product.h"
#include "math/scan/recurrence.h"
#include "math/scan/softmax_correction.h"
#include "math/scan/sum.h"

namespace torch_ext {

template <typename Op, typename... Others, typename Visit>
void with_first_accepting(const ScanFunction& function, Visit& visit) {
  if (Op::accepts(function.dtype)) {
    Op op{};
    op.configure(function);
    visit(op);
  } else if constexpr (sizeof...(Others) > 0) {
    with_first_accepting<Others...>(function, visit);
  } else {
    throw std::invalid_argument("torch_ext: this scan has no operator for the result's dtype");
  }
}

// Calls visit(op). Real is the device's lane type of doubles.
template <typename Real, typename Visit>
void with_scan_operator(const ScanFunction& function, Visit&& visit) {
  using Signed = SignedLanes<Real>;
  using Unsigned = UnsignedLanes<Real>;
  switch (function.kind) {
#define TORCH_EXT_CASE(kind, ...) \
  case ScanKind::kind:            \
    return with_first_accepting<__VA_ARGS__>(function, visit);
    TORCH_EXT_SCANS(TORCH_EXT_CASE)
#undef TORCH_EXT_CASE
  }
}

}  // namespace torch_ext
