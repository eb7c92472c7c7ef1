// NCCL's place in `torch.distributed`. Each call goes on to a communicator in Python.
#pragma once

#include <c10/core/StreamGuard.h>
#include <pybind11/chrono.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "launch.h"

namespace gputwin {

using Tensors = std::vector<at::Tensor>;

class Pending final : public c10d::Work {
  py::handle work_;

 public:
  explicit Pending(py::handle work) : work_(work) {}
  ~Pending() override { drop_with_gil(work_.ptr()); }

  bool isCompleted() override { return call_method<bool>(work_, "is_completed"); }
  Tensors result() override { return call_method<Tensors>(work_, "result"); }
  void synchronize() override { call_method<void>(work_, "wait"); }
  void blockCurrentStream() override { synchronize(); }
  bool wait(std::chrono::milliseconds) override { return synchronize(), true; }

  // Completed on the collective's stream, so that whoever waits for it comes after that.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto [device, id] = call_method<std::pair<int, int64_t>>(work_, "finish");
    c10::StreamGuard on(stream_of(device, id));
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                           std::vector{gpu(device)});
    future->markCompleted(result());
    return future;
  }
};

class Collectives final : public c10d::Backend {
  using Work = c10::intrusive_ptr<c10d::Work>;
  using Sizes = std::vector<int64_t>;
  py::handle communicator_;  // Never dropped: shutting down empties it.
  std::string name_;

  template <class... Arguments>
  Work run(const char* name, Arguments&&... arguments) {
    return c10::make_intrusive<Pending>(call_method<py::handle>(communicator_, name, arguments...));
  }

 public:
  Collectives(int rank, int size, py::object communicator, std::string name)
      : Backend(rank, size), communicator_(communicator.release()), name_(std::move(name)) {}

  const std::string getBackendName() const override { return name_; }
  bool supportsSplitting() const override { return name_ == "nccl"; }
  bool supportsCoalescing() const override { return true; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override {
    return call_method<uint64_t>(communicator_, "count");
  }
  void setTimeout(std::chrono::milliseconds timeout) override {
    call_method<void>(communicator_, "set_timeout", timeout);
  }
  void eagerConnectSingleDevice(at::Device device) override {
    call_method<void>(communicator_, "connect", int{device.index()});
  }
  void waitForPendingWorks() override { call_method<void>(communicator_, "finish"); }
  void shutdown() override { call_method<void>(communicator_, "close", true); }
  void abort() override { call_method<void>(communicator_, "close", false); }
  void startCoalescing() override { call_method<void>(communicator_, "begin_batch"); }
  Work endCoalescing() override { return run("end_batch"); }

  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(name_);
  }

  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override {
    if (!std::count(ranks.begin(), ranks.end(), getRank())) return nullptr;
    return ask<c10::intrusive_ptr<Backend>>("split_group", store, getRank(), ranks,
                                            options->group_name, options->timeout);
  }

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& o) override {
    return run("broadcast", tensors, o.rootRank, o.asyncOp);
  }
  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& o) override {
    return run("reduce", tensors, o.reduceOp, -1, o.asyncOp);
  }
  Work allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& o) override {
    return run("reduce", tensors, o.reduceOp, -1, o.asyncOp);
  }
  Work reduce(Tensors& tensors, const c10d::ReduceOptions& o) override {
    return run("reduce", tensors, o.reduceOp, o.rootRank, o.asyncOp);
  }
  Work allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::AllgatherOptions& o) override {
    return run("gather", outputs, inputs, -1, o.asyncOp);
  }
  Work gather(std::vector<Tensors>& outputs, Tensors& inputs,
              const c10d::GatherOptions& o) override {
    return run("gather", outputs, inputs, o.rootRank, o.asyncOp);
  }
  Work _allgather_base(at::Tensor& output, at::Tensor& input,
                       const c10d::AllgatherOptions& o) override {
    return run("gather_into", Tensors{output}, Tensors{input}, o.asyncOp);
  }
  Work allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::AllgatherOptions& o) override {
    return run("gather_into", outputs, inputs, o.asyncOp);
  }
  Work scatter(Tensors& outputs, std::vector<Tensors>& inputs,
               const c10d::ScatterOptions& o) override {
    return run("scatter", outputs, inputs, o.rootRank, o.asyncOp);
  }
  Work reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                      const c10d::ReduceScatterOptions& o) override {
    return run("reduce_scatter", outputs, inputs, o.reduceOp, o.asyncOp);
  }
  Work _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                            const c10d::ReduceScatterOptions& o) override {
    return run("reduce_scatter_from", Tensors{output}, Tensors{input}, o.reduceOp, o.asyncOp);
  }
  Work reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::ReduceScatterOptions& o) override {
    return run("reduce_scatter_from", outputs, inputs, o.reduceOp, o.asyncOp);
  }
  Work alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& received, Sizes& sent,
                     const c10d::AllToAllOptions& o) override {
    return run("exchange_rows", output, input, received, sent, o.asyncOp);
  }
  Work alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& o) override {
    return run("exchange", outputs, inputs, o.asyncOp);
  }
  Work send(Tensors& tensors, int peer, int) override { return run("send", tensors, peer); }
  Work recv(Tensors& tensors, int peer, int) override { return run("receive", tensors, peer); }
  Work barrier(const c10d::BarrierOptions& o) override {
    std::optional<int> device;
    if (getBoundDeviceId()) device = getBoundDeviceId()->index();
    if (!o.device_ids.empty()) device = o.device_ids[0];
    return run("barrier", device, o.asyncOp);
  }
};

// DDP times its steps on the device.
struct HostTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event start, Event end) override {
    int64_t from = getTimeRef(start), to = getTimeRef(end);
    return from == c10d::kUnsetTime || to < from ? std::nullopt : std::optional(to - from);
  }
};

// A launch on the current stream by something that works on host aliases. Should it compute?
inline bool launch_outside(const Tensors& reads, const Tensors& writes) {
  Uses uses;
  for (const at::Tensor& tensor : reads) uses.emplace_back(Region(tensor), kRead);
  for (const at::Tensor& tensor : writes) uses.emplace_back(Region(tensor), kWrite);
  access_log.add(uses);
  if (!dry) return true;
  bool large = std::any_of(reads.begin(), reads.end(), is_large) ||
               std::any_of(writes.begin(), writes.end(), is_large);
  bool real = true;
  for (const at::Tensor& tensor : reads) real &= large || skipped.settle(tensor);
  for (const at::Tensor& tensor : writes)
    skipped.mark(tensor, large ? Value::Skipped : real ? Value::Real : Value::Derived);
  return !large;
}

inline void define_collectives(py::module_ module) {
  py::class_<Collectives, c10::intrusive_ptr<Collectives>, c10d::Backend>(module, "Collectives")
      .def(py::init<int, int, py::object, std::string>());
  c10d::TimerRegistry()->Register(
      at::kCUDA, [](c10::Device) { return std::unique_ptr<c10d::Timer>(new HostTimer); },
      c10::REGISTRY_PREFERRED);
}

}  // namespace gputwin
