#include "comm/schedule/schedule.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "comm/schedule/ping_pong.h"

namespace torch_ext::comm {

int64_t Schedule::chunk_length(int64_t longest_block, int element_bytes, int partial_bytes) const {
  const int64_t slots = stage_slots * element_bytes + partial_slots * partial_bytes;
  int64_t limit = chunk_bytes / partial_bytes;
  if (slots > 0) limit = std::min(limit, kStagingBytes / (depth * slots));
  return std::max<int64_t>(1, std::min(limit, longest_block));
}

int64_t Schedule::staging_bytes() const {
  constexpr int64_t kWidestElement = 16, kPadding = 2 * 64;
  const int64_t slots = depth * (stage_slots + partial_slots);
  const int64_t wanted = slots * std::min(chunk_bytes, kStagingBytes);
  return 2 * kShortStagingBytes + depth * kPadding +
         std::max(slots * kWidestElement, std::min(wanted, kStagingBytes));
}

void Schedule::check_bounds(const Members& members) const {
  size_t index = 0;
  const auto require = [&](bool holds, const char* fault) {
    if (holds) return;
    throw std::invalid_argument("step " + std::to_string(index) + " of the schedule of " +
                                members.name(members.rank()) + " " + fault);
  };
  const auto is_rank = [&](int rank) { return rank >= 0 && rank < members.size(); };
  const auto is_near = [&](int rank) { return is_rank(rank) && members.local_rank_of(rank) >= 0; };
  const auto check_place = [&](const Step& step, const Place& place) {
    require(is_near(place.rank), "reads a rank on another host");
    if (place.staged()) {
      const int64_t slots = place.buffer == Buffer::Stage ? stage_slots : partial_slots;
      require(place.slot >= 0 && place.slot + std::ssize(step.blocks) <= slots,
              "reaches outside its staging buffer");
      return;
    }
    const bool input = place.buffer == Buffer::Input;
    require(
        place.rank == members.rank() || (shared && (input || collective == Collective::AllReduce)),
        "reads a tensor that is not shared");
    if (collective == (input ? Collective::AllGather : Collective::ReduceScatter)) {
      for (int block : step.blocks) require(block == place.rank, "names a block that is not there");
    }
  };

  require(depth > 0 && chunk_bytes > 0 && stage_slots >= 0 && partial_slots >= 0,
          "has no valid staging memory");
  for (; index < steps.size(); ++index) {
    const Step& step = steps[index];
    const Action action = step.action;
    const bool signals = action == Action::Signal || action == Action::Wait;
    require(step.lag >= 0, "looks ahead");
    require(step.tag >= 0 && step.tag < (signals ? kSignalTags : kTransferTags), "has a bad tag");
    for (int block : step.blocks) require(is_rank(block), "names a block that is not there");
    for (int peer : step.peers) {
      require(signals ? is_near(peer) : is_rank(peer) && peer != members.rank(), "has a bad peer");
    }
    for (const Place& source : step.sources) check_place(step, source);
    if (action == Action::Copy || action == Action::Reduce || action == Action::Receive) {
      check_place(step, step.target);
      require(step.target.rank == members.rank() && step.target.buffer != Buffer::Input,
              "writes memory that is not its own to write");
    }
    if (action == Action::Reduce) {
      require(collective != Collective::AllGather && !step.sources.empty(), "cannot reduce");
    } else if (action == Action::Copy) {
      require(
          (step.target.buffer == Buffer::Partial) == (step.sources.at(0).buffer == Buffer::Partial),
          "copies between dtypes");
    } else if (action == Action::Send || action == Action::Receive) {
      const Place& place = action == Action::Send ? step.sources.at(0) : step.target;
      require(place.staged() && place.rank == members.rank(), "transfers outside its staging");
    }
  }
}

void ScheduleTable::add(bool shared, int64_t from_bytes, Schedule schedule) {
  schedule.index = count_++;
  if (schedule.index < shapes_.size()) shapes_[schedule.index] = assign_lanes(schedule);
  choices_[2 * static_cast<int>(schedule.collective) + shared].push_back(
      {from_bytes, std::move(schedule)});
}

const Schedule& ScheduleTable::choose(Collective collective, bool shared, int64_t bytes) const {
  const auto& choices = choices_[2 * static_cast<int>(collective) + shared];
  for (auto choice = choices.rbegin(); choice != choices.rend(); ++choice) {
    if (choice->from_bytes <= bytes) return choice->schedule;
  }
  throw std::invalid_argument("the group has no schedule for this collective");
}

int64_t ScheduleTable::staging_bytes() const {
  int64_t bytes = 0;
  for (const auto& choices : choices_) {
    for (const Choice& choice : choices) bytes = std::max(bytes, choice.schedule.staging_bytes());
  }
  return bytes;
}

void ScheduleTable::check_bounds(const Members& members) const {
  for (const auto& choices : choices_) {
    for (const Choice& choice : choices) choice.schedule.check_bounds(members);
  }
}

}  // namespace torch_ext::comm
