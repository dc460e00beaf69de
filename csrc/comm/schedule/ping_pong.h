// A faster placement of the staging slots, for a group of two ranks on one host.
// torch_ext/distributed/schedule.py defines slots, turns and steps.
//
// Ordinarily a rank writes its own staging memory, so every cache line changes cores twice per
// use: to the reader, and back to be overwritten. Here a rank instead writes over what it has just
// read, so each move of a line carries data. There are two sets of buffers, called sides. A rank
// uses only one side in a turn, and the ranks trade sides between turns.
//
// That is safe for a schedule whose turns have this shape, because the waits hold each rank back
// until its peer has ended the previous turn, and with it its use of the side:
//
//   Wait(s); then, once or twice, a read of the peer's STAGE and a write of its own; Signal(s)
//
// Each pair of a read and a write uses one buffer of the side, called its lane. With two pairs, as
// in all-reduce, what one pair writes is read by the peer's other pair, so lanes swap every turn.
#pragma once

#include "comm/schedule/schedule.h"

namespace torch_ext::comm {

// Sets the schedule's `lanes` and each step's `lane`. Returns which variant of that shape it has,
// or 0 if none. The placement is used only if both ranks' schedules have the same variant.
uint8_t assign_lanes(Schedule& schedule);

}  // namespace torch_ext::comm
