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
    const Image::Loop &rows = image.loop[0], &planes = image.loop[1];
    const int teams = image.teams.value(), row_count = tile.count_on(rows.axis);
    int team = thread_index();
    const int lane = image.lanes.split(team);
    if (team >= teams || team >= row_count) return;
    const Steps down{image.teams.quotient(row_count - team + teams - 1), teams * rows.pitch,
                     teams * rows.stride};
    const int bytes = tile.count_on(image.strip_axis) * image.strip_unit;
    Place place{shared_memory() + shared_ + team * rows.pitch, global_ + team * rows.stride};
    TORCH_EXT_NOT_UNROLLED
    for (int plane = tile.count_on(planes.axis); plane > 0; --plane) {
      move_strips<kLoad>(image, place, bytes, lane, down);
      place = place.after(planes.pitch, planes.stride);
    }
  }

 private:
  // Not a struct, which AMD's compiler would copy through private memory.
  using Vector = __uint128_t;

  struct Place {
    char *shared, *global;

    TORCH_EXT_DEVICE Place after(int pitch, int64_t stride) const {
      return {shared + pitch, global + stride};
    }
  };

  struct Steps {
    int count, pitch;
    int64_t stride;
  };

  static TORCH_EXT_DEVICE int misalignment(const char* address) {
    return int(reinterpret_cast<uintptr_t>(address) % kVectorBytes);
  }

  // Several loads are under way before the first is used, even where start_copy is a plain one.
  template <bool kLoad, typename T>
  static TORCH_EXT_DEVICE void move_series(Place place, const Steps& steps) {
    constexpr int kBatch = 4;
    const auto move_batch = [&](auto size) {
      [[maybe_unused]] T held[size];
      Place from = place;
      TORCH_EXT_UNROLLED
      for (int i = 0; i < size; ++i, from = from.after(steps.pitch, steps.stride)) {
        if constexpr (kLoad && can_start_copy(sizeof(T))) {
          start_copy<sizeof(T)>(from.shared, from.global);
        } else {
          held[i] = element_at<T>(kLoad ? from.global : from.shared);
        }
      }
      TORCH_EXT_UNROLLED
      for (int i = 0; i < size; ++i, place = place.after(steps.pitch, steps.stride)) {
        if constexpr (!kLoad || !can_start_copy(sizeof(T))) {
          element_at<T>(kLoad ? place.shared : place.global) = held[i];
        }
      }
    };
    int left = steps.count;
    TORCH_EXT_NOT_UNROLLED
    for (; left >= kBatch; left -= kBatch) move_batch(std::integral_constant<int, kBatch>{});
    TORCH_EXT_NOT_UNROLLED
    for (; left > 0; --left) move_batch(std::integral_constant<int, 1>{});
  }

  // Moves vectors, or elements.
  template <bool kLoad>
  TORCH_EXT_DEVICE void move_units(bool as_vectors, Place place, const Steps& steps) const {
    if (as_vectors || element_bytes_ == kVectorBytes) {
      return move_series<kLoad, Vector>(place, steps);
    }
    if (element_bytes_ == 4) return move_series<kLoad, uint32_t>(place, steps);
    if (element_bytes_ == 2) return move_series<kLoad, uint16_t>(place, steps);
    if (element_bytes_ == 8) return move_series<kLoad, uint64_t>(place, steps);
    move_series<kLoad, uint8_t>(place, steps);
  }

  // This lane's share of the strip at `first`, and of those `down` from it.
  template <bool kLoad>
  TORCH_EXT_DEVICE void move_strips(const Image& image, Place first, int bytes, int lane,
                                    const Steps& down) const {
    const int lanes = image.lanes.value();
    const bool as_vectors = image.element_step == 0;
    int begin = 0, end = bytes, units;
    if (as_vectors) {
      begin = -misalignment(first.global);
      end = begin + ((bytes - begin + kVectorBytes - 1) & -kVectorBytes);
      // A load may take more than its strip, while it stays within the operand's memory.
      const char* last = first.global + (down.count - 1) * down.stride;
      if (kLoad ? image.data - first.global > begin : begin < 0) begin += kVectorBytes;
      if (kLoad ? image.end - last < end : end > bytes) end -= kVectorBytes;
      units = end > begin ? (end - begin) / kVectorBytes : 0;
    } else {
      units = bytes / element_bytes_;
    }
    const int pitch = as_vectors ? kVectorBytes : element_bytes_;
    const int64_t stride = as_vectors ? kVectorBytes : image.element_step;
    const Steps across{image.lanes.quotient(units - lane + lanes - 1), lanes * pitch,
                       lanes * stride};
    const Steps inner = image.is_wide ? across : down, outer = image.is_wide ? down : across;
    Place place = first.after(begin + lane * pitch, begin + lane * stride);
    TORCH_EXT_NOT_UNROLLED
    for (int i = outer.count; i > 0; --i, place = place.after(outer.pitch, outer.stride)) {
      move_units<kLoad>(as_vectors, place, inner);
    }

    // The elements before the first vector and after the last.
    const int head = begin < 0 ? 0 : begin < bytes ? begin : bytes;
    const int tail = end > bytes ? bytes : end > head ? end : head;
    TORCH_EXT_NOT_UNROLLED
    for (int i = lane * element_bytes_; i < head + bytes - tail; i += lanes * element_bytes_) {
      const int at = i < head ? i : i - head + tail;
      move_units<kLoad>(false, first.after(at, at), down);
    }
  }

  char* global_;
  int shared_;
  int element_bytes_;
};

}  // namespace torch_ext::gpu
