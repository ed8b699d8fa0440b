#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "loader/augment/augmentation.h"

namespace lockstep {
namespace {

/// Draws one of 4,096 quantiles of the standard normal distribution. A box needs tens of thousands
/// of draws, which by logarithms and cosines would cost as much as decoding the picture.
float tabled_normal(Random& random) {
  static const auto quantiles = [] {
    std::array<float, 4096> values{};
    double x = -3.7;
    for (size_t i = 0; i < values.size(); ++i) {
      const double share = (static_cast<double>(i) + 0.5) / static_cast<double>(values.size());
      for (int step = 0; step < 6; ++step) {  // Newton's method starts from the last quantile.
        const double density = std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
        x -= ((std::erfc(-x / std::numbers::sqrt2) / 2) - share) / density;
      }
      values[i] = static_cast<float>(x);
    }
    return values;
  }();
  return quantiles[random.bits() % quantiles.size()];
}

/// What fills an erased box: numbers, or "random".
struct ErasedValue {
  std::vector<double> numbers = {0};
  bool is_random = false;

  static std::string type_name() { return "number, list of number or \"random\""; }
  std::optional<Node> show() const { return Node(numbers.front()); }
  void read(Node& node, const Place& place) {
    const auto* text = node.as<std::string>();
    if (text == nullptr) return OptionType<std::vector<double>>::read(node, place, numbers);
    if (*text != "random") fail_type(node, "a number, one for each channel, or \"random\"");
    is_random = true;
  }
};

/// Random erasing (Zhong, Zheng, Kang, Li and Yang, 2020), drawn as torchvision draws it.
class RandomErasing : public Augmentation {
 public:
  RandomErasing()
      : Augmentation({.kinds = {StoreKind::kImage, StoreKind::kArray},
                      .stage = Stage::kNormalised,
                      .p = 0.5}) {}

  void declare_own(Options& options) override {
    options.add("scale", scale_, "The box's share of the sample's area: [least, most].")
        .above(0)
        .at_most(1);
    options.add("ratio", ratio_, "The box's height over its width: [least, most].")
        .at_least(0.001)
        .at_most(1000);
    options.add("value", value_,
                "What the box holds, after `normalize`; \"random\" is standard normal noise.");
  }

  void validate() override {
    shares_ = draw_range("scale", scale_);
    const DrawRange tall = draw_range("ratio", ratio_);
    ratios_ = {1 / tall.most, 1 / tall.least};
  }

  void check(StoreKind /*kind*/, int64_t channels) const override {
    check_channel_values("value", value_.numbers, channels);
  }

  void apply(FloatSample& sample, AugmentDraws& draws) const override {
    constexpr int kAttempts = 10;
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      const auto [height, width] = draws.box(sample.size, shares_, ratios_);
      if (height >= sample.size.height || width >= sample.size.width) continue;
      const PixelWindow box{draws.integer(0, sample.size.height - height),
                            draws.integer(0, sample.size.width - width), height, width};
      return erase(sample, box, draws);
    }
  }

 private:
  void erase(const FloatSample& sample, const PixelWindow& box, Random& random) const {
    for (int64_t c = 0; c < sample.channels; ++c) {
      const auto value = static_cast<float>(value_.numbers[c % std::ssize(value_.numbers)]);
      for (int64_t y = 0; y < box.height; ++y) {
        float* row = sample.channel(c).data() + ((box.top + y) * sample.size.width) + box.left;
        if (value_.is_random) {
          std::generate_n(row, box.width, [&] { return tabled_normal(random); });
        } else {
          std::fill_n(row, box.width, value);
        }
      }
    }
  }

  std::vector<double> scale_ = {0.02, 0.33};
  std::vector<double> ratio_ = {0.3, 3.3};
  ErasedValue value_;
  DrawRange shares_;
  DrawRange ratios_;
};

}  // namespace

void register_erasing_augmentation(Registry<Augmentation>& all) {
  all.add<RandomErasing>("erasing",
                         "Overwrites a random box, as torchvision's RandomErasing does. It acts "
                         "last, after `normalize`.");
}

}  // namespace lockstep
