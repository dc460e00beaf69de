// The CPU kernels that move and reduce ranks' data, for the op reduce_ranks and for the distributed
// backend in csrc/comm.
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

// Combines the sources in the tree of math/reduce.h, and applies reduce::finish unless the target
// is partial. The target may be one of the sources. `stream` asks for non-temporal stores.
struct ReduceTask {
  const reduce::Reduction* reduction;
  ReduceOperand target;
  const ReduceOperand* sources;
  int64_t source_count, count;
  bool stream;

  size_t element_bytes(ReduceOperand operand) const {
    const DType element = reduction->element;
    return operand.partial ? reduce::accumulator_size_of(element) : size_of(element);
  }
  size_t target_bytes() const { return count * element_bytes(target); }
};

struct CopyTask {
  char* target;
  const char* source;
  size_t bytes;
  bool stream;
  size_t done = 0;  // The kernel's progress, in bytes.
};

// Interleaves a reduction, unless it is null, with some copies, so that the stores of one overlap
// the loads of another. A copy's source may be the reduction's target, from its start. Otherwise,
// none of them may touch what another writes.
using BatchKernel = void(const ReduceTask* task, CopyTask* copies, int copy_count);

// Runs the current instruction set's BatchKernel on up to `max_threads` of torch's threads, fewer
// for small sizes. It keeps subnormals, whatever torch.set_flush_denormal says.
void run_batch_on_threads(const ReduceTask* task, CopyTask* copies, int copy_count,
                          int max_threads);

// Strides are in elements.
struct StridedRows {
  char* data;
  int64_t row_stride, column_stride;
};

// Copies elements of 1, 2, 4, 8 or 16 bytes. One side has a column stride of one.
using RowsKernel = void(StridedRows to, StridedRows from, int64_t rows, int64_t columns,
                        int element_bytes);

TORCH_EXT_DECLARE_PER_ISA(BatchKernel run_batch; RowsKernel copy_rows)

}  // namespace torch_ext::cpu
