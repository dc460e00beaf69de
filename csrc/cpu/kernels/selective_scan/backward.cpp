// The backward pass goes through each run twice: forwards, keeping the states at the start of each
// chunk as checkpoints, and then backwards, recomputing a chunk's states from its checkpoint.
#include <optional>

#include "cpu/kernels/selective_scan/blocks.h"
#include "cpu/parallel.h"
#include "cpu/subnormals.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

template <typename T>
void add_to(T* __restrict to, const T* __restrict from, int count) {
  for (int i = 0; i < count; ++i) to[i] += from[i];
}

template <typename T>
T sum_of(const T* values, int count) {
  using V = Vector<T>;
  V lanes{};
  int i = 0;
  for (; i + kLanesOf<V> <= count; i += kLanesOf<V>) lanes += load<V>(values + i);
  T sum = 0;
  for (int lane = 0; i > 0 && lane < kLanesOf<V>; ++lane) sum += lanes[lane];
  for (; i < count; ++i) sum += values[i];
  return sum;
}

// Some heads' share of grad_B and grad_C, each as [step][padded state].
template <typename T>
struct GroupSums {
  T *B, *C;
};

// One thread's share of the backward pass.
template <typename T>
class Backward {
 public:
  Backward(const SelectiveScanBackwardPlan& plan, int most_columns)
      : plan_(plan), chunk_(plan.forward, most_columns, kBackwardSteps) {}

  void scan(const Strip& strip, GroupSums<T> sums) {
    chunk_.begin_strip(strip);
    for (Buffer<T>* buffer : {&grad_y_, &grad_A_, &grad_D_}) buffer->clear();
    each_run(plan_.forward, strip.row, [&](const Run& run) { scan(run, sums); });

    const int states = plan_.forward.decay_per_state ? plan_.forward.states : 1;
    const int pitch = plan_.forward.decay_per_state ? chunk_.states : 1;
    T* const grad_A = static_cast<T*>(strip.start(plan_.grad_A, 0));
    for (int column = 0; column < strip.columns(); ++column) {
      add_to<T>(grad_A + column / strip.width * states, grad_A_ + column * pitch, states);
    }
    if (plan_.grad_D.data) {
      add_to<T>(static_cast<T*>(strip.start(plan_.grad_D, 0)), grad_D_, strip.columns());
    }
  }

 private:
  using V = Vector<T>;
  using Shapes = BlockShapes<T>;
  static constexpr int kLanes = Chunk<T>::kLanes, kPitch = Chunk<T>::kPitch;

  void scan(const Run& run, GroupSums<T> sums) {
    const Operand& initial = run.takes_initial ? plan_.forward.initial : Operand{};
    const T* const first_states = chunk_.read_states(checkpoints_, initial, run.segment);
    const auto checkpoint = [&](int64_t index) {
      return checkpoints_ + index * chunk_.most_states;
    };
    const auto states_at = [&](int64_t index) { return index ? checkpoint(index) : first_states; };

    const int64_t chunks = divide_up(run.end - run.begin, kBackwardSteps);
    for (int64_t index = 0; index + 1 < chunks; ++index) {
      const int64_t first = run.begin + index * kBackwardSteps;
      chunk_.read(first, run.end, false);
      for (int column = 0; column < chunk_.columns; column += kLanes) {
        const auto visit = [&](auto shape, BlockPlace place) {
          advance<false, decltype(shape)>(chunk_, place, states_at(index), checkpoint(index + 1));
        };
        each_block<typename Shapes::Forward>(chunk_, column, visit, [] {});
      }
    }

    const Operand& grad_final = run.gives_final ? plan_.grad_final : Operand{};
    const T* grad_h = chunk_.read_states(grad_h_, grad_final, run.segment);
    for (int64_t index = chunks - 1; index >= 0; --index) {
      const int64_t first = run.begin + index * kBackwardSteps;
      chunk_.read(first, run.end, true);
      if (plan_.grad_y.data) chunk_.read_columns(grad_y_, plan_.grad_y, first, chunk_.steps);
      const GroupSums<T> here{sums.B + first * chunk_.states, sums.C + first * chunk_.states};
      for (int column = 0; column < chunk_.columns; column += kLanes) {
        const auto visit = [&](auto shape, BlockPlace place) {
          retreat<decltype(shape)>(place, states_at(index), grad_h, here);
        };
        each_block<typename Shapes::Backward>(chunk_, column, visit, [] {});
        finish_tile(column);
      }
      chunk_.write_columns(plan_.grad_x, chunk_.x, first);
      write_grad_dt(first);
      grad_h = grad_h_;
    }

    if (!run.takes_initial || !plan_.grad_initial.data) return;
    T* const grad_initial = static_cast<T*>(chunk_.strip.start(plan_.grad_initial, run.segment));
    const int states = plan_.forward.states;
    for (int column = 0; column < chunk_.strip.columns(); ++column) {
      add_to(grad_initial + column * states, grad_h + column * chunk_.states, states);
    }
  }

  // Takes a block's gradient of the states back through the chunk, from `later` to grad_h_.
  template <typename Shape>
  __attribute__((noinline)) void retreat(BlockPlace place, const T* checkpoint, const T* later,
                                         GroupSums<T> sums) {
    using States = Block<Shape, T>;
    const BlockOperands<Shape, T> in(chunk_, place);
    const T* const grad_y = grad_y_ + place.column;
    T *const grad_B = sums.B + place.state, *const grad_C = sums.C + place.state;
    V of_group[Shape::kVectors];
    const auto each_vector = [](auto visit) TORCH_EXT_INLINE_LAMBDA {
      TORCH_EXT_UNROLL
      for (int v = 0; v < Shape::kVectors; ++v) visit(v);
    };

    States h, before[kBackwardSteps], decays[Shape::kDecayPerState ? kBackwardSteps : 1];
    h.read(checkpoint, in.states, place);
    for (int64_t step = 0; step < in.steps; ++step) {
      each_vector([&](int v) { of_group[v] = load<V>(grad_C + in.state_index(step, v)); });
      h.each([&](int c, int v) TORCH_EXT_INLINE_LAMBDA {
        V& state = h.at[c][v];
        const V decay = in.decay(step, c, v);
        if constexpr (Shape::kDecayPerState) decays[step].at[c][v] = decay;
        before[step].at[c][v] = state;
        state = selective::next_state(state, decay, in.input(step, c), in.B(step, v));
        of_group[v] = multiply_add(state, in.of_column(grad_y, step, c), of_group[v]);
      });
      each_vector([&](int v) { store(grad_C + in.state_index(step, v), of_group[v]); });
    }

    const auto input_sums = grad_input_.cursor(place.column, in.is_first);
    const auto exponent_sums = grad_exponent_.cursor(place.column, in.is_first);
    States grad_h, grad_A{};
    grad_h.read(later, in.states, place);
    for (int64_t step = in.steps - 1; step >= 0; --step) {
      each_vector([&](int v) { of_group[v] = load<V>(grad_B + in.state_index(step, v)); });
      TORCH_EXT_UNROLL
      for (int c = 0; c < Shape::kColumns; ++c) {
        V grad_input = input_sums.get(step, c), grad_exponent = exponent_sums.get(step, c);
        each_vector([&](int v) TORCH_EXT_INLINE_LAMBDA {
          V& grad = grad_h.at[c][v];
          const V decay = Shape::kDecayPerState ? decays[step].at[c][v] : in.decay(step, c, v);
          selective::step_back(grad, in.of_column(grad_y, step, c), decay, in.input(step, c),
                               in.B(step, v), in.C(step, v), of_group[v], grad_input);
          if constexpr (Shape::kDecayPerState) {
            const V term = grad * before[step].at[c][v];
            grad_exponent = multiply_add(term, in.rate.at[c][v], grad_exponent);
            grad_A.at[c][v] = multiply_add(term, in.dt(step, c), grad_A.at[c][v]);
          } else {
            grad_exponent = multiply_add(grad, before[step].at[c][v], grad_exponent);
          }
        });
        input_sums.set(step, c, grad_input);
        exponent_sums.set(step, c, grad_exponent);
      }
      each_vector([&](int v) { store(grad_B + in.state_index(step, v), of_group[v]); });
    }
    grad_h.write(grad_h_, in.states, place);

    if constexpr (Shape::kDecayPerState) {
      States total;
      total.read(grad_A_, in.states, place);
      total.each([&](int c, int v) TORCH_EXT_INLINE_LAMBDA { total.at[c][v] += grad_A.at[c][v]; });
      total.write(grad_A_, in.states, place);
    }
  }

  // Leaves the gradient of x in its place, and in that of dt each column's share of its gradient.
  void finish_tile(int column) {
    const bool per_state = plan_.forward.decay_per_state;
    const V A = per_state ? selective::filled<V>(selective::kLn2) : load<V>(chunk_.A + column);
    const V D = plan_.forward.D.data ? load<V>(chunk_.D + column) : V{};
    V grad_A{}, grad_D{};
    for (int step = 0; step < chunk_.steps; ++step) {
      const int at = step * kPitch + column;
      const V x = load<V>(chunk_.x + at), dt = load<V>(chunk_.dt + at);
      const V grad_y = load<V>(grad_y_ + at);
      const V grad_input = grad_input_.totals(step), grad_exponent = grad_exponent_.totals(step);
      store(chunk_.x + at, multiply_add(D, grad_y, grad_input * dt));
      store(chunk_.dt + at, multiply_add(A, grad_exponent, grad_input * x));
      grad_A = multiply_add(grad_exponent, dt, grad_A);
      grad_D = multiply_add(grad_y, x, grad_D);
    }
    if (!per_state) store(grad_A_ + column, load<V>(grad_A_ + column) + grad_A);
    store(grad_D_ + column, load<V>(grad_D_ + column) + grad_D);
  }

  void write_grad_dt(int64_t first) {
    if (plan_.forward.width == 1) return chunk_.write_columns(plan_.grad_dt, chunk_.dt, first);
    const Strip& strip = chunk_.strip;
    for (int step = 0; step < chunk_.steps; ++step) {
      T* const to = static_cast<T*>(strip.start(plan_.grad_dt, first + step));
      for (int head = 0; head < strip.heads; ++head) {
        const T sum = sum_of<T>(chunk_.dt + step * kPitch + head * strip.width, strip.width);
        to[head] = strip.first_of_width == 0 ? sum : to[head] + sum;
      }
    }
  }

  const SelectiveScanBackwardPlan& plan_;
  Chunk<T> chunk_;
  Buffer<T> checkpoints_{(plan_.forward.length / kBackwardSteps + 1) * chunk_.most_states};
  Buffer<T> grad_y_{chunk_.most_steps * kPitch}, grad_h_{chunk_.most_states};
  // Of each column, summed over time.
  Buffer<T> grad_A_{plan_.forward.decay_per_state ? chunk_.most_states : kPitch}, grad_D_{kPitch};
  // The exponent is dt * A. With a decay per state, each state's term is weighted by its rate.
  LaneSums<T> grad_input_{chunk_.most_steps}, grad_exponent_{chunk_.most_steps};
};

// A task is a strip of whole heads, or all the strips of one wide head, so that only grad_B and
// grad_C are shared between tasks. Tasks run in waves, after each of which their shares of those
// two are added in the order of the tasks: the same order for any number of threads.
template <typename T>
void scan_strips(const SelectiveScanBackwardPlan& plan) {
  const SelectiveScanPlan& forward = plan.forward;
  const Strips strips(forward, backward_strip_columns(forward.states));
  const int64_t tasks = strips.count() / strips.per_head(), length = forward.length;
  const int64_t updates = forward.batch * length * forward.heads * forward.width * forward.states;
  const int threads =
      std::min<int64_t>(tasks, threads_for(3 * updates, thread_grain(forward.decay_per_state)));

  const int states = Chunk<T>::padded(forward.states);
  const int64_t share = length * states, wave_bytes = threads * 2 * share * sizeof(T);
  const int64_t wave = std::min(tasks, threads * (1 + kPartialSumBytes / (wave_bytes + 1)));
  const Buffer<T> shares(wave * 2 * share);
  const auto sums_of = [&](int64_t task) {
    T* const both = shares + task % wave * 2 * share;
    return GroupSums<T>{both, both + share};
  };

  const auto workers = std::make_unique<std::optional<Backward<T>>[]>(threads);
  for (int64_t begin = 0; begin < tasks; begin += wave) {
    const int64_t end = std::min(tasks, begin + wave);
    run_on_threads(threads, [&](int thread) {
      const FlushingSubnormals flushing;
      if (!workers[thread]) workers[thread].emplace(plan, strips.most_columns());
      for (int64_t task = begin + thread; task < end; task += threads) {
        std::memset(sums_of(task).B, 0, 2 * share * sizeof(T));
        for (int64_t part = 0; part < strips.per_head(); ++part) {
          workers[thread]->scan(strips[task * strips.per_head() + part], sums_of(task));
        }
      }
    });
    run_on_threads(threads, [&](int thread) {
      const FlushingSubnormals flushing;
      const int64_t first = length * thread / threads, last = length * (thread + 1) / threads;
      for (int64_t task = begin; task < end; ++task) {
        const Strip strip = strips[task * strips.per_head()];
        const GroupSums<T> sums = sums_of(task);
        for (int64_t step = first; step < last; ++step) {
          add_to(static_cast<T*>(strip.start_of_group(plan.grad_B, step)), sums.B + step * states,
                 forward.states);
          add_to(static_cast<T*>(strip.start_of_group(plan.grad_C, step)), sums.C + step * states,
                 forward.states);
        }
      }
    });
  }
}

}  // namespace

void selective_scan_backward(const SelectiveScanBackwardPlan& plan) {
  plan.forward.state_dtype == DType::Float32 ? scan_strips<float>(plan) : scan_strips<double>(plan);
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
