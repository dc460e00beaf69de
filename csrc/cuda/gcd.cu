// gcd and lcm. A thread takes a few neighbours along the output's fastest dimension.

#include "cuda/divisor.h"
#include "cuda/element.h"
#include "cuda/grid.h"
#include "cuda/kernels.h"
#include "math/gcd.h"
#include "plan/gcd.h"

namespace torch_ext::gpu {
namespace {

constexpr int kGroup = 4;
constexpr int kThreads = 128;

struct GcdArguments {
  GcdPlan plan;
  Divisor<int64_t> extent[kMaxDims];  // Dimension 0 is counted in groups.
  int64_t first_block, groups;
};

// Up to kGroup elements of one operand.
struct Group {
  GcdPlan::Operand operand;
  int64_t offset, stride;
  int count;

  template <typename T>
  TORCH_EXT_DEVICE T* first() const {
    return static_cast<T*>(operand.data) + offset;
  }

  template <typename T>
  TORCH_EXT_DEVICE bool is_one_pack() const {
    return stride == 1 && count == kGroup &&
           reinterpret_cast<uintptr_t>(first<T>()) % alignof(Pack<T, kGroup>) == 0;
  }
};

template <typename U>
struct ReadMagnitudes {
  const Group& group;
  U (&magnitude)[kGroup];

  template <typename T>
  TORCH_EXT_DEVICE void operator()(Tag<T>) const {
    if constexpr (sizeof(T) <= sizeof(U)) {
      Pack<T, kGroup> pack{};
      if (group.is_one_pack<T>()) {
        pack = element_at<Pack<T, kGroup>>(group.first<T>());
      } else {
        TORCH_EXT_UNROLLED
        for (int i = 0; i < kGroup; ++i) {
          if (i < group.count) pack.item[i] = group.first<T>()[i * group.stride];
        }
      }
      TORCH_EXT_UNROLLED
      for (int i = 0; i < kGroup; ++i) magnitude[i] = magnitude_of<U>(pack.item[i]);
    }
  }
};

template <typename U>
struct WriteLowBits {
  const Group& group;
  const U (&result)[kGroup];

  template <typename Stored>
  TORCH_EXT_DEVICE void operator()(Tag<Stored>) const {
    using T = std::make_unsigned_t<Stored>;
    Pack<T, kGroup> pack;
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kGroup; ++i) pack.item[i] = static_cast<T>(result[i]);
    if (group.is_one_pack<T>()) {
      element_at<Pack<T, kGroup>>(group.first<T>()) = pack;
    } else {
      TORCH_EXT_UNROLLED
      for (int i = 0; i < kGroup; ++i) {
        if (i < group.count) group.first<T>()[i * group.stride] = pack.item[i];
      }
    }
  }
};

// For 64-bit magnitudes below 2^32. The 64-bit steps use doubles, which most GPUs are slow at.
TORCH_EXT_DEVICE void compute_in_32_bits(const uint64_t (&a)[kGroup], const uint64_t (&b)[kGroup],
                                         bool lcm, uint64_t (&result)[kGroup]) {
  uint32_t x[kGroup], y[kGroup], gcd[kGroup];
  TORCH_EXT_UNROLLED
  for (int i = 0; i < kGroup; ++i) x[i] = uint32_t(a[i]), y[i] = uint32_t(b[i]);
  gcd_of(x, y, gcd);
  TORCH_EXT_UNROLLED
  for (int i = 0; i < kGroup; ++i) {
    result[i] = lcm ? uint64_t{exact_quotient(x[i], gcd[i])} * y[i] : gcd[i];
  }
}

// Returns whether every result fits U.
template <typename U>
TORCH_EXT_DEVICE bool compute(const U (&a)[kGroup], const U (&b)[kGroup], bool lcm,
                              U (&result)[kGroup]) {
  if constexpr (sizeof(U) == 8) {
    U all_bits = 0;
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kGroup; ++i) all_bits |= a[i] | b[i];
    if (all_bits <= UINT32_MAX) {
      compute_in_32_bits(a, b, lcm, result);
      return true;
    }
  }
  gcd_of(a, b, result);
  U wrapped = 0;
  if (lcm) {
    TORCH_EXT_UNROLLED
    for (int i = 0; i < kGroup; ++i) result[i] = lcm_of(a[i], b[i], result[i], wrapped);
  }
  return wrapped == 0;
}

template <typename U>
TORCH_EXT_KERNEL(kThreads, 4)
void gcd_kernel(const GcdArguments arguments) {
  const GcdPlan& plan = arguments.plan;
  int64_t index = (arguments.first_block + block_index()) * kThreads + thread_index();
  if (index >= arguments.groups) return;

  const auto& fastest = plan.layout.dim[0];
  const int64_t start = kGroup * (plan.layout.dims > 1 ? arguments.extent[0].split(index) : index);
  const int count = fastest.size - start < kGroup ? int(fastest.size - start) : kGroup;
  Group group[GcdPlan::kRoles];
  TORCH_EXT_UNROLLED
  for (int role = 0; role < GcdPlan::kRoles; ++role) {
    group[role] = {plan.operand[role], start * fastest.stride[role], fastest.stride[role], count};
  }
  TORCH_EXT_NOT_UNROLLED
  for (int d = 1; d < plan.layout.dims; ++d) {
    const int64_t coordinate = arguments.extent[d].split(index);
    TORCH_EXT_UNROLLED
    for (int role = 0; role < GcdPlan::kRoles; ++role) {
      group[role].offset += coordinate * plan.layout.dim[d].stride[role];
    }
  }

  U a[kGroup] = {}, b[kGroup], result[kGroup];
  TORCH_EXT_UNROLLED
  for (int i = 0; i < kGroup; ++i) b[i] = U(plan.constant);
  with_integer_type(plan.operand[GcdPlan::kA].dtype, ReadMagnitudes<U>{group[GcdPlan::kA], a});
  if (plan.operand[GcdPlan::kB].data != nullptr) {
    with_integer_type(plan.operand[GcdPlan::kB].dtype, ReadMagnitudes<U>{group[GcdPlan::kB], b});
  }

  bool fits = compute(a, b, plan.lcm, result);
  TORCH_EXT_UNROLLED
  for (int i = 0; i < kGroup; ++i) fits &= i >= count || result[i] <= plan.limit;
  TORCH_EXT_KERNEL_ASSERT(fits, "torch_ext: a gcd or lcm does not fit its dtype; pass a wider one");

  with_integer_type(plan.operand[GcdPlan::kOutput].dtype,
                    WriteLowBits<U>{group[GcdPlan::kOutput], result});
}

}  // namespace

void launch_gcd(const GcdPlan& plan, Queue& queue) {
  GcdArguments arguments;
  arguments.plan = plan;
  arguments.groups = 1;
  for (int d = 0; d < plan.layout.dims; ++d) {
    const int64_t size = plan.layout.dim[d].size;
    const int64_t extent = d == 0 ? (size + kGroup - 1) / kGroup : size;
    arguments.extent[d] = Divisor<int64_t>(extent);
    arguments.groups *= extent;
  }
  launch_blocks(plan.wide ? gcd_kernel<uint64_t> : gcd_kernel<uint32_t>,
                (arguments.groups + kThreads - 1) / kThreads, kThreads, 0, queue, arguments);
}

}  // namespace torch_ext::gpu
