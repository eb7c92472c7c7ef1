// CUDA generators, whose state is Philox's seed and offset. `ops/sampling` computes the numbers.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "runtime/submit.h"

namespace gputwin {

struct RandomState {
  uint64_t seed = c10::default_rng_seed_val;
  uint64_t offset = 0;
};

class Generator final : public c10::GeneratorImpl {
  std::shared_ptr<RandomState> state_;

 public:
  Generator(c10::DeviceIndex device, std::shared_ptr<RandomState> state)
      : GeneratorImpl(gpu(device), c10::DispatchKeySet(c10::DispatchKey::CUDA)),
        state_(std::move(state)) {}

  static c10::DeviceType device_type() { return at::kCUDA; }

  void set_current_seed(uint64_t seed) override {
    if (!work_queue.is_capturing()) *state_ = {seed, 0};
    TORCH_CHECK(
        seed == state_->seed,
        "CUDAGeneratorImpl::set_current_seed can be called during stream capture only if new "
        "seed is the same as the original seed.");
  }
  uint64_t current_seed() const override { return state_->seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return current_seed();
  }
  uint64_t get_offset() const override {
    refuse_in_capture("get_offset");
    return state_->offset;
  }
  void set_offset(uint64_t offset) override {
    refuse_in_capture("set_offset");
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state_->offset = offset;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({int64_t{sizeof(RandomState)}}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state_.get(), sizeof(RandomState));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    size_t size = bytes.numel();
    TORCH_CHECK(size == sizeof(RandomState) || size == sizeof(uint64_t), "RNG state is wrong size");
    RandomState state;
    std::memcpy(static_cast<void*>(&state), bytes.data(), size);
    TORCH_CHECK(state.offset % 4 == 0, "offset must be a multiple of 4");
    set_current_seed(state.seed);
    if (!work_queue.is_capturing()) set_offset(state.offset);
  }

  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(device().index(), state_);
  }
  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    auto* source = dynamic_cast<Generator*>(other.get());
    TORCH_CHECK(source, "Expected a CUDA Generator");
    state_ = source->state_;
  }

  // As `philox_cuda_state`: returns the state that the next kernel draws from, and moves on.
  RandomState advance(uint64_t increment) {
    std::lock_guard<std::mutex> lock(mutex_);
    return std::exchange(*state_, {state_->seed, state_->offset + (increment + 3) / 4 * 4});
  }

  const std::shared_ptr<RandomState>& state() const { return state_; }

 private:
  static void refuse_in_capture(const char* method) {
    TORCH_CHECK(
        !work_queue.is_capturing(), "Cannot call CUDAGeneratorImpl::", method,
        " during CUDA graph capture. If you need this call to be captured, please file an issue. "
        "Current cudaStreamCaptureStatus: cudaStreamCaptureStatusActive");
  }

  Generator* clone_impl() const override {
    refuse_in_capture("clone_impl");
    return new Generator(device().index(), std::make_shared<RandomState>(*state_));
  }
};

inline auto& default_generators = *new std::vector<at::Generator>;

// The default generators share their state with the runtime's, so that `gputwin.cuda` sees it too.
inline void connect_generators(const std::vector<uintptr_t>& states) {
  for (uintptr_t address : states) {
    std::shared_ptr<RandomState> state(reinterpret_cast<RandomState*>(address), [](auto*) {});
    default_generators.push_back(at::make_generator<Generator>(default_generators.size(), state));
  }
}

inline const at::Generator& default_generator(c10::DeviceIndex device) {
  return default_generators[checked_device(device)];
}

// While one of these exists, kernels run only to see what they do: they note no caveat, and
// their errors are not translated into CUDA's.
class TrialRun {
  bool outer_ = std::exchange(active, true);

 public:
  static inline thread_local bool active = false;
  ~TrialRun() { active = outer_; }
};

// What one call takes from a generator.
struct RandomDemand {
  const char* name;  // The operator's.
  c10::intrusive_ptr<Generator> generator;
  uint64_t increment;
};

// The random state of the kernel that this thread is running. The generator advances once, when
// the state is first asked for, so a call that its kernel refuses before that takes nothing.
class Draw {
  static inline thread_local Draw* innermost_ = nullptr;
  Draw* const outer_ = std::exchange(innermost_, this);
  const RandomDemand& demand_;
  std::optional<RandomState> state_;

 public:
  explicit Draw(const RandomDemand& demand) : demand_(demand) {}
  Draw(const Draw&) = delete;
  ~Draw() { innermost_ = outer_; }

  RandomState take() {
    if (!state_) state_ = demand_.generator->advance(demand_.increment);
    return *state_;
  }

  static RandomState current_state() {
    if (innermost_) return innermost_->take();
    TORCH_CHECK(TrialRun::active, "a kernel drew random numbers, but has no rule for that");
    return {};
  }

  static const char* current_name() { return innermost_->demand_.name; }
};

// A CPU generator for a kernel whose numbers are not CUDA's, determined by its random state.
inline at::Generator host_generator() {
  RandomState state = Draw::current_state();
  if (!TrialRun::active) backend.note_host_draw(Draw::current_name());
  uint64_t key = mix_bits(mix_bits(state.seed) + state.offset);

  // Seeding would keep 32 bits only, and a long run would then repeat a dropout mask.
  at::mt19937 engine(key);
  at::mt19937_data_pod words = engine.data();
  for (uint32_t& word : words.state_) word = mix_bits(key += 0x9e3779b97f4a7c15);
  engine.set_data(words);
  at::Generator result = at::make_generator<at::CPUGeneratorImpl>(key);
  result.get<at::CPUGeneratorImpl>()->set_engine(engine);
  return result;
}

}  // namespace gputwin
