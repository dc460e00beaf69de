// All of an operator's operands in a block, read and written a few steps at a time.
#pragma once

#include "cpu/kernels/scan/loops/access.h"
#include "cpu/kernels/scan/tuning.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// How many leading inputs a Format's `narrow` applies to. The last of several inputs is left out:
// it is a weight or an index, which is often wider than the others.
template <typename Op>
constexpr int kUniformInputs = std::max(Op::kInputs - 1, 1);

template <typename Op, typename Format>
struct Streams {
  using Value = typename Op::Value;
  using Inputs = typename Op::Inputs;

  // The addresses of one step of one vector of lanes.
  struct Place {
    char *input[Op::kInputs], *output, *positions;
  };

  // Each vector has `lanes` in use.
  TORCH_EXT_INLINE Streams(const Op& op, const Block& block, int lanes)
      : op(op), output(block.output, lanes), positions(block.positions, lanes) {
    has_squares = output.has_squares() && (!Op::kWritesPositions || positions.has_squares());
    repeat<Op::kInputs>([&](int k) TORCH_EXT_INLINE_LAMBDA {
      input[k] = {block.input[k], lanes, k >= kUniformInputs<Op>};
      if (Tuning<Op>::reads(op, k)) has_squares &= input[k].has_squares();
      if (k < 2) has_only_floats &= input[k].is_narrow();
    });
  }

  TORCH_EXT_INLINE Place place_of(int64_t lane, int64_t step) const {
    Place place{{}, output.at(lane, step), positions.at(lane, step)};
    repeat<Op::kInputs>([&](int k)
                            TORCH_EXT_INLINE_LAMBDA { place.input[k] = input[k].at(lane, step); });
    return place;
  }

  TORCH_EXT_INLINE void to_next_vector(Place& place) const {
    repeat<Op::kInputs>([&](int k)
                            TORCH_EXT_INLINE_LAMBDA { input[k].to_next_vector(place.input[k]); });
    output.to_next_vector(place.output);
    positions.to_next_vector(place.positions);
  }

  template <int kSteps>
  TORCH_EXT_INLINE void read(Place& place, Inputs* inputs, int count = kSteps) const {
    repeat<Op::kInputs>([&](int k) TORCH_EXT_INLINE_LAMBDA {
      const auto values = Tuning<Op>::reads(op, k)
                              ? input[k].template read<kSteps>(place.input[k], count)
                              : Steps<Value, kSteps>{};
      repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA { inputs[i][k] = values.step[i]; });
    });
  }

  // Held by value, so that the compiler knows that writing an output cannot change them.
  const Op op;
  Access<Value, Format> input[Op::kInputs], output;
  Access<Positions, Wide<Format>> positions;
  bool has_squares;             // Whether a square of steps can move at once.
  bool has_only_floats = true;  // Among the first two inputs.
};

template <typename Value>
struct LineOfLane {
  static constexpr int source(int lane) { return Access<Value>::line_of_lane(lane); }
};

// Each lane's part of a reset mask: bit i stands for step i of a piece.
template <typename Value>
TORCH_EXT_INLINE Positions load_resets(const uint32_t* words) {
  const Positions lines = convert<int64_t>(load<Vector<int32_t, kLanes>>(words));
  return shuffle<LineOfLane<Value>>(lines, lines);
}

TORCH_EXT_INLINE Mask resets_at(Positions resets, int step) {
  return (resets & int64_t{1} << step) != 0;
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
