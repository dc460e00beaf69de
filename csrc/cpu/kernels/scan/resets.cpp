#include "cpu/kernels/scan/resets.h"

#include <algorithm>
#include <cstdlib>

#include "cpu/kernels/vector.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

// The mask at 32 steps that are a byte apart, upwards or downwards in memory.
TORCH_EXT_INLINE uint32_t bits_of_32(const char* first, bool downwards) {
#if defined(__AVX2__)
  using Bytes = Vector<int8_t, 32>;
  Bytes bytes = load<Bytes>(downwards ? first - 31 : first);
  if (downwards) bytes = shuffle<Mirrored<32>>(bytes, bytes);
  return ~_mm256_movemask_epi8(bit_cast<__m256i>(bytes == 0));
#else
  // The product gathers the lowest bit of each byte into its top byte.
  const uint64_t gather = downwards ? 0x8040201008040201 : 0x0102040810204080;
  uint32_t bits = 0;
  for (int i = 0; i < 32; i += 8) {
    bits |= (load<uint64_t>(downwards ? first - i - 7 : first + i) & 0x0101010101010101) * gather >>
            56 << i;
  }
  return bits;
#endif
}

TORCH_EXT_INLINE uint32_t bits_of_line(const char* first, int64_t step, int count) {
  if (count == 32 && std::abs(step) == 1) return bits_of_32(first, step < 0);
  uint32_t bits = 0;
  for (int i = 0; i < count; ++i) bits |= uint32_t{first[i * step] != 0} << i;
  return bits;
}

// For contiguous lines, at least kLines of them.
template <int kLines>
void pack_rows(uint32_t* words, const char* first, int64_t step, int64_t lines, int count) {
  using Bytes = Vector<uint8_t, kLines>;
  for (int64_t next = 0; next < lines; next += kLines) {
    const int64_t line = std::min(next, lines - kLines);
    uint32_t packed[kLines] = {};
    for (int i = 0; i < count; i += 8) {
      Bytes eight{};
      for (int k = std::min(count, i + 8) - 1; k >= i; --k) {
        eight = eight + eight - bit_cast<Bytes>(load<Bytes>(first + k * step + line) != 0);
      }
      uint8_t bytes[kLines];
      store(bytes, eight);
      for (int k = 0; k < kLines; ++k) packed[k] |= uint32_t{bytes[k]} << i;
    }
    std::copy_n(packed, kLines, words + line);
  }
}

}  // namespace

void pack_resets(uint32_t* words, const Stream& mask, int64_t lines, int64_t first, int count) {
  const char* data = mask.data + first * mask.step_bytes;
  const int64_t lane = mask.lane_bytes, step = mask.step_bytes;
  if (lane == 0) return void(std::fill_n(words, lines, bits_of_line(data, step, count)));
  if (lane == 1 && lines >= kVectorBytes)
    return pack_rows<kVectorBytes>(words, data, step, lines, count);
  if (lane == 1 && lines >= 8) return pack_rows<8>(words, data, step, lines, count);
  // A short piece is read as a long one if that ends within the other lines.
  const int64_t margin = std::abs(step) == 1 ? (32 - count + lane - 1) / lane : lines;
  const auto wanted = static_cast<uint32_t>((uint64_t{1} << count) - 1);
  for (int64_t line = 0; line < lines; ++line) {
    const bool has_room = (step > 0 ? lines - 1 - line : line) >= margin;
    words[line] = bits_of_line(data + line * lane, step, has_room ? 32 : count) & wanted;
  }
}

int64_t find_reset(const Stream& mask, int64_t begin, int64_t end) {
  for (; begin < end; begin += 32) {
    const int count = static_cast<int>(std::min<int64_t>(32, end - begin));
    const uint32_t bits = bits_of_line(mask.data + begin * mask.step_bytes, mask.step_bytes, count);
    if (bits != 0) return begin + __builtin_ctz(bits);
  }
  return end;
}

int64_t find_last_reset(const Stream& mask, int64_t begin, int64_t end) {
  const Stream backwards{mask.data + (end - 1) * mask.step_bytes, 0, -mask.step_bytes};
  const int64_t distance = find_reset(backwards, 0, end - begin);
  return distance < end - begin ? end - 1 - distance : -1;
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
