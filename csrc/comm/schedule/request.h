// One collective, with its arguments checked and its tensors turned into blocks.
#pragma once

#include <algorithm>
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
  reduce::Reduction reduction{DType::UInt8, reduce::Operator::Sum};  // If the collective reduces.

  // Each has one block per rank. If only this rank's own block is used, as in the output of a
  // reduce-scatter, the other blocks are empty.
  std::vector<Block> inputs, outputs;
  int64_t longest_block = 0;  // In elements, over all ranks. It decides the number of rounds.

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
      longest_block = std::max(longest_block, count_of(block));
    }
  }

  // The same for all_to_all, in which each pair of ranks has a size of its own. See Header.
  void describe_all_to_all(int rank) {
    for (size_t peer = 0; peer < inputs.size(); ++peer) {
      header.count = std::max(header.count, inputs[peer].count);
      header.split += mix(mix(mix(0, rank), peer), inputs[peer].count) -
                      mix(mix(mix(0, peer), rank), outputs[peer].count);
    }
  }
};

}  // namespace torch_ext::comm
