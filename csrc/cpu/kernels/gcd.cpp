// Cuts any layout into tiles of rows and columns, and turns each tile into one run: an operand is
// used in place where the tile is contiguous in it, and otherwise goes through a buffer.

#include "cpu/gcd.h"

#include <algorithm>
#include <atomic>

#include "cpu/kernels/gcd_run.h"
#include "cpu/kernels/staging.h"
#include "cpu/kernels/vector.h"
#include "cpu/parallel.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

constexpr int kRoles = GcdPlan::kRoles;
using Dim = Layout<kRoles>::Dim;

constexpr int64_t kTileElements = 4 * kGcdChunk;
// Where an input is transposed, a tile takes whole cache lines of it and of the others.
constexpr int64_t kTransposedRows = 32;
constexpr int64_t kFoldedColumns = 512;
// Fewer elements are likely to be in cache, where prefetching only costs.
constexpr int64_t kUncachedElements = 1 << 19;
constexpr int64_t kElementsPerThread = 3072;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Moves inwards the dimensions along which some operand stays within a cache line, so that a tile
// uses all of each line that it touches.
Layout<kRoles> ordered_for_tiles(Layout<kRoles> layout) {
  constexpr int64_t kLineElements = 16;
  const auto least_stride = [&](const Dim& dim) {
    int64_t least = kLineElements;
    for (int role = 0; role < kRoles; ++role) {
      if (dim.stride[role] != 0 && layout.dim[0].stride[role] != 0) {
        least = std::min(least, dim.stride[role]);
      }
    }
    return least;
  };
  for (int i = 2; i < layout.dims; ++i) {
    for (int j = i; j > 1 && least_stride(layout.dim[j]) < least_stride(layout.dim[j - 1]); --j) {
      std::swap(layout.dim[j], layout.dim[j - 1]);
    }
  }
  return layout;
}

class Tiling {
 public:
  explicit Tiling(const GcdPlan& plan) : plan_(plan), layout_(ordered_for_tiles(plan.layout)) {
    const Dim* next = layout_.dim + 1;
    const Dim* const end = layout_.dim + layout_.dims;
    columns_ = layout_.dim[0];
    for (int role = 0; role < kRoles; ++role) dense_rows_[role] = columns_.stride[role] == 1;
    // Two short dimensions would make a tiny tile.
    while (next + 1 < end && columns_.size * next->size <= kFoldedColumns) fold(*next++);
    if (next != end) rows_ = *next++;
    first_outer_ = static_cast<int>(next - layout_.dim);

    int64_t least_height = 1;
    for (int role = 0; role < kRoles && !is_folded_; ++role) {
      if (0 < rows_.stride[role] && rows_.stride[role] < columns_.stride[role]) {
        least_height = std::min(kTransposedRows, rows_.size);
      }
    }
    width_ = std::min(columns_.size, kTileElements / least_height);
    height_ = std::min(rows_.size, kTileElements / width_);
    across_ = divide_up(columns_.size, width_);
    down_ = divide_up(rows_.size, height_);
  }

  int64_t tiles() const { return across_ * down_ * layout_.count(first_outer_); }

  // Returns whether every result in these tiles is within the plan's limit.
  bool compute(int64_t first, int64_t end) const {
    const bool prefetches = layout_.count() >= kUncachedElements;
    for (Tile next = tile_at(first); first < end;) {
      const Tile tile = next;
      Prefetcher prefetcher(tile.height * tile.width);
      if (++first < end) next = tile_at(first);
      if (first < end && prefetches) {
        for (int role = 0; role < kRoles; ++role) {
          if (next.corner[role] == nullptr || (is_folded_ && !dense_rows_[role])) continue;
          prefetcher.add(matrix_of(next, role), next.height, next.width);
        }
      }
      if (!compute(tile, prefetcher)) return false;
    }
    return true;
  }

 private:
  struct Tile {
    int64_t height, width;
    char* corner[kRoles];  // Null for a constant.
  };

  Tile tile_at(int64_t index) const {
    const int64_t column = index % across_ * width_, row = index / across_ % down_ * height_;
    Tile tile{std::min(height_, rows_.size - row), std::min(width_, columns_.size - column), {}};
    int64_t offset[kRoles];
    layout_.locate(index / across_ / down_, first_outer_, offset);
    for (int role = 0; role < kRoles; ++role) {
      const auto [data, dtype] = plan_.operand[role];
      offset[role] += row * rows_.stride[role] + column * columns_.stride[role];
      if (data) tile.corner[role] = static_cast<char*>(data) + offset[role] * size_of(dtype);
    }
    return tile;
  }

  Matrix matrix_of(const Tile& tile, int role) const {
    return {tile.corner[role], plan_.operand[role].dtype, rows_.stride[role],
            columns_.stride[role]};
  }

  bool compute(const Tile& tile, Prefetcher& next) const {
    alignas(64) char buffer[kRoles][kTileElements * sizeof(uint64_t)];
    char* run[kRoles];
    for (int role = 0; role < kRoles; ++role) {
      const bool is_run =
          dense_rows_[role] && (tile.height == 1 || rows_.stride[role] == tile.width);
      run[role] = is_run || tile.corner[role] == nullptr ? tile.corner[role] : buffer[role];
    }
    stage(tile, GcdPlan::kA, run[GcdPlan::kA]);
    stage(tile, GcdPlan::kB, run[GcdPlan::kB]);
    if (!gcd_run(plan_, run, tile.height * tile.width, next)) return false;
    stage(tile, GcdPlan::kOutput, run[GcdPlan::kOutput]);
    return true;
  }

  // Makes a dimension part of the columns, which are then found through a table.
  void fold(const Dim& dim) {
    for (int role = 0; role < kRoles; ++role) {
      int64_t* offset = offset_[role];
      for (int64_t i = 0; i < columns_.size && !is_folded_; ++i)
        offset[i] = i * columns_.stride[role];
      for (int64_t i = columns_.size; i < columns_.size * dim.size; ++i) {
        offset[i] = offset[i - columns_.size] + dim.stride[role];
      }
      dense_rows_[role] &= dim.stride[role] == columns_.size;
    }
    columns_.size *= dim.size;
    is_folded_ = true;
  }

  // Copies a tile of an input to its run, or the output's run to its tile.
  void stage(const Tile& tile, int role, char* run) const {
    if (run == tile.corner[role]) return;
    const Matrix matrix = matrix_of(tile, role);
    const bool is_output = role == GcdPlan::kOutput;
    const int64_t height = tile.height, width = tile.width;
    if (!is_folded_ || dense_rows_[role]) {
      const Matrix packed{run, matrix.dtype, width, 1};
      return copy_matrix(is_output ? matrix : packed, is_output ? packed : matrix, height, width);
    }
    with_integer_type(matrix.dtype, [=, offset = offset_[role]](auto tag) {
      using T = std::make_unsigned_t<typename decltype(tag)::type>;
      for (int64_t row = 0; row < height; ++row) {
        T* spread = static_cast<T*>(matrix.data) + row * matrix.row_stride;
        T* packed = reinterpret_cast<T*>(run) + row * width;
        if (is_output) {
          for (int64_t i = 0; i < width; ++i) store(spread + offset[i], load<T>(packed + i));
        } else {
          for (int64_t i = 0; i < width; ++i) store(packed + i, load<T>(spread + offset[i]));
        }
      }
    });
  }

  const GcdPlan& plan_;
  const Layout<kRoles> layout_;
  Dim columns_, rows_{1, {}};
  int first_outer_;         // The first dimension of layout_ beyond the rows.
  int64_t width_, height_;  // Of a whole tile.
  int64_t across_, down_;   // Tiles in a matrix.
  bool dense_rows_[kRoles];
  bool is_folded_ = false;
  int64_t offset_[kRoles][kFoldedColumns];
};

}  // namespace

bool gcd(const GcdPlan& plan) {
  const Tiling tiling(plan);
  const int64_t tiles = tiling.tiles();
  const int threads = threads_for(plan.layout.count(), kElementsPerThread);
  std::atomic<bool> fits{true};
  run_on_threads(threads, [&](int thread) {
    if (!tiling.compute(tiles * thread / threads, tiles * (thread + 1) / threads)) fits = false;
  });
  return fits;
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
