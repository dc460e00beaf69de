// A block's tile: where it lies, and how its images move between global and shared memory.
#pragma once

#include "cuda/element.h"
#include "cuda/scan/tiling.h"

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

    TORCH_EXT_UNROLLED
    for (int role = 0; role < ScanPlan::kRoles; ++role) others_[role] = 0;
    TORCH_EXT_NOT_UNROLLED
    for (int d = 0; d < tiling.others.dims; ++d) {
      const auto size = uint32_t(tiling.others.dim[d].size);
      TORCH_EXT_UNROLLED
      for (int role = 0; role < ScanPlan::kRoles; ++role) {
        others_[role] += uint32_t(rest) % size * tiling.others.dim[d].stride[role];
      }
      rest = uint32_t(rest) / size;
    }
  }

  // The tile's first line in an operand, at position zero of the whole scan.
  TORCH_EXT_DEVICE char* first_line(const Image& image, int role, int element_bytes) const {
    return image.data + others_[role] * element_bytes + first[kInner] * image.stride[kInner] +
           first[kOuter] * image.stride[kOuter];
  }

  TORCH_EXT_DEVICE int count_on(Axis axis) const {
    if (axis == kNoAxis) return 1;
    return axis == kInner ? count[kInner] : axis == kAlong ? count[kAlong] : count[kOuter];
  }

 private:
  int64_t others_[ScanPlan::kRoles];
};

// An operand's tile in both memories.
class StagedTile {
 public:
  StagedTile() = default;

  TORCH_EXT_DEVICE StagedTile(const Tile& tile, const Image& image, int role, DType dtype)
      : element_bytes_(size_of(dtype)) {
    global_ =
        tile.first_line(image, role, element_bytes_) + tile.first[kAlong] * image.stride[kAlong];
    shared_ = image.offset + (image.element_step == 0 ? misalignment(global_) : 0);
  }

  // Bytes from the start of shared memory.
  TORCH_EXT_DEVICE int locate(const Image& image, int inner, int along, int outer) const {
    return shared_ + inner * image.pitch[kInner] + along * image.pitch[kAlong] +
           outer * image.pitch[kOuter];
  }

  // Loads are only started.
  template <bool kLoad>
  TORCH_EXT_DEVICE void move(const Tile& tile, const Image& image) const {
    int team = thread_index();
    const int lane = image.lanes.split(team);
    if (team >= image.teams) return;
    const int bytes = tile.count_on(image.strip_axis) * image.strip_unit;
    const int rows = tile.count_on(image.loop[0].axis), planes = tile.count_on(image.loop[1].axis);
    TORCH_EXT_NOT_UNROLLED
    for (int strip = team; strip < rows * planes; strip += image.teams) {
      const int plane = planes > 1 ? uint32_t(strip) / uint32_t(rows) : 0;
      const int row = strip - plane * rows;
      char* global = global_ + row * image.loop[0].stride + plane * image.loop[1].stride;
      char* shared =
          shared_memory() + shared_ + row * image.loop[0].pitch + plane * image.loop[1].pitch;
      move_strip<kLoad>(image, shared, global, bytes, lane);
    }
  }

 private:
  using Vector = Pack<uint32_t, kVectorBytes / 4>;

  static TORCH_EXT_DEVICE int misalignment(const char* address) {
    return int(reinterpret_cast<uintptr_t>(address) % kVectorBytes);
  }

  template <bool kLoad, typename T>
  static TORCH_EXT_DEVICE void move_one(char* shared, char* global) {
    if constexpr (kLoad) {
      start_copy(reinterpret_cast<T*>(shared), reinterpret_cast<const T*>(global));
    } else {
      element_at<T>(global) = element_at<T>(shared);
    }
  }

  template <bool kLoad>
  TORCH_EXT_DEVICE void move_element(char* shared, char* global) const {
    if (element_bytes_ == 4) return move_one<kLoad, uint32_t>(shared, global);
    if (element_bytes_ == 2) return move_one<kLoad, uint16_t>(shared, global);
    if (element_bytes_ == 8) return move_one<kLoad, uint64_t>(shared, global);
    if (element_bytes_ == 1) return move_one<kLoad, uint8_t>(shared, global);
    move_one<kLoad, Vector>(shared, global);
  }

  template <bool kLoad>
  TORCH_EXT_DEVICE void move_strip(const Image& image, char* shared, char* global, int bytes,
                                   int lane) const {
    const int lanes = image.lanes.value();
    if (image.element_step != 0) {
      TORCH_EXT_NOT_UNROLLED
      for (int i = lane; i * element_bytes_ < bytes; i += lanes) {
        move_element<kLoad>(shared + i * element_bytes_, global + i * image.element_step);
      }
      return;
    }

    // The vectors that the strip touches. A load may take them whole, inside the operand's memory.
    int begin = -misalignment(global);
    int end = begin + ((bytes - begin + kVectorBytes - 1) & -kVectorBytes);
    if (kLoad ? image.data - global > begin || image.end - global < end : end - begin != bytes) {
      if (begin < 0) begin += kVectorBytes;
      if (end > bytes) end -= kVectorBytes;
      const int head = begin < bytes ? begin : bytes, tail = end > head ? end : head;
      TORCH_EXT_NOT_UNROLLED
      for (int i = lane * element_bytes_; i < head + bytes - tail; i += lanes * element_bytes_) {
        const int at = i < head ? i : i - head + tail;
        move_element<kLoad>(shared + at, global + at);
      }
    }
    TORCH_EXT_NOT_UNROLLED
    for (int at = begin + lane * kVectorBytes; at < end; at += lanes * kVectorBytes) {
      move_one<kLoad, Vector>(shared + at, global + at);
    }
  }

  char* global_;
  int shared_;
  int element_bytes_;
};

}  // namespace torch_ext::gpu
