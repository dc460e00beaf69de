#include "cuda/torch/queue.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <vector>

namespace torch_ext::gpu {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

Architecture architecture_of([[maybe_unused]] int device) {
#if defined(TORCH_EXT_DTK)
  return Architecture::Hygon;
#elif defined(USE_ROCM)
  return attribute(cudaDevAttrWarpSize, device) == 32 ? Architecture::Rdna : Architecture::Cdna;
#else
  // Blackwell's data-centre parts have Hopper's shared memory; its others have Ampere's.
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  if (major == 9 || major == 10) return Architecture::Hopper;
  return major < 8 ? Architecture::Turing : Architecture::Ampere;
#endif
}

const Hardware& hardware_of(c10::Device device) {
  static const std::vector<Hardware> devices = [] {
    std::vector<Hardware> found;
    for (int i = 0; i < c10::cuda::device_count(); ++i) {
      found.push_back(
          {tuning_for(architecture_of(i)), attribute(cudaDevAttrMultiProcessorCount, i)});
    }
    return found;
  }();
  return devices.at(device.index());
}

}  // namespace

TorchQueue::TorchQueue(c10::Device device)
    : guard_(device),
      hardware_(hardware_of(device)),
      stream_(c10::cuda::getCurrentCUDAStream(device.index()).stream()) {}

void* TorchQueue::allocate(size_t bytes) {
  scratch_ = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
  return scratch_.get();
}

void TorchQueue::check_launch() const { C10_CUDA_KERNEL_LAUNCH_CHECK(); }

}  // namespace torch_ext::gpu
