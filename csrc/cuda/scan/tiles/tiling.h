// How a scan is cut into tiles, one for each block. The host decides; the kernel only follows.
//
// A line is the elements along the scanned axis. A tile is a box with three axes: one along the
// lines, and two across them. On the inner axis, neighbouring lines lie closer in memory than a
// line's own positions do; its extent is 1 if the tensor has no such axis. Each thread takes a run:
// consecutive positions of one line. Typical tiles, as inner x along x outer:
//
//   rows, or one long line     1 x positions x several lines, or 1 x positions x 1
//   a few columns              all columns x positions x 1
//   many columns               some adjacent columns x positions x 1
#pragma once

#include "cuda/divisor.h"
#include "cuda/queue.h"
#include "plan/scan.h"

namespace torch_ext::gpu {

enum Axis : int8_t { kInner, kAlong, kOuter, kAxes, kNoAxis = kAxes };

constexpr int kVectorBytes = 16;

// An image is one operand's part of a tile, in shared memory. It keeps the operand's dtype, its
// order in memory and its alignment to 16 bytes, so that it moves as whole vectors whatever the
// shape.
struct Image {
  char* data;  // Null if the scan has no such operand.
  char* end;   // The end of the whole operand's memory.
  DType dtype;
  int8_t element_bytes;

  // In bytes.
  int64_t stride[kAxes];  // In global memory.
  int pitch[kAxes];       // In shared memory.
  int offset;             // From the start of shared memory.

  // The image is copied as planes of rows, and each row is a strip: elements that lie evenly
  // spaced, usually side by side. A strip is copied in units, which are aligned vectors if it is
  // contiguous, and otherwise its elements.
  Axis strip_axis;
  int strip_unit;        // A strip has this many bytes for each step on strip_axis.
  int64_t element_step;  // Zero for a contiguous strip; otherwise, bytes between its elements.
  struct Loop {
    Axis axis;
    int pitch;
    int64_t stride;
  } loop[2];                 // Rows, then planes.
  Divisor<int> units, rows;  // The most units in a strip, and the most rows in a plane.
  int rows_at_once;          // How many whole strips the threads copy at once; at least one.
  bool is_simple;            // Whether there is one plane, of contiguous and aligned strips.
};

// The tensor's dimensions other than a tile's three axes. Each at least doubles the number of
// tiles, which is below 2^31, so kMax suffices. A whole Layout would not fit a kernel's arguments.
struct OtherDims {
  static constexpr int kMax = 30;
  int dims;
  struct Dim {
    Divisor<int> size;
    int64_t stride[ScanPlan::kRoles];  // In bytes.
  } dim[kMax];
};

struct Tiling {
  int64_t size[kAxes];  // Of the whole scan.
  int extent[kAxes];    // Of a full tile.
  int run_length;

  // A slot is a run within a tile, numbered inner line first, then run, then outer line. Only where
  // lines are single runs can there be more slots than threads.
  Divisor<int> inner_lines, runs, tile_lines;
  int slots;
  int threads;

  // Tiles are numbered inner axis first, then outer axis, other dimensions and, last, along the
  // lines. The tiles at one place along the lines make a layer.
  Divisor<int> inner_tiles, outer_tiles, layer_tiles;
  int layers;
  int64_t tiles;
  int fan_in;  // See Tree::publish.

  // Shared memory holds the images, the tree's nodes and the tile's number.
  int nodes_offset, ticket_offset, shared_bytes;

  // kInitial and kFinal stay in global memory, and have only data, a dtype and strides.
  Image image[ScanPlan::kRoles];
  // The ScanPlan::Role of each operand in shared memory: first those that are read, then those that
  // are written.
  int8_t staged[ScanPlan::kRoles];
  int read_count, staged_count;
  OtherDims others;
};

// The index in shared memory of node i of the tree (tree.h). The gaps spread nodes that are a power
// of two apart over the banks of shared memory.
TORCH_EXT_HOST_DEVICE constexpr int padded_index(int i) { return i + (i >> 4); }

void plan_tiling(const ScanPlan& plan, int node_bytes, const Hardware& hardware, Tiling& tiling);

}  // namespace torch_ext::gpu
