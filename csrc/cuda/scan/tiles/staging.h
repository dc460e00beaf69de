// Copies a tile's images between global and shared memory. tiling.h says what an image is.
#pragma once

#include "cuda/element.h"
#include "cuda/scan/tiles/tile.h"

namespace torch_ext::gpu {

// One operand's part of a tile, in global and in shared memory. The block's threads share out the
// units (see Image) in which it is copied.
class StagedTile {
 public:
  TORCH_EXT_DEVICE StagedTile(const Tiling& tiling, const Tile& tile, int role)
      : tile_(tile),
        image_(tiling.image[role]),
        global_(tile.first_line(tiling, role) + tile.first[kAlong] * image_.stride[kAlong]) {}

  // Bytes from Image::offset to the first element, so that the element has the same alignment in
  // shared memory as in global memory.
  TORCH_EXT_DEVICE int shift() const {
    return image_.element_step == 0 ? misalignment(global_) : 0;
  }

  // Copies to shared memory if kLoad, and otherwise back. Loads may be under way until
  // finish_copies().
  template <bool kLoad>
  TORCH_EXT_DEVICE void copy() const {
    if (image_.is_simple && strip_bytes() % kVectorBytes == 0) {
      if constexpr (kLoad && !can_start_copy(kVectorBytes)) {
        copy_units<kLoad, Vector, true>();
      } else {
        copy_rows<kLoad>();
      }
    } else if (image_.element_step == 0 || image_.element_bytes == kVectorBytes) {
      copy_units<kLoad, Vector, false>();
    } else if (image_.element_bytes == 8) {
      copy_units<kLoad, uint64_t, false>();
    } else {
      with_word_type([&](auto tag) { copy_units<kLoad, typename decltype(tag)::type, false>(); });
    }
  }

 private:
  // Not a struct, which AMD's compiler would copy through private memory.
  using Vector = __uint128_t;

  struct Place {
    int shared;
    char* global;
  };

  static TORCH_EXT_DEVICE int misalignment(const char* address) {
    return int(reinterpret_cast<uintptr_t>(address) % kVectorBytes);
  }

  TORCH_EXT_DEVICE int strip_bytes() const {
    return tile_.count_on(image_.strip_axis) * image_.strip_unit;
  }

  // Calls visit(Tag<T>{}), where T is an unsigned integer of an element's size, up to four bytes.
  template <typename Visit>
  TORCH_EXT_DEVICE void with_word_type(Visit visit) const {
    if (image_.element_bytes >= 4) return visit(Tag<uint32_t>{});
    return image_.element_bytes == 2 ? visit(Tag<uint16_t>{}) : visit(Tag<uint8_t>{});
  }

  template <bool kLoad, typename T>
  static TORCH_EXT_DEVICE void copy_one(Place place) {
    char* shared = shared_memory() + place.shared;
    if constexpr (!kLoad) {
      element_at<T>(place.global) = element_at<T>(shared);
    } else if constexpr (can_start_copy(sizeof(T))) {
      start_copy<sizeof(T)>(shared, place.global);
    } else {
      element_at<T>(shared) = element_at<T>(place.global);
    }
  }

  // The usual case, with no division in its loops. Short rows are copied several at a time.
  template <bool kLoad>
  TORCH_EXT_DEVICE void copy_rows() const {
    const Image::Loop& rows = image_.loop[0];
    const int bytes = strip_bytes(), row_count = tile_.count_on(rows.axis);
    const int step = thread_count() * kVectorBytes, teams = image_.rows_at_once;
    int row = thread_index();
    const int first = image_.units.split(row) * kVectorBytes;
    if (row >= teams) return;
    Place strip{image_.offset + row * rows.pitch + first, global_ + row * rows.stride + first};
    const int pitch = teams * rows.pitch;
    const int64_t stride = teams * rows.stride;
    TORCH_EXT_NOT_UNROLLED
    for (; row < row_count; row += teams, strip = {strip.shared + pitch, strip.global + stride}) {
      TORCH_EXT_NOT_UNROLLED
      for (int at = 0; at < bytes - first; at += step) {
        copy_one<kLoad, Vector>({strip.shared + at, strip.global + uint32_t(at)});
      }
    }
  }

  template <bool kLoad, typename Unit, bool kIsSimple>
  TORCH_EXT_DEVICE void copy_units() const {
    const Image::Loop &rows = image_.loop[0], &planes = image_.loop[1];
    const int bytes = strip_bytes(), row_count = tile_.count_on(rows.axis);
    const int strips = kIsSimple ? row_count : image_.rows.value() * tile_.count_on(planes.axis);
    const int count = strips * image_.units.value();
    const int shared = image_.offset + (kIsSimple ? 0 : shift());

    // Sets `place`, and returns whether the caller should copy a whole unit there. If only a part
    // of the unit may be copied, this copies that part itself.
    const auto find = [&](int unit, Place& place) {
      int plane = unit;
      int at = image_.units.split(plane) * int(sizeof(Unit));
      if constexpr (kIsSimple) {
        place = {shared + plane * rows.pitch + at, global_ + plane * rows.stride + at};
        return at < bytes;
      } else {
        const int row = image_.rows.split(plane);
        const Place strip{shared + row * rows.pitch + plane * planes.pitch,
                          global_ + row * rows.stride + plane * planes.stride};
        if (row >= row_count) return false;
        if (sizeof(Unit) < kVectorBytes || image_.element_step != 0) {
          place = {strip.shared + at, strip.global + at / sizeof(Unit) * image_.element_step};
          return at < bytes;
        }
        at -= misalignment(strip.global);
        place = {strip.shared + at, strip.global + at};
        if (at >= bytes) return false;
        // A load may take more than its strip, while it stays within the operand's memory.
        if (kLoad ? place.global >= image_.data && place.global + kVectorBytes <= image_.end
                  : at >= 0 && at + kVectorBytes <= bytes) {
          return true;
        }
        const int end = at + kVectorBytes < bytes ? at + kVectorBytes : bytes;
        with_word_type([&](auto tag) {
          using T = typename decltype(tag)::type;
          TORCH_EXT_NOT_UNROLLED
          for (int i = at < 0 ? 0 : at; i < end; i += sizeof(T)) {
            copy_one<kLoad, T>({strip.shared + i, strip.global + i});
          }
        });
        return false;
      }
    };

    // A synchronous load stalls the thread when its value is used, so several are started first.
    constexpr int kLoads = kLoad && !can_start_copy(sizeof(Unit)) ? 4 : 1;
    TORCH_EXT_NOT_UNROLLED
    for (int unit = thread_index(); unit < count; unit += kLoads * thread_count()) {
      Place place[kLoads];
      if constexpr (kLoads == 1) {
        if (find(unit, place[0])) copy_one<kLoad, Unit>(place[0]);
      } else {
        bool is_whole[kLoads];
        Unit held[kLoads] = {};
        TORCH_EXT_UNROLLED
        for (int i = 0; i < kLoads; ++i) {
          const int next = unit + i * thread_count();
          is_whole[i] = next < count && find(next, place[i]);
          if (is_whole[i]) held[i] = element_at<Unit>(place[i].global);
        }
        TORCH_EXT_UNROLLED
        for (int i = 0; i < kLoads; ++i) {
          if (is_whole[i]) element_at<Unit>(shared_memory() + place[i].shared) = held[i];
        }
      }
    }
  }

  const Tile& tile_;
  const Image& image_;
  char* global_;
};

// All operands of a tile. The loops over them are not unrolled, since a copy takes much code.
class StagedOperands {
 public:
  // Starts to copy the inputs to shared memory.
  TORCH_EXT_DEVICE StagedOperands(const Tiling& tiling, const Tile& tile)
      : tiling_(tiling), tile_(tile) {
    TORCH_EXT_NOT_UNROLLED
    for (int i = 0; i < tiling.staged_count; ++i) {
      const int role = tiling.staged[i];
      const StagedTile staged(tiling, tile, role);
      shifts_ |= uint32_t(staged.shift()) << 4 * role;
      if (i < tiling.read_count) staged.copy<true>();
    }
  }

  TORCH_EXT_DEVICE void write_back(bool reverse) const {
    const Tile tile(tiling_, not_hoisted(tile_.number), reverse);
    TORCH_EXT_NOT_UNROLLED
    for (int i = tiling_.read_count; i < tiling_.staged_count; ++i) {
      StagedTile(tiling_, tile, tiling_.staged[i]).copy<false>();
    }
  }

  // An element's distance in bytes from the start of shared memory.
  TORCH_EXT_DEVICE int locate(int role, int inner, int along, int outer) const {
    const Image& image = tiling_.image[role];
    return image.offset + (shifts_ >> 4 * role & 15) + inner * image.pitch[kInner] +
           along * image.pitch[kAlong] + outer * image.pitch[kOuter];
  }

 private:
  static_assert(ScanPlan::kRoles <= 8);

  const Tiling& tiling_;
  const Tile& tile_;
  uint32_t shifts_ = 0;  // Each operand's StagedTile::shift(), in four bits per ScanPlan::Role.
};

}  // namespace torch_ext::gpu
