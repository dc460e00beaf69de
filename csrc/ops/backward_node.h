// Records an autograd node in the way that torch's own ops do. torch::autograd::Function would be
// shorter, but supports neither forward mode nor torch.func.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace torch_ext {

using Tensors = std::vector<at::Tensor>;

struct BackwardPass {
  std::string name;

  // Maps the outputs' gradients to those of the wanted inputs. Any may be undefined. `saved` is
  // saved_inputs followed by saved_outputs. The function must not capture tensors.
  std::function<Tensors(const Tensors& grads, const Tensors& saved,
                        const std::vector<bool>& wanted)>
      function;

  // The non-tensor values that `function` depends on. Compiled autograd keys its cache on these.
  std::vector<c10::SymInt> settings;

  Tensors saved_inputs, saved_outputs;  // Any may be undefined.
};

// Makes `pass` the grad_fn of `outputs`. set_tangents, if given, runs before the outputs are saved.
void record_backward(const BackwardPass& pass, at::ArrayRef<at::Tensor> inputs,
                     at::ArrayRef<at::Tensor> outputs,
                     const std::function<void()>& set_tangents = {});

}  // namespace torch_ext
