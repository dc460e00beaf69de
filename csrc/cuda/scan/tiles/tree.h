// Computes each run's prefix, the total of all runs before it in its line, in one fixed order.
//
// Number a line's runs from zero. Node i totals the 2^k runs that end at run i, where 2^k is the
// largest power of two that divides i + 1, as a perfect binary tree (Fenwick, 1994). The prefix of
// run i folds, from left to right, one node for each bit that is set in i.
//
// That order does not depend on tiles. A tile holds a power of two of each line's runs, so the low
// bits of i name nodes of its own, and the high bits name the last nodes of earlier tiles. Any
// shape of tile therefore gives the same bits. And since a tile publishes its node before it asks
// for its prefix, waits form chains of logarithmic length, never one through all tiles.
#pragma once

#include "cuda/element.h"
#include "cuda/scan/tiles/tile.h"
#include "math/scan/recurrence.h"

namespace torch_ext::gpu {

template <typename Op>
struct Node {
  using State = typename Op::State;

  State state;
  // Whether a line or segment starts within the node's runs, so that nothing earlier counts. It is
  // not a bool, because the padding after one would make nvcc copy nodes byte by byte.
  int64_t restarts;

  friend TORCH_EXT_DEVICE Node join(const Node& first, const Node& then) {
    if (then.restarts) return then;
    return {Op::normalize(Op::combine(first.state, then.state)), first.restarts};
  }
};

// Joins a node to the total of a line so far. Nothing is ever joined before the result, so a
// Recurrence's gate, which would multiply an earlier state, need not be computed.
template <typename Op>
TORCH_EXT_DEVICE Node<Op> extend(const Node<Op>& prefix, const Node<Op>& then) {
  Node<Op> result = join(prefix, then);
  if constexpr (std::is_same_v<Op, Recurrence<typename Op::Value>>) {
    result.state.gate = Op::identity().gate;
  }
  return result;
}

// A node in global memory, through which a tile passes a total to later tiles. Each word has 32
// bits of the state beside a tag that says it is written, so a reader needs no fence, and no second
// trip to memory.
template <typename Op>
class Mailbox {
 public:
  TORCH_EXT_DEVICE void post(const Node<Op>& node) {
    const auto words = bit_cast<Words>(node.state);
    const uint64_t tag = node.restarts ? kWritten | kRestarts : kWritten;
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kWords; i += 2) {
      store_relaxed(word_ + i, tag | words.word[i], tag | words.word[i + 1]);
    }
  }

  TORCH_EXT_DEVICE Node<Op> await() const {
    for (;; back_off()) {
      Words words;
      uint64_t tag = ~uint64_t{0};
      TORCH_EXT_UNROLLED
      for (int i = 0; i < kWords; i += 2) {
        uint64_t first, second;
        load_relaxed(word_ + i, first, second);
        tag &= first & second;
        words.word[i] = uint32_t(first);
        words.word[i + 1] = uint32_t(second);
      }
      if (tag & kWritten) return {bit_cast<typename Op::State>(words), (tag & kRestarts) != 0};
    }
  }

  static constexpr int kWords = sizeof(typename Op::State) / 4;
  struct Words {
    uint32_t word[kWords];
  };

 private:
  static_assert(kWords % 2 == 0);
  static constexpr uint64_t kWritten = uint64_t{1} << 32, kRestarts = uint64_t{2} << 32;

  alignas(16) uint64_t word_[kWords];
};

// The tree's nodes for one tile, in shared memory. All threads of a block must call prefix(). Joins
// are done in float64 by as few warps as possible, since a warp pays for an instruction in full
// however few of its threads take part.
//
// Entry p of a line is the node that ends with the line's p-th run in the tile, counted from one.
// Sweeping down replaces it by the total of the line so far. Entry 0 is that of all earlier tiles.
template <typename Op>
class Tree {
 public:
  using State = typename Op::State;

  TORCH_EXT_DEVICE Tree(const Tiling& tiling, const Tile& tile, Mailbox<Op>* mailboxes)
      : tiling_(tiling),
        mailboxes_(mailboxes),
        tile_(not_hoisted(tile.number)),
        layer_(not_hoisted(tile.layer)),
        worker_(not_hoisted(thread_index())) {
    line_ = tiling.tile_lines.split(worker_);
  }

  // Takes the total of this thread's run, and returns that of all runs before it. `line` and `run`
  // count within the tile. A thread that has no run passes a line beyond the tile's.
  TORCH_EXT_DEVICE State prefix(int line, int run, const Node<Op>& total) const {
    const bool has_slot = line < tiling_.tile_lines.value();
    if (has_slot) entry(line, run + 1) = total;
    if (worker_ == 0) entry(0) = {Op::identity(), false};
    // Only later tiles need the last run's total.
    const int used = layer_ + 1 < tiling_.layers ? runs() : runs() - 1;
    sweep_up(used);
    if (tiling_.layers > 1) exchange();
    sweep_down();
    return has_slot ? entry(line, run).state : Op::identity();
  }

 private:
  static TORCH_EXT_DEVICE int lowest_bit(int n) { return n & -n; }
  static TORCH_EXT_DEVICE int log2(int n) { return 31 - __builtin_clz(n); }

  TORCH_EXT_DEVICE int runs() const { return tiling_.runs.value(); }

  TORCH_EXT_DEVICE Node<Op>& entry(int line, int p) const {
    auto* nodes = reinterpret_cast<Node<Op>*>(shared_memory() + tiling_.nodes_offset);
    return nodes[padded_index(p * tiling_.tile_lines.value() + line)];
  }
  TORCH_EXT_DEVICE Node<Op>& entry(int p) const { return entry(line_, p); }

  // Turns entries 1 to `count` from leaves into nodes. It starts and ends with a barrier.
  TORCH_EXT_DEVICE void sweep_up(int count) const {
    TORCH_EXT_NOT_UNROLLED
    for (int half = 1;; half *= 2) {
      barrier();
      if (2 * half > count) return;
      const int p = 2 * half * (worker_ + 1);
      if (p <= count) entry(p) = join(entry(p - half), entry(p));
    }
  }

  TORCH_EXT_DEVICE void sweep_down() const {
    TORCH_EXT_NOT_UNROLLED
    for (int size = 1 << log2(runs() - 1); size > 0; size /= 2) {
      const int p = size * (2 * worker_ + 1);
      if (p < runs()) entry(p) = extend(entry(p - size), entry(p));
      barrier();
    }
  }

  // Posts this tile's node for later tiles, and totals the earlier ones in entry 0. Both overwrite
  // the other entries, which are saved in registers meanwhile.
  TORCH_EXT_DEVICE void exchange() const {
    const bool is_worker = worker_ < runs();
    const Node<Op> kept = entry(is_worker ? worker_ + 1 : 1);
    if (layer_ + 1 < tiling_.layers) publish(entry(runs()));
    gather_earlier_tiles();
    if (is_worker) entry(worker_ + 1) = kept;
    barrier();
  }

  // The mailbox for this line's total over `size` layers, the last of which is `back` layers before
  // this tile's.
  TORCH_EXT_DEVICE Mailbox<Op>& mailbox(int back, int size) const {
    const int layer = layer_ - back;
    // A fan-in of two posts only a tile's largest node. Otherwise, number all nodes in order.
    const int64_t row = tiling_.fan_in == 2 ? layer : 2 * int64_t{layer} + 1 - size;
    const int64_t tile = tile_ + (row - layer_) * tiling_.layer_tiles.value();
    return mailboxes_[tile * tiling_.tile_lines.value() + line_];
  }

  // Posts the largest node that ends with this tile, starting from the tile's total. Each round
  // waits for up to fan_in equal parts at once, so that few waits follow one another.
  TORCH_EXT_DEVICE void publish(Node<Op> node) const {
    const int whole = lowest_bit(layer_ + 1);
    int size = 1;
    TORCH_EXT_NOT_UNROLLED
    while (size < whole) {
      if (worker_ == 0 && tiling_.fan_in > 2) mailbox(0, size).post(node);
      const int missing = whole >> log2(size);
      const int parts = missing < tiling_.fan_in ? missing : tiling_.fan_in;
      if (worker_ > 0 && worker_ < parts) node = mailbox(worker_ * size, size).await();
      barrier();
      if (worker_ < parts) entry(parts - worker_) = node;
      sweep_up(parts);
      node = entry(parts);
      size *= parts;
    }
    if (worker_ == 0) mailbox(0, size).post(node);
  }

  // Totals the earlier tiles in entry 0. They are covered by one node for each bit that is set in
  // the layer's number, and each of a line's workers waits for one of those.
  TORCH_EXT_DEVICE void gather_earlier_tiles() const {
    TORCH_EXT_NOT_UNROLLED
    for (int left = __builtin_popcount(layer_);; left -= runs()) {
      barrier();
      if (left <= 0) return;
      const int count = left < runs() ? left : runs();
      if (worker_ < count) {
        int end = layer_;
        TORCH_EXT_NOT_UNROLLED
        for (int later = left - 1 - worker_; later > 0; --later) end -= lowest_bit(end);
        entry(worker_ + 1) = mailbox(layer_ - end + 1, lowest_bit(end)).await();
      }
      barrier();
      if (worker_ == 0) {
        Node<Op> sum = entry(0);
        TORCH_EXT_NOT_UNROLLED
        for (int p = 1; p <= count; ++p) sum = extend(sum, entry(p));
        entry(0) = sum;
      }
    }
  }

  const Tiling& tiling_;
  Mailbox<Op>* mailboxes_;
  int tile_, layer_;
  // Within the tree a thread is worker number `worker_` of line `line_`, whichever line its own run
  // is in.
  int worker_, line_;
};

}  // namespace torch_ext::gpu
