#include "cpu/kernels/scan/division.h"

#include <algorithm>

#include "cpu/kernels/scan/pieces.h"
#include "cpu/kernels/scan/tuning.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

constexpr int64_t kAnyDepth = int64_t{1} << 30;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t round_up(int64_t a, int64_t power_of_two) { return (a + power_of_two - 1) & -power_of_two; }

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

// Whether a dimension goes on where the scanned one ends.
bool continues_axis(const ScanPlan& plan, int d) {
  bool continues = d < plan.lines.dims && !has_role(plan, ScanPlan::kFinal);
  for (int role = 0; continues && role < ScanPlan::kRoles; ++role) {
    const int64_t step = role == ScanPlan::kInitial ? 0 : plan.operand[role].step;
    continues = plan.lines.dim[d].stride[role] == plan.length * step;
  }
  return continues;
}

// Whether each of this many equal parts of a line begins soon after a segment does.
bool segments_start_near(const ScanPlan& plan, int parts) {
  PieceCursor cursor(plan, kStride);
  const int64_t length = plan.length / parts;
  for (int part = 1; part < parts; ++part) {
    cursor.seek(part * length);
    cursor.rewind_segment();
    if (part * length - cursor.place() > length / 4) return false;
  }
  return true;
}

bool is_double(DType dtype) { return dtype == DType::Float64 || dtype == DType::Complex128; }

// Floats stand for doubles wherever that loses nothing.
DType scanned_dtype(const ScanPlan& plan, int role, const BlockScanner& scanner) {
  const DType element = scanner.element;
  if (role == ScanPlan::kPositions || element == DType::Int64) return DType::Int64;
  const DType stored = plan.operand[role].dtype;
  bool wide = is_double(stored) || is_integer(stored);
  if (role == ScanPlan::kInput && scanner.casts_input) wide &= is_double(plan.function.dtype);
  return wide ? element : is_complex(element) ? DType::Complex64 : DType::Float32;
}

}  // namespace

void Division::shape_along(const ScanPlan& plan, const BlockScanner& scanner) {
  const int64_t lanes = scanner.lanes, capacity = kBlockBytes / size_of(scanned[0]);
  // In steps of one vector: tiles need a pass more than lines, but keep lanes and threads busy.
  const int64_t vectors = plan.lines.count() / lines.size * divide_up(lines.size, lanes);
  const int64_t as_lines = divide_up(vectors, threads) * plan.length;
  const int64_t as_tiles =
      plan.lines.count() * (plan.length / lanes + kTilesSetUp) * kTilesPercent / (100 * threads);
  const bool has_resets = has_role(plan, ScanPlan::kReset);
  const bool only_streams =
      !has_resets && !has_role(plan, ScanPlan::kInitial) && !has_role(plan, ScanPlan::kFinal);
  if (scanner.takes_steps && only_streams && threads <= 2 * plan.lines.count() &&
      (as_tiles < as_lines || plan.length >= kLongLine * plan.segments)) {
    lanes_are = LanesAre::Steps;
    strip_lines = std::min(capacity / plan.length + 1, divide_up(lines.size, threads));
    block_length = capacity;
    depth = kAnyDepth;
    // This walk also takes int32 as it lies.
    const auto is_int32 = [&](int role) { return plan.operand[role].dtype == DType::Int32; };
    if (scanner.element == DType::Int64 && is_int32(ScanPlan::kInput)) {
      scanned[ScanPlan::kInput] = DType::Int32;
      if (is_int32(ScanPlan::kOutput)) scanned[ScanPlan::kOutput] = DType::Int32;
    }
  } else if (as_tiles < as_lines) {
    lanes_are = LanesAre::Tiles;
    strip_lines = 1;
    grid = kTile;
    block_length = kTiledElements;
  } else {
    strip_lines =
        round_up(std::min(capacity / plan.length + 1, divide_up(lines.size, threads)), lanes);
    block_length = capacity / lanes;
    if (!has_resets) depth = kAnyDepth;
    return;
  }
  std::fill_n(is_along, ScanPlan::kRoles, true);
}

void Division::shape_across(const ScanPlan& plan, const BlockScanner& scanner) {
  const int64_t capacity = kBlockBytes / size_of(scanned[0]);
  bool transposes = false;
  int64_t row_bytes = 0;
  for (int role = 0; role < ScanPlan::kRoles; ++role) {
    if (!is_streamed(role)) continue;
    transposes |= is_along[role];
    if (lines.stride[role] != 1) continue;
    row_bytes = std::max(row_bytes, plan.operand[role].step * size_of(scanned[role]));
  }
  const int64_t rows = transposes ? std::min(plan.length, kTransposedLength) : kStride;
  const int64_t widest = transposes ? std::max(kTransposedStrip, capacity / rows) : kWidestStrip;
  int64_t count = divide_up(lines.size, widest);
  if (plan.lines.count() < kStripsPerThread * threads * lines.size) {
    const int64_t bytes = lines.size * size_of(scanned[0]) * scanner.cost;
    const int64_t shares = std::clamp<int64_t>(bytes / kNarrowestShare, 1, threads);
    count = divide_up(count, shares) * shares;
  }
  strip_lines = std::min(round_up(divide_up(lines.size, count), kStripAlignment), lines.size);
  block_length = round_up(std::max(rows, capacity / strip_lines), kStride);
  // Rows that are about a large power of two apart share a cache set, of eight ways for input and
  // output.
  const bool share_sets = (row_bytes + 32) % kCacheSetPeriod < 64;
  depth = row_bytes <= kNearRows || transposes ? kTile : share_sets ? kCrowdedDepth : kStride;
}

// Returns the dimension to cut strips from. That of the closest lines is best, unless it is small.
int Division::choose_lines(const ScanPlan& plan, const BlockScanner& scanner, int closest) {
  const auto& all = plan.lines;
  int cut = std::max(closest, 0);
  if (closest >= 0 && all.dim[cut].size * plan.length <= kLargestLayer &&
      4 * all.dim[cut].size >= 3 * scanner.lanes && continues_axis(plan, cut + 1)) {
    all_layers = all.dim[cut + 1].size;
    return cut;
  }
  for (int d = 0; d < all.dims && all.dim[cut].size * plan.length < kSmallestStrip; ++d) {
    if (all.dim[d].size > 4 * all.dim[cut].size) cut = d;
  }
  gathers = closest >= 0 && cut != closest;
  return cut;
}

void Division::list_strips(const ScanPlan& plan, int cut) {
  for (int d = 0; d < plan.lines.dims; ++d) {
    const bool has_layers = d == cut + 1 && all_layers > 1;
    const int64_t scale = d == cut ? strip_lines : has_layers ? strip_layers : 1;
    decltype(strips)::Dim dim{divide_up(plan.lines.dim[d].size, scale), {}};
    for (int role = 0; role < ScanPlan::kRoles; ++role) {
      dim.stride[role] = plan.lines.dim[d].stride[role] * scale;
    }
    dim.stride[kFirstLine] = d == cut ? scale : 0;
    dim.stride[kFirstLayer] = has_layers ? scale : 0;
    strips.add(dim);
  }
}

void Division::share_out(const ScanPlan& plan, const BlockScanner& scanner) {
  const int64_t count = strips.count();
  // A thread that starts within a strip first reads the inputs before that place.
  const int per_strip = is_in_place(plan) ? 1 : static_cast<int>(threads / count);
  has_short_segments = per_strip > 1 && segments_start_near(plan, per_strip);
  if (has_short_segments) {
    parts = per_strip;
  } else if (!lanes_are_tiles()) {
    parts = std::clamp(per_strip, 1, kMostParts);
  } else if (count < kStripsPerThread * threads && count % threads != 0) {
    const int64_t length = round_up(kChainedElements / scanner.cost, kTile);
    chained = plan.length >= 2 * length;
    if (chained) {
      block_length = length;
      return;
    }
  }
  threads = static_cast<int>(std::min<int64_t>(threads, count * parts));
}

Division::Division(const ScanPlan& plan, const BlockScanner& scanner, int most_threads)
    : casts_input(scanner.casts_input), threads(most_threads) {
  int closest = -1;
  for (int role : {ScanPlan::kOutput + 0, ScanPlan::kInput + 0, ScanPlan::kInput + 1}) {
    if (closest < 0) closest = closest_lines(plan, role);
  }
  const bool along = closest < 0;
  const int cut = choose_lines(plan, scanner, closest);
  lines = plan.lines.dim[cut];
  for (int role = 0; role < ScanPlan::kRoles; ++role) {
    const int64_t step = plan.operand[role].step, stride = lines.stride[role];
    scanned[role] = scanned_dtype(plan, role, scanner);
    is_along[role] = step == 0 || stride == 0 ? along : plan.length > 1 && step < stride;
  }
  along ? shape_along(plan, scanner) : shape_across(plan, scanner);
  strip_lines = std::min(strip_lines, lines.size);
  if (all_layers > 1) {
    strip_lines = lines.size;
    block_length = plan.length;
    const int64_t layer_bytes = lines.size * plan.length * size_of(scanned[0]);
    strip_layers = std::min(kBlockBytes / layer_bytes, divide_up(all_layers, threads));
  }
  list_strips(plan, cut);
  if (threads > 1) share_out(plan, scanner);
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
