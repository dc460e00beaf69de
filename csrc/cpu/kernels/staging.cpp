#include "cpu/kernels/staging.h"

#include <algorithm>
#include <cstring>

#include "cpu/kernels/half.h"
#include "math/complex.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

// ---- Changing the type of contiguous elements ----

using Conversion = void (*)(void* to, const void* from, int64_t count);

// Rounds as static_cast does, but vectorises without AVX-512.
double to_double(int64_t x) {
  const uint64_t raised = static_cast<uint64_t>(x) ^ uint64_t { 1 } << 63;
  const double high = bit_cast<double>(bits_of(0x1p84) | raised >> 32);
  const double low = bit_cast<double>(bits_of(0x1p52) | (raised & UINT32_MAX));
  return (high - (0x1p84 + 0x1p63 + 0x1p52)) + low;
}

template <typename To, typename From, int kParts = 1>
void cast(void* __restrict to, const void* __restrict from, int64_t count) {
  for (int64_t i = 0; i < count * kParts; ++i) {
    const From x = load<From>(static_cast<const From*>(from) + i);
    if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
      store<To>(static_cast<To*>(to) + i, truncated(x));
    } else if constexpr (std::is_same_v<To, double> && std::is_same_v<From, int64_t>) {
      store(static_cast<To*>(to) + i, to_double(x));
    } else {
      store(static_cast<To*>(to) + i, static_cast<To>(x));
    }
  }
}

template <typename To, typename From, To (*kConvert)(From)>
void by_register(void* to, const void* from, int64_t count) {
  auto* out = static_cast<ElementOf<To>*>(to);
  auto* in = static_cast<const ElementOf<From>*>(from);
  int64_t i = 0;
  _Pragma("GCC unroll 4") for (; i + kLanesOf<To> <= count; i += kLanesOf<To>) {
    store(out + i, kConvert(load<From>(in + i)));
  }
  if (i == count) return;
  From tail{};
  std::memcpy(&tail, in + i, (count - i) * sizeof(*in));
  const To result = kConvert(tail);
  std::memcpy(out + i, &result, (count - i) * sizeof(*out));
}

void to_complex(void* to, const void* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    static_cast<Complex<double>*>(to)[i] = {static_cast<const double*>(from)[i], 0};
  }
}

void to_real(void* to, const void* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    static_cast<double*>(to)[i] = static_cast<const Complex<double>*>(from)[i].re;
  }
}

// One step from one dtype towards another. Rare pairs take several.
struct Hop {
  DType result;
  Conversion convert;
};

Hop hop_from_integer(DType from, DType to) {
  return with_integer_type(from, [to](auto tag) -> Hop {
    using From = typename decltype(tag)::type;
    if (to == DType::Float32 || is_half(to)) return {DType::Float32, cast<float, From>};
    if (!is_integer(to)) return {DType::Float64, cast<double, From>};
    if constexpr (std::is_same_v<From, uint8_t> || std::is_same_v<From, int32_t>) {
      using Few = Vector<From, kVectorBytes / 8>;
      if (size_of(to) == 8) return {to, by_register<Vector<int64_t>, Few, convert<int64_t, Few>>};
    }
    return with_integer_type(to, [to](auto tag) -> Hop {
      return {to, cast<std::make_unsigned_t<typename decltype(tag)::type>, From>};
    });
  });
}

Hop next_hop(DType from, DType to) {
  switch (from) {
    case DType::Float16:
      return {DType::Float32, by_register<Floats, Halves, Float16Format::widen>};
    case DType::BFloat16:
      return {DType::Float32, by_register<Floats, Halves, BFloat16Format::widen>};
    case DType::Float32:
      if (to == DType::Float16) return {to, by_register<Halves, Floats, Float16Format::narrow>};
      if (to == DType::BFloat16) return {to, by_register<Halves, Floats, BFloat16Format::narrow>};
      return {DType::Float64, cast<double, float>};
    case DType::Float64:
      if (is_integer(to)) return {DType::Int64, cast<int64_t, double>};
      if (is_complex(to)) return {DType::Complex128, to_complex};
      return {DType::Float32, cast<float, double>};
    case DType::Complex64:
      return {DType::Complex128, cast<double, float, 2>};
    case DType::Complex128:
      if (to == DType::Complex64) return {to, cast<float, double, 2>};
      return {DType::Float64, to_real};
    default:  // Anything but an integer traps there.
      return hop_from_integer(from, to);
  }
}

constexpr int64_t kBufferBytes = 8192;

char* element(const Matrix& matrix, int64_t row, int64_t column) {
  return static_cast<char*>(matrix.data) +
         (row * matrix.row_stride + column * matrix.column_stride) * size_of(matrix.dtype);
}

Matrix part_of(const Matrix& matrix, int64_t row, int64_t column) {
  return {element(matrix, row, column), matrix.dtype, matrix.row_stride, matrix.column_stride};
}

// ---- Moving elements of one type between strides ----

// Transposes as many 16-byte rows as they have lanes.
template <typename T>
TORCH_EXT_INLINE void transpose_square(T* to, int64_t to_stride, const T* from, int64_t stride) {
  constexpr int kSide = 16 / sizeof(T);
  using Row = Vector<T, kSide>;
  Row rows[kSide];
  TORCH_EXT_UNROLL
  for (int i = 0; i < kSide; ++i) rows[i] = load<Row>(from + i * stride);
  TORCH_EXT_UNROLL
  for (int round = 1; round < kSide; round *= 2) {
    Row mixed[kSide];
    TORCH_EXT_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = shuffle<Interleaved<kSide, 0>>(rows[i], rows[i + kSide / 2]);
      mixed[2 * i + 1] = shuffle<Interleaved<kSide, 1>>(rows[i], rows[i + kSide / 2]);
    }
    TORCH_EXT_UNROLL
    for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
  TORCH_EXT_UNROLL
  for (int i = 0; i < kSide; ++i) store(to + i * to_stride, rows[i]);
}

template <typename T>
void move_line(T* __restrict to, int64_t to_stride, const T* __restrict from, int64_t from_stride,
               int64_t count) {
  if (to_stride == -1 && from_stride == 1) {
    return move_line(to - (count - 1), 1, from + (count - 1), -1, count);
  }
  const auto move = [&](auto to_step, auto from_step) TORCH_EXT_INLINE_LAMBDA {
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; ++i)
        store(to + i * to_step, load<T>(from + i * from_step));
  };
  // Constant strides vectorise.
  constexpr std::integral_constant<int, 1> kOne;
  if (to_stride != 1) return move(to_stride, from_stride);
  switch (from_stride) {
    case -1:
      return move(kOne, std::integral_constant<int, -1>{});
    case 0:
      return move(kOne, std::integral_constant<int, 0>{});
    case 1:
      return move(kOne, kOne);
    case 2:
      return move(kOne, std::integral_constant<int, 2>{});
    default:
      return move(kOne, from_stride);
  }
}

struct Axis {
  int64_t size, to, from;

  // The same pairs of elements, walked the other way.
  template <typename T>
  void flip(T*& to_data, const T*& from_data) {
    to_data += (size - 1) * to;
    from_data += (size - 1) * from;
    to = -to;
    from = -from;
  }
};

// Rows of kBytes to 2 * kBytes each, as two moves that overlap.
template <int kBytes, typename T>
void move_short_rows(T* to, const T* from, Axis outer, int64_t bytes) {
  if constexpr (kBytes > sizeof(T)) {
    if (bytes < kBytes) return move_short_rows<kBytes / 2>(to, from, outer, bytes);
  }
  for (int64_t i = 0; i < outer.size; ++i) {
    auto* out = reinterpret_cast<char*>(to + i * outer.to);
    auto* in = reinterpret_cast<const char*>(from + i * outer.from);
    std::memcpy(out, in, kBytes);
    std::memcpy(out + bytes - kBytes, in + bytes - kBytes, kBytes);
  }
}

template <typename T>
void move_elements(T* to, const T* from, Axis outer, Axis inner) {
  if (inner.to == 1 && inner.from == 1 && inner.size * sizeof(T) <= 64) {
    return move_short_rows<32>(to, from, outer, inner.size * sizeof(T));
  }
  if (inner.size < 8 && outer.size > inner.size) std::swap(outer, inner);
  for (int64_t i = 0; i < outer.size; ++i) {
    move_line(to + i * outer.to, inner.to, from + i * outer.from, inner.from, inner.size);
  }
}

template <typename T>
void move_matrix(const Matrix& to_matrix, const Matrix& from_matrix, int64_t rows,
                 int64_t columns) {
  auto* to = static_cast<T*>(to_matrix.data);
  auto* from = static_cast<const T*>(from_matrix.data);
  Axis outer{rows, to_matrix.row_stride, from_matrix.row_stride};
  Axis inner{columns, to_matrix.column_stride, from_matrix.column_stride};
  if constexpr (sizeof(T) < 16) {
    // `written` is contiguous in the destination, and `read` in the source.
    constexpr int kSide = 16 / sizeof(T);
    const bool gathers = inner.to == 1 && std::abs(outer.from) == 1;
    if ((gathers || (inner.from == 1 && std::abs(outer.to) == 1)) && rows >= kSide &&
        columns >= kSide && std::abs(gathers ? inner.from : inner.to) > 1) {
      if ((gathers ? outer.from : outer.to) < 0) outer.flip(to, from);
      const Axis written = gathers ? inner : outer, read = gathers ? outer : inner;
      // Finishing a few of the far-apart lines at a time keeps them from evicting each other.
      for (int64_t c = 0; c < columns; c += kSide) {
        const int64_t column = std::min(c, columns - kSide);
        for (int64_t r = 0; r < rows; r += kSide) {
          const int64_t row = std::min(r, rows - kSide);
          transpose_square(to + row * outer.to + column * inner.to, read.to,
                           from + row * outer.from + column * inner.from, written.from);
        }
      }
      return;
    }
  }
  // Walk the strided side in the order of its memory.
  if (outer.size >= 8 && outer.from != 0 &&
      std::abs(outer.from * outer.to) < std::abs(inner.from * inner.to)) {
    std::swap(outer, inner);
  }
  move_elements(to, from, outer, inner);
}

void move_matrix(const Matrix& to, const Matrix& from, int64_t rows, int64_t columns) {
  switch (size_of(from.dtype)) {
    case 1:
      return move_matrix<uint8_t>(to, from, rows, columns);
    case 2:
      return move_matrix<uint16_t>(to, from, rows, columns);
    case 4:
      return move_matrix<uint32_t>(to, from, rows, columns);
    case 8:
      return move_matrix<uint64_t>(to, from, rows, columns);
    case 16:
      return move_matrix<Complex<uint64_t>>(to, from, rows, columns);
    default:
      unexpected_dtype();
  }
}

bool is_flat(const Matrix& matrix, int64_t columns) {
  return matrix.row_stride == columns * matrix.column_stride;
}

// Whether converting row by row is efficient.
bool has_long_rows(const Matrix& matrix, int64_t rows, int64_t columns) {
  return matrix.column_stride == 1 && (rows == 1 || columns >= 16 || is_flat(matrix, columns));
}

// Copies through a contiguous buffer of another dtype or layout.
void copy_through(DType dtype, const Matrix& to, const Matrix& from, int64_t rows,
                  int64_t columns) {
  alignas(64) char buffer[kBufferBytes];
  const int64_t capacity = kBufferBytes / size_of(dtype);
  const int64_t width = std::min(columns, capacity / std::min<int64_t>(rows, 64));
  const int64_t height = capacity / width;
  for (int64_t column = 0; column < columns; column += width) {
    for (int64_t row = 0; row < rows; row += height) {
      const int64_t m = std::min(height, rows - row), n = std::min(width, columns - column);
      const Matrix middle{buffer, dtype, n, 1};
      copy_matrix(middle, part_of(from, row, column), m, n);
      copy_matrix(part_of(to, row, column), middle, m, n);
    }
  }
}

}  // namespace

void copy_matrix(const Matrix& to, const Matrix& from, int64_t rows, int64_t columns) {
  if (is_flat(to, columns) && is_flat(from, columns)) {
    columns *= rows;
    rows = 1;
  }
  if (to.dtype == from.dtype || (is_integer(to.dtype) && is_integer(from.dtype) &&
                                 size_of(to.dtype) == size_of(from.dtype))) {
    return move_matrix(to, from, rows, columns);
  }
  if (!has_long_rows(from, rows, columns)) return copy_through(from.dtype, to, from, rows, columns);
  if (!has_long_rows(to, rows, columns)) return copy_through(to.dtype, to, from, rows, columns);
  const Hop hop = next_hop(from.dtype, to.dtype);
  if (hop.result != to.dtype) return copy_through(hop.result, to, from, rows, columns);
  for (int64_t row = 0; row < rows; ++row) {
    hop.convert(element(to, row, 0), element(from, row, 0), columns);
  }
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
