// `submit`, through which all of the bridge's device work passes, and the queue behind it.
//
// The runtime's `Monitor.submit` gets a record of each piece of work, but calling Python every time
// would be slow. While one stream is ordered after the work of all others, nothing that it does can
// race, so its records are batched here until another stream works. Of repeated accesses to the
// same bytes, a batch keeps only the last.
#pragma once

#include <chrono>

#include "python/call_site.h"
#include "runtime/devices.h"
#include "runtime/launch_log.h"

namespace gputwin {

// What a piece of work is called. A label is never destroyed, since the queue points to it.
struct Label {
  const char* kind;  // As in the runtime's `Work`.
  const char* name;
};

enum class Mode {
  Run,
  DryRun,   // Large results are allocated, but not computed.
  Capture,  // Results are allocated, and the work is added to a graph.
};

enum Use { kRead, kWrite };
using Accesses = c10::SmallVector<std::pair<Region, Use>, 4>;

// One kernel, copy or collective on the current stream.
struct Work {
  const Label& label;
  const Mode mode;
  const int64_t start;  // On the host's clock, or 0 if the work is not traced.
  Accesses accesses = {};
  int64_t call = 0;  // Its number in the runtime's `Schedule`, if time is predicted.
};

inline int64_t current_stream_key() {
  return current.streams[current.device] * kMaxDevices + current.device;
}

inline int64_t now_ns() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

class WorkQueue {
  struct Launch {
    int64_t serial, stream, site;
    const Label* label;
  };
  struct Access {
    Launch launch;
    Use use;
    Region region;
  };
  struct Timing {
    Launch launch;
    int64_t start, end;
  };
  static constexpr size_t kMostAccesses = 1 << 16;
  static constexpr Label kFree{"free", ""};

  std::mutex mutex_;
  ska::flat_hash_map<uint64_t, Access> accesses_;
  std::vector<Timing> timings_;
  std::vector<int64_t> capturing_streams_;
  ska::flat_hash_set<uintptr_t> shared_blocks_;  // Other processes must see their accesses at once.
  int64_t serial_ = 0, batched_stream_ = -1;
  std::atomic<bool> any_capture_;

  void put(const Launch& launch, const Region& region, Use use) {
    uint64_t key =
        mix_bits(region.address * 4 + use) + mix_bits(region.run) * (2 * launch.stream + 1);
    for (int dim = 0; dim < region.dims; ++dim)
      key = mix_bits(key + region.steps[dim].first) + region.steps[dim].second;
    accesses_.insert_or_assign(key, Access{launch, use, region});
    if (C10_UNLIKELY(accesses_.size() > kMostAccesses)) forget_older_half();
  }

  bool touches_shared_block(const Work& work) const {
    return C10_UNLIKELY(!shared_blocks_.empty()) &&
           std::ranges::any_of(work.accesses, [&](const auto& access) {
             return shared_blocks_.count(access.first.base);
           });
  }

  // A GPU's queue holds about a thousand launches, so work this old has ended there too.
  void forget_older_half() {
    std::vector<int64_t> serials;
    for (const auto& [key, access] : accesses_) serials.push_back(access.launch.serial);
    std::nth_element(serials.begin(), serials.begin() + kMostAccesses / 2, serials.end());
    int64_t median = serials[kMostAccesses / 2];
    for (auto entry = accesses_.begin(); entry != accesses_.end();)
      entry = entry->second.launch.serial <= median ? accesses_.erase(entry) : std::next(entry);
  }

 public:
  std::atomic<bool> tracing, several_streams;

  bool is_capturing() {
    if (C10_LIKELY(!any_capture_.load(std::memory_order_relaxed))) return false;
    std::lock_guard<std::mutex> lock(mutex_);
    return std::ranges::count(capturing_streams_, current_stream_key());
  }

  Mode mode() { return is_capturing() ? Mode::Capture : process.dry ? Mode::DryRun : Mode::Run; }

  // Whether work is neither captured, skipped nor traced.
  bool only_computes() { return mode() == Mode::Run && !tracing; }

  void push(const Work& work) {
    int64_t end = work.start ? now_ns() : 0;
    Launch launch{0, current_stream_key(), CallSite::number(), &work.label};
    {
      std::lock_guard<std::mutex> lock(mutex_);
      launch.serial = ++serial_;
      for (const auto& [region, use] : work.accesses)
        if (region.run) put(launch, region, use);
      if (C10_UNLIKELY(work.start))
        timings_.push_back({launch, work.start, end});
      else if (launch.stream == batched_stream_ && !touches_shared_block(work))
        return;
    }
    backend.flush_work();
  }

  // The checks must see a free in its place among the accesses.
  void push_free(void* block) {
    int64_t site = several_streams ? CallSite::number_if_safe() : 0;
    std::lock_guard<std::mutex> lock(mutex_);
    put({++serial_, 0, site, &kFree}, Region(block, 0), kWrite);
  }

  // The rest is the runtime's `Probe` protocol.

  py::list take() {
    std::vector<Access> accesses;
    std::vector<Timing> timings;
    {
      std::lock_guard<std::mutex> lock(mutex_);
      for (const auto& [key, access] : accesses_) accesses.push_back(access);
      if (accesses_.bucket_count() > 64)
        accesses_ = {};
      else
        accesses_.clear();
      timings.swap(timings_);
    }
    std::sort(accesses.begin(), accesses.end(),
              [](const Access& a, const Access& b) { return a.launch.serial < b.launch.serial; });
    py::list records;
    auto access = accesses.begin();
    auto timing = timings.begin();
    while (access != accesses.end() || timing != timings.end()) {
      bool timed = timing != timings.end() &&
                   (access == accesses.end() || timing->launch.serial <= access->launch.serial);
      auto [launch, start, end] = timed ? *timing++ : Timing{access->launch, 0, 0};
      py::list reads, writes;
      for (; access != accesses.end() && access->launch.serial == launch.serial; ++access)
        (access->use == kWrite ? writes : reads).append(access->region.to_python());
      records.append(py::make_tuple(launch.label->kind, launch.label->name, launch.stream, reads,
                                    writes, launch.serial, launch.site, start, end));
    }
    return records;
  }

  int64_t advance(int64_t launches) {
    std::lock_guard<std::mutex> lock(mutex_);
    return serial_ += launches;
  }

  void set_batched_stream(int64_t stream) {
    std::lock_guard<std::mutex> lock(mutex_);
    batched_stream_ = stream;
  }

  void set_shared(uintptr_t block, bool shared) {
    std::lock_guard<std::mutex> lock(mutex_);
    shared ? void(shared_blocks_.insert(block)) : void(shared_blocks_.erase(block));
  }

  void set_capturing(std::vector<int64_t> streams) {
    std::lock_guard<std::mutex> lock(mutex_);
    capturing_streams_ = std::move(streams);
    any_capture_ = !capturing_streams_.empty();
  }
};

inline WorkQueue& work_queue = *new WorkQueue;

// A tensor from `at::empty` is said to come from the operator that first writes it.
inline void name_new_tensors(const Work& work) {
  const char* name = CallSite::operator_name() ? CallSite::operator_name() : work.label.name;
  if (!*work.label.name) return;  // This is a temporary, and its kernel is still to come.
  attribution.name_operators(name, [&](uintptr_t block) {
    return std::ranges::any_of(work.accesses, [&](const auto& access) {
      return access.second == kWrite && access.first.base == block;
    });
  });
}

inline void schedule_call(int64_t call) {
  if (C10_UNLIKELY(call)) launch_log.add_launch(current_stream_key(), call, CallSite::number());
}

// Puts one piece of work on the current stream. `perform` gets its record: it does what the
// record's mode asks, and lists the memory that the work reads and writes.
template <class Perform>
void submit(const Label& label, Perform&& perform) {
  Mode mode = work_queue.mode();
  bool traced = work_queue.tracing.load(std::memory_order_relaxed) && mode != Mode::Capture;
  Work work{label, mode, traced ? now_ns() : 0};
  perform(work);
  if (C10_UNLIKELY(Attribution::awaits_kernel())) name_new_tensors(work);
  schedule_call(work.call);
  work_queue.push(work);
}

}  // namespace gputwin
