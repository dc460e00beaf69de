// The compiler's vector types, at the width of the instruction set being compiled, and the few
// intrinsics that it cannot find by itself.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "math/lanes.h"

#if defined(__x86_64__)
// GCC 12 reports the undefined registers that its own AVX-512 intrinsics start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#if defined(__AVX2__)
#include <immintrin.h>
#else
#include <emmintrin.h>  // A tenth of the text to parse.
#endif
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define TORCH_EXT_UNROLL _Pragma("GCC unroll 16")
#define TORCH_EXT_INLINE_LAMBDA __attribute__((always_inline))

namespace torch_ext::cpu::TORCH_EXT_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename T, int kCount>
struct VectorType {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};

// One register of T, unless a count is given.
template <typename T, int kCount = kVectorBytes / sizeof(T)>
using Vector = typename VectorType<T, kCount>::type;

template <typename V>
using ElementOf = std::decay_t<decltype(std::declval<V>()[0])>;

template <typename V>
constexpr int kLanesOf = sizeof(V) / sizeof(ElementOf<V>);

// load and store need no alignment.
template <typename V>
TORCH_EXT_INLINE V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof(V));
  return v;
}
template <typename V>
TORCH_EXT_INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof(V));
}

template <typename Pattern, typename V, int... kLane>
TORCH_EXT_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){Pattern::source(kLane)...});
#endif
}

// Lane i of the result is lane Pattern::source(i) of a followed by b.
template <typename Pattern, typename V>
TORCH_EXT_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanesOf<V>>{});
}

// Alternates between a and b, over the first or second half of their lanes.
template <int kLanes, int kHalf>
struct Interleaved {
  static constexpr int source(int lane) {
    return kHalf * kLanes / 2 + lane / 2 + lane % 2 * kLanes;
  }
};

template <int kLanes>
struct Mirrored {
  static constexpr int source(int lane) { return kLanes - 1 - lane; }
};

template <typename V, typename Function, int... kLane>
TORCH_EXT_INLINE V make_vector(Function function, std::integer_sequence<int, kLane...>) {
  return V{static_cast<ElementOf<V>>(function(kLane))...};
}

// Lane i is function(i).
template <typename V, typename Function>
TORCH_EXT_INLINE V make_vector(Function function) {
  return make_vector<V>(function, std::make_integer_sequence<int, kLanesOf<V>>{});
}

// Whether a comparison of whole registers held in every lane.
template <typename Mask>
TORCH_EXT_INLINE bool all_lanes(Mask mask) {
  static_assert(sizeof(Mask) == kVectorBytes);
  if (__builtin_constant_p(mask)) {
    bool all = true;
    TORCH_EXT_UNROLL
    for (int i = 0; i < kLanesOf<Mask>; ++i) all &= mask[i] != 0;
    return all;
  }
#if defined(__AVX512F__)
  return _mm512_movepi8_mask(bit_cast<__m512i>(mask)) == ~uint64_t{0};
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(bit_cast<__m256i>(mask)) == -1;
#elif defined(__x86_64__)
  return _mm_movemask_epi8(bit_cast<__m128i>(mask)) == 0xffff;
#else
  const auto halves = bit_cast<Vector<int64_t>>(mask);
  return (halves[0] & halves[1]) == -1;
#endif
}

#if defined(__AVX512F__)
// An AVX-512 mask, with a bit per 4-byte word, that selects the lanes of V below `count`.
template <typename V>
TORCH_EXT_INLINE uint16_t words_below(int count) {
  count = count < 0 ? 0 : count > kLanesOf<V> ? kLanesOf<V> : count;
  return (1u << count * sizeof(ElementOf<V>) / 4) - 1;
}
template <typename V>
TORCH_EXT_INLINE uint16_t word_mask(int first, int count) {
  return words_below<V>(count) & ~words_below<V>(first);
}

// Two vectors of 16 or 32 bytes as one, and back.
template <typename Half, typename V = Vector<ElementOf<Half>, 2 * kLanesOf<Half>>>
TORCH_EXT_INLINE V concatenate(Half low, Half high) {
  if constexpr (sizeof(Half) == 16) {
    return bit_cast<V>(_mm256_set_m128(bit_cast<__m128>(high), bit_cast<__m128>(low)));
  } else {
    return bit_cast<V>(_mm512_insertf32x8(_mm512_castps256_ps512(bit_cast<__m256>(low)),
                                          bit_cast<__m256>(high), 1));
  }
}
template <typename V, typename Half = Vector<ElementOf<V>, kLanesOf<V> / 2>>
TORCH_EXT_INLINE Half half_of(V v, bool high) {
  if constexpr (sizeof(V) == 32) {
    const auto words = bit_cast<__m256>(v);
    return bit_cast<Half>(high ? _mm256_extractf128_ps(words, 1) : _mm256_castps256_ps128(words));
  } else {
    const auto words = bit_cast<__m512>(v);
    return bit_cast<Half>(high ? _mm512_extractf32x8_ps(words, 1) : _mm512_castps512_ps256(words));
  }
}
#endif

// load_lanes and store_lanes touch only the lanes in [first, count); either bound may be out of
// range. Lanes are 4 or 8 bytes, and those not loaded are zero.
template <typename V>
TORCH_EXT_INLINE V load_lanes(const void* from, int count, int first = 0) {
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 16) {
    return bit_cast<V>(_mm_maskz_loadu_ps(word_mask<V>(first, count), from));
  } else if constexpr (sizeof(V) == 32) {
    return bit_cast<V>(_mm256_maskz_loadu_ps(word_mask<V>(first, count), from));
  } else {
    return bit_cast<V>(_mm512_maskz_loadu_ps(word_mask<V>(first, count), from));
  }
#elif defined(__AVX2__)
  using Words = Vector<int32_t, sizeof(V) / 4>;
  const Words lane = make_vector<Words>([](int i) { return i * 4 / sizeof(ElementOf<V>); });
  const Words mask = (lane >= first) & (lane < count);
  const auto* words = static_cast<const float*>(from);
  if constexpr (sizeof(V) == 16) {
    return bit_cast<V>(_mm_maskload_ps(words, bit_cast<__m128i>(mask)));
  } else {
    return bit_cast<V>(_mm256_maskload_ps(words, bit_cast<__m256i>(mask)));
  }
#else
  V v{};
  TORCH_EXT_UNROLL
  for (int i = 0; i < kLanesOf<V>; ++i) {
    if (i >= first && i < count)
      v[i] = load<ElementOf<V>>(static_cast<const ElementOf<V>*>(from) + i);
  }
  return v;
#endif
}

template <typename V>
TORCH_EXT_INLINE void store_lanes(void* to, V v, int count, int first = 0) {
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 16) {
    _mm_mask_storeu_ps(to, word_mask<V>(first, count), bit_cast<__m128>(v));
  } else if constexpr (sizeof(V) == 32) {
    _mm256_mask_storeu_ps(to, word_mask<V>(first, count), bit_cast<__m256>(v));
  } else {
    _mm512_mask_storeu_ps(to, word_mask<V>(first, count), bit_cast<__m512>(v));
  }
#else
  // AVX2's masked store is slower than this on AMD.
  TORCH_EXT_UNROLL
  for (int i = 0; i < kLanesOf<V>; ++i) {
    if (i >= first && i < count) store(static_cast<ElementOf<V>*>(to) + i, ElementOf<V>{v[i]});
  }
#endif
}

// Calls the x86 intrinsic of this name for a whole register.
#if defined(__AVX512F__)
#define TORCH_EXT_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define TORCH_EXT_X86(name) _mm256_##name
#elif defined(__x86_64__)
#define TORCH_EXT_X86(name) _mm_##name
#endif

// Lane by lane, as static_cast.
template <typename To, typename V>
TORCH_EXT_INLINE Vector<To, kLanesOf<V>> convert(V v) {
#if defined(__AVX2__)
  // GCC would convert each half, or even each lane, on its own.
  if constexpr (std::is_same_v<To, double> && std::is_same_v<V, Vector<float, kVectorBytes / 8>>) {
    return TORCH_EXT_X86(cvtps_pd)(v);
  } else if constexpr (std::is_same_v<To, float> && std::is_same_v<V, Vector<double>>) {
    return TORCH_EXT_X86(cvtpd_ps)(v);
  } else if constexpr (std::is_integral_v<To> && sizeof(To) == 8 &&
                       std::is_same_v<V, Vector<int32_t, kVectorBytes / 8>>) {
    using Half = Vector<long long, kVectorBytes / 16>;
    return bit_cast<Vector<To>>(TORCH_EXT_X86(cvtepi32_epi64)(bit_cast<Half>(v)));
  } else if constexpr (std::is_same_v<To, int64_t> &&
                       std::is_same_v<V, Vector<uint8_t, kVectorBytes / 8>>) {
    const __m128i bytes = kVectorBytes == 32 ? _mm_loadu_si32(&v) : _mm_loadu_si64(&v);
    return bit_cast<Vector<int64_t>>(TORCH_EXT_X86(cvtepu8_epi64)(bytes));
  }
#endif
  return __builtin_convertvector(v, Vector<To, kLanesOf<V>>);
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA

namespace torch_ext {

template <typename V>
struct Lanes<V, std::void_t<cpu::TORCH_EXT_ISA::ElementOf<V>>> {
  using Scalar = cpu::TORCH_EXT_ISA::ElementOf<V>;
  static constexpr int kCount = cpu::TORCH_EXT_ISA::kLanesOf<V>;
  using Signed = cpu::TORCH_EXT_ISA::Vector<int64_t, kCount>;
  using Unsigned = cpu::TORCH_EXT_ISA::Vector<uint64_t, kCount>;

  static TORCH_EXT_INLINE V splat(Scalar value) { return value - V{}; }

  template <typename Mask>
  static TORCH_EXT_INLINE bool all(Mask mask) {
    return cpu::TORCH_EXT_ISA::all_lanes(mask);
  }

  // Rounds once where the instruction set can, so its bits depend on the instruction set.
  static TORCH_EXT_INLINE V multiply_add(V a, V b, V c) {
#if defined(__FMA__)
    if constexpr (std::is_same_v<Scalar, float>) {
      return TORCH_EXT_X86(fmadd_ps)(a, b, c);
    } else {
      return TORCH_EXT_X86(fmadd_pd)(a, b, c);
    }
#elif defined(__aarch64__)
    return each([](Scalar x, Scalar y, Scalar z) { return std::fma(x, y, z); }, a, b, c);
#else
    return a * b + c;
#endif
  }

  // The compiler cannot fold constants through an intrinsic, so constants avoid them.
  static TORCH_EXT_INLINE bool are_constant(V a, V b) {
    return __builtin_constant_p(a) && __builtin_constant_p(b);
  }

  static TORCH_EXT_INLINE V larger(V a, V b) {
#if defined(__x86_64__)
    if constexpr (std::is_same_v<Scalar, double>) {
      if (!are_constant(a, b)) return TORCH_EXT_X86(max_pd)(a, b);
    } else if constexpr (std::is_same_v<V, cpu::TORCH_EXT_ISA::Vector<float>>) {
      if (!are_constant(a, b)) return TORCH_EXT_X86(max_ps)(a, b);
    }
#endif
    return a > b ? a : b;
  }

  static TORCH_EXT_INLINE V smaller(V a, V b) {
#if defined(__x86_64__)
    if constexpr (std::is_same_v<Scalar, double>) {
      if (!are_constant(a, b)) return TORCH_EXT_X86(min_pd)(a, b);
    } else if constexpr (std::is_same_v<V, cpu::TORCH_EXT_ISA::Vector<float>>) {
      if (!are_constant(a, b)) return TORCH_EXT_X86(min_ps)(a, b);
    }
#endif
    return a < b ? a : b;
  }

  template <typename Function, typename... Arguments>
  static TORCH_EXT_INLINE V each(Function function, Arguments... arguments) {
    V result{};
    for (int i = 0; i < kCount; ++i) result[i] = function(arguments[i]...);
    return result;
  }
};

}  // namespace torch_ext
