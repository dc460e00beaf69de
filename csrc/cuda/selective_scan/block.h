// What a block of the selective scan's kernels holds. A column is one element of x, followed
// through time, with its states. A block takes adjacent columns of one batch row and one group of
// heads, which share B and C. The threads that share a column's states are its team, and each holds
// four states in registers. The operands pass through shared memory, a chunk of time steps at a
// time.
//
// A sum over a column's states is taken within each thread and then over the team, in order. Only
// the state size decides that order, so the bits do not depend on how time or the batch is cut.
#pragma once

#include "cuda/element.h"
#include "math/selective_scan.h"
#include "plan/selective_scan.h"

namespace torch_ext::gpu::selective_scan {

using Operand = SelectiveScanPlan::Operand;

constexpr int kThreadStates = 4;
template <typename T>
using States = Pack<T, kThreadStates>;

template <typename T>
TORCH_EXT_HOST_DEVICE constexpr T least(T a, T b) {
  return a < b ? a : b;
}

// How columns are divided among blocks. All fields but the counts of blocks are powers of two.
struct Geometry {
  explicit Geometry(const SelectiveScanPlan& plan) {
    while (team * kThreadStates < plan.states) team *= 2;
    // Large teams share B and C among few columns, so they get the largest block that fits.
    threads = team > 8 && plan.state_dtype == DType::Float32 ? 256 : 128;
    columns = threads / team;
    states = team * kThreadStates;
    group_blocks = (plan.heads / plan.groups * plan.width + columns - 1) / columns;
    blocks = plan.batch * plan.groups * group_blocks;
  }

  int team = 1, threads, columns;
  int states;  // Per column, padded to fill the team.
  int64_t group_blocks, blocks;
};

// The segments of time. Whatever the offsets hold, these lie within the length.
class Segments {
 public:
  TORCH_EXT_DEVICE explicit Segments(const SelectiveScanPlan& plan) : plan_(plan) {}

  // Where a segment begins, and so where the one before it ends.
  TORCH_EXT_DEVICE int64_t begin(int64_t segment) const {
    if (!plan_.offsets) return segment * plan_.length;
    const int64_t offset = plan_.offsets[segment];
    return offset < 0 ? 0 : least(offset, plan_.length);
  }

  // The last segment that begins at or before `step`.
  TORCH_EXT_DEVICE int64_t at(int64_t step) const {
    int64_t low = 0, high = plan_.segments - 1;
    while (low < high) {
      const int64_t middle = (low + high + 1) / 2;
      begin(middle) <= step ? low = middle : high = middle - 1;
    }
    return low;
  }

  // Asserts that the offsets are valid. The block's threads share the work.
  TORCH_EXT_DEVICE void assert_valid() const {
    if (!plan_.offsets) return;
    for (int64_t i = thread_index(); i <= plan_.segments; i += thread_count()) {
      const int64_t offset = plan_.offsets[i];
      TORCH_EXT_KERNEL_ASSERT(
          (i == 0 ? offset == 0 : offset >= plan_.offsets[i - 1]) &&
              (i < plan_.segments || offset == plan_.length),
          "selective_scan: offsets must run from 0 to the length, and must not decrease");
    }
  }

 private:
  const SelectiveScanPlan& plan_;
};

// The steps range(begin, end, stride), counted from step `chunk`, where their chunk starts.
struct Steps {
  int64_t chunk;
  int begin, end, stride;
};

// One of a block's columns. The last block of a group may have some that do not exist, which read
// as zeros.
struct Column {
  int index;  // In the block.
  bool exists;
  int64_t row, head, of_width;

  TORCH_EXT_DEVICE void* address(const Operand& operand, int64_t step, int state = 0) const {
    const int64_t offset = row * operand.row + step * operand.step + head * operand.head +
                           of_width * operand.width + state * operand.state;
    return static_cast<char*>(operand.data) + offset * size_of(operand.dtype);
  }

  template <typename T>
  TORCH_EXT_DEVICE T read(const Operand& operand, int64_t step, int state = 0) const {
    return exists && operand.data ? read_element<T>(address(operand, step, state), operand.dtype)
                                  : 0;
  }

  // Reads each of the steps into to[step * pitch]. The dtype is chosen outside the loop, so that
  // several loads are under way at once.
  template <typename T>
  TORCH_EXT_DEVICE void copy(T* to, int pitch, const Operand& from, Steps steps,
                             int state = 0) const {
    const auto as = [&](auto type) {
      using Element = typename decltype(type)::type;
      constexpr int kAtOnce = 4;
      const bool is_real = exists && from.data;
      const auto* chunk =
          static_cast<const Element*>(is_real ? address(from, steps.chunk, state) : nullptr);
      TORCH_EXT_NOT_UNROLLED
      for (int first = steps.begin; first < steps.end; first += kAtOnce * steps.stride) {
        Element loaded[kAtOnce] = {};
        TORCH_EXT_UNROLLED
        for (int i = 0, step = first; i < kAtOnce; ++i, step += steps.stride) {
          if (is_real && step < steps.end) loaded[i] = chunk[step * from.step];
        }
        TORCH_EXT_UNROLLED
        for (int i = 0, step = first; i < kAtOnce; ++i, step += steps.stride) {
          if (step < steps.end) to[step * pitch] = from_stored<T>(loaded[i]);
        }
      }
    };
    if (from.dtype == DType::BFloat16) return as(Tag<BFloat16>{});
    if (from.dtype == DType::Float16) return as(Tag<Float16>{});
    // With a float32 state, no operand is float64.
    if (sizeof(T) == 4 || from.dtype == DType::Float32) return as(Tag<float>{});
    as(Tag<T>{});
  }
};

// A thread has two roles. It computes some states of the column `own`. It also copies every team-th
// step of the column `moved` between global and shared memory; adjacent threads copy adjacent
// columns, so that their accesses coalesce.
template <typename T, bool kDecayPerState>
class Block {
 public:
  TORCH_EXT_DEVICE Block(const SelectiveScanPlan& plan, const Geometry& geometry, int64_t block,
                         int chunk_steps)
      : plan(plan), geometry(geometry), number(block) {
    const int thread = thread_index();
    group_ = block / geometry.group_blocks % plan.groups;
    own = column(thread / geometry.team);
    moved = column(thread % geometry.columns);
    member = thread % geometry.team;
    first_moved_step = thread / geometry.columns;
    real_states = plan.states - member * kThreadStates;

    free_ = reinterpret_cast<T*>(shared_memory());
    B = take(chunk_steps * geometry.states);
    C = take(chunk_steps * geometry.states);
    x = take(chunk_steps * geometry.columns);
    dt = take(chunk_steps * geometry.columns);
    resets = take((chunk_steps + 3) / 4 * 4);

    rate = read_states(plan.A, 0);
    TORCH_EXT_UNROLLED
    for (T& A : rate.item) A = selective::rate_of(A);
  }

  // The total size of the shared-memory arrays that the constructor allocates.
  static int shared_elements(const Geometry& geometry, int chunk_steps) {
    return chunk_steps * 2 * (geometry.states + geometry.columns) + (chunk_steps + 3) / 4 * 4;
  }

  // Allocates the next `count` elements of shared memory.
  TORCH_EXT_DEVICE T* take(int count) { return (free_ += count) - count; }

  const SelectiveScanPlan& plan;
  const Geometry& geometry;
  const int64_t number;
  Column own, moved;
  int member;  // The thread's index in its team.
  int first_moved_step;
  int real_states;  // The thread's state k is padding unless k < real_states.
  States<T> rate;   // A, in the units that selective::decay takes.

  T *B, *C;   // [step][state]
  T *x, *dt;  // [step][column]
  T* resets;  // [step]: 0 or 1.

  // Fills those arrays with `steps` steps from `first`. The caller puts a barrier on each side.
  TORCH_EXT_DEVICE void stage(int64_t first, int steps) const {
    stage_columns(x, plan.x, first, steps);
    stage_columns(dt, plan.dt, first, steps);
    const int across = least(geometry.states, geometry.threads), stride = geometry.threads / across;
    const int step = thread_index() / across;
    TORCH_EXT_NOT_UNROLLED
    for (int state = thread_index() % across; state < geometry.states; state += across) {
      const Column of_group{0, state < plan.states, own.row, group_, 0};
      const Steps share{first, step, steps, stride};
      of_group.copy(B + state, geometry.states, plan.B, share, state);
      of_group.copy(C + state, geometry.states, plan.C, share, state);
    }
    if (thread_index() < steps) {
      const auto* reset = static_cast<const uint8_t*>(plan.reset.data);
      const int64_t offset = own.row * plan.reset.row + (first + thread_index()) * plan.reset.step;
      resets[thread_index()] = reset && reset[offset];
    }
  }

  TORCH_EXT_DEVICE void stage_columns(T* to, const Operand& from, int64_t first, int steps) const {
    moved.copy(to + moved.index, geometry.columns, from,
               {first, first_moved_step, steps, geometry.team});
  }

  // The thread's part of a step of B or C.
  TORCH_EXT_DEVICE States<T> of_step(const T* array, int step) const {
    return reinterpret_cast<const States<T>*>(array + step * geometry.states)[member];
  }
  TORCH_EXT_DEVICE T of_own(const T* array, int step) const {
    return array[step * geometry.columns + own.index];
  }

  TORCH_EXT_DEVICE States<T> decays(int step) const {
    States<T> result;
    TORCH_EXT_UNROLLED
    for (int k = 0; k < kThreadStates; ++k) {
      const bool is_new = kDecayPerState || k == 0;
      result.item[k] = is_new ? selective::decay(of_own(dt, step), rate.item[k]) : result.item[0];
    }
    return result;
  }

  TORCH_EXT_DEVICE States<T> after_reset(const States<T>& h, int step) const {
    return resets[step] != 0 ? States<T>{} : h;
  }

  TORCH_EXT_DEVICE States<T> advanced(States<T> h, const States<T>& decay, int step) const {
    const T input = of_own(dt, step) * of_own(x, step);
    const States<T> b = of_step(B, step);
    TORCH_EXT_UNROLLED
    for (int k = 0; k < kThreadStates; ++k) {
      h.item[k] = selective::next_state(h.item[k], decay.item[k], input, b.item[k]);
    }
    return h;
  }

  // The thread's part of an operand that has the states' shape. An absent one gives zeros.
  TORCH_EXT_DEVICE States<T> read_states(const Operand& operand, int64_t segment) const {
    States<T> h;
    TORCH_EXT_UNROLLED
    for (int k = 0; k < kThreadStates; ++k) {
      h.item[k] = k < real_states ? own.read<T>(operand, segment, member * kThreadStates + k) : 0;
    }
    return h;
  }

  // Writes or adds the thread's states to a contiguous operand of type T, unless that is absent.
  TORCH_EXT_DEVICE void write_states(const Operand& operand, int64_t segment, const States<T>& h,
                                     bool adds) const {
    if (!operand.data || !own.exists) return;
    T* to = static_cast<T*>(own.address(operand, segment)) + member * kThreadStates;
    TORCH_EXT_UNROLLED
    for (int k = 0; k < kThreadStates; ++k) {
      if (k < real_states) to[k] = adds ? to[k] + h.item[k] : h.item[k];
    }
  }

  // The thread's entry in the index-th of several arrays that hold every thread's states.
  TORCH_EXT_DEVICE States<T>& entry(void* arrays, int64_t index = 0) const {
    const int64_t thread = (index * geometry.blocks + number) * geometry.threads + thread_index();
    return static_cast<States<T>*>(arrays)[thread];
  }

 private:
  TORCH_EXT_DEVICE Column column(int index) const {
    const int64_t group_heads = plan.heads / plan.groups;
    const int64_t in_group = number % geometry.group_blocks * geometry.columns + index;
    const int64_t head = in_group / plan.width;
    return {index, head < group_heads, number / geometry.group_blocks / plan.groups,
            group_ * group_heads + head, in_group - head * plan.width};
  }

  int64_t group_;
  T* free_;
};

// In shared memory, a term from each member of each column's team, for each step of a chunk.
template <typename T>
class TeamSums {
 public:
  template <typename Block>
  TORCH_EXT_DEVICE TeamSums(Block& block, int chunk_steps)
      : geometry_(block.geometry),
        pitch_(chunk_steps * geometry_.columns + 1),
        terms_(block.take(pitch_ * geometry_.team)),
        own_(terms_ + block.member * pitch_ + block.own.index) {}

  static int shared_elements(const Geometry& geometry, int chunk_steps) {
    return chunk_steps * geometry.threads + geometry.team;
  }

  TORCH_EXT_DEVICE void put(int step, T term) const { own_[step * geometry_.columns] = term; }

  // The sum of a column's terms. A barrier must come between put() and this.
  TORCH_EXT_DEVICE T total(int step, int column) const {
    const T* term = terms_ + step * geometry_.columns + column;
    T sum = *term;
    for (int member = 1; member < geometry_.team; ++member) sum += term[member * pitch_];
    return sum;
  }

 private:
  const Geometry& geometry_;
  int pitch_;  // Odd, so that a team's members write to different banks.
  T *terms_, *own_;
};

// Calls visit(Tag<T>, bool_constant<kDecayPerState>) for the plan's kernel.
template <typename Visit>
void with_variant(const SelectiveScanPlan& plan, Visit visit) {
  const auto with_type = [&](auto type) {
    plan.decay_per_state ? visit(type, std::true_type{}) : visit(type, std::false_type{});
  };
  plan.state_dtype == DType::Float32 ? with_type(Tag<float>{}) : with_type(Tag<double>{});
}

// The time steps that one launch covers, from `first` up to `last`. Both arrays hold every thread's
// states, in the layout that Block::entry reads.
struct Stretch {
  int64_t first, last;
  void* start = nullptr;        // The states before `first`, if a segment began earlier.
  void* checkpoints = nullptr;  // If not null, gets the states before every interval-th step.
  int interval = 0;             // A power of two that divides `first`.
};

// The forward pass. It writes y and final where the plan has them.
void launch_forward(const SelectiveScanPlan& plan, const Stretch& stretch, Queue& queue);

}  // namespace torch_ext::gpu::selective_scan
