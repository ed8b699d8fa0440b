// A pretrained classifier, cut off after its deepest tap, for losses that compare feature maps.

#include <algorithm>

#include "core/text.h"
#include "models/architecture.h"
#include "models/features/backbone.h"
#include "models/pictures.h"

namespace lockstep {
namespace features {
namespace {

class Extractor final : public NativeNetwork {
 public:
  /// `depths` says, for each tap, how many steps lead to it.
  Extractor(const Backbone& backbone, std::vector<size_t> depths, const Init& init)
      : NativeNetwork(init), depths_(std::move(depths)) {
    for (size_t i = 0; i < std::ranges::max(depths_); ++i) {
      const Step& step = backbone.steps[i];
      layers_.push_back(step.is_relu() ? nullptr : step.build(Scope(*this)));
    }
  }

  std::vector<std::string> argument_names(const std::string& /*method*/) const override {
    return {"image", "only"};
  }

  Values call(const std::string& /*method*/, const Values& arguments) override {
    if (arguments.size() != 2) return maps_at(depths_, sole_pictures(arguments));
    const int64_t only = arguments[1].integer();
    if (only < 0 || only >= std::ssize(depths_)) {
      fail_input("'only' counts the {} taps from 0, but is {}", depths_.size(), only);
    }
    return maps_at({depths_[only]}, sole_pictures({arguments[0]}));
  }

 private:
  Values maps_at(const std::vector<size_t>& wanted, at::Tensor x) const {
    Values maps(wanted.size());
    for (size_t depth = 0; depth < std::ranges::max(wanted);) {
      const auto& layer = layers_[depth++];
      const bool with_relu = std::ranges::count(wanted, depth) == 0 && !layers_[depth];
      x = layer ? layer(x, with_relu) : x.relu();
      if (with_relu) ++depth;
      for (size_t i = 0; i < wanted.size(); ++i) {
        if (wanted[i] == depth) maps[i] = x;
      }
    }
    return maps;
  }

  std::vector<size_t> depths_;
  std::vector<std::function<at::Tensor(const at::Tensor&, bool)>> layers_;  // Null for a ReLU.
};

class ExtractorOptions final : public Architecture {
 public:
  void declare(Options& options) override {
    options.add("model", model_, "Which pretrained network `weights` holds.")
        .required()
        .one_of({"vgg19", "vgg19_normalised", "resnet18"});
    options.add("taps", taps_,
                "The layers whose outputs it gives; by default conv1_1, conv2_1, conv3_1 and "
                "conv4_1, or bn1, layer1, layer2 and layer3.");
  }

  void validate() override {
    backbone_ = model_ == "vgg19"      ? vgg19()
                : model_ == "resnet18" ? resnet18()
                                       : normalised_vgg19();
    if (!taps_) taps_ = backbone_.usual_taps;
    if (taps_->empty()) fail_option("taps", "must name at least one layer, but is empty");
    std::vector<std::string> names;
    for (const Step& step : backbone_.steps) names.push_back(step.tap);
    depths_.clear();
    for (const std::string& tap : *taps_) {
      const auto found = std::ranges::find(names, tap);
      if (found == names.end()) {
        fail_option("taps", "{} has no layer '{}'; {}", model_, tap, suggest(tap, names));
      }
      depths_.push_back(found - names.begin() + 1);
    }
  }

  std::unique_ptr<Network> build(const Init& init) const override {
    return std::make_unique<Extractor>(backbone_, depths_, init);
  }

  bool ignores_key(const std::string& key) const override {
    for (size_t i = std::ranges::max(depths_); i < backbone_.steps.size(); ++i) {
      for (const std::string& prefix : backbone_.steps[i].prefixes) {
        if (key.starts_with(prefix)) return true;
      }
    }
    return matches_any(backbone_.unused_keys, key);
  }

  std::string weights_advice() const override { return backbone_.advice; }

 private:
  std::string model_;
  std::optional<std::vector<std::string>> taps_;
  Backbone backbone_;
  std::vector<size_t> depths_;
};

}  // namespace
}  // namespace features

void add_features(Registry<Architecture>& all) {
  all.add<features::ExtractorOptions>(
      "features",
      "The feature maps of a pretrained VGG-19 or ResNet-18, one for each tap. With the argument "
      "`only = N` it stops at tap N, counted from 0, and gives that map alone.");
}

}  // namespace lockstep
