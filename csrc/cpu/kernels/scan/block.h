// The CPU scan engine: the order in which it combines, and the unit of work that it does it in.
//
// From the start of its segment, a line is cut into tiles of a fixed length. Output t is
//
//   (the earlier tiles' totals, folded in order) ∘ (its own tile up to t, folded in order)
//
// so every bit of the result is the same for any strides, batch, vector width and number of
// threads. A sum in this order never decreases on non-negative terms, and repeats itself on a zero.
//
// The words used in this folder:
//
//   line    the elements along the scanned axis that share all their other indices
//   step    a position along a line, counted in the direction of the scan
//   lane    one 64-bit slot of a SIMD vector
//   strip   neighbouring lines that one thread scans together
//   block   some steps of a strip, few enough to stay in cache
//   piece   the steps of a block that a vector takes in one go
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

enum class LanesAre : uint8_t {
  Lines,  // Each lane walks a line, in one pass.
  Tiles,  // Of one line. A first pass finds their totals, and a second the outputs.
  Steps,  // Consecutive ones of each line in turn. Only an exact operator allows this grouping.
};

// Consecutive steps of one segment. If lanes are tiles, a piece is one tile, and a reset starts a
// new segment. Otherwise each lane has its own resets, which limit a piece to kTile steps.
struct Piece {
  int64_t segment;
  int32_t begin, count;  // Within the block.
  uint8_t phase;  // Steps in the last unfolded tile: 0 where a segment starts, else 1 to kTile.
  bool starts_segment;
  bool ends_segment;  // At an offset or the line's end, but not at a reset.
  bool is_reset;      // Whether it starts at a reset, and so without the initial value.
};

// An operand's part of a block. Any strides work, and a unit one is fastest.
struct Stream {
  char* data = nullptr;  // The first lane's first step.
  int64_t lane_bytes = 0, step_bytes = 0;
  bool narrow = false;  // Made of floats or int32.
  bool across = false;  // Lanes are contiguous.
};

// For lines that are really the rows of one line: see overlapping_rows.h.
struct RowsOfLine {
  int64_t first = 0, pitch = 0;  // The position of the first row, and the distance between rows.
  bool resets_were_offsets = false;  // Then the operator's on_reset does not apply.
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
  // Small matrices share a block as its layers. Each is cut into the same pieces, and starts
  // layer_steps after the one before.
  int64_t layers = 1, layer_steps;

  int64_t origin;                  // The first step's index along the scanned axis.
  const int64_t* leads = nullptr;  // If lanes are tiles: each one's index, less the origin.

  RowsOfLine rows;

  Stream input[3], output, positions;
  // Null, or a step per piece: the values before and after a segment that starts or ends there.
  Stream initials, finals;
  // Null, or a word per layer, piece and lane. Its bit i is the reset mask at the piece's step i.
  const uint32_t* resets = nullptr;

  // Per vector of lanes or per line, in the operator's own format. Kept from one block to the next.
  void* progress;
  int64_t vector_capacity;
  void* states = nullptr;  // If lanes are tiles: what the first pass leaves for the second.
};

// An operator's loops.
class BlockScanner {
 public:
  virtual void write_outputs(const Block& block) const = 0;
  // Makes the same progress with no outputs. If lanes are tiles, this is the first pass.
  virtual void skip_outputs(const Block& block) const = 0;
  // Then this gives each lane its prefix, and moves `prefix` past the block. Lane i has tiles[i].
  virtual void fold_tiles(const Block& block, const Piece* tiles, void* prefix) const = 0;

  DType element;  // Int64, Float64 or Complex128. Streams may be narrow.
  int lanes;
  bool casts_input;                             // See ScanOperator.
  bool takes_steps;                             // Whether lanes may be steps.
  int state_bytes, progress_bytes, tile_bytes;  // Per vector. The last is of Block::states.
  int cost;  // Of an element, roughly, where that of a sum is one.

 protected:
  ~BlockScanner() = default;
};

// Defined in scanner.cpp. It passes the operator's scanner on to the function below, in driver.cpp.
template <typename Op>
void scan_with(const Op& op, const ScanPlan& plan);
void scan_blocks(const ScanPlan& plan, const BlockScanner& scanner);

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
