// The CPU scans' tuned numbers, in the terms of block.h. No result depends on them.
#pragma once

#include "math/scan/operator.h"

namespace torch_ext {

// Only declared, so that a change of one operator does not recompile the loops of the others.
// clang-format off
template <typename> struct Sum;
template <typename> struct DoubleSum;
template <typename> struct CheckedSum;
template <typename> struct Product;
template <typename> struct IntegerProduct;
template <typename> struct Extremum;
template <typename> struct RecordSum;
template <typename> struct LogSum;
template <typename> struct SoftmaxSum;
template <typename> struct Recurrence;
// clang-format on

}  // namespace torch_ext

namespace torch_ext::cpu::TORCH_EXT_ISA {

// ---- Dividing a scan into strips and blocks: see division.h ----

constexpr int64_t kBlockBytes = 32768;       // Of one operand. A staged block stays in cache.
constexpr int64_t kTiledElements = 2048;     // Per block of tiles: stays in cache for both passes.
constexpr int64_t kChainedElements = 16384;  // Per block, if threads take turns at a line's blocks.
constexpr int64_t kThreadElements = 16384;   // The least work that is worth waking a thread for.
constexpr int64_t kNearRows = 512;           // In bytes. Rows this close prefetch as one stream.
constexpr int64_t kCacheSetPeriod = 2048;    // In bytes. Rows this far apart evict each other.
constexpr int64_t kLargestLayer = 1024;      // In elements. Smaller matrices share a block.
constexpr int64_t kSmallestStrip = 128;      // In elements. In a smaller strip, set-up dominates.

// In lines or steps.
constexpr int64_t kLongLine = 128;  // From this segment length on, LanesAre::Steps is preferred.
constexpr int64_t kWidestStrip = 8192;
constexpr int64_t kStripAlignment = 16;
constexpr int64_t kTransposedStrip = 64;
constexpr int64_t kTransposedLength = 64;
constexpr int64_t kCrowdedDepth = 4;  // Rows read at once, if they evict each other.

// The cost of LanesAre::Tiles: a set-up per line, in steps, and the time of its two passes as a
// percentage of one.
constexpr int64_t kTilesSetUp = 96;
constexpr int64_t kTilesPercent = 125;

// Steps by which the rows of overlapping_rows.h may overlap. Longer segments are quicker as tiles.
constexpr int64_t kLeastOverlap = 256;
constexpr int64_t kMostOverlap = 1024;

// With this many strips each, threads are evenly loaded without splitting any.
constexpr int64_t kStripsPerThread = 4;
// Threads that split the rows of a matrix between them contend for cache lines, at the edges and
// through prefetching. For a sum, each thread needs this many bytes of each row to outweigh that.
constexpr int64_t kNarrowestShare = 8192;
// Threads on one strip. More would spend their time recomputing the state where their part starts.
constexpr int kMostParts = 4;
// The share of a block's time that is saved by writing no outputs.
constexpr double kSavedBySkipping = 0.55;

// ---- Operators. One with no specialization of Tuning gets the defaults. ----

template <int kTime>
struct Cost {
  // The rough time per real element, relative to a sum. The cheapest operators get a loop for each
  // usual memory format, and the others have one general loop.
  static constexpr int kCost = kTime;
  // Whether the operands can be floats, and doubles. Special loops are compiled only for those.
  static constexpr bool kTakesFloats = true, kTakesDoubles = true;
  // Whether the loops take several steps per iteration, which triples their code size.
  static constexpr bool kUnrolls = true;
  // Whether every order of the elements gives the same bits.
  static constexpr bool kCommutes = false;

  // A quick test that combine(first, then) equals `first`, for operators where that is common.
  template <typename State>
  static TORCH_EXT_INLINE bool absorbs(State, State) {
    return false;
  }

  // The operator with its members at their usual values, which the loops for floats compile in as
  // constants. is_usual tells whether those loops apply.
  template <typename Op>
  static TORCH_EXT_INLINE Op usual(const Op& op) {
    return op;
  }
  template <typename Op>
  static TORCH_EXT_INLINE bool is_usual(const Op&) {
    return true;
  }
  template <typename Op>
  static TORCH_EXT_INLINE bool reads(const Op&, int /*input*/) {
    return true;
  }
};

template <typename Op>
struct Tuning : Cost<12> {
  static constexpr bool kUnrolls = false;
};

template <typename Value>
struct Tuning<Sum<Value>> : Cost<1> {
  static constexpr bool kTakesDoubles = false, kCommutes = Sum<Value>::kIsInteger;
};
template <typename Value>
struct Tuning<DoubleSum<Value>> : Cost<1> {
  static constexpr bool kTakesFloats = false;
};
template <typename Value>
struct Tuning<CheckedSum<Value>> : Cost<2> {
  static constexpr bool kCommutes = true;
};
template <typename Value>
struct Tuning<Product<Value>> : Cost<2> {};
template <typename Value>
struct Tuning<IntegerProduct<Value>> : Cost<3> {};
template <typename Value>
struct Tuning<Extremum<Value>> : Cost<2> {
  template <typename State>
  static TORCH_EXT_INLINE bool absorbs(State first, State then) {
    // A NaN absorbs every number.
    return Lanes<Value>::all(~(then.best >= first.best) & (then.best == then.best));
  }
};
template <typename Value>
struct Tuning<RecordSum<Value>> : Cost<4> {};
template <typename Value>
struct Tuning<LogSum<Value>> : Cost<12> {
  static constexpr bool kUnrolls = kIsReal<Value>;
};
template <typename Value>
struct Tuning<SoftmaxSum<Value>> : Cost<12> {
  static constexpr bool kUnrolls = kIsReal<Value>;
};
template <typename Value>
struct Tuning<Recurrence<Value>> : Cost<4> {
  using Op = Recurrence<Value>;
  static TORCH_EXT_INLINE Op usual(const Op&) { return {}; }
  static TORCH_EXT_INLINE bool is_usual(const Op& op) { return !op.weighted && !op.transposed; }
  static TORCH_EXT_INLINE bool reads(const Op& op, int input) { return input < 2 || op.weighted; }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
