#include <algorithm>

#include "core/tensor/noise.h"
#include "loader/augment/augmentation.h"

namespace lockstep {
namespace {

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
      return erase(sample, box, Key(static_cast<int64_t>(draws.bits())));
    }
  }

 private:
  void erase(const FloatSample& sample, const PixelWindow& box, Key key) const {
    for (int64_t c = 0; c < sample.channels; ++c) {
      const auto value = static_cast<float>(value_.numbers[c % std::ssize(value_.numbers)]);
      at::Tensor noise;
      if (value_.is_random) noise = normal_noise(key.fold(c), {box.height, box.width}, at::kFloat);
      for (int64_t y = 0; y < box.height; ++y) {
        float* row = sample.channel(c).data() + ((box.top + y) * sample.size.width) + box.left;
        if (value_.is_random) {
          std::copy_n(noise.const_data_ptr<float>() + (y * box.width), box.width, row);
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
