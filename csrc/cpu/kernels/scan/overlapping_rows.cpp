#include "cpu/kernels/scan/overlapping_rows.h"

#include <vector>

#include "cpu/kernels/scan/worker.h"
#include "cpu/parallel.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

// Whole segments of one line. Places count in scan order.
struct Span {
  int64_t line, begin, end;
  int64_t pitch;  // From the start of one row to that of the next.
};

Stream mask_of(const ScanPlan& plan, int64_t line) {
  int64_t offset[ScanPlan::kRoles];
  plan.lines.locate(line, 0, offset);
  const auto [data, dtype, step] = plan.operand[ScanPlan::kReset];
  char* first = static_cast<char*>(data) + offset[ScanPlan::kReset];
  return {plan.reverse ? first + (plan.length - 1) * step : first, 0, plan.reverse ? -step : step};
}

// A pitch at which every row meets a reset before the row above it ends, or else zero.
int64_t choose_pitch(const Stream& mask, int64_t begin, int64_t end, int rows) {
  for (int64_t least = kLeastOverlap; least <= kMostOverlap && 2 * rows * least <= end - begin;
       least *= 2) {
    // Rows that are a large power of two apart would share cache sets.
    const int64_t pitch = ((end - begin - least) / rows - 16) / 32 * 32 + 16;
    const int64_t overlap = end - begin - rows * pitch;
    bool is_enough = true;
    for (int64_t row = 1, first = begin + pitch; is_enough && row < rows; ++row, first += pitch) {
      is_enough = find_reset(mask, first, first + overlap) < first + overlap;
    }
    if (is_enough) return pitch;
  }
  return 0;
}

void scan_span(const ScanPlan& whole, const BlockScanner& scanner, const Span& span,
               bool were_offsets) {
  const int64_t lowest = whole.reverse ? whole.length - span.end : span.begin;
  int64_t offset[ScanPlan::kRoles];
  whole.lines.locate(span.line, 0, offset);
  ScanPlan plan = whole;
  plan.length = span.end - span.begin - (scanner.lanes - 1) * span.pitch;
  plan.lines.dims = 1;
  plan.lines.dim[0].size = scanner.lanes;
  for (int role = 0; role < ScanPlan::kRoles; ++role) {
    auto& [data, dtype, step] = plan.operand[role];
    plan.lines.dim[0].stride[role] = span.pitch * step;
    if (data != nullptr)
      data = static_cast<char*>(data) + (offset[role] + lowest * step) * size_of(dtype);
  }
  Division division(plan, scanner, 1);
  // A staged block is written row by row, so none may hold one position twice.
  division.block_length = std::min(division.block_length, span.pitch / kTile * kTile - kTile);
  Worker worker(plan, scanner, division, {lowest, span.pitch, were_offsets});
  worker.enter_strip(0);
  for (int64_t block = 0, blocks = blocks_per_strip(plan, division); block < blocks; ++block) {
    worker.enter_block(block);
    worker.write_outputs();
  }
}

bool scan_with_mask(const ScanPlan& plan, const BlockScanner& scanner, int threads,
                    bool were_offsets) {
  const int64_t lines = plan.lines.count(), parts = lines % threads == 0 ? 1 : threads;
  std::vector<Span> spans;
  for (int64_t line = 0; line < lines; ++line) {
    const Stream mask = mask_of(plan, line);
    for (int64_t part = 1, begin = 0; part <= parts; ++part) {
      const int64_t even = plan.length * part / parts,
                    limit = std::min(even + kMostOverlap, plan.length);
      const int64_t end = find_reset(mask, even, limit);
      const int64_t pitch = choose_pitch(mask, begin, end, scanner.lanes);
      if (pitch == 0 || (end == limit && part < parts)) return false;
      spans.push_back({line, std::exchange(begin, end), end, pitch});
    }
  }
  run_on_threads(threads, [&](int thread) {
    for (size_t i = thread; i < spans.size(); i += threads)
      scan_span(plan, scanner, spans[i], were_offsets);
  });
  return true;
}

}  // namespace

bool scan_overlapping_rows(const ScanPlan& plan, const BlockScanner& scanner, int threads) {
  const bool has_mask = has_role(plan, ScanPlan::kReset);
  if (has_mask == (plan.offsets != nullptr) || is_in_place(plan) ||
      has_role(plan, ScanPlan::kInitial) || has_role(plan, ScanPlan::kFinal) ||
      plan.length < 2 * scanner.lanes * kLeastOverlap) {
    return false;
  }
  if (has_mask) return scan_with_mask(plan, scanner, threads, false);
  if (plan.segments * kMostOverlap < 4 * plan.length) return false;

  std::vector<char> mask(plan.length + 1);
  const PieceCursor cursor(plan, kTile);
  for (int64_t i = 1; i < plan.segments; ++i) {
    // The spare byte takes the boundaries at the end of the scan.
    mask[plan.reverse ? plan.length - cursor.boundary(i) : cursor.boundary(i)] = true;
  }
  ScanPlan masked = plan;
  masked.offsets = nullptr;
  masked.segments = 1;
  masked.operand[ScanPlan::kReset] = {mask.data() + plan.reverse, DType::Bool, 1};
  return scan_with_mask(masked, scanner, threads, true);
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
