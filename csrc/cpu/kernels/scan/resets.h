// Reads a reset mask.
#pragma once

#include "cpu/kernels/scan/block.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// Sets bit i of words[line] to the mask at step `first` + i of that line, for up to 32 steps.
void pack_resets(uint32_t* words, const Stream& mask, int64_t lines, int64_t first, int count);

// The first reset of the mask's first line in [begin, end), or `end` if there is none.
int64_t find_reset(const Stream& mask, int64_t begin, int64_t end);

// The last reset in that range, or -1 if there is none.
int64_t find_last_reset(const Stream& mask, int64_t begin, int64_t end);

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
