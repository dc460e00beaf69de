// The CPU kernels that move and reduce ranks' data, for the op reduce_ranks and for the backend.
#pragma once

#include <cstddef>

#include "cpu/isa.h"
#include "math/reduce.h"

namespace torch_ext::cpu {

// Contiguous elements, or, if `partial`, contiguous accumulators of an unfinished reduction.
struct ReduceOperand {
  char* data;
  bool partial;
};

// Combines the sources in the fixed tree, and finishes the result unless the target is partial.
// The target may be one of the sources. `stream` writes it past the caches.
using ReduceKernel = void(const reduce::Reduction& reduction, ReduceOperand target,
                          const ReduceOperand* sources, int64_t source_count, int64_t count,
                          bool stream);

struct Move {
  char* target;
  const char* source;
  size_t bytes;
  bool stream;
};

// Copies side by side, so that one move's stores overlap another's loads. No target may overlap
// another target, or a source. It uses up the moves.
using CopyKernel = void(Move* moves, int count);

TORCH_EXT_DECLARE_PER_ISA(ReduceKernel reduce_sources; CopyKernel copy_together)

}  // namespace torch_ext::cpu
