// The selective scan's tuned sizes; strip.h defines the terms. None changes a bit of y or of the
// final state.
#pragma once

#include "cpu/kernels/vector.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// Steps in a chunk. The backward pass keeps a checkpoint for each, so it trades speed for memory.
constexpr int kForwardSteps = 16, kBackwardSteps = 32;

// Columns in a strip. The backward pass sums over a strip's columns and then over strips, so its
// strips must not depend on the number of threads.
constexpr int kStripColumns = 256;
constexpr int backward_strip_columns(int states) { return states <= 32 ? 128 : 64; }

// The number of state updates that is worth a thread. An update costs more with a decay per state.
constexpr int64_t thread_grain(bool decay_per_state) { return decay_per_state ? 1 << 15 : 1 << 16; }

// Memory for per-strip sums of grad_B and grad_C, beyond that of one strip per thread.
constexpr int64_t kPartialSumBytes = 1 << 20;

// The columns, and the vectors of states of each, that stay in registers through a chunk.
template <int kColumnCount, int kVectorCount, bool kHasDecayPerState>
struct BlockShape {
  static constexpr int kColumns = kColumnCount, kVectors = kVectorCount;
  static constexpr bool kDecayPerState = kHasDecayPerState;
};

template <typename T>
struct BlockShapes {
  static constexpr int kLanes = kLanesOf<Vector<T>>;
  static constexpr int columns(int wanted) { return wanted < kLanes ? wanted : kLanes; }
  static constexpr bool kManyRegisters = kVectorBytes == 64;

  using PerState = BlockShape<columns(kManyRegisters ? 8 : 4), 1, true>;
  using Narrow = BlockShape<columns(4), 1, false>;
  using Forward = BlockShape<columns(kManyRegisters ? 4 : 2), 4, false>;
  using Backward = BlockShape<columns(4), 2, false>;
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
