// The Python module. Loading it registers the ops; this file adds what torch.ops cannot give.

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "cpu/isa.h"
#include "cpu/pages.h"
#include "ops/operands.h"
#include "ops/override.h"

namespace py = pybind11;

namespace torch_ext {
namespace comm {
void bind(py::module_& module);
}

namespace {

// Calls an op with every argument given by position. torch.ops spends longer on parsing than a
// small op does on its work; this takes the plain cases, and leaves the rest to `general`.
class DirectCall {
 public:
  DirectCall(const std::string& name, const std::string& overload, py::object general)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str())),
        general_(std::move(general)) {
    for (const c10::Argument& argument : op_.schema().arguments()) {
      const auto optional = argument.real_type()->cast<c10::OptionalType>();
      const c10::TypePtr& type = optional ? optional->getElementType() : argument.real_type();
      parameters_.push_back({type->kind(), optional != nullptr});
    }
  }

  static PyObject* call(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    const auto& self = *static_cast<DirectCall*>(PyCapsule_GetPointer(capsule, nullptr));
    torch::jit::Stack stack;
    if (!self.unpack(arguments, count, stack)) {
      return PyObject_Vectorcall(self.general_.ptr(), arguments, count, nullptr);
    }
    try {
      py::gil_scoped_release release;
      self.op_.callBoxed(stack);
    } catch (const std::overflow_error& error) {
      PyErr_SetString(PyExc_OverflowError, error.what());
      return nullptr;
    }
    if (stack.size() == 1) return THPVariable_Wrap(stack[0].toTensor());
    py::tuple results(stack.size());
    for (size_t i = 0; i < stack.size(); ++i) results[i] = stack[i].toTensor();
    return results.release().ptr();
    END_HANDLE_TH_ERRORS
  }

 private:
  struct Parameter {
    c10::TypeKind kind;
    bool optional;
  };

  bool unpack(PyObject* const* arguments, size_t count, torch::jit::Stack& stack) const {
    if (count != parameters_.size() || at::impl::torch_function_mode_enabled()) return false;
    stack.reserve(count);
    for (size_t i = 0; i < count; ++i) {
      if (!push(parameters_[i], arguments[i], stack)) return false;
    }
    return true;
  }

  static bool push(Parameter parameter, PyObject* object, torch::jit::Stack& stack) {
    using Kind = c10::TypeKind;
    const Kind kind = parameter.kind;
    if (object == Py_None && parameter.optional) {
      stack.emplace_back();
    } else if (kind == Kind::TensorType && THPVariable_CheckExact(object)) {
      stack.emplace_back(THPVariable_Unpack(object));
    } else if (kind == Kind::BoolType && PyBool_Check(object)) {
      stack.emplace_back(object == Py_True);
    } else if (kind == Kind::ScalarTypeType && THPDtype_Check(object)) {
      stack.emplace_back(reinterpret_cast<THPDtype*>(object)->scalar_type);
    } else if (kind == Kind::NumberType && PyFloat_CheckExact(object)) {
      stack.emplace_back(PyFloat_AS_DOUBLE(object));
    } else if ((kind == Kind::IntType || kind == Kind::SymIntType || kind == Kind::NumberType) &&
               PyLong_CheckExact(object)) {
      int overflow = 0;
      stack.emplace_back(static_cast<int64_t>(PyLong_AsLongLongAndOverflow(object, &overflow)));
      return overflow == 0;
    } else {
      return false;
    }
    return true;
  }

  c10::OperatorHandle op_;
  py::object general_;
  std::vector<Parameter> parameters_;
};

py::object direct_call(const std::string& name, const std::string& overload, py::object general) {
  static PyMethodDef definition = {
      "direct_call", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(&DirectCall::call)),
      METH_FASTCALL, nullptr};
  const py::capsule state(new DirectCall(name, overload, std::move(general)),
                          [](void* pointer) { delete static_cast<DirectCall*>(pointer); });
  PyObject* function = PyCFunction_New(&definition, state.ptr());
  if (function == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("direct_call", &direct_call);
  module.def("add_override", &add_override);
  module.def("enable_overrides", &enable_overrides);
  module.def("prefer_huge_pages", [](const at::Tensor& fresh) {
    if (fresh.is_cpu() && is_plain_memory(fresh)) {
      cpu::prefer_huge_pages(fresh.mutable_data_ptr(), fresh.nbytes());
    }
  });
  module.def("instruction_set", [] { return cpu::isa_name(cpu::current_isa()); });
#ifdef TORCH_EXT_WITH_COMM
  comm::bind(module);
#endif
}

}  // namespace torch_ext
