#include "plan/device_kernel.h"

#include <array>
#include <map>
#include <mutex>
#include <string>

namespace torch_ext {

AnyKernel* kernels_for(const std::type_info& plan) {
  static std::mutex mutex;
  static std::map<std::string, std::array<AnyKernel, c10::COMPILE_TIME_MAX_DEVICE_TYPES>> tables;
  const std::lock_guard<std::mutex> lock(mutex);
  return tables[plan.name()].data();
}

}  // namespace torch_ext
