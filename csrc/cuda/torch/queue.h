// Connects a kernel to torch. Each op's .cpp file in this folder is one line:
//
//   const auto registered = register_kernel<ScanPlan, launch_scan>();
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>

#include "cuda/queue.h"
#include "plan/device_kernel.h"

namespace torch_ext::gpu {

// torch's current stream on a device, with that device made current.
class TorchQueue final : public Queue {
 public:
  explicit TorchQueue(c10::Device device);

  const Hardware& hardware() const override { return hardware_; }
  void* stream() const override { return stream_; }
  void* allocate(size_t bytes) override;
  void check_launch() const override;

 private:
  c10::DeviceGuard guard_;
  const Hardware& hardware_;
  void* stream_;
  // Freed before the kernel ends, which is safe: the allocator reuses it only on the same stream.
  c10::DataPtr scratch_;
};

// ROCm's torch also calls its devices CUDA.
template <typename Plan, void (*kLaunch)(const Plan&, Queue&)>
DeviceKernel<Plan> register_kernel() {
  return {c10::kCUDA, [](const Plan& plan, c10::Device device) {
            TorchQueue queue(device);
            kLaunch(plan, queue);
          }};
}

}  // namespace torch_ext::gpu
