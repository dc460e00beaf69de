#include "plan/scan.h"
#include "cpu/isa.h"
#include "plan/device_kernel.h"

namespace torch_ext::cpu {

TORCH_EXT_DECLARE_PER_ISA(void scan(const ScanPlan& plan))

namespace {

const DeviceKernel<ScanPlan> registered(c10::DeviceType::CPU,
                                        [](const ScanPlan& plan, c10::Device) {
                                          TORCH_EXT_FOR_CURRENT_ISA(scan)(plan);
                                        });

}  // namespace
}  // namespace torch_ext::cpu
