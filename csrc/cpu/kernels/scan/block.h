// The CPU scan engine: the order in which it combines, and the unit of work that it does it in.
//
// From the start of its segment, a line is cut into tiles, and a tile into groups. Output t is
//
//   prefix ∘ (carry ∘ network[t])
//
// where the network is Sklansky's over the group, the carry folds the tile's earlier groups, and
// the prefix folds the earlier tiles. These lengths are fixed, so every bit of the result is the
// same for any strides, batch, vector width and number of threads. A sum in this order never
// decreases on non-negative terms, and repeats itself on a zero.
#pragma once

#include <cstdint>

#include "ops/scan_plan.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

constexpr int kGroup = 8;
constexpr int kTile = 256;

// Consecutive groups of one tile. Only a segment's last group may be short.
struct Piece {
  int32_t begin, count;  // Within the block.
  int64_t position;      // Of its first element, along the scanned axis.
  int64_t segment;
  bool starts_segment, starts_tile;
  bool feeds_prefix;  // It ends a tile, and the segment goes on.
};

struct Stream {
  char* data = nullptr;   // The first element in scan order.
  int64_t row_bytes = 0;  // Across: from one position to the next.
};

// As much of a scan as fits in cache, with every operand contiguous in the direction of the lanes.
// "Along", lanes hold consecutive positions, and the block is whole tiles of one line or of
// several laid end to end. "Across", lanes hold `width` neighbouring lines.
struct Block {
  bool along, reverse, exclusive;
  int32_t count;  // Of positions.
  int32_t width;
  const Piece* pieces;
  const Piece* pieces_end;

  DType element;  // Of the inputs, the output and the initial values.
  Stream input[3], output, positions;
  Stream initials;  // One row per piece, or null.

  // Scratch, in the operator's own format.
  void* states;  // carry ∘ network, for every position.
  void* totals;  // Of the tiles that feed the prefix.
  void* carry;   // Across: kept from one block to the next.
};

// An operator's loops. Only the last two need earlier blocks, which lets threads share a line.
class BlockScanner {
 public:
  // Fills in the states and totals.
  virtual void scan_tiles(const Block& block) const = 0;
  // Moves the prefix past the block.
  virtual void advance(const Block& block, void* prefix) const = 0;
  // Does that too, and writes the outputs.
  virtual void finish(const Block& block, void* prefix) const = 0;

  DType element;
  int lanes;
  int state_bytes;  // Of all lanes together.

 protected:
  ~BlockScanner() = default;
};

// Calls run(plan, scanner) with the scanner of the plan's operator.
void with_scanner(const ScanPlan& plan, void (*run)(const ScanPlan&, const BlockScanner&));

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
