// Moves an operator's states between lanes, whatever they are made of.
#pragma once

#include "cpu/kernels/scan/loops/access.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// A state, seen as 64-bit words: by field, then by lane.
template <typename State>
struct Words {
  static constexpr int kFields = sizeof(State) / sizeof(Doubles);
  Doubles field[kFields];
};

// Applies `function` to each pair of matching fields of a and b.
template <typename State, typename Function>
TORCH_EXT_INLINE State by_field(State a, State b, Function function) {
  auto x = bit_cast<Words<State>>(a), y = bit_cast<Words<State>>(b);
  repeat<Words<State>::kFields>(
      [&](int f) TORCH_EXT_INLINE_LAMBDA { x.field[f] = function(x.field[f], y.field[f]); });
  return bit_cast<State>(x);
}

template <typename State>
TORCH_EXT_INLINE State choose(Mask mask, State yes, State no) {
  return by_field(yes, no,
                  [&](Doubles a, Doubles b) TORCH_EXT_INLINE_LAMBDA { return mask ? a : b; });
}

template <typename Pattern, typename State>
TORCH_EXT_INLINE State shuffled(State a, State b) {
  return by_field(
      a, b, [](Doubles x, Doubles y) TORCH_EXT_INLINE_LAMBDA { return shuffle<Pattern>(x, y); });
}

// Broadcasts one lane of a state in memory to every lane.
template <typename State>
TORCH_EXT_INLINE State get_lane(const State& state, int lane) {
  Words<State> words;
  repeat<Words<State>::kFields>([&](int f) TORCH_EXT_INLINE_LAMBDA {
    const auto word = load<int64_t>(reinterpret_cast<const int64_t*>(&state) + f * kLanes + lane);
    words.field[f] = bit_cast<Doubles>(splat<Positions>(word));
  });
  return bit_cast<State>(words);
}

template <typename State>
TORCH_EXT_INLINE void set_lane(State& state, int lane, State from) {
  const auto words = bit_cast<Words<State>>(from);
  repeat<Words<State>::kFields>([&](int f) TORCH_EXT_INLINE_LAMBDA {
    store<double>(reinterpret_cast<double*>(&state) + f * kLanes + lane, words.field[f][0]);
  });
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
