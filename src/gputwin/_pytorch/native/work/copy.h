// Copies within a device, between two, and to and from the host.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/ops/copy_native.h>

#include "dispatch/shapes.h"
#include "dry_run/skipped.h"
#include "work/cast.h"
#include "work/row_copy.h"
#include "work/tape.h"

namespace gputwin {

class Copy {
  const at::Tensor &target_, &source_;
  const bool upload_ = !source_.is_cuda(), download_ = !target_.is_cuda();
  const bool peers_ = !upload_ && !download_ && target_.device() != source_.device();

 public:
  Copy(const at::Tensor& target, const at::Tensor& source) : target_(target), source_(source) {}

  void run(bool non_blocking) const {
    CallSite site("aten::copy_");
    const at::Tensor& host = upload_ ? source_ : target_;
    bool crosses = target_.device() != source_.device() && target_.numel();
    c10::SmallVector<c10::DataPtr, 2> staging;
    submit(label(), [&](Work& work) {
      bool capturing = work.mode == Mode::Capture;
      if (crosses && peers_) backend.begin_peer_copy(target_.device().index(), current.device);
      if (crosses && !peers_ && capturing) backend.require_pinned_for_capture(current.device, host);
      in_flight.await(source_);
      in_flight.await(target_);
      if (crosses) stage(staging, non_blocking);
      move_values(capturing, /*converts_on_device=*/non_blocking || !(upload_ || download_));
      if (!upload_) work.accesses.emplace_back(Region(source_), kRead);
      if (!download_) work.accesses.emplace_back(Region(target_), kWrite);
      if (C10_UNLIKELY(launch_log.takes_launches())) work.call = number_for_schedule();
    });
    if (crosses && peers_) {
      backend.end_peer_copy(target_.device().index(), current.device);
    } else if (crosses) {
      // A pageable copy is staged before cudaMemcpyAsync returns, so the host buffer can't race.
      bool direct = !needs_staging() || (non_blocking && staged_on_device(host));
      backend.end_host_copy(current.device, Region(host), download_, non_blocking, direct);
    }
  }

 private:
  const Label& label() const {
    static constexpr Label kUpload{"copy", "Memcpy HtoD"}, kDownload{"copy", "Memcpy DtoH"},
        kPeers{"copy", "Memcpy PtoP"}, kWithin{"copy", "Memcpy DtoD"};
    return upload_ ? kUpload : download_ ? kDownload : peers_ ? kPeers : kWithin;
  }

  int64_t number_for_schedule() const {
    static auto& numbers = *new CacheByShapes<int64_t>;
    auto ask = [&] {
      InCpuKernel scope;
      return backend.number_copy(target_, source_);
    };
    if (target_.device() != source_.device()) return ask();  // Shapes do not tell what is pinned.
    return *numbers.get(&numbers, false, {target_, source_}, ask);
  }

  // As `copy_requires_temporaries`: only dense tensors of one dtype and layout are copied directly.
  bool needs_staging() const {
    bool alike = target_.sizes() == source_.sizes() && target_.strides() == source_.strides();
    bool flat =
        (alike && target_.is_non_overlapping_and_dense()) ||
        (target_.is_contiguous() && source_.is_contiguous() && target_.numel() == source_.numel());
    return !(flat && target_.dtype() == source_.dtype());
  }

  bool staged_on_device(const at::Tensor& host) const {
    return host.is_contiguous() && host.numel() == target_.numel();
  }

  // Other tensors are converted on the host if the copy blocks, and on the device if it does not.
  void stage(c10::SmallVectorImpl<c10::DataPtr>& staging, bool non_blocking) const {
    if (!needs_staging()) return;
    if (peers_ && backend.can_access_peer(current.device, target_.device().index())) return;
    const at::Tensor& converted = (non_blocking ? !upload_ : upload_) || peers_ ? target_ : source_;
    size_t size = target_.numel() * converted.itemsize();
    auto allocate_for = [&](const at::Tensor& end) {
      if (!end.is_cuda() || (end.is_contiguous() && end.dtype() == converted.dtype() &&
                             end.numel() == target_.numel()))
        return;
      DeviceScope on(end.device().index());
      staging.push_back(device_memory.allocate(size));
    };
    allocate_for(target_);
    c10::DataPtr cast;  // `to` keeps the source's shape and order, so `contiguous` copies again.
    if (!upload_ && converted.dtype() != source_.dtype() &&
        (source_.numel() != target_.numel() || is_permuted(source_)))
      cast = device_memory.allocate(source_.numel() * converted.itemsize());
    allocate_for(source_);
  }

  static bool is_permuted(const at::Tensor& tensor) {
    int64_t outer = INT64_MAX;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim)
      if (int64_t stride = tensor.stride(dim); stride && tensor.size(dim) > 1)
        if (std::exchange(outer, stride) < stride) return true;
    return false;
  }

  bool copy_rows() const {
    if (upload_ || download_ || !CpuAliases::is_dense(target_) || !CpuAliases::is_dense(source_) ||
        target_.sizes() != source_.sizes())
      return false;
    RowCopy rows(target_, source_);
    return rows.applies() && (rows.run(), true);
  }

  void move_values(bool capturing, bool converts_on_device) const {
    if (C10_UNLIKELY(process.dry) && (is_large(target_) || is_worth_skipping(source_))) {
      at::infer_size_dimvector(target_.sizes(), source_.sizes());
      if (capturing) Tape::append(nullptr);
      if (download_) dry_run_observer.note_download();
      return skipped.mark(target_, Value::Skipped);
    }
    if (C10_UNLIKELY(process.dry)) {
      bool real = skipped.fill_stand_ins(source_);
      skipped.mark(target_, real ? Value::Real : Value::Derived);
      if (!real && download_) dry_run_observer.note_download();
    }
    if (!capturing && copy_rows()) return;
    CpuAliases aliases;
    at::Tensor target = aliases.alias_as_cpu(target_, true),
               values = aliases.alias_as_cpu(source_, false);
    InCpuKernel scope;
    auto move = [saturates = converts_on_device && is_cast_to_integer(target, values)](
                    at::Tensor& to, const at::Tensor& from) {
      saturates ? cast_to_integer(to, from) : void(at::native::copy_(to, from, false));
    };
    if (!capturing) return move(target, values);
    values.expand_as(target);
    Tape::append([=](Stack&) mutable { move(target, values); });
  }
};

inline at::Tensor& copy(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  if (self.is_same(source) || self._is_zerotensor() || source._is_zerotensor())
    return at::native::copy_(self, source, non_blocking);
  DeviceScope on((source.is_cuda() ? source : self).device().index());
  Copy(self, source).run(non_blocking);
  return self;
}

}  // namespace gputwin
