// What a rank says it is about to do. Ranks compare headers before any of them moves data.
#pragma once

#include <cstdint>
#include <string>

#include "comm/core/members.h"

namespace torch_ext::comm {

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
  Refused,  // The caller got an error over its arguments.
};

const char* name_of(Kind kind);

constexpr int64_t kNotShared = -1;

struct Header {
  Kind kind = Kind::Barrier;
  uint8_t op = 0;     // The caller's own codes, which Vocabulary spells out.
  uint8_t dtype = 0;  // Likewise.
  int32_t root = 0;
  int32_t parts = 1;       // How many collectives are coalesced in this call.
  uint32_t all_parts = 0;  // A digest of their headers, so that the first can vouch for the rest.
  int64_t count = 0;       // Elements, over all blocks.
  uint64_t split = 0;      // A digest of the blocks' lengths.
  double factor = 1;
  int64_t heap_offset = kNotShared;  // Where the input lies. The only field that may differ.
};

struct Vocabulary {
  std::string (*op)(uint8_t);
  std::string (*dtype)(uint8_t);
};

constexpr uint64_t mix(uint64_t digest, uint64_t value) {
  digest = (digest ^ value) * 0x9e3779b97f4a7c15;
  return (digest ^ (digest >> 29)) + 1;
}

uint64_t digest_of(const Header& header);

// What some ranks' headers amount to. Merging in any order, with repeats, gives the same summary.
struct Summary {
  struct Witness {
    int64_t rank = -1;
    Header header;
  };

  Summary() = default;
  Summary(int rank, const Header& header)
      : lowest{rank, header}, all_shared(header.heap_offset != kNotShared) {}

  void merge(const Summary& other);
  bool unanimous() const { return dissenter.rank < 0; }

  // Whether the two witnesses differ only in a later part of a coalesced call.
  bool dissent_lies_ahead() const;

  std::string describe_dissent(const Members& members, const Vocabulary& vocabulary) const;

  Witness lowest;     // The lowest rank.
  Witness dissenter;  // The lowest rank that disagrees with it.
  int64_t all_shared = false;
};

}  // namespace torch_ext::comm
