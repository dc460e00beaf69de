#include "cpu/kernels/scan/division.h"

#include <algorithm>

#include "cpu/parallel.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

// Sizes in 8-byte fields of state.
constexpr int64_t kBlockFields = 2048;     // Fits the first-level cache.
constexpr int64_t kChainedFields = 16384;  // Outweighs a hand-over between cores.
constexpr int64_t kThreadFields = 16384;   // Outweighs waking a thread.

// Sizes in lines or positions.
constexpr int64_t kWidestStrip = 512;
constexpr int64_t kTransposedStrip = 64;
constexpr int64_t kTransposedLength = 64;
constexpr int64_t kNarrowestShare = 64;  // Threads on fewer columns would share cache lines.
constexpr int64_t kSmallestStrip =
    128;  // In elements; below it, setting a strip up costs the most.
constexpr int64_t kShortLine = 0;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The dimension in which the operand's lines lie closer together than its positions, or -1.
int closest_lines(const ScanPlan& plan, int role) {
  int best = -1;
  int64_t closest = plan.length == 1 ? INT64_MAX : plan.operand[role].step;
  for (int d = 0; d < plan.lines.dims; ++d) {
    const int64_t stride = plan.lines.dim[d].stride[role];
    if (stride != 0 && stride < closest) {
      best = d;
      closest = stride;
    }
  }
  return best;
}

}  // namespace

Division::Division(const ScanPlan& plan, const BlockScanner& scanner) {
  const auto& all = plan.lines;
  int cut = -1;
  for (int role : {ScanPlan::kOutput + 0, ScanPlan::kInput + 0, ScanPlan::kInput + 1}) {
    if (cut < 0) cut = closest_lines(plan, role);
  }
  along = cut < 0 && (plan.length > kShortLine || all.count() == 1);
  cut = std::max(cut, 0);
  for (int d = 0; d < all.dims && all.dim[cut].size * plan.length < kSmallestStrip; ++d) {
    if (all.dim[d].size > 4 * all.dim[cut].size) cut = d;
  }
  lines = all.dim[cut];

  const int64_t fields = scanner.state_bytes / (8 * scanner.lanes);
  const int64_t capacity = std::max<int64_t>(kBlockFields / fields, 2 * kTile);
  const int64_t outer = all.count() / lines.size;
  threads = threads_for(all.count() * plan.length * fields, kThreadFields);

  if (along) {
    grid = kTile;
    block_length = capacity & -kTile;
    strip_lines = std::max<int64_t>(block_length / plan.length, 1);
  } else {
    bool transposes = false;
    for (int role = ScanPlan::kOutput; role < ScanPlan::kRoles; ++role) {
      transposes |= role != ScanPlan::kInitial && lines.stride[role] > 2;
    }
    const int64_t rows = transposes ? std::min(plan.length, kTransposedLength) : kGroup;
    const int64_t widest =
        transposes ? std::max(kTransposedStrip, capacity / std::max<int64_t>(rows, kGroup))
                   : kWidestStrip;
    int64_t count = divide_up(lines.size, widest);
    if (outer < 4 * threads && lines.size >= kNarrowestShare * threads) {
      count = divide_up(count, threads) * threads;
    }
    strip_lines = divide_up(divide_up(lines.size, count), 16) * 16;
    grid = kGroup;
    const int64_t width =
        divide_up(std::min(strip_lines, lines.size), scanner.lanes) * scanner.lanes;
    block_length = divide_up(std::max(rows, capacity / width), kGroup) * kGroup;
  }
  strip_lines = std::min(strip_lines, lines.size);

  const int64_t count = outer * divide_up(lines.size, strip_lines);
  if (count < 4 * threads && count % threads != 0) {
    const int64_t length = divide_up(kChainedFields / fields / strip_lines + 1, kTile) * kTile;
    chained = plan.length >= 2 * length && (along || strip_lines <= 2 * kNarrowestShare);
    if (chained) {
      grid = kTile;
      block_length = length;
    }
  }
  if (!chained) threads = static_cast<int>(std::min<int64_t>(threads, count));

  for (int d = 0; d < all.dims; ++d) {
    const int64_t scale = d == cut ? strip_lines : 1;
    decltype(strips)::Dim dim{divide_up(all.dim[d].size, scale), {}};
    for (int role = 0; role < ScanPlan::kRoles; ++role) {
      dim.stride[role] = all.dim[d].stride[role] * scale;
    }
    dim.stride[kFirstLine] = d == cut ? scale : 0;
    strips.add(dim);
  }
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
