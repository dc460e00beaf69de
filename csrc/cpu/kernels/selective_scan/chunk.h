// The operands of one strip over one chunk of steps, as contiguous arrays of the state's type T.
// Columns and states are padded to whole vectors with zeros.
#pragma once

#include <cstring>
#include <memory>

#include "cpu/kernels/selective_scan/strip.h"
#include "cpu/kernels/selective_scan/tuning.h"
#include "cpu/kernels/staging.h"
#include "math/selective_scan.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// An uninitialised array, aligned for vectors. A small one, as in a single decoding step, is stored
// inline instead of on the heap.
template <typename T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : bytes_(count * sizeof(T)) {
    if (bytes_ > sizeof(small_)) large_.reset(new char[bytes_ + kVectorBytes]);
    char* const start = large_ ? large_.get() : small_;
    data_ = reinterpret_cast<T*>(start + -reinterpret_cast<uintptr_t>(start) % kVectorBytes);
  }
  Buffer(const Buffer&) = delete;

  operator T*() const { return data_; }
  void clear() { std::memset(data_, 0, bytes_); }

 private:
  size_t bytes_;
  T* data_;
  std::unique_ptr<char[]> large_;
  alignas(kVectorBytes) char small_[(kStripColumns + 16) * sizeof(T)];
};

template <typename T>
class Chunk {
 public:
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<V>;
  static constexpr DType kDType = sizeof(T) == 4 ? DType::Float32 : DType::Float64;
  // The stride between steps in an array of columns. A power of two would cause cache conflicts.
  static constexpr int kPitch = kStripColumns + 16;

  static constexpr int padded(int count) { return divide_up(count, kLanes) * kLanes; }

  Chunk(const SelectiveScanPlan& plan, int most_columns, int chunk_steps)
      : plan(plan),
        states(padded(plan.states)),
        most_steps(std::min<int64_t>(plan.length, chunk_steps)),
        most_states(padded(most_columns) * states),
        staged_A_(plan.decay_per_state ? most_states : kPitch) {}

  const SelectiveScanPlan& plan;
  const int states, most_steps, most_states;

  Strip strip;
  int columns = 0, steps = 0;

  // [step][kPitch]. `decay` is filled only where a head's states share it.
  Buffer<T> x{most_steps * kPitch}, dt{most_steps * kPitch};
  Buffer<T> input{most_steps * kPitch}, decay{most_steps * kPitch};
  Buffer<T> B{most_steps * states}, C{most_steps * states};  // [step][state]
  Buffer<T> D{kPitch};                                       // [column]
  const T* A = nullptr;                                      // [column] or [column][state]

  void begin_strip(const Strip& next) {
    strip = next;
    columns = padded(strip.columns());
    if (is_padded()) {
      for (Buffer<T>* buffer : {&x, &dt, &B, &C, &D, &staged_A_}) buffer->clear();
    }
    if (plan.D.data) read_columns(D, plan.D, 0, 1);
    if (plan.decay_per_state) {
      A = read_states(staged_A_, plan.A, 0);
    } else {
      read_columns(staged_A_, plan.A, 0, 1);
      A = staged_A_;
    }
  }

  // Loads the steps from `first` up to `end`, or as many of them as a chunk holds.
  void read(int64_t first, int64_t end, bool with_C) {
    steps = std::min<int64_t>(end - first, most_steps);
    read_columns(x, plan.x, first, steps);
    read_columns(dt, plan.dt, first, steps);
    read_group(B, plan.B, first);
    if (with_C) read_group(C, plan.C, first);
    for (int step = 0; step < steps; ++step) {
      for (int column = 0; column < columns; column += kLanes) {
        const int at = step * kPitch + column;
        const V interval = load<V>(dt + at);
        store(input + at, interval * load<V>(x + at));
        if (plan.decay_per_state) continue;
        store(decay + at, selective::decay(interval, selective::rate_of(load<V>(A + column))));
      }
    }
  }

  bool is_padded() const { return columns != strip.columns() || states != plan.states; }

  // ---- Between an operand and an array of [step][kPitch] ----

  void read_columns(T* to, const Operand& from, int64_t first, int count) const {
    strip.each_stretch(from, first, [&](void* data, int column, int width) {
      copy_matrix({to + column, kDType, kPitch, 1},
                  {data, from.dtype, from.step, strip.stride(from)}, count, width);
    });
  }

  // To a contiguous operand.
  void write_columns(const Operand& to, T* from, int64_t first) const {
    copy_matrix({strip.start(to, first), to.dtype, to.step, 1}, {from, kDType, kPitch, 1}, steps,
                strip.columns());
  }

  // ---- Between an operand and an array of [column][state] ----

  // The operand's own memory if that is such an array already, and otherwise null.
  T* states_in_place(const Operand& operand, int64_t segment) const {
    const bool fits = operand.data && operand.dtype == kDType && !is_padded() &&
                      operand.state == 1 && strip.has_one_stride(operand) &&
                      strip.stride(operand) == states;
    return fits ? static_cast<T*>(strip.start(operand, segment)) : nullptr;
  }

  // Returns where the states are, which is `spare` if they had to be copied. An absent operand
  // gives zeros.
  const T* read_states(T* spare, const Operand& from, int64_t segment) const {
    if (const T* own = states_in_place(from, segment)) return own;
    if (!from.data || is_padded()) std::memset(spare, 0, columns * states * sizeof(T));
    if (!from.data) return spare;
    strip.each_stretch(from, segment, [&](void* data, int column, int width) {
      copy_matrix({spare + column * states, kDType, states, 1},
                  {data, from.dtype, strip.stride(from), from.state}, width, plan.states);
    });
    return spare;
  }

  // To a contiguous operand.
  void write_states(const Operand& to, const T* from, int64_t segment) const {
    copy_matrix({strip.start(to, segment), to.dtype, plan.states, 1},
                {const_cast<T*>(from), kDType, states, 1}, strip.columns(), plan.states);
  }

 private:
  void read_group(T* to, const Operand& from, int64_t first) const {
    copy_matrix({to, kDType, states, 1},
                {strip.start_of_group(from, first), from.dtype, from.step, from.state}, steps,
                plan.states);
  }

  Buffer<T> staged_A_;
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
