// Words<U> for whole registers: see math/gcd/word.h.
#pragma once

#include "cpu/kernels/vector.h"
#include "math/gcd/word.h"

namespace torch_ext {

template <typename U>
struct Words<U, std::void_t<cpu::TORCH_EXT_ISA::ElementOf<U>>>
    : WordFormat<cpu::TORCH_EXT_ISA::ElementOf<U>> {
  using Word = cpu::TORCH_EXT_ISA::ElementOf<U>;
  using Format = WordFormat<Word>;
  using Signed = cpu::TORCH_EXT_ISA::Vector<std::make_signed_t<Word>>;
  using Float = cpu::TORCH_EXT_ISA::Vector<typename Format::Real>;

  template <typename Integers>
  static TORCH_EXT_INLINE Float to_float(U x) {
#if defined(__x86_64__) && !defined(__AVX512DQ__)
    if constexpr (Format::kBits == 64) {
      // No instruction does this, so each half goes into the fraction of a power of two.
      constexpr Word kBias = std::is_same_v<Integers, Signed> ? Word{1} << 63 : 0;
      const U high = (x >> 32) ^ (bit_cast<Word>(0x1p84) | kBias >> 32);
      const U low = (x & UINT32_MAX) | bit_cast<Word>(0x1p52);
      return (bit_cast<Float>(high) - (0x1p84 + kBias + 0x1p52)) + bit_cast<Float>(low);
    }
#endif
    return __builtin_convertvector(bit_cast<Integers>(x), Float);
  }
  static TORCH_EXT_INLINE Float from_signed(U x) { return to_float<Signed>(x); }
  static TORCH_EXT_INLINE Float from_unsigned(U x) { return to_float<U>(x); }

  static TORCH_EXT_INLINE U nearest(Float x) {
#if defined(__x86_64__)
    if constexpr (Format::kBits == 32) return bit_cast<U>(TORCH_EXT_X86(cvtps_epi32)(x));
#elif defined(__aarch64__)
    if constexpr (Format::kBits == 32) return bit_cast<U>(vcvtnq_s32_f32(x));
    if constexpr (Format::kBits == 64) return bit_cast<U>(vcvtnq_s64_f64(x));
#endif
#if defined(__AVX512DQ__)
    if constexpr (Format::kBits == 64) return bit_cast<U>(_mm512_cvtpd_epi64(x));
#endif
    return nearest_by_halves<U, Format>(x);
  }

  static TORCH_EXT_INLINE bool lacks(U x, Word bits) {
    [[maybe_unused]] const U mask = U{} + bits;
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask(bit_cast<__m512i>(x), bit_cast<__m512i>(mask)) == 0;
#elif defined(__AVX2__)
    return _mm256_testz_si256(bit_cast<__m256i>(x), bit_cast<__m256i>(mask));
#else
    return cpu::TORCH_EXT_ISA::all_lanes(bit_cast<cpu::TORCH_EXT_ISA::Vector<int32_t>>(x & mask) ==
                                         0);
#endif
  }
};

}  // namespace torch_ext
