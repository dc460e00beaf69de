// Moves an operator's values between memory and its 64-bit lanes.
#pragma once

#include "cpu/kernels/vector.h"
#include "math/complex.h"
#include "math/dtype.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

using Doubles = Vector<double>;
constexpr int kLanes = kLanesOf<Doubles>;

// How a register's worth of elements lies in memory. Loops pass constants where they can.
struct Format {
  bool narrow;    // Floats rather than doubles.
  bool backward;  // Later lanes are at lower addresses.
};

struct Reversal {
  static constexpr int source(int lane) { return kLanes - 1 - lane; }
};
template <int kPart>
struct EveryOther {
  static constexpr int source(int lane) { return 2 * lane + kPart; }
};

template <typename Value>
struct Access {
  static constexpr bool kComplex = !std::is_same_v<Value, LaneOf<Value>>;
  using V = LaneOf<Value>;
  static constexpr bool kFloating = std::is_same_v<V, Doubles>;

  static TORCH_EXT_INLINE int64_t bytes(Format format) {
    return (kFloating && format.narrow ? 4 : 8) * (kComplex ? 2 : 1);
  }

  // Reads lanes from `index` on. Only the first `available` exist; the others are zero.
  static TORCH_EXT_INLINE Value read(const char* data, int64_t index, int64_t available,
                                     Format format) {
    data += lowest(index, format);
    const Span span = span_of(available, format);
    if constexpr (kComplex) {
      const V low = read_words(data, span, format);
      const V high = read_words(data + half(format), span.second_half(), format);
      return {oriented(shuffle<EveryOther<0>>(low, high), format),
              oriented(shuffle<EveryOther<1>>(low, high), format)};
    } else {
      return oriented(read_words(data, span, format), format);
    }
  }

  static TORCH_EXT_INLINE void write(char* data, int64_t index, int64_t available, Format format,
                                     Value value) {
    data += lowest(index, format);
    const Span span = span_of(available, format);
    if constexpr (kComplex) {
      const V re = oriented(value.re, format), im = oriented(value.im, format);
      write_words(data, span, format, shuffle<Interleaved<kLanes, 0>>(re, im));
      write_words(data + half(format), span.second_half(), format,
                  shuffle<Interleaved<kLanes, 1>>(re, im));
    } else {
      write_words(data, span, format, oriented(value, format));
    }
  }

 private:
  using Narrow = Vector<float, kLanes>;

  // Which real numbers exist, in memory order.
  struct Span {
    bool whole;
    int first, end;
    TORCH_EXT_INLINE Span second_half() const { return {whole, first - kLanes, end - kLanes}; }
  };

  static TORCH_EXT_INLINE Span span_of(int64_t available, Format format) {
    constexpr int kParts = kComplex ? 2 : 1;
    const int count = static_cast<int>(available);
    if (format.backward) return {available >= kLanes, (kLanes - count) * kParts, kLanes * kParts};
    return {available >= kLanes, 0, count * kParts};
  }
  static TORCH_EXT_INLINE int64_t lowest(int64_t index, Format format) {
    return (format.backward ? 1 - kLanes - index : index) * bytes(format);
  }
  static TORCH_EXT_INLINE int64_t half(Format format) { return kLanes / 2 * bytes(format); }
  static TORCH_EXT_INLINE V oriented(V v, Format format) {
    return format.backward ? shuffle<Reversal>(v, v) : v;
  }

  template <typename Stored>
  static TORCH_EXT_INLINE Stored read_as(const char* data, Span span) {
    if (__builtin_expect(span.whole, true)) return load<Stored>(data);
    return load_lanes<Stored>(data, span.first, span.end);
  }
  template <typename Stored>
  static TORCH_EXT_INLINE void write_as(char* data, Span span, Stored v) {
    if (__builtin_expect(span.whole, true)) return store(data, v);
    store_lanes(data, v, span.first, span.end);
  }

  static TORCH_EXT_INLINE V read_words(const char* data, Span span, Format format) {
    if constexpr (kFloating) {
      if (format.narrow) return convert<double>(read_as<Narrow>(data, span));
    }
    return read_as<V>(data, span);
  }
  static TORCH_EXT_INLINE void write_words(char* data, Span span, Format format, V v) {
    if constexpr (kFloating) {
      if (format.narrow) return write_as(data, span, convert<float>(v));
    }
    write_as(data, span, v);
  }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
