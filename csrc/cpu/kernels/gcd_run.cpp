// A run goes through buffers of magnitudes, a chunk at a time, in the narrowest words that hold the
// values found there: most int64 tensors hold small numbers. Only the first and last pass know
// the dtypes.

#include "cpu/kernels/gcd_run.h"

#include <algorithm>
#include <numeric>

#include "cpu/kernels/gcd_words.h"
#include "math/gcd.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

// Pairs of registers in flight. Hiding the latency of a step is worth some spills, where there are
// only 16 registers.
constexpr int kSmallPairs = kVectorBytes == 64 ? 12 : 8;
// Steps on values too large for floats take twice the registers.
constexpr int kLargePairs = 8;

template <typename Word>
constexpr int kLanes = kLanesOf<Vector<Word>>;
constexpr int kGroup =
    std::lcm(kSmallPairs, kLargePairs) * kLanes<uint32_t>;  // Whole groups of any kind.
constexpr int kSample = 32;  // Pairs from which the share of zeros in a chunk is guessed.
static_assert(kGroup % kSample == 0 && kGcdChunk % kGroup == 0);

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

template <typename Word, int kPairs>
TORCH_EXT_INLINE void load_group(Vector<Word> (&to)[kPairs], const Word* from) {
  TORCH_EXT_EACH_PAIR(i) to[i] = load<Vector<Word>>(from + i * kLanes<Word>);
}

template <bool kSmall>
void gcd_of_words(Buffers<uint32_t>& words, int count, Prefetcher* next) {
  constexpr int kPairs = kSmall ? kSmallPairs : kLargePairs;
  for (int first = 0; first < count; first += kPairs * kLanes<uint32_t>) {
    if (next != nullptr) next->advance(kPairs * kLanes<uint32_t>);
    Vector<uint32_t> a[kPairs], b[kPairs], found[kPairs] = {};
    load_group(a, words.a + first);
    load_group(b, words.b + first);
    if constexpr (!kSmall) shrink_for_floats(a, b, found);
    shrink_as_floats(a, b, found);
    TORCH_EXT_EACH_PAIR(i) store(words.result + first + i * kLanes<uint32_t>, found[i]);
  }
}

using Wide = Vector<uint64_t>;
using Doubles = FloatOf<Wide>;
constexpr double kIntegral = Words<Wide>::kIntegral;

// For magnitudes below 2^kExactBits<Wide>, which are exact as doubles.
TORCH_EXT_INLINE Doubles to_doubles(Wide x) {
  return bit_cast<Doubles>(x | bit_cast<uint64_t>(kIntegral)) - kIntegral;
}
TORCH_EXT_INLINE Wide to_nearest_word(Doubles x) {
  return bit_cast<Wide>(x + kIntegral) - bit_cast<uint64_t>(kIntegral);
}

// Leaves in `small` pairs that floats can finish, and in `words.result` the other pairs' gcds.
void shrink(Buffers<uint64_t>& words, Buffers<uint32_t>& small, int count, Prefetcher& next) {
  constexpr int kPairs = kLargePairs;
  for (int first = 0; first < count; first += kPairs * kLanes<uint64_t>) {
    next.advance(kPairs * kLanes<uint64_t>);
    Wide a[kPairs], b[kPairs], found[kPairs] = {};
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
}

// The same by one remainder, where floats hold every `lesser` and doubles every `greater`.
void shrink_lopsided(const uint64_t* greater, const uint64_t* lesser, uint64_t* found,
                     Buffers<uint32_t>& small, int count) {
  for (int i = 0; i < count; i += kLanes<uint64_t>) {
    const Wide a = load<Wide>(greater + i), b = load<Wide>(lesser + i);
    const Wide plain = b == 0 ? a : Wide{};
    const Doubles x = to_doubles(a ^ plain), y = to_doubles(b);
    const Doubles quotient = x / larger(y, splat<Doubles>(1)) + kIntegral - kIntegral;
    const Doubles rest = x - quotient * y;
    store(found + i, plain);
    store(small.a + i, convert<uint32_t>(to_nearest_word(larger(rest, -rest))));
    store(small.b + i, convert<uint32_t>(b));
  }
}

// Replaces each gcd by the lcm. Returns whether all fit.
bool gcd_to_lcm(Buffers<uint64_t>& words, int count) {
  Wide wrapped{};
  for (int i = 0; i < count; i += kLanes<uint64_t>) {
    const Wide a = load<Wide>(words.a + i), b = load<Wide>(words.b + i);
    store(words.result + i, lcm_of(a, b, load<Wide>(words.result + i), wrapped));
  }
  return is_below(wrapped, 0);
}

// The same where doubles hold every magnitude, and no product can wrap.
void gcd_to_small_lcm(Buffers<uint64_t>& words, int count) {
  for (int i = 0; i < count; i += kLanes<uint64_t>) {
    const Doubles divisor = larger(to_doubles(load<Wide>(words.result + i)), splat<Doubles>(1));
    const Wide factor = to_nearest_word(to_doubles(load<Wide>(words.a + i)) / divisor);
    store(words.result + i, factor * load<Wide>(words.b + i));
  }
}

// Replaces each gcd by a / gcd, which b then multiplies.
void gcd_to_factor(Buffers<uint32_t>& words, int count) {
  using U = Vector<uint32_t>;
  for (int i = 0; i < count; i += kLanes<uint32_t>) {
    store(words.result + i, exact_quotient(load<U>(words.a + i), load<U>(words.result + i)));
  }
}

class Run {
 public:
  Run(const GcdPlan& plan, char* const (&data)[GcdPlan::kRoles], Prefetcher& next)
      : plan_(plan), data_(data), next_(next) {}

  // Returns whether every result is within the plan's limit.
  bool compute_chunk(int64_t first, int count) {
    first_ = first;
    chunk_ = count;
    is_compacted_ = false;
    set_count(count);
    // The last chunk's width is a good guess at this one's.
    if (all_bits() <= UINT32_MAX) {
      read(narrow_);
      if (all_bits() <= UINT32_MAX) return compute(narrow_);
    }
    read(wide_);
    return compute(wide_);
  }

 private:
  uint64_t all_bits() const { return a_bits_ | b_bits_; }

  template <typename Word>
  void read(Buffers<Word>& words) {
    a_bits_ =
        read_magnitudes(words.a, plan_, GcdPlan::kA, data_[GcdPlan::kA], first_, count_, padded_);
    b_bits_ =
        read_magnitudes(words.b, plan_, GcdPlan::kB, data_[GcdPlan::kB], first_, count_, padded_);
  }

  void set_count(int count) {
    count_ = count;
    padded_ = (count + kGroup - 1) / kGroup * kGroup;
  }

  // A group takes as long as its hardest pair. So if most pairs hold a zero, those are answered at
  // once, and the others move to the front.
  template <typename Word>
  void compact(Buffers<Word>& words) {
    int sampled = 0;
    for (int i = 0; i < kSample; ++i) sampled += (words.a[i] != 0) & (words.b[i] != 0);
    if (count_ < kSample || sampled > kSample / 2) return;
    alignas(64) uint8_t is_hard[kGcdChunk];
    const Word kept = plan_.lcm ? 0 : ~Word{0};
    for (int i = 0, padded = padded_; i < padded; ++i) {
      is_hard[i] = (words.a[i] != 0) & (words.b[i] != 0);
      answers_[i] = (words.a[i] | words.b[i]) & kept;
    }
    int count = 0;
    for (int first = 0; first < padded_; first += 32) {
      uint32_t bits = 0;
      for (int i = 0; i < 32; i += 8) {
        // The product gathers the lowest bit of each byte into its top byte.
        bits |= load<uint64_t>(is_hard + first + i) * 0x0102040810204080 >> 56 << i;
      }
      for (; bits != 0; bits &= bits - 1, ++count) {
        const int i = places_[count] = first + __builtin_ctz(bits);
        words.a[count] = words.a[i];
        words.b[count] = words.b[i];
      }
    }
    set_count(count);
    std::fill(words.a + count, words.a + padded_, 0);
    std::fill(words.b + count, words.b + padded_, 0);
    is_compacted_ = true;
  }

  template <typename Word>
  bool write(const Word* results) {
    char* output = data_[GcdPlan::kOutput];
    if (!is_compacted_) return write_results(plan_, output, first_, results, count_);
    for (int i = 0; i < count_; ++i) answers_[places_[i]] = results[i];
    return write_results(plan_, output, first_, answers_, chunk_);
  }

  // An operand of zeros, which is how a running gcd starts, needs no arithmetic.
  bool has_zeros() const { return a_bits_ == 0 || b_bits_ == 0; }

  template <typename Word>
  bool write_plain(const Buffers<Word>& words) {
    return write((a_bits_ == 0) == plan_.lcm ? words.a : words.b);
  }

  template <typename Word>
  bool compute(Buffers<Word>& words) {
    if (has_zeros()) return write_plain(words);
    compact(words);
    return sizeof(Word) == 4 ? compute_narrow() : compute_wide();
  }

  bool compute_narrow() {
    if (is_below(all_bits(), kExactBits<uint32_t>)) {
      gcd_of_words<true>(narrow_, count_, &next_);
    } else {
      gcd_of_words<false>(narrow_, count_, &next_);
    }
    if (!plan_.lcm) return write(narrow_.result);
    gcd_to_factor(narrow_, count_);
    return all_bits() <= UINT16_MAX ? write_products(narrow_) : write_products(wide_);
  }

  template <typename Word>
  bool write_products(Buffers<Word>& words) {
    for (int i = 0, count = count_; i < count; ++i)
      words.result[i] = Word{narrow_.result[i]} * narrow_.b[i];
    return write(words.result);
  }

  bool compute_wide() {
    const bool fits_doubles = is_below(all_bits(), kExactBits<uint64_t>);
    if (fits_doubles && is_below(std::min(a_bits_, b_bits_), kExactBits<uint32_t>)) {
      const auto [lesser, greater] =
          a_bits_ < b_bits_ ? std::pair(wide_.a, wide_.b) : std::pair(wide_.b, wide_.a);
      shrink_lopsided(greater, lesser, wide_.result, narrow_, padded_);
      gcd_of_words<true>(narrow_, padded_, &next_);
    } else {
      shrink(wide_, narrow_, padded_, next_);
      gcd_of_words<true>(narrow_, padded_, nullptr);
    }
    for (int i = 0, count = padded_; i < count; ++i) wide_.result[i] |= narrow_.result[i];

    if (plan_.lcm) {
      uint64_t bound;
      if (fits_doubles && !__builtin_mul_overflow(a_bits_, b_bits_, &bound)) {
        gcd_to_small_lcm(wide_, count_);
      } else if (!gcd_to_lcm(wide_, count_)) {
        return false;
      }
    }
    return write(wide_.result);
  }

  Buffers<uint32_t> narrow_;
  Buffers<uint64_t> wide_;
  const GcdPlan& plan_;
  char* const* data_;
  Prefetcher& next_;
  int64_t first_ = 0;
  int chunk_ = 0;               // Its pairs.
  int count_ = 0, padded_ = 0;  // Those in the buffers, and that rounded up to whole groups.
  bool is_compacted_ = false;
  alignas(64) uint64_t answers_[kGcdChunk];  // If so, the chunk's results,
  uint16_t places_[kGcdChunk];               // and where those of the buffers go.
  uint64_t a_bits_ = 0, b_bits_ = 0;         // The OR of each operand's magnitudes in the chunk.
};

}  // namespace

bool gcd_run(const GcdPlan& plan, char* const (&data)[GcdPlan::kRoles], int64_t count,
             Prefetcher& next) {
  Run run(plan, data, next);
  for (int64_t first = 0; first < count; first += kGcdChunk) {
    if (!run.compute_chunk(first, static_cast<int>(std::min(kGcdChunk, count - first))))
      return false;
  }
  return true;
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
