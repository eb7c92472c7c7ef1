// CUDA generators. The state is CUDA's, a seed and an offset; the numbers come from the CPU's
// engine.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "work/submit.h"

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

  // Returns the state that the next kernel draws from, and moves on.
  RandomState advance() {
    std::lock_guard<std::mutex> lock(mutex_);
    return std::exchange(*state_, {state_->seed, state_->offset + 4});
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

// While a graph replays a kernel, the generator that the kernel had when it was captured.
inline thread_local const at::Generator* replayed_generator = nullptr;

// While one of these exists, kernels run only to see what they do: they advance no generator, and
// their errors are not translated into CUDA's.
class TrialRun {
  bool outer_ = std::exchange(active, true);

 public:
  static inline thread_local bool active = false;
  ~TrialRun() { active = outer_; }
};

inline Generator* chosen_generator(const std::optional<at::Generator>& given) {
  return at::get_generator_or_default<Generator>(
      given, replayed_generator ? *replayed_generator : default_generator(-1));
}

// A CPU generator for one kernel, determined by the CUDA generator's state, which it advances.
inline at::Generator host_generator(const std::optional<at::Generator>& given) {
  static std::atomic<bool> noted;
  if (!noted.exchange(true))
    backend.note_caveat(
        "Random numbers follow the seed, but are not the ones that a real GPU draws");
  RandomState state = TrialRun::active ? RandomState{} : chosen_generator(given)->advance();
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
