// Scans a long line of short segments in one pass, as a matrix with a row for each lane.
//
// Rows start at equal distances along the line, and each runs on into the next. A row that starts
// within a segment writes wrong outputs up to its first reset. The row before it gets there later,
// and overwrites them.
#pragma once

#include "cpu/kernels/scan/division.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// Returns false, having written nothing, if this method does not suit the plan.
bool scan_overlapping_rows(const ScanPlan& plan, const BlockScanner& scanner, int threads);

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
