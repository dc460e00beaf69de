// The one scan kernel, for every operator and layout. Each element is read once and written once.
//
// Each block takes a tile of the tensor, and each of its threads a run: consecutive positions of
// one line (tiles/tiling.h). The block copies its tile to shared memory (tiles/staging.h). Each
// thread totals its run (run.h), learns the total of all earlier runs (tiles/tree.h), and walks the
// run again for the results. The block copies those out.
#pragma once

#include "cuda/grid.h"
#include "cuda/scan/run.h"

namespace torch_ext::gpu {

template <typename Op>
TORCH_EXT_DEVICE int claim_tile(const ScanArguments<Op>& arguments) {
  if (starts_blocks_in_order() || arguments.tickets == nullptr) {
    return int(arguments.first_block + block_index());
  }
  // Blocks take tiles in the order in which they start. A block waits only for tiles with lower
  // numbers, so it never waits for one that has not started.
  auto& ticket = element_at<uint32_t>(shared_memory() + arguments.tiling.ticket_offset);
  if (thread_index() == 0) ticket = take_ticket(arguments.tickets);
  barrier();
  return int(ticket);
}

// How many blocks should fit a multiprocessor. 5, 4 and 2 limit a thread to 96, 128 and 255
// registers.
template <typename Op, typename Form>
constexpr int kResidentBlocks =
    !kIsReal<typename Op::Value>                                             ? 2
    : sizeof(typename Op::State) <= 16 && sizeof(typename Form::Inputs) <= 8 ? 5
                                                                             : 4;

template <typename Op, typename Form>
TORCH_EXT_KERNEL(kMaxScanThreads, (kResidentBlocks<Op, Form>))
void scan_kernel(const ScanArguments<Op> given) {
  const ScanArguments<Op>& arguments = in_place(given);
  const Tiling& tiling = arguments.tiling;
  const Tile tile(tiling, claim_tile(arguments), arguments.segments.reverse);
  const StagedOperands staged(tiling, tile);

  // Every thread runs the first iteration, so all reach its barriers. There are more iterations
  // only if each line is a single run, and those have no barrier.
  int slot = thread_index();
  TORCH_EXT_NOT_UNROLLED
  do {
    Run<Op, Form> run(arguments, tile, staged, slot);
    if (slot < thread_count()) {
      finish_copies();
      barrier();
    }
    const Node<Op> total = run.total();
    typename Op::State prefix = Op::identity();
    if (tiling.size[kAlong] > tiling.run_length) {
      prefix = Tree<Op>(tiling, tile, arguments.mailboxes).prefix(run.line(), run.number(), total);
    }
    run.write_results(prefix);
    slot += thread_count();
  } while (slot < tiling.slots);
  barrier();
  staged.write_back(arguments.segments.reverse);

  // This comes last, since the call that reports a failure would push live registers to memory.
  if (arguments.segments.offsets != nullptr) {
    arguments.segments.check(int64_t{tile.number} * thread_count() + thread_index(),
                             tiling.tiles * thread_count());
  }
}

template <typename Op>
InputType input_type(const ScanPlan& plan, int input) {
  const DType dtype = plan.operand[ScanPlan::kInput + input].dtype, result = plan.function.dtype;
  if (input == 0 && Op::kCastsInput) return {dtype, !is_widening(dtype, result), result};
  return {dtype, !is_same_sort(dtype, result), kAccumulator<typename Op::Value>};
}

template <typename Op, typename Form>
Access access_of(const ScanPlan& plan, const InputType (&type)[3]) {
  const bool wants_float64 =
      plan.function.dtype == DType::Float64 && plan.function.kind != ScanKind::WideProduct;
  if (wants_float64 && !std::is_same_v<Form, WideForm<Op>>) return Access::kNever;
  using Inputs = typename Form::Inputs;
  const auto is_constant = [&](int i) { return plan.operand[ScanPlan::kInput + i].step == 0; };
  return std::min({access_as<decltype(Inputs::first)>(type[0], is_constant(0)),
                   access_as<decltype(Inputs::second)>(type[1], is_constant(1)),
                   access_as<decltype(Inputs::third)>(type[2], is_constant(2))});
}

template <typename Op, typename Form>
void launch_scan_kernel(const Op& op, const ScanPlan& plan, Queue& queue) {
  ScanArguments<Op> arguments;
  static_assert(sizeof(arguments) <= 4096, "the limit on a kernel's arguments");
  arguments.op = op;
  arguments.exclusive = plan.exclusive;
  for (int i = 0; i < 3; ++i) arguments.input[i] = input_type<Op>(plan, i);
  arguments.access = access_of<Op, Form>(plan, arguments.input);
  arguments.segments = {plan.offsets, plan.segments, plan.length,
                        plan.offsets_dtype == DType::Int64, plan.reverse};
  const Tiling& tiling = arguments.tiling;
  plan_tiling(plan, sizeof(Node<Op>), queue.hardware(), arguments.tiling);

  arguments.tickets = nullptr;
  arguments.mailboxes = nullptr;
  if (tiling.layers > 1) {
    // The tiles at the lines' ends post nothing. One more mailbox holds the `tickets` counter.
    const int64_t rows = int64_t{tiling.layers - 1} * (tiling.fan_in == 2 ? 1 : 2);
    const int64_t count = rows * (tiling.tiles / tiling.layers) * tiling.tile_lines.value();
    void* scratch = queue.scratch((count + 1) * sizeof(Mailbox<Op>));
    arguments.mailboxes = static_cast<Mailbox<Op>*>(scratch) + 1;
    arguments.tickets = static_cast<uint32_t*>(scratch);
  }
  launch_blocks(scan_kernel<Op, Form>, tiling.tiles, tiling.threads, tiling.shared_bytes, queue,
                arguments);
}

}  // namespace torch_ext::gpu
