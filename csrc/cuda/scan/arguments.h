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
  // The worst Access among the inputs. With kNever, the kernel uses WideForm throughout.
  Access access;
  InputType input[3];
  Segments segments;
  int64_t first_block;
  // A counter from which blocks take their tiles' numbers. Null if no tile waits for another.
  uint32_t* tickets;
  Mailbox<Op>* mailboxes;
  Tiling tiling;

  TORCH_EXT_DEVICE bool has(int role) const { return tiling.image[role].data != nullptr; }
};

}  // namespace torch_ext::gpu
