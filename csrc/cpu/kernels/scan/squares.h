// Moves an operator's values between memory and its 64-bit lanes, a square at a time: as many
// steps as there are lanes.
#pragma once

#include <algorithm>

#include "cpu/kernels/scan/block.h"
#include "cpu/kernels/vector.h"
#include "math/complex.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

using Doubles = Vector<double>;
constexpr int kLanes = kLanesOf<Doubles>;

template <typename Body, int... kIndex>
TORCH_EXT_INLINE void repeat(Body& body, std::integer_sequence<int, kIndex...>) {
  (body(kIndex), ...);
}

// Calls body(0) to body(kCount - 1). A loop would be unrolled too late for the arrays that it
// indexes to become registers.
template <int kCount, typename Body>
TORCH_EXT_INLINE void repeat(Body body) {
  repeat(body, std::make_integer_sequence<int, kCount>{});
}

template <typename Value>
struct Square {
  Value row[kLanes];
};

// Swaps the off-diagonal blocks, kSpan lanes wide, of two rows.
template <int kSpan, int kRow>
struct Exchange {
  static constexpr int source(int lane) {
    return (lane & kSpan ? kLanes + lane - kSpan : lane) + kRow * kSpan;
  }
};

template <typename Pattern, typename V>
TORCH_EXT_INLINE Complex<V> shuffle(Complex<V> a, Complex<V> b) {
  return {shuffle<Pattern>(a.re, b.re), shuffle<Pattern>(a.im, b.im)};
}

template <int kSpan = 1, typename Value>
TORCH_EXT_INLINE Square<Value> transposed(Square<Value> square) {
  if constexpr (kSpan == kLanes) {
    return square;
  } else {
    repeat<kLanes>([&](int i) TORCH_EXT_INLINE_LAMBDA {
      if (i & kSpan) return;
      const Value a = square.row[i], b = square.row[i | kSpan];
      square.row[i] = shuffle<Exchange<kSpan, 0>>(a, b);
      square.row[i | kSpan] = shuffle<Exchange<kSpan, 1>>(a, b);
    });
    return transposed<2 * kSpan>(square);
  }
}

// Splitting complex numbers is cheapest if the two halves of a row take alternate lanes.
template <typename Value>
constexpr int lane_of_element(int element) {
  if (std::is_same_v<Value, LaneOf<Value>>) return element;
  return 2 * element % kLanes + 2 * element / kLanes;
}

template <typename Value>
struct InOrder {
  static constexpr int source(int lane) { return lane_of_element<Value>(lane); }
};

// Between the rows of a transposed square and the steps that they hold.
template <bool kToSteps, typename Value>
TORCH_EXT_INLINE Square<Value> reordered(Square<Value> square, bool reverse) {
  Square<Value> result;
  const auto move = [&](bool reverse) TORCH_EXT_INLINE_LAMBDA {
    repeat<kLanes>([&](int step) TORCH_EXT_INLINE_LAMBDA {
      const int row = lane_of_element<Value>(reverse ? kLanes - 1 - step : step);
      result.row[kToSteps ? step : row] = square.row[kToSteps ? row : step];
    });
  };
  reverse ? move(true) : move(false);
  return result;
}

// Which elements of a row exist.
struct Span {
  int first, end;
};
struct WholeRow {};

// Contiguous elements, one per lane. `narrow` says that they are made of floats.
template <typename Value>
struct Elements {
  using V = LaneOf<Value>;
  static constexpr bool kComplex = !std::is_same_v<Value, V>;
  static constexpr bool kFloating = std::is_same_v<V, Doubles>;

  static TORCH_EXT_INLINE int64_t bytes(bool narrow) {
    return (kFloating && narrow ? 4 : 8) * (kComplex ? 2 : 1);
  }

  template <typename Part>
  static TORCH_EXT_INLINE Value read(const char* data, Part part, bool narrow) {
    if constexpr (kComplex) {
      const V low = Elements<V>::read(data, half(part, 0), narrow);
      const V high = Elements<V>::read(data + kLanes / 2 * bytes(narrow), half(part, 1), narrow);
      return {shuffle<Exchange<1, 0>>(low, high), shuffle<Exchange<1, 1>>(low, high)};
    } else {
      if constexpr (kFloating) {
        if (narrow) return convert<double>(get<Vector<float, kLanes>>(data, part));
      }
      return get<V>(data, part);
    }
  }

  template <typename Part>
  static TORCH_EXT_INLINE void write(char* data, Part part, bool narrow, Value value) {
    if constexpr (kComplex) {
      Elements<V>::write(data, half(part, 0), narrow, shuffle<Exchange<1, 0>>(value.re, value.im));
      Elements<V>::write(data + kLanes / 2 * bytes(narrow), half(part, 1), narrow,
                         shuffle<Exchange<1, 1>>(value.re, value.im));
    } else {
      if constexpr (kFloating) {
        if (narrow) return put(data, part, convert<float>(value));
      }
      put(data, part, value);
    }
  }

 private:
  static TORCH_EXT_INLINE WholeRow half(WholeRow, int) { return {}; }
  static TORCH_EXT_INLINE Span half(Span span, int which) {
    return {2 * span.first - which * kLanes, 2 * span.end - which * kLanes};
  }

  template <typename Stored>
  static TORCH_EXT_INLINE Stored get(const char* data, WholeRow) {
    return load<Stored>(data);
  }
  template <typename Stored>
  static TORCH_EXT_INLINE Stored get(const char* data, Span span) {
    return load_lanes<Stored>(data, span.first, span.end);
  }
  template <typename Stored>
  static TORCH_EXT_INLINE void put(char* data, WholeRow, Stored v) {
    store(data, v);
  }
  template <typename Stored>
  static TORCH_EXT_INLINE void put(char* data, Span span, Stored v) {
    store_lanes(data, v, span.first, span.end);
  }
};

struct Format {
  bool along, narrow, reverse;
};

// Where a square lies in a block. At the block's edges it has fewer lanes or steps than kLanes.
struct Window {
  int64_t lane, step;
  int64_t lanes, steps;
  Format format;

  // In registers, row i is step i. What does not exist is zero, or a copy of what does.
  template <typename Value>
  TORCH_EXT_INLINE Square<Value> read(const Stream& stream) const {
    Square<Value> square;
    const auto read_rows = [&](auto part, int64_t rows, bool narrow) TORCH_EXT_INLINE_LAMBDA {
      const char* first = first_row(stream, Elements<Value>::bytes(narrow));
      repeat<kLanes>([&](int i) TORCH_EXT_INLINE_LAMBDA {
        const int64_t row = i == 0 ? 0 : std::min<int64_t>(i, rows - 1);
        square.row[i] = Elements<Value>::read(first + row * stream.row_bytes, part, narrow);
      });
    };
    for_format<Value>(read_rows);
    return format.along ? reordered<true>(transposed(square), format.reverse) : square;
  }

  template <typename Value>
  TORCH_EXT_INLINE void write(const Stream& stream, Square<Value> square) const {
    if (format.along) square = transposed(reordered<false>(square, format.reverse));
    const auto write_rows = [&](auto part, int64_t rows, bool narrow) TORCH_EXT_INLINE_LAMBDA {
      char* first = first_row(stream, Elements<Value>::bytes(narrow));
      repeat<kLanes>([&](int i) TORCH_EXT_INLINE_LAMBDA {
        if (i > 0 && i >= rows) return;
        Elements<Value>::write(first + i * stream.row_bytes, part, narrow, square.row[i]);
      });
    };
    for_format<Value>(write_rows);
  }

 private:
  TORCH_EXT_INLINE char* first_row(const Stream& stream, int64_t bytes) const {
    if (!format.along) return stream.data + step * stream.row_bytes + lane * bytes;
    return stream.data + lane * stream.row_bytes +
           (format.reverse ? 1 - kLanes - step : step) * bytes;
  }

  // Takes the branches once for all the rows.
  template <typename Value, typename Visit>
  TORCH_EXT_INLINE void for_format(Visit visit) const {
    const bool narrow = Elements<Value>::kFloating && format.narrow;
    if (__builtin_expect(lanes >= kLanes && steps >= kLanes, true)) {
      return narrow ? visit(WholeRow{}, kLanes, true) : visit(WholeRow{}, kLanes, false);
    }
    const int64_t rows = format.along ? lanes : steps;
    const int count = static_cast<int>(std::min<int64_t>(format.along ? steps : lanes, kLanes));
    const Span span =
        format.along && format.reverse ? Span{kLanes - count, kLanes} : Span{0, count};
    narrow ? visit(span, rows, true) : visit(span, rows, false);
  }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
