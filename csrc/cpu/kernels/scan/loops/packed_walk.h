// Scans contiguous lines of up to four steps, without transposing them. A vector holds
// whole lines, and each round takes one more step in every lane, from the state of the lane below.
// After as many rounds as a line has steps, every lane has folded its line in order.
#pragma once

#include "cpu/kernels/scan/loops/progress.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

template <typename Op>
class PackedWalk {
  using Value = typename Op::Value;
  using Path = FastPath<Op>;
  using Tile = typename Path::Tile;
  using Values = Access<Value, FullFormat<Known::Varies>>;
  static_assert(Op::kInputs == 1 && !Op::kWritesPositions);

 public:
  // Scans the block's first lines, and returns how many, which may be none.
  static int64_t run(const Op& op, const Block& block) {
    const Piece piece = *block.pieces;
    const auto is_packed = [&](const Stream& stream) {
      return stream.step_bytes == Values::kParts * (stream.narrow ? 4 : 8) &&
             stream.lane_bytes == piece.count * stream.step_bytes;
    };
    const bool suits = block.piece_count == 1 && piece.starts_segment && piece.ends_segment &&
                       piece.count <= kSide && block.layers == 1 && !block.in_place &&
                       block.resets == nullptr && block.initials.data == nullptr &&
                       block.finals.data == nullptr && is_packed(block.input[0]) &&
                       is_packed(block.output);
    return suits ? scan(op, block, piece.count) : 0;
  }

 private:
  static constexpr int kVectors = 4;  // At once, to hide the latency of a round.

  struct FromBelow {
    static constexpr int source(int lane) {
      return Values::lane_of_line(std::max(Values::line_of_lane(lane) - 1, 0));
    }
  };

  static int64_t scan(const Op op, const Block& block, int length) {
    const int lines = kLanes / length;
    const auto as_vectors = [&](const Stream& stream) {
      return Values({stream.data, stream.step_bytes, lines * stream.lane_bytes, stream.narrow},
                    kLanes);
    };
    const auto input = as_vectors(block.input[0]), output = as_vectors(block.output);
    const Mask starts =
        make_vector<Positions>([&](int lane) { return Values::line_of_lane(lane) % length; }) == 0;
    const auto before = [&](Tile tile) TORCH_EXT_INLINE_LAMBDA {
      return choose(starts, Path::empty(), shuffled<FromBelow>(tile, tile));
    };
    const bool exclusive = block.exclusive;
    char *from = input.at(0, 0), *to = output.at(0, 0);

    // The spare lanes of a vector reach into the next line.
    int64_t done = 0;
    for (const int64_t end = block.width - kVectors * lines; done < end; done += kVectors * lines) {
      typename Path::Check check;
      typename Op::Inputs inputs[kVectors];
      Tile tiles[kVectors];
      repeat<kVectors>([&](int i) TORCH_EXT_INLINE_LAMBDA {
        inputs[i][0] = input.template read<1>(from).step[0];
        tiles[i] = Path::step(op, Path::empty(), inputs[i], Positions{});
      });
      if (!(Path::kTakesAnyFloat && input.is_narrow())) {
        repeat<kVectors>([&](int i) TORCH_EXT_INLINE_LAMBDA { check.see_inputs(inputs[i]); });
      }
      if (__builtin_expect(!check.passed(), false)) break;
      for (int round = 1; round < length; ++round) {
        repeat<kVectors>([&](int i) TORCH_EXT_INLINE_LAMBDA {
          tiles[i] = Path::step(op, before(tiles[i]), inputs[i], Positions{});
        });
      }
      if (exclusive)
        repeat<kVectors>([&](int i) TORCH_EXT_INLINE_LAMBDA { tiles[i] = before(tiles[i]); });
      repeat<kVectors>([&](int i) TORCH_EXT_INLINE_LAMBDA {
        const auto total = Path::join(Carry<Op, Path>::no_prefix(), tiles[i]);
        output.write(to, Steps<Value, 1>{Path::project(op, total, inputs[i])});
      });
    }
    return done;
  }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
