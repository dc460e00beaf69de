// A quick way from Python into the dispatcher. Torch's own spends longer on parsing than a small op
// does on its work, and throws an exception for each overload that does not fit.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <string>
#include <vector>

namespace torch_ext {

// A Python function that calls the first of these overloads that fits its arguments. It takes
// plain tensors, numbers and dtypes, and passes every other call on to `general`.
pybind11::object direct_call(const std::string& name, const std::vector<std::string>& overloads,
                             pybind11::object general);

}  // namespace torch_ext
