// Each device's file registers its own kernel for a plan, so adding a device edits nothing else:
//
//   const DeviceKernel<ScanPlan> registered(c10::DeviceType::CUDA, &launch_scan);
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

namespace torch_ext {

// Visible outside the extension, so that another library can supply a device's kernel.
template <typename Plan>
class __attribute__((visibility("default"))) DeviceKernel {
 public:
  // The kernel makes `device` current itself.
  using Function = void (*)(const Plan& plan, c10::Device device);

  DeviceKernel(c10::DeviceType type, Function function) { slot(type) = function; }

  static Function of(c10::DeviceType type) { return slot(type); }

  static void run(const Plan& plan, c10::Device device) { slot(device.type())(plan, device); }

  // Whether `device` has no kernel, so that the caller must compute on the CPU. Warns once.
  static bool falls_back_to_cpu(c10::Device device) {
    if (slot(device.type()) != nullptr) return false;
    TORCH_WARN_ONCE("torch_ext was built without kernels for ",
                    c10::DeviceTypeName(device.type(), true),
                    " tensors, so they are copied to the CPU and back");
    return true;
  }

 private:
  static Function& slot(c10::DeviceType type) {
    static Function table[c10::COMPILE_TIME_MAX_DEVICE_TYPES] = {};
    return table[static_cast<int>(type)];
  }
};

}  // namespace torch_ext
