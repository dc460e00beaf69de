// A header describes one rank's call of a collective. The ranks compare their headers before any
// of them writes an output, so that mismatched calls raise an error and corrupt nothing.
#pragma once

#include <cstdint>
#include <string>

#include "comm/schedule/members.h"

namespace torch_ext::comm {

// The collective as the user called it. Several kinds may share one Collective's schedules.
enum class Kind : uint8_t {
  ReduceScatter,
  AllGather,
  AllReduce,
  Reduce,
  Broadcast,
  Barrier,
  Gather,
  Scatter,
  AllToAll,
  SparseAllReduce,
  Refused,  // Stands in for a call whose arguments were invalid on this rank.
};

const char* name_of(Kind kind);

constexpr int64_t kNotShared = -1;

// In all_to_all, `count` and `split` differ between ranks, and are not compared. `count` is the
// rank's longest input block. `split` is the sum of the hashes of the sizes that it sends, minus
// that of the sizes that it expects, so it sums to zero over the ranks if all sizes match.
struct Header {
  Kind kind = Kind::Barrier;
  uint8_t op = 0;     // A c10d::ReduceOp::RedOpType.
  uint8_t dtype = 0;  // A c10::ScalarType.
  int32_t root = 0;
  int32_t parts = 1;       // How many collectives are coalesced in this call.
  uint32_t all_parts = 0;  // In the first part, a hash of all parts' headers. Otherwise 0.
  int64_t count = 0;       // Elements, over all blocks.
  uint64_t split = 0;      // A hash of the blocks' lengths.
  double factor = 1;       // The factor of PREMUL_SUM.
  int64_t heap_offset = kNotShared;  // The input's offset in the SharedHeap. Not compared.
};

// Functions that name a header's op and dtype in error messages. They need torch's headers, so
// c10d/ supplies them.
struct CodeNames {
  std::string (*op)(uint8_t);
  std::string (*dtype)(uint8_t);
};

// Adds a value to a running hash.
constexpr uint64_t mix(uint64_t digest, uint64_t value) {
  digest = (digest ^ value) * 0x9e3779b97f4a7c15;
  return (digest ^ (digest >> 29)) + 1;
}

uint64_t digest_of(const Header& header);

// The result of comparing some ranks' headers. Summaries may be merged in any order, and the same
// one more than once, with the same result.
struct Summary {
  struct RankHeader {
    int64_t rank = -1;
    Header header;
  };

  Summary() = default;
  Summary(int rank, const Header& header)
      : lowest{rank, header},
        all_shared(header.heap_offset != kNotShared),
        max_count(header.count),
        split_sum(header.split) {}

  void merge(const Summary& other);
  bool all_match() const { return mismatch.rank < 0; }

  // Whether the headers of `lowest` and `mismatch` differ only in `all_parts`.
  bool mismatch_is_in_later_part() const;

  std::string describe_mismatch(const Members& members, const CodeNames& names) const;

  RankHeader lowest;           // The lowest rank.
  RankHeader mismatch;         // The lowest rank whose header differs from that one, if any.
  int64_t all_shared = false;  // Whether every rank's input is in the SharedHeap.
  int64_t max_count = 0;
  // The sum of the headers' `split`. A repeated merge counts twice here, so it is valid only in a
  // group on one host.
  uint64_t split_sum = 0;
};

}  // namespace torch_ext::comm
