// A gcd or lcm as a kernel receives it: checked, allocated and not empty.
#pragma once

#include "math/dtype.h"
#include "plan/layout.h"

namespace torch_ext {

struct GcdPlan {
  enum Role { kOutput, kA, kB, kRoles };

  struct Operand {
    void* data = nullptr;
    DType dtype = DType::Bool;
  };

  // Each has its own integer dtype, and an input may be bool. Inputs are never cast: the kernel
  // works on their magnitudes. The output may be an input itself, and overlaps nothing else.
  Operand operand[kRoles];
  Layout<kRoles> layout;

  // If operand kB has no data, it is a constant with this magnitude and strides of zero. Its dtype
  // is then the one that the call gave the constant.
  uint64_t constant = 0;

  bool lcm = false;

  // Whether the kernel must compute in 64 bits: an input is that wide, or the output of an lcm is.
  bool wide = false;

  // A result above this is an error: the CPU kernel throws std::overflow_error, and a GPU kernel
  // asserts. Results up to it are stored as their low bits.
  uint64_t limit = 0;
};

}  // namespace torch_ext
