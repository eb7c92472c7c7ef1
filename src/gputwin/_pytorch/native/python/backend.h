// The runtime, as C++ sees it. `_pytorch/backend.py` has the methods themselves.
#pragma once

#include "python/interpreter.h"
#include "python/region.h"

namespace gputwin {

class Backend : public PythonProxy {
  using Tensor = at::Tensor;

 public:
  using PythonProxy::PythonProxy;

  // Devices
  int count_devices() const { return call<int>(__func__); }
  void require_device(int device) const { call(__func__, device); }
  bool has_context(int device) const { return call<bool>(__func__, device); }
  void synchronize_device(int device) const { call(__func__, device); }
  bool has_bfloat16() const { return call<bool>(__func__); }
  long cuda_version() const { return call<long>(__func__); }
  long cudnn_version() const { return call<long>(__func__); }

  // Streams and events
  int64_t new_stream(int device, int priority) const {
    return call<int64_t>(__func__, device, priority);
  }
  uintptr_t stream_handle(int device, int64_t stream) const {
    return call<uintptr_t>(__func__, device, stream);
  }
  bool query_stream(int device, int64_t stream) const {
    return call<bool>(__func__, device, stream);
  }
  uint64_t capture_id(int device, int64_t stream) const {
    return call<uint64_t>(__func__, device, stream);
  }
  void synchronize_stream(int device, int64_t stream) const { call(__func__, device, stream); }
  void wait_stream(int device, int64_t stream, int other_device, int64_t other) const {
    call(__func__, device, stream, other_device, other);
  }
  py::handle new_event(bool timing) const { return call<py::handle>(__func__, timing); }
  void record_event(int device, int64_t stream, py::handle event) const {
    call(__func__, device, stream, event);
  }
  void wait_event(int device, int64_t stream, py::handle event) const {
    call(__func__, device, stream, event);
  }
  bool query_event(py::handle event) const { return call<bool>(__func__, event); }
  void synchronize_event(py::handle event) const { call(__func__, event); }
  double elapsed_time(py::handle start, py::handle end) const {
    return call<double>(__func__, start, end);
  }

  // Copies
  bool can_access_peer(int device, int peer) const { return call<bool>(__func__, device, peer); }
  void require_pinned_for_capture(int device, const Tensor& host) const {
    call(__func__, device, host);
  }
  void end_host_copy(int device, const Region& host, bool download, bool non_blocking,
                     bool direct) const {
    call(__func__, device, host, download, non_blocking, direct);
  }
  void begin_peer_copy(int target, int source) const { call(__func__, target, source); }
  void end_peer_copy(int target, int source) const { call(__func__, target, source); }

  // Work and graphs
  void flush_work() const { call(__func__); }
  void await_collectives(int device, uintptr_t start, uintptr_t end) const {
    call(__func__, device, start, end);
  }
  void check_host_access(const Region& region, bool written) const {
    call(__func__, region, written);
  }
  py::handle capture_tape(int device) const { return call<py::handle>(__func__, device); }
  void capture_call(int device, py::handle run) const { call(__func__, device, run); }
  void capture_random_draw(int device, uintptr_t generator_state) const {
    call(__func__, device, generator_state);
  }
  void note_host_draw(const std::string& name) const { call(__func__, name); }

  // Time
  void flush_schedule() const { call(__func__); }
  int64_t number_copy(const Tensor& target, const Tensor& source) const {
    return call<int64_t>(__func__, target, source);
  }
  int64_t number_launch(const std::string& name, py::handle cost, const std::vector<Tensor>& reads,
                        const std::vector<Tensor>& writes) const {
    return call<int64_t>(__func__, name, cost, reads, writes);
  }

  // Memory
  void record_stream(int device, int64_t stream, uintptr_t address) const {
    call(__func__, device, stream, address);
  }
  std::pair<size_t, size_t> memory_info(int device) const {
    return call<std::pair<size_t, size_t>>(__func__, device);
  }
  bool is_pinned(uintptr_t address) const { return call<bool>(__func__, address); }
  int pointer_device(uintptr_t address) const { return call<int>(__func__, address); }
  void empty_cache() const { call(__func__); }
  void reset_peaks(int device) const { call(__func__, device); }
  void reset_accumulated(int device) const { call(__func__, device); }
  void empty_pinned_cache() const { call(__func__); }
  void reset_pinned_peaks() const { call(__func__); }
  void reset_pinned_accumulated() const { call(__func__); }
  size_t need_blas_workspace(int handle, int device, bool lt) const {
    return call<size_t>(__func__, handle, device, lt);
  }
  void allocate_workspace(int64_t number) const { call(__func__, number); }

  // Operators
  py::handle make_target(py::handle flags) const { return call<py::handle>(__func__, flags); }
  int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                           const std::optional<Tensor>& mask, double dropout, bool causal,
                           bool grouped) const {
    return call<int64_t>(__func__, query, key, value, mask, dropout, causal, grouped);
  }
  void raise_as_cuda(const std::string& name, const char* message) const {
    call(__func__, name, message);
  }
  void fail_on_null_pointer() const { call(__func__); }
  void note_caveat(const std::string& text) const { call(__func__, text); }
};

inline Backend backend;

}  // namespace gputwin
