// The loops around a walk. Branches on the format show in the time of the cheaper operators, so
// those get a loop for each usual format, and the rest share a general one.
#pragma once

#include "cpu/kernels/scan/walk.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// Processors without AVX2 are too rare to be worth the time that further loops take to compile.
#if defined(__x86_64__) && !defined(__AVX2__)
constexpr bool kSpecialises = false;
#else
constexpr bool kSpecialises = true;
#endif

// Some vectors of a block, with the same number of lanes in use.
template <typename State>
struct Vectors {
  int64_t first_lane, count;
  int lanes;
  Progress<State>* progress;
};

template <typename Op>
TORCH_EXT_INLINE typename Op::State start_of_segment(const Op& op, const Block& block,
                                                     int64_t piece, int64_t lane, int lanes) {
  if constexpr (Op::kTakesInitial) {
    if (block.initials.data != nullptr) {
      using Initials = Access<typename Op::Value, Format<Known::Yes, Known::Varies>>;
      const Initials initials(block.initials, lanes);
      char* at = initials.at(lane, piece);
      return op.start(initials.template read<1>(at).step[0]);
    }
  }
  return op.identity();
}

template <typename Op, Pass kPass>
class Loops {
  using State = typename Op::State;
  using Value = typename Op::Value;

 public:
  static void run(const Op& op, const Block& block, const Vectors<State>& vectors) {
    choose(op, block, vectors.lanes)(op, block, vectors);
  }

 private:
  template <typename, Pass>
  friend class Loops;
  using Loop = void (*)(Op, const Block&, const Vectors<State>&);

  static constexpr int kAnyVariant = -1;
  static constexpr bool kOfTiles = is_of_tiles(kPass);
  static constexpr bool kIsCheap =
      Tuning<Op>::kCost * Access<Value>::kParts <= (kPass == Pass::Skip ? 2 : 4);
  // Whether it is usual for all the values to be floats in memory, or for none to be.
  static constexpr bool kIsOftenNarrow = Access<Value>::kFloating && Tuning<Op>::kTakesFloats;
  static constexpr bool kIsOftenWide = !Access<Value>::kFloating || Tuning<Op>::kTakesDoubles;

  static Loop choose(const Op& op, const Block& block, int lanes) {
    if constexpr (kSpecialises && kIsCheap) {
      const Stream& output = block.output;
      bool same_layout = !Op::kWritesPositions || block.positions.across == output.across;
      bool same_width = true;
      for (int k = 0; k < Op::kInputs && Tuning<Op>::reads(op, k); ++k) {
        same_layout &= block.input[k].across == output.across;
        same_width &= k >= kUniformInputs<Op> || block.input[k].narrow == output.narrow;
      }
      if constexpr (kIsOftenNarrow) {
        if (same_layout && same_width && output.narrow) return by_variant(op, block, lanes);
      }
      if constexpr (Op::kInputs > 1) {
        if (same_layout) return by_layout<Known::Varies>(block, lanes);
      } else if constexpr (kIsOftenWide) {
        if (same_layout && same_width) return by_layout<Known::No>(block, lanes);
      }
    }
    return loop<Format<kOfTiles ? Known::No : Known::Varies, Known::Varies>>;
  }

  template <int kVariant = Tuning<Op>::kVariants - 1>
  static Loop by_variant(const Op& op, const Block& block, int lanes) {
    if constexpr (kVariant > 0) {
      if (Tuning<Op>::variant(op) < kVariant) return by_variant<kVariant - 1>(op, block, lanes);
    }
    return by_layout<Known::Yes, kVariant>(block, lanes);
  }

  template <Known kNarrow, int kVariant = kAnyVariant>
  static Loop by_layout(const Block& block, int lanes) {
    using Apart = Format<Known::No, kNarrow>;
    using Full = Format<Known::Yes, kNarrow, Known::Yes>;
    using Partial = Format<Known::Yes, kNarrow, Known::No>;
    if constexpr (kOfTiles) {
      return loop<Apart, kVariant>;
    } else if (block.output.across) {
      if (lanes == kLanes) return by_pieces<Full, kVariant>(block);
      return loop<std::conditional_t<Op::kInputs == 1, Partial, AnyFormat>>;
    } else if constexpr (kPass == Pass::Skip) {
      return loop<AnyFormat>;
    } else {
      return by_pieces<Apart, kVariant>(block);
    }
  }

  template <typename Format, int kVariant>
  static Loop by_pieces(const Block& block) {
    if constexpr (kPass == Pass::Write && (Op::kInputs == 1 || Format::across == Known::No)) {
      const Piece& first = *block.pieces;
      if (block.piece_count == 1 && first.starts_segment && first.ends_segment &&
          block.initials.data == nullptr) {
        return Loops<Op, Pass::WriteWhole>::template loop<Format, kVariant>;
      }
    }
    return loop<Format, kVariant>;
  }

  template <typename Format, int kVariant = kAnyVariant>
  static void loop(Op op, const Block& block, const Vectors<State>& vectors) {
    if constexpr (kVariant != kAnyVariant) Tuning<Op>::set_variant(op, kVariant);
    constexpr bool kHasPieces = kPass == Pass::Write || kPass == Pass::Skip;
    const auto [first_lane, count, lanes, progress] = vectors;
    const Walk<Op, kPass, Format> walk(op, block, lanes);
    const Piece* pieces = block.pieces;
    const int64_t piece_count = kHasPieces ? block.piece_count : 1;
    // Processors prefetch only so many lines at once.
    const int64_t group = Format::across == Known::No && piece_count > 2 ? 1 : count;
    for (int64_t layer = 0, shift = 0; layer < block.layers; ++layer, shift += block.layer_steps) {
      for (int64_t first = 0; first < count; first += group) {
        const int64_t lane = first_lane + first * kLanes;
        for (int64_t p = 0; p < piece_count; ++p) {
          for (int64_t v = 0; kHasPieces && pieces[p].starts_segment && v < group; ++v) {
            progress[first + v].prefix = start_of_segment(op, block, p, lane + v * kLanes, lanes);
          }
          walk.run(pieces[p], shift, lane, group, progress + first);
        }
      }
    }
  }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
