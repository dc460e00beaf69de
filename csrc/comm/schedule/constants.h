// Written by tests/schedules/cpp_constants.py from torch_ext/distributed/schedule.py, which says
// what these mean. Edit that file, and not this one.
// clang-format off
#pragma once

#include <cstdint>

namespace torch_ext::comm {

constexpr int64_t kStagingBytes = 15728640;
constexpr int64_t kSignalTags = 64;
constexpr int64_t kTransferTags = 256;
constexpr int kCollectiveCount = 4;

enum class Action : uint8_t { Copy, Reduce, Signal, Wait, Send, Receive, Finish };
enum class Collective : uint8_t { ReduceScatter, AllGather, AllReduce, AllToAll };
enum class Buffer : uint8_t { Input, Output, Stage, Partial };

constexpr const char* kActionNames[] = {"Copy", "Reduce", "Signal", "Wait", "Send", "Receive", "Finish"};

}  // namespace torch_ext::comm
