// Each thread that runs a parallel kernel gets a team of OpenMP workers, and backward passes have
// threads of their own. With more workers than cores, libgomp puts them to sleep after every
// kernel, which costs a fifth of a training step. So a thread releases its workers when the
// other takes over.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/autograd/engine.h>

#include "python/interpreter.h"

namespace gputwin {

inline void release_openmp_workers() {
  static auto pause = [] {
    void* library = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void* function = dlsym(library ? library : RTLD_DEFAULT, "omp_pause_resource_all");
    return reinterpret_cast<int (*)(int)>(function);
  }();
  if (pause) pause(/*omp_pause_soft=*/1);
}

inline thread_local bool computed_on_device = false;

// On an autograd thread, this arranges for the workers to be released when the pass ends.
inline void note_cpu_kernel() {
  static thread_local int last_task = -1;
  computed_on_device = true;
  int task = torch::autograd::get_current_graph_task_id();
  if (task >= 0 && std::exchange(last_task, task) != task)
    torch::autograd::Engine::get_default_engine().queue_callback(&release_openmp_workers);
}

// Wraps the autograd engine's `run_backward`, with no Python frame for Dynamo or a traceback to
// see.
inline py::cpp_function wrap_run_backward(py::object run_backward) {
  return py::cpp_function([run = run_backward.release()](py::args args, py::kwargs kwargs) {
    if (std::exchange(computed_on_device, false)) release_openmp_workers();
    return run(*args, **kwargs);
  });
}

}  // namespace gputwin
