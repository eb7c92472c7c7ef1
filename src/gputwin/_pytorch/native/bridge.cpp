// The bridge's one translation unit. PyTorch's headers take longer to parse than all of these
// files, so each is a header.
#include "hooks.h"
#include "pointwise.h"
#include "dry_host.h"
#include "primitives.h"
#include "collectives.h"
#include "stubs.h"
#include "legacy_types.h"
#include "host_watch.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/engine.h>

namespace gputwin {

// The engine counts devices once, at the first backward pass, and makes its thread pool then.
struct EngineProbe : torch::autograd::Engine {
  static bool started() {
    return get_default_engine().*(&EngineProbe::thread_pool_shared_) != nullptr;
  }
};

// A device's autograd thread may still be dropping tensors when `backward()` has returned. If it
// asks for the GIL while Python shuts down, the process aborts. This waits for it to be through.
void drain_autograd_thread(int device) {
  py::gil_scoped_release released;
  c10::InferenceMode normal(false);
  at::Tensor leaf = at::empty({0}, gpu(device)).requires_grad_();
  leaf.backward(leaf.detach());
}

// Replacing the CUDA wheel's kernels is the point, so PyTorch's warning about it is dropped.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void install(py::object backend, py::object frame_hook_setter) {
  interpreter.backend = backend.release();
  interpreter.set_frame_hook = frame_hook_setter.release();
  install_devices();
  install_allocators();
  install_hooks();
  install_stubs();
}

void register_operators(std::vector<Spec> specs) {
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (Spec& spec : specs) {
    c10::OperatorName name = parse_name(spec.name);
    c10::DispatchKey key = c10::parseDispatchKey(spec.key);
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op) continue;
    auto make = spec.key == "CPU"      ? boxed<DryHostOperator>
                : spec.plain_pointwise ? pointwise
                                       : boxed<Operator>;
    new c10::RegistrationHandleRAII(dispatcher.registerImpl(name, key, make(std::move(spec), *op),
                                                            std::nullopt, nullptr, "gputwin"));
  }
}

void register_primitives() {
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  install_primitives();
}

}  // namespace gputwin

PYBIND11_MODULE(gputwin_bridge, module) {
  using namespace gputwin;
  module.def("autograd_has_started", &EngineProbe::started);
  module.def("drain_autograd_thread", &drain_autograd_thread);
  module.def("before_backward", &before_backward);
  module.def("install", &install);
  module.def("register_operators", &register_operators);
  module.def("register_primitives", &register_primitives);
  module.def("enable_legacy_type", &enable_legacy_type);
  module.def("connect", [](py::object allocator, std::vector<uintptr_t> generator_states) {
    connect_allocator(allocator);
    connect_generators(generator_states);
    device_count = generator_states.size();
  });
  module.def("note_driver_started", &watch_for_forks);
  module.def("init_aten", [] { at::globalContext().lazyInitDevice(at::kCUDA); });
  module.def("hand_over_freed", &hand_over_freed);
  module.def("event_at", [](uintptr_t id) {
    return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(id));
  });
  module.def("default_generator", &default_generator);
  module.def("host_generator", [] { return host_generator(std::nullopt); });
  module.def("resize_storage", [](at::Storage storage, size_t size) {
    resize_storage(storage.unsafeGetStorageImpl(), size);
  });
  module.def("received_storage", [](int device, uintptr_t address, size_t size, py::object owner) {
    c10::DataPtr data(reinterpret_cast<void*>(address), owner.release().ptr(), &drop_with_gil,
                      gpu(device));
    at::Storage storage({}, size, std::move(data));
    storage.unsafeGetStorageImpl()->set_received_cuda(true);
    return storage;
  });
  module.def("was_received",
             [](at::Storage storage) { return storage.unsafeGetStorageImpl()->received_cuda(); });
  module.def("forbid_resizing",
             [](at::Storage storage) { storage.unsafeGetStorageImpl()->set_resizable(false); });
  module.def("define_collectives", &define_collectives);
  module.def("launch_outside", &launch_outside);
  module.def("host_alias", [](const at::Tensor& tensor) {
    c10::InferenceMode normal(false);
    return HostView().lend(tensor, true);
  });
  module.def("make_dry", [] { dry = true; });
  module.def("observe_dry_run", [](py::object observer) { dry_run_observer.connect(observer); });
  module.def("mark_skipped",
             [](const at::Tensor& tensor) { skipped.mark(tensor, Value::Skipped); });
  module.def("fill_stand_ins", [](const at::Tensor& tensor) { skipped.settle(tensor); });
  module.def("is_large", &is_large);
  module.def("is_real", [](const at::Tensor& tensor) { return skipped.of(tensor) == Value::Real; });
  module.def("need_blas_workspace", torch::wrap_pybind_function(&BlasHandle::need_workspace));
  module.def("forget_blas_workspaces", [] { ++BlasHandle::generation; });
  py::class_<Tape>(module, "Tape")
      .def(py::init<>())
      .def("__call__", torch::wrap_pybind_function_no_gil([](const Tape& tape) { tape.play(); }));

  // The runtime's `Probe` protocol.
  module.def("take", [] { return access_log.take(); });
  module.def("advance", [](int64_t launches) { return access_log.advance(launches); });
  module.def("set_quiet", [](int64_t stream) { access_log.set_quiet(stream); });
  module.def("set_capturing",
             [](std::vector<int64_t> streams) { access_log.set_capturing(streams); });
  module.def("set_tracing", [](bool on) { access_log.tracing = on; });
  module.def("watch_frees", [] { access_log.frees_have_sites = true; });
  module.def("watch_host", &HostWatch::watch);

  // The runtime's `Selection` protocol.
  module.def("device", [] { return int{current.device}; });
  module.def("set_device", [](int device) { current.device = device; });
  module.def("stream_id", [](int device) { return current.streams.at(device); });
  module.def("set_stream_id", [](int device, int64_t id) { current.streams.at(device) = id; });

  py::enum_<Route>(module, "Route")
      .value("COMPOSITE", Route::Composite)
      .value("DIRECT", Route::Direct)
      .value("HOST", Route::Host)
      .value("PYTHON", Route::Python);
  py::enum_<When>(module, "When")
      .value("ALWAYS", When::Always)
      .value("HALF", When::Half)
      .value("DETERMINISTIC", When::Deterministic)
      .value("TF32", When::Tf32);
  py::enum_<Mixing>(module, "Mixing")
      .value("ANY", Mixing::Any)
      .value("SCALARS", Mixing::Scalars)
      .value("ASK", Mixing::Ask);
  py::enum_<Indexing>(module, "Indexing")
      .value("SLICES", Indexing::Slices)
      .value("ELEMENTS", Indexing::Elements)
      .value("LIST", Indexing::List);
  py::enum_<Step>(module, "Step")
      .value("TAKE", Step::Take)
      .value("DROP", Step::Drop)
      .value("RESULT", Step::Result)
      .value("ON_HOST", Step::OnHost)
      .value("BLAS", Step::Blas);
  py::class_<Spec>(module, "Spec")
      .def(py::init<std::string, std::string, Route, Mixing>())
      .def_readwrite("delegate", &Spec::delegate)
      .def_readwrite("plain_pointwise", &Spec::plain_pointwise)
      .def_readwrite("kernel", &Spec::kernel)
      .def_readwrite("kernel_when", &Spec::kernel_when)
      .def_readwrite("indexing", &Spec::indexing)
      .def_readwrite("checks", &Spec::checks)
      .def_readwrite("footprint", &Spec::footprint)
      .def_readwrite("missing", &Spec::missing)
      .def_readwrite("widened", &Spec::widened)
      .def_readwrite("waits", &Spec::waits);
}
