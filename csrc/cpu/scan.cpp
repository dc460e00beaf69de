#include "plan/scan.h"

#include <optional>

#include "cpu/isa.h"
#include "cpu/subnormals.h"
#include "plan/device_kernel.h"

namespace torch_ext::cpu {

TORCH_EXT_DECLARE_PER_ISA(void scan(const ScanPlan& plan))

namespace {

void scan(const ScanPlan& plan, c10::Device) {
  // The extrema do no arithmetic. Their values are copies, whatever torch.set_flush_denormal says.
  std::optional<KeepingSubnormals> keeping;
  if (plan.operand[ScanPlan::kPositions].data != nullptr) keeping.emplace();
  TORCH_EXT_FOR_CURRENT_ISA(scan)(plan);
}

const DeviceKernel<ScanPlan> registered(c10::DeviceType::CPU, scan);

}  // namespace
}  // namespace torch_ext::cpu
