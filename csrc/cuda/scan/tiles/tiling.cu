#include <algorithm>
#include <stdexcept>

#include "cuda/scan/tiles/tiling.h"

namespace torch_ext::gpu {
namespace {

using Dim = Layout<ScanPlan::kRoles>::Dim;

constexpr int kSectorBytes = 32;
constexpr int kCacheLineBytes = 128;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }
int floor_power_of_two(int64_t n) { return n <= 1 ? 1 : 1 << (63 - __builtin_clzll(n)); }

[[noreturn]] void refuse_too_many_tiles() {
  throw std::length_error("torch_ext: this scan has over 2^31 tiles; make its input contiguous");
}

// This alone fixes the order of operations, so it depends on nothing but the operator and the
// result's dtype. A run is long, to spread a thread's fixed costs, while a tile still has room for
// 64 of them. Runs that span an odd number of words start in different banks of shared memory, and
// multiples of 11 are whole batches (walk.h).
int run_length_of(const ScanPlan& plan) {
  const ScanKind kind = plan.function.kind;
  const bool has_indices =
      kind == ScanKind::Maximum || kind == ScanKind::Minimum || kind == ScanKind::RecordSum;
  int values = 1;
  for (int i = 1; i < 3 && !has_indices; ++i) {
    values += plan.operand[ScanPlan::kInput + i].data != nullptr;
  }
  const int size = size_of(plan.function.dtype), bytes = size * values + (has_indices ? 8 : 0);
  if (size <= 2 && bytes <= 6) return bytes <= 2 ? 110 : 66;
  return bytes <= 4 ? 55 : bytes <= 12 ? 33 : bytes <= 24 ? 17 : 9;
}

// The dimensions of the tile's axes, with those left over in `others`.
void choose_axes(const ScanPlan& plan, Dim (&axis)[kAxes], OtherDims& others) {
  int inner = -1;
  for (const int role : {ScanPlan::kOutput, ScanPlan::kInput}) {
    int64_t closest = plan.length > 1 ? plan.operand[role].step : INT64_MAX;
    for (int d = 0; d < plan.lines.dims; ++d) {
      const Dim& dim = plan.lines.dim[d];
      if (dim.size > 1 && dim.stride[role] > 0 && dim.stride[role] < closest) {
        closest = dim.stride[role];
        inner = d;
      }
    }
    if (inner >= 0) break;
  }
  const int outer = inner == 0 ? 1 : 0;
  axis[kInner] = inner >= 0 ? plan.lines.dim[inner] : Dim{1, {}};
  axis[kOuter] = outer < plan.lines.dims ? plan.lines.dim[outer] : Dim{1, {}};
  axis[kAlong].size = plan.length;
  for (int role = 0; role < ScanPlan::kRoles; ++role) {
    axis[kAlong].stride[role] = plan.operand[role].step;
  }
  others.dims = 0;
  for (int d = 0; d < plan.lines.dims; ++d) {
    if (d == inner || d == outer) continue;
    const Dim& dim = plan.lines.dim[d];
    if (others.dims == OtherDims::kMax || dim.size > INT32_MAX) refuse_too_many_tiles();
    OtherDims::Dim& other = others.dim[others.dims++];
    other.size = Divisor<int>(int(dim.size));
    for (int role = 0; role < ScanPlan::kRoles; ++role) {
      other.stride[role] = dim.stride[role] * size_of(plan.operand[role].dtype);
    }
  }
}

// The size of the fewest equal parts of at most `limit`, each a multiple of `multiple` if possible.
int even_part(int64_t size, int64_t limit, int64_t multiple) {
  if (size <= limit) return int(size);
  if (limit < multiple) return int(limit);
  return int(round_up(divide_up(size, divide_up(size, limit / multiple * multiple)), multiple));
}

// Fills `slots` runs with a box whose strips are long and whose threads all have work.
void shape_tile(int slots, int strip_bytes, int element_bytes, Tiling& tiling) {
  const int64_t length = tiling.size[kAlong], inner_size = tiling.size[kInner];
  const int64_t line_runs = divide_up(length, tiling.run_length);
  const int sector = kSectorBytes / element_bytes;
  const int64_t narrowest = std::min<int64_t>(inner_size, kCacheLineBytes / element_bytes);

  int runs, inner, outer;
  if (line_runs == 1 || line_runs * narrowest <= slots) {
    // Whole lines, which spares the exchange between tiles.
    runs = int(line_runs);
    const int64_t lines = runs == 1 ? slots * (tiling.run_length / length) : slots / runs;
    inner = even_part(inner_size, lines, sector);
    outer = int(std::min(lines / inner, tiling.size[kOuter]));
  } else {
    // Few runs to a line would make the exchange a large part of the traffic.
    inner = even_part(inner_size, std::min(strip_bytes / element_bytes, std::max(slots / 4, 1)),
                      sector);
    runs = floor_power_of_two(slots / inner);  // At least two.
    outer = 1;
    const auto is_wasteful = [&] { return 8 * line_runs < 7 * round_up(line_runs, runs); };
    while (runs > 32 && 2 * outer <= tiling.size[kOuter] && is_wasteful()) runs /= 2, outer *= 2;
    runs = int(std::min<int64_t>(runs, line_runs));
  }

  tiling.extent[kInner] = inner;
  tiling.extent[kAlong] = int(std::min<int64_t>(length, runs * tiling.run_length));
  tiling.extent[kOuter] = outer;
  tiling.inner_lines = Divisor<int>(inner);
  tiling.runs = Divisor<int>(runs);
  tiling.tile_lines = Divisor<int>(inner * outer);
  tiling.slots = inner * runs * outer;
  tiling.threads = int(round_up(std::min(tiling.slots, slots), kThreadMultiple));
}

// Whether every strip of every tile starts and ends on a vector, the scan's last ones aside.
bool is_aligned(const Image& image, int strip_bytes, const Tiling& tiling, int role, bool reverse) {
  int64_t bits = reinterpret_cast<intptr_t>(image.data) | strip_bytes;
  for (const Image::Loop& loop : image.loop) bits |= loop.stride;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (tiling.extent[axis] == tiling.size[axis]) continue;
    bits |= image.stride[axis] * tiling.extent[axis];
    if (axis == kAlong && reverse) bits |= image.stride[axis] * tiling.size[axis];
  }
  for (int d = 0; d < tiling.others.dims; ++d) bits |= tiling.others.dim[d].stride[role];
  return bits % kVectorBytes == 0;
}

// Sets all of an image but its offset. Returns its size in shared memory.
int lay_out(int role, bool reverse, Tiling& tiling) {
  Image& image = tiling.image[role];
  const int size = image.element_bytes, runs = tiling.runs.value();

  // The axes on which the operand moves within a tile, the fastest first.
  Axis order[kAxes];
  int count = 0;
  for (const Axis axis : {kInner, kAlong, kOuter}) {
    image.pitch[axis] = 0;
    if (image.stride[axis] == 0 || tiling.extent[axis] == 1) continue;
    int place = count++;
    for (; place > 0 && image.stride[axis] < image.stride[order[place - 1]]; --place) {
      order[place] = order[place - 1];
    }
    order[place] = axis;
  }

  image.strip_axis = kNoAxis;
  image.strip_unit = size;
  image.element_step = count > 0 && image.stride[order[0]] != size ? image.stride[order[0]] : 0;
  int bytes = size, next = 0;
  for (; next < count; ++next) {
    const Axis axis = order[next];
    if (next > 0) {
      const Axis last = image.strip_axis;
      const bool continues = image.element_step == 0 && image.stride[axis] == bytes &&
                             tiling.extent[last] == tiling.size[last];
      // Lines that would start in the same banks stay apart, to be padded.
      const bool spreads = axis == kAlong || (bytes < 256 && bytes % kSectorBytes != 0);
      if (!continues || !spreads) break;
    }
    image.strip_axis = axis;
    image.strip_unit = image.pitch[axis] = bytes;
    bytes *= tiling.extent[axis];
  }

  for (int i = 0; i < 2; ++i) {
    const Axis axis = next + i < count ? order[next + i] : kNoAxis;
    image.loop[i] = {axis, 0, axis == kNoAxis ? 0 : image.stride[axis]};
  }
  // Loads take whole vectors, which two strips must not share.
  const bool is_tight = image.element_step != 0 || is_aligned(image, bytes, tiling, role, reverse);
  if (!is_tight) bytes += kVectorBytes - size;
  const Axis rows = image.loop[0].axis;
  image.units = Divisor<int>(int(divide_up(bytes, image.element_step != 0 ? size : kVectorBytes)));
  image.rows = Divisor<int>(rows == kNoAxis ? 1 : tiling.extent[rows]);
  image.rows_at_once = std::max(1, tiling.threads / image.units.value());
  image.is_simple = is_tight && image.element_step == 0 && image.loop[1].axis == kNoAxis;

  for (Image::Loop& loop : image.loop) {
    if (loop.axis == kNoAxis) break;
    // Threads step from line to line as they do from run to run.
    const bool follows_runs = loop.axis == kOuter && image.strip_axis == kAlong && runs > 1;
    int pitch = std::max(bytes, follows_runs ? runs * tiling.run_length * image.strip_unit : 0);
    if (image.element_step == 0) pitch += int((loop.stride - pitch) & (kVectorBytes - 1));
    if (!follows_runs && loop.axis != kAlong && pitch % kSectorBytes == 0) pitch += kVectorBytes;
    loop.pitch = image.pitch[loop.axis] = pitch;
    bytes = pitch * tiling.extent[loop.axis];
  }

  return int(round_up(bytes, kVectorBytes)) + (is_tight ? 0 : kVectorBytes);
}

// Whether results can replace input 0 in shared memory.
bool can_share_image(const Tiling& tiling) {
  const Image &input = tiling.image[ScanPlan::kInput], &output = tiling.image[ScanPlan::kOutput];
  bool same = size_of(input.dtype) == size_of(output.dtype) &&
              (reinterpret_cast<uintptr_t>(input.data) - reinterpret_cast<uintptr_t>(output.data)) %
                      kVectorBytes ==
                  0;
  for (int axis = 0; axis < kAxes; ++axis) {
    same &= tiling.size[axis] == 1 || input.stride[axis] == output.stride[axis];
  }
  for (int d = 0; d < tiling.others.dims; ++d) {
    const OtherDims::Dim& dim = tiling.others.dim[d];
    same &= dim.stride[ScanPlan::kInput] == dim.stride[ScanPlan::kOutput];
  }
  return same;
}

// Returns the bytes that the images take.
int place_images(bool shares_image, bool reverse, Tiling& tiling) {
  int offset = 0;
  for (int i = 0; i < tiling.staged_count; ++i) {
    const int role = tiling.staged[i];
    Image& image = tiling.image[role];
    const int bytes = lay_out(role, reverse, tiling);
    const bool is_shared = role == ScanPlan::kOutput && shares_image;
    image.offset = is_shared ? tiling.image[ScanPlan::kInput].offset : offset;
    if (!is_shared) offset += bytes;
  }
  return offset;
}

void describe_operand(const ScanPlan& plan, int role, const Dim (&axis)[kAxes], Image& image) {
  const ScanPlan::Operand& operand = plan.operand[role];
  const int size = size_of(operand.dtype);
  image = {};
  if (operand.data == nullptr) return;
  image.data = static_cast<char*>(operand.data);
  image.dtype = operand.dtype;
  image.element_bytes = size;
  for (int a = 0; a < kAxes; ++a) image.stride[a] = axis[a].stride[role] * size;
  if (role == ScanPlan::kInitial || role == ScanPlan::kFinal) return;
  int64_t last = (plan.length - 1) * operand.step;
  for (int d = 0; d < plan.lines.dims; ++d) {
    last += (plan.lines.dim[d].size - 1) * plan.lines.dim[d].stride[role];
  }
  image.end = image.data + (last + 1) * size;
}

void list_staged_roles(Tiling& tiling) {
  tiling.staged_count = 0;
  const auto add = [&](int role) {
    if (tiling.image[role].data != nullptr) tiling.staged[tiling.staged_count++] = role;
  };
  for (int role = ScanPlan::kInput; role < ScanPlan::kRoles; ++role) add(role);
  add(ScanPlan::kReset);
  tiling.read_count = tiling.staged_count;
  add(ScanPlan::kOutput);
  add(ScanPlan::kPositions);
}

void count_tiles(Tiling& tiling) {
  int64_t count[kAxes];
  for (int a = 0; a < kAxes; ++a) count[a] = divide_up(tiling.size[a], tiling.extent[a]);
  int64_t layer_tiles = count[kInner] * count[kOuter];
  for (int d = 0; d < tiling.others.dims; ++d) layer_tiles *= tiling.others.dim[d].size.value();
  tiling.tiles = layer_tiles * count[kAlong];
  if (tiling.tiles > INT32_MAX) refuse_too_many_tiles();
  tiling.inner_tiles = Divisor<int>(int(count[kInner]));
  tiling.outer_tiles = Divisor<int>(int(count[kOuter]));
  tiling.layer_tiles = Divisor<int>(int(layer_tiles));
  tiling.layers = int(count[kAlong]);
}

}  // namespace

void plan_tiling(const ScanPlan& plan, int node_bytes, const Hardware& hardware, Tiling& tiling) {
  const Tuning& tuning = hardware.tuning;
  Dim axis[kAxes];
  choose_axes(plan, axis, tiling.others);
  for (int a = 0; a < kAxes; ++a) tiling.size[a] = axis[a].size;
  for (int role = 0; role < ScanPlan::kRoles; ++role) {
    describe_operand(plan, role, axis, tiling.image[role]);
  }
  list_staged_roles(tiling);
  tiling.run_length = run_length_of(plan);

  // A small scan takes smaller tiles, to reach more multiprocessors, unless that would cut lines.
  int slots = tuning.scan_threads;
  const int64_t line_runs = divide_up(plan.length, tiling.run_length);
  const int64_t all_runs = divide_up(plan.lines.count() * plan.length, tiling.run_length);
  const int64_t narrowest = std::min<int64_t>(tiling.size[kInner], 32);
  while (slots > kThreadMultiple && all_runs < int64_t{slots} * hardware.multiprocessors &&
         line_runs * narrowest <= slots / 2) {
    slots /= 2;
  }

  const bool shares_image = can_share_image(tiling);
  for (;; slots /= 2) {
    shape_tile(slots, tuning.scan_strip_bytes, size_of(plan.function.dtype), tiling);
    tiling.nodes_offset = place_images(shares_image, plan.reverse, tiling);
    const int nodes =
        plan.length > tiling.run_length ? tiling.slots + tiling.tile_lines.value() : 0;
    tiling.ticket_offset = tiling.nodes_offset + padded_index(nodes) * node_bytes;
    tiling.shared_bytes = tiling.ticket_offset + int(sizeof(uint32_t));
    const bool fits =
        tiling.nodes_offset <= tuning.scan_tile_bytes && tiling.shared_bytes <= kMaxSharedBytes;
    if (fits || slots == 2) break;
  }
  count_tiles(tiling);

  // With many tiles to a layer, those of the layer before have ended, and nothing waits.
  const bool has_long_chains = tiling.tiles / tiling.layers < hardware.multiprocessors;
  tiling.fan_in = has_long_chains ? std::clamp(tiling.runs.value(), 2, tuning.scan_fan_in) : 2;
}

}  // namespace torch_ext::gpu
