#include "models/srgan/srgan.h"

#include <ATen/ATen.h>
#include <rapidcheck.h>

#include "core/tensor/noise.h"
#include "support/files.h"

namespace lockstep::srgan_tests {

std::unique_ptr<Network> build(const std::string& toml, at::ScalarType type = at::kFloat) {
  return from_toml<std::shared_ptr<Architecture>>(toml)->build({Key(1), type});
}

TEST(Srgan, GeneratorStartsAsTheBicubicEnlargementAndCanLeaveIt) {
  const auto generator = build("type = 'srgan_generator'\nchannels = 4\nblocks = 1");
  for (const auto& [height, width] : {std::pair<int64_t, int64_t>{1, 1}, {1, 7}, {5, 3}}) {
    const at::Tensor small = uniform_noise(Key(2), {2, 3, height, width}, at::kFloat);
    const at::Tensor large = generator->call("forward", {small}).at(0).tensor();
    EXPECT_TRUE(large.equal(at::upsample_bicubic2d(small, {4 * height, 4 * width}, false)));
    large.sum().backward();
  }
  for (const auto& [name, tensor] : generator->parameters()) {
    EXPECT_EQ(tensor.grad().any().item<bool>(), name.starts_with("last.")) << name;
  }
}

TEST(Srgan, TilesLeaveNoSeams) {
  EXPECT_TRUE(rc::check([] {
    const auto any = [](int64_t low, int64_t high) {
      return *rc::gen::resize(100, rc::gen::inRange(low, high + 1));
    };
    const int64_t doublings = any(0, 2);
    const auto generator =
        build(fmt::format("type = 'srgan_generator'\nchannels = 2\nblocks = {}\ndoublings = {}\n"
                          "scale = {}\ntile = {}",
                          any(0, 2), doublings, any(1, 3) << doublings, any(5, 9)),
              at::kDouble);
    for (const auto& [name, tensor] : generator->parameters()) {
      tensor.detach().copy_(normal_noise(Key(3).fold(name), tensor.sizes(), at::kDouble));
    }
    const at::Tensor small = uniform_noise(Key(2), {1, 3, any(1, 30), any(1, 30)}, at::kDouble);
    const at::Tensor whole = generator->call("forward", {small}).at(0).tensor();
    const c10::NoGradGuard no_grad;
    RC_ASSERT(generator->call("forward", {small}).at(0).tensor().allclose(whole, 1e-9, 1e-9));
  }));
}

TEST(Srgan, DiscriminatorScoresPatchesAndNormalisesEveryWeight) {
  const auto critic = build("type = 'srgan_discriminator'\nchannels = 4\nstages = 2");
  const at::Tensor pictures = uniform_noise(Key(2), {2, 3, 9, 1}, at::kFloat);
  critic->set_training(false);
  const at::Tensor scores = critic->call("forward", {pictures}).at(0).tensor();
  EXPECT_EQ(scores.sizes(), at::IntArrayRef({2, 1, 3, 1}));
  EXPECT_EQ(Value(critic->call("features", {pictures})).describe(),
            "(float32 [2, 4, 5, 1], float32 [2, 8, 3, 1])");
  for (const auto& [name, tensor] : critic->parameters()) {
    if (!name.ends_with(".bias")) tensor.detach().mul_(8);
  }
  EXPECT_TRUE(critic->call("forward", {pictures}).at(0).tensor().allclose(scores));
}

TEST(Srgan, RefusesWrongOptionsAndInputs) {
  EXPECT_INPUT_ERROR(build("type = 'srgan_generator'\nscale = 2"), "lower 'doublings'");
  const auto generator = build("type = 'srgan_generator'\nchannels = 1\nblocks = 0");
  EXPECT_INPUT_ERROR(generator->call("forward", {at::zeros({1, 1, 4, 4})}),
                     "[B, 3, H, W], but was given (float32 [1, 1, 4, 4])");
}

}  // namespace lockstep::srgan_tests
