// Storing a row of the journal. With Python's `struct`, that took a fifth of an allocation's time.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

static PyObject* pack_into(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  (void)module;
  if (count < 3) return PyErr_Format(PyExc_TypeError, "expected a buffer, an offset and numbers");
  Py_ssize_t offset = PyLong_AsSsize_t(arguments[1]), numbers = count - 2;
  Py_buffer view;
  if (PyErr_Occurred() || PyObject_GetBuffer(arguments[0], &view, PyBUF_WRITABLE)) return NULL;
  int failed = offset < 0 || offset > view.len - numbers * (Py_ssize_t)sizeof(long);
  if (failed) PyErr_SetString(PyExc_ValueError, "the numbers do not fit in the buffer");
  // The first number goes last, since a reader takes a row that begins with 0 for the end.
  while (!failed && numbers--) {
    long number = PyLong_AsLong(arguments[2 + numbers]);
    failed = number == -1 && PyErr_Occurred();
    if (!failed) memcpy((char*)view.buf + offset + numbers * sizeof number, &number, sizeof number);
  }
  PyBuffer_Release(&view);
  return failed ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"pack_into", (PyCFunction)(void*)pack_into, METH_FASTCALL, NULL},
                                {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_packing", .m_methods = methods};

PyMODINIT_FUNC PyInit__packing(void) { return PyModuleDef_Init(&definition); }
