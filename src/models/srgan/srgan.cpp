#include "models/srgan/srgan.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "core/tensor/full_precision.h"
#include "models/pictures.h"
#include "nn/layers.h"
#include "nn/recompute.h"

namespace lockstep {
namespace {

constexpr double kSrganLeak = 0.2;

/// Centres pictures on zero, so that padding is grey, and makes them channels-last for speed.
at::Tensor centred_pictures(const at::Tensor& pictures) {
  return (pictures * 2 - 1).contiguous(at::MemoryFormat::ChannelsLast);
}

class Upscaler final : public NativeNetwork, public Segmented {
 public:
  Upscaler(const SrganGenerator& options, const Init& init)
      : NativeNetwork(init),
        options_(options),
        last_factor_(options.scale >> options.doublings),
        first_(Scope(*this) / "first", {3, options.channels}),
        last_(Scope(*this) / "last", {options.channels, 3 * last_factor_ * last_factor_},
              {.gain = 0}) {
    const int64_t width = options.channels;
    for (int64_t i = 0; i < options.blocks; ++i) {
      const Scope block = Scope(*this) / "blocks" / i;
      blocks_.push_back({{block / "conv1", {width, width}}, {block / "conv2", {width, width}}});
    }
    for (int64_t i = 0; i < options.doublings; ++i) {
      doublings_.push_back({Scope(*this) / "doublings" / i, {width, 4 * width}});
    }
  }

  std::vector<std::string> argument_names(const std::string& /*method*/) const override {
    return {"image"};
  }

  Values call(const std::string& /*method*/, const Values& arguments) override {
    const at::Tensor& small = sole_pictures(arguments);
    const bool fits = std::max(small.size(2), small.size(3)) <= options_.tile + (2 * reach());
    return {fits || c10::GradMode::is_enabled() ? enlarge(small) : enlarge_in_tiles(small)};
  }

 private:
  struct Block {
    Conv2d conv1;
    Conv2d conv2;
  };

  /// How many input pixels away an output can see: at most one for each convolution.
  int64_t reach() const { return 2 + (2 * options_.blocks) + options_.doublings; }

  at::Tensor enlarge(const at::Tensor& small) const {
    at::Tensor x = first_(centred_pictures(small));
    for (const Block& block : blocks_) {
      const auto change = [&block](const Values& given) -> Values {
        return {block.conv2(block.conv1(given[0].tensor()).relu_())};
      };
      x = x + segment(change, {x})[0].tensor();
    }
    for (const Conv2d& doubling : doublings_) {
      x = doubling(x);
      x = at::pixel_shuffle(at::leaky_relu_(x, kSrganLeak), 2);
    }
    const at::Tensor detail = at::pixel_shuffle(last_(x), last_factor_).contiguous();
    return at::upsample_bicubic2d(small.contiguous(), detail.sizes().slice(2), false) + detail;
  }

  at::Tensor enlarge_in_tiles(const at::Tensor& small) const {
    const int64_t scale = options_.scale;
    const int64_t tile = options_.tile;
    const at::Tensor large = at::empty(
        {small.size(0), 3, small.size(2) * scale, small.size(3) * scale}, small.options());
    const auto window = [](const at::Tensor& x, int64_t top, int64_t left, int64_t side) {
      return x.slice(2, std::max<int64_t>(top, 0), top + side)
          .slice(3, std::max<int64_t>(left, 0), left + side);
    };
    for (int64_t top = 0; top < small.size(2); top += tile) {
      for (int64_t left = 0; left < small.size(3); left += tile) {
        const at::Tensor part =
            enlarge(window(small, top - reach(), left - reach(), tile + (2 * reach())));
        window(large, top * scale, left * scale, tile * scale)
            .copy_(window(part, std::min(top, reach()) * scale, std::min(left, reach()) * scale,
                          tile * scale));
      }
    }
    return large;
  }

  SrganGenerator options_;
  int64_t last_factor_;
  Conv2d first_;
  Conv2d last_;
  std::vector<Block> blocks_;
  std::vector<Conv2d> doublings_;
};

class PatchCritic final : public NativeNetwork {
 public:
  PatchCritic(const SrganDiscriminator& options, const Init& init)
      : NativeNetwork(init),
        hidden_(Scope(*this) / "hidden", width(options, options.stages - 1),
                2 * width(options, options.stages - 1), kNormalized),
        score_(Scope(*this) / "score", 2 * width(options, options.stages - 1), 1, kNormalized) {
    for (int64_t i = 0; i < options.stages; ++i) {
      const Scope stage = Scope(*this) / "stages" / i;
      const int64_t in = i == 0 ? 3 : width(options, i - 1);
      const int64_t out = width(options, i);
      stages_.push_back({{stage / "conv", {in, out}, kNormalized},
                         {stage / "down", {.in = out, .out = out, .stride = 2}, kNormalized}});
    }
  }

  std::vector<std::string> methods() const override { return {"forward", "features"}; }
  std::vector<std::string> argument_names(const std::string& /*method*/) const override {
    return {"image"};
  }

  Values call(const std::string& method, const Values& arguments) override {
    const auto leaky = [](at::Tensor x) { return at::leaky_relu_(x, kSrganLeak); };
    at::Tensor x = centred_pictures(sole_pictures(arguments));
    Values maps;
    for (const Stage& stage : stages_) {
      x = leaky(stage.down(leaky(stage.conv(x))));
      maps.emplace_back(x);
    }
    if (method == "features") return maps;
    const at::Tensor hidden = at::leaky_relu(hidden_(x.permute({0, 2, 3, 1})), kSrganLeak);
    const FullPrecision full_precision;  // Relativistic losses subtract scores that are close.
    return {score_(widened(hidden)).squeeze(3).unsqueeze(1)};
  }

 private:
  struct Stage {
    Conv2d conv;
    Conv2d down;
  };
  static constexpr LayerStyle kNormalized{.spectral_norm = true};

  static int64_t width(const SrganDiscriminator& options, int64_t stage) {
    return options.channels << std::min<int64_t>(stage, 3);
  }

  Linear hidden_;
  Linear score_;
  std::vector<Stage> stages_;
};

}  // namespace

void SrganGenerator::declare(Options& options) {
  options.add("scale", scale, "How many times longer each side becomes.").at_least(1).at_most(16);
  options.add("channels", channels, "The width of the feature maps.").at_least(1).at_most(4096);
  options.add("blocks", blocks, "Residual blocks of two convolutions.").at_least(0).at_most(1024);
  options
      .add("doublings", doublings,
           "How often the feature maps are doubled in size before the last layer, which does the "
           "rest of `scale`. Fewer is faster.")
      .at_least(0)
      .at_most(4);
  options
      .add("tile", tile,
           "The side, in input pixels, of the pieces that a large picture is upscaled in. It "
           "bounds memory and leaves no seams.")
      .at_least(1)
      .at_most(1 << 20)
      .on_resume(OnResume::kFree);
}

void SrganGenerator::validate() {
  if (scale % (int64_t{1} << doublings) != 0) {
    fail_option("scale", "must be a multiple of {} for {} doublings, but is {}; lower 'doublings'",
                int64_t{1} << doublings, doublings, scale);
  }
}

std::unique_ptr<Network> SrganGenerator::build(const Init& init) const {
  return std::make_unique<Upscaler>(*this, init);
}

void SrganDiscriminator::declare(Options& options) {
  options
      .add("channels", channels, "The first stage's width; it doubles with each of the next three.")
      .at_least(1)
      .at_most(1024);
  options.add("stages", stages, "Pairs of convolutions, each of which halves the picture.")
      .at_least(1)
      .at_most(16);
}

std::unique_ptr<Network> SrganDiscriminator::build(const Init& init) const {
  return std::make_unique<PatchCritic>(*this, init);
}

void add_srgan(Registry<Architecture>& all) {
  all.add<SrganGenerator>(
      "srgan_generator", "Upscales pictures: residual blocks add detail to a bicubic enlargement.");
  all.add<SrganDiscriminator>("srgan_discriminator",
                              "Scores the patches of a picture, through spectrally normalised "
                              "convolutions. Its method `features` gives each stage's map.");
}

}  // namespace lockstep
