#pragma once

#include "cpu/isa.h"
#include "plan/gcd.h"

namespace torch_ext::cpu {

// Returns whether every result is within the plan's limit.
TORCH_EXT_DECLARE_PER_ISA(bool gcd(const GcdPlan& plan))

}  // namespace torch_ext::cpu
