#include "plan/selective_scan.h"
#include "cpu/isa.h"
#include "plan/device_kernel.h"

namespace torch_ext::cpu {

TORCH_EXT_DECLARE_PER_ISA(void selective_scan(const SelectiveScanPlan& plan))
TORCH_EXT_DECLARE_PER_ISA(void selective_scan_backward(const SelectiveScanBackwardPlan& plan))

namespace {

const DeviceKernel<SelectiveScanPlan> forward(c10::DeviceType::CPU, [](const auto& plan, auto) {
  TORCH_EXT_FOR_CURRENT_ISA(selective_scan)(plan);
});

const DeviceKernel<SelectiveScanBackwardPlan> backward(c10::DeviceType::CPU, [](const auto& plan,
                                                                                auto) {
  TORCH_EXT_FOR_CURRENT_ISA(selective_scan_backward)(plan);
});

}  // namespace
}  // namespace torch_ext::cpu
