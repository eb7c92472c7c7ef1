// Calling the Python runtime from any thread.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

extern "C" PyObject* _PyEval_EvalFrameDefault(PyThreadState*, struct _PyInterpreterFrame*, int);

namespace gputwin {

// Like all the bridge's state, these are never destroyed: tensors outlive the interpreter.
inline struct {
  py::handle backend;         // gputwin._pytorch.backend.Backend
  py::handle set_frame_hook;  // Dynamo's set_eval_frame
} interpreter;

// Holds the GIL, and keeps Dynamo from compiling the runtime when a compiled program calls it.
class InPython {
 public:
  InPython() : gil_(PyGILState_Ensure()) {
    if (_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault)
      frame_hook_ = swap_frame_hook(Py_None);
  }
  InPython(const InPython&) = delete;
  ~InPython() {
    if (frame_hook_) {
      Py_XDECREF(swap_frame_hook(frame_hook_));
      Py_DECREF(frame_hook_);
    }
    PyGILState_Release(gil_);
  }

 private:
  static PyObject* swap_frame_hook(PyObject* hook) {
    PyObject* previous = PyObject_CallOneArg(interpreter.set_frame_hook.ptr(), hook);
    if (!previous) PyErr_Clear();
    return previous;
  }

  PyGILState_STATE gil_;
  PyObject* frame_hook_ = nullptr;
};

// Throws the runtime's error as PyTorch's own, in a form that can cross to another thread.
[[noreturn]] inline void throw_translated(py::error_already_set& error) {
  PyObject* translated =
      PyObject_CallMethod(interpreter.backend.ptr(), "translate", "O", error.value().ptr());
  if (translated == error.value().ptr()) {
    error.restore();
  } else if (translated) {
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(translated)), translated);
  }
  Py_XDECREF(translated);
  python_error carried;
  carried.persist();
  throw carried;
}

// `action` must return no Python object.
template <class Action>
auto in_python(Action&& action) {
  InPython scope;
  try {
    return action();
  } catch (py::error_already_set& error) {
    throw_translated(error);
  }
}

// The bridge's own Python must not reach the program's __torch_function__ modes.
class WithoutTorchFunction {
  using State = at::impl::PythonTorchFunctionTLS;
  at::impl::TorchFunctionDisabledState previous_ = State::get_disabled_state();

 public:
  WithoutTorchFunction() { State::set_disabled_state(at::impl::ALL_DISABLED); }
  ~WithoutTorchFunction() { State::set_disabled_state(previous_); }
};

// A reference that may be dropped on any thread.
inline void drop_with_gil(void* object) {
  if (!Py_IsInitialized()) return;
  InPython scope;
  Py_DECREF(static_cast<PyObject*>(object));
}

template <class Result, class... Arguments>
Result call_method(py::handle object, const char* method, Arguments&&... arguments) {
  WithoutTorchFunction plain;
  return in_python([&]() -> Result {
    py::object result = object.attr(method)(std::forward<Arguments>(arguments)...);
    if constexpr (std::is_same_v<Result, py::handle>)
      return result.release();
    else if constexpr (!std::is_void_v<Result>)
      return result.template cast<Result>();
  });
}

// Calls a method of the backend.
template <class Result = void, class... Arguments>
Result ask(const char* method, Arguments&&... arguments) {
  return call_method<Result>(interpreter.backend, method, std::forward<Arguments>(arguments)...);
}

}  // namespace gputwin
