// Learning the process's exit code, which the C library has and Python's `atexit` has not.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

#include "python/interpreter.h"

namespace gputwin {

inline void create_if_exit_fails(py::bytes path) {
  auto create = [](int code, void* name) {
    if (code) close(creat(static_cast<std::string*>(name)->c_str(), 0600));
  };
  on_exit(create, new std::string(path));
}

}  // namespace gputwin
