#include "cuda/grid.h"
#include "cuda/kernels.h"
#include "cuda/selective_scan/block.h"

namespace torch_ext::gpu {
namespace selective_scan {
namespace {

constexpr int kMostChunkSteps = 32, kMostChunkBytes = 40 << 10;

struct Arguments {
  SelectiveScanPlan plan;
  Geometry geometry;
  Stretch stretch;
  int chunk_steps;  // A power of two. Chunks end at its multiples, and where segments do.
  int64_t first_block;
};

template <typename T, bool kDecayPerState>
TORCH_EXT_KERNEL(kMaxThreads, 1)
void selective_scan_forward(const Arguments arguments) {
  const SelectiveScanPlan& plan = arguments.plan;
  const Geometry& geometry = arguments.geometry;
  const Stretch& stretch = arguments.stretch;
  Block<T, kDecayPerState> block(plan, geometry, arguments.first_block + block_index(),
                                 arguments.chunk_steps);
  const TeamSums<T> sums(block, arguments.chunk_steps);
  const Segments segments(plan);
  if (block.number == 0 && stretch.first == 0) segments.assert_valid();
  const T D = block.moved.template read<T>(plan.D, 0);

  for (int64_t segment = stretch.first > 0 ? segments.at(stretch.first) : 0;
       segment < plan.segments && segments.begin(segment) <= stretch.last; ++segment) {
    int64_t first = segments.begin(segment);
    const int64_t end = least(segments.begin(segment + 1), stretch.last);
    States<T> h = first < stretch.first ? block.entry(stretch.start)
                                        : block.read_states(plan.initial, segment);
    if (first < stretch.first) first = stretch.first;

    for (int steps; first < end; first += steps) {
      steps = least(end, (first | (arguments.chunk_steps - 1)) + 1) - first;
      if (stretch.checkpoints && (first & (stretch.interval - 1)) == 0) {
        block.entry(stretch.checkpoints, (first - stretch.first) / stretch.interval) = h;
      }
      barrier();
      block.stage(first, steps);
      barrier();
      for (int step = 0; step < steps; ++step) {
        h = block.advanced(block.after_reset(h, step), block.decays(step), step);
        const States<T> C = block.of_step(block.C, step);
        T sum = 0;
        TORCH_EXT_UNROLLED
        for (int k = 0; k < kThreadStates; ++k) {
          // Padding holds 0 * input, which is NaN where the input is infinite.
          if (k < block.real_states) sum = multiply_add(h.item[k], C.item[k], sum);
        }
        sums.put(step, sum);
      }
      if (!plan.y.data) continue;
      barrier();
      const Column& moved = block.moved;
      for (int step = block.first_moved_step; moved.exists && step < steps; step += geometry.team) {
        T y = sums.total(step, moved.index);
        if (plan.D.data) y = multiply_add(D, block.x[step * geometry.columns + moved.index], y);
        write_element(moved.address(plan.y, first + step), plan.y.dtype, y);
      }
    }
    block.write_states(plan.final, segment, h, /*adds=*/false);
  }
}

}  // namespace

void launch_forward(const SelectiveScanPlan& plan, const Stretch& stretch, Queue& queue) {
  with_variant(plan, [&](auto type, auto decay_per_state) {
    using T = typename decltype(type)::type;
    constexpr bool kDecayPerState = decltype(decay_per_state)::value;
    const Geometry geometry(plan);
    const auto shared_bytes = [&](int steps) -> int {
      return sizeof(T) * (Block<T, kDecayPerState>::shared_elements(geometry, steps) +
                          TeamSums<T>::shared_elements(geometry, steps));
    };
    int steps = stretch.checkpoints ? least(stretch.interval, kMostChunkSteps) : kMostChunkSteps;
    while (shared_bytes(steps) > kMostChunkBytes || (steps > 1 && steps >= 2 * plan.length)) {
      steps /= 2;
    }
    Arguments arguments{plan, geometry, stretch, steps, 0};
    launch_blocks(selective_scan_forward<T, kDecayPerState>, geometry.blocks, geometry.threads,
                  shared_bytes(steps), queue, arguments);
  });
}

}  // namespace selective_scan

void launch_selective_scan(const SelectiveScanPlan& plan, Queue& queue) {
  selective_scan::launch_forward(plan, {0, plan.length}, queue);
}

}  // namespace torch_ext::gpu
