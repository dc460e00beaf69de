// Sklansky's prefix network over one group, whether its members lie in lanes or in registers.
#pragma once

#include "cpu/kernels/scan/access.h"
#include "cpu/kernels/scan/block.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// A state, seen as the registers that it consists of.
template <typename State>
struct Fields {
  static constexpr int kCount = sizeof(State) / sizeof(Doubles);
  Doubles field[kCount];
};

// Calls body(0) to body(kCount - 1). Rare paths stay loops, which keeps the build short.
template <int kCount, bool kUnrolled = true, typename Body>
TORCH_EXT_INLINE void repeat(Body&& body) {
  if constexpr (kUnrolled) {
    TORCH_EXT_UNROLL
    for (int i = 0; i < kCount; ++i) body(i);
  } else {
    _Pragma("GCC unroll 1") for (int i = 0; i < kCount; ++i) body(i);
  }
}

template <typename Pattern, typename State>
TORCH_EXT_INLINE State shuffle_states(State a, State b) {
  auto x = bit_cast<Fields<State>>(a);
  const auto y = bit_cast<Fields<State>>(b);
  repeat<Fields<State>::kCount>([&](int i) TORCH_EXT_INLINE_LAMBDA {
    x.field[i] = shuffle<Pattern>(x.field[i], y.field[i]);
  });
  return bit_cast<State>(x);
}

template <int kLane>
struct Broadcast {
  static constexpr int source(int) { return kLane; }
};

template <typename State>
TORCH_EXT_INLINE State last_lane(State state) {
  return shuffle_states<Broadcast<kLanes - 1>>(state, state);
}

// At each level, the second half of every 2 * span members takes in the last of the first half.
constexpr bool receives(int member, int span) { return member & span; }
constexpr int sender(int member, int span) { return (member & ~(2 * span - 1)) + span - 1; }

template <int kSpan>
struct Senders {
  static constexpr int source(int lane) { return sender(lane, kSpan); }
};
template <int kSpan>
struct Receivers {
  static constexpr int source(int lane) { return receives(lane, kSpan) ? kLanes + lane : lane; }
};

template <int kSpan = 1, typename Op, typename State>
TORCH_EXT_INLINE State scan_lanes(const Op& op, State x) {
  if constexpr (kSpan == kLanes) {
    return x;
  } else {
    const State combined = op.combine(shuffle_states<Senders<kSpan>>(x, x), x);
    return scan_lanes<2 * kSpan>(op, shuffle_states<Receivers<kSpan>>(x, combined));
  }
}

template <bool kAlong>
constexpr int kGroupRegisters = kAlong ? kGroup / kLanes : kGroup;

// Gives emit(i, carry ∘ network) for each register i of a group, and returns the group's total.
template <bool kAlong, bool kPlain, typename Op, typename Read, typename Locate, typename Emit>
TORCH_EXT_INLINE auto scan_group_as(const Op& op, const typename Op::State& carry, Read& read,
                                    Locate& position, Emit& emit) {
  constexpr int kCount = kGroupRegisters<kAlong>;
  typename Op::State x[kCount];
  repeat<kCount, kPlain>([&](int i) TORCH_EXT_INLINE_LAMBDA {
    typename Op::Inputs inputs;
    read(i, inputs);
    x[i] = op.template lift<kPlain>(inputs, position(i));
    if constexpr (kAlong) x[i] = scan_lanes(op, x[i]);
  });
  repeat<__builtin_ctz(kCount), kPlain>([&](int level) TORCH_EXT_INLINE_LAMBDA {
    repeat<kCount, kPlain>([&](int i) TORCH_EXT_INLINE_LAMBDA {
      if (!receives(i, 1 << level)) return;
      const auto& earlier = x[sender(i, 1 << level)];
      x[i] = op.combine(kAlong ? last_lane(earlier) : earlier, x[i]);
    });
  });
  repeat<kCount, kPlain>([&](int i) TORCH_EXT_INLINE_LAMBDA { emit(i, op.combine(carry, x[i])); });
  return op.combine(carry, kAlong ? last_lane(x[kCount - 1]) : x[kCount - 1]);
}

// read(i, inputs) and position(i) describe register i. Returns the carry, not yet settled.
template <bool kAlong, typename Op, typename Read, typename Locate, typename Emit>
TORCH_EXT_INLINE auto scan_group(const Op& op, const typename Op::State& carry, Read read,
                                 Locate position, Emit emit) {
  if constexpr (Op::kHasPlainCase) {
    auto plain = Doubles{} == Doubles{};
    repeat<kGroupRegisters<kAlong>>([&](int i) TORCH_EXT_INLINE_LAMBDA {
      typename Op::Inputs inputs;
      read(i, inputs);
      plain &= op.is_plain(inputs);
    });
    if (__builtin_expect(!all_lanes(plain), false)) {
      return scan_group_as<kAlong, false>(op, carry, read, position, emit);
    }
  }
  return scan_group_as<kAlong, true>(op, carry, read, position, emit);
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
