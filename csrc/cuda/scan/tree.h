// From the total of each run to the total of all runs before it, in one fixed order.
//
// Number a line's runs from zero. Node i totals the 2^k runs that end at run i, where 2^k is the
// largest power of two that divides i + 1, as a perfect binary tree (Fenwick, 1994). The prefix of
// run i folds, from left to right, one node for each bit that is set in i.
//
// That order knows nothing of tiles. A tile holds a power of two of each line's runs, so the low
// bits of i name nodes of its own, and the high bits name the last nodes of earlier tiles. Any
// shape of tile therefore gives the same bits. And since a tile publishes its node before it asks
// for its prefix, waits form chains of logarithmic length, never one through all tiles.
#pragma once

#include "cuda/scan/tile.h"

namespace torch_ext::gpu {

template <typename Op>
struct Node {
  using State = typename Op::State;

  State state;
  bool restarts;  // A line or segment starts within, so nothing earlier counts.

  friend TORCH_EXT_DEVICE Node join(const Node& first, const Node& then) {
    if (then.restarts) return then;
    return {Op::settle(Op::combine(first.state, then.state)), first.restarts};
  }
};

// A node in global memory. Each word has 32 bits of the state beside a tag that says it is
// written, so a reader needs no fence, and no second trip to memory.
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

// All threads of a block use it together, each for its own run.
template <typename Op>
class Tree {
 public:
  using State = typename Op::State;

  // `line` and `run` count within the tile.
  TORCH_EXT_DEVICE Tree(const Tiling& tiling, const Tile& tile, Mailbox<Op>* mailboxes, int line,
                        int run, bool has_line)
      : tiling_(tiling),
        tile_(tile),
        mailboxes_(mailboxes),
        line_(line),
        run_(run),
        has_line_(has_line) {}

  TORCH_EXT_DEVICE State prefix(const Node<Op>& total) const {
    Node<Op> node = sweep_up(total);
    // The last run's node is no part of a prefix within the tile, so the carry takes its place.
    if (tiling_.layers > 1) node = exchange(node);
    barrier();
    put(node);
    barrier();

    Node<Op> prefix{Op::identity(), false};
    if (!has_line_) return prefix.state;
    if (tile_.layer > 0) prefix = get(runs() - 1);
    TORCH_EXT_NOT_UNROLLED
    for (int covered = 0; covered != run_;) {
      covered += highest_bit(run_ - covered);
      prefix = join(prefix, get(covered - 1));
    }
    return prefix.state;
  }

 private:
  static TORCH_EXT_DEVICE int highest_bit(int n) { return 1 << (31 - __builtin_clz(n)); }

  TORCH_EXT_DEVICE int runs() const { return tiling_.runs.value(); }

  // Each thread has one place in shared memory, and reads those of its own line.
  TORCH_EXT_DEVICE State* states() const {
    return reinterpret_cast<State*>(shared_memory() + tiling_.states_offset);
  }
  TORCH_EXT_DEVICE char* flags() const { return shared_memory() + tiling_.flags_offset; }

  TORCH_EXT_DEVICE void put(const Node<Op>& node) const {
    states()[thread_index()] = node.state;
    flags()[thread_index()] = node.restarts;
  }

  TORCH_EXT_DEVICE Node<Op> get(int run) const {
    const int thread = thread_index() + (run - run_) * tiling_.inner_lines.value();
    return {states()[thread], flags()[thread] != 0};
  }

  static TORCH_EXT_DEVICE Node<Op> from_lane_below(const Node<Op>& node, int distance) {
    auto words = bit_cast<typename Mailbox<Op>::Words>(node.state);
    TORCH_EXT_UNROLLED
    for (int i = 0; i < Mailbox<Op>::kWords; ++i) {
      words.word[i] = shuffle_up(words.word[i], distance);
    }
    return {bit_cast<State>(words), shuffle_up(node.restarts, distance) != 0};
  }

  // This run's node, as far as the tile reaches.
  TORCH_EXT_DEVICE Node<Op> sweep_up(Node<Op> node) const {
    TORCH_EXT_NOT_UNROLLED
    for (int half = 1; 2 * half <= runs(); half *= 2) {
      const int place = (run_ + 1) & (2 * half - 1);
      const int distance = half * tiling_.inner_lines.value();
      Node<Op> left = node;
      if (tiling_.is_regular && 2 * distance <= warp_size()) {
        left = from_lane_below(node, distance);
      } else {
        // A node that is read here is finished, so no later write can change it.
        if (place == half) put(node);
        barrier();
        if (place == 0 && has_line_) left = get(run_ - half);
      }
      if (place == 0) node = join(left, node);
    }
    return node;
  }

  // Publishes the tile's node. Returns the total of all earlier tiles to the line's last thread,
  // and `node` to the others.
  TORCH_EXT_DEVICE Node<Op> exchange(Node<Op> node) const {
    const int layer = tile_.layer;
    if (layer + 1 < tiling_.layers) {
      const int trailing_ones = layer & ~(layer + 1);
      const Node<Op> whole = gather<true>(node, trailing_ones);
      if (is_last()) mailbox(0).post(whole);
    }
    const Node<Op> carry = gather<false>({Op::identity(), false}, layer);
    return is_last() ? carry : node;
  }

  TORCH_EXT_DEVICE Mailbox<Op>& mailbox(int layers_back) const {
    const int tile = tile_.number - layers_back * tiling_.layer_tiles.value();
    return mailboxes_[int64_t{tile} * tiling_.tile_lines + line_];
  }

  TORCH_EXT_DEVICE bool is_last() const { return has_line_ && run_ == runs() - 1; }

  // Joins to `sum` the nodes that `bits` of the layer's number name: on its left from the lowest
  // bit up, or on its right from the highest down. A line's threads wait for one node each.
  template <bool kLeftwards>
  TORCH_EXT_DEVICE Node<Op> gather(Node<Op> sum, int bits) const {
    TORCH_EXT_NOT_UNROLLED
    while (bits != 0) {
      int mine = 0, count = 0;
      TORCH_EXT_NOT_UNROLLED
      for (; bits != 0 && count < runs(); ++count) {
        const int bit = kLeftwards ? bits & -bits : highest_bit(bits);
        if (count == run_) mine = bit;
        bits -= bit;
      }
      barrier();
      if (mine != 0 && has_line_) put(mailbox((tile_.layer & (mine - 1)) + 1).await());
      barrier();
      if (is_last()) {
        TORCH_EXT_NOT_UNROLLED
        for (int i = 0; i < count; ++i) sum = kLeftwards ? join(get(i), sum) : join(sum, get(i));
      }
    }
    return sum;
  }

  const Tiling& tiling_;
  const Tile& tile_;
  Mailbox<Op>* mailboxes_;
  int line_, run_;
  bool has_line_;
};

}  // namespace torch_ext::gpu
