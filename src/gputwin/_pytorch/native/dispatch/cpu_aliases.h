// Giving a CPU kernel aliases of CUDA tensors, and moving its results to the device.
#pragma once

#include <ATen/record_function.h>
#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include "dispatch/tensor_values.h"
#include "runtime/memory.h"

namespace gputwin {

// Inside a kernel's body, nothing is differentiated, autocast or traced.
class InCpuKernel {
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
  bool outer_ = std::exchange(active, true);
  std::optional<at::DisableRecordFunctionGuard> hidden_;

 public:
  static inline thread_local bool active = false;
  static inline std::atomic<bool> is_hidden;  // From `torch.profiler`.

  InCpuKernel() {
    if (C10_UNLIKELY(is_hidden.load(std::memory_order_relaxed))) hidden_.emplace();
  }
  ~InCpuKernel() { active = outer_; }
};

// Pairs of a device object and its CPU alias, found by either. Most operators have only a few.
template <class Entry>
class AliasTable {
  static constexpr size_t kFew = 8;
  c10::SmallVector<std::array<const void*, 2>, kFew> keys_;
  std::optional<ska::flat_hash_map<const void*, size_t>> index_;

 public:
  c10::SmallVector<Entry, kFew> entries;

  Entry* find(const void* key) {
    for (size_t i = 0; i < keys_.size(); ++i)
      if (keys_[i][0] == key || keys_[i][1] == key) return &entries[i];
    if (!index_) return nullptr;
    auto found = index_->find(key);
    return found == index_->end() ? nullptr : &entries[found->second];
  }

  Entry& add(const void* device, const void* host, Entry entry) {
    if (keys_.size() < kFew) {
      keys_.push_back({device, host});
    } else {
      if (!index_) index_.emplace();
      (*index_)[device] = (*index_)[host] = entries.size();
    }
    return entries.emplace_back(std::move(entry));
  }
};

// A large copy is shared among PyTorch's threads, which then each have their part in their cache.
inline void copy_bytes(void* target, const void* source, size_t size) {
  if (C10_LIKELY(size < 1 << 18)) return void(std::memcpy(target, source, size));
  auto bytes = [&](const void* data) {
    return at::for_blob(const_cast<void*>(data), {int64_t(size)}).options(at::kByte).make_tensor();
  };
  InCpuKernel scope;
  at::Tensor to = bytes(target);
  at::native::copy_(to, bytes(source), false);
}

class CpuAliases {
 public:
  size_t most_bytes_copied = SIZE_MAX;  // Of each result that is moved to the device.

  // `home` is the device that results are moved to.
  CpuAliases(c10::DispatchKey home = c10::DispatchKey::CUDA) : home_(home) {}

  // A CPU tensor over the same bytes. Arguments that overlap do so on the host too.
  at::Tensor alias_as_cpu(const at::Tensor& tensor, bool written) {
    if (Alias* known = tensors_.find(tensor.unsafeGetTensorImpl())) {
      if (written && tensor.is_cuda()) {
        known->written = true;
        if (is_dense(tensor)) alias_storage(tensor.storage(), true);
      }
      return known->host;
    }
    bool on_device = tensor.is_cuda();
    at::Tensor host = !on_device         ? tensor
                      : is_dense(tensor) ? alias_dense(tensor, written)
                                         : rebuild(tensor, at::kCPU, [&](const at::Tensor& part) {
                                             return alias_as_cpu(part, written);
                                           });
    tensors_.add(tensor.unsafeGetTensorImpl(), host.unsafeGetTensorImpl(),
                 {tensor, host, written && on_device});
    return host;
  }

  // Gives the device's tensors the sizes, storages and members that the kernel gave their aliases.
  void write_back() {
    for (StorageAlias& storage : storages_.entries) {
      if (storage.host.data() == storage.data) continue;
      size_t size = storage.host.nbytes();
      std::optional<NewTensor> resized;
      for (const Alias& alias : tensors_.entries)
        if (alias.written && is_dense(alias.host) && storage.host.is_alias_of(alias.host.storage()))
          resized.emplace(alias.host);
      resize_storage(storage.device.unsafeGetStorageImpl(), size);
      if (size) std::memcpy(storage.device.mutable_data(), storage.host.data(), size);
    }
    for (Alias& alias : tensors_.entries)
      if (alias.written && is_dense(alias.device)) update_dense(alias);
    for (size_t i = 0; i < tensors_.entries.size(); ++i) {
      if (!tensors_.entries[i].written || is_dense(tensors_.entries[i].device)) continue;
      Alias alias = tensors_.entries[i];
      DeviceScope on(alias.device.device().index());
      set_members(alias.device, alias.host,
                  [&](const at::Tensor& part) { return new_on_device(part); });
    }
  }

  // Treats a meta tensor as the alias of a tensor on the device.
  void pair(const at::Tensor& tensor, const at::Tensor& meta, bool written) {
    tensors_.add(nullptr, meta.unsafeGetTensorImpl(), {tensor, meta, written});
  }

  // Gives the written tensors the shapes that the kernel gave their meta tensors.
  void resize_paired() {
    for (const Alias& alias : tensors_.entries) {
      if (!alias.written || alias.device.sizes() == alias.host.sizes()) continue;
      alias.device.resize_(alias.host.sizes());
      alias.device.unsafeGetTensorImpl()->set_sizes_and_strides(alias.host.sizes(),
                                                                alias.host.strides());
    }
  }

  // Visits each dense tensor on the device that has an alias or is a result, and tells whether it
  // was written.
  template <class Visit>
  void for_each_access(Visit&& visit) const {
    for (const Alias& alias : tensors_.entries)
      if (alias.device.key_set().has(home_) && is_dense(alias.device))
        visit(alias.device, alias.written);
    for (const at::Tensor& tensor : results_) visit(tensor, true);
  }

  // The device's tensor for a result: the argument that it is, a view of one, or a copy.
  at::Tensor to_device(const at::Tensor& host) {
    if (Alias* known = tensors_.find(host.unsafeGetTensorImpl())) return known->device;
    return new_on_device(host);
  }

  // For a kernel that only reads dense tensors, and so needs none of the bookkeeping.
  static at::Tensor alias_for_reading(const at::Tensor& tensor) {
    c10::DataPtr data(const_cast<void*>(tensor.storage().data()), at::kCPU);
    c10::Storage host({}, tensor.storage().nbytes(), std::move(data));
    return dense_like(tensor, std::move(host), c10::DispatchKey::CPU);
  }

  static at::Tensor copy_to_device(const at::Tensor& host) {
    NewTensor tensor(host);
    return dense_like(host, copy_of(host.storage(), &device_memory), c10::DispatchKey::CUDA);
  }

  static bool is_dense(const at::Tensor& tensor) {
    static constexpr c10::DispatchKeySet others{
        c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr, c10::DispatchKey::NestedTensor};
    return !(tensor.key_set().raw_repr() & others.raw_repr());
  }

 private:
  struct StorageAlias {
    c10::Storage device, host;
    const void* data;
  };
  struct Alias {
    at::Tensor device, host;
    bool written;
  };
  c10::DispatchKey home_;
  AliasTable<StorageAlias> storages_;
  AliasTable<Alias> tensors_;
  c10::SmallVector<at::Tensor, 3> results_;

  static at::Tensor dense_like(const at::Tensor& source, c10::Storage storage,
                               c10::DispatchKey key) {
    auto impl = c10::make_intrusive<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key),
                                                     source.dtype());
    impl->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
    if (source.is_conj()) impl->_set_conj(true);
    if (source.is_neg()) impl->_set_neg(true);
    return at::Tensor(std::move(impl));
  }

  const c10::Storage& alias_storage(const c10::Storage& device, bool written) {
    // Asking for mutable data ends a lazy clone's sharing, which moves the bytes.
    void* data = written ? device.mutable_data() : const_cast<void*>(device.data());
    c10::StorageImpl* impl = device.unsafeGetStorageImpl();
    if (StorageAlias* known = storages_.find(impl)) {
      if (std::exchange(known->data, data) != data)
        known->host.set_data_ptr_noswap(c10::DataPtr(data, at::kCPU));
      return known->host;
    }
    c10::Storage host({}, device.nbytes(), c10::DataPtr(data, at::kCPU), c10::GetCPUAllocator(),
                      device.resizable());
    return storages_.add(impl, host.unsafeGetStorageImpl(), {device, host, data}).host;
  }

  at::Tensor alias_dense(const at::Tensor& tensor, bool written) {
    const c10::Storage& storage = alias_storage(tensor.storage(), written);
    // A storage that was resized to 0, as FSDP does, would make a CPU kernel crash.
    if (C10_UNLIKELY(!storage.data() && tensor.numel())) backend.fail_on_null_pointer();
    return dense_like(tensor, storage, c10::DispatchKey::CPU);
  }

  static c10::Storage copy_of(const c10::Storage& host, c10::Allocator* memory,
                              size_t most_bytes = SIZE_MAX) {
    c10::Storage copy({}, host.nbytes(), memory, /*resizable=*/true);
    if (host.device().is_cpu() && host.data())
      copy_bytes(copy.mutable_data(), host.data(), std::min(host.nbytes(), most_bytes));
    return copy;
  }

  c10::Storage storage_to_device(const c10::Storage& host) {
    if (StorageAlias* known = storages_.find(host.unsafeGetStorageImpl())) return known->device;
    c10::Allocator* memory =
        home_ == c10::DispatchKey::CUDA ? &device_memory : c10::GetCPUAllocator();
    c10::Storage device = copy_of(host, memory, most_bytes_copied);
    const void* data = host.device().is_cpu() ? host.data() : nullptr;
    storages_.add(device.unsafeGetStorageImpl(), host.unsafeGetStorageImpl(), {device, host, data});
    return device;
  }

  at::Tensor new_on_device(const at::Tensor& host) {
    TORCH_CHECK_NOT_IMPLEMENTED(!host.is_quantized(),
                                "gputwin does not support quantized tensors on its virtual GPUs");
    if (is_dense(host)) {
      NewTensor tensor(host);
      return results_.emplace_back(dense_like(host, storage_to_device(host.storage()), home_));
    }
    return rebuild(host, gpu(current.device),
                   [&](const at::Tensor& part) { return new_on_device(part); });
  }

  void update_dense(const Alias& alias) {
    c10::TensorImpl *device = alias.device.unsafeGetTensorImpl(),
                    *host = alias.host.unsafeGetTensorImpl();
    StorageAlias* storage = storages_.find(host->storage().unsafeGetStorageImpl());
    if (!storage || !storage->device.is_alias_of(device->storage()))
      device->set_storage_keep_dtype(storage_to_device(host->storage()));
    if (device->sizes() != host->sizes() || device->strides() != host->strides() ||
        device->storage_offset() != host->storage_offset())
      device->set_sizes_and_strides(host->sizes(), host->strides(), host->storage_offset());
    if (device->is_conj() != host->is_conj()) device->_set_conj(host->is_conj());
    if (device->is_neg() != host->is_neg()) device->_set_neg(host->is_neg());
  }

  // A sparse or nested tensor like `source` on another device, made of its mapped members.
  static at::Tensor rebuild(const at::Tensor& source, c10::Device device,
                            c10::function_ref<at::Tensor(const at::Tensor&)> map) {
    if (source.is_nested()) {
      auto* nested = at::native::get_nested_tensor_impl(source);
      return at::detail::make_tensor<at::native::NestedTensorImpl>(
          map(nested->get_unsafe_storage_as_tensor()), nested->get_nested_sizes(),
          nested->get_nested_strides(), nested->get_storage_offsets());
    }
    c10::DispatchKeySet keys(
        c10::computeDispatchKey(source.scalar_type(), source.layout(), device));
    at::Tensor result = source.is_sparse()
                            ? at::detail::make_tensor<at::SparseTensorImpl>(keys, source.dtype())
                            : at::detail::make_tensor<at::SparseCsrTensorImpl>(
                                  keys, device, source.layout(), source.dtype());
    set_members(result, source, map);
    return result;
  }

  static void set_members(const at::Tensor& target, const at::Tensor& source,
                          c10::function_ref<at::Tensor(const at::Tensor&)> map) {
    if (source.is_nested()) return;  // Kernels change a nested tensor's values only.
    InCpuKernel below_autograd;
    if (source.is_sparse()) {
      auto* from = static_cast<at::SparseTensorImpl*>(source.unsafeGetTensorImpl());
      auto* to = static_cast<at::SparseTensorImpl*>(target.unsafeGetTensorImpl());
      at::Tensor indices = map(from->indices()), values = map(from->values());
      // A detached tensor forbids changes of metadata, even those that change nothing.
      bool allowed = to->allow_tensor_metadata_change();
      to->set_allow_tensor_metadata_change(true);
      to->raw_resize_(from->sparse_dim(), from->dense_dim(), from->sizes());
      to->set_indices_and_values_unsafe(indices, values);
      to->set_coalesced(from->coalesced());
      to->set_allow_tensor_metadata_change(allowed);
    } else {
      auto* from = static_cast<at::SparseCsrTensorImpl*>(source.unsafeGetTensorImpl());
      at::Tensor compressed = map(from->compressed_indices()), plain = map(from->plain_indices());
      static_cast<at::SparseCsrTensorImpl*>(target.unsafeGetTensorImpl())
          ->set_member_tensors(compressed, plain, map(from->values()), from->sizes());
    }
  }
};

}  // namespace gputwin
