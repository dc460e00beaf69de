// The schemas of gcd and lcm, and each overload in terms of a Call.
//
// Only the overloads `default` and `Tensor_Scalar` reach a traced graph. The others are written
// in terms of those two.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include "ops/batch.h"
#include "ops/gcd/call.h"
#include "ops/operands.h"

namespace torch_ext::gcd {
namespace {

using at::Scalar;
using at::Tensor;
using Dtype = std::optional<at::ScalarType>;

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
                         auto function, c10::ArrayRef<Key> keys) {
      const std::string name = c10::str(kName, overload);
      // A result's strides follow the order of an operand's.
      library.def(c10::str(name, "(", operands, ", *, ScalarType? dtype=None", ending).c_str(),
                  {at::Tag::pt2_compliant_tag, at::Tag::needs_fixed_stride_order});
      for (const Key key : keys) library.impl(name.c_str(), torch::dispatch(key, function));
    };
    const char* returns = ") -> Tensor";
    const char* writes = ", Tensor(a!) out) -> Tensor(a!)";
    // torch.ops tries these in turn. In this order no tensor is ever offered to a Scalar, whose
    // refusal would print it.
    add("", "Tensor a, Tensor b", returns, &kernel<Tensor>, kComputingKeys);
    add(".out", "Tensor a, Tensor b", writes, &into<Tensor>, kCompositeKeys);
    add(".Tensor_Scalar", "Tensor a, Scalar b", returns, &kernel<Scalar>, kComputingKeys);
    add(".Tensor_Scalar_out", "Tensor a, Scalar b", writes, &into<Scalar>, kCompositeKeys);
    add(".Scalar_Tensor", "Scalar a, Tensor b", returns, &swapped, kCompositeKeys);
    add(".Scalar_Tensor_out", "Scalar a, Tensor b", writes, &swapped_into, kCompositeKeys);
    add(".Scalar", "Scalar a, Scalar b", returns, &numbers, kCompositeKeys);
    add(".Scalar_out", "Scalar a, Scalar b", writes, &numbers_into, kCompositeKeys);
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
