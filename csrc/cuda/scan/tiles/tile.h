// Where a block's tile lies in the whole scan. tiling.h defines tiles, their axes and layers.
#pragma once

#include "cuda/scan/tiles/tiling.h"

namespace torch_ext::gpu {

class Tile {
 public:
  int number;
  int layer;
  int64_t first[kAxes];  // In memory's order, even in a reverse scan.
  int count[kAxes];

  TORCH_EXT_DEVICE Tile(const Tiling& tiling, int tile_number, bool reverse)
      : number(tile_number), layer(tile_number) {
    int rest = tiling.layer_tiles.split(layer);
    first[kAlong] = int64_t{layer} * tiling.extent[kAlong];
    first[kInner] = int64_t{tiling.inner_tiles.split(rest)} * tiling.extent[kInner];
    first[kOuter] = int64_t{tiling.outer_tiles.split(rest)} * tiling.extent[kOuter];
    TORCH_EXT_UNROLLED
    for (int axis = 0; axis < kAxes; ++axis) {
      const int64_t left = tiling.size[axis] - first[axis];
      count[axis] = left < tiling.extent[axis] ? int(left) : tiling.extent[axis];
    }
    if (reverse) first[kAlong] = tiling.size[kAlong] - first[kAlong] - count[kAlong];
    others_ = rest;
  }

  // The address in an operand of position zero of the tile's first line.
  TORCH_EXT_DEVICE char* first_line(const Tiling& tiling, int role) const {
    const Image& image = tiling.image[role];
    char* address =
        image.data + first[kInner] * image.stride[kInner] + first[kOuter] * image.stride[kOuter];
    int rest = others_;
    TORCH_EXT_NOT_UNROLLED
    for (int d = 0; d < tiling.others.dims; ++d) {
      const OtherDims::Dim& dim = tiling.others.dim[d];
      address += dim.size.split(rest) * dim.stride[role];
    }
    return address;
  }

  TORCH_EXT_DEVICE int count_on(Axis axis) const {
    // Choosing among the members themselves would make AMD's compiler keep them on the stack.
    const int inner = count[kInner], along = count[kAlong], outer = count[kOuter];
    return axis == kInner ? inner : axis == kAlong ? along : axis == kOuter ? outer : 1;
  }

 private:
  int others_;  // The flat index over Tiling::others.
};

}  // namespace torch_ext::gpu
