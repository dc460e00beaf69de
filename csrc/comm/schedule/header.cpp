#include "comm/schedule/header.h"

#include <bit>
#include <charconv>
#include <tuple>

namespace torch_ext::comm {
namespace {

auto own_fields(const Header& h) {
  const bool sized = h.kind != Kind::AllToAll;
  return std::tuple(h.kind, h.op, h.dtype, h.root, h.parts, sized * h.count, sized * h.split,
                    std::bit_cast<uint64_t>(h.factor));
}

bool agree(const Header& a, const Header& b) {
  return own_fields(a) == own_fields(b) && a.all_parts == b.all_parts;
}

std::string shortest(double value) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof(text), value).ptr};
}

}  // namespace

const char* name_of(Kind kind) {
  constexpr const char* kNames[] = {"reduce_scatter",
                                    "all_gather",
                                    "all_reduce",
                                    "reduce",
                                    "broadcast",
                                    "barrier",
                                    "gather",
                                    "scatter",
                                    "all_to_all",
                                    "sparse all_reduce",
                                    "a collective with arguments that it refused"};
  return kNames[static_cast<int>(kind)];
}

uint64_t digest_of(const Header& header) {
  uint64_t digest = 0;
  std::apply([&](auto... field) { ((digest = mix(digest, static_cast<uint64_t>(field))), ...); },
             own_fields(header));
  return digest;
}

void Summary::merge(const Summary& other) {
  const RankHeader candidates[] = {lowest, mismatch, other.lowest, other.mismatch};
  if (other.lowest.rank < lowest.rank) lowest = other.lowest;
  mismatch = {};
  for (const RankHeader& candidate : candidates) {
    if (candidate.rank < 0 || agree(candidate.header, lowest.header)) continue;
    if (all_match() || candidate.rank < mismatch.rank) mismatch = candidate;
  }
  all_shared &= other.all_shared;
  max_count = std::max(max_count, other.max_count);
  split_sum += other.split_sum;
}

bool Summary::mismatch_is_in_later_part() const {
  return own_fields(lowest.header) == own_fields(mismatch.header);
}

std::string Summary::describe_mismatch(const Members& members, const CodeNames& names) const {
  const Header &a = lowest.header, &b = mismatch.header;
  const std::string first = members.name(lowest.rank), second = members.name(mismatch.rank);
  const auto on = [&](const char* what, const char* verb, auto spell) {
    return std::string("ranks disagree on ") + what + ": " + first + verb + spell(a) + ", " +
           second + verb + spell(b);
  };
  const auto passed = [&](const char* what, auto spell) { return on(what, " passed ", spell); };
  using std::to_string;

  if (a.kind != b.kind) {
    return on("collective", " called ", [](const Header& h) { return name_of(h.kind); });
  }
  if (a.parts != b.parts) {
    return passed("the number of tensors", [](const Header& h) { return to_string(h.parts); });
  }
  if (a.dtype != b.dtype) {
    return passed("dtype", [&](const Header& h) { return names.dtype(h.dtype); });
  }
  if (a.op != b.op || a.factor != b.factor) {
    return passed("op", [&](const Header& h) {
      return names.op(h.op) + (h.factor == 1 ? "" : "(" + shortest(h.factor) + ")");
    });
  }
  if (a.root != b.root) return passed("root", [](const Header& h) { return to_string(h.root); });
  if (a.count != b.count) {
    return passed("size", [&](const Header& h) {
      const int64_t share = h.count / members.size();
      uint64_t even = 0;
      for (int rank = 0; rank < members.size(); ++rank) even = mix(even, share);
      const bool per_rank = h.kind <= Kind::AllGather && h.split == even;
      return to_string(h.count) + " elements" +
             (per_rank ? " (" + to_string(share) + " per rank)" : "");
    });
  }
  return "ranks disagree on size: " + first + " and " + second + " divide " + to_string(a.count) +
         " elements differently";
}

}  // namespace torch_ext::comm
