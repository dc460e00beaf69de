#include "cpu/reduce.h"

#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e4m3fnuz.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Float8_e5m2fnuz.h>

#include <cstring>
#include <iterator>

#include "cpu/kernels/half.h"
#include "cpu/kernels/staging.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

using reduce::Operator;
using reduce::Reduction;

// A format turns a vector of stored elements into one register of accumulators, and back.
template <typename T>
struct PlainFormat {
  static TORCH_EXT_INLINE Vector<T> widen(Vector<T> stored) { return stored; }
  static TORCH_EXT_INLINE Vector<T> narrow(Vector<T> wide) { return wide; }
};

// Torch's own conversions, because releases differ in whether an overflow saturates.
template <typename Float8>
struct Float8Format {
  using Bytes = Vector<uint8_t, kLanesOf<Floats>>;

  [[gnu::noinline, gnu::flatten]] static Floats widen(Bytes stored) {
    Floats wide{};
    for (int i = 0; i < kLanesOf<Floats>; ++i) wide[i] = Float8(stored[i], Float8::from_bits());
    return wide;
  }

  [[gnu::noinline, gnu::flatten]] static Bytes narrow(Floats wide) {
    Bytes stored{};
    for (int i = 0; i < kLanesOf<Floats>; ++i) stored[i] = Float8(wide[i]).x;
    return stored;
  }
};

template <typename V, typename Stored>
V wide_type(V (*widen)(Stored));

template <typename Format>
using WideOf = decltype(wide_type(&Format::widen));

constexpr size_t kLineBytes = 64;

// The tree is walked this many bytes of accumulators at a time.
constexpr int kTileBytes = 1024;

// Registers per trip of the inner loop, over which its branches are spread.
constexpr int kUnroll = 4;
constexpr int kPackBytes = kUnroll * kVectorBytes;

// Combines `packs` times kUnroll registers. A right operand without data is left out.
template <typename Format, Operator kOp>
void combine_packs(const Reduction& reduction, ReduceOperand target, ReduceOperand left,
                   ReduceOperand right, int64_t packs) {
  using V = WideOf<Format>;
  using Stored = decltype(Format::narrow(V{}));
  constexpr bool kFloat = std::is_floating_point_v<ElementOf<V>>;
  constexpr bool kScales = kFloat && kOp == Operator::Sum;
  const bool premultiply = kScales && reduction.factor != 1;
  const V factor = splat<V>(premultiply ? reduction.factor : 1);
  const int64_t divisor = kScales ? reduction.divisor : 1;

  const auto read = [&](ReduceOperand source, int64_t at,
                        V(&values)[kUnroll]) TORCH_EXT_INLINE_LAMBDA {
    if (kFloat && source.partial) {
      TORCH_EXT_UNROLL
      for (int k = 0; k < kUnroll; ++k) values[k] = load<V>(source.data + (at + k) * sizeof(V));
      return;
    }
    // With many sources, each read a tile at a time, the processor's own prefetcher falls behind.
    TORCH_EXT_UNROLL
    for (size_t line = 0; line < kUnroll * sizeof(Stored); line += kLineBytes) {
      __builtin_prefetch(source.data + at * sizeof(Stored) + kTileBytes + line);
    }
    TORCH_EXT_UNROLL
    for (int k = 0; k < kUnroll; ++k) {
      values[k] = Format::widen(load<Stored>(source.data + (at + k) * sizeof(Stored)));
      if (premultiply) values[k] *= factor;
    }
  };

  for (int64_t at = 0; at < packs * kUnroll; at += kUnroll) {
    V values[kUnroll], others[kUnroll];
    read(left, at, values);
    if (right.data != nullptr) {
      read(right, at, others);
      TORCH_EXT_UNROLL
      for (int k = 0; k < kUnroll; ++k) values[k] = reduce::combine<kOp>(values[k], others[k]);
    }
    if constexpr (kFloat) {
      if (!target.partial) {
        TORCH_EXT_UNROLL
        for (int k = 0; k < kUnroll; ++k) {
          store(target.data + (at + k) * sizeof(Stored),
                Format::narrow(reduce::finish(values[k], divisor)));
        }
        continue;
      }
    }
    TORCH_EXT_UNROLL
    for (int k = 0; k < kUnroll; ++k) store(target.data + (at + k) * sizeof(V), values[k]);
  }
}

using CombinePacks = void (*)(const Reduction&, ReduceOperand, ReduceOperand, ReduceOperand,
                              int64_t);

// `Wrapping` is the format for all that does not compare: for an integer, its unsigned twin.
template <typename Format, typename Wrapping = Format>
CombinePacks for_operator(Operator op) {
  if constexpr (std::is_integral_v<ElementOf<WideOf<Format>>>) {
    if (op == Operator::And) return &combine_packs<PlainFormat<uint8_t>, Operator::And>;
    if (op == Operator::Or) return &combine_packs<PlainFormat<uint8_t>, Operator::Or>;
    if (op == Operator::Xor) return &combine_packs<PlainFormat<uint8_t>, Operator::Xor>;
  }
  if (op == Operator::Min) return &combine_packs<Format, Operator::Min>;
  if (op == Operator::Max) return &combine_packs<Format, Operator::Max>;
  if (op == Operator::Product) return &combine_packs<Wrapping, Operator::Product>;
  return &combine_packs<Wrapping, Operator::Sum>;
}

template <typename T>
CombinePacks for_integer(Operator op) {
  return for_operator<PlainFormat<T>, PlainFormat<std::make_unsigned_t<T>>>(op);
}

// In the order of DType.
constexpr CombinePacks (*kForElement[])(Operator) = {
    &for_integer<uint8_t>,
    &for_integer<uint8_t>,
    &for_integer<int8_t>,
    &for_integer<uint16_t>,
    &for_integer<int16_t>,
    &for_integer<uint32_t>,
    &for_integer<int32_t>,
    &for_integer<uint64_t>,
    &for_integer<int64_t>,
    &for_operator<Float8Format<c10::Float8_e4m3fn>>,
    &for_operator<Float8Format<c10::Float8_e4m3fnuz>>,
    &for_operator<Float8Format<c10::Float8_e5m2>>,
    &for_operator<Float8Format<c10::Float8_e5m2fnuz>>,
    &for_operator<Float16Format>,
    &for_operator<BFloat16Format>,
    &for_operator<PlainFormat<float>>,
    &for_operator<PlainFormat<double>>,
};
static_assert(std::size(kForElement) == static_cast<int>(DType::Float64) + 1);

// Walks the tree over one tile at a time, so that inner nodes stay in the first-level cache.
class Tree {
 public:
  explicit Tree(const Reduction& reduction)
      : reduction_(reduction),
        combine_packs_(kForElement[static_cast<int>(reduction.element)](reduction.op)),
        element_bytes_(size_of(reduction.element)),
        partial_bytes_(reduce::accumulator_size_of(reduction.element)) {}

  int64_t tile_length() const { return kTileBytes / partial_bytes_; }
  int64_t bytes(ReduceOperand operand, int64_t count) const {
    return count * (operand.partial ? partial_bytes_ : element_bytes_);
  }
  ReduceOperand advance(ReduceOperand operand, int64_t count) const {
    return {operand.data == nullptr ? nullptr : operand.data + bytes(operand, count),
            operand.partial};
  }

  // Reduces elements [first, first + count) of the sources to the start of the target. With more
  // than two sources, that is at most a tile.
  void node(ReduceOperand target, const ReduceOperand* sources, int64_t leaves, int64_t first,
            int64_t count) const {
    alignas(64) char tiles[2][kTileBytes];
    const auto child = [&](char* tile, const ReduceOperand* from, int64_t size) -> ReduceOperand {
      if (size == 0) return {nullptr, false};
      if (size == 1) return advance(*from, first);
      node({tile, true}, from, size, first, count);
      return {tile, true};
    };
    const int64_t split = reduce::left_leaves(leaves);
    const ReduceOperand left = child(tiles[0], sources, split);
    combine(target, left, child(tiles[1], sources + split, leaves - split), count);
    if (!target.partial && reduction_.divisor != 1 && is_integer(reduction_.element)) {
      divide_integers(target.data, count);
    }
  }

 private:
  // AVG of integers divides the wrapped sum, towards zero, as NCCL does.
  void divide_integers(char* data, int64_t count) const {
    with_integer_type(reduction_.element, [&]<typename T>(Tag<T>) {
      using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
      T* values = reinterpret_cast<T*>(data);
      for (int64_t i = 0; i < count; ++i) values[i] = values[i] / Wide(reduction_.divisor);
    });
  }
  void combine(ReduceOperand target, ReduceOperand left, ReduceOperand right, int64_t count) const {
    const int64_t packs = count * partial_bytes_ / kPackBytes;
    const int64_t done = packs * kPackBytes / partial_bytes_, rest = count - done;
    combine_packs_(reduction_, target, left, right, packs);
    if (rest == 0) return;

    // The tail is padded to a pack, so that it takes the very instructions that the rest did.
    alignas(64) char padded[3][kPackBytes] = {};
    const auto pad = [&](char* pack, ReduceOperand source) -> ReduceOperand {
      if (source.data == nullptr) return source;
      std::memcpy(pack, advance(source, done).data, bytes(source, rest));
      return {pack, source.partial};
    };
    combine_packs_(reduction_, {padded[0], target.partial}, pad(padded[1], left),
                   pad(padded[2], right), 1);
    std::memcpy(advance(target, done).data, padded[0], bytes(target, rest));
  }

  const Reduction& reduction_;
  const CombinePacks combine_packs_;
  const int element_bytes_, partial_bytes_;
};

constexpr size_t kStrideBytes = kVectorBytes >= 32 ? 512 : 256;

size_t bytes_to_next_line(const char* address) {
  return -reinterpret_cast<uintptr_t>(address) % kLineBytes;
}

void copy_plainly(CopyTask& copy, size_t end) {
  if (end <= copy.done) return;
  std::memcpy(copy.target + copy.done, copy.source + copy.done, end - copy.done);
  copy.done = end;
}

// To an aligned target. Streaming stores are ordered only by end_streaming. All loads come first:
// one that follows a store to the same offset in another page is held up until that store is done.
template <size_t kBytes, bool kStream>
TORCH_EXT_INLINE void copy_lines(char* target, const char* source) {
  constexpr int kRegisters = kBytes / kVectorBytes;
  Floats values[kRegisters];
  TORCH_EXT_UNROLL
  for (int k = 0; k < kRegisters; ++k) values[k] = load<Floats>(source + k * kVectorBytes);
  TORCH_EXT_UNROLL
  for (int k = 0; k < kRegisters; ++k, target += kVectorBytes) {
#if defined(__x86_64__)
    if constexpr (kStream) {
      TORCH_EXT_X86(stream_ps)(reinterpret_cast<float*>(target), values[k]);
      continue;
    }
#endif
    store(target, values[k]);
  }
}

// Copies up to the target's first line, and then as many steps of kBytes as fit before `end`.
template <size_t kBytes>
TORCH_EXT_INLINE void advance(CopyTask& copy, size_t end) {
  if (end > copy.bytes) end = copy.bytes;
  if (end < copy.done + kBytes) return;
  if (copy.done == 0) copy_plainly(copy, bytes_to_next_line(copy.target));
  const auto [target, source, bytes, stream, start] = copy;
  size_t done = start;
  for (; done + kBytes <= end; done += kBytes) {
    stream ? copy_lines<kBytes, true>(target + done, source + done)
           : copy_lines<kBytes, false>(target + done, source + done);
  }
  copy.done = done;
}

void advance_all(CopyTask* copies, int count, size_t end) {
  for (int i = 0; i < count; ++i) advance<kStrideBytes>(copies[i], end);
}

void finish(CopyTask copy) {
  if (copy.stream) advance<kLineBytes>(copy, copy.bytes);
  copy_plainly(copy, copy.bytes);
}

void end_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// The copies follow the task tile by tile, and never get ahead of it.
void run_reduction(const ReduceTask& task, CopyTask* copies, int copy_count) {
  const auto [reduction, target, sources, source_count, count, stream] = task;
  const Tree tree(*reduction);
  if (source_count <= 2 && !stream && copy_count == 0) {
    return tree.node(target, sources, source_count, 0, count);
  }
  alignas(64) char tile[kTileBytes];
  // A short first tile lets the others be streamed as whole lines.
  int64_t length = stream ? bytes_to_next_line(target.data) / tree.bytes(target, 1) : 0;
  for (int64_t first = 0; first < count; first += length) {
    if (first > 0 || length == 0) length = tree.tile_length();
    if (length > count - first) length = count - first;
    const ReduceOperand part = tree.advance(target, first);
    tree.node({stream ? tile : part.data, part.partial}, sources, source_count, first, length);
    if (stream) finish({part.data, tile, static_cast<size_t>(tree.bytes(part, length)), true});
    advance_all(copies, copy_count, tree.bytes(target, first + length));
  }
}

}  // namespace

void run_batch(const ReduceTask* task, CopyTask* copies, int copy_count) {
  bool streams = task && task->stream;
  size_t longest = 0;
  for (int i = 0; i < copy_count; ++i) {
    streams |= copies[i].stream;
    if (copies[i].bytes > longest) longest = copies[i].bytes;
  }
  if (task) {
    run_reduction(*task, copies, copy_count);
  } else if (streams) {
    // Within the caches, nothing beats the C library.
    for (size_t end = 0; end < longest;) advance_all(copies, copy_count, end += kStrideBytes);
  }
  for (int i = 0; i < copy_count; ++i) finish(copies[i]);
  if (streams) end_streaming();
}

void copy_rows(StridedRows to, StridedRows from, int64_t rows, int64_t columns, int element_bytes) {
  const DType dtype = element_bytes == 1   ? DType::UInt8
                      : element_bytes == 2 ? DType::UInt16
                      : element_bytes == 4 ? DType::UInt32
                      : element_bytes == 8 ? DType::UInt64
                                           : DType::Complex128;
  copy_matrix({to.data, dtype, to.row_stride, to.column_stride},
              {from.data, dtype, from.row_stride, from.column_stride}, rows, columns);
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
