#include "models/features/backbone.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <cmath>
#include <optional>

#include "kernels/convolution.h"
#include "models/pictures.h"

namespace lockstep::features {
namespace {

/// Random weights keep the size of the activations (He and others, 2015), so that deep taps count.
at::Tensor rectifier_weight(const Scope& scope, int64_t in, int64_t out, int64_t kernel) {
  return scope.uniform("weight", {out, in, kernel, kernel}, std::sqrt(6.0 / in) / kernel);
}

Step imagenet_input() {
  return {"input", {}, [](const Scope& scope) {
            return [scale = ImageNetScale(scope.options())](const at::Tensor& x, bool /*relu*/) {
              return scale.normalize(x);
            };
          }};
}

Step convolution_step(std::string tap, const std::string& key, int64_t in, int64_t out,
                      int64_t kernel, Border border) {
  return {std::move(tap), {key + '.'}, [=](const Scope& scope) {
            const at::Tensor weight = rectifier_weight(scope / key, in, out, kernel);
            const at::Tensor bias = (scope / key).constant("bias", {out}, 0);
            return [=](const at::Tensor& x, bool relu) {
              return convolve({{x.contiguous(at::MemoryFormat::ChannelsLast)}}, weight, bias,
                              {.border = border, .slope = relu ? 0.0 : 1.0});
            };
          }};
}

Step pooling_step(std::string tap, int64_t kernel, bool round_up) {
  return {std::move(tap), {}, [=](const Scope& /*scope*/) {
            return [=](const at::Tensor& x, bool /*relu*/) {
              // Rounding down would leave nothing of a single row or column.
              const bool ceil = round_up || std::min(x.size(2), x.size(3)) == 1;
              return at::max_pool2d(x, kernel, 2, (kernel - 1) / 2, 1, ceil);
            };
          }};
}

/// Keys are positions in a torch.nn.Sequential, where reflected padding takes a place too.
Backbone vgg(Step input, const std::string& prefix, int64_t position, Border border) {
  const bool reflected = border == Border::kReflect;
  Backbone all{.steps = {std::move(input)},
               .usual_taps = {"conv1_1", "conv2_1", "conv3_1", "conv4_1"}};
  int64_t in = 3;
  for (int64_t stage = 1; stage <= 5; ++stage, ++position) {
    const int64_t out = std::min<int64_t>(32 << stage, 512);
    for (int64_t layer = 1; layer <= (stage <= 2 ? 2 : 4); ++layer) {
      all.steps.push_back(convolution_step(fmt::format("conv{}_{}", stage, layer),
                                           prefix + std::to_string(position), in, out, 3, border));
      all.steps.push_back({fmt::format("relu{}_{}", stage, layer)});
      position += reflected ? 3 : 2;
      in = out;
    }
    all.steps.push_back(pooling_step(fmt::format("pool{}", stage), 2, reflected));
  }
  return all;
}

/// A convolution and its batch norm, which always uses its stored statistics.
class NormalizedConv {
 public:
  NormalizedConv(const Scope& conv, const Scope& norm, int64_t in, int64_t out, int64_t kernel,
                 int64_t stride)
      : stride_(stride),
        weight_(rectifier_weight(conv, in, out, kernel)),
        gain_(norm.constant("weight", {out}, 1)),
        bias_(norm.constant("bias", {out}, 0)),
        mean_(norm.buffer("running_mean", at::zeros({out}))),
        variance_(norm.buffer("running_var", at::ones({out}))) {}

  at::Tensor operator()(const at::Tensor& x, bool relu) const {
    const at::Tensor scale = gain_ * variance_.add(1e-5).rsqrt();
    return convolve({{x}}, weight_ * scale.view({-1, 1, 1, 1}), bias_ - mean_ * scale,
                    {.border = Border::kZeros, .stride = stride_, .slope = relu ? 0.0 : 1.0});
  }

 private:
  int64_t stride_;
  at::Tensor weight_;
  at::Tensor gain_;
  at::Tensor bias_;
  at::Tensor mean_;
  at::Tensor variance_;
};

/// A residual block applies its last ReLU only if asked.
class ResidualBlock {
 public:
  ResidualBlock(const Scope& scope, int64_t in, int64_t out)
      : first_(scope / "conv1", scope / "bn1", in, out, 3, out / in),
        second_(scope / "conv2", scope / "bn2", out, out, 3, 1) {
    if (in != out)
      shortcut_.emplace(scope / "downsample" / 0, scope / "downsample" / 1, in, out, 1, 2);
  }

  at::Tensor operator()(const at::Tensor& x, bool relu) const {
    const at::Tensor sum =
        second_(first_(x, true), false) + (shortcut_ ? (*shortcut_)(x, false) : x);
    return relu ? sum.relu_() : sum;
  }

 private:
  NormalizedConv first_;
  NormalizedConv second_;
  std::optional<NormalizedConv> shortcut_;
};

std::string fetch_advice(const char* model) {
  return fmt::format("on a machine with internet access, `data/fetch_weights.py {}` fetches them",
                     model);
}

}  // namespace

Backbone vgg19() {
  Backbone all = vgg(imagenet_input(), "features.", 0, Border::kZeros);
  all.unused_keys = {"classifier.*", "pre_logits.*", "head.*"};
  all.advice = fetch_advice("vgg19");
  return all;
}

Backbone normalised_vgg19() {
  Backbone all =
      vgg(convolution_step("input", "0", 3, 3, 1, Border::kNone), "", 2, Border::kReflect);
  all.advice =
      "convert AdaIN's vgg_normalised.pth as docs/aesfa.md shows, or choose the model \"vgg19\" or "
      "\"resnet18\", which data/fetch_weights.py fetches";
  return all;
}

Backbone resnet18() {
  const Step stem{"bn1", {"conv1.", "bn1."}, [](const Scope& scope) {
                    return NormalizedConv(scope / "conv1", scope / "bn1", 3, 64, 7, 2);
                  }};
  Backbone all{.steps = {imagenet_input(), stem, {"relu"}, pooling_step("maxpool", 3, false)},
               .usual_taps = {"bn1", "layer1", "layer2", "layer3"},
               .unused_keys = {"fc.*", "*.num_batches_tracked"},
               .advice = fetch_advice("resnet18")};
  int64_t in = 64;
  for (int64_t layer = 1; layer <= 4; ++layer) {
    const int64_t out = 32 << layer;
    for (const int64_t block : {0, 1}) {
      const std::string key = fmt::format("layer{}.{}", layer, block);
      const std::string tap = block == 0 ? key : fmt::format("layer{}", layer);
      all.steps.push_back({tap + ".sum", {key + '.'}, [=](const Scope& scope) {
                             return ResidualBlock(scope / key, in, out);
                           }});
      all.steps.push_back({tap});
      in = out;
    }
  }
  return all;
}

}  // namespace lockstep::features
