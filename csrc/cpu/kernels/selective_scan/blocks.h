// The selective scan's inner loops; strip.h defines the terms. The lanes of a vector are adjacent
// states of one column, as they lie in memory, so states are never transposed. A block is a few
// columns by a few vectors of states, and stays in registers for a chunk of steps.
//
// A sum over a column's states is first taken lane by lane, vector after vector, and then across
// the lanes. That order is the same for every column and step, which is why a result's bits do not
// depend on how time, the batch or the columns are cut.
#pragma once

#include "cpu/kernels/selective_scan/chunk.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// Sums over states that have not yet been added across the lanes: one vector for each step and each
// column of a tile. A tile is as many columns as a vector has lanes.
template <typename T>
class LaneSums {
 public:
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<V>;

  // One block's access to the sums. The first block of a column reads zeros.
  struct Cursor {
    const T* from;
    T* to;
    int from_pitch;

    TORCH_EXT_INLINE V get(int step, int column) const {
      return load<V>(from + step * from_pitch + column * kLanes);
    }
    TORCH_EXT_INLINE void set(int step, int column, V sum) const {
      store(to + (step * kLanes + column) * kLanes, sum);
    }
  };

  explicit LaneSums(int steps) : sums_(steps * kLanes * kLanes) {}

  TORCH_EXT_INLINE Cursor cursor(unsigned column, bool is_first) const {
    alignas(kVectorBytes) static constexpr T kZeros[kLanes * kLanes] = {};
    T* own = sums_ + column % kLanes * kLanes;
    return is_first ? Cursor{kZeros, own, 0} : Cursor{own, own, kLanes * kLanes};
  }

  // Zeroes the padding lanes. They hold 0 * input, which is NaN where the input is infinite.
  void drop_padding(int steps, int real_lanes) {
    for (T* sum = sums_; sum < sums_ + steps * kLanes * kLanes; sum += kLanes) {
      store(sum, load_lanes<V>(sum, real_lanes));
    }
  }

  // Lane i is the whole sum of the tile's column i.
  TORCH_EXT_INLINE V totals(int step) const { return fold<1>(sums_ + step * kLanes * kLanes); }

 private:
  // Lanes with the bit kBit clear come from the first vector and the others from the second: from
  // the same lane, or from its partner across that bit.
  template <int kBit, bool kFromPartner>
  struct Merged {
    static constexpr int source(int lane) {
      return (kFromPartner ? lane ^ kBit : lane) + (lane & kBit ? kLanes : 0);
    }
  };

  // Packs every kBit-th vector into one, in which each has kBit lanes of partial sums.
  template <int kBit>
  static TORCH_EXT_INLINE V fold(const T* vectors) {
    if constexpr (kBit == kLanes) {
      return load<V>(vectors);
    } else {
      const V a = fold<2 * kBit>(vectors), b = fold<2 * kBit>(vectors + kBit * kLanes);
      return shuffle<Merged<kBit, false>>(a, b) + shuffle<Merged<kBit, true>>(a, b);
    }
  }

  Buffer<T> sums_;
};

// Where a block lies in its strip.
struct BlockPlace {
  int column, state;
};

// Calls visit(shape, place) for the blocks of the tile at `column`. The last vector of states goes
// first, and after_padding() follows it if it is not full.
template <typename Wide, typename T, typename Visit, typename AfterPadding>
TORCH_EXT_INLINE void each_block(const Chunk<T>& chunk, int column, Visit visit,
                                 AfterPadding after_padding) {
  constexpr int kLanes = Chunk<T>::kLanes;
  for (int end = chunk.states; end > 0;) {
    const bool has_padding = end > chunk.plan.states;
    const auto across_tile = [&](auto shape) TORCH_EXT_INLINE_LAMBDA {
      end -= shape.kVectors * kLanes;
      for (int i = 0; i < kLanes; i += shape.kColumns) {
        visit(shape, BlockPlace{column + i, end});
      }
    };
    if (chunk.plan.decay_per_state) {
      across_tile(typename BlockShapes<T>::PerState{});
    } else if (end >= Wide::kVectors * kLanes && !has_padding) {
      across_tile(Wide{});
    } else {
      across_tile(typename BlockShapes<T>::Narrow{});
    }
    if (has_padding) after_padding();
  }
}

// One value for each state of a block.
template <typename Shape, typename T>
struct Block {
  using V = Vector<T>;
  V at[Shape::kColumns][Shape::kVectors];

  template <typename Visit>
  static TORCH_EXT_INLINE void each(Visit visit) {
    TORCH_EXT_UNROLL
    for (int c = 0; c < Shape::kColumns; ++c) {
      TORCH_EXT_UNROLL
      for (int v = 0; v < Shape::kVectors; ++v) visit(c, v);
    }
  }

  // Both take an array of [column][state].
  TORCH_EXT_INLINE void read(const T* array, int states, BlockPlace place) {
    each([&](int c, int v) TORCH_EXT_INLINE_LAMBDA {
      at[c][v] = load<V>(array + (place.column + c) * states + place.state + v * kLanesOf<V>);
    });
  }
  TORCH_EXT_INLINE void write(T* array, int states, BlockPlace place) const {
    each([&](int c, int v) TORCH_EXT_INLINE_LAMBDA {
      store(array + (place.column + c) * states + place.state + v * kLanesOf<V>, at[c][v]);
    });
  }
};

// The pointers and sizes that a block needs from its chunk. They are copied so that they stay in
// registers: the compiler then knows that the loops' stores cannot change them.
template <typename Shape, typename T>
class BlockOperands {
 public:
  using V = Vector<T>;

  TORCH_EXT_INLINE BlockOperands(const Chunk<T>& chunk, BlockPlace place)
      : steps(chunk.steps),
        states(chunk.states),
        is_first(place.state + Shape::kVectors * kLanesOf<V> == states),
        input_(chunk.input + place.column),
        dt_or_decay_((Shape::kDecayPerState ? chunk.dt : chunk.decay) + place.column),
        B_(chunk.B + place.state),
        C_(chunk.C + place.state) {
    if constexpr (Shape::kDecayPerState) {
      rate.read(chunk.A, states, place);
      rate.each([&](int c, int v)
                    TORCH_EXT_INLINE_LAMBDA { rate.at[c][v] = selective::rate_of(rate.at[c][v]); });
    }
  }

  const int64_t steps, states;
  const bool is_first;   // Whether this is the first block visited for its columns.
  Block<Shape, T> rate;  // This and dt() are valid only with a decay per state.

  static TORCH_EXT_INLINE V of_column(const T* array, int64_t step, int c) {
    return splat<V>(array[step * Chunk<T>::kPitch + c]);
  }
  TORCH_EXT_INLINE int64_t state_index(int64_t step, int v) const {
    return step * states + v * kLanesOf<V>;
  }

  TORCH_EXT_INLINE V input(int64_t step, int c) const { return of_column(input_, step, c); }
  TORCH_EXT_INLINE V dt(int64_t step, int c) const { return of_column(dt_or_decay_, step, c); }
  TORCH_EXT_INLINE V B(int64_t step, int v) const { return load<V>(B_ + state_index(step, v)); }
  TORCH_EXT_INLINE V C(int64_t step, int v) const { return load<V>(C_ + state_index(step, v)); }

  TORCH_EXT_INLINE V decay(int64_t step, int c, int v) const {
    if constexpr (Shape::kDecayPerState) return selective::decay(dt(step, c), rate.at[c][v]);
    return of_column(dt_or_decay_, step, c);
  }

 private:
  const T *input_, *dt_or_decay_, *B_, *C_;
};

// Takes a block's states through the chunk, from one array of [column][state] to another or the
// same. With kOutputs, adds h * C to `outputs`.
template <bool kOutputs, typename Shape, typename T>
__attribute__((noinline)) void advance(const Chunk<T>& chunk, BlockPlace place, const T* from,
                                       T* to, const LaneSums<T>* outputs = nullptr) {
  using V = Vector<T>;
  const BlockOperands<Shape, T> in(chunk, place);
  const auto sums =
      kOutputs ? outputs->cursor(place.column, in.is_first) : typename LaneSums<T>::Cursor{};
  Block<Shape, T> h;
  h.read(from, in.states, place);
  for (int64_t step = 0; step < in.steps; ++step) {
    V y[Shape::kColumns];
    h.each([&](int c, int v) TORCH_EXT_INLINE_LAMBDA {
      V& state = h.at[c][v];
      state = selective::next_state(state, in.decay(step, c, v), in.input(step, c), in.B(step, v));
      if constexpr (kOutputs) {
        y[c] = multiply_add(state, in.C(step, v), v == 0 ? sums.get(step, c) : y[c]);
      }
    });
    if constexpr (kOutputs) {
      TORCH_EXT_UNROLL
      for (int c = 0; c < Shape::kColumns; ++c) sums.set(step, c, y[c]);
    }
  }
  h.write(to, in.states, place);
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
