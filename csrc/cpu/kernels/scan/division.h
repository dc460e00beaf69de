// How a scan is divided: into strips of lines that are scanned together, and each strip into
// blocks. Only speed depends on these choices.
#pragma once

#include "cpu/kernels/scan/block.h"
#include "ops/scan_plan.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

struct Division {
  Division(const ScanPlan& plan, const BlockScanner& scanner);

  bool along;
  bool lanes_are_tiles = false;  // Then a strip is one line.
  int threads;
  // Threads take a share of the strips each, unless there are too few. Then, if lanes are tiles,
  // they take turns at the blocks. Otherwise each strip is cut in `parts`, one to a thread.
  bool chained = false;
  int parts = 1;

  Layout<ScanPlan::kRoles>::Dim lines;  // The dimension that strips are cut from.
  int64_t strip_lines;
  // One index per strip. The extra operand counts lines along `lines`.
  static constexpr int kFirstLine = ScanPlan::kRoles;
  Layout<ScanPlan::kRoles + 1> strips;

  int64_t grid = kStride;  // Blocks end on a multiple of this...
  int64_t block_length;    // ...so they may be longer than this by up to grid - 1.
  int64_t depth;  // The most steps that a vector of lanes takes before the next has a turn.

 private:
  void shape_along(const ScanPlan& plan, const BlockScanner& scanner);
  void shape_across(const ScanPlan& plan, const BlockScanner& scanner);
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
