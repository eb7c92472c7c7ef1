// Each thread that runs a parallel kernel gets a team of OpenMP workers, and backward passes have
// threads of their own. With more workers than cores, libgomp puts them to sleep after every
// kernel, which costs a fifth of a training step. So a thread dismisses its team as it hands over.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/autograd/engine.h>

#include "interpreter.h"

namespace gputwin {

inline void dismiss_team() {
  static auto pause = reinterpret_cast<int (*)(int)>(dlsym(
      dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD) ?: RTLD_DEFAULT, "omp_pause_resource_all"));
  if (pause) pause(/*omp_pause_soft=*/1);
}

inline thread_local bool computed_on_device = false;

inline void note_launch() {
  static thread_local int last_task = -1;
  computed_on_device = true;
  int task = torch::autograd::get_current_graph_task_id();
  if (task >= 0 && std::exchange(last_task, task) != task)
    torch::autograd::Engine::get_default_engine().queue_callback(&dismiss_team);
}

// Stands in for the engine's method, with no Python frame for Dynamo or a traceback to see.
inline py::cpp_function before_backward(py::object run_backward) {
  return py::cpp_function([run = run_backward.release()](py::args args, py::kwargs kwargs) {
    if (std::exchange(computed_on_device, false)) dismiss_team();
    return run(*args, **kwargs);
  });
}

}  // namespace gputwin
