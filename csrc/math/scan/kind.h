// The table of scans, and the enum that identifies one at run time.
#pragma once

#include "math/dtype.h"

// A row gives a kind of scan, and then the operators (see operator.h) that compute it. The first
// one that accepts the result's dtype is used. An operator's argument is the type that it
// accumulates in: Real (double), Complex<Real>, Signed (int64) or Unsigned (uint64). The build
// reads this table too, and compiles the CPU's loops for each operator into an object file of its
// own.
#define TORCH_EXT_SCANS(ROW)                                                        \
  ROW(Sum, Sum<Unsigned>, DoubleSum<Real>, DoubleSum<Complex<Real>>, Sum<Real>,     \
      Sum<Complex<Real>>)                                                           \
  ROW(CheckedSum, CheckedSum<Signed>)                                               \
  ROW(Product, IntegerProduct<Unsigned>, Product<Real>, Product<Complex<Real>>)     \
  /* A product stored in doubles for their range, with its input's precision. */    \
  ROW(WideProduct, Product<Real>, Product<Complex<Real>>)                           \
  ROW(Maximum, Extremum<Signed>, Extremum<Real>)                                    \
  ROW(Minimum, Extremum<Signed>, Extremum<Real>)                                    \
  ROW(RecordSum, RecordSum<Real>)                                                   \
  ROW(LogSum, LogSum<Real>, LogSum<Complex<Real>>)                                  \
  ROW(SoftmaxSum, SoftmaxSum<Real>, SoftmaxSum<Complex<Real>>)                      \
  ROW(SoftmaxCorrection, SoftmaxCorrection<Real>, SoftmaxCorrection<Complex<Real>>) \
  ROW(Recurrence, Recurrence<Real>, Recurrence<Complex<Real>>)

namespace torch_ext {

#define TORCH_EXT_KIND(kind, ...) kind,
enum class ScanKind : uint8_t { TORCH_EXT_SCANS(TORCH_EXT_KIND) };
#undef TORCH_EXT_KIND

struct ScanFunction {
  ScanKind kind;
  DType dtype;  // Of the result.
  // See Recurrence.
  bool weighted = false;
  bool transposed = false;
};

}  // namespace torch_ext
