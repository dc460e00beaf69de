#include "machine.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <vector>

#include "cuda/vendor.h"
#include "fiber.h"

namespace torch_ext::gpu {

Machine machine;

namespace {

[[noreturn]] void crash(const char* cause) {
  std::fprintf(stderr, "emulated GPU: %s\n", cause);
  std::abort();
}

enum class Status { Ready, Polling, AtBarrier, Done };

struct Copy {
  void* shared;
  const void* global;
  int bytes;
};

struct Block;

struct Thread {
  Block* block = nullptr;
  int index = 0;
  Status status = Status::Done;
  std::vector<Copy> copies;
  std::optional<Fiber> fiber;
};

struct Block {
  uint32_t index = 0;
  int size = 0;
  std::unique_ptr<char[]> shared;  // Of the exact size, for AddressSanitizer.
  Thread thread[kMaxThreads];
};

const std::function<void()>* kernel = nullptr;
Thread* current = nullptr;
bool has_progressed = false;

void wait_as(Status status) {
  Thread& self = *current;
  self.status = status;
  has_progressed |= status != Status::Polling;
  self.fiber->suspend();
}

// A fiber serves one launch after another.
void run_kernels() {
  for (;; wait_as(Status::Done)) (*kernel)();
}

void resume(Thread& thread) {
  current = &thread;
  if (!thread.fiber) thread.fiber.emplace(run_kernels);
  thread.fiber->resume();
}

std::vector<uint32_t> in_order(Order order, size_t count) {
  std::vector<uint32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (order == Order::Descending) std::reverse(numbers.begin(), numbers.end());
  if (order == Order::Seeded) std::shuffle(numbers.begin(), numbers.end(), machine.random);
  return numbers;
}

int count_of(Status status, const Thread* threads, int size) {
  return std::count_if(threads, threads + size, [=](auto& one) { return one.status == status; });
}

// Up to the next barrier. Returns whether the block has ended.
bool run_block(Block& block) {
  for (const int i : in_order(machine.thread_order, block.size)) {
    if (block.thread[i].status <= Status::Polling) resume(block.thread[i]);
  }
  const int waiting = count_of(Status::AtBarrier, block.thread, block.size);
  const int done = count_of(Status::Done, block.thread, block.size);
  if (waiting > 0 && done > 0) crash("a thread ended while others wait for it at a barrier");
  if (waiting == block.size) {
    for (int i = 0; i < block.size; ++i) block.thread[i].status = Status::Ready;
  }
  return done == block.size;
}

// Kept for the life of the process, so that later launches reuse their stacks.
std::vector<Block*>& idle_blocks = *new std::vector<Block*>;

Block* start_block(uint32_t index, const Grid& grid) {
  if (idle_blocks.empty()) idle_blocks.push_back(new Block);
  Block* block = idle_blocks.back();
  idle_blocks.pop_back();
  block->index = index;
  block->size = grid.threads;
  block->shared.reset(new char[grid.shared_bytes]);
  std::memset(block->shared.get(), 0x5A, grid.shared_bytes);
  for (int i = 0; i < grid.threads; ++i) {
    Thread& thread = block->thread[i];
    thread.block = block;
    thread.index = i;
    thread.status = Status::Ready;
    thread.copies.clear();
  }
  return block;
}

}  // namespace

void run_grid(const Grid& grid, const std::function<void()>& thread) {
  if (grid.blocks == 0 || grid.threads > kMaxThreads || grid.threads % kThreadMultiple != 0 ||
      grid.shared_bytes > kMaxSharedBytes) {
    crash("invalid launch");
  }
  kernel = &thread;
  const Order order = machine.starts_blocks_in_order ? Order::Ascending : machine.block_order;
  const uint32_t count =
      std::min<uint32_t>(grid.blocks, std::abs(machine.only_blocks) ?: INT32_MAX);
  const uint32_t skipped = machine.only_blocks < 0 ? grid.blocks - count : 0;
  const auto pending = in_order(order, count);
  std::vector<Block*> resident;
  for (size_t started = 0; started < pending.size() || !resident.empty();) {
    while (started < pending.size() && int(resident.size()) < machine.resident_blocks) {
      resident.push_back(start_block(skipped + pending[started++], grid));
    }
    // The first block in the order that can move does, so that the last ones starve.
    has_progressed = false;
    for (const int i : in_order(machine.block_order, resident.size())) {
      if (run_block(*resident[i])) {
        idle_blocks.push_back(resident[i]);
        resident.erase(resident.begin() + i);
      }
      if (has_progressed) break;
    }
    if (!has_progressed) crash("deadlock");
  }
}

bool starts_blocks_in_order() { return machine.starts_blocks_in_order; }
int thread_index() { return current->index; }
int thread_count() { return current->block->size; }
uint32_t block_index() { return current->block->index; }
char* shared_memory() { return current->block->shared.get(); }

void barrier(const char* file, int line) {
  static std::map<std::pair<const char*, int>, std::string> names;
  std::string& name = names[{file, line}];
  if (name.empty()) {
    name = std::string(std::strrchr(file, '/') + 1) + ":" + std::to_string(line);
    machine.barriers.insert(name);
  }
  if (machine.removed_barrier.empty() || name != machine.removed_barrier) {
    wait_as(Status::AtBarrier);
  }
}

uint32_t take_ticket(uint32_t* counter) { return (*counter)++; }

// Other blocks may see one word without the other.
void store_relaxed(uint64_t* pair, uint64_t first, uint64_t second) {
  const int early = machine.random() % 2;
  pair[early] = early ? second : first;
  wait_as(Status::Ready);
  pair[1 - early] = early ? first : second;
}

void load_relaxed(const uint64_t* pair, uint64_t& first, uint64_t& second) {
  first = pair[0];
  second = pair[1];
}

void back_off() { wait_as(Status::Polling); }

// A copy happens as late as it may.
void start_copy(void* shared, const void* global, int bytes) {
  if ((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % bytes != 0) {
    crash("misaligned copy");
  }
  current->copies.push_back({shared, global, bytes});
}

void finish_copies() {
  for (const Copy& copy : current->copies) std::memcpy(copy.shared, copy.global, copy.bytes);
  current->copies.clear();
}

void fail_assertion(const char* message) { machine.failed_assertion = message; }

}  // namespace torch_ext::gpu
