// Dropout's mask, from the very numbers that ATen would draw, but many at a time.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/bernoulli_cpu_dispatch.h>

#include <span>

#include "kernels/cpu/twister_kernel.h"
#include "kernels/tuned/operators.h"

namespace lockstep::tuned {
namespace {

void draw_mask(const at::Tensor& mask, double p, const at::Generator& generator) {
  auto* source = at::check_generator<at::CPUGeneratorImpl>(generator);
  const std::scoped_lock lock(source->mutex_);
  at::mt19937 engine = source->engine();
  at::mt19937_data_pod state = engine.data();
  // ATen counts down from one more than the words that are left.
  constexpr int kTop = kernels::Twister::kWords + 1;
  kernels::Twister twister{state.state_, static_cast<size_t>(kTop - state.left_)};
  kernels::draw_bernoulli(twister, p, std::span(mask.data_ptr<float>(), mask.numel()));
  state.state_ = twister.words;
  state.next_ = twister.used;
  state.left_ = kTop - static_cast<int>(twister.used);
  engine.set_data(state);
  source->set_engine(engine);
}

// Some builds of PyTorch draw with MKL instead, and keep their own way.
bool draws_as_aten() {
  constexpr int64_t kDraws = 1000;
  const at::Tensor ours = at::empty({kDraws}, at::kFloat);
  at::Tensor theirs = at::empty_like(ours);
  draw_mask(ours, 0.3, at::detail::createCPUGenerator(1));
  return at::cpu::bernoulli_(theirs, 0.3, at::detail::createCPUGenerator(1)).equal(ours);
}

}  // namespace

std::optional<std::reference_wrapper<at::Tensor>> bernoulli(
    at::Tensor& mask, double p, const std::optional<at::Generator>& generator) {
  constexpr int64_t kLeastElements = 1024;  // Fewer do not repay copying the generator's state.
  static const bool kIsAlike = draws_as_aten();
  if (!kIsAlike || mask.numel() < kLeastElements || !mask.is_contiguous() || !(p >= 0 && p <= 1) ||
      !are_tunable({mask}))
    return {};
  const bool is_given = generator && generator->defined();
  draw_mask(mask, p, is_given ? *generator : at::detail::getDefaultCPUGenerator());
  return mask;
}

}  // namespace lockstep::tuned
