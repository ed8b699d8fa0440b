// Dropout's mask, from the very numbers that ATen would draw, but with no call or branch for each.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/bernoulli_cpu_dispatch.h>

#include <cmath>
#include <span>

#include "kernels/tuned/operators.h"

namespace lockstep::tuned {
namespace {

void draw_mask(const at::Tensor& mask, double p, const at::Generator& generator) {
  auto* source = at::check_generator<at::CPUGeneratorImpl>(generator);
  const std::scoped_lock lock(source->mutex_);
  at::mt19937 engine = source->engine();
  // ATen compares p with the fraction that the low 53 bits of two draws make.
  constexpr uint64_t kOne = uint64_t{1} << 53U;
  const auto limit = static_cast<uint64_t>(std::ceil(p * kOne));
  for (float& element : std::span(mask.data_ptr<float>(), mask.numel())) {
    const uint64_t high = engine();
    const uint64_t fraction = ((high << 32U) | engine()) % kOne;
    element = static_cast<float>(static_cast<int>((fraction - limit) >> 63U));
  }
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
