// The CPU scan engine: the order in which it combines, and the unit of work that it does it in.
//
// From the start of its segment, a line is cut into tiles of a fixed length. Output t is
//
//   (the earlier tiles' totals, folded in order) ∘ (its own tile up to t, folded in order)
//
// so every bit of the result is the same for any strides, batch, vector width and number of
// threads. A sum in this order never decreases on non-negative terms, and repeats itself on a zero.
//
// Lanes never exchange values. With enough lines, each lane walks a line, in one pass. Otherwise
// each lane takes a tile of one line: a first pass finds the totals, and a second the outputs.
#pragma once

#include <cstdint>

#include "ops/scan_plan.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

constexpr int kTile = 32;
// Blocks may end at any multiple of this from the start of a segment.
constexpr int kStride = 8;

// Consecutive steps of one segment.
struct Piece {
  int32_t begin, count;  // Within the block.
  int64_t segment;
  uint8_t phase;  // Steps of its first tile that came before it.
  bool starts_segment, ends_segment;
};

struct Stream {
  char* data = nullptr;  // The first lane's first step.
  // Along, from one lane to the next; across, from one step to the next.
  int64_t row_bytes = 0;
};

// A matrix of lanes by steps. In every operand it is contiguous "along" the steps, downwards for a
// reverse scan, or else "across" the lanes.
struct Block {
  bool along, reverse, exclusive;
  int64_t width;  // In lanes.
  const Piece* pieces;
  int64_t piece_count;

  int64_t origin;                  // The first step's index along the scanned axis.
  const int64_t* leads = nullptr;  // If lanes are tiles: how many steps each is past the origin.

  Stream input[3], output, positions;
  Stream initials;  // Null, or a row per piece that has one value per line.

  // Per vector of lanes, in the operator's own format. Kept from one block to the next.
  void* progress;
};

// An operator's loops.
class BlockScanner {
 public:
  virtual void write_outputs(const Block& block) const = 0;
  // Makes the same progress with no outputs. If lanes are tiles, this finds their totals.
  virtual void skip_outputs(const Block& block) const = 0;
  // Then this gives each lane its prefix, and moves `prefix` past the block. Lane i has tiles[i].
  virtual void fold_tiles(const Block& block, const Piece* tiles, void* prefix) const = 0;

  DType element;  // Of the inputs, the output and the initial values.
  int lanes;
  int state_bytes, progress_bytes;  // Per vector.
  int cost;                         // Of an element, roughly, where that of a sum is one.

 protected:
  ~BlockScanner() = default;
};

// Calls run(plan, scanner) with the scanner of the plan's operator.
void with_scanner(const ScanPlan& plan, void (*run)(const ScanPlan&, const BlockScanner&));

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
