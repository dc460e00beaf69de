// One collective, with its arguments checked and its tensors turned into blocks.
#pragma once

#include <vector>

#include "comm/schedule/block.h"
#include "comm/schedule/header.h"
#include "comm/schedule/schedule.h"
#include "math/reduce.h"

namespace torch_ext::comm {

struct Request {
  Header header;
  Collective collective = Collective::AllReduce;
  int element_bytes = 1;
  reduce::Reduction reduction{DType::UInt8, reduce::Operator::Sum};  // Not in all-gather.

  // One per rank in each. Where the schedule has only the rank's own block, the rest are empty.
  std::vector<Block> inputs, outputs;

  // Whether an output overlaps an input in a way that schedules do not allow for. The inputs are
  // then copied first.
  bool overlapping = false;

  int64_t count_of(int block) const {
    return (collective == Collective::AllGather ? outputs : inputs)[block].count;
  }

  // Fills in the header's `count` and `split`.
  void describe_blocks() {
    for (size_t block = 0; block < inputs.size(); ++block) {
      header.count += count_of(block);
      header.split = mix(header.split, count_of(block));
    }
  }
};

}  // namespace torch_ext::comm
