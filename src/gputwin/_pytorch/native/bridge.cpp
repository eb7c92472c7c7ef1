// The module that Python imports. `bridge.pyi` declares and explains all that is bound here.
//
// This is the only translation unit, since PyTorch's headers take far longer to parse than all of
// these files. `build.py` spreads the code generation over the cores.
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/engine.h>

#include "kernels/pointwise.h"
#include "kernels/primitives.h"
#include "dispatch/max_pool.h"
#include "dispatch/stubs.h"
#include "dispatch/tf32.h"
#include "distributed/collectives.h"
#include "kernels/cpu_operator.h"
#include "dry_run/exit_code.h"
#include "runtime/hooks.h"
#include "runtime/legacy_types.h"
#include "work/host_watch.h"

namespace gputwin {

// The engine counts devices once, at the first backward pass, and makes its thread pool then.
struct EngineProbe : torch::autograd::Engine {
  static bool started() {
    return get_default_engine().*(&EngineProbe::thread_pool_shared_) != nullptr;
  }
};

// A device's autograd thread may still be dropping tensors when `backward()` has returned. If it
// asks for the GIL while Python shuts down, the process aborts. This waits until it is idle.
void drain_autograd_thread(int device) {
  py::gil_scoped_release released;
  c10::InferenceMode normal(false);
  at::Tensor leaf = at::empty({0}, gpu(device)).requires_grad_();
  leaf.backward(leaf.detach());
}

// Replacing the CUDA wheel's kernels is intended, so PyTorch's warning about it is dropped.
class WithoutWarnings : c10::WarningHandler {
  c10::WarningUtils::WarningHandlerGuard guard_{this};
  void process(const c10::Warning&) override {}
};

void install(py::object python_backend, py::object set_frame_hook) {
  interpreter.set_frame_hook = set_frame_hook.release();
  interpreter.translate_error = py::object(python_backend.attr("translate_error")).release();
  backend = Backend(python_backend.release());
  install_devices();
  install_allocators();
  install_hooks();
  install_stubs();
  OpenMpTeam::end_at_forks();
}

void register_operators(std::vector<Spec> specs) {
  WithoutWarnings quietly;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (Spec& spec : specs) {
    c10::OperatorName name = parse_name(spec.name);
    c10::DispatchKey key = c10::parseDispatchKey(spec.key);
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op) continue;
    HostWatch::declare_footprint(name, spec.footprint);
    auto make = spec.key == "CPU"      ? boxed<DryCpuOperator>
                : spec.plain_pointwise ? pointwise
                                       : boxed<Operator>;
    new c10::RegistrationHandleRAII(dispatcher.registerImpl(name, key, make(std::move(spec), *op),
                                                            std::nullopt, nullptr, "gputwin"));
  }
}

// These run once, so the compiler need not spend time on making them fast.
[[gnu::cold]] void bind_setup(py::module_& module) {
  module.def("autograd_has_started", &EngineProbe::started);
  module.def("drain_autograd_thread", &drain_autograd_thread);
  module.def("wrap_run_backward", &OpenMpTeam::wrap_run_backward);
  module.def("install", &install);
  module.def("connect", [](py::object allocator, std::vector<uintptr_t> generator_states) {
    connect_allocator(allocator);
    connect_generators(generator_states);
    process.device_count = generator_states.size();
  });
  module.def("watch_for_forks", &watch_for_forks);
  module.def("forget_fork", &forget_fork);
  module.def("init_aten", [] { at::globalContext().lazyInitDevice(at::kCUDA); });
  module.def("enable_legacy_type", &enable_legacy_type);
  module.def("define_collectives", &define_collectives);
}

[[gnu::cold]] void bind_operators(py::module_& module) {
  py::enum_<Route>(module, "Route")
      .value("COMPOSITE", Route::Composite)
      .value("DIRECT", Route::Direct)
      .value("HOST", Route::Host)
      .value("PYTHON", Route::Python);
  py::enum_<When>(module, "When")
      .value("ALWAYS", When::Always)
      .value("HALF", When::Half)
      .value("DETERMINISTIC", When::Deterministic)
      .value("TF32", When::Tf32)
      .value("UNSAFE_DIVISION", When::UnsafeDivision)
      .value("HALF_WITH_DEVICE_SCALAR", When::HalfWithDeviceScalar);
  py::enum_<Arithmetic>(module, "Arithmetic")
      .value("ADD", Arithmetic::Add)
      .value("SUBTRACT", Arithmetic::Subtract)
      .value("MULTIPLY", Arithmetic::Multiply)
      .value("NEGATE", Arithmetic::Negate)
      .value("INVERSE_ROOT", Arithmetic::InverseRoot)
      .value("POWER", Arithmetic::Power);
  py::enum_<Indexing>(module, "Indexing")
      .value("SLICES", Indexing::Slices)
      .value("ELEMENTS", Indexing::Elements)
      .value("LIST", Indexing::List)
      .value("FLAT", Indexing::Flat)
      .value("MASK", Indexing::Mask)
      .value("SHAPE", Indexing::Shape)
      .value("CONSUMED", Indexing::Consumed)
      .value("DIAGONAL", Indexing::Diagonal)
      .value("UPPER", Indexing::Upper)
      .value("LOWER", Indexing::Lower)
      .value("ABOVE", Indexing::Above)
      .value("BELOW", Indexing::Below);
  py::enum_<Touch>(module, "Touch")
      .value("NOTHING", Touch::Nothing)
      .value("READ", Touch::Read)
      .value("WRITE", Touch::Write);
  py::enum_<ScratchStep>(module, "ScratchStep")
      .value("ALLOC", ScratchStep::Alloc)
      .value("FREE", ScratchStep::Free)
      .value("RESULT", ScratchStep::Result)
      .value("HOST_RESULT", ScratchStep::HostResult)
      .value("OPAQUE_RESULT", ScratchStep::OpaqueResult)
      .value("BLAS_WORKSPACE", ScratchStep::BlasWorkspace)
      .value("WORKSPACE", ScratchStep::Workspace);
  py::enum_<Primitive>(module, "Primitive")
      .value("EMPTY", Primitive::Empty)
      .value("EMPTY_STRIDED", Primitive::EmptyStrided)
      .value("ZERO_TENSOR", Primitive::ZeroTensor)
      .value("SET_EMPTY", Primitive::SetEmpty)
      .value("COPY", Primitive::Copy)
      .value("RECORD_STREAM", Primitive::RecordStream)
      .value("AS_STRIDED", Primitive::AsStrided)
      .value("VIEW", Primitive::View)
      .value("RESHAPE_ALIAS", Primitive::ReshapeAlias);
  py::enum_<HostAccess>(module, "HostAccess")
      .value("ALWAYS", HostAccess::Always)
      .value("NEVER", HostAccess::Never)
      .value("IF_ALL_ON_CPU", HostAccess::IfAllOnCpu);
  py::class_<Spec>(module, "Spec")
      .def(py::init<std::string, std::string, Route>())
      .def_readonly("name", &Spec::name)
      .def_readonly("key", &Spec::key)
      .def_readonly("route", &Spec::route)
      .def_readwrite("delegate", &Spec::delegate)
      .def_readwrite("arithmetic", &Spec::arithmetic)
      .def_readwrite("concatenates", &Spec::concatenates)
      .def_readwrite("synchronizes_if", &Spec::synchronizes_if)
      .def_readwrite("traced", &Spec::traced)
      .def_readwrite("plain_pointwise", &Spec::plain_pointwise)
      .def_readwrite("kernel", &Spec::kernel)
      .def_readwrite("kernel_when", &Spec::kernel_when)
      .def_readwrite("operands", &Spec::operands)
      .def_readwrite("widened", &Spec::widened)
      .def_readwrite("scratch", &Spec::scratch)
      .def_readwrite("synchronizes", &Spec::synchronizes)
      .def_readwrite("cost", &Spec::cost)
      .def_readwrite("draws", &Spec::draws)
      .def_readwrite("launch_limits", &Spec::launch_limits)
      .def_readwrite("checks", &Spec::checks)
      .def_readwrite("check_devices", &Spec::check_devices)
      .def_readwrite("allows_cpu_scalars", &Spec::allows_cpu_scalars)
      .def_readwrite("missing_kernels", &Spec::missing_kernels)
      .def_readwrite("promoting", &Spec::promoting)
      .def_readwrite("inspect", &Spec::inspect)
      .def("add_use",
           [](Spec& spec, size_t argument, std::optional<size_t> flag, Touch if_set,
              Touch otherwise) {
             spec.footprint.uses.push_back({argument, flag, if_set, otherwise});
           })
      .def("add_part",
           [](Spec& spec, size_t argument, Indexing how, std::optional<size_t> index,
              std::optional<size_t> dim) {
             spec.footprint.parts.push_back({argument, how, index, dim});
           })
      .def_readwrite("overwrites_self", &Spec::overwrites_self)
      .def_readwrite("true_when_skipped", &Spec::true_when_skipped)
      .def_readwrite("stand_in", &Spec::stand_in)
      .def_readwrite("cpu_skippable_from", &Spec::cpu_skippable_from);
  py::class_<Flags>(module, "Flags")
      .def_readonly("deterministic", &Flags::deterministic)
      .def_readonly("deterministic_warn_only", &Flags::deterministic_warn_only)
      .def_readonly("cudnn", &Flags::cudnn)
      .def_readonly("cudnn_benchmark", &Flags::cudnn_benchmark)
      .def_readonly("cudnn_deterministic", &Flags::cudnn_deterministic)
      .def_readonly("tf32_convolutions", &Flags::tf32_convolutions)
      .def_readonly("tf32_rnns", &Flags::tf32_rnns)
      .def_readonly("tf32_products", &Flags::tf32_products)
      .def_property_readonly("attention_order", [](const Flags& flags) {
        return std::vector<int>(flags.attention_order.begin(), flags.attention_order.end());
      });
  module.def("register_operators", &register_operators);
  module.def("register_primitive", [](Primitive primitive, const std::string& name) {
    WithoutWarnings quietly;
    register_primitive(primitive, name.c_str());
  });
  module.def("declare_host_access", &HostWatch::declare);
  module.def("current_target", [] { return targets.current(); });
  module.def("invalidate_targets", [] { targets.invalidate(); });
  module.def("default_generator", &default_generator);
  module.def("generator_state", [](const at::Generator& generator) {
    return reinterpret_cast<uintptr_t>(at::check_generator<Generator>(generator)->state().get());
  });
  module.def("host_generator", &host_generator);
  module.def("random_state", [] {
    RandomState state = Draw::current_state();
    return std::pair(state.seed, state.offset);
  });
  module.def("blas_handle", torch::wrap_pybind_function([] {
               BlasHandle::of_thread().need_workspace(/*lt=*/false);
               return BlasHandle::of_thread().number();
             }));
  module.def("invalidate_blas_workspaces", [] { ++BlasHandle::generation; });
  module.def("allocate_transient", torch::wrap_pybind_function([](size_t size) {
               if (size) Scratch::allocate_temporary(size);
             }));
  module.def("round_to_tf32",
             torch::wrap_pybind_function_no_gil(&KernelTrace::call<round_to_tf32>));
  module.def("max_pool2d", torch::wrap_pybind_function_no_gil(&max_pool2d));
  module.def("suggest_memory_format",
             [](const at::Tensor& tensor) { return tensor.suggest_memory_format(); });
  module.def("widened_from", [] { return widened_from; });
}

[[gnu::cold]] void bind_memory(py::module_& module) {
  module.def("flush_frees", &flush_frees);
  module.def("observe_memory", [](py::object observer, py::object call, py::object step) {
    attribution.start(observer, call, step);
  });
  module.def("forget_module", [](uintptr_t id) { attribution.forget_module(id); });
  module.def("block_address", &block_address);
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
  module.def("owns_memory", [](uintptr_t storage) {
    return reinterpret_cast<c10::StorageImpl*>(storage)->data_ptr().get_deleter() == &release;
  });
  module.def("set_owns_memory", [](uintptr_t storage, bool owns) {
    // The plain accessors raise for a storage that a later run of the graph has overwritten.
    c10::DataPtr& data =
        reinterpret_cast<c10::StorageImpl*>(storage)->_mutable_data_ptr_no_checks();
    void* address = data.get();
    data.release_context();
    data = {address, address, owns ? &release : &c10::detail::deleteNothing, data.device()};
    return reinterpret_cast<uintptr_t>(address);
  });
  module.def("forbid_resizing",
             [](at::Storage storage) { storage.unsafeGetStorageImpl()->set_resizable(false); });
  module.def("alias_as_cpu", [](const at::Tensor& tensor) {
    c10::InferenceMode normal(false);
    return CpuAliases().alias_as_cpu(tensor, true);
  });
}

[[gnu::cold]] void bind_work(py::module_& module) {
  module.def("launch", &launch_python, py::arg("name"), py::arg("run"), py::arg("reads"),
             py::arg("writes"), py::arg("skippable"), py::arg("cost") = py::none());
  module.def("set_profiling", [](bool on) { InCpuKernel::is_hidden = launch_log.profiling = on; });
  module.def("set_tracing", [](bool on) { work_queue.tracing = on; });
  module.def("event_at", [](uintptr_t id) {
    return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(id));
  });
  py::class_<Tape>(module, "Tape")
      .def(py::init<>())
      .def("__call__", torch::wrap_pybind_function_no_gil([](const Tape& tape) { tape.play(); }));

  // The runtime's `Probe` protocol.
  module.def("take", [] { return work_queue.take(); });
  module.def("advance", [](int64_t launches) { return work_queue.advance(launches); });
  module.def("set_batched_stream", [](int64_t stream) { work_queue.set_batched_stream(stream); });
  module.def("set_shared", [](uintptr_t block, bool on) { work_queue.set_shared(block, on); });
  module.def("set_capturing",
             [](std::vector<int64_t> streams) { work_queue.set_capturing(streams); });
  module.def("start_schedule", [](int64_t entries) { launch_log.start(entries); });
  module.def("log_entry", [](int64_t kind, int64_t stream, int64_t value, int64_t site) {
    return launch_log.add(kind, stream, value, site);
  });
  module.def("take_entries", [] { return launch_log.take(); });
  module.def("note_several_streams", [] { work_queue.several_streams = true; });
  module.def("watch_in_flight", [](InFlight::Ranges ranges) { in_flight.watch(ranges); });
  module.def("watch_host", &HostWatch::watch);

  // The runtime's `Selection` protocol.
  module.def("device", [] { return int{current.device}; });
  module.def("set_device", [](int device) { current.device = device; });
  module.def("stream_id", [](int device) { return current.streams.at(device); });
  module.def("set_stream_id", [](int device, int64_t id) { current.streams.at(device) = id; });
}

[[gnu::cold]] void bind_dry_run(py::module_& module) {
  module.def("make_dry", [] { process.dry = true; });
  module.def("observe_dry_run",
             [](py::object observer) { dry_run_observer = DryRunObserver(observer.release()); });
  module.def("create_if_exit_fails", &create_if_exit_fails);
  module.def("mark_skipped",
             [](const at::Tensor& tensor) { skipped.mark(tensor, Value::Skipped); });
  module.def("fill_stand_ins", [](const at::Tensor& tensor) { skipped.fill_stand_ins(tensor); });
  module.def("mark_chosen", [](const at::Tensor& tensor) {
    skipped.mark(tensor, is_large(tensor) ? Value::Chosen : Value::Derived);
  });
  module.def("largest_chosen", [] { return kLargestChosen; });
  module.def("is_skipped",
             [](const at::Tensor& tensor) { return skipped.of(tensor) == Value::Skipped; });
  module.def("is_large", &is_large);
  module.def("is_real", [](const at::Tensor& tensor) { return skipped.of(tensor) == Value::Real; });
}

}  // namespace gputwin

PYBIND11_MODULE(bridge, module) {
  gputwin::bind_setup(module);
  gputwin::bind_operators(module);
  gputwin::bind_memory(module);
  gputwin::bind_work(module);
  gputwin::bind_dry_run(module);
}
