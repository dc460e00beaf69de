// Sends calls of torch's own ops to ours.
#pragma once

#include <string>
#include <vector>

namespace torch_ext {

// Puts our op of this name in front of torch's, in all its forms, for the rest of the process.
// `devices` are dispatch keys, such as "CPU".
void add_override(const std::string& name, const std::vector<std::string>& devices);

// While this is off, every call passes straight on to torch's kernel.
void enable_overrides(bool enabled);

}  // namespace torch_ext
