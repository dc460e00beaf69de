// From the operands of a gcd or lcm to its plan, for every device.
#pragma once

#include "ops/gcd/types.h"
#include "plan/gcd.h"

namespace torch_ext::gcd {

// One call, checked. It refers to its operands, and must not outlive them.
class Call {
 public:
  Call(bool lcm, const at::Tensor& a, Second b, std::optional<at::ScalarType> dtype);

  const Types& types() const { return types_; }
  int64_t dims() const { return shape_.size(); }

  at::Tensor result() const;

  // Checks `out` and has the kernel write it directly. Returns false, with nothing written, if the
  // kernel cannot do that.
  bool write(const at::Tensor& out) const;

 private:
  void launch(const at::Tensor& out, const char* way_to_widen) const;
  GcdPlan plan_for(const at::Tensor& out) const;

  bool lcm_;
  const char* op_;
  const at::Tensor& a_;
  Second b_;
  c10::Device device_;
  Types types_;
  at::SymDimVector shape_;
};

}  // namespace torch_ext::gcd
