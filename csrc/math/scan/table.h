// Which operator, with which accumulator, computes each scan. Every device goes through here.
#pragma once

#include "math/dtype.h"
#include "math/scan/extremum.h"
#include "math/scan/kind.h"
#include "math/scan/log_sum.h"
#include "math/scan/product.h"
#include "math/scan/recurrence.h"
#include "math/scan/sum.h"

namespace torch_ext {

// Calls visit(op). Real is the device's lane type of doubles.
template <typename Real, typename Visit>
void with_scan_operator(const ScanFunction& function, Visit&& visit) {
  using Signed = SignedLanes<Real>;
  using Unsigned = UnsignedLanes<Real>;
  constexpr uint64_t kTopBit = uint64_t{1} << 63;
  const DType dtype = function.dtype;

  const auto real_or_complex = [&](auto make) {
    is_complex(dtype) ? visit(make(Complex<Real>{})) : visit(make(Real{}));
  };

  switch (function.kind) {
    case ScanKind::Sum:
      if (is_integer(dtype)) return visit(Sum<Unsigned>{});
      if (dtype == DType::Float64 || dtype == DType::Complex128) {
        return real_or_complex([](auto value) { return DoubleSum<decltype(value)>{}; });
      }
      return real_or_complex([](auto value) { return Sum<decltype(value)>{}; });
    case ScanKind::CheckedSum:
      return visit(CheckedSum<Signed>{{}, dtype == DType::Int32 ? INT32_MAX : INT64_MAX});
    case ScanKind::Product:
      if (is_integer(dtype)) return visit(IntegerProduct<Unsigned>{});
      return real_or_complex([](auto value) { return Product<decltype(value)>{}; });
    case ScanKind::Maximum:
    case ScanKind::Minimum: {
      const uint64_t minimum = function.kind == ScanKind::Minimum ? ~uint64_t{0} : 0;
      if (!is_integer(dtype)) return visit(Extremum<Real>{{}, minimum & kTopBit});
      return visit(Extremum<Signed>{{}, minimum ^ (dtype == DType::UInt64 ? kTopBit : 0)});
    }
    case ScanKind::RecordSum:
      return visit(RecordSum<Real>{});
    case ScanKind::LogSum:
      return real_or_complex([](auto value) { return LogSum<decltype(value)>{}; });
    case ScanKind::SoftmaxSum:
      return real_or_complex([](auto value) { return SoftmaxSum<decltype(value)>{}; });
    case ScanKind::Recurrence:
      return real_or_complex([&](auto value) {
        return Recurrence<decltype(value)>{{}, function.weighted, function.transposed};
      });
  }
}

}  // namespace torch_ext
