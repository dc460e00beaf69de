// The backward pass takes time in windows, from the last to the first. The forward kernel leaves
// checkpoints of the states at the start of each window, and then, for one window at a time, at the
// start of each chunk. A thread recomputes a chunk's states into registers and goes back over them.
//
// Blocks never add to the same memory. Each writes its own terms of the sums that cross blocks, for
// one window, and another kernel adds those in order.
#include "cuda/grid.h"
#include "cuda/kernels.h"
#include "cuda/selective_scan/block.h"
#include "plan/layout.h"

namespace torch_ext::gpu {
namespace selective_scan {
namespace {

constexpr int kWindowSteps = 128;
template <typename T>
constexpr int kChunkSteps = 32 / sizeof(T);

struct Arguments {
  SelectiveScanBackwardPlan plan;
  Geometry geometry;
  Stretch window;
  // Arrays that Block::entry reads, which pass from window to window.
  void *grad_h, *grad_A;
  void* group_terms;  // [step][block][grad_B or grad_C][state]
  void* dt_terms;     // [step][block][column]
  int64_t first_block;
};

template <typename T, bool kDecayPerState>
class Backward {
 public:
  static constexpr int kSteps = kChunkSteps<T>;

  TORCH_EXT_DEVICE explicit Backward(const Arguments& arguments)
      : arguments_(arguments),
        geometry_(arguments.geometry),
        block_(arguments.plan.forward, geometry_, arguments.first_block + block_index(), kSteps),
        of_columns_(block_.take(2 * kThreadStates * geometry_.threads)),
        grad_y_(block_.take(kSteps * geometry_.columns)),
        grad_input_(block_, kSteps),
        grad_exponent_(block_, kSteps) {}

  static int shared_elements(const Geometry& geometry) {
    return Block<T, kDecayPerState>::shared_elements(geometry, kSteps) +
           2 * kThreadStates * geometry.threads + kSteps * geometry.columns +
           2 * TeamSums<T>::shared_elements(geometry, kSteps);
  }

  // An empty segment belongs to the window that it ends, or to the first.
  TORCH_EXT_DEVICE void run() {
    const SelectiveScanBackwardPlan& plan = arguments_.plan;
    const Stretch& window = arguments_.window;
    const Segments segments(plan.forward);
    for (int64_t segment = plan.forward.segments > 0 ? segments.at(window.last) : -1; segment >= 0;
         --segment) {
      const int64_t begin = segments.begin(segment), end = segments.begin(segment + 1);
      if (end <= window.first && window.first > 0) break;
      if (begin >= window.last && end > window.last) continue;
      grad_h_ = end > window.last ? block_.entry(arguments_.grad_h)
                                  : block_.read_states(plan.grad_final, segment);
      for (int64_t last = least(end, window.last); last > begin && last > window.first;) {
        const int64_t cell = (last - 1) / kSteps * kSteps, first = cell > begin ? cell : begin;
        retreat(first, last - first,
                first == begin ? block_.read_states(plan.forward.initial, segment)
                               : block_.entry(window.checkpoints, (first - window.first) / kSteps));
        last = first;
      }
      if (begin < window.first) {
        block_.entry(arguments_.grad_h) = grad_h_;
      } else {
        block_.write_states(plan.grad_initial, segment, grad_h_, /*adds=*/true);
      }
    }
    add_sums_over_time();
  }

 private:
  // Takes grad_h_ back through a chunk whose states start as h.
  TORCH_EXT_DEVICE void retreat(int64_t first, int steps, States<T> h) {
    barrier();
    block_.stage(first, steps);
    block_.stage_columns(grad_y_, arguments_.plan.grad_y, first, steps);
    barrier();

    States<T> before[kSteps];
    TORCH_EXT_UNROLLED
    for (int step = 0; step < kSteps; ++step) {
      if (step >= steps) break;
      before[step] = block_.after_reset(h, step);
      h = block_.advanced(before[step], block_.decays(step), step);
    }
    TORCH_EXT_UNROLLED
    for (int step = kSteps - 1; step >= 0; --step) {
      if (step >= steps) continue;
      step_back(step, before[step]);
      barrier();
      sum_over_columns(first + step);
      barrier();
    }
    finish_columns(first, steps);
  }

  TORCH_EXT_DEVICE void step_back(int step, const States<T>& before) {
    const T dt = block_.of_own(block_.dt, step), input = dt * block_.of_own(block_.x, step);
    const T grad_y = block_.of_own(grad_y_, step);
    const States<T> B = block_.of_step(block_.B, step), C = block_.of_step(block_.C, step);
    const States<T> decay = block_.decays(step), h = block_.advanced(before, decay, step);
    States<T> grad_B{}, grad_C;
    T grad_input = 0, grad_exponent = 0;
    TORCH_EXT_UNROLLED
    for (int k = 0; k < kThreadStates; ++k) {
      T& grad = grad_h_.item[k];
      grad_C.item[k] = h.item[k] * grad_y;
      selective::step_back(grad, grad_y, decay.item[k], input, B.item[k], C.item[k], grad_B.item[k],
                           grad_input);
      const T term = grad * before.item[k];
      grad_exponent = multiply_add(term, block_.rate.item[k], grad_exponent);
      grad_A_.item[k] = multiply_add(term, dt, grad_A_.item[k]);
    }
    grad_h_ = block_.after_reset(grad_h_, step);
    grad_input_.put(step, grad_input);
    grad_exponent_.put(step, grad_exponent);
    auto* terms =
        reinterpret_cast<States<T>*>(of_columns_ + block_.own.index * 2 * geometry_.states);
    terms[block_.member] = grad_B;
    terms[geometry_.team + block_.member] = grad_C;
  }

  TORCH_EXT_DEVICE int64_t step_of_block(int64_t step) const {
    return (step - arguments_.window.first) * geometry_.blocks + block_.number;
  }

  TORCH_EXT_DEVICE void sum_over_columns(int64_t step) const {
    const int count = 2 * geometry_.states;
    T* const to = static_cast<T*>(arguments_.group_terms) + step_of_block(step) * count;
    TORCH_EXT_NOT_UNROLLED
    for (int i = thread_index(); i < count; i += geometry_.threads) {
      T sum = 0;
      // A block has at least two columns.
      TORCH_EXT_NOT_UNROLLED
      for (int column = 0; column < geometry_.columns; column += 2) {
        sum += of_columns_[column * count + i] + of_columns_[(column + 1) * count + i];
      }
      to[i] = sum;
    }
  }

  TORCH_EXT_DEVICE void finish_columns(int64_t first, int steps) {
    const SelectiveScanBackwardPlan& plan = arguments_.plan;
    const Column& moved = block_.moved;
    const T D = moved.read<T>(plan.forward.D, 0);
    for (int step = block_.first_moved_step; moved.exists && step < steps; step += geometry_.team) {
      const int at = step * geometry_.columns + moved.index;
      const T x = block_.x[at], grad_y = grad_y_[at];
      const T grad_input = grad_input_.total(step, moved.index);
      write_element(moved.address(plan.grad_x, first + step), plan.grad_x.dtype,
                    multiply_add(D, grad_y, grad_input * block_.dt[at]));
      T* const dt_terms = static_cast<T*>(arguments_.dt_terms);
      dt_terms[step_of_block(first + step) * geometry_.columns + moved.index] =
          multiply_add(T(selective::kLn2), grad_exponent_.total(step, moved.index), grad_input * x);
      grad_D_ = multiply_add(grad_y, x, grad_D_);
    }
  }

  TORCH_EXT_DEVICE void add_sums_over_time() {
    if constexpr (kDecayPerState) {
      States<T>& total = block_.entry(arguments_.grad_A);
      TORCH_EXT_UNROLLED
      for (int k = 0; k < kThreadStates; ++k) total.item[k] += grad_A_.item[k];
    }
    barrier();
    of_columns_[thread_index()] = grad_D_;
    grad_exponent_.put(0, grad_A_.item[0] + grad_A_.item[1] + grad_A_.item[2] + grad_A_.item[3]);
    barrier();
    const Column& moved = block_.moved;
    if (block_.first_moved_step != 0 || !moved.exists) return;
    if constexpr (!kDecayPerState) {
      // The column's sum takes the place of its first state.
      T* const columns = &block_.entry(arguments_.grad_A).item[0] - thread_index() * kThreadStates;
      columns[moved.index * geometry_.states] += grad_exponent_.total(0, moved.index);
    }
    if (!arguments_.plan.grad_D.data) return;
    T sum = 0;
    for (int i = moved.index; i < geometry_.threads; i += geometry_.columns) sum += of_columns_[i];
    element_at<T>(moved.address(arguments_.plan.grad_D, 0)) += sum;
  }

  const Arguments& arguments_;
  const Geometry& geometry_;
  Block<T, kDecayPerState> block_;
  T* const of_columns_;  // One step's [column][grad_B or grad_C][state].
  T* const grad_y_;      // [step][column]
  // The exponent is dt * A. Each state's term of its gradient is weighted by that state's rate.
  const TeamSums<T> grad_input_, grad_exponent_;
  States<T> grad_h_{}, grad_A_{};
  T grad_D_ = 0;  // Of the steps that this thread moves.
};

template <typename T, bool kDecayPerState>
TORCH_EXT_KERNEL(kMaxThreads, sizeof(T) == 4 ? 2 : 1)
void selective_scan_backward(const Arguments arguments) {
  Backward<T, kDecayPerState>(arguments).run();
}

// Each element of `to` becomes the sum, in order, of `count` terms that are `stride` apart.
template <typename T>
struct Sums {
  T* to;
  const T* from;
  int64_t count, stride;
  Layout<2> elements;  // Of those two.
  int64_t first_block;
};

template <typename T>
TORCH_EXT_KERNEL(kMaxThreads, 1)
void selective_scan_sums(const Sums<T> sums) {
  const int64_t index = (sums.first_block + block_index()) * kMaxThreads + thread_index();
  if (index >= sums.elements.count()) return;
  int64_t offset[2];
  sums.elements.locate(index, 0, offset);
  T sum = 0;
  for (int64_t i = 0; i < sums.count; ++i) sum += sums.from[offset[1] + i * sums.stride];
  sums.to[offset[0]] = sum;
}

template <typename T>
void launch_sums(const Operand& to, int64_t first_step, const void* from, int64_t count,
                 int64_t stride, std::initializer_list<Layout<2>::Dim> dims, Queue& queue) {
  Sums<T> sums{static_cast<T*>(to.data) + first_step * to.step,
               static_cast<const T*>(from),
               count,
               stride,
               {},
               0};
  for (const Layout<2>::Dim& dim : dims) sums.elements.add(dim);
  launch_blocks(selective_scan_sums<T>, (sums.elements.count() + kMaxThreads - 1) / kMaxThreads,
                kMaxThreads, 0, queue, sums);
}

// Adds up the blocks' terms of grad_B, grad_C and grad_dt for a window.
template <typename T>
void launch_window_sums(const Arguments& arguments, Queue& queue) {
  const SelectiveScanBackwardPlan& plan = arguments.plan;
  const SelectiveScanPlan& shape = plan.forward;
  const Geometry& geometry = arguments.geometry;
  const int64_t first = arguments.window.first, steps = arguments.window.last - first;
  const int64_t group_heads = shape.heads / shape.groups;

  int64_t block = 2 * geometry.states, group = geometry.group_blocks * block;
  const T* terms = static_cast<const T*>(arguments.group_terms);
  for (const Operand& to : {plan.grad_B, plan.grad_C}) {
    launch_sums<T>(to, first, terms, geometry.group_blocks, block,
                   {{shape.states, {to.state, 1}},
                    {shape.groups, {to.head, group}},
                    {steps, {to.step, geometry.blocks * block}},
                    {shape.batch, {to.row, shape.groups * group}}},
                   queue);
    terms += geometry.states;
  }

  block = geometry.columns;
  group = geometry.group_blocks * block;
  const Operand& to = plan.grad_dt;
  launch_sums<T>(to, first, arguments.dt_terms, shape.width, 1,
                 {{group_heads, {to.head, shape.width}},
                  {shape.groups, {group_heads * to.head, group}},
                  {steps, {to.step, geometry.blocks * block}},
                  {shape.batch, {to.row, shape.groups * group}}},
                 queue);
}

template <typename T, bool kDecayPerState>
void launch_backward(const SelectiveScanBackwardPlan& plan, Queue& queue) {
  const SelectiveScanPlan& forward = plan.forward;
  const Geometry geometry(forward);
  const int64_t windows = forward.length ? (forward.length - 1) / kWindowSteps + 1 : 1;
  const int64_t steps = least<int64_t>(forward.length, kWindowSteps);
  const int64_t chunks = (steps + kChunkSteps<T> - 1) / kChunkSteps<T>;

  const int64_t all_states = geometry.blocks * geometry.threads * kThreadStates;
  const int64_t group_terms = steps * geometry.blocks * 2 * geometry.states;
  const int64_t dt_terms = steps * geometry.blocks * geometry.columns;
  T* free = static_cast<T*>(
      queue.scratch(sizeof(T) * ((windows + chunks + 2) * all_states + group_terms + dt_terms)));
  const auto take = [&](int64_t count) { return (free += count) - count; };
  T *const window_starts = take(windows * all_states), *const chunk_starts =
                                                           take(chunks * all_states);
  Arguments arguments{
      plan, geometry, {}, take(all_states), take(all_states), take(group_terms), take(dt_terms), 0};

  if (windows > 1) {
    const int64_t last = (windows - 1) * kWindowSteps + 1;
    launch_forward(forward, {0, last, nullptr, window_starts, kWindowSteps}, queue);
  }
  for (int64_t window = windows - 1; window >= 0; --window) {
    const int64_t first = window * kWindowSteps;
    arguments.window = {first, least(first + kWindowSteps, forward.length),
                        window_starts + window * all_states, chunk_starts, kChunkSteps<T>};
    launch_forward(forward, arguments.window, queue);
    launch_blocks(selective_scan_backward<T, kDecayPerState>, geometry.blocks, geometry.threads,
                  sizeof(T) * Backward<T, kDecayPerState>::shared_elements(geometry), queue,
                  arguments);
    launch_window_sums<T>(arguments, queue);
  }

  const Operand& to = plan.grad_A;
  const int64_t group_heads = forward.heads / forward.groups;
  const int64_t group = geometry.group_blocks * geometry.columns * geometry.states;
  launch_sums<T>(to, 0, arguments.grad_A, forward.width, geometry.states,
                 {{kDecayPerState ? forward.states : 1, {to.state, 1}},
                  {group_heads, {to.head, forward.width * geometry.states}},
                  {forward.groups, {group_heads * to.head, group}},
                  {forward.batch, {to.row, forward.groups * group}}},
                 queue);
}

}  // namespace
}  // namespace selective_scan

void launch_selective_scan_backward(const SelectiveScanBackwardPlan& plan, Queue& queue) {
  selective_scan::with_variant(plan.forward, [&](auto type, auto decay_per_state) {
    using T = typename decltype(type)::type;
    selective_scan::launch_backward<T, decltype(decay_per_state)::value>(plan, queue);
  });
}

}  // namespace torch_ext::gpu
