#include "comm/schedule/ping_pong.h"

#include <algorithm>
#include <string>

namespace torch_ext::comm {

uint8_t assign_lanes(Schedule& schedule) {
  // The steps that touch staging or synchronise, each as a letter and its lag. A capital R or
  // T, for read and target, is an access to both blocks.
  std::string shape;
  int writes = 0;
  for (Step& step : schedule.steps) {
    const auto add = [&](char letter) { shape += letter + std::to_string(step.lag); };
    const auto add_access = [&](const Place& place, char letter) {
      const bool both = step.blocks == std::vector{0, 1} && place.slot == 0;
      const bool known = place.buffer == Buffer::Stage && (both || step.blocks.size() == 1);
      add(!known ? '?' : both ? std::toupper(letter) : letter);
    };
    step.lane = writes;
    if (step.action == Action::Wait || step.action == Action::Signal) {
      add(step.action == Action::Wait ? 'W' : 'S');
      continue;
    }
    if (step.action != Action::Copy && step.action != Action::Reduce) return 0;
    for (const Place& source : step.sources) {
      if (source.staged()) add_access(source, source.rank == step.target.rank ? '?' : 'r');
    }
    if (step.target.staged()) add_access(step.target, 't');
    writes += step.target.staged();
  }
  constexpr std::string_view kShapes[] = {"W1r1t0S0", "W1R1T0S0", "W1W2r1t1r2t0S0S1"};
  const auto* found = std::ranges::find(kShapes, shape);
  if (found == std::end(kShapes) || schedule.shared || schedule.depth < 2) return 0;
  schedule.lanes = writes;
  return found - kShapes + 1;
}

}  // namespace torch_ext::comm
