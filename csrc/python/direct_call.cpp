#include "python/direct_call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace py = pybind11;

namespace torch_ext {
namespace {

using torch::jit::Stack;

struct Parameter {
  std::string name;
  c10::TypePtr type;
  bool optional;
};

class Overload {
 public:
  Overload(const std::string& name, const std::string& overload)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str())) {
    for (const c10::Argument& argument : op_.schema().arguments()) {
      const auto optional = argument.real_type()->cast<c10::OptionalType>();
      const c10::TypePtr& type = optional ? optional->getElementType() : argument.real_type();
      parameters_.push_back({argument.name(), type, optional != nullptr});
    }
  }

  const std::vector<Parameter>& parameters() const { return parameters_; }

  bool unpack(c10::ArrayRef<PyObject*> values, Stack& stack) const {
    if (values.size() != parameters_.size()) return false;
    stack.clear();
    stack.reserve(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      if (!push(parameters_[i], values[i], stack)) return false;
    }
    return true;
  }

  PyObject* run(Stack& stack) const {
    try {
      py::gil_scoped_release release;
      op_.callBoxed(stack);
    } catch (const std::overflow_error& error) {
      PyErr_SetString(PyExc_OverflowError, error.what());
      return nullptr;
    }
    if (stack.size() == 1) return THPVariable_Wrap(std::move(stack[0]).toTensor());
    py::tuple results(stack.size());
    for (size_t i = 0; i < stack.size(); ++i) results[i] = stack[i].toTensor();
    return results.release().ptr();
  }

 private:
  static bool push(const Parameter& parameter, PyObject* object, Stack& stack) {
    using Kind = c10::TypeKind;
    const Kind kind = parameter.type->kind();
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
  std::vector<Parameter> parameters_;
};

struct State {
  std::vector<Overload> overloads;
  py::object general;
};

PyObject* call(PyObject* capsule, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
  HANDLE_TH_ERRORS
  const auto& state = *static_cast<State*>(PyCapsule_GetPointer(capsule, nullptr));
  if (!at::impl::torch_function_mode_enabled()) {
    // The values of keyword arguments follow the positional ones.
    const size_t all = count + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    Stack stack;
    for (const Overload& overload : state.overloads) {
      if (overload.unpack({values, all}, stack)) return overload.run(stack);
    }
  }
  return PyObject_Vectorcall(state.general.ptr(), values, count, keywords);
  END_HANDLE_TH_ERRORS
}

}  // namespace

py::list parameters_of(const std::string& name, const std::string& overload) {
  const Overload op(name, overload);
  py::list all;
  for (const Parameter& parameter : op.parameters()) {
    all.append(py::make_tuple(parameter.name, parameter.type->str(), parameter.optional));
  }
  return all;
}

py::object direct_call(const std::string& name, const std::vector<std::string>& overloads,
                       py::object general) {
  static PyMethodDef definition = {"direct_call",
                                   reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(&call)),
                                   METH_FASTCALL | METH_KEYWORDS, nullptr};
  auto* state = new State{{}, std::move(general)};
  const py::capsule owner(state, [](void* pointer) { delete static_cast<State*>(pointer); });
  for (const std::string& overload : overloads) state->overloads.emplace_back(name, overload);
  PyObject* function = PyCFunction_New(&definition, owner.ptr());
  if (function == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

}  // namespace torch_ext
