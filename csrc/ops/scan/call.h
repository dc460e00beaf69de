// One call of any scan op. Every layer takes this, so checks, planning and autograd exist once.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "math/scan/kind.h"

namespace torch_ext {

// Which state an output shows: the one after its position or the one before. Transposed belongs to
// Recurrence, which explains it.
enum class ScanForm : uint8_t { Inclusive, Exclusive, Transposed };

struct ScanCall {
  // The operator's inputs, in its order, then the initial state. Absent ones are undefined.
  static constexpr int kInitial = 3, kTensors = 4;

  ScanKind kind;
  std::array<at::Tensor, kTensors> tensors;
  c10::SymInt dim;
  ScanForm form = ScanForm::Inclusive;
  bool reverse = false;
  at::Tensor offsets = {};
  std::optional<at::ScalarType> dtype = {};

  // The public op that the user called, or whose derivative this is.
  const char* name() const {
    switch (kind) {
      case ScanKind::Sum:
        return "cumsum";
      case ScanKind::CheckedSum:
        return "lengths_to_offsets";
      case ScanKind::Product:
        return "cumprod";
      case ScanKind::Maximum:
      case ScanKind::RecordSum:
        return "cummax";
      case ScanKind::Minimum:
        return "cummin";
      case ScanKind::LogSum:
      case ScanKind::SoftmaxSum:
        return "logcumsumexp";
      default:
        return "linear_scan";
    }
  }
};

struct ScanResult {
  at::Tensor values;
  at::Tensor positions = {};  // For Maximum and Minimum.
};

// Calls the op through the dispatcher: from the top, or from `keys` on.
ScanResult dispatch(const ScanCall& call, std::optional<c10::DispatchKeySet> keys = std::nullopt);

// Checks, allocates and, unless the tensors are meta ones, runs the device's kernel.
ScanResult compute(const ScanCall& call);
void compute_into(const ScanCall& call, const at::Tensor& out);
at::Tensor compute_offsets(const at::Tensor& lengths);

// The op, recorded for reverse and forward mode.
ScanResult differentiate(c10::DispatchKeySet keys, const ScanCall& call);

// The op, under vmap.
ScanResult vectorize(c10::DispatchKeySet keys, const ScanCall& call);

}  // namespace torch_ext
