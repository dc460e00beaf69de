// Sends calls of torch's own ops to ours.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace torch_ext {

// Tells whether our ops support a tensor that is a subclass or is wrapped by torch.func.
using WrapperFilter = std::function<bool(const at::Tensor&)>;

// Puts our op of this name in front of torch's, in all its forms, for the rest of the process.
// `devices` are dispatch keys, such as "CPU".
void add_override(const std::string& name, const std::vector<std::string>& devices,
                  const WrapperFilter& has_rule);

// While overrides are disabled, calls pass on to torch's kernels.
void enable_overrides(bool enabled);

}  // namespace torch_ext
