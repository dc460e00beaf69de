// Moves an operator's values between memory and its 64-bit lanes.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "cpu/kernels/scan/block.h"
#include "cpu/kernels/vector.h"
#include "math/complex.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

using Doubles = Vector<double>;
using Positions = Vector<int64_t>;
using Mask = Vector<int64_t>;  // The result of a comparison.
constexpr int kLanes = kLanesOf<Doubles>;

template <typename Body, int... kIndex>
TORCH_EXT_INLINE void repeat([[maybe_unused]] Body& body, std::integer_sequence<int, kIndex...>) {
  (body(kIndex), ...);
}

// Calls body(0) to body(kCount - 1). A loop would be unrolled too late for the arrays that it
// indexes to become registers.
template <int kCount, typename Body>
TORCH_EXT_INLINE void repeat(Body body) {
  repeat(body, std::make_integer_sequence<int, kCount>{});
}

template <int kCount, typename Body>
TORCH_EXT_INLINE void repeat_downwards(Body body) {
  repeat<kCount>([&](int i) TORCH_EXT_INLINE_LAMBDA { body(kCount - 1 - i); });
}

// Consecutive steps of a vector of lanes: either one step, or a "square", which is as many steps as
// one transpose in registers yields (Access::kSquare).
template <typename Value, int kSteps>
struct Steps {
  Value step[kSteps];
};

// Swaps the off-diagonal blocks, kSpan lanes wide, of two rows.
template <int kSpan, int kRow>
struct Exchange {
  static constexpr int source(int lane) {
    return (lane & kSpan ? kLanes + lane - kSpan : lane) + kRow * kSpan;
  }
};

// The side, in 64-bit words, of the squares that are transposed. A wider register holds two side by
// side, which takes fewer shuffles than a larger square would and wastes less on short lines.
constexpr int kSide = std::min(kLanes, 4);

template <int kSpan = 1, typename V>
TORCH_EXT_INLINE Steps<V, kSide> transposed(Steps<V, kSide> square) {
  if constexpr (kSpan == kSide) {
    return square;
  } else {
    repeat<kSide>([&](int i) TORCH_EXT_INLINE_LAMBDA {
      if (i & kSpan) return;
      const V a = square.step[i], b = square.step[i | kSpan];
      square.step[i] = shuffle<Exchange<kSpan, 0>>(a, b);
      square.step[i | kSpan] = shuffle<Exchange<kSpan, 1>>(a, b);
    });
    return transposed<2 * kSpan>(square);
  }
}

template <typename Value, int kSteps>
TORCH_EXT_INLINE Steps<Value, kSteps> reversed(Steps<Value, kSteps> steps) {
  Steps<Value, kSteps> result;
  repeat<kSteps>([&](int i)
                     TORCH_EXT_INLINE_LAMBDA { result.step[i] = steps.step[kSteps - 1 - i]; });
  return result;
}

// A Format says what is known at compile time about Stream::across and Stream::narrow, for all the
// streams of a block. Each one that Varies costs a branch in the inner loop.
enum class Known { No, Yes, Varies };
template <Known kAcross, Known kNarrow>
struct Format {
  static constexpr Known across = kAcross, narrow = kNarrow;
  static constexpr bool kFull = false;  // Whether every lane is known to be in use.
};
template <Known kNarrow>
struct FullFormat : Format<Known::Yes, kNarrow> {
  static constexpr bool kFull = true;
};
template <typename Format>
struct Wide : Format {
  static constexpr Known narrow = Known::No;
};
using AnyFormat = Format<Known::Varies, Known::Varies>;

// Reads and writes a Stream, with a fixed number of lanes in use. The other lanes hold zero, or a
// copy of the last line.
template <typename Value, typename Format = AnyFormat>
class Access {
  using V = LaneOf<Value>;

 public:
  static constexpr int kParts = kIsReal<Value> ? 1 : 2;
  static constexpr int kSquare = kSide / kParts;  // In steps.
  static constexpr bool kFloating = std::is_same_v<V, Doubles>;

  // The lane that holds a line. For complex numbers the first half of the lines take the even lanes
  // and the second half the odd ones, which makes separating the real and imaginary parts cheapest.
  static constexpr int lane_of_line(int line) {
    return kParts * line % kLanes + kParts * line / kLanes;
  }
  static constexpr int line_of_lane(int lane) { return lane / kParts + lane % kParts * kLanes / 2; }

  Access() = default;
  // `may_differ` says that the format does not tell whether this stream is narrow.
  TORCH_EXT_INLINE Access(const Stream& stream, int lanes, bool may_differ = false)
      : stream_(stream), lanes_(lanes) {
    if (!may_differ) stream_.narrow = resolve(Format::narrow, stream.narrow);
    repeat<kLanes>([&](int i) TORCH_EXT_INLINE_LAMBDA {
      offset_[i] = i == 0 ? 0 : std::min(i, lanes - 1) * stream.lane_bytes;
    });
  }

  TORCH_EXT_INLINE bool is_narrow() const { return kMayBeNarrow && stream_.narrow; }
  TORCH_EXT_INLINE bool has_squares() const {
    return is_across() || std::abs(stream_.step_bytes) == kParts * (is_narrow() ? 4 : 8);
  }

  TORCH_EXT_INLINE char* at(int64_t lane, int64_t step) const {
    return stream_.data + lane * stream_.lane_bytes + step * stream_.step_bytes;
  }
  TORCH_EXT_INLINE void to_next_vector(char*& at) const { at += kLanes * stream_.lane_bytes; }

  // read and write advance `at` past the steps. `count` may be less than kSteps only in a format
  // whose lanes are not contiguous: the other steps then read as zero, and are not written.
  template <int kSteps>
  TORCH_EXT_INLINE Steps<Value, kSteps> read(char*& at, int count = kSteps) const {
    const char* from = std::exchange(at, at + kSteps * stream_.step_bytes);
    if constexpr (kMayBeNarrow) {
      if (is_narrow()) return read_as<Narrow, kSteps>(from, count);
    }
    return read_as<V, kSteps>(from, count);
  }

  template <int kSteps>
  TORCH_EXT_INLINE void write(char*& at, Steps<Value, kSteps> values, int count = kSteps) const {
    char* to = std::exchange(at, at + kSteps * stream_.step_bytes);
    if constexpr (kMayBeNarrow) {
      if (is_narrow()) return write_as<Narrow>(to, values, count);
    }
    write_as<V>(to, values, count);
  }

 private:
  // Integers are narrow only where the format says so.
  static constexpr bool kMayBeNarrow = kFloating || Format::narrow == Known::Yes;
  using Narrow = Vector<std::conditional_t<kFloating, float, int32_t>, kLanes>;

  // A register as a vector of the units in which it is gathered or scattered. The two floats of a
  // complex64 move as one double.
  template <typename Stored>
  using Moves = std::conditional_t<kParts == 2, Vector<double, sizeof(Stored) / 8>, Stored>;

  static TORCH_EXT_INLINE bool resolve(Known known, bool actual) {
    return known == Known::Varies ? actual : known == Known::Yes;
  }
  TORCH_EXT_INLINE bool is_across() const { return resolve(Format::across, stream_.across); }
  TORCH_EXT_INLINE bool is_full() const {
    // With AVX-512 a mask costs less than a branch.
    return Format::kFull || (kVectorBytes < 64 && __builtin_expect(lanes_ == kLanes, true));
  }

  template <typename Stored, int kSteps>
  TORCH_EXT_INLINE Steps<Value, kSteps> read_as(const char* at, int count) const {
    // get(row, part) gives one register of memory.
    const auto read_rows = [](auto get) TORCH_EXT_INLINE_LAMBDA {
      Steps<Value, kSteps> rows;
      repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA {
        const V low = convert<ElementOf<V>>(get(i, 0));
        if constexpr (kParts == 2) {
          const V high = convert<double>(get(i, 1));
          rows.step[i] = {shuffle<Exchange<1, 0>>(low, high), shuffle<Exchange<1, 1>>(low, high)};
        } else {
          rows.step[i] = low;
        }
      });
      return rows;
    };
    if (is_across()) {
      if (is_full()) {
        return read_rows([&](int i, int part) TORCH_EXT_INLINE_LAMBDA {
          return load<Stored>(at + i * stream_.step_bytes + part * sizeof(Stored));
        });
      }
      return read_rows([&](int i, int part) TORCH_EXT_INLINE_LAMBDA {
        return load_lanes<Stored>(at + i * stream_.step_bytes + part * sizeof(Stored),
                                  kParts * lanes_ - part * kLanes);
      });
    }
    if constexpr (kSteps == 1 && (kSquare > 1 || Format::across != Known::No)) {
      return read_rows([&](int, int part) TORCH_EXT_INLINE_LAMBDA {
        return bit_cast<Stored>(make_vector<Moves<Stored>>([&](int i) TORCH_EXT_INLINE_LAMBDA {
          return load<ElementOf<Moves<Stored>>>(at + move_offset<Stored>(part, i));
        }));
      });
    } else {
      const bool forwards = __builtin_expect(stream_.step_bytes > 0, true);
      if (!forwards) at -= (kSquare - 1) * kParts * sizeof(ElementOf<Stored>);
      const int first = forwards ? 0 : kSide - kParts * count;
      using Row = Vector<ElementOf<Stored>, kSide>;
      Steps<V, kSide> lines;
      const auto read_lines = [&](auto get) TORCH_EXT_INLINE_LAMBDA {
        repeat<kSide>([&](int i) TORCH_EXT_INLINE_LAMBDA {
          if constexpr (kSide == kLanes) {
            lines.step[i] = convert<ElementOf<V>>(get(at + lane_offset(i)));
          } else {
            lines.step[i] = convert<ElementOf<V>>(
                concatenate(get(at + lane_offset(i)), get(at + lane_offset(i + kSide))));
          }
        });
      };
      if (__builtin_expect(count == kSteps, true)) {
        read_lines([](const char* line) TORCH_EXT_INLINE_LAMBDA { return load<Row>(line); });
      } else {
        read_lines([&](const char* line) TORCH_EXT_INLINE_LAMBDA {
          return load_lanes<Row>(line, first + kParts * count, first);
        });
      }
      const auto steps = bit_cast<Steps<Value, kSteps>>(transposed(lines));
      return forwards ? steps : reversed(steps);
    }
  }

  // Unused lanes have the address of the last lane in use. Lanes are written from the highest to
  // the lowest, so that this lane's value is the one that stays.
  template <typename Stored, int kSteps>
  TORCH_EXT_INLINE void write_as(char* at, Steps<Value, kSteps> values, int count) const {
    const auto write_rows = [](Steps<Value, kSteps> rows, auto put) TORCH_EXT_INLINE_LAMBDA {
      using Element = ElementOf<Stored>;
      repeat_downwards<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA {
        if constexpr (kParts == 2) {
          const V re = rows.step[i].re, im = rows.step[i].im;
          put(i, 1, convert<Element>(shuffle<Exchange<1, 1>>(re, im)));
          put(i, 0, convert<Element>(shuffle<Exchange<1, 0>>(re, im)));
        } else {
          put(i, 0, convert<Element>(rows.step[i]));
        }
      });
    };
    if (is_across() && is_full()) {
      write_rows(values, [&](int i, int part, Stored v) TORCH_EXT_INLINE_LAMBDA {
        store(at + i * stream_.step_bytes + part * sizeof(Stored), v);
      });
    } else if (is_across()) {
      write_rows(values, [&](int i, int part, Stored v) TORCH_EXT_INLINE_LAMBDA {
        store_lanes(at + i * stream_.step_bytes + part * sizeof(Stored), v,
                    kParts * lanes_ - part * kLanes);
      });
    } else if constexpr (kSteps == 1 && (kSquare > 1 || Format::across != Known::No)) {
      write_rows(values, [&](int, int part, Stored v) TORCH_EXT_INLINE_LAMBDA {
        const auto moves = bit_cast<Moves<Stored>>(v);
        repeat_downwards<kLanesOf<Moves<Stored>>>([&](int i) TORCH_EXT_INLINE_LAMBDA {
          store(at + move_offset<Stored>(part, i), moves[i]);
        });
      });
    } else {
      int first = 0;
      if (__builtin_expect(stream_.step_bytes < 0, false)) {
        at -= (kSquare - 1) * kParts * sizeof(ElementOf<Stored>);
        first = kSide - kParts * count;
        values = reversed(values);
      }
      using Row = Vector<ElementOf<Stored>, kSide>;
      const auto lines = transposed(bit_cast<Steps<V, kSide>>(values));
      const auto write_lines = [&](auto put) TORCH_EXT_INLINE_LAMBDA {
        repeat_downwards<kLanes>([&](int i) TORCH_EXT_INLINE_LAMBDA {
          const int lane = lane_of_line(i);
          const Stored both = convert<ElementOf<Stored>>(lines.step[lane % kSide]);
          if constexpr (kSide == kLanes) {
            put(at + offset_[i], both);
          } else {
            put(at + offset_[i], half_of(both, lane / kSide));
          }
        });
      };
      if (__builtin_expect(count == kSteps, true)) {
        write_lines([](char* line, Row v) TORCH_EXT_INLINE_LAMBDA { store(line, v); });
      } else {
        write_lines([&](char* line, Row v) TORCH_EXT_INLINE_LAMBDA {
          store_lanes(line, v, first + kParts * count, first);
        });
      }
    }
  }

  TORCH_EXT_INLINE int64_t lane_offset(int lane) const { return offset_[line_of_lane(lane)]; }

  template <typename Stored>
  TORCH_EXT_INLINE int64_t move_offset(int part, int move) const {
    constexpr int kMoves = kLanesOf<Moves<Stored>>, kPerElement = kMoves * kParts / kLanes;
    return offset_[(part * kMoves + move) / kPerElement] + move % kPerElement * 8;
  }

  Stream stream_;
  int lanes_;
  int64_t offset_[kLanes];
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
