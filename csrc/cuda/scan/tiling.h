// How a scan is cut into tiles, one for each block. The host decides; the kernel only follows.
//
// A tile is a box with three axes: along the scanned lines, and two across them. The inner one is
// that on which neighbouring lines lie closer in memory than a line's own positions do; it has one
// line where there is no such axis. Each thread takes a run: consecutive positions of one line.
//
//   rows, or one long line     1 x positions x several lines, or 1 x positions x 1
//   a narrow outer axis        all inner lines x positions x 1
//   a wide outer axis          a strip of inner lines x positions x 1
#pragma once

#include "cuda/divisor.h"
#include "cuda/queue.h"
#include "plan/scan.h"

namespace torch_ext::gpu {

enum Axis : int8_t { kInner, kAlong, kOuter, kAxes, kNoAxis = kAxes };

constexpr int kVectorBytes = 16;

// One operand's part of a tile, in shared memory. It keeps the operand's dtype, its order in
// memory and its alignment to 16 bytes, so that it moves as whole vectors whatever the shape.
struct Image {
  char* data;  // Null if the scan has no such operand.
  char* end;   // Of all the operand's memory.
  DType dtype;

  // In bytes.
  int64_t stride[kAxes];
  int pitch[kAxes];
  int offset;

  // The image moves as planes of rows of strips. A team of lanes takes every so many rows, which
  // all have the same alignment.
  Axis strip_axis;
  int strip_unit;        // A strip has this many bytes for each step on strip_axis.
  int64_t element_step;  // Zero for a contiguous strip; otherwise, bytes between its elements.
  struct Loop {
    Axis axis;
    int pitch;
    int64_t stride;
  } loop[2];  // Rows, then planes.
  Divisor<int> lanes, teams;
  bool is_wide;  // Whether a lane has more to move within a strip than it has strips.
};

// The dimensions that are no axis of a tile. Each at least doubles the number of tiles, which is
// below 2^31. A whole Layout would not fit a kernel's arguments.
struct OtherDims {
  static constexpr int kMax = 30;
  int dims;
  Layout<ScanPlan::kRoles>::Dim dim[kMax];
};

struct Tiling {
  int64_t size[kAxes];  // Of the whole scan.
  int extent[kAxes];    // Of a full tile.
  int run_length;

  // A slot is a run within a tile, numbered inner line first, then run, then outer line. Only where
  // lines are single runs can there be more slots than threads.
  Divisor<int> inner_lines, runs;
  int slots;
  int threads, movers;
  // Whether each power-of-two group of a line's runs starts at a multiple of its size in slots.
  bool is_regular;

  // Tiles are numbered inner axis first, then outer axis, other dimensions and, last, along the
  // lines. The tiles at one place along the lines make a layer.
  Divisor<int> inner_tiles, outer_tiles, layer_tiles;
  int layers;
  int64_t tiles;
  int tile_lines;
  int fan_in;  // See Tree::publish.

  // Shared memory: the images, a state and a flag for each thread, and the tile's number.
  int states_offset, flags_offset, ticket_offset, shared_bytes;

  Image image[ScanPlan::kRoles];  // kInitial is read in place, and has only data and strides.
  OtherDims others;
};

struct OperatorSize {
  int inputs, state_bytes, position_bytes;
};

void plan_tiling(const ScanPlan& plan, const OperatorSize& op, const Hardware& hardware,
                 Tiling& tiling);

}  // namespace torch_ext::gpu
