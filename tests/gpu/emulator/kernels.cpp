// Lets the emulated GPU take the place of the CPU's kernels. emulation.py calls the C functions.

#include "cuda/kernels.h"

#include <cstring>
#include <memory>
#include <stdexcept>

#include "machine.h"
#include "plan/device_kernel.h"
#include "plan/gcd.h"
#include "plan/reduce.h"
#include "plan/scan.h"
#include "plan/selective_scan.h"

namespace torch_ext::gpu {
namespace {

// Mirrored in emulation.py. A negative field is drawn anew for each launch.
struct Settings {
  int64_t seed;
  int order, architecture, only_blocks;
  const char* removed_barrier;
  const void* offsets;  // Replaces a scan's, which the CPU would not let through if invalid.
};

constexpr int kArchitectures = static_cast<int>(Architecture::Hygon) + 1;

Settings settings;
int64_t launches = 0;

int draw(int setting, int choices) { return setting >= 0 ? setting : machine.random() % choices; }

struct FailedAssertion : std::runtime_error {
  using runtime_error::runtime_error;
};

class EmulatedQueue final : public Queue {
 public:
  EmulatedQueue() {
    // Beyond the table are tiles so small that a short line spans many.
    const int architecture = draw(settings.architecture, 2 * kArchitectures);
    hardware_.tuning = architecture < kArchitectures
                           ? tuning_for(static_cast<Architecture>(architecture))
                           : Tuning{2 << (architecture - kArchitectures), 20 << 10, 32, 4};
    hardware_.multiprocessors = 1 << 2 * draw(-1, 4);
    if (settings.architecture < 0 && draw(-1, 4) == 0) hardware_.max_blocks = 3;
    machine.starts_blocks_in_order = architecture <= static_cast<int>(Architecture::Hopper);
    machine.block_order = static_cast<Order>(draw(settings.order, 3));
    machine.thread_order = static_cast<Order>(draw(settings.order, 3));
    machine.resident_blocks = 1 << draw(-1, 5);
    ++launches;
  }

  const Hardware& hardware() const override { return hardware_; }
  void* stream() const override { return nullptr; }

  void* allocate(size_t bytes) override {
    scratch_.reset(new char[bytes]);
    return std::memset(scratch_.get(), 0xFF, bytes);
  }

  void check_launch() const override {
    const std::string message = std::exchange(machine.failed_assertion, "");
    if (!message.empty()) throw FailedAssertion(message);
  }

 private:
  Hardware hardware_;
  std::unique_ptr<char[]> scratch_;
};

// The tests of the CPU's OverflowError then show exactly when the GPU asserts.
void launch_gcd_or_overflow(const GcdPlan& plan, Queue& queue) {
  try {
    launch_gcd(plan, queue);
  } catch (const FailedAssertion& failure) {
    throw std::overflow_error(failure.what());
  }
}

// lengths_to_offsets gives a CPU an inclusive scan into all offsets but the first. It gives a GPU
// an exclusive one into all but the last, which is the final state.
void plan_offsets_for_a_gpu(ScanPlan& plan) {
  ScanPlan::Operand& output = plan.operand[ScanPlan::kOutput];
  char* second = static_cast<char*>(output.data);
  const int size = size_of(output.dtype);
  plan.exclusive = true;
  plan.operand[ScanPlan::kFinal] = {second + (plan.length - 1) * size, output.dtype, 0};
  output.data = second - size;
  for (auto& dim : plan.lines.dim) dim.stride[ScanPlan::kFinal] = dim.stride[ScanPlan::kOutput];
}

void launch_scan_with_offsets(const ScanPlan& original, Queue& queue) {
  ScanPlan plan = original;
  if (settings.offsets != nullptr) plan.offsets = settings.offsets;
  if (plan.function.kind == ScanKind::CheckedSum) plan_offsets_for_a_gpu(plan);
  launch_scan(plan, queue);
}

void launch_selective_scan_with_offsets(const SelectiveScanPlan& original, Queue& queue) {
  SelectiveScanPlan plan = original;
  if (settings.offsets != nullptr) plan.offsets = static_cast<const int64_t*>(settings.offsets);
  launch_selective_scan(plan, queue);
}

template <typename Plan, void (*kLaunch)(const Plan&, Queue&)>
void replace_cpu_kernel(bool emulates) {
  static const auto native = DeviceKernel<Plan>::of(c10::kCPU);
  const auto emulated = [](const Plan& plan, c10::Device) {
    EmulatedQueue queue;
    kLaunch(plan, queue);
  };
  DeviceKernel<Plan>(c10::kCPU, emulates ? +emulated : native);
}

}  // namespace

// Null gives the CPU its own kernels back.
extern "C" void emulate(const Settings* wanted) {
  replace_cpu_kernel<GcdPlan, launch_gcd_or_overflow>(wanted);
  replace_cpu_kernel<ReducePlan, launch_reduce>(wanted);
  replace_cpu_kernel<ScanPlan, launch_scan_with_offsets>(wanted);
  replace_cpu_kernel<SelectiveScanPlan, launch_selective_scan_with_offsets>(wanted);
  replace_cpu_kernel<SelectiveScanBackwardPlan, launch_selective_scan_backward>(wanted);
  if (wanted == nullptr) return;
  settings = *wanted;
  machine.random.seed(settings.seed);
  machine.only_blocks = settings.only_blocks;
  machine.removed_barrier = settings.removed_barrier;
}

extern "C" int64_t launch_count() { return launches; }

extern "C" const char* barriers_reached() {
  static std::string names;
  names.clear();
  for (const std::string& name : machine.barriers) names += name + " ";
  return names.c_str();
}

}  // namespace torch_ext::gpu
