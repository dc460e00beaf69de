// Lets torch_ext's Python functions call the dispatcher without torch.ops, which spends longer on
// parsing than a small op does on its work, and throws an exception for each overload that does not
// fit.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <string>
#include <vector>

namespace torch_ext {

// Returns a Python function that calls the first of these overloads that fits its arguments. Every
// argument must be given, in the schema's order: the names of keywords are not read. The function
// handles plain tensors, numbers and dtypes, and passes every other call on to `general`.
pybind11::object direct_call(const std::string& name, const std::vector<std::string>& overloads,
                             pybind11::object general);

// For each argument of the overload: its name, its type's name, and whether it may be None.
pybind11::list parameters_of(const std::string& name, const std::string& overload);

}  // namespace torch_ext
