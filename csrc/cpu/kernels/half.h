// float16 and bfloat16, a register of floats at a time. Narrowing rounds to nearest even.
#pragma once

#include "cpu/kernels/vector.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

using Floats = Vector<float>;
using FloatBits = Vector<uint32_t>;
using Halves = Vector<uint16_t, kLanesOf<Floats>>;

TORCH_EXT_INLINE FloatBits zero_extend(Halves halves) {
#if defined(__AVX512F__)
  return bit_cast<FloatBits>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(halves)));
#elif defined(__AVX2__)
  return bit_cast<FloatBits>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(halves)));
#else
  return convert<uint32_t>(halves);
#endif
}

struct BFloat16Format {
  static TORCH_EXT_INLINE Floats widen(Halves halves) {
    return bit_cast<Floats>(zero_extend(halves) << 16);
  }

  static TORCH_EXT_INLINE Halves narrow(Floats x) {
    const auto bits = bit_cast<FloatBits>(x);
    const FloatBits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    const FloatBits result = x == x ? rounded : splat<FloatBits>(0x7fc0);
#if defined(__AVX2__) && !defined(__AVX512F__)
    const auto words = bit_cast<__m256i>(result);
    return bit_cast<Halves>(
        _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#else
    return convert<uint16_t>(result);
#endif
  }
};

struct Float16Format {
  static TORCH_EXT_INLINE Floats widen(Halves halves) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(bit_cast<__m256i>(halves));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(bit_cast<__m128i>(halves));
#elif defined(__aarch64__)
    return vcvt_f32_f16(bit_cast<float16x4_t>(halves));
#else
    const FloatBits bits = zero_extend(halves), size = bits & 0x7fff;
    const FloatBits normal = (size << 13) + (112 << 23);
    const auto subnormal =
        bit_cast<FloatBits>(convert<float>(bit_cast<Vector<int32_t>>(size)) * 0x1p-24f);
    const FloatBits result = size < 0x400    ? subnormal
                             : size < 0x7c00 ? normal
                                             : normal | 0x7f800000;
    return bit_cast<Floats>(result | (bits ^ size) << 16);
#endif
  }

  static TORCH_EXT_INLINE Halves narrow(Floats x) {
#if defined(__AVX2__)
    return bit_cast<Halves>(TORCH_EXT_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    return bit_cast<Halves>(vcvt_f16_f32(x));
#else
    const FloatBits bits = bit_cast<FloatBits>(x), size = bits & 0x7fffffff;
    const FloatBits normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    // Floats near one half are spaced as the subnormals are, so the addition does the rounding.
    const FloatBits subnormal = bit_cast<FloatBits>(bit_cast<Floats>(size) + 0.5f) & 0x7ff;
    const FloatBits special = x == x ? splat<FloatBits>(0x7c00) : splat<FloatBits>(0x7e00);
    const FloatBits result = size < (113 << 23) ? subnormal : size < (143 << 23) ? normal : special;
    return convert<uint16_t>(result | (bits ^ size) >> 16);
#endif
  }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
