// Moves an operator's states between lanes, whatever they are made of.
#pragma once

#include "cpu/kernels/scan/access.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// A state, seen as 64-bit words: by field, then by lane.
template <typename State>
struct Words {
  static constexpr int kFields = sizeof(State) / sizeof(Doubles);
  Doubles field[kFields];

  // One lane of a state in memory, in every lane.
  static TORCH_EXT_INLINE State get_lane(const State& state, int lane) {
    Words words;
    repeat<kFields>([&](int f) TORCH_EXT_INLINE_LAMBDA {
      const auto word = load<int64_t>(reinterpret_cast<const int64_t*>(&state) + f * kLanes + lane);
      words.field[f] = bit_cast<Doubles>(splat<Vector<int64_t>>(word));
    });
    return bit_cast<State>(words);
  }

  static TORCH_EXT_INLINE void set_lane(State& state, int lane, State from) {
    const auto words = bit_cast<Words>(from);
    repeat<kFields>([&](int f) TORCH_EXT_INLINE_LAMBDA {
      store<double>(reinterpret_cast<double*>(&state) + f * kLanes + lane, words.field[f][0]);
    });
  }

  template <typename Pattern>
  static TORCH_EXT_INLINE State shuffled(State a, State b) {
    auto x = bit_cast<Words>(a), y = bit_cast<Words>(b);
    repeat<kFields>([&](int f) TORCH_EXT_INLINE_LAMBDA {
      x.field[f] = shuffle<Pattern>(x.field[f], y.field[f]);
    });
    return bit_cast<State>(x);
  }

  // Without a branch, which segments of random lengths would mispredict.
  static TORCH_EXT_INLINE State choose(bool first, State a, State b) {
    const auto mask = splat<Vector<int64_t>>(-int64_t{first});
    auto x = bit_cast<Words>(a), y = bit_cast<Words>(b);
    repeat<kFields>([&](int f) TORCH_EXT_INLINE_LAMBDA {
      x.field[f] = bit_cast<Doubles>((bit_cast<Vector<int64_t>>(x.field[f]) & mask) |
                                     (bit_cast<Vector<int64_t>>(y.field[f]) & ~mask));
    });
    return bit_cast<State>(x);
  }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
