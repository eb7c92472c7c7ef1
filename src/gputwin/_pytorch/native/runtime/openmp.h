// Passing one team of OpenMP workers between the thread that calls `backward` and the autograd
// thread that runs it. With a team each, there would be more workers than cores, and libgomp would
// put them to sleep after every kernel. Starting new ones for each pass is nearly as slow, since
// Linux often puts a new worker on the core of the thread that then spins for it.
#pragma once

#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <torch/csrc/autograd/engine.h>

#include "python/interpreter.h"
#include "runtime/libgomp.h"

namespace gputwin {

class OpenMpTeam {
  static inline std::atomic<void*> offered_;
  static inline thread_local bool computed_ = false, nested_ = false;

  // Returns whether the thread had a team.
  static bool offer() {
    void *team = libgomp::detach_team(), *none = nullptr;
    if (team && !offered_.compare_exchange_strong(none, team)) {
      libgomp::adopt_team(team);
      libgomp::end_team();
    }
    return team;
  }

  static bool take() {
    void* team = offered_.exchange(nullptr);
    if (team) libgomp::adopt_team(team);
    return team;
  }

  // Takes the team until the running pass ends. Returns false outside a backward pass.
  static bool borrow_for_pass() {
    static thread_local int last_task = -1;
    int task = torch::autograd::get_current_graph_task_id();
    if (task >= 0 && !nested_ && std::exchange(last_task, task) != task) {
      take();
      torch::autograd::Engine::get_default_engine().queue_callback(&offer);
    }
    return task >= 0;
  }

 public:
  // A forked child would wait for its parent's workers, in kernels that on a GPU need none.
  static void end_at_forks() {
    pthread_atfork(&libgomp::end_team, nullptr, [] { offered_ = nullptr; });
  }

  static void prepare_for_kernel() {
    computed_ = true;
    borrow_for_pass();
  }

  // Wraps the autograd engine's `run_backward`, with no Python frame for Dynamo or a traceback to
  // see. A pass within a pass, as in checkpointing, stays on its thread and keeps the team.
  static py::cpp_function wrap_run_backward(py::object run_backward) {
    return py::cpp_function([run = run_backward.release()](py::args args, py::kwargs kwargs) {
      bool nested = borrow_for_pass();
      bool lent = !nested && std::exchange(computed_, false) && offer();
      auto finish = c10::make_scope_exit([=, outer = std::exchange(nested_, nested)] {
        nested_ = outer;
        // libgomp ends a team with its thread only if that thread has ever started one.
        if (!nested && take() && !lent) libgomp::end_team();
      });
      return run(*args, **kwargs);
    });
  }
};

}  // namespace gputwin
