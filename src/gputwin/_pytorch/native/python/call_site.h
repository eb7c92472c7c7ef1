// The Python stack that a call comes from, as the number that the runtime gives it.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/graph_task.h>

#include "python/interpreter.h"

namespace gputwin {

inline uint64_t mix_bits(uint64_t x) {  // SplitMix64's output function.
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

struct Hash {
  uint64_t value = 0;
  void add(uint64_t word) { value = mix_bits(value + word + 0x9e3779b97f4a7c15); }
};

// While one of these exists, the thread's stack is walked at most once, and its number is reused.
class CallSite {
  static inline thread_local int depth_ = 0;
  static inline thread_local int64_t number_ = 0;

 public:
  static inline py::handle number_stack;  // The runtime's `Stacks.here`.

  CallSite() { ++depth_; }
  ~CallSite() {
    if (!--depth_) number_ = 0;
  }

  static int64_t number() { return number_ ? number_ : in_python(&number_with_gil); }

  static int64_t number_with_gil() {
    if (number_) return number_;
    int64_t found = look_up();
    if (depth_) number_ = found;
    return found;
  }

  // For destructors, which must neither throw nor disturb a pending Python exception.
  static int64_t number_if_safe() noexcept {
    if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return 0;
    InPython scope;
    py::error_scope pending;
    try {
      return look_up();
    } catch (py::error_already_set& error) {
      if (!error.matches(PyExc_RecursionError) && !error.matches(PyExc_MemoryError))
        Py_AddPendingCall(&raise_again, error.value().inc_ref().ptr());
      return 0;
    }
  }

 private:
  // The exception came from a signal handler, so the main thread must still get it.
  static int raise_again(void* pointer) {
    auto error = py::reinterpret_steal<py::object>(static_cast<PyObject*>(pointer));
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.ptr())), error.ptr());
    return -1;
  }

  static int64_t look_up() {
    static auto& known = *new ska::flat_hash_map<uint64_t, int64_t>;
    static int64_t generation = 0;  // The runtime forgets all stacks when it has too many.
    Hash hash;
    bool collecting = PyGC_Disable();  // Walking the stack allocates frame objects.
    PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get());
    if (!frame) hash.add(torch::autograd::get_current_graph_task_id());
    while (frame) {
      PyCodeObject* code = PyFrame_GetCode(frame);
      hash.value = (hash.value ^ hash.value >> 29) * 0x9e3779b97f4a7c15 +
                   (reinterpret_cast<uintptr_t>(code) << 16) + PyFrame_GetLasti(frame);
      Py_DECREF(code);
      PyFrameObject* caller = PyFrame_GetBack(frame);
      Py_DECREF(frame);
      frame = caller;
    }
    if (collecting) PyGC_Enable();
    if (auto found = known.find(hash.value); found != known.end()) return found->second;
    auto number = number_stack().cast<int64_t>();
    if (std::exchange(generation, number >> 32) != number >> 32 || known.size() > 1 << 18)
      known.clear();
    return known[hash.value] = number;
  }
};

}  // namespace gputwin
