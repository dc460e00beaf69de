// The CPU scan engine: the order in which it combines, and the unit of work that it does it in.
//
// From the start of its segment, a line is cut into tiles of a fixed length. Output t is
//
//   (the earlier tiles' totals, folded in order) ∘ (its own tile up to t, folded in order)
//
// so every bit of the result is the same for any strides, batch, vector width and number of
// threads. A sum in this order never decreases on non-negative terms, and repeats itself on a zero.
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

// Consecutive steps of one segment. Unless lanes are steps, they lie in one tile.
struct Piece {
  int64_t segment;
  int32_t begin, count;  // Within the block.
  uint8_t phase;         // Steps of the tile that came before it.
  bool starts_segment, ends_segment;
};

// An operand's part of a block. Any strides work, and a unit one is fastest.
struct Stream {
  char* data = nullptr;  // The first lane's first step.
  int64_t lane_bytes = 0, step_bytes = 0;
  bool narrow = false;  // Made of floats.
  bool across = false;  // Lanes are contiguous.
};

// A matrix of lines, or of tiles, by steps.
struct Block {
  LanesAre lanes_are;
  bool reverse, exclusive;
  bool in_place;
  int64_t width;
  const Piece* pieces;
  int64_t piece_count;
  // The same pieces again, of other lines that lie this many steps on.
  int64_t layers = 1, layer_steps;

  int64_t origin;                  // The first step's index along the scanned axis.
  const int64_t* leads = nullptr;  // If lanes are tiles: each one's index, less the origin.

  Stream input[3], output, positions;
  Stream initials;  // Null, or a step per piece.

  // Per vector of lanes or per line, in the operator's own format. Kept from one block to the next.
  void* progress;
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

  DType element;  // Int64, Float64 or Complex128. Streams of the last two may be narrow.
  int lanes;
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
