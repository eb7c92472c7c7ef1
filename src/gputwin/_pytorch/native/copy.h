// Copies within a device, between two, and to and from the host.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/ops/copy_native.h>

#include "skipped.h"
#include "tape.h"

namespace gputwin {

class Copy {
  const at::Tensor &target_, &source_;
  const bool upload_ = !source_.is_cuda(), download_ = !target_.is_cuda();
  const bool capturing_ = access_log.is_capturing();

 public:
  Copy(const at::Tensor& target, const at::Tensor& source) : target_(target), source_(source) {}

  void run(bool non_blocking) const {
    Site site;
    Span span;
    const at::Tensor& host = upload_ ? source_ : target_;
    bool crosses = target_.device() != source_.device() && target_.numel();
    bool peers = crosses && !upload_ && !download_;
    if (capturing_ && crosses && !peers)
      ask("require_pinned_for_capture", int{current.device}, host);
    if (peers) ask("begin_peer_copy", int{target_.device().index()}, int{current.device});
    c10::SmallVector<c10::DataPtr, 2> staging;
    if (crosses) stage(staging, non_blocking);
    move_values();
    Uses uses;
    if (!upload_) uses.emplace_back(Region(source_), kRead);
    if (!download_) uses.emplace_back(Region(target_), kWrite);
    access_log.add(uses);
    if (!capturing_)
      span.end("copy", upload_     ? "Memcpy HtoD"
                       : download_ ? "Memcpy DtoH"
                       : peers     ? "Memcpy PtoP"
                                   : "Memcpy DtoD");
    if (peers) {
      ask("end_peer_copy", int{target_.device().index()}, int{current.device});
    } else if (crosses) {
      // Pageable memory in between takes the host's part out of the stream's hands.
      bool direct = !needs_staging() || (non_blocking && staged_on_device(host));
      in_python([&] {
        interpreter.backend.attr("end_host_copy")(int{current.device}, Region(host).to_python(),
                                                  download_, non_blocking, direct);
      });
    }
  }

 private:
  // Only dense tensors of one type and layout cross the bus as they are.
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

  // The rest are converted on the host if the copy blocks, and on the device if it does not.
  void stage(c10::SmallVectorImpl<c10::DataPtr>& staging, bool non_blocking) const {
    bool peers = !upload_ && !download_;
    if (!needs_staging()) return;
    if (peers && ask<bool>("can_access_peer", int{current.device}, int{target_.device().index()}))
      return;
    const at::Tensor& converted = (non_blocking ? !upload_ : upload_) || peers ? target_ : source_;
    size_t size = target_.numel() * converted.itemsize();
    auto take = [&](const at::Tensor& end) {
      if (!end.is_cuda() || (end.is_contiguous() && end.dtype() == converted.dtype() &&
                             end.numel() == target_.numel()))
        return;
      DeviceScope on(end.device().index());
      staging.push_back(device_memory.allocate(size));
    };
    take(target_);
    take(source_);
  }

  void move_values() const {
    if (C10_UNLIKELY(dry) && (is_large(target_) || is_worth_skipping(source_))) {
      at::infer_size_dimvector(target_.sizes(), source_.sizes());
      if (capturing_) Tape::append(nullptr);
      if (download_) dry_run_observer.note_download();
      return skipped.mark(target_, Value::Skipped);
    }
    if (C10_UNLIKELY(dry)) {
      bool real = skipped.settle(source_);
      skipped.mark(target_, real ? Value::Real : Value::Derived);
      if (!real && download_) dry_run_observer.note_download();
    }
    HostView view;
    at::Tensor target = view.lend(target_, true), values = view.lend(source_, false);
    OnHost scope;
    if (!capturing_) return void(at::native::copy_(target, values, false));
    values.expand_as(target);
    Tape::append([target, values](Stack&) mutable { at::native::copy_(target, values, false); });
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
