// The C++ form of a schedule: the steps that one rank runs for a collective.
// torch_ext/distributed/schedule.py defines the types and their fields.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "comm/schedule/constants.h"
#include "comm/schedule/members.h"

namespace torch_ext::comm {

// A rank's staging memory starts with two areas of this size, which small collectives alternate
// between. The size puts the area that follows them, for all other collectives, at an offset of
// half a page, to avoid 4K aliasing: large tensors start just past a page boundary, and a copy runs
// at half speed when its target is just ahead of its source within their pages.
constexpr int64_t kShortStagingBytes = 9 << 10;

struct Place {
  Buffer buffer = Buffer::Input;
  int slot = 0;
  int rank = 0;

  bool staged() const { return buffer >= Buffer::Stage; }
};

// The fields that an action does not have are left empty.
struct Step {
  Action action;
  int lag = 0, tag = 0;
  std::vector<int> blocks, peers;
  Place target;
  std::vector<Place> sources;
  int lane = 0;  // See ping_pong.h.
};

struct Schedule {
  Collective collective;
  std::vector<Step> steps;
  int64_t stage_slots, partial_slots, depth, chunk_bytes;
  bool shared;
  int lanes = 0;     // See ping_pong.h.
  size_t index = 0;  // In its ScheduleTable.

  int64_t chunk_length(int64_t longest_block, int element_bytes, int partial_bytes) const;

  // The staging memory that the schedule needs per rank, for any dtype and message size.
  int64_t staging_bytes() const;

  // Throws std::invalid_argument if a step could reach outside its buffers. Whether the schedule
  // computes the right thing is for the verifier to say.
  void check_bounds(const Members& members) const;
};

// A group's schedules, by collective, by whether the inputs are in the SharedHeap, and by message
// size.
class ScheduleTable {
 public:
  // Adds the schedule for messages of `from_bytes` and more. For each collective and value of
  // `shared`, add them in ascending order of `from_bytes`, starting at zero.
  void add(bool shared, int64_t from_bytes, Schedule schedule);

  const Schedule& choose(Collective collective, bool shared, int64_t bytes) const;
  int64_t staging_bytes() const;
  void check_bounds(const Members& members) const;

  // Each schedule's variant from assign_lanes (ping_pong.h), by Schedule::index.
  using Shapes = std::array<uint8_t, 32>;
  const Shapes& shapes() const { return shapes_; }

 private:
  struct Choice {
    int64_t from_bytes;
    Schedule schedule;
  };
  std::array<std::vector<Choice>, 2 * kCollectiveCount> choices_;
  size_t count_ = 0;
  Shapes shapes_{};
};

}  // namespace torch_ext::comm
