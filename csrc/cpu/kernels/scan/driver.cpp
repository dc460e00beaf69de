// Shares a scan's blocks out among threads.

#include <atomic>
#include <thread>

#include "cpu/kernels/scan/worker.h"
#include "cpu/parallel.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

void share_strips(const ScanPlan& plan, const BlockScanner& scanner, const Division& division) {
  const int64_t strips = division.strips.count(), blocks = blocks_per_strip(plan, division);
  run_on_threads(division.threads, [&](int thread) {
    Worker worker(plan, scanner, division);
    const int64_t end = strips * (thread + 1) / division.threads;
    for (int64_t strip = strips * thread / division.threads; strip < end; ++strip) {
      worker.enter_strip(strip);
      for (int64_t block = 0; block < blocks; ++block) {
        worker.enter_block(block);
        if (division.lanes_are_tiles) {
          worker.find_totals();
          worker.fold_totals(worker.prefix());
        }
        worker.write_outputs();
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
      worker.enter_block(turn % blocks);
      worker.find_totals();
      for (int spins = 0; passed.load(std::memory_order_acquire) != turn; ++spins) {
        if (spins > 20000) std::this_thread::yield();
      }
      if (turn == 0) prefix = worker.prefix();  // Scratch outlives its worker.
      worker.fold_totals(prefix);
      passed.store(turn + 1, std::memory_order_release);
      worker.write_outputs();
    }
  });
}

}  // namespace

void scan(const ScanPlan& plan) {
  with_scanner(plan, [](const ScanPlan& plan, const BlockScanner& scanner) {
    const Division division(plan, scanner);
    (division.chained ? chain_blocks : share_strips)(plan, scanner, division);
  });
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
