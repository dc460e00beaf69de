// How a scan is divided: into strips of lines that are scanned together, and each strip into
// blocks. Only speed depends on these choices.
#pragma once

#include "cpu/kernels/scan/block.h"
#include "plan/scan.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

inline bool is_in_place(const ScanPlan& plan) {
  return plan.operand[ScanPlan::kOutput].data == plan.operand[ScanPlan::kInput].data;
}

inline bool has_role(const ScanPlan& plan, int role) { return plan.operand[role].data != nullptr; }

// Whether the role is an input or output that the scanner sees as a Stream of a block.
constexpr bool is_streamed(int role) {
  return role == ScanPlan::kOutput || role == ScanPlan::kPositions || role >= ScanPlan::kInput;
}

// Whether a line may restart before its end.
inline bool is_segmented(const ScanPlan& plan) {
  return plan.offsets != nullptr || has_role(plan, ScanPlan::kReset);
}

struct Division {
  Division(const ScanPlan& plan, const BlockScanner& scanner, int most_threads);

  // For each operand, the dtype that the scanner sees, and whether its steps lie closer together
  // than its lines.
  DType scanned[ScanPlan::kRoles];
  bool is_along[ScanPlan::kRoles];
  bool casts_input;
  bool gathers = false;  // Whether operands with no unit stride are accessed without staging.

  LanesAre lanes_are = LanesAre::Lines;
  // If lanes are tiles, a strip is one line.
  bool lanes_are_tiles() const { return lanes_are == LanesAre::Tiles; }
  int threads;
  // Each thread takes a share of the strips, unless there are too few. In that case either threads
  // take turns at a strip's blocks and hand the prefix on (`chained`, only if lanes are tiles), or
  // each strip is cut along the scanned axis into `parts`, one per thread.
  bool chained = false;
  int parts = 1;
  // Whether each part starts soon after a segment does, so that little state must be recomputed.
  bool has_short_segments = false;

  Layout<ScanPlan::kRoles>::Dim lines;  // The dimension that strips are cut from.
  int64_t strip_lines;
  // Small matrices that follow each other in memory share a block, as its layers.
  int64_t all_layers = 1, strip_layers = 1;
  // Maps a strip's index to each operand's offset. Two extra entries give the strip's first line
  // and first layer.
  static constexpr int kFirstLine = ScanPlan::kRoles, kFirstLayer = kFirstLine + 1;
  Layout<kFirstLayer + 1> strips;

  int64_t grid = kStride;  // Blocks end on a multiple of this...
  int64_t block_length;    // ...so they may be longer than this by up to grid - 1.
  // The most steps that a vector of lanes takes before the next has a turn. A power of two.
  int64_t depth = kTile;

 private:
  int choose_lines(const ScanPlan& plan, const BlockScanner& scanner, int closest);
  void shape_along(const ScanPlan& plan, const BlockScanner& scanner);
  void shape_across(const ScanPlan& plan, const BlockScanner& scanner);
  void list_strips(const ScanPlan& plan, int cut);
  void share_out(const ScanPlan& plan, const BlockScanner& scanner);
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
