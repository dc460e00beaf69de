#include "cpu/isa.h"

#include <ATen/Version.h>

#include <algorithm>

namespace torch_ext::cpu {
namespace {

Isa detect() {
#if defined(__x86_64__)
  // Torch takes ATEN_CPU_CAPABILITY at its word, even above what the processor has.
  const std::string name = at::get_cpu_capability();
  const Isa allowed = name == "AVX512" ? Isa::Avx512 : name == "AVX2" ? Isa::Avx2 : Isa::Baseline;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  return std::min(allowed, avx512 ? Isa::Avx512 : avx2 ? Isa::Avx2 : Isa::Baseline);
#else
  return Isa::Baseline;
#endif
}

}  // namespace

Isa current_isa() {
  static const Isa isa = detect();
  return isa;
}

const char* isa_name(Isa isa) {
  return isa == Isa::Avx512 ? "avx512" : isa == Isa::Avx2 ? "avx2" : "baseline";
}

}  // namespace torch_ext::cpu
