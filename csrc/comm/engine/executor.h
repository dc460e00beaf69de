// Runs one rank's schedule for a collective. torch_ext/distributed/schedule.py defines the terms:
// steps, blocks, chunks, rounds and turns.
#pragma once

#include <vector>

#include "comm/faults/peers.h"
#include "comm/schedule/request.h"
#include "comm/shm/batch.h"
#include "comm/shm/shared_heap.h"
#include "comm/shm/store_tuner.h"

namespace torch_ext::comm {

class Executor {
 public:
  Executor(Peers& peers, SharedHeap& heap, cpu::BatchKernel* kernel)
      : peers_(peers), heap_(heap), rank_(peers.members().rank()), batch_(kernel) {
    commit_staging(2 * kShortStagingBytes);
  }

  // May be called before the ranks have compared headers. For a small collective it runs the first
  // steps, those that only stage the input and signal, so that the data travels with the header.
  void begin(const Call& call, const Schedule& schedule, const Request& request);

  // Runs what is left of the collective that was begun.
  void finish();

 private:
  // What one round handles of one block.
  struct Chunk {
    int block;
    int position;  // Among the step's blocks.
    int64_t round, start, length;
    int64_t turn;
    int lane;  // See ping_pong.h.
  };

  // A Send or Receive that awaits its Finish.
  struct Unfinished {
    int tag;
    int64_t round;
    Message message;
  };

  void commit_staging(int64_t bytes);
  void lay_out();
  bool uses_ping_pong() const;
  void find_shared_tensors();
  void release_shared_tensors();
  void run_turns(int64_t first, int64_t end);
  StoreTuner& tuner_for(int64_t bytes);
  void run_step(const Step& step, int64_t round);
  void copy(const Step& step, const Chunk& chunk);
  void reduce(const Step& step, const Chunk& chunk);
  void start_transfer(const Step& step, int64_t round);
  void finish_transfers(int tag, int64_t round);

  Chunk chunk_of(const Step& step, int position, int64_t round) const;
  const Block* strided_block(const Place& place, const Chunk& chunk) const;
  char* address(const Place& place, const Chunk& chunk) const;
  char* scratch(size_t index);
  bool streams(const Place& target) const;
  int bytes_in(Buffer buffer) const;

  Peers& peers_;
  SharedHeap& heap_;
  const int rank_;
  Batch batch_;

  // Signals count rounds over the group's whole life, so they never need resetting.
  uint64_t rounds_before_ = 0;
  int64_t committed_bytes_ = 0;

  // Added to the turn number under ping_pong.h's placement, so that a collective starts on the set
  // of buffers that the previous one ended on.
  int64_t turns_before_ = 0;

  // Indexed by collective, by whether its tensors are in the SharedHeap, and by size class.
  StoreTuner tuners_[kCollectiveCount][2][4];

  // The collective in progress.
  Call call_{};
  const Schedule* schedule_ = nullptr;
  const Request* request_ = nullptr;
  int partial_bytes_ = 0, reals_per_element_ = 1;
  int64_t longest_block_ = 0, rounds_ = 0, chunk_length_ = 0, stage_bytes_ = 0, copy_bytes_ = 0;
  int64_t staging_offset_ = 0;
  size_t steps_begun_ = 0;
  bool ping_pong_ = false, stream_output_ = false, stream_to_peers_ = false;
  std::vector<const char*> shared_tensors_;  // By local rank.
  std::vector<int64_t> block_starts_;
  std::vector<Unfinished> unfinished_;
  std::vector<cpu::ReduceOperand> operands_;
  std::vector<std::vector<char>> scratch_;  // Contiguous copies of strided chunks.
};

}  // namespace torch_ext::comm
