// The arguments of selective_scan, and the steps that a call goes through.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "ops/backward_node.h"

namespace torch_ext::selective {

constexpr const char* kName = "selective_scan";

// In the schemas' order. Only the backward op takes kGradY and kGradFinal.
enum Argument { kX, kDt, kA, kB, kC, kD, kInitial, kOffsets, kReset, kGradY, kGradFinal, kCount };
// How many leading arguments are differentiable, and how many the forward op takes.
constexpr int kDifferentiable = kOffsets, kOfForward = kGradY;

// Absent ones are undefined.
using Arguments = std::array<at::Tensor, kCount>;

// What a call returns: y; y and the final state; or the gradients of the differentiable arguments.
// The gradient of an absent argument is an empty tensor.
enum class Results { Y, YAndFinal, Gradients };

struct Shapes {
  c10::SymDimVector y, final;
  at::ScalarType state_type;
};

// Raises unless the arguments fit together. Sizes may be symbolic.
Shapes check(const Arguments& arguments);

// Checks, allocates and, unless the tensors are meta ones, runs the device's kernel.
Tensors compute(Results results, const Arguments& arguments);

// Runs the op on all of a vmap's samples.
Tensors vectorize(Results results, const Arguments& arguments);

// Calls the op through the dispatcher.
Tensors dispatch(Results results, const Arguments& arguments);

}  // namespace torch_ext::selective
