// The function that launches the GPU kernels for each kind of plan (csrc/plan).
#pragma once

#include "cuda/queue.h"

namespace torch_ext {

struct GcdPlan;
struct ReducePlan;
struct ScanPlan;
struct SelectiveScanBackwardPlan;
struct SelectiveScanPlan;

namespace gpu {

void launch_gcd(const GcdPlan& plan, Queue& queue);
void launch_reduce(const ReducePlan& plan, Queue& queue);
void launch_scan(const ScanPlan& plan, Queue& queue);
void launch_selective_scan(const SelectiveScanPlan& plan, Queue& queue);
void launch_selective_scan_backward(const SelectiveScanBackwardPlan& plan, Queue& queue);

}  // namespace gpu
}  // namespace torch_ext
