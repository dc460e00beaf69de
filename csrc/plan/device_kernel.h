// A plan is a plain struct that describes one call to a kernel. Each device's file registers its
// own kernel for a type of plan, so adding a device edits nothing else:
//
//   const DeviceKernel<ScanPlan> registered(c10::DeviceType::CUDA, &launch_scan);
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <typeinfo>

namespace torch_ext {

// A plan's kernels, by device type. Exported, so that another library can supply one.
using AnyKernel = void (*)();
C10_EXPORT AnyKernel* kernels_for(const std::type_info& plan);

template <typename Plan>
class DeviceKernel {
 public:
  // The kernel makes `device` current itself.
  using Function = void (*)(const Plan& plan, c10::Device device);

  DeviceKernel(c10::DeviceType type, Function function) {
    slot(type) = reinterpret_cast<AnyKernel>(function);
  }

  static Function of(c10::DeviceType type) { return reinterpret_cast<Function>(slot(type)); }

  static void run(const Plan& plan, c10::Device device) { of(device.type())(plan, device); }

  // Whether `device` has no kernel, so that the caller must compute on the CPU. Warns once.
  static bool falls_back_to_cpu(c10::Device device) {
    if (slot(device.type()) != nullptr) return false;
    TORCH_WARN_ONCE("torch_ext was built without kernels for ",
                    c10::DeviceTypeName(device.type(), true),
                    " tensors, so they are copied to the CPU and back");
    return true;
  }

 private:
  static AnyKernel& slot(c10::DeviceType type) {
    static AnyKernel* const table = kernels_for(typeid(Plan));
    return table[static_cast<int>(type)];
  }
};

}  // namespace torch_ext
