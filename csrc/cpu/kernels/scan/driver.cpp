// Walks a scan block by block, on one thread or several, staging what a scanner cannot read as it
// lies. The same code serves every operator.

#include <atomic>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include "cpu/kernels/scan/division.h"
#include "cpu/kernels/scan/pieces.h"
#include "cpu/kernels/staging.h"
#include "cpu/parallel.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

using Role = ScanPlan::Role;

struct alignas(64) CacheLine {
  char bytes[64];
};

// Kept between calls: fresh pages would cost more than a small scan does.
char* thread_scratch(size_t bytes) {
  thread_local std::vector<CacheLine> scratch;
  if (scratch.size() * sizeof(CacheLine) < bytes) scratch.resize(bytes / sizeof(CacheLine) + 1);
  return reinterpret_cast<char*>(scratch.data());
}

// One thread's block, and the memory behind it.
class Worker {
 public:
  Worker(const ScanPlan& plan, const BlockScanner& scanner, const Division& division)
      : plan_(plan), scanner_(scanner), division_(division), cursor_(plan, division.grid) {
    block_.along = division.along;
    block_.reverse = plan.reverse;
    block_.exclusive = plan.exclusive;
    block_.element = scanner.element;
    lay_out(thread_scratch(lay_out(nullptr)));
  }

  size_t prefix_bytes() const { return prefix_bytes_; }
  void* prefix() const { return prefix_; }
  void* spare_prefix() const { return spare_prefix_; }
  const Block& block() const { return block_; }

  void enter_strip(int64_t strip) {
    int64_t offset[ScanPlan::kRoles + 1];
    division_.strips.locate(strip, 0, offset);
    lines_ = std::min(division_.strip_lines, division_.lines.size - offset[Division::kFirstLine]);
    block_.width = division_.along ? 1 : lines_;
    // Lines laid end to end are taken last first in reverse, so that memory is walked one way.
    const bool last_first = division_.along && plan_.reverse;
    for (int role = 0; role < ScanPlan::kRoles; ++role) {
      const auto& operand = plan_.operand[role];
      if (operand.data == nullptr) continue;
      const int64_t stride = division_.lines.stride[role];
      const bool backward = plan_.reverse && role != Role::kInitial;
      const int64_t first = offset[role] + (last_first ? (lines_ - 1) * stride : 0) +
                            (backward ? (plan_.length - 1) * operand.step : 0);
      strip_[role] = {static_cast<char*>(operand.data) + first * size_of(operand.dtype),
                      backward ? -operand.step : operand.step, last_first ? -stride : stride};
    }
  }

  // The strip's blocks must come in order, unless `seek` is set.
  void scan_tiles(int64_t index, bool seek) {
    cut(index, seek);
    for (int role = 0; role < ScanPlan::kRoles; ++role) {
      if (role != Role::kInitial && plan_.operand[role].data != nullptr) connect(role);
    }
    for (int k = 1; k < 3; ++k) {
      if (plan_.operand[Role::kInput + k].data == nullptr) block_.input[k] = block_.input[0];
    }
    if (plan_.operand[Role::kInitial].data != nullptr) stage_initials();
    scanner_.scan_tiles(block_);
  }

  void finish() {
    scanner_.finish(block_, prefix_);
    for (int role : {Role::kOutput, Role::kPositions}) {
      if (staged_[role]) copy(in_place(role), in_buffer(buffer_[role], scanned_dtype(role)));
    }
  }

 private:
  struct Strided {
    char* data;
    int64_t position_stride, line_stride;
  };

  // Hands out the scratch memory, and returns how much that takes.
  size_t lay_out(char* memory) {
    const int64_t length = std::min(plan_.length, division_.block_length + division_.grid);
    const int64_t lines = division_.strip_lines, lanes = scanner_.lanes;
    const int64_t count = division_.along ? length * lines : length;
    const int64_t vectors = division_.along ? 1 : (lines + lanes - 1) / lanes;
    const int64_t pieces =
        std::min(count, (division_.along ? lines : 1) *
                            (length / kTile + 1 + std::min(length, plan_.segments)));
    size_t used = 0;
    const auto take = [&](size_t bytes) {
      char* start = memory == nullptr ? nullptr : memory + used;
      used += (bytes + 2 * sizeof(CacheLine) - 1) & -sizeof(CacheLine);
      return start;
    };
    prefix_bytes_ = vectors * scanner_.state_bytes;
    prefix_ = take(prefix_bytes_);
    spare_prefix_ = take(prefix_bytes_);
    block_.carry = take(prefix_bytes_);
    block_.totals = take((count / kTile + 1) * prefix_bytes_);
    block_.states = take((count + 3 * kGroup) * prefix_bytes_ / (division_.along ? lanes : 1));
    pieces_ = reinterpret_cast<Piece*>(take(pieces * sizeof(Piece)));
    for (int role = 0; role < ScanPlan::kRoles; ++role) {
      if (plan_.operand[role].data == nullptr) continue;
      buffer_[role] = take(length * lines * size_of(scanned_dtype(role)));
    }
    if (rounds_input()) rounded_ = take(length * lines * size_of(plan_.function.dtype));
    return used;
  }

  DType scanned_dtype(int role) const {
    return role == Role::kPositions ? DType::Int64 : scanner_.element;
  }

  // Integers need no such step: wrapping commutes with their sums and products.
  bool rounds_input() const {
    const DType dtype = plan_.function.dtype;
    return !is_integer(dtype) && dtype != scanner_.element &&
           dtype != plan_.operand[Role::kInput].dtype;
  }

  void cut(int64_t index, bool seek) {
    const bool whole_lines = plan_.length <= division_.block_length;
    if (whole_lines && lines_cut_ == lines_) return;  // The last strip's pieces fit this one too.
    if (seek || index == 0) cursor_.seek(index * division_.block_length);
    begin_ = cursor_.place();
    Piece* end = cursor_.cut(std::min(plan_.length, (index + 1) * division_.block_length), pieces_);
    length_ = cursor_.place() - begin_;
    pieces_per_line_ = end - pieces_;
    const int64_t copies = division_.along ? lines_ : 1;
    for (const Piece* stop = pieces_ + copies * pieces_per_line_; end != stop; ++end) {
      *end = end[-pieces_per_line_];
      end->begin += length_;
    }
    block_.pieces = pieces_;
    block_.pieces_end = end;
    block_.count = copies * length_;
    lines_cut_ = lines_;
  }

  // Matrices have the lanes' direction as their columns.
  Matrix in_place(int role) const {
    const auto [data, position_stride, line_stride] = strip_[role];
    const DType dtype = plan_.operand[role].dtype;
    char* first = data + begin_ * position_stride * size_of(dtype);
    if (division_.along) return {first, dtype, line_stride, position_stride};
    return {first, dtype, position_stride, line_stride};
  }

  Matrix in_buffer(char* buffer, DType dtype) const {
    const int64_t columns = division_.along ? length_ : lines_;
    if (!plan_.reverse) return {buffer, dtype, columns, 1};
    const int64_t first = length_ * lines_ - (division_.along ? 1 : columns);
    return {buffer + first * size_of(dtype), dtype, -columns, division_.along ? -1 : 1};
  }

  // Copies the block in the order of its memory, which in reverse is from its end.
  void copy(Matrix to, Matrix from) const {
    const int64_t rows = division_.along ? lines_ : length_;
    const int64_t columns = division_.along ? length_ : lines_;
    for (Matrix* matrix : {&to, &from}) {
      if (!plan_.reverse) break;
      int64_t last = (rows - 1) * matrix->row_stride;
      matrix->row_stride *= -1;
      if (division_.along) {
        last += (columns - 1) * matrix->column_stride;
        matrix->column_stride *= -1;
      }
      matrix->data = static_cast<char*>(matrix->data) + last * size_of(matrix->dtype);
    }
    copy_matrix(to, from, rows, columns);
  }

  // Points the block at an operand, or at its staged copy.
  void connect(int role) {
    const DType dtype = scanned_dtype(role);
    const Matrix buffer = in_buffer(buffer_[role], dtype);
    Matrix source = in_place(role);
    const bool rounds = role == Role::kInput && rounds_input();
    staged_[role] = rounds || source.dtype != dtype ||
                    source.column_stride != buffer.column_stride ||
                    (division_.along && lines_ > 1 && source.row_stride != buffer.row_stride);
    if (rounds) {
      const Matrix rounded = in_buffer(rounded_, plan_.function.dtype);
      copy(rounded, source);
      source = rounded;
    }
    if (staged_[role] && role >= Role::kInput) copy(buffer, source);
    const Matrix& used = staged_[role] ? buffer : source;
    (role == Role::kOutput      ? block_.output
     : role == Role::kPositions ? block_.positions
                                : block_.input[role - Role::kInput]) = {
        static_cast<char*>(used.data), used.row_stride * size_of(dtype)};
  }

  void stage_initials() {
    const auto [data, segment_stride, line_stride] = strip_[Role::kInitial];
    const DType dtype = plan_.operand[Role::kInitial].dtype;
    block_.initials = {buffer_[Role::kInitial], block_.width * size_of(scanner_.element)};
    for (int64_t i = 0; i < pieces_per_line_; ++i) {
      if (!pieces_[i].starts_segment) continue;
      char* to = block_.initials.data + i * block_.initials.row_bytes;
      char* from = data + pieces_[i].segment * segment_stride * size_of(dtype);
      if (division_.along) {
        copy_matrix({to, scanner_.element, pieces_per_line_, 1}, {from, dtype, line_stride, 1},
                    lines_, 1);
      } else {
        copy_matrix({to, scanner_.element, 0, 1}, {from, dtype, 0, line_stride}, 1, lines_);
      }
    }
  }

  const ScanPlan& plan_;
  const BlockScanner& scanner_;
  const Division& division_;
  PieceCursor cursor_;
  Block block_{};

  Strided strip_[ScanPlan::kRoles];
  int64_t lines_ = 0, lines_cut_ = 0;
  int64_t begin_ = 0, length_ = 0, pieces_per_line_ = 0;

  Piece* pieces_;
  char* buffer_[ScanPlan::kRoles];
  char* rounded_ = nullptr;
  bool staged_[ScanPlan::kRoles] = {};
  void *prefix_, *spare_prefix_;
  size_t prefix_bytes_;
};

int64_t blocks_per_strip(const ScanPlan& plan, const Division& division) {
  return (plan.length + division.block_length - 1) / division.block_length;
}

void share_strips(const ScanPlan& plan, const BlockScanner& scanner, const Division& division) {
  const int64_t strips = division.strips.count(), blocks = blocks_per_strip(plan, division);
  run_on_threads(division.threads, [&](int thread) {
    Worker worker(plan, scanner, division);
    const int64_t end = strips * (thread + 1) / division.threads;
    for (int64_t strip = strips * thread / division.threads; strip < end; ++strip) {
      worker.enter_strip(strip);
      for (int64_t block = 0; block < blocks; ++block) {
        worker.scan_tiles(block, false);
        worker.finish();
      }
    }
  });
}

// Threads scan neighbouring blocks at once and hand the prefix on, so memory is read only once.
// A block is numbered when a running thread takes it, so no thread waits for one that is not.
void chain_blocks(const ScanPlan& plan, const BlockScanner& scanner, const Division& division) {
  const int64_t blocks = blocks_per_strip(plan, division), all = division.strips.count() * blocks;
  alignas(64) std::atomic<int64_t> taken{0};
  alignas(64) std::atomic<int64_t> passed{0};
  const void* handed = nullptr;
  run_on_threads(division.threads, [&](int) {
    Worker worker(plan, scanner, division);
    for (int64_t turn; (turn = taken.fetch_add(1, std::memory_order_relaxed)) < all;) {
      worker.enter_strip(turn / blocks);
      worker.scan_tiles(turn % blocks, true);
      for (int spins = 0; passed.load(std::memory_order_acquire) != turn; ++spins) {
        if (spins > 20000) std::this_thread::yield();
      }
      if (turn != 0) std::memcpy(worker.prefix(), handed, worker.prefix_bytes());
      handed = std::memcpy(worker.spare_prefix(), worker.prefix(), worker.prefix_bytes());
      scanner.advance(worker.block(), worker.spare_prefix());
      passed.store(turn + 1, std::memory_order_release);
      worker.finish();
    }
  });
}

}  // namespace

void scan(const ScanPlan& plan) {
  with_scanner(plan, [](const ScanPlan& plan, const BlockScanner& scanner) {
    const Division division(plan, scanner);
    (division.chained ? chain_blocks : share_strips)(plan, scanner, division);
  });
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
