// Files under cpu/kernels are compiled once per instruction set, each time into the namespace
// torch_ext::cpu::TORCH_EXT_ISA. This header declares such a function and picks among its copies:
//
//   TORCH_EXT_DECLARE_PER_ISA(void scan(const ScanPlan& plan))
//   TORCH_EXT_FOR_CURRENT_ISA(scan)(plan);
#pragma once

namespace torch_ext::cpu {

enum class Isa { Baseline, Avx2, Avx512 };

// The best that the processor has and ATEN_CPU_CAPABILITY allows.
Isa current_isa();

const char* isa_name(Isa isa);

}  // namespace torch_ext::cpu

// clang-format off
#if defined(__x86_64__)
#define TORCH_EXT_DECLARE_PER_ISA(...) \
  namespace baseline { __VA_ARGS__; }  \
  namespace avx2 { __VA_ARGS__; }      \
  namespace avx512 { __VA_ARGS__; }
#define TORCH_EXT_FOR_CURRENT_ISA(name)                                                      \
  (::torch_ext::cpu::current_isa() == ::torch_ext::cpu::Isa::Avx512 ? ::torch_ext::cpu::avx512::name \
   : ::torch_ext::cpu::current_isa() == ::torch_ext::cpu::Isa::Avx2 ? ::torch_ext::cpu::avx2::name   \
                                                                    : ::torch_ext::cpu::baseline::name)
#else
#define TORCH_EXT_DECLARE_PER_ISA(...) namespace baseline { __VA_ARGS__; }
#define TORCH_EXT_FOR_CURRENT_ISA(name) (::torch_ext::cpu::baseline::name)
#endif
// clang-format on
