// Shares a scan's blocks out among threads.

#include <atomic>
#include <cmath>
#include <thread>

#include "cpu/kernels/scan/overlapping_rows.h"
#include "cpu/kernels/scan/worker.h"
#include "cpu/parallel.h"
#include "math/scan/table.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

// Where a part of a strip starts, as a share of its blocks. To get there, its thread first skips
// through the earlier ones of its segment. That needs no word with other threads, and takes under
// half as long as writing them would, so later parts of a long segment are shorter.
double start_of_part(int part, const Division& division) {
  const int parts = division.parts;
  if (division.has_short_segments) return static_cast<double>(part) / parts;
  return part == 0 ? 0
         : part == parts
             ? 1
             : (1 - std::pow(kSavedBySkipping, part)) / (1 - std::pow(kSavedBySkipping, parts));
}

void share_strips(const ScanPlan& plan, const BlockScanner& scanner, const Division& division) {
  const int64_t strips = division.strips.count(), blocks = blocks_per_strip(plan, division);
  const int parts = division.parts, shares = division.threads / parts;
  run_on_threads(division.threads, [&](int thread) {
    Worker worker(plan, scanner, division);
    const int share = thread / parts, part = thread % parts;
    const auto first_block = static_cast<int64_t>(blocks * start_of_part(part, division));
    const auto end_block = static_cast<int64_t>(blocks * start_of_part(part + 1, division));
    if (first_block == end_block) return;
    const int64_t end_strip = strips * (share + 1) / shares;
    for (int64_t strip = strips * share / shares; strip < end_strip; ++strip) {
      worker.enter_strip(strip);
      for (int64_t block = worker.seek_segment_of(first_block); block < end_block; ++block) {
        worker.enter_block(block);
        if (division.lanes_are_tiles() || block < first_block) worker.skip_outputs();
        if (division.lanes_are_tiles()) worker.fold_tiles(worker.prefix());
        if (block >= first_block) worker.write_outputs();
      }
    }
  });
}

// Threads scan neighbouring blocks at once and hand the prefix on, so memory is read only once.
// A block is numbered when a running thread takes it, so no thread waits for one that is not.
void chain_blocks(const ScanPlan& plan, const BlockScanner& scanner, const Division& division) {
  const int64_t blocks = blocks_per_strip(plan, division), all = division.strips.count() * blocks;
  alignas(64) std::atomic<int64_t> taken{0};
  alignas(64) std::atomic<int64_t> passed{0};
  void* prefix = nullptr;
  run_on_threads(division.threads, [&](int) {
    Worker worker(plan, scanner, division);
    for (int64_t turn; (turn = taken.fetch_add(1, std::memory_order_relaxed)) < all;) {
      worker.enter_strip(turn / blocks);
      worker.seek(turn % blocks);
      worker.enter_block(turn % blocks);
      worker.skip_outputs();
      for (int spins = 0; passed.load(std::memory_order_acquire) != turn; ++spins) {
        if (spins > 20000) std::this_thread::yield();
      }
      if (turn == 0) prefix = worker.prefix();  // Scratch outlives its worker.
      worker.fold_tiles(prefix);
      passed.store(turn + 1, std::memory_order_release);
      worker.write_outputs();
    }
  });
}

}  // namespace

void scan_blocks(const ScanPlan& plan, const BlockScanner& scanner) {
  const int threads = threads_for(plan.lines.count() * plan.length * scanner.cost, kThreadElements);
  const Division division(plan, scanner, threads);
  if (division.lanes_are_tiles() && scan_overlapping_rows(plan, scanner, threads)) return;
  (division.chained ? chain_blocks : share_strips)(plan, scanner, division);
}

void scan(const ScanPlan& plan) {
  with_scan_operator<Vector<double>>(plan.function, [&](const auto& op) { scan_with(op, plan); });
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
