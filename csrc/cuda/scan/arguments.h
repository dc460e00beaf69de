// What the scan kernel is launched with.
#pragma once

#include "cuda/scan/operand.h"
#include "cuda/scan/segments.h"
#include "cuda/scan/tiles/staging.h"
#include "cuda/scan/tiles/tree.h"

namespace torch_ext::gpu {

template <typename Op>
struct ScanArguments {
  Op op;
  bool exclusive;
  Access access;  // Of the kernel's form to all its inputs. With kNever, runs are walked wide.
  InputType input[3];
  Segments segments;
  int64_t first_block;
  uint32_t* tickets;  // Null if no tile waits for another.
  Mailbox<Op>* mailboxes;
  Tiling tiling;

  TORCH_EXT_DEVICE bool has(int role) const { return tiling.image[role].data != nullptr; }
};

}  // namespace torch_ext::gpu
