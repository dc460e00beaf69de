#include "comm/engine/executor.h"

#include <algorithm>

#include "comm/engine/agreement.h"

namespace torch_ext::comm {
namespace {

// When a host's ranks touch more than this, the output cannot stay in cache, and reading its old
// contents in order to overwrite them only takes bandwidth.
constexpr int64_t kStreamFromBytes = 24 << 20;

// Shorter chunks are bound by latency, which streaming adds to.
constexpr int64_t kTuneFromBytes = 8 << 10;

// Rounds that are timed as one. A pipeline's first turn does less than the others, and its last
// round ends some turns later, so single turns cannot be compared.
constexpr int64_t kWindowRounds = 4;

// A strided tensor passes through private memory, this much at a time.
constexpr int64_t kScratchBytes = 256 << 10;

// Sending this much padding between two chunks is cheaper than sending two messages.
constexpr int64_t kMaxPadding = 1024;

bool copies_input(const Step& step) {
  return step.action == Action::Copy && step.sources[0].buffer == Buffer::Input;
}

// Whether a step may run before the ranks have compared headers. Such a step may run ahead of a
// copy from the input to the output, which writes nothing that it or a peer reads.
bool is_early(const Step& step) {
  return step.lag == 0 &&
         (step.action == Action::Signal || (copies_input(step) && step.target.staged()));
}

}  // namespace

void Executor::begin(const Call& call, const Schedule& schedule, const Request& request) {
  call_ = call;
  schedule_ = &schedule;
  request_ = &request;
  lay_out();

  // Peers may still be reading the previous collective's staging, but not that of the one before.
  const bool is_short = rounds_ == 1 && copy_bytes_ <= kShortStagingBytes;
  staging_offset_ = (is_short ? call.sequence % 2 : 2) * kShortStagingBytes;
  commit_staging(staging_offset_ + (is_short ? 1 : schedule.depth) * copy_bytes_);
  ping_pong_ = stream_to_peers_ = false;
  steps_begun_ = 0;
  if (!is_short || schedule.shared) return;
  for (const Step& step : schedule.steps) {
    if (is_early(step)) {
      run_step(step, 0);
    } else if (step.lag == 0 && !copies_input(step)) {
      break;
    }
    ++steps_begun_;
  }
  batch_.flush();
}

void Executor::finish() {
  const Schedule& schedule = *schedule_;
  int greatest_lag = 0;
  for (const Step& step : schedule.steps) greatest_lag = std::max(greatest_lag, step.lag);
  try {
    if (schedule.shared) find_shared_tensors();
    ping_pong_ = uses_ping_pong();
    int64_t turn = 0;
    for (; turn + 2 * kWindowRounds <= rounds_; turn += kWindowRounds)
      run_turns(turn, turn + kWindowRounds);
    run_turns(turn, rounds_ + greatest_lag);
    if (!unfinished_.empty()) peers_.fail("the schedule leaves a transfer unfinished");
  } catch (...) {
    unfinished_.clear();
    throw;
  }
  rounds_before_ += rounds_;
  if (ping_pong_) turns_before_ += rounds_ + greatest_lag - 1;
  if (schedule.shared) release_shared_tensors();
}

// A group that moves little never takes the memory for more.
void Executor::commit_staging(int64_t bytes) {
  if (bytes <= committed_bytes_) return;
  committed_bytes_ = round_up(bytes, 4 << 10);
  const Members& members = peers_.members();
  for (int rank = 0; rank < members.local_size(); ++rank) {
    // In ping-pong, a rank may be the first to write its peer's.
    if (rank != members.local_rank() && members.size() != 2) continue;
    peers_.memory().commit_staging(rank, committed_bytes_);
  }
}

// Only once the ranks have compared headers, which tells that the peer has posted its shapes.
bool Executor::uses_ping_pong() const {
  const HostMemory& memory = peers_.memory();
  const bool is_short = staging_offset_ < 2 * kShortStagingBytes;
  return schedule_->lanes > 0 && !is_short && peers_.members().size() == 2 &&
         peers_.members().local_size() == 2 &&
         memory.control(0).shapes[schedule_->index] == memory.control(1).shapes[schedule_->index];
}

void Executor::lay_out() {
  const Request& request = *request_;
  const DType element = request.reduction.element;
  reals_per_element_ = request.element_bytes / size_of(element);
  partial_bytes_ = reals_per_element_ * reduce::accumulator_size_of(element);

  longest_block_ = request.longest_block;
  chunk_length_ = schedule_->chunk_length(longest_block_, request.element_bytes, partial_bytes_);
  rounds_ = (longest_block_ + chunk_length_ - 1) / chunk_length_;
  stage_bytes_ = round_up(schedule_->stage_slots * chunk_length_ * request.element_bytes, 64);
  copy_bytes_ =
      stage_bytes_ + round_up(schedule_->partial_slots * chunk_length_ * partial_bytes_, 64);

  // The header of an all-to-all counts only one block.
  const int blocks = request.header.kind == Kind::AllToAll ? peers_.members().size() : 1;
  const int64_t touched =
      blocks * request.header.count * request.element_bytes * peers_.members().local_size();
  // All-reduce has just read what it overwrites, so those lines are in cache anyway.
  stream_output_ = request.collective != Collective::AllReduce && touched >= kStreamFromBytes;
}

void Executor::find_shared_tensors() {
  const Members& members = peers_.members();
  const bool own_block_only = request_->collective == Collective::AllGather;
  block_starts_.assign(members.size(), 0);
  for (int block = 1; block < members.size() && !own_block_only; ++block) {
    block_starts_[block] = block_starts_[block - 1] + request_->count_of(block - 1);
  }
  shared_tensors_.resize(members.local_size());
  for (int local_rank = 0; local_rank < members.local_size(); ++local_rank) {
    if (local_rank == members.local_rank()) continue;
    const int64_t count = own_block_only ? request_->count_of(members.host_ranks()[local_rank])
                                         : request_->header.count;
    shared_tensors_[local_rank] =
        heap_.view(local_rank, posted_header(peers_, call_, local_rank).heap_offset,
                   count * request_->element_bytes);
  }
}

void Executor::release_shared_tensors() {
  ControlBlock& control = peers_.control();
  control.publish(control.done_reading, call_.sequence);
  for (int local_rank = 0; local_rank < peers_.members().local_size(); ++local_rank) {
    peers_.await(call_, local_rank, peers_.memory().control(local_rank).done_reading,
                 call_.sequence);
  }
  // A peer that gave up in this very wait may have changed its tensor while this rank read it.
  peers_.monitor().read_notices();
  peers_.check(call_);
}

void Executor::run_turns(int64_t first, int64_t end) {
  const int64_t length = std::min(end * chunk_length_, longest_block_) - first * chunk_length_;
  const int64_t bytes = length * request_->element_bytes;
  StoreTuner& trial = tuner_for(bytes);
  // Across hosts, the network sets the pace and reads the staging from this very core.
  const bool tuned = bytes >= kTuneFromBytes && peers_.members().hosts().size() == 1;
  const bool timing = tuned && trial.timing();
  stream_to_peers_ = tuned && trial.stream();

  const auto start = timing ? Clock::now() : Clock::time_point();
  for (int64_t turn = first; turn < end; ++turn) {
    for (size_t index = 0; index < schedule_->steps.size(); ++index) {
      const Step& step = schedule_->steps[index];
      if (turn == 0 && index < steps_begun_ && is_early(step)) continue;
      const int64_t round = turn - step.lag;
      if (round >= 0 && round < rounds_) run_step(step, round);
    }
    batch_.flush();
  }
  if (tuned) trial.end_window(timing ? 1.0 * (Clock::now() - start).count() / bytes : 0);
}

// The better kind of store depends on the size, so each factor of four has a tuner of its own.
StoreTuner& Executor::tuner_for(int64_t bytes) {
  auto& by_size = tuners_[static_cast<int>(schedule_->collective)][schedule_->shared];
  size_t size = 0;
  while (size + 1 < std::size(by_size) && bytes >= kTuneFromBytes << 2 * (size + 1)) ++size;
  return by_size[size];
}

void Executor::run_step(const Step& step, int64_t round) {
  if (step.action != Action::Copy && step.action != Action::Reduce) batch_.flush();
  switch (step.action) {
    case Action::Copy:
    case Action::Reduce:
      for (size_t position = 0; position < step.blocks.size(); ++position) {
        const Chunk chunk = chunk_of(step, position, round);
        if (chunk.length == 0) continue;
        step.action == Action::Copy ? copy(step, chunk) : reduce(step, chunk);
      }
      break;
    case Action::Signal:
      peers_.control().publish(peers_.control().signals[step.tag].rounds,
                               rounds_before_ + round + 1);
      break;
    case Action::Wait:
      for (int peer : step.peers) {
        const int local_rank = peers_.members().local_rank_of(peer);
        peers_.await(call_, local_rank,
                     peers_.memory().control(local_rank).signals[step.tag].rounds,
                     rounds_before_ + round + 1);
      }
      break;
    case Action::Send:
    case Action::Receive:
      start_transfer(step, round);
      break;
    case Action::Finish:
      finish_transfers(step.tag, round);
      break;
  }
}

void Executor::copy(const Step& step, const Chunk& chunk) {
  const Place &source = step.sources[0], &target = step.target;
  const int bytes = bytes_in(target.buffer);
  const Block *from = strided_block(source, chunk), *to = strided_block(target, chunk);
  if (!from && !to) {
    char *into = address(target, chunk), *out_of = address(source, chunk);
    const size_t size = chunk.length * bytes;
    if (into != out_of) batch_.add(cpu::CopyTask{into, out_of, size, streams(target)});
    return;
  }
  // On the root of a broadcast, the source is the target.
  if (from && to && from->layout == to->layout && from->first == to->first) return;
  batch_.flush();
  char* packed = !to ? address(target, chunk) : !from ? address(source, chunk) : scratch(0);
  const int64_t piece = from && to ? kScratchBytes / bytes : chunk.length;
  for (int64_t done = 0; done < chunk.length; done += piece) {
    const int64_t length = std::min(piece, chunk.length - done);
    if (from) from->read(chunk.start + done, length, bytes, packed);
    if (to) to->write(chunk.start + done, length, bytes, packed);
  }
}

void Executor::reduce(const Step& step, const Chunk& whole) {
  const int bytes = request_->element_bytes;
  const Block* to = strided_block(step.target, whole);
  bool strided = to != nullptr;
  for (const Place& source : step.sources) strided |= strided_block(source, whole) != nullptr;

  const int64_t piece = strided ? kScratchBytes / bytes : whole.length;
  for (int64_t done = 0; done < whole.length; done += piece) {
    const int64_t start = whole.start + done, length = std::min(piece, whole.length - done);
    if (strided) batch_.flush();
    size_t scratch_used = 0;
    const auto operand = [&](const Place& place) -> cpu::ReduceOperand {
      if (strided && strided_block(place, whole)) return {scratch(scratch_used++), false};
      return {address(place, whole) + done * bytes_in(place.buffer),
              place.buffer == Buffer::Partial};
    };
    operands_.clear();
    for (const Place& source : step.sources) {
      operands_.push_back(operand(source));
      const Block* from = strided ? strided_block(source, whole) : nullptr;
      if (from) from->read(start, length, bytes, operands_.back().data);
    }
    const cpu::ReduceOperand target = operand(step.target);
    batch_.add(cpu::ReduceTask{&request_->reduction, target, operands_.data(),
                               std::ssize(operands_), length * reals_per_element_,
                               !to && streams(step.target)});
    if (to) batch_.flush();
    if (to) to->write(start, length, bytes, target.data);
  }
}

// Both sides know every block's length, so they cut a step into the same messages.
void Executor::start_transfer(const Step& step, int64_t round) {
  const bool sending = step.action == Action::Send;
  const Place& place = sending ? step.sources[0] : step.target;
  const int peer = step.peers[0];
  char *begin = nullptr, *end = nullptr;
  const auto flush = [&] {
    if (begin == nullptr) return;
    unfinished_.push_back({step.tag, round,
                           sending ? peers_.send(call_, peer, step.tag, begin, end - begin)
                                   : peers_.receive(call_, peer, step.tag, begin, end - begin)});
    begin = nullptr;
  };
  for (size_t position = 0; position < step.blocks.size(); ++position) {
    const Chunk chunk = chunk_of(step, position, round);
    if (chunk.length == 0) continue;
    char* data = address(place, chunk);
    if (begin != nullptr && data - end > kMaxPadding) flush();
    if (begin == nullptr) begin = data;
    end = data + chunk.length * bytes_in(place.buffer);
  }
  flush();
}

void Executor::finish_transfers(int tag, int64_t round) {
  const auto due = [&](const Unfinished& entry) {
    return entry.tag == tag && entry.round == round;
  };
  for (const Unfinished& entry : unfinished_) {
    if (due(entry)) peers_.await(call_, entry.message);
  }
  std::erase_if(unfinished_, due);
}

Executor::Chunk Executor::chunk_of(const Step& step, int position, int64_t round) const {
  const int block = step.blocks[position];
  const int64_t start = round * chunk_length_;
  // Only in an all-to-all does a block's length differ between the input and the output.
  const bool arriving = request_->collective == Collective::AllToAll &&
                        (step.action == Action::Receive ||
                         (step.action == Action::Copy && step.target.buffer == Buffer::Output));
  const int64_t count = arriving ? request_->outputs[block].count : request_->count_of(block);
  const int64_t length = std::clamp<int64_t>(count - start, 0, chunk_length_);
  return {block, position, round, start, length, turns_before_ + round + step.lag, step.lane};
}

const Block* Executor::strided_block(const Place& place, const Chunk& chunk) const {
  if (place.staged() || place.rank != rank_) return nullptr;
  const auto& blocks = place.buffer == Buffer::Input ? request_->inputs : request_->outputs;
  return blocks[chunk.block].layout ? &blocks[chunk.block] : nullptr;
}

char* Executor::address(const Place& place, const Chunk& chunk) const {
  const int local_rank = peers_.members().local_rank_of(place.rank), bytes = bytes_in(place.buffer);
  if (place.staged() && ping_pong_) {
    const int side = (chunk.turn + peers_.members().local_rank()) % 2;
    const int lane = (chunk.turn + chunk.lane) % schedule_->lanes;
    return peers_.memory().staging(side) + staging_offset_ + lane * copy_bytes_ +
           chunk.position * chunk_length_ * bytes;
  }
  if (place.staged()) {
    return peers_.memory().staging(local_rank) + staging_offset_ +
           chunk.round % schedule_->depth * copy_bytes_ +
           (place.buffer == Buffer::Partial ? stage_bytes_ : 0) +
           (place.slot + chunk.position) * chunk_length_ * bytes;
  }
  if (place.rank != rank_) {
    return const_cast<char*>(shared_tensors_[local_rank]) +
           (block_starts_[chunk.block] + chunk.start) * bytes;
  }
  const auto& blocks = place.buffer == Buffer::Input ? request_->inputs : request_->outputs;
  return blocks[chunk.block].data + chunk.start * bytes;
}

char* Executor::scratch(size_t index) {
  while (scratch_.size() <= index) scratch_.emplace_back(kScratchBytes);
  return scratch_[index].data();
}

bool Executor::streams(const Place& target) const {
  const bool read_by_peers =
      target.staged() || (schedule_->shared && schedule_->collective == Collective::AllReduce);
  return read_by_peers ? stream_to_peers_ : stream_output_;
}

int Executor::bytes_in(Buffer buffer) const {
  return buffer == Buffer::Partial ? partial_bytes_ : request_->element_bytes;
}

}  // namespace torch_ext::comm
