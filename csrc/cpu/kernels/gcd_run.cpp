// A run goes through buffers of magnitudes, a chunk at a time, in the narrowest words that hold the
// values found there: most int64 tensors hold small numbers. Only the first and last pass know
// the dtypes.

#include "cpu/kernels/gcd_run.h"

#include <algorithm>

#include "cpu/kernels/gcd_words.h"
#include "math/gcd.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

// Pairs of registers in flight. Hiding the latency of a step is worth some spills, where there are
// only 16 registers.
constexpr int kPairs = 8;

template <typename Word>
constexpr int kLanes = kLanesOf<Vector<Word>>;
template <typename Word>
constexpr int kGroup = kPairs * kLanes<Word>;
static_assert(kGcdChunk % kGroup<uint32_t> == 0);

template <typename Word>
struct alignas(64) Buffers {
  Word a[kGcdChunk], b[kGcdChunk], result[kGcdChunk];
};

// Writes the low bits of each magnitude, then zeros up to `padded`. Returns their OR, in full.
template <typename Word>
uint64_t read_magnitudes(Word* __restrict to, const GcdPlan& plan, GcdPlan::Role role,
                         const char* data, int64_t first, int count, int padded) {
  std::fill(to + count, to + padded, 0);
  if (data == nullptr) {
    std::fill_n(to, count, static_cast<Word>(plan.constant));
    return plan.constant;
  }
  return with_integer_type(plan.operand[role].dtype, [=](auto tag) -> uint64_t {
    using T = typename decltype(tag)::type;
    using Magnitude = std::make_unsigned_t<T>;
    const char* __restrict from = data + first * sizeof(T);
    Magnitude all_bits = 0;
    for (int i = 0; i < count; ++i) {
      const T value = load<T>(from + i * sizeof(T));
      const Magnitude magnitude = value < 0 ? Magnitude(0) - Magnitude(value) : Magnitude(value);
      all_bits |= magnitude;
      to[i] = static_cast<Word>(magnitude);
    }
    return all_bits;
  });
}

// Returns whether all are within the limit.
template <typename Word>
bool write_results(const GcdPlan& plan, char* data, int64_t first, const Word* __restrict from,
                   int count) {
  const Word all_bits = with_integer_type(plan.operand[GcdPlan::kOutput].dtype, [=](auto tag) {
    using T = std::make_unsigned_t<typename decltype(tag)::type>;
    char* __restrict to = data + first * sizeof(T);
    Word bits = 0;
    for (int i = 0; i < count; ++i) {
      bits |= from[i];
      store(to + i * sizeof(T), static_cast<T>(from[i]));
    }
    return bits;
  });
  return all_bits <= plan.limit || *std::max_element(from, from + count) <= plan.limit;
}

template <typename Word>
TORCH_EXT_INLINE void load_group(Vector<Word> (&to)[kPairs], const Word* from) {
  TORCH_EXT_EACH_PAIR(i) to[i] = load<Vector<Word>>(from + i * kLanes<Word>);
}

template <bool kSmall>
void gcd_of_words(Buffers<uint32_t>& words, int count, Prefetcher* next) {
  for (int first = 0; first < count; first += kGroup<uint32_t>) {
    if (next != nullptr) next->advance(kGroup<uint32_t>);
    Vector<uint32_t> a[kPairs], b[kPairs], found[kPairs] = {};
    load_group(a, words.a + first);
    load_group(b, words.b + first);
    if constexpr (!kSmall) shrink_for_floats(a, b, found);
    shrink_as_floats(a, b, found);
    TORCH_EXT_EACH_PAIR(i) store(words.result + first + i * kLanes<uint32_t>, found[i]);
  }
}

void gcd_of_words(Buffers<uint64_t>& words, Buffers<uint32_t>& small, int count, Prefetcher& next) {
  for (int first = 0; first < count; first += kGroup<uint64_t>) {
    next.advance(kGroup<uint64_t>);
    Vector<uint64_t> a[kPairs], b[kPairs], found[kPairs] = {};
    load_group(a, words.a + first);
    load_group(b, words.b + first);
    shrink_for_floats(a, b, found);
    TORCH_EXT_EACH_PAIR(i) {
      const int at = first + i * kLanes<uint64_t>;
      store(words.result + at, found[i]);
      store(small.a + at, convert<uint32_t>(a[i]));
      store(small.b + at, convert<uint32_t>(b[i]));
    }
  }
  gcd_of_words<true>(small, count, nullptr);
  for (int i = 0; i < count; ++i) words.result[i] |= small.result[i];
}

// Replaces each gcd by the lcm. Returns whether all fit.
bool gcd_to_lcm(Buffers<uint64_t>& words, int count) {
  using U = Vector<uint64_t>;
  U wrapped{};
  for (int i = 0; i < count; i += kLanes<uint64_t>) {
    const U a = load<U>(words.a + i), b = load<U>(words.b + i);
    store(words.result + i, lcm_of(a, b, load<U>(words.result + i), wrapped));
  }
  return is_below(wrapped, 0);
}

// Replaces each gcd by a / gcd, which b then multiplies.
void gcd_to_factor(Buffers<uint32_t>& words, int count) {
  using U = Vector<uint32_t>;
  for (int i = 0; i < count; i += kLanes<uint32_t>) {
    store(words.result + i, exact_quotient(load<U>(words.a + i), load<U>(words.result + i)));
  }
}

}  // namespace

bool gcd_run(const GcdPlan& plan, char* const (&data)[GcdPlan::kRoles], int64_t total,
             Prefetcher& next) {
  Buffers<uint32_t> narrow;
  Buffers<uint64_t> wide;
  // The OR of the last chunk's magnitudes, and so a good guess at the width of the next.
  uint64_t all_bits = 0;
  bool fits = true;
  for (int64_t first = 0; first < total && fits; first += kGcdChunk) {
    const int count = static_cast<int>(std::min(kGcdChunk, total - first));
    const int padded = (count + kGroup<uint32_t> - 1) / kGroup<uint32_t> * kGroup<uint32_t>;
    const auto read = [&](auto& words) {
      all_bits =
          read_magnitudes(words.a, plan, GcdPlan::kA, data[GcdPlan::kA], first, count, padded) |
          read_magnitudes(words.b, plan, GcdPlan::kB, data[GcdPlan::kB], first, count, padded);
    };
    const auto write = [&](const auto& words) {
      fits &= write_results(plan, data[GcdPlan::kOutput], first, words.result, count);
    };

    if (all_bits <= UINT32_MAX) read(narrow);
    if (all_bits > UINT32_MAX) {
      read(wide);
      gcd_of_words(wide, narrow, padded, next);
      if (plan.lcm) fits = gcd_to_lcm(wide, count);
      write(wide);
      continue;
    }
    if (is_below(all_bits, kExactBits<uint32_t>)) {
      gcd_of_words<true>(narrow, padded, &next);
    } else {
      gcd_of_words<false>(narrow, padded, &next);
    }
    if (!plan.lcm) {
      write(narrow);
      continue;
    }
    gcd_to_factor(narrow, count);
    if (all_bits <= UINT16_MAX) {
      for (int i = 0; i < count; ++i) narrow.result[i] *= narrow.b[i];
      write(narrow);
    } else {
      for (int i = 0; i < count; ++i) wide.result[i] = uint64_t{narrow.result[i]} * narrow.b[i];
      write(wide);
    }
  }
  return fits;
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
