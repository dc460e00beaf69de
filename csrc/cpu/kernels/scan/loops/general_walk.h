// Scans with the operator itself where a fast path's check fails, and handles each segment's
// initial and final value. All of this is rare, so one copy serves every memory format and pass.
#pragma once

#include "cpu/kernels/scan/loops/progress.h"
#include "cpu/kernels/scan/loops/streams.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// Consecutive steps of one vector of lanes.
struct Stretch {
  int64_t vector, first_lane;
  int lanes;  // In use.
  int64_t step;
  int count;
  int phase;  // As in Piece.
  bool writes;
  Positions resets;  // Bit i is the reset mask at `step` + i.
};

template <typename Op>
struct GeneralWalk {
  using Value = typename Op::Value;
  using Path = GeneralPath<Op>;
  using General = Carry<Op, Path>;
  using Row = Access<Value, Format<Known::Yes, Known::Varies>>;

  // Scans the first steps of `rest` from the vector's saved Progress, and removes them from `rest`.
  // It stops at the end of the tile, so that the fast path can try again. If each lane has its own
  // resets, and so its own tiles, it scans all of `rest`.
  __attribute__((noinline)) static void take_over(const Op& op, const Block& block, Stretch& rest) {
    const Progress<Op> progress(block);
    General carry = progress.get(rest.vector);
    const bool of_lines = block.lanes_are == LanesAre::Lines, has_ages = of_lines && block.resets;
    if (!has_ages && rest.phase == kTile) {
      Unchecked unused;
      carry.start_tile(unused);
      rest.phase = 0;
      if (progress.set(rest.vector, carry)) return;
    }
    Stretch taken = rest;
    if (!has_ages) taken.count = std::min(rest.count, kTile - rest.phase);
    take(op, block, taken, carry, has_ages ? progress.age + rest.vector : nullptr);
    of_lines ? void(progress.set(rest.vector, carry)) : progress.set_general(rest.vector, carry);
    rest.step += taken.count;
    rest.count -= taken.count;
    rest.phase += taken.count;
  }

  // Scans the stretch, which must lie in one tile if `age` (see Carry::start_step) is null.
  __attribute__((noinline)) static void take(const Op& op, const Block& block,
                                             const Stretch& stretch, General& kept,
                                             Positions* age) {
    static_assert(!Op::kWritesPositions, "only a fast path that cannot fail may write positions");
    constexpr int kSquare = Tuning<Op>::kUnrolls && kIsReal<Value> ? Access<Value>::kSquare : 1;
    const Streams<Op, AnyFormat> streams(op, block, stretch.lanes);
    auto place = streams.place_of(stretch.first_lane, stretch.step);
    General carry = kept;
    for (int done = 0; done < stretch.count;) {
      const int count = streams.has_squares && stretch.count - done >= kSquare ? kSquare : 1;
      typename Op::Inputs inputs[kSquare];
      Steps<Value, kSquare> values;
      kSquare == 1 || count == 1 ? streams.template read<1>(place, inputs)
                                 : streams.template read<kSquare>(place, inputs);
      _Pragma("GCC unroll 1") for (int i = 0; i < count; ++i, ++done) {
        const Mask resets = resets_at(stretch.resets, done);
        if (!block.rows.resets_were_offsets) op.on_reset(inputs[i], resets);
        if (age != nullptr) {
          carry.start_step(
              resets, *age,
              all_lanes(((*age + 1) & (kTile - 1)) != 0) ? carry.prefix : carry.total());
        }
        const auto before = carry.tile;
        carry.tile = Path::step(op, before, inputs[i], Positions{});
        if (!stretch.writes) continue;
        values.step[i] =
            op.project(Op::combine(carry.prefix, block.exclusive ? before : carry.tile), inputs[i]);
      }
      if (!stretch.writes) continue;
      kSquare == 1 || count == 1
          ? streams.output.write(place.output, Steps<Value, 1>{values.step[0]})
          : streams.output.write(place.output, values);
    }
    kept = carry;
  }

  // The state before a segment that starts with this piece.
  __attribute__((noinline)) static typename Op::State initial(const Op& op, const Block& block,
                                                              int64_t piece, int64_t lane,
                                                              int lanes) {
    const Row row(block.initials, lanes);
    char* at = row.at(lane, piece);
    return op.start(row.template read<1>(at).step[0]);
  }

  // Writes the final value of a segment that ends with this piece.
  __attribute__((noinline)) static void write_final(const Op& op, const Block& block, int64_t piece,
                                                    int64_t lane, int lanes,
                                                    const typename Op::State& state) {
    const Row row(block.finals, lanes);
    char* at = row.at(lane, piece);
    row.write(at, Steps<Value, 1>{op.final_value(state)});
  }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
