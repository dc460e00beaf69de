// gcd and lcm on every device: schemas, checks, planning and vmap.
//
// Only the overloads `default` and `Tensor_Scalar` reach a traced graph. The others are written
// in terms of those two.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include <stdexcept>

#include "ops/batch.h"
#include "ops/device_kernel.h"
#include "ops/gcd/shape.h"
#include "ops/gcd/types.h"
#include "ops/gcd_plan.h"
#include "ops/operands.h"

namespace torch_ext::gcd {
namespace {

using at::Scalar;
using at::Tensor;
using Dtype = std::optional<at::ScalarType>;

// As in torch, such a tensor may meet tensors on any device.
bool is_host_scalar(const Tensor& tensor) { return tensor.dim() == 0 && tensor.is_cpu(); }

// One call, checked. It refers to its operands, and must not outlive them.
class Call {
 public:
  Call(bool lcm, const Tensor& a, Second b, Dtype dtype)
      : lcm_(lcm), op_(lcm ? "lcm" : "gcd"), a_(a), b_(b), device_(a.device()) {
    check_strided(op_, "a", a);
    if (b.tensor) check_strided(op_, "b", *b.tensor);
    types_ = types_of(op_, a, b, dtype);
    if (b.tensor && is_host_scalar(a)) {
      device_ = b.tensor->device();
    } else if (b.tensor && !is_host_scalar(*b.tensor)) {
      check_same_device(op_, "a", a, "b", *b.tensor);
    }
    shape_ = broadcast_shape(op_, a.sym_sizes(),
                             b.tensor ? b.tensor->sym_sizes() : c10::SymIntArrayRef{});
  }

  const Types& types() const { return types_; }
  int64_t dims() const { return shape_.size(); }

  Tensor result() const {
    if (!device_.is_meta() && DeviceKernel<GcdPlan>::falls_back_to_cpu(device_)) {
      const Tensor a = a_.cpu(), b = b_.tensor ? b_.tensor->cpu() : Tensor();
      return Call(lcm_, a, b_.tensor ? Second(b) : b_, types_.result).result().to(device_);
    }
    std::optional<at::SymDimVector> strides;
    if (shape_.size() > 1) {
      strides = strides_like(a_, shape_);
      if (!strides && b_.tensor) strides = strides_like(*b_.tensor, shape_);
    }
    Tensor result = strides
                        ? new_output(shape_, types_.result, device_, c10::SymIntArrayRef(*strides))
                        : new_output(shape_, types_.result, device_);
    if (!device_.is_meta()) launch(result, "pass dtype=");
    return result;
  }

  // Checks `out`, and writes it if a kernel can. Returns whether one could.
  bool write(const Tensor& out) const {
    TORCH_CHECK(out.device() == device_ || (shape_.empty() && device_.is_cpu()), op_,
                ": out is on ", out.device(), " but the operands are on ", device_);
    prepare_out(op_, out, shape_);
    if (out.device() != device_ || !is_plain_memory(out) ||
        DeviceKernel<GcdPlan>::falls_back_to_cpu(device_)) {
      return false;
    }
    for (const Tensor* input : {&a_, b_.tensor}) {
      if (input == nullptr) continue;
      if (!is_plain_memory(*input)) return false;
      TORCH_CHECK(overlap_of(out, *input) != Overlap::Partial, op_,
                  ": out partly overlaps an input; clone the input first");
    }
    out.unsafeGetTensorImpl()->bump_version();
    launch(out, "pass an out of ");
    return true;
  }

 private:
  void launch(const Tensor& out, const char* way_to_widen) const {
    if (out.numel() == 0) return;
    try {
      DeviceKernel<GcdPlan>::run(plan_for(out), device_);
    } catch (const std::overflow_error&) {
      const at::ScalarType type = types_.result;
      const std::string cause = c10::str(op_, ": result does not fit ", dtype_name(type));
      if (type == at::kUInt64) throw std::overflow_error(cause + ", the widest dtype");
      const char* wider = type == at::kLong ? "torch.uint64" : "torch.int64";
      throw std::overflow_error(c10::str(cause, "; ", way_to_widen, wider));
    }
  }

  GcdPlan plan_for(const Tensor& out) const {
    const Tensor* tensors[GcdPlan::kRoles] = {&out, &a_, b_.tensor};
    // A scalar on the host travels to another device as the constant.
    if (a_.device() != device_) std::swap(tensors[GcdPlan::kA], tensors[GcdPlan::kB]);
    GcdPlan plan;
    plan.lcm = lcm_;
    plan.limit = lcm_ ? largest_value(types_.result) : types_.gcd_limit;
    if (const Tensor* second = tensors[GcdPlan::kB]; !second || second->device() != device_) {
      plan.constant = magnitude_of_number(second ? second->item() : *b_.number);
      plan.operand[GcdPlan::kB].dtype =
          kernel_dtype(op_, second ? second->scalar_type() : types_.second);
      tensors[GcdPlan::kB] = nullptr;
    }
    for (int role = 0; role < GcdPlan::kRoles; ++role) {
      if (const Tensor* tensor = tensors[role]) {
        // An input that shares its memory copy-on-write must not be made to copy it.
        plan.operand[role] = {role == GcdPlan::kOutput
                                  ? out.mutable_data_ptr()
                                  : const_cast<void*>(tensor->const_data_ptr()),
                              kernel_dtype(op_, tensor->scalar_type())};
      }
      plan.wide |= size_of(plan.operand[role].dtype) == 8 && (lcm_ || role != GcdPlan::kOutput);
    }
    for (int64_t back = 1; back <= out.dim(); ++back) {
      Layout<GcdPlan::kRoles>::Dim dim{out.size(-back), {}};
      for (int role = 0; role < GcdPlan::kRoles; ++role) {
        const Tensor* tensor = tensors[role];
        if (tensor && back <= tensor->dim() && tensor->size(-back) != 1) {
          dim.stride[role] = tensor->stride(-back);
        }
      }
      plan.layout.add(dim);
    }
    plan.layout.simplify();
    return plan;
  }

  bool lcm_;
  const char* op_;
  const Tensor& a_;
  Second b_;
  c10::Device device_;
  Types types_;
  at::SymDimVector shape_;
};

template <bool kLcm>
struct Overloads {
  static constexpr const char* kName = kLcm ? "lcm" : "gcd";

  // B is Tensor or Scalar. This is the fake kernel too.
  template <typename B>
  static Tensor kernel(const Tensor& a, const B& b, Dtype dtype) {
    return Call(kLcm, a, b, dtype).result();
  }

  template <typename B>
  static Tensor dispatch(const Tensor& a, const B& b, Dtype dtype) {
    static const auto op = c10::Dispatcher::singleton()
                               .findSchemaOrThrow(kLcm ? "torch_ext::lcm" : "torch_ext::gcd",
                                                  std::is_same_v<B, Tensor> ? "" : "Tensor_Scalar")
                               .template typed<Tensor(const Tensor&, const B&, Dtype)>();
    return op.call(a, b, dtype);
  }

  template <typename B>
  static Tensor& into(const Tensor& a, const B& b, Dtype dtype, Tensor& out) {
    if (dtype) check_result_type(kName, "dtype", *dtype);
    check_result_type(kName, "out", out.scalar_type());
    // Results are exact, so passing through `dtype` on the way could only lose some of them.
    if (Call(kLcm, a, b, out.scalar_type()).write(out)) return out;
    return out.copy_(dispatch(a, b, out.scalar_type()));
  }

  static Tensor vectorize_with_number(const Tensor& a, const Scalar& b, Dtype dtype) {
    const Batch batch;
    return batch.varies(a) ? batch.wrap(dispatch(batch.samples(a), b, dtype))
                           : dispatch(a, b, dtype);
  }

  static Tensor vectorize(const Tensor& a, const Tensor& b, Dtype dtype) {
    const Batch batch;
    if (!batch.varies(a) && !batch.varies(b)) return dispatch(a, b, dtype);
    // A batched tensor shows the shape of one sample, and promotion treats 0-d operands apart.
    const Call sample(kLcm, a, b, dtype);
    const auto operand = [&](const Tensor& x, const Tensor& other) {
      if (batch.varies(x)) return batch.samples(x, sample.dims());
      return sample.dims() > 0 ? x : x.to(other.device()).unsqueeze(0);
    };
    const Tensor all_a = operand(a, b), all_b = operand(b, a);
    const at::ScalarType type = sample.types().result;
    const uint64_t limit = sample.types().gcd_limit;
    if (kLcm || types_of(kName, all_a, all_b, type).gcd_limit == limit) {
      return batch.wrap(dispatch(all_a, all_b, type));
    }
    // A sample may hold the magnitude of the most negative value, but the batch, whose 0-d operand
    // now counts as wider, would refuse it. It is set aside while a gcd with zero narrows the rest.
    const auto magnitude = static_cast<int64_t>(limit);
    const Tensor wide = dispatch(all_a, all_b, at::kLong), is_limit = wide.eq(magnitude);
    const Tensor narrow = dispatch(wide.masked_fill(is_limit, 0), Scalar(0), type);
    return batch.wrap(narrow.masked_fill(is_limit, -magnitude));
  }

  static Tensor swapped(const Scalar& a, const Tensor& b, Dtype dtype) {
    return dispatch(b, a, dtype);
  }

  static Tensor& swapped_into(const Scalar& a, const Tensor& b, Dtype dtype, Tensor& out) {
    return into(b, a, dtype, out);
  }

  // Of two numbers, the one that decides the dtype becomes a tensor.
  static std::pair<Tensor, Scalar> tensor_and_number(Scalar a, Scalar b) {
    if (type_of_number(kName, b) == at::kUInt64) std::swap(a, b);
    return {at::scalar_tensor(a, at::TensorOptions(type_of_number(kName, a))), b};
  }

  static Tensor numbers(const Scalar& a, const Scalar& b, Dtype dtype) {
    const auto [tensor, number] = tensor_and_number(a, b);
    return dispatch(tensor, number, dtype);
  }

  static Tensor& numbers_into(const Scalar& a, const Scalar& b, Dtype dtype, Tensor& out) {
    const auto [tensor, number] = tensor_and_number(a, b);
    return into(tensor, number, dtype, out);
  }

  static void define(torch::Library& library) {
    using Key = c10::DispatchKey;
    const auto add = [&](const char* overload, const char* operands, const char* ending,
                         auto function, std::initializer_list<Key> keys) {
      const std::string name = c10::str(kName, overload);
      // A result's strides follow the order of an operand's.
      library.def(c10::str(name, "(", operands, ", *, ScalarType? dtype=None", ending).c_str(),
                  {at::Tag::pt2_compliant_tag, at::Tag::needs_fixed_stride_order});
      for (const Key key : keys) library.impl(name.c_str(), torch::dispatch(key, function));
    };
    const char* returns = ") -> Tensor";
    const char* writes = ", Tensor(a!) out) -> Tensor(a!)";
    // Nested tensors reach the kernel only to be refused in clear words.
    const auto primitive = {Key::CompositeExplicitAutograd, Key::Meta,
                            Key::CompositeImplicitAutogradNestedTensor};
    const auto composite = {Key::CompositeImplicitAutograd, Key::FuncTorchBatched};
    // torch.ops tries these in turn. In this order no tensor is ever offered to a Scalar, whose
    // refusal would print it.
    add("", "Tensor a, Tensor b", returns, &kernel<Tensor>, primitive);
    add(".out", "Tensor a, Tensor b", writes, &into<Tensor>, composite);
    add(".Tensor_Scalar", "Tensor a, Scalar b", returns, &kernel<Scalar>, primitive);
    add(".Tensor_Scalar_out", "Tensor a, Scalar b", writes, &into<Scalar>, composite);
    add(".Scalar_Tensor", "Scalar a, Tensor b", returns, &swapped, composite);
    add(".Scalar_Tensor_out", "Scalar a, Tensor b", writes, &swapped_into, composite);
    add(".Scalar", "Scalar a, Scalar b", returns, &numbers, composite);
    add(".Scalar_out", "Scalar a, Scalar b", writes, &numbers_into, composite);
    library.impl(kName, torch::dispatch(Key::FuncTorchBatched, &vectorize));
    library.impl(c10::str(kName, ".Tensor_Scalar").c_str(),
                 torch::dispatch(Key::FuncTorchBatched, &vectorize_with_number));
    // Integers have no gradient.
    for (const char* overload : {"", ".Tensor_Scalar"}) {
      library.impl(c10::str(kName, overload).c_str(),
                   torch::dispatch(Key::Autograd, torch::CppFunction::makeFallthrough()));
    }
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  Overloads<false>::define(library);
  Overloads<true>::define(library);
}

}  // namespace torch_ext::gcd
