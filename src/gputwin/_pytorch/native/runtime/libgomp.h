// PyTorch's OpenMP library. It gives each thread that runs a parallel kernel a team of workers.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>
#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <span>

extern "C" void* __tls_get_addr(size_t* module_and_offset);

namespace gputwin::libgomp {

template <class Signature>
Signature* function(const char* name) {
  void* library = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Signature*>(dlsym(library ? library : RTLD_DEFAULT, name));
}

// Shares the tasks among PyTorch's threads, each taking a run of them. They must not throw.
inline void for_each(int64_t tasks, c10::function_ref<void(int64_t)> perform) {
  static auto parallel =
      function<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel");
  int threads = at::get_num_threads();
  std::atomic<int> next = 0;
  auto work = [&] {
    for (int64_t run = next++; run < threads; run = next++)
      for (int64_t task = tasks * run / threads; task < tasks * (run + 1) / threads; ++task)
        perform(task);
  };
  if (!parallel) return work();
  parallel([](void* call) { (*static_cast<decltype(work)*>(call))(); }, &work, threads, 0);
}

inline auto pause() {
  static auto found = function<int(int)>("omp_pause_resource_all");
  return found;
}

// The library's variables for the calling thread.
inline std::span<void*> thread_locals() {
  static thread_local std::span<void*> words = [] {
    static Dl_info own;
    static bool is_loaded = pause() && dladdr(reinterpret_cast<void*>(pause()), &own);
    std::span<void*> found;
    auto visit = [](dl_phdr_info* library, size_t, void* result) {
      if (std::strcmp(library->dlpi_name, own.dli_fname)) return 0;
      for (const auto& header : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
        if (header.p_type != PT_TLS) continue;
        size_t start[] = {library->dlpi_tls_modid, 0};
        *static_cast<std::span<void*>*>(result) = {static_cast<void**>(__tls_get_addr(start)),
                                                   header.p_memsz / sizeof(void*)};
      }
      return 1;
    };
    if (is_loaded) dl_iterate_phdr(visit, &found);
    return found;
  }();
  return words;
}

// Which of those variables points to the thread's team. No function tells that, so it is taken
// from what `end_team` changes, and stays unknown unless that is exactly one pointer.
inline std::atomic<int> team_variable = -1;

// The workers exit. The thread's next parallel kernel starts new ones.
inline void end_team() {
  if (!pause()) return;
  std::span<void*> now = thread_locals();
  std::vector<void*> before(now.begin(), now.end());
  pause()(/*omp_pause_soft=*/1);
  std::vector<int> changed;
  for (size_t i = 0; i < now.size(); ++i)
    if (now[i] != before[i]) changed.push_back(i);
  if (changed.size() == 1 && !now[changed[0]]) team_variable = changed[0];
}

// Takes the thread's idle team from it, for `adopt_team`. Null if it has none that can be taken.
inline void* detach_team() {
  if (team_variable >= 0 && !at::in_parallel_region())
    return std::exchange(thread_locals()[team_variable], nullptr);
  end_team();
  return nullptr;
}

inline void adopt_team(void* team) {
  if (thread_locals()[team_variable]) end_team();
  thread_locals()[team_variable] = team;
}

}  // namespace gputwin::libgomp
