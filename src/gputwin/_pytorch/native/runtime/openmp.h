// Each thread that runs a parallel kernel gets a team of OpenMP workers, and backward passes have
// threads of their own. With more workers than cores, libgomp puts them to sleep after every
// kernel, which costs a fifth of a training step. So a thread releases its workers when the
// other takes over, and starts new ones when it is its turn again.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <sched.h>
#include <sys/syscall.h>
#include <torch/csrc/autograd/engine.h>
#include <unistd.h>

#include "dispatch/tensor_values.h"
#include "python/interpreter.h"

namespace gputwin {

class OpenMpTeam {
  // PyTorch's CPU kernels start to use several threads at about this many elements.
  static constexpr int64_t kParallelSize = 2048;

  static inline thread_local bool computed_ = false, released_ = false, nested_ = false;

  template <class Signature>
  static Signature* libgomp(const char* name) {
    void* library = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Signature*>(dlsym(library ? library : RTLD_DEFAULT, name));
  }

  template <class Action>
  static void on_each_thread(int threads, Action action) {
    static auto parallel =
        libgomp<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel");
    if (!parallel) return void(action());
    parallel([](void* call) { (*static_cast<Action*>(call))(); }, &action, threads, 0);
  }

  // Where a team needs every core, Linux often puts a new worker on the core of the thread that
  // made it. The two then spin for each other, a time slice for each kernel, until one is moved.
  // A team with one worker too many sleeps instead of spinning, so it can be spread out first.
  static void restart() {
    released_ = false;
    int threads = at::get_num_threads();
    cpu_set_t cores;
    if (threads < 2 || at::in_parallel_region() || sched_getaffinity(0, sizeof(cores), &cores) ||
        CPU_COUNT(&cores) != threads)
      return;
    std::vector<pid_t> members(threads + 1);
    std::atomic<int> count = 0;
    on_each_thread(threads + 1, [&] { members[count++] = syscall(SYS_gettid); });
    cpu_set_t others = cores;
    CPU_CLR(sched_getcpu(), &others);
    pid_t self = syscall(SYS_gettid);
    for (int i = 0; i < count; ++i)
      if (members[i] != self) sched_setaffinity(members[i], sizeof(others), &others);
    on_each_thread(threads, [&] { sched_setaffinity(0, sizeof(cores), &cores); });
  }

  static void release() {
    static auto pause = libgomp<int(int)>("omp_pause_resource_all");
    if (pause) pause(/*omp_pause_soft=*/1);
    computed_ = false, released_ = pause;
  }

  // Returns false outside a backward pass.
  static bool release_when_pass_ends() {
    static thread_local int last_task = -1;
    int task = torch::autograd::get_current_graph_task_id();
    if (task >= 0 && !nested_ && std::exchange(last_task, task) != task)
      torch::autograd::Engine::get_default_engine().queue_callback(&release);
    return task >= 0;
  }

 public:
  // Shares the tasks among PyTorch's threads, each taking a run of them. They must not throw.
  static void for_each(int64_t tasks, c10::function_ref<void(int64_t)> perform) {
    int threads = at::get_num_threads();
    std::atomic<int> next = 0;
    on_each_thread(threads, [&] {
      for (int64_t run = next++; run < threads; run = next++)
        for (int64_t task = tasks * run / threads; task < tasks * (run + 1) / threads; ++task)
          perform(task);
    });
  }

  static void prepare_for_kernel(c10::ArrayRef<c10::IValue> arguments) {
    computed_ = true;
    release_when_pass_ends();
    auto is_large = [](const at::Tensor& tensor) { return tensor.numel() >= kParallelSize; };
    if (C10_UNLIKELY(released_) && any_tensor(arguments, is_large)) restart();
  }

  // Wraps the autograd engine's `run_backward`, with no Python frame for Dynamo or a traceback to
  // see. A pass within a pass, as in checkpointing, stays on its thread and keeps the team.
  static py::cpp_function wrap_run_backward(py::object run_backward) {
    return py::cpp_function([run = run_backward.release()](py::args args, py::kwargs kwargs) {
      bool nested = release_when_pass_ends();
      if (computed_ && !nested) release();
      auto restore =
          c10::make_scope_exit([outer = std::exchange(nested_, nested)] { nested_ = outer; });
      return run(*args, **kwargs);
    });
  }
};

}  // namespace gputwin
