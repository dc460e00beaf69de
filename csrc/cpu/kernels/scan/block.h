// The CPU scan engine's order of operations, its vocabulary, and its unit of work, the Block.
//
// A line is the elements along the scanned axis that share all their other indices. Offsets and
// resets cut it into segments, and each segment is cut into tiles of kTile elements. With ∘ for the
// operator's combine (see math/scan/operator.h), output t is
//
//   (the earlier tiles' totals, folded in order) ∘ (its own tile up to t, folded in order)
//
// so every bit of the result is the same for any strides, batch, vector width and number of
// threads. In this order a non-negative term never lowers a sum, and a zero never changes it.
//
// The words used in this folder:
//
//   step    a position along a line, counted in the direction of the scan
//   lane    one 64-bit slot of a SIMD vector
//   strip   neighbouring lines that one thread scans together
//   block   some steps of a strip, few enough to stay in cache
//   piece   consecutive steps of a block that lie in one segment and are scanned in one go
//   prefix  the fold of a segment's tiles before the current one
//   stream  one operand's part of a block: a pointer and two strides
//   narrow  stored as float or int32, and widened to 64 bits when loaded
//   staged  copied through a buffer, to convert its dtype or make it contiguous
//
// This folder divides the work, in the same way for every operator. loops/ is compiled for each
// operator, and fast_paths/ has the operators' shortcuts.
#pragma once

#include <cstdint>

#include "plan/scan.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

constexpr int kTile = 32;
// Blocks may end at any multiple of this from the start of a segment.
constexpr int kStride = 8;

// What the lanes of a vector hold.
enum class LanesAre : uint8_t {
  Lines,  // Each lane scans its own line, in one pass.
  Tiles,  // Tiles of one line. A first pass finds their totals, and a second the outputs.
  Steps,  // Consecutive steps of one line. This regroups, so the operator must have kIsExact.
};

// Consecutive steps of one segment. If lanes are tiles, a piece is one tile, and a reset starts a
// new segment. Otherwise each lane has its own resets, which limit a piece to kTile steps.
struct Piece {
  int64_t segment;
  int32_t begin, count;  // Within the block.
  // Earlier steps that are not yet in the prefix: 0 at a segment's start, else 1 to kTile.
  uint8_t phase;
  bool starts_segment;
  bool ends_segment;  // At an offset or the line's end, but not at a reset.
  bool is_reset;      // Whether it starts at a reset, and so without the initial value.
};

// An operand's part of a block. Any strides work, and a unit one is fastest.
struct Stream {
  char* data = nullptr;  // The first lane's first step.
  int64_t lane_bytes = 0, step_bytes = 0;
  bool narrow = false;  // Made of floats or int32.
  bool across = false;  // Whether neighbouring lanes are adjacent in memory.
};

// Set when a block's lines are overlapping parts of one long line: see overlapping_rows.h.
struct RowsOfLine {
  int64_t first = 0, pitch = 0;  // The position of the first row, and the distance between rows.
  bool resets_were_offsets = false;  // If the mask was made from offsets, on_reset is not called.
};

// A matrix of lines, or of tiles, by steps.
struct Block {
  LanesAre lanes_are;
  bool reverse, exclusive;
  bool in_place;
  bool gathers;   // Whether some stream may have no unit stride.
  int64_t width;  // In lines, or in tiles.
  const Piece* pieces;
  int64_t piece_count;
  // Several small matrices of lines by steps may share a block, and are then called its layers. All
  // are cut into the same pieces, and each starts layer_steps steps after the one before.
  int64_t layers = 1, layer_steps;

  int64_t origin;                  // The first step's index along the scanned axis.
  const int64_t* leads = nullptr;  // If lanes are tiles: each tile's first index, minus origin.

  RowsOfLine rows;

  Stream input[3], output, positions;
  // The initial and final values, if any. Step p of these streams belongs to the segment that
  // starts, or ends, with piece p.
  Stream initials, finals;
  // Null, or a word per layer, piece and lane. Its bit i is the reset mask at the piece's step i.
  const uint32_t* resets = nullptr;

  // The running state of each vector of lanes (of each line, if lanes are steps), kept from one
  // block to the next. Only the operator's loops know its format: see loops/progress.h.
  void* progress;
  int64_t vector_capacity;
  void* states = nullptr;  // If lanes are tiles: what the first pass leaves for the second.
};

// The inner loops of one operator, behind an interface that is the same for all operators.
class BlockScanner {
 public:
  virtual void write_outputs(const Block& block) const = 0;
  // Advances the running state but writes no outputs. If lanes are tiles, this is the first pass.
  virtual void skip_outputs(const Block& block) const = 0;
  // Runs between the two passes. Gives each tile its prefix, and advances `prefix` to the end of
  // the block. Lane i holds tiles[i].
  virtual void fold_tiles(const Block& block, const Piece* tiles, void* prefix) const = 0;

  DType element;  // Int64, Float64 or Complex128. Streams may be narrow.
  int lanes;
  bool casts_input;                             // See ScanOperator.
  bool takes_steps;                             // Whether lanes may be steps.
  int state_bytes, progress_bytes, tile_bytes;  // Per vector. The last is of Block::states.
  int cost;                                     // The rough time per element, relative to a sum.

 protected:
  ~BlockScanner() = default;
};

// scan_with (loops/scanner.cpp) makes the operator's scanner and calls scan_blocks (driver.cpp).
template <typename Op>
void scan_with(const Op& op, const ScanPlan& plan);
void scan_blocks(const ScanPlan& plan, const BlockScanner& scanner);

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
