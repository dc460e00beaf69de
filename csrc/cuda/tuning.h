// Tile sizes by architecture. No entry changes a bit of any result.
#pragma once

namespace torch_ext::gpu {

// Kernels are compiled for blocks of up to this many threads, which is also Hygon's default bound.
constexpr int kMaxThreads = 256;
// Blocks are whole warps of either size.
constexpr int kThreadMultiple = 64;

struct Tuning {
  int scan_threads;      // A power of two.
  int scan_tile_bytes;   // Shared memory for one tile of all operands.
  int scan_strip_bytes;  // How far a tile reaches across the lines of an outer axis.
  // NVIDIA's GPUs start blocks in order. Elsewhere a scan numbers its tiles with an atomic counter.
  bool starts_blocks_in_order;
};

enum class Architecture { Turing, Ampere, Hopper, Cdna, Rdna, Hygon };

// Only Hopper's row is measured. The others follow from the size of their shared memory.
constexpr Tuning tuning_for(Architecture architecture) {
  constexpr Tuning kTable[] = {
      /* Turing */ {128, 20 << 10, 128, true},
      /* Ampere */ {128, 20 << 10, 128, true},
      /* Hopper */ {256, 40 << 10, 256, true},
      /* Cdna   */ {128, 20 << 10, 128, false},
      /* Rdna   */ {128, 20 << 10, 128, false},
      /* Hygon  */ {128, 20 << 10, 128, false},
  };
  return kTable[static_cast<int>(architecture)];
}

}  // namespace torch_ext::gpu
