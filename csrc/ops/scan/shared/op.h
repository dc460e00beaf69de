// What describes a scan op, and what one call of it looks like. The other files in this folder turn
// a description into schemas, checks, a fake kernel, autograd, vmap and autocast.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "math/scan/kind.h"

namespace torch_ext {

class ScanOp;

// Which state an output shows: the one after its position, or the one before. Transposed is for
// linear_scan's derivative; math/scan/recurrence.h explains it.
enum class ScanForm : uint8_t { Inclusive, Exclusive, Transposed };

// A scan's differentiable tensors: up to three operands, in the order in which its operator in
// math/scan takes them, and then the initial state. An absent one is undefined.
constexpr int kInitialState = 3, kScanTensors = 4;
using ScanTensors = std::array<at::Tensor, kScanTensors>;
using ScanMask = std::array<bool, kScanTensors>;

struct ScanCall {
  const ScanOp* op;
  ScanTensors tensors;
  c10::SymInt dim;
  ScanForm form = ScanForm::Inclusive;
  bool reverse = false;
  at::Tensor offsets = {}, reset = {};
  std::optional<at::ScalarType> dtype = {};
  bool returns_final = false;

  const char* name() const;
  const at::Tensor& initial() const { return tensors[kInitialState]; }
};

struct ScanResult {
  at::Tensor values;
  at::Tensor positions = {};  // The indices of cummax and cummin.
  at::Tensor final = {};      // If the call returns its final state.
};

struct ScanSignature {
  // What the op does under a GPU's autocast, if it is given no dtype.
  enum Autocast { kKeepsDtype, kGivesFloat32 };
  // Turns a Python number that was passed as the schema's first argument into a tensor.
  using FromNumber = void (*)(const at::Scalar& number, ScanCall& call);

  ScanSignature(std::string schema, std::vector<std::string> operands, ScanKind kind,
                std::optional<double> empty_state, Autocast autocast,
                FromNumber from_number = nullptr)
      : schema(std::move(schema)),
        name(this->schema.substr(0, this->schema.find('('))),
        returns_positions(this->schema.find("indices)") != std::string::npos),
        operands(std::move(operands)),
        kind(kind),
        empty_state(empty_state),
        autocast(autocast),
        from_number(from_number) {}

  // Exported programs depend on the schema, so it may only gain arguments, at its end and with
  // defaults. Each argument is an operand, `initial`, `exclusive`, or named after a field of
  // ScanCall. An op that takes `dtype` also gets an overload with `out`.
  std::string schema;
  std::string name;
  bool returns_positions;             // Whether the schema's second result is `indices`.
  std::vector<std::string> operands;  // Their names, in the order of ScanTensors.
  ScanKind kind;
  // The final state of an empty scan. An op that has one gets an overload with `return_final`.
  std::optional<double> empty_state;
  Autocast autocast;
  FromNumber from_number;  // If not null, each overload gets a twin that takes a number.
};

// What a backward pass reads, besides the gradients. The rest is not kept alive.
struct ScanSaves {
  ScanMask tensors;
  bool values = false;
};

// To define a scan op, subclass this and define one `const RegisteredScan<Subclass>`. Every virtual
// function is required.
class ScanOp {
 public:
  explicit ScanOp(ScanSignature signature) : signature(std::move(signature)) {}

  // Raises a TypeError for dtypes that the op does not take.
  virtual at::ScalarType result_type(const ScanCall& call) const = 0;

  virtual ScanSaves saves(const ScanCall& call, const ScanMask& wanted) const = 0;
  // Reverse mode. `grad.final` may be undefined, which stands for zero. A returned gradient may
  // still be broadcast, or of a wider dtype than its tensor.
  virtual ScanTensors backward(const ScanCall& call, const ScanResult& result,
                               const ScanResult& grad, const ScanMask& wanted) const = 0;
  // Forward mode. An undefined tangent stands for zero.
  virtual ScanResult tangent(const ScanCall& call, const ScanResult& result,
                             const ScanTensors& tangents) const = 0;

  const ScanSignature signature;

  // For shared/library.cpp, which fills it in.
  struct Overloads;
  const Overloads* overloads = nullptr;

 protected:
  ~ScanOp() = default;
};

inline const char* ScanCall::name() const { return op->signature.name.c_str(); }

// Gives the op its schemas and kernels in torch's dispatcher.
void register_scan(ScanOp& op);

template <typename Op>
struct RegisteredScan final : Op {
  template <typename... Arguments>
  explicit RegisteredScan(Arguments... arguments) : Op(arguments...) {
    register_scan(*this);
  }
};

// Calls the op through the dispatcher, so that autograd, tracing and the rest see it.
ScanResult dispatch(const ScanCall& call);

}  // namespace torch_ext
