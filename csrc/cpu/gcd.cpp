#include "cpu/gcd.h"

#include <stdexcept>

#include "plan/device_kernel.h"

namespace torch_ext::cpu {
namespace {

void launch(const GcdPlan& plan, c10::Device) {
  if (!TORCH_EXT_FOR_CURRENT_ISA(gcd)(plan)) throw std::overflow_error("result above the limit");
}

const DeviceKernel<GcdPlan> registered(c10::DeviceType::CPU, &launch);

}  // namespace
}  // namespace torch_ext::cpu
