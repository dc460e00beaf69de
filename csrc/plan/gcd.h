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

  // If kB has no data, every element of it has this magnitude. Its dtype is then that of kA if
  // that can hold the value, and its strides are zero.
  uint64_t constant = 0;

  bool lcm = false;

  // Whether the work needs 64-bit words: an input has them, or an lcm's output does.
  bool wide = false;

  // A result above this is an error: the CPU kernel throws std::overflow_error, and a GPU kernel
  // asserts. Results up to it are stored as their low bits.
  uint64_t limit = 0;
};

}  // namespace torch_ext
