// What kernels read and write, on its way to the runtime's checks.
//
// A stream that comes after all other streams' work is quiet: nothing that it does can race with
// what went before. Its accesses wait here, the latest of each kind, until another stream works.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <chrono>

#include "devices.h"
#include "sites.h"

namespace gputwin {

// Runs of bytes, repeated along some dimensions. Of a tensor with more, this is a part.
struct Region {
  static constexpr int kMostDims = 4;
  uintptr_t base, address;  // `base` is its storage's.
  int64_t run;
  int dims = 0;
  std::array<std::pair<int64_t, int64_t>, kMostDims> steps;  // A stride in bytes, and a count.

  Region(const void* block, int64_t size)
      : base(reinterpret_cast<uintptr_t>(block)), address(base), run(size) {}

  explicit Region(const at::TensorBase& tensor)
      : Region(tensor.storage().data(), tensor.itemsize()) {
    address += tensor.storage_offset() * run;
    if (!tensor.numel() || tensor.is_non_overlapping_and_dense()) {
      run *= tensor.numel();
    } else {
      repeat(tensor.sizes(), tensor.strides());
    }
  }

  // A view with the tensor's strides.
  Region(const at::TensorBase& tensor, c10::IntArrayRef sizes, int64_t offset)
      : Region(tensor.storage().data(), tensor.numel() ? tensor.itemsize() : 0) {
    address += offset * run;
    repeat(sizes, tensor.strides());
  }

  void repeat(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
    c10::SmallVector<std::pair<int64_t, int64_t>, 8> sorted;
    for (size_t dim = 0; dim < sizes.size(); ++dim)
      if (sizes[dim] > 1 && strides[dim]) sorted.emplace_back(strides[dim] * run, sizes[dim]);
    std::sort(sorted.begin(), sorted.end());
    for (auto [stride, count] : sorted) {
      if (!dims && stride <= run) {
        run += stride * (count - 1);
      } else if (dims && stride == steps[dims - 1].first * steps[dims - 1].second) {
        steps[dims - 1].second *= count;
      } else if (dims < kMostDims) {
        steps[dims++] = {stride, count};
      }
    }
  }

  uintptr_t end() const {
    uintptr_t last = address + run;
    for (int dim = 0; dim < dims; ++dim) last += steps[dim].first * (steps[dim].second - 1);
    return last;
  }

  py::tuple to_python() const {
    py::list repeats;
    for (int dim = 0; dim < dims; ++dim)
      repeats.append(py::make_tuple(steps[dim].first, steps[dim].second));
    return py::make_tuple(base, address, run, repeats);
  }
};

enum Use { kRead, kWrite, kFree };
using Uses = c10::SmallVector<std::pair<Region, Use>, 4>;

inline int64_t current_stream_key() {
  return current.streams[current.device] * kMaxDevices + current.device;
}

class AccessLog {
  struct Entry {
    int64_t serial, stream, site;
    Use use;
    Region region;
  };
  static constexpr size_t kMostEntries = 1 << 16;
  std::mutex mutex_;
  ska::flat_hash_map<uint64_t, Entry> entries_;
  std::vector<int64_t> capturing_;
  int64_t serial_ = 0, quiet_ = -1;

  void put(int64_t stream, int64_t site, const Region& region, Use use) {
    uint64_t key = scramble(region.address * 4 + use) + scramble(region.run) * (2 * stream + 1);
    for (int dim = 0; dim < region.dims; ++dim)
      key = scramble(key + region.steps[dim].first) + region.steps[dim].second;
    entries_.insert_or_assign(key, Entry{serial_, stream, site, use, region});
    if (C10_UNLIKELY(entries_.size() > kMostEntries)) forget_older_half();
  }

  // A GPU's queue holds about a thousand launches, so work this old has ended there too.
  void forget_older_half() {
    std::vector<int64_t> serials;
    for (const auto& [key, entry] : entries_) serials.push_back(entry.serial);
    std::nth_element(serials.begin(), serials.begin() + kMostEntries / 2, serials.end());
    for (auto entry = entries_.begin(); entry != entries_.end();)
      entry = entry->second.serial <= serials[kMostEntries / 2] ? entries_.erase(entry)
                                                                : std::next(entry);
  }

 public:
  std::atomic<bool> any_capture, tracing, frees_have_sites;

  // One launch on the current stream.
  void add(const Uses& uses) {
    int64_t stream = current_stream_key(), site = Site::number();
    {
      std::lock_guard<std::mutex> lock(mutex_);
      ++serial_;
      for (const auto& [region, use] : uses)
        if (region.run) put(stream, site, region, use);
      if (stream == quiet_) return;
    }
    ask("check_accesses");
  }

  void add_free(void* block) {
    int64_t site = frees_have_sites ? Site::number_if_safe() : 0;
    std::lock_guard<std::mutex> lock(mutex_);
    ++serial_;
    put(0, site, Region(block, 0), kFree);
  }

  bool is_capturing() {
    if (C10_LIKELY(!any_capture.load(std::memory_order_relaxed))) return false;
    std::lock_guard<std::mutex> lock(mutex_);
    return std::count(capturing_.begin(), capturing_.end(), current_stream_key());
  }

  // The runtime's `Probe` protocol.

  py::list take() {
    std::vector<Entry> taken;
    {
      std::lock_guard<std::mutex> lock(mutex_);
      for (const auto& [key, entry] : entries_) taken.push_back(entry);
      if (entries_.bucket_count() > 64)
        entries_ = {};
      else
        entries_.clear();
    }
    std::sort(taken.begin(), taken.end(), [](auto& a, auto& b) { return a.serial < b.serial; });
    py::list rows;
    for (const Entry& e : taken)
      rows.append(py::make_tuple(e.serial, e.stream, e.site, int{e.use}, e.region.to_python()));
    return rows;
  }

  int64_t advance(int64_t launches) {
    std::lock_guard<std::mutex> lock(mutex_);
    return serial_ += launches;
  }

  void set_quiet(int64_t stream) {
    std::lock_guard<std::mutex> lock(mutex_);
    quiet_ = stream;
  }

  void set_capturing(std::vector<int64_t> streams) {
    std::lock_guard<std::mutex> lock(mutex_);
    capturing_ = std::move(streams);
    any_capture = !capturing_.empty();
  }
};

inline AccessLog& access_log = *new AccessLog;

// Puts a kernel on the timeline, if there is one.
class Span {
  int64_t start_ = access_log.tracing.load(std::memory_order_relaxed) ? now() : 0;

  static int64_t now() {
    return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
  }

 public:
  void end(const char* kind, std::string_view name) const {
    if (start_)
      ask("trace", kind, name, int{current.device}, current.streams[current.device], start_, now());
  }
};

}  // namespace gputwin
