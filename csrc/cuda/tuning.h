// Limits on a block, and the scan's tile sizes (scan/tiles/tiling.h) by architecture. No entry
// changes a bit of any result.
#pragma once

namespace torch_ext::gpu {

// Kernels are compiled for blocks of up to this many threads, which is also Hygon's default bound.
constexpr int kMaxThreads = 256;
constexpr int kMaxScanThreads = 128;
// A block's thread count is a multiple of this, so it is whole warps of either 32 or 64 threads.
constexpr int kThreadMultiple = 64;
// The shared memory that a block may use on every GPU without opting in to more.
constexpr int kMaxSharedBytes = 48 << 10;

struct Tuning {
  int scan_threads;      // A power of two, up to kMaxScanThreads.
  int scan_tile_bytes;   // Shared memory for one tile of all operands.
  int scan_strip_bytes;  // A tile's width across the columns, in a scan along an outer axis.
  int scan_fan_in;       // A power of two: how many tiles' totals one tile gathers at once.
};

enum class Architecture { Turing, Ampere, Hopper, Cdna, Rdna, Hygon };

// Each row follows from the size of the architecture's shared memory.
constexpr Tuning tuning_for(Architecture architecture) {
  constexpr Tuning kTable[] = {
      /* Turing */ {128, 20 << 10, 128, 32},
      /* Ampere */ {128, 40 << 10, 128, 32},
      /* Hopper */ {128, 40 << 10, 256, 32},
      /* Cdna   */ {128, 20 << 10, 128, 32},
      /* Rdna   */ {128, 20 << 10, 128, 32},
      /* Hygon  */ {128, 20 << 10, 128, 32},
  };
  return kTable[static_cast<int>(architecture)];
}

}  // namespace torch_ext::gpu
