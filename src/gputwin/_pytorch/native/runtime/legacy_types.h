// `torch.cuda.FloatTensor` and the like. The CPU wheel has the types, and refuses to use any whose
// `is_cuda` flag is set; so the flag is cleared, and the attribute is answered from the name.
#pragma once

#include <cstring>

#include "python/interpreter.h"

namespace gputwin {

// The start of PyTorch's private PyTensorType.
struct LegacyType {
  PyTypeObject type;
  PyObject* dtype;
  PyObject* layout;
  bool is_cuda;
};

inline void enable_legacy_type(py::handle type) {
  auto* legacy = reinterpret_cast<LegacyType*>(type.ptr());
  TORCH_CHECK(
      type.attr("dtype").ptr() == legacy->dtype && type.attr("layout").ptr() == legacy->layout,
      "this torch lays out its tensor types in a way that gputwin does not know");
  legacy->is_cuda = false;
  for (PyGetSetDef* property = Py_TYPE(type.ptr())->tp_getset; property->name; ++property) {
    if (std::strcmp(property->name, "is_cuda") != 0) continue;
    property->get = [](PyObject* self, void*) {
      return PyBool_FromLong(
          !!std::strstr(reinterpret_cast<PyTypeObject*>(self)->tp_name, ".cuda."));
    };
  }
}

}  // namespace gputwin
