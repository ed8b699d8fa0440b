#include "core/tensor/noise.h"

#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <mutex>
#include <numbers>

namespace lockstep {
namespace {

at::Generator keyed_generator(Key key, at::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device).clone();
  generator.set_current_seed(key.bits());
  return generator;
}

// LibTorch's CPU generator keeps 32 bits of its seed, so a long run would repeat whole tensors.
// Each draw gives two floats of 24 bits.
at::Tensor uniform_on_cpu(Key key, int64_t count) {
  at::Tensor result = at::empty({count}, at::kFloat);
  auto* values = result.data_ptr<float>();
  for (int64_t i = 0; i < count; i += 2) {
    const uint64_t bits = key.draw(static_cast<uint64_t>(i / 2));
    values[i] = static_cast<float>(bits >> 40U) * 0x1p-24F;
    if (i + 1 < count) values[i + 1] = static_cast<float>(bits & 0xffffffU) * 0x1p-24F;
  }
  return result;
}

}  // namespace

at::Tensor normal_noise(Key key, at::IntArrayRef shape, const at::TensorOptions& options) {
  if (!options.device().is_cpu()) {
    return at::empty(shape, options).normal_(0, 1, keyed_generator(key, options.device()));
  }
  const int64_t count = c10::multiply_integers(shape);
  const at::Tensor draws = uniform_on_cpu(key, (count + 1) / 2 * 2).view({2, (count + 1) / 2});
  const at::Tensor radius = draws[0].neg_().log1p_().mul_(-2).sqrt_();  // Box and Muller
  const at::Tensor angle = draws[1].mul_(2 * std::numbers::pi);
  const at::Tensor pairs = at::cat({angle.cos().mul_(radius), angle.sin().mul_(radius)});
  return pairs.narrow(0, 0, count).view(shape).to(options.dtype());
}

at::Tensor uniform_noise(Key key, at::IntArrayRef shape, const at::TensorOptions& options) {
  if (!options.device().is_cpu()) {
    return at::empty(shape, options).uniform_(0, 1, keyed_generator(key, options.device()));
  }
  return uniform_on_cpu(key, c10::multiply_integers(shape)).view(shape).to(options.dtype());
}

void seed_default_generator(Key key, at::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(key.bits());
}

int64_t default_generator_seed(at::Device device) {
  return static_cast<int64_t>(at::globalContext().defaultGenerator(device).current_seed());
}

}  // namespace lockstep
