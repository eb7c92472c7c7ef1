// The operators for which no CPU kernel will do: allocating device memory, and copying. The views
// on which all others build are here too, since boxing their arguments costs as much as they do.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "work/copy.h"

namespace gputwin {

constexpr c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

template <class Make>
at::Tensor make_empty(std::optional<c10::Device> device, std::optional<bool> pinned, Make&& make) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  at::Context& context = at::globalContext();
  context.lazyInitDevice(at::kCUDA);
  DeviceScope on(device ? device->index() : -1);
  at::Tensor result = make();
  if (C10_UNLIKELY(context.deterministicAlgorithms() &&
                   context.deterministicFillUninitializedMemory()))
    at::native::fill_empty_deterministic_(result);
  return result;
}

inline at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout>, std::optional<c10::Device> device,
                        std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  return make_empty(device, pinned, [&] {
    NewTensor tensor(size, c10::dtype_or_default(dtype));
    return at::detail::empty_generic(size, &device_memory, kCudaKeys, c10::dtype_or_default(dtype),
                                     format);
  });
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                                std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                std::optional<c10::Device> device, std::optional<bool> pinned) {
  return make_empty(device, pinned, [&] {
    NewTensor tensor(size, c10::dtype_or_default(dtype));
    return at::detail::empty_strided_generic(size, stride, &device_memory, kCudaKeys,
                                             c10::dtype_or_default(dtype));
  });
}

// Forward-mode AD's tensor of zeros, which has no memory.
inline at::Tensor zero_tensor(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                              std::optional<at::Layout>, std::optional<c10::Device> device,
                              std::optional<bool>) {
  c10::DataPtr nowhere(nullptr, gpu(checked_device(device ? device->index() : -1)));
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage({}, 0, std::move(nowhere)), kCudaKeys.add(c10::DispatchKey::ZeroTensor),
      c10::scalarTypeToTypeMeta(c10::dtype_or_default(dtype)));
  result.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  return result;
}

inline at::Tensor& set_empty(at::Tensor& self) {
  DeviceScope on(self.device().index());
  return self.set_(c10::Storage({}, 0, &device_memory, /*resizable=*/true), 0, {0}, {});
}

inline void record_stream(at::Tensor& self, c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == at::kCUDA, "Expected a CUDA stream, but got ", stream);
  device_memory.recordStream(self.storage().data_ptr(), stream);
}

enum class Primitive {
  Empty,
  EmptyStrided,
  ZeroTensor,
  SetEmpty,
  Copy,
  RecordStream,
  AsStrided,
  View,
  ReshapeAlias
};

// The dispatcher checks the function's signature against the operator's schema.
inline void register_primitive(Primitive primitive, const char* name) {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, "gputwin", 0);
  switch (primitive) {
    case Primitive::Empty:
      return void(library.impl(name, TORCH_FN(empty)));
    case Primitive::EmptyStrided:
      return void(library.impl(name, TORCH_FN(empty_strided)));
    case Primitive::ZeroTensor:
      return void(library.impl(name, TORCH_FN(zero_tensor)));
    case Primitive::SetEmpty:
      return void(library.impl(name, TORCH_FN(set_empty)));
    case Primitive::Copy:
      return void(library.impl(name, TORCH_FN(copy)));
    case Primitive::RecordStream:
      return void(library.impl(name, TORCH_FN(record_stream)));
    case Primitive::AsStrided:
      return void(library.impl(name, TORCH_FN(at::native::as_strided_tensorimpl)));
    case Primitive::View:
      return void(library.impl(name, TORCH_FN(at::native::view)));
    case Primitive::ReshapeAlias:
      return void(library.impl(name, TORCH_FN(at::native::_reshape_alias)));
  }
}

}  // namespace gputwin
