#include <ATen/ExpandUtils.h>

#include "ops/offsets.h"
#include "ops/operands.h"
#include "ops/selective_scan/call.h"
#include "plan/selective_scan.h"

namespace torch_ext::selective {
namespace {

constexpr const char* kNames[kCount] = {"x",       "dt",      "A",     "B",      "C",         "D",
                                        "initial", "offsets", "reset", "grad_y", "grad_final"};

// A size, and the argument that set it.
struct Axis {
  const char* name;
  c10::SymInt size;
  Argument source;
};
using Axes = std::initializer_list<const Axis*>;

// Raises unless the argument is absent or has one of these shapes, which differ in their rank.
void check_shape(const Arguments& arguments, Argument which, std::initializer_list<Axes> shapes) {
  const at::Tensor& tensor = arguments[which];
  if (!tensor.defined()) return;
  Argument other = kX;
  for (const Axes& axes : shapes) {
    if (tensor.dim() != int64_t(axes.size())) continue;
    int64_t dim = 0;
    const auto misfit = std::find_if(axes.begin(), axes.end(), [&](const Axis* axis) {
      return !tensor.sym_size(dim++).sym_eq(axis->size).expect_true(__FILE__, __LINE__);
    });
    if (misfit == axes.end()) return;
    other = (*misfit)->source;
  }
  std::string allowed;
  for (const Axes& axes : shapes) {
    std::vector<std::string> sizes;
    for (const Axis* axis : axes) sizes.push_back(c10::str(axis->name, "=", axis->size));
    allowed += c10::str(allowed.empty() ? "[" : " or [", c10::Join(", ", sizes), "]");
  }
  TORCH_CHECK(false, kName, ": ", kNames[which], " has shape ", tensor.sym_sizes(), " but ",
              kNames[other], " has shape ", arguments[other].sym_sizes(), ", so ", kNames[which],
              " must be ", allowed);
}

// Returns the state's dtype.
at::ScalarType check_types(const Arguments& arguments) {
  at::ScalarType state_type = at::kFloat;
  for (int i = 0; i < kCount; ++i) {
    const at::Tensor& tensor = arguments[i];
    TORCH_CHECK_TYPE(tensor.defined() || i >= kD, kName, ": ", kNames[i], " must be a tensor");
    if (!tensor.defined()) continue;
    check_strided(kName, kNames[i], tensor);
    check_same_device(kName, kNames[i], tensor, kNames[kX], arguments[kX]);
    const at::ScalarType type = tensor.scalar_type();
    if (i == kOffsets) {
      check_offsets(kName, tensor);
    } else if (i == kReset) {
      TORCH_CHECK_TYPE(type == at::kBool, kName, ": reset must be bool, not ", dtype_name(type),
                       "; pass reset.bool()");
    } else {
      TORCH_CHECK_TYPE(
          type == at::kHalf || type == at::kBFloat16 || type == at::kFloat || type == at::kDouble,
          kName, ": ", kNames[i], " must be float16, bfloat16, float32 or float64, not ",
          dtype_name(type));
      if (type == at::kDouble) state_type = at::kDouble;
    }
  }
  return state_type;
}

}  // namespace

Shapes check(const Arguments& arguments) {
  const at::ScalarType state_type = check_types(arguments);
  const at::Tensor &x = arguments[kX], &B = arguments[kB];
  const at::Tensor &offsets = arguments[kOffsets], &reset = arguments[kReset];
  TORCH_CHECK(x.dim() == 4, kName, ": x has shape ", x.sym_sizes(),
              " but must be [batch, length, heads, width]; for Mamba, width is 1");
  TORCH_CHECK(B.dim() == 4, kName, ": B has shape ", B.sym_sizes(),
              " but must be [batch, length, groups, state]; for Mamba, groups is 1");

  const Axis batch{"batch", x.sym_size(0), kX}, length{"length", x.sym_size(1), kX};
  const Axis heads{"heads", x.sym_size(2), kX}, width{"width", x.sym_size(3), kX};
  const Axis groups{"groups", B.sym_size(2), kB}, state{"state", B.sym_size(3), kB};
  check_shape(arguments, kDt, {{&batch, &length, &heads}});
  check_shape(arguments, kB, {{&batch, &length, &groups, &state}});
  check_shape(arguments, kC, {{&batch, &length, &groups, &state}});
  check_shape(arguments, kA, {{&heads}, {&heads, &state}});
  check_shape(arguments, kD, {{&heads}, {&heads, &width}});
  check_shape(arguments, kGradY, {{&batch, &length, &heads, &width}});
  TORCH_CHECK(groups.size > 0 && heads.size % groups.size == 0, kName, ": x has shape ",
              x.sym_sizes(), " and B has shape ", B.sym_sizes(), ", but ", heads.size,
              " heads do not divide into ", groups.size, " groups");
  TORCH_CHECK(state.size >= 1 && state.size <= SelectiveScanPlan::kMaxStates, kName,
              ": B has shape ", B.sym_sizes(), ", but the state size must be from 1 to ",
              SelectiveScanPlan::kMaxStates);
  TORCH_CHECK(
      !reset.defined() || at::is_expandable_to(reset.sym_sizes(), x.sym_sizes().slice(0, 2)), kName,
      ": reset has shape ", reset.sym_sizes(), " but x has shape ", x.sym_sizes(),
      ", so reset must broadcast to [batch=", batch.size, ", length=", length.size, "]");

  const Axes one_state = {&batch, &heads, &width, &state};
  Shapes shapes{c10::SymDimVector(x.sym_sizes()),
                {batch.size, heads.size, width.size, state.size},
                state_type};
  if (offsets.defined()) {
    TORCH_CHECK(offsets.sym_size(0).sym_gt(0).expect_true(__FILE__, __LINE__), kName,
                ": offsets is empty, but must run from 0 to the length");
    const Axis segments{"segments", offsets.sym_size(0) - 1, kOffsets};
    const Axes per_segment = {&batch, &segments, &heads, &width, &state};
    check_shape(arguments, kInitial, {one_state, per_segment});
    check_shape(arguments, kGradFinal, {per_segment});
    shapes.final.insert(shapes.final.begin() + 1, segments.size);
  } else {
    check_shape(arguments, kInitial, {one_state});
    check_shape(arguments, kGradFinal, {one_state});
  }
  return shapes;
}

}  // namespace torch_ext::selective
