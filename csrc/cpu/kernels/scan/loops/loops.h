// The loops over a block's layers, vectors and pieces, which call Walk (walk.h). Branches on the
// memory format slow the cheaper operators down, so those get a loop for each usual format. Every
// other case takes a general loop.
#pragma once

#include "cpu/kernels/scan/loops/walk.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// Processors without AVX2 are too rare to be worth the time that further loops take to compile.
#if defined(__x86_64__) && !defined(__AVX2__)
constexpr bool kSpecializes = false;
#else
constexpr bool kSpecializes = true;
#endif

// Consecutive vectors of a block, with the same number of lanes in use.
struct Vectors {
  int64_t first, count;
  int64_t first_lane;
  int lanes;
  bool writes;
};

template <typename Op, Pass kPass>
class Loops {
  using Value = typename Op::Value;

 public:
  static void run(const Op& op, const Block& block, const Vectors& vectors) {
    choose_loop(op, block, vectors)(op, block, vectors);
  }

 private:
  template <typename, Pass>
  friend class Loops;
  using Loop = void (*)(const Op&, const Block&, const Vectors&);

  static constexpr bool kOfTiles = is_of_tiles(kPass), kResets = kPass == Pass::LinesWithResets;
  static constexpr bool kIsCheap =
      Tuning<Op>::kCost * Access<Value>::kParts <= 4 && (kIsReal<Value> || !kResets);
  // Whether to compile special loops for operands that are all float32, and for wider ones.
  static constexpr bool kIsOftenNarrow = Access<Value>::kFloating && Tuning<Op>::kTakesFloats;
  static constexpr bool kIsOftenWide = !kIsOftenNarrow || (Tuning<Op>::kTakesDoubles && !kResets);

  static Loop choose_loop(const Op& op, const Block& block, const Vectors& vectors) {
    if constexpr (kSpecializes && kIsCheap) {
      const Stream& output = block.output;
      bool same_layout =
          !block.gathers && (!Op::kWritesPositions || block.positions.across == output.across);
      bool same_width = true;
      for (int k = 0; k < Op::kInputs && Tuning<Op>::reads(op, k); ++k) {
        same_layout &= block.input[k].across == output.across;
        same_width &= k >= kUniformInputs<Op> || block.input[k].narrow == output.narrow;
      }
      if constexpr (!kOfTiles && (Op::kInputs == 1 || !kResets)) {
        if (same_layout && output.across && vectors.lanes < kLanes)
          return loop<Format<Known::Yes, Known::Varies>>;
      }
      same_layout &= !output.across || vectors.lanes == kLanes;
      if constexpr (kIsOftenNarrow) {
        if (same_layout && same_width && output.narrow && Tuning<Op>::is_usual(op))
          return by_layout<Known::Yes>(block, vectors);
      }
      if constexpr (kIsOftenWide && Op::kInputs > 1) {
        if (same_layout) return by_layout<Known::Varies>(block, vectors);
      } else if constexpr (kIsOftenWide) {
        if (same_layout && same_width && !output.narrow)
          return by_layout<Known::No>(block, vectors);
      }
    }
    return loop<Format<kOfTiles ? Known::No : Known::Varies, Known::Varies>>;
  }

  template <Known kNarrow>
  static Loop by_layout([[maybe_unused]] const Block& block,
                        [[maybe_unused]] const Vectors& vectors) {
    if constexpr (!kOfTiles) {
      if (block.output.across) return loop<FullFormat<kNarrow>>;
    }
    if constexpr (kPass == Pass::Lines && kNarrow != Known::Varies) {
      const Piece& piece = *block.pieces;
      if (block.piece_count == 1 && piece.starts_segment && piece.ends_segment &&
          piece.count <= kTile && block.initials.data == nullptr && block.finals.data == nullptr &&
          vectors.writes) {
        return Loops<Op, Pass::ShortLines>::template loop<Format<Known::No, kNarrow>>;
      }
    }
    return loop<Format<Known::No, kNarrow>>;
  }

  template <typename Format>
  static void loop(const Op& op, const Block& block, const Vectors& vectors) {
    const auto [first, count, first_lane, lanes, writes] = vectors;
    const Walk<Op, kPass, Format> walk(Format::narrow == Known::Yes ? Tuning<Op>::usual(op) : op,
                                       block, lanes, writes);
    const Piece* pieces = block.pieces;
    const int64_t piece_count = kOfTiles ? 1 : block.piece_count;
    // A processor prefetches only a few streams at once. So where each lane reads its own stream,
    // one vector goes through all the pieces before the next starts.
    const int64_t group = Format::across == Known::No && piece_count > 2 ? 1 : count;
    for (int64_t layer = 0; layer < block.layers; ++layer) {
      for (int64_t v = first; v < first + count; v += group) {
        const int64_t lane = first_lane + (v - first) * kLanes;
        for (int64_t p = 0; p < piece_count; ++p) {
          const Piece piece = pieces[p];
          if (piece.starts_segment && block.initials.data != nullptr)
            start(op, block, p, {v, group, lane, lanes, writes});
          const uint32_t* resets =
              kResets ? block.resets + (layer * piece_count + p) * block.width : block.resets;
          walk.run(op, piece, layer * block.layer_steps, resets, lane, v, v + group);
          if (piece.ends_segment && block.finals.data != nullptr)
            finish(op, block, p, {v, group, lane, lanes, writes});
        }
      }
    }
  }

  __attribute__((noinline)) static void start(const Op& op, const Block& block, int64_t piece,
                                              const Vectors& vectors) {
    if constexpr (Op::kTakesInitial && !kOfTiles && kPass != Pass::ShortLines) {
      for (int64_t i = 0, lane = vectors.first_lane; i < vectors.count; ++i, lane += kLanes) {
        Progress<Op>(block).set(
            vectors.first + i,
            {GeneralWalk<Op>::initial(op, block, piece, lane, vectors.lanes), Op::identity()});
      }
    }
  }

  __attribute__((noinline)) static void finish(const Op& op, const Block& block, int64_t piece,
                                               const Vectors& vectors) {
    if constexpr (Op::kTakesInitial && !kOfTiles && kPass != Pass::ShortLines) {
      for (int64_t i = 0, lane = vectors.first_lane; i < vectors.count; ++i, lane += kLanes) {
        GeneralWalk<Op>::write_final(op, block, piece, lane, vectors.lanes,
                                     Progress<Op>(block).get(vectors.first + i).total());
      }
    }
  }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
