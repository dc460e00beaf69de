// gcd and lcm of a run: elements that are consecutive in every operand.
#pragma once

#include "cpu/kernels/gcd_prefetcher.h"
#include "plan/gcd.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// A multiple of this many elements leaves no lane idle.
constexpr int64_t kGcdChunk = 768;

// data[role] points to `count` elements of the dtype of plan.operand[role]. Returns whether every
// result is within the plan's limit.
bool gcd_run(const GcdPlan& plan, char* const (&data)[GcdPlan::kRoles], int64_t count,
             Prefetcher& next);

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
