// A scope guard that overrides torch.set_flush_denormal, which is a setting of one thread. A
// reduction's bits must not depend on which thread, rank or device computes them, so reductions
// never flush. The selective scan always does, since its decaying states would slow it severalfold.
#pragma once

#include <cstdint>

namespace torch_ext::cpu {

// Use this only around a kernel call: the compiler may move inline arithmetic out of its scope.
template <bool kFlushes>
class SubnormalMode {
 public:
  SubnormalMode() {
    if (wanted() != saved_) write(wanted());
  }
  ~SubnormalMode() {
    if (wanted() != saved_) write(saved_);
  }
  SubnormalMode(const SubnormalMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;  // MXCSR's FTZ and DAZ.
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t control) { __builtin_ia32_ldmxcsr(static_cast<uint32_t>(control)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = 0x1080000;  // FPCR's FZ and FZ16.
  static uint64_t read() {
    uint64_t control;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    return control;
  }
  static void write(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control) : "memory"); }
#else
  static constexpr uint64_t kFlushBits = 0;  // Torch cannot set it here.
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif

  uint64_t wanted() const { return kFlushes ? saved_ | kFlushBits : saved_ & ~kFlushBits; }

  const uint64_t saved_ = read();
};

using KeepingSubnormals = SubnormalMode<false>;
// Start no threads in its scope: they would inherit the mode for good.
using FlushingSubnormals = SubnormalMode<true>;

}  // namespace torch_ext::cpu
