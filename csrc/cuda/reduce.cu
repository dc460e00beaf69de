// The fixed tree across ranks. A thread takes a few neighbouring elements through all of it.

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e4m3fnuz.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Float8_e5m2fnuz.h>
#include <c10/util/Half.h>

#include <iterator>

#include "cuda/element.h"
#include "cuda/grid.h"
#include "cuda/kernels.h"
#include "plan/reduce.h"

namespace torch_ext::gpu {
namespace {

using reduce::Operator;

// Ranks whose loads are in flight together: one subtree, held in registers.
constexpr int kSubtree = 4;

struct ReduceArguments {
  ReducePlan plan;
  int64_t first_block;
  bool is_aligned;
};

template <typename T>
class Reducer {
 public:
  using Accumulator = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  static constexpr int kCount = sizeof(T) == 8 ? 2 : 4;
  using Stored = Pack<T, kCount>;
  using Values = Pack<Accumulator, kCount>;

  TORCH_EXT_DEVICE Reducer(const ReduceArguments& arguments, int64_t first)
      : plan_(arguments.plan),
        first_(first),
        count_(plan_.count - first < kCount ? int(plan_.count - first) : kCount),
        is_one_pack_(arguments.is_aligned && count_ == kCount) {}

  TORCH_EXT_DEVICE void run() const {
    Values total;
    int depth = 0;
    for (int64_t done = 0;; ++done) {
      total = subtree(done * kSubtree);
      const bool is_last = (done + 1) * kSubtree >= plan_.ranks;
      for (int64_t bits = done; is_last ? depth > 0 : bits & 1; bits >>= 1) {
        total = combine(pending(--depth), total);
      }
      if (is_last) break;
      pending(depth++) = total;
    }
    write(total);
  }

 private:
  static constexpr bool kIsInteger = std::is_integral_v<T>;

  // The stack of subtrees that wait for their right siblings. It is indexed at run time, so in a
  // local array it would be a stack frame, in slow memory.
  static TORCH_EXT_DEVICE Values& pending(int depth) {
    return reinterpret_cast<Values*>(shared_memory())[depth * thread_count() + thread_index()];
  }

  TORCH_EXT_DEVICE Stored read(int64_t rank) const {
    const T* row = static_cast<const T*>(plan_.input) + rank * plan_.rank_stride + first_;
    if (is_one_pack_) return element_at<Stored>(row);
    Stored stored;
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kCount; ++i) stored.item[i] = row[i < count_ ? i : 0];
    return stored;
  }

  TORCH_EXT_DEVICE Values widen(const Stored& stored) const {
    Values values;
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kCount; ++i) {
      values.item[i] = static_cast<Accumulator>(stored.item[i]);
      if constexpr (!kIsInteger) values.item[i] *= Accumulator(plan_.reduction.factor);
    }
    return values;
  }

  TORCH_EXT_DEVICE Values subtree(int64_t rank) const {
    const int64_t left = plan_.ranks - rank;
    Stored leaf[kSubtree] = {};
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kSubtree; ++i) {
      if (i < left) leaf[i] = read(rank + i);
    }
    Values first = widen(leaf[0]), second = widen(leaf[2]);
    if (left > 1) first = combine(first, widen(leaf[1]));
    if (left > 3) second = combine(second, widen(leaf[3]));
    return left > 2 ? combine(first, second) : first;
  }

  template <Operator kOp>
  static TORCH_EXT_DEVICE Values combine(Values left, const Values& right) {
    constexpr bool kWraps = kIsInteger && (kOp == Operator::Sum || kOp == Operator::Product);
    using V = std::conditional_t<kWraps, uint64_t, Accumulator>;
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kCount; ++i) {
      left.item[i] = Accumulator(reduce::combine<kOp>(V(left.item[i]), V(right.item[i])));
    }
    return left;
  }

  TORCH_EXT_DEVICE Values combine(const Values& left, const Values& right) const {
    const Operator op = plan_.reduction.op;
    if (op == Operator::Sum) return combine<Operator::Sum>(left, right);
    if (op == Operator::Product) return combine<Operator::Product>(left, right);
    if (op == Operator::Min) return combine<Operator::Min>(left, right);
    if constexpr (kIsInteger) {
      if (op == Operator::And) return combine<Operator::And>(left, right);
      if (op == Operator::Or) return combine<Operator::Or>(left, right);
      if (op == Operator::Xor) return combine<Operator::Xor>(left, right);
    }
    return combine<Operator::Max>(left, right);
  }

  TORCH_EXT_DEVICE T narrow(Accumulator total) const {
    if constexpr (!kIsInteger) total = reduce::finish(total, plan_.reduction.divisor);
    // A GPU's conversions give another NaN than the CPU's.
    if constexpr (!kIsInteger && sizeof(T) == 2) {
      if (total != total) return T(std::is_same_v<T, c10::Half> ? 0x7e00 : 0x7fc0, T::from_bits());
    }
    return T(total);
  }

  TORCH_EXT_DEVICE void write(const Values& total) const {
    T* output = static_cast<T*>(plan_.output) + first_;
    Stored stored;
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kCount; ++i) stored.item[i] = narrow(total.item[i]);
    if (is_one_pack_) {
      element_at<Stored>(output) = stored;
      return;
    }
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kCount; ++i) {
      if (i < count_) output[i] = stored.item[i];
    }
  }

  const ReducePlan& plan_;
  int64_t first_;
  int count_;
  bool is_one_pack_;
};

template <typename T>
TORCH_EXT_KERNEL(kMaxThreads, 4)
void reduce_kernel(const ReduceArguments arguments) {
  const int64_t thread = (arguments.first_block + block_index()) * thread_count() + thread_index();
  const int64_t first = thread * Reducer<T>::kCount;
  if (first < arguments.plan.count) Reducer<T>(arguments, first).run();
}

template <typename T>
void launch_for(const ReducePlan& plan, Queue& queue) {
  // The stack has an entry for each bit set in the count of finished subtrees.
  const int depth = 63 - __builtin_clzll((plan.ranks + kSubtree - 1) / kSubtree);
  const int stack_bytes = depth * sizeof(typename Reducer<T>::Values);
  const int threads = stack_bytes * kMaxThreads <= kMaxSharedBytes ? kMaxThreads : kThreadMultiple;
  const int64_t per_block = threads * Reducer<T>::kCount;
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(plan.input) |
                              reinterpret_cast<uintptr_t>(plan.output) |
                              plan.rank_stride * sizeof(T);
  const bool is_aligned = addresses % alignof(typename Reducer<T>::Stored) == 0;
  ReduceArguments arguments{plan, 0, is_aligned};
  launch_blocks(reduce_kernel<T>, (plan.count + per_block - 1) / per_block, threads,
                threads * stack_bytes, queue, arguments);
}

}  // namespace

void launch_reduce(const ReducePlan& plan, Queue& queue) {
  // In the order of DType.
  constexpr void (*kLaunchers[])(const ReducePlan&, Queue&) = {
      launch_for<uint8_t>,
      launch_for<uint8_t>,
      launch_for<int8_t>,
      launch_for<uint16_t>,
      launch_for<int16_t>,
      launch_for<uint32_t>,
      launch_for<int32_t>,
      launch_for<uint64_t>,
      launch_for<int64_t>,
      launch_for<c10::Float8_e4m3fn>,
      launch_for<c10::Float8_e4m3fnuz>,
      launch_for<c10::Float8_e5m2>,
      launch_for<c10::Float8_e5m2fnuz>,
      launch_for<c10::Half>,
      launch_for<c10::BFloat16>,
      launch_for<float>,
      launch_for<double>,
  };
  static_assert(std::size(kLaunchers) == static_cast<int>(DType::Float64) + 1);
  kLaunchers[static_cast<int>(plan.reduction.element)](plan, queue);
}

}  // namespace torch_ext::gpu
