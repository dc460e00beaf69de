#include "ops/operands.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "cpu/pages.h"

namespace torch_ext {

std::string dtype_name(at::ScalarType type) { return std::string(c10::getDtypeNames(type).first); }

DType kernel_dtype(const char* op, at::ScalarType type, bool takes_float8) {
#define TORCH_EXT_ROW(name, torch, category, bytes)                                           \
  case at::ScalarType::torch:                                                                 \
    if (takes_float8 || DTypeCategory::category != DTypeCategory::Float8) return DType::name; \
    break;
  switch (type) {
    TORCH_EXT_FOR_EACH_DTYPE(TORCH_EXT_ROW)
    default:
      break;
  }
#undef TORCH_EXT_ROW
  C10_THROW_ERROR(TypeError, c10::str(op, ": ", dtype_name(type), " is not supported"));
}

void check_strided(const char* op, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), op, ": ", name, " must be a tensor, not None");
  TORCH_CHECK(!tensor.is_nested(), op, ": ", name,
              " is a nested tensor; pass its values instead, and to a scan its offsets too");
  TORCH_CHECK(tensor.layout() == at::kStrided, op, ": ", name, " has layout ", tensor.layout(),
              "; call to_dense() first");
}

void check_same_device(const char* op, const char* name, const at::Tensor& tensor,
                       const char* other_name, const at::Tensor& other) {
  TORCH_CHECK(tensor.device() == other.device(), op, ": ", name, " is on ", tensor.device(),
              " but ", other_name, " is on ", other.device());
}

bool is_plain_memory(const at::Tensor& tensor) {
  using K = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrapped({K::Python, K::Functionalize, K::FuncTorchBatched,
                                          K::FuncTorchGradWrapper, K::Batched, K::Conjugate,
                                          K::Negative, K::ZeroTensor});
  return !tensor.key_set().has_any(kWrapped) && !tensor.is_meta() &&
         !c10::impl::dispatch_mode_enabled();
}

void prepare_out(const char* op, const at::Tensor& out, c10::SymIntArrayRef shape) {
  check_strided(op, "out", out);
  if (out.sym_sizes() != shape) {
    TORCH_CHECK(out.sym_numel() == 0, op, ": out has shape ", out.sym_sizes(),
                " but the result has shape ", shape);
    out.resize__symint(shape);
  }
  TORCH_CHECK(!is_plain_memory(out) || !overlaps_itself(out), op,
              ": several elements of out share one memory location; clone it first");
}

at::Tensor new_output(c10::SymIntArrayRef shape, at::ScalarType type, c10::Device device,
                      std::optional<c10::SymIntArrayRef> strides) {
  if (!device.is_cpu()) {
    const auto options = at::TensorOptions(type).device(device);
    return strides ? at::empty_strided_symint(shape, *strides, options)
                   : at::empty_symint(shape, options);
  }
  const at::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(shape);
  at::Tensor output =
      strides ? at::detail::empty_strided_cpu(sizes, C10_AS_INTARRAYREF_SLOW(*strides), type)
              : at::detail::empty_cpu(sizes, type);
  cpu::prefer_huge_pages(output.mutable_data_ptr(), output.nbytes());
  return output;
}

}  // namespace torch_ext
