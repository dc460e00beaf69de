#include "cpu/kernels/selective_scan/blocks.h"
#include "cpu/parallel.h"
#include "cpu/subnormals.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

// One thread's share of the forward pass.
template <typename T>
class Forward {
 public:
  Forward(const SelectiveScanPlan& plan, int most_columns)
      : plan_(plan), chunk_(plan, most_columns, kForwardSteps) {}

  void scan(const Strip& strip) {
    chunk_.begin_strip(strip);
    each_run(plan_, strip.row, [&](const Run& run) { scan(run); });
  }

 private:
  using V = Vector<T>;
  static constexpr int kLanes = Chunk<T>::kLanes, kPitch = Chunk<T>::kPitch;

  // Where it can, this reads `initial` and writes `final` in place, which is all of a decode step.
  void scan(const Run& run) {
    const bool has_final = run.gives_final && plan_.final.data;
    T* const final = has_final ? chunk_.states_in_place(plan_.final, run.segment) : nullptr;
    T* const next = final ? final : spare_states_;
    const T* states =
        chunk_.read_states(next, run.takes_initial ? plan_.initial : Operand{}, run.segment);
    for (int64_t first = run.begin; first < run.end; first += kForwardSteps) {
      chunk_.read(first, run.end, true);
      for (int column = 0; column < chunk_.columns; column += kLanes) {
        scan_tile(column, states, next);
      }
      chunk_.write_columns(plan_.y, chunk_.x, first);
      states = next;
    }
    if (has_final && states != final) chunk_.write_states(plan_.final, states, run.segment);
  }

  // Leaves y in the place of x.
  void scan_tile(int column, const T* from, T* to) {
    each_block<typename BlockShapes<T>::Forward>(
        chunk_, column,
        [&](auto shape, BlockPlace place) {
          advance<true, decltype(shape)>(chunk_, place, from, to, &sums_);
        },
        [&] { sums_.drop_padding(chunk_.steps, plan_.states % kLanes); });
    for (int step = 0; step < chunk_.steps; ++step) {
      T* const x = chunk_.x + step * kPitch + column;
      const V y = sums_.totals(step);
      store(x, plan_.D.data ? multiply_add(load<V>(chunk_.D + column), load<V>(x), y) : y);
    }
  }

  const SelectiveScanPlan& plan_;
  Chunk<T> chunk_;
  LaneSums<T> sums_{chunk_.most_steps};
  Buffer<T> spare_states_{chunk_.most_states};
};

template <typename T>
void scan_strips(const SelectiveScanPlan& plan) {
  const int64_t updates = plan.batch * plan.length * plan.heads * plan.width * plan.states;
  int threads = threads_for(updates, thread_grain(plan.decay_per_state));
  // Wide strips share the staging of B and C, and narrow ones divide evenly among threads.
  Strips strips(plan, kStripColumns);
  for (int columns = kStripColumns / 2; columns >= 16; columns /= 2) {
    if (strips.count() % threads == 0 || strips.count() >= 4 * threads) break;
    strips = Strips(plan, columns);
  }
  const int64_t count = strips.count();
  threads = std::min<int64_t>(threads, count);
  run_on_threads(threads, [&](int thread) {
    const FlushingSubnormals flushing;
    Forward<T> forward(plan, strips.most_columns());
    for (int64_t i = count * thread / threads; i < count * (thread + 1) / threads; ++i) {
      forward.scan(strips[i]);
    }
  });
}

}  // namespace

void selective_scan(const SelectiveScanPlan& plan) {
  plan.state_dtype == DType::Float32 ? scan_strips<float>(plan) : scan_strips<double>(plan);
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
