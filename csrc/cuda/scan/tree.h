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
    return {Op::normalize(Op::combine(first.state, then.state)), first.restarts};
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
    Node<Op> node = sweep_up(total, runs());
    if (tile_.layer + 1 < tiling_.layers) publish(node);
    // The last run's node is no part of a prefix within the tile, so the carry takes its place.
    const Node<Op> earlier = carry();
    if (run_ == runs() - 1) node = earlier;
    barrier();
    put(node);
    barrier();

    if (!has_line_) return Op::identity();
    Node<Op> prefix = get(runs() - 1);
    TORCH_EXT_NOT_UNROLLED
    for (int covered = 0; covered != run_;) {
      covered += highest_bit(run_ - covered);
      prefix = join(prefix, get(covered - 1));
    }
    return prefix.state;
  }

 private:
  static TORCH_EXT_DEVICE int lowest_bit(int n) { return n & -n; }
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

  // Builds nodes of up to `size` runs, and returns this run's.
  TORCH_EXT_DEVICE Node<Op> sweep_up(Node<Op> node, int size) const {
    const int lines = tiling_.inner_lines.value();
    int half = 1;
    if (tiling_.is_regular) {
      TORCH_EXT_UNROLLED
      for (int span = 2; span <= warp_size(); span *= 2) {
        if (span > size || span * lines > warp_size()) break;
        const Node<Op> left = from_lane_below(node, span / 2 * lines);
        if ((run_ + 1) % span == 0) node = join(left, node);
        half = span;
      }
    }
    TORCH_EXT_NOT_UNROLLED
    for (; 2 * half <= size; half *= 2) {
      const int place = (run_ + 1) & (2 * half - 1);
      // A node that is read here is finished, so no later level writes to its place.
      if (place == half) put(node);
      barrier();
      if (place == 0 && has_line_) node = join(get(run_ - half), node);
    }
    return node;
  }

  TORCH_EXT_DEVICE bool is_last() const { return has_line_ && run_ == runs() - 1; }

  // For this line's total over `size` layers, the last of which is `back` before this tile's.
  TORCH_EXT_DEVICE Mailbox<Op>& mailbox(int back, int size) const {
    const int layer = tile_.layer - back;
    // A fan-in of two posts only a tile's largest node. Otherwise, number all nodes in order.
    const int64_t row = tiling_.fan_in == 2 ? layer : 2 * int64_t{layer} + 1 - size;
    const int64_t tile = tile_.number + (row - tile_.layer) * tiling_.layer_tiles.value();
    return mailboxes_[tile * tiling_.tile_lines + line_];
  }

  // Posts the largest node that ends with this tile, from the tile's total in its last run. Each
  // round waits for up to fan_in equal parts at once, so that few waits follow one another.
  TORCH_EXT_DEVICE void publish(Node<Op> node) const {
    const int whole = lowest_bit(tile_.layer + 1), back = runs() - 1 - run_;
    int size = 1;
    TORCH_EXT_NOT_UNROLLED
    while (size < whole) {
      if (is_last() && tiling_.fan_in > 2) mailbox(0, size).post(node);
      const int missing = whole >> (31 - __builtin_clz(size));
      const int parts = missing < tiling_.fan_in ? missing : tiling_.fan_in;
      if (has_line_ && back > 0 && back < parts) node = mailbox(back * size, size).await();
      barrier();
      node = sweep_up(node, parts);
      size *= parts;
    }
    if (is_last()) mailbox(0, size).post(node);
  }

  // The total of all earlier tiles, for the line's last thread. Its threads wait for a node each.
  TORCH_EXT_DEVICE Node<Op> carry() const {
    Node<Op> sum{Op::identity(), false};
    TORCH_EXT_NOT_UNROLLED
    for (int left = __builtin_popcount(tile_.layer); left > 0; left -= runs()) {
      barrier();
      if (has_line_ && run_ < left) {
        int end = tile_.layer;
        TORCH_EXT_NOT_UNROLLED
        for (int later = left - 1 - run_; later > 0; --later) end -= lowest_bit(end);
        put(mailbox(tile_.layer - end + 1, lowest_bit(end)).await());
      }
      barrier();
      if (is_last()) {
        TORCH_EXT_NOT_UNROLLED
        for (int i = 0; i < left && i < runs(); ++i) sum = join(sum, get(i));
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
