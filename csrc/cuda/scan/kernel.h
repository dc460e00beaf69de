// The one scan kernel, for every operator and layout. Each element is read once and written once.
//
// A block copies its tile to shared memory (tile.h). Each thread totals a run (run.h), learns the
// total of all before it (tree.h), and walks the run again for the results. The block copies
// those out.
#pragma once

#include "cuda/grid.h"
#include "cuda/scan/run.h"

namespace torch_ext::gpu {

template <typename Op>
TORCH_EXT_DEVICE int claim_tile(const ScanArguments<Op>& arguments) {
  if (starts_blocks_in_order() || arguments.tickets == nullptr) {
    return int(arguments.first_block + block_index());
  }
  // A block waits only for tiles with lower numbers, and those have started.
  auto& ticket = element_at<uint32_t>(shared_memory() + arguments.tiling.ticket_offset);
  if (thread_index() == 0) ticket = take_ticket(arguments.tickets);
  barrier();
  return int(ticket);
}

// A sum needs many tiles under way to keep memory busy; other operators need the registers.
template <typename Op, typename DTypes>
constexpr int kResidentBlocks = DTypes::kFixed ? (sizeof(typename Op::State) == 8 ? 5 : 4) : 2;

template <typename Op, typename DTypes>
TORCH_EXT_KERNEL(kMaxThreads, (kResidentBlocks<Op, DTypes>))
void scan_kernel(const ScanArguments<Op> arguments) {
  const Tiling& tiling = arguments.tiling;
  const Tile tile(tiling, claim_tile(arguments), arguments.segments.reverse);

  StagedTile staged[ScanPlan::kRoles];
  const auto stage = [&](int role) {
    staged[role] = StagedTile(tile, tiling.image[role], role, DTypes::of(tiling, role));
  };
  TORCH_EXT_UNROLLED
  for (int role = ScanPlan::kInput; role < ScanPlan::kInput + Op::kInputs; ++role) {
    const Image& image = tiling.image[role];
    stage(role);
    if (image.data != nullptr) staged[role].template move<true>(tile, image);
  }
  stage(ScanPlan::kOutput);
  if constexpr (Op::kWritesPositions) stage(ScanPlan::kPositions);

  if (arguments.segments.offsets != nullptr) {
    arguments.segments.check(int64_t{tile.number} * thread_count() + thread_index(),
                             tiling.tiles * thread_count());
  }

  // Every thread makes the first turn. Only lines that are single runs need more.
  int slot = thread_index();
  do {
    const Run<Op, DTypes> run(arguments, tile, staged, slot);
    typename Op::State prefix = Op::identity();
    if (slot < thread_count()) {
      finish_copies();
      barrier();
      if (tiling.size[kAlong] > tiling.run_length) {
        prefix =
            Tree<Op>(tiling, tile, arguments.mailboxes, run.line(), run.number(), run.has_line())
                .prefix(run.total());
      }
    }
    run.write_results(prefix);
    slot += thread_count();
  } while (slot < tiling.slots);
  barrier();

  staged[ScanPlan::kOutput].template move<false>(tile, tiling.image[ScanPlan::kOutput]);
  if constexpr (Op::kWritesPositions) {
    const Image& image = tiling.image[ScanPlan::kPositions];
    if (image.data != nullptr) staged[ScanPlan::kPositions].template move<false>(tile, image);
  }
}

template <typename DTypes, typename Op>
void launch_scan_kernel(const Op& op, const ScanPlan& plan, Queue& queue) {
  ScanArguments<Op> arguments;
  static_assert(sizeof(arguments) <= 4096, "the limit on a kernel's arguments");
  arguments.op = op;
  arguments.exclusive = plan.exclusive;
  for (int i = 0; i < Op::kInputs; ++i) {
    const DType dtype = plan.operand[ScanPlan::kInput + i].dtype;
    arguments.casts[i] = i == 0 ? !is_widening(dtype, plan.function.dtype)
                                : !is_same_sort(dtype, plan.function.dtype);
  }
  arguments.segments = {plan.offsets, plan.segments, plan.length,
                        plan.offsets_dtype == DType::Int64, plan.reverse};
  const Tiling& tiling = arguments.tiling;
  const OperatorSize size{Op::kInputs, sizeof(typename Op::State), Op::kWritesPositions ? 8 : 0};
  plan_tiling(plan, size, queue.hardware(), arguments.tiling);

  arguments.tickets = nullptr;
  arguments.mailboxes = nullptr;
  if (tiling.layers > 1) {
    // The last layer posts nothing. One more mailbox makes room for the counter.
    const int64_t rows = int64_t{tiling.layers - 1} * (tiling.fan_in == 2 ? 1 : 2);
    const int64_t count = rows * (tiling.tiles / tiling.layers) * tiling.tile_lines;
    void* scratch = queue.scratch((count + 1) * sizeof(Mailbox<Op>));
    arguments.mailboxes = static_cast<Mailbox<Op>*>(scratch) + 1;
    arguments.tickets = static_cast<uint32_t*>(scratch);
  }
  launch_blocks(scan_kernel<Op, DTypes>, tiling.tiles, tiling.threads, tiling.shared_bytes, queue,
                arguments);
}

}  // namespace torch_ext::gpu
