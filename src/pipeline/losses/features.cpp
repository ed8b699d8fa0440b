// Losses that compare what a network sees in two inputs.

#include <ATen/ATen.h>

#include "core/tensor/full_precision.h"
#include "pipeline/losses/operands.h"

namespace lockstep {
namespace {

class FeatureLoss : public FeatureComparison {
 public:
  void declare(Options& options) override {
    FeatureComparison::declare(options);
    criterion_.declare(options);
    options.add("map_weights", weights_, "A factor for each feature map; by default, 1.")
        .at_least(0);
  }

  Terms compute(const State& state, const Context& context) const override {
    const Operand real = compared(network_.constant(real_, state, context));
    const Operand fake = compared(network_(fake_, state.at(fake_), state, context));
    fake.require_same_shapes(real);
    if (!weights_.empty() && weights_.size() != fake.tensors.size()) {
      fail_input("'map_weights' needs a factor for each of the {} maps of {}, but has {}",
                 fake.tensors.size(), fake.name, weights_.size());
    }
    return fake.terms([&](size_t i) {
      Term distance = criterion_(fake[i] - real[i], real.padding(i));
      if (!weights_.empty()) distance.weight = weights_[i];
      return distance;
    });
  }

 protected:
  /// Turns the feature maps into what the loss compares.
  virtual Operand compared(Operand maps) const { return maps; }

  Criterion criterion_;

 private:
  std::vector<double> weights_;
};

/// The style loss of Gatys and others (2016), scaled as by Johnson, Alahi and Fei-Fei (2016).
class GramLoss final : public FeatureLoss {
 public:
  GramLoss() { criterion_.name = "l2"; }

 private:
  Operand compared(Operand maps) const override {
    maps.require_dims(3, "[B, C, ...]");
    // A sum over all pixels overflows half precision.
    const FullPrecision no_autocast;
    for (size_t i = 0; i < maps.tensors.size(); ++i) {
      const Padding padding = maps.padding(i);
      const at::Tensor rows = padding.fill(maps[i]).flatten(2);
      const at::Tensor products = rows.bmm(rows.mT());
      maps.tensors[i] = padding.empty() ? products / (rows.size(1) * rows.size(2))
                                        : products / padding.sample_sizes(maps[i]).view({-1, 1, 1});
    }
    maps.paddings.clear();
    maps.name = "the Gram matrices of " + maps.name;
    return maps;
  }
};

}  // namespace

void add_feature_losses(Registry<Loss>& all) {
  all.add<FeatureLoss>("feature",
                       "The distance between the feature maps of two inputs, summed over the maps. "
                       "`real` gets no gradient.");
  all.add<FeatureLoss>("feature_matching",
                       "`feature` under its usual name for the inner maps of a discriminator.");
  all.add<GramLoss>("gram",
                    "The distance between the Gram matrices of feature maps, which may differ in "
                    "size: a style loss. `real` gets no gradient.");
}

}  // namespace lockstep
