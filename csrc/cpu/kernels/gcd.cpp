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
constexpr int64_t kElementsPerThread = 3072;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

class Tiling {
 public:
  explicit Tiling(const GcdPlan& plan) : plan_(plan) {
    const auto& layout = plan.layout;
    const Dim* next = layout.dim + 1;
    const Dim* const end = layout.dim + layout.dims;
    columns_ = layout.dim[0];
    for (int role = 0; role < kRoles; ++role) dense_rows_[role] = columns_.stride[role] == 1;
    // Two short dimensions would make a tiny tile.
    if (layout.dims > 2 && columns_.size * next->size <= kFoldedColumns) {
      for (int role = 0; role < kRoles; ++role) {
        for (int i = 0; i < columns_.size; ++i) offset_[role][i] = i * columns_.stride[role];
      }
      while (next + 1 < end && columns_.size * next->size <= kFoldedColumns) fold(*next++);
    }
    const Dim* const transposed = is_folded_ ? nullptr : find_transposed(next, end);
    const Dim* const rows = transposed ? transposed : next;
    if (rows != end) rows_ = *rows;

    const int64_t least_height = transposed ? std::min(kTransposedRows, rows_.size) : 1;
    width_ = std::min(columns_.size, kTileElements / least_height);
    height_ = std::min(rows_.size, kTileElements / width_);
    across_ = divide_up(columns_.size, width_);
    down_ = divide_up(rows_.size, height_);
    for (; next != end; ++next) {
      if (next != rows) matrices_.add(*next);
    }
  }

  int64_t tiles() const { return across_ * down_ * matrices_.count(); }

  // Returns whether every result is within the plan's limit.
  bool compute(int64_t tile) const {
    const int64_t column = tile % across_ * width_, row = tile / across_ % down_ * height_;
    const int64_t width = std::min(width_, columns_.size - column);
    const int64_t height = std::min(height_, rows_.size - row);
    int64_t offset[kRoles];
    matrices_.locate(tile / across_ / down_, 0, offset);

    alignas(64) char buffer[kRoles][kTileElements * sizeof(uint64_t)];
    char *corner[kRoles] = {}, *run[kRoles] = {};
    for (int role = 0; role < kRoles; ++role) {
      const auto [data, dtype] = plan_.operand[role];
      if (data == nullptr) continue;
      offset[role] += row * rows_.stride[role] + column * columns_.stride[role];
      corner[role] = static_cast<char*>(data) + offset[role] * size_of(dtype);
      const bool is_run = dense_rows_[role] && (height == 1 || rows_.stride[role] == width);
      run[role] = is_run ? corner[role] : buffer[role];
    }
    for (const int role : {GcdPlan::kA, GcdPlan::kB}) {
      if (run[role] != corner[role]) stage(role, corner[role], run[role], height, width);
    }
    if (!gcd_run(plan_, run, height * width)) return false;
    constexpr int kOutput = GcdPlan::kOutput;
    if (run[kOutput] != corner[kOutput])
      stage(kOutput, corner[kOutput], run[kOutput], height, width);
    return true;
  }

 private:
  // Makes a dimension part of the columns, which are then found through a table.
  void fold(const Dim& dim) {
    for (int role = 0; role < kRoles; ++role) {
      int64_t* offset = offset_[role];
      for (int64_t i = columns_.size; i < columns_.size * dim.size; ++i) {
        offset[i] = offset[i - columns_.size] + dim.stride[role];
      }
      dense_rows_[role] &= dim.stride[role] == columns_.size;
    }
    columns_.size *= dim.size;
    is_folded_ = true;
  }

  // The dimension along which an input's elements lie closest, if that is not the columns.
  const Dim* find_transposed(const Dim* first, const Dim* end) const {
    for (const int role : {GcdPlan::kA, GcdPlan::kB}) {
      const Dim* closest = &columns_;
      for (const Dim* dim = first; dim != end; ++dim) {
        const bool fills_a_tile = dim == first || dim->size * columns_.size > kFoldedColumns;
        if (fills_a_tile && 0 < dim->stride[role] && dim->stride[role] < closest->stride[role]) {
          closest = dim;
        }
      }
      if (closest != &columns_) return closest;
    }
    return nullptr;
  }

  // Copies a tile of an input to its run, or the output's run to its tile.
  void stage(int role, char* corner, char* run, int64_t height, int64_t width) const {
    const DType dtype = plan_.operand[role].dtype;
    const bool is_output = role == GcdPlan::kOutput;
    if (!is_folded_) {
      const Matrix tile{corner, dtype, rows_.stride[role], columns_.stride[role]};
      const Matrix packed{run, dtype, width, 1};
      return copy_matrix(is_output ? tile : packed, is_output ? packed : tile, height, width);
    }
    with_integer_type(dtype, [=, offset = offset_[role], stride = rows_.stride[role]](auto tag) {
      using T = std::make_unsigned_t<typename decltype(tag)::type>;
      for (int64_t row = 0; row < height; ++row) {
        T* spread = reinterpret_cast<T*>(corner) + row * stride;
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
  Dim columns_, rows_{1, {}};
  Layout<kRoles> matrices_;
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
    for (int64_t tile = tiles * thread / threads; tile < tiles * (thread + 1) / threads; ++tile) {
      if (!tiling.compute(tile)) return fits.store(false);
    }
  });
  return fits;
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
