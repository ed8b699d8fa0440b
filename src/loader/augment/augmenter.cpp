#include "loader/augment/augmenter.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "loader/augment/colours.h"
#include "loader/augment/sounds.h"
#include "loader/augment/warp.h"

namespace lockstep {
namespace {

using AugmentStage = Augmentation::Stage;

DataOptions before_augmentation(DataOptions options, StoreKind kind) {
  if (kind == StoreKind::kMask) return options;
  options.scale = {};
  options.normalize.reset();
  options.dtype = "float32";
  return options;
}

DataOptions after_augmentation(DataOptions options) {
  options.peak.reset();
  return options;
}

PixelSize filled_size(const Pick& pick, PixelSize size, bool repeat) {
  return repeat ? size : PixelSize{pick.crop.window.height, pick.crop.window.width};
}

}  // namespace

SamplePlan SamplePlan::for_partner(Key own, SizeRatio ratio) const {
  SamplePlan plan{own, speed, warps};
  const double scale =
      static_cast<double>(ratio.numerator) / static_cast<double>(ratio.denominator);
  for (PictureWarp& warp : plan.warps) {
    warp.matrix[2] *= scale;
    warp.matrix[5] *= scale;
  }
  return plan;
}

Augmenter::Augmenter(const DataOptions& options, const std::shared_ptr<const Store>& store,
                     std::span<const int64_t> items, CropAxes axes)
    : options_(&options),
      reader_(store, before_augmentation(options, store->kind()), items, axes),
      values_(after_augmentation(options), StoreKind::kArray),
      channels_(c10::multiply_integers(reader_.sample_shape({1, 1}))),
      sounds_(options.augment.size()) {
  for (size_t i = 0; i < options.augment.size(); ++i) {
    const auto& [type, augmentation] = options.augment[i];
    try {
      augmentation->check(store->kind(), channels_);
      const fs::path folder = augmentation->sound_store();
      if (!folder.empty()) sounds_[i].emplace(folder, store->settings().sample_rate, channels_);
    } catch (const OptionError& error) {
      fail_option(fmt::format("augment.{}.{}", type, error.key), "{}", error.what());
    } catch (const InputError& error) {
      fail_option("augment." + type, "{}", error.what());
    }
  }
}

template <class Action>
void Augmenter::for_each_drawn(AugmentStage stage, Key key, const Action& action) const {
  for (int64_t i = 0; i < std::ssize(sounds_); ++i) {
    const Augmentation& augmentation = *options_->augment[i].augmentation;
    if (augmentation.traits().stage != stage) continue;
    AugmentDraws draws(key.fold("augment").fold(i), sounds_[i] ? &*sounds_[i] : nullptr);
    if (draws.uniform() < augmentation.probability()) action(augmentation, draws);
  }
}

bool Augmenter::fills_crop() const {
  return std::ranges::any_of(options_->augment, [](const AugmentationSpec& spec) {
    return spec.augmentation->traits().fills_crop && spec.augmentation->probability() == 1;
  });
}

void Augmenter::reframe(const CropRule& rule, Pick& pick, SamplePlan& plan) const {
  const bool may_be_short = options_->short_items == "pad" || options_->short_items == "repeat";
  SampleFrame frame{rule, may_be_short, {0, 0, pick.used.height, pick.used.width}, pick.crop};
  for_each_drawn(
      AugmentStage::kFrame, plan.key,
      [&](const Augmentation& each, AugmentDraws& draws) { each.reframe(frame, draws); });
  pick.origin = {frame.source.top, frame.source.left};
  pick.used = {frame.source.height, frame.source.width};
  pick.crop = frame.crop;
  plan.speed = frame.speed;
}

// Each sample is read by itself into a buffer that stays in the processor's cache, and reaches the
// batch only as it is normalised.
at::Tensor Augmenter::read(std::span<const Pick> picks, std::span<SamplePlan> plans, PixelSize size,
                           int64_t unit, bool repeat, bool pin) const {
  if (reader_.store().kind() == StoreKind::kMask) {
    return read_masks(picks, plans, size, repeat, pin);
  }
  std::vector<int64_t> shape = reader_.sample_shape(size);
  shape.insert(shape.begin(), std::ssize(picks));
  at::Tensor batch = tensors_.empty(shape, at::kFloat, pin);
  for (size_t i = 0; i < picks.size(); ++i) {
    SamplePlan& plan = plans[i];
    const PixelSize filled = filled_size(picks[i], size, repeat);
    const at::Tensor values = plan.speed.numerator == plan.speed.denominator
                                  ? reader_.read(picks.subspan(i, 1), filled, repeat, false)
                                  : read_at_speed(picks[i], plan.speed, filled.width);
    FloatSample sample{values.mutable_data_ptr<float>(), channels_, filled, unit};
    for (const PictureWarp& warp : plan.warps) warp_sample(sample, warp);
    write(sample, plan.key, size,
          batch.mutable_data_ptr<float>() + (i * channels_ * size.height * size.width));
    plan.warps = std::move(sample.warps);
  }
  return batch;
}

/// Augments and normalises a sample, and writes it padded to `size`.
void Augmenter::write(FloatSample& sample, Key key, PixelSize size, float* out) const {
  const int64_t area = size.height * size.width;
  if (sample.size != size) {
    std::fill_n(out, channels_ * area,
                static_cast<float>(options_->padding(reader_.store().kind())));
  }
  if (sample.area() == 0) return;
  for_each_drawn(AugmentStage::kValues, key,
                 [&](const Augmentation& each, AugmentDraws& draws) { each.apply(sample, draws); });
  // A sample that needs no padding is finished where it belongs.
  float* normalised = sample.size == size ? out : sample.values;
  for (int64_t c = 0; c < channels_; ++c) {
    const auto [gain, offset] =
        values_.affine(Encoding::kFloat32, 1, c * values_.channels() / channels_);
    scale_values(sample.channel(c), static_cast<float>(gain), static_cast<float>(offset),
                 normalised + (c * sample.area()));
  }
  sample.values = normalised;
  for_each_drawn(AugmentStage::kNormalised, key,
                 [&](const Augmentation& each, AugmentDraws& draws) { each.apply(sample, draws); });
  if (normalised == out) return;
  for (int64_t c = 0; c < channels_; ++c) {
    for (int64_t y = 0; y < sample.size.height; ++y) {
      std::copy_n(&sample.channel(c)[y * sample.size.width], sample.size.width,
                  out + (c * area) + (y * size.width));
    }
  }
}

at::Tensor Augmenter::read_masks(std::span<const Pick> picks, std::span<const SamplePlan> plans,
                                 PixelSize size, bool repeat, bool pin) const {
  at::Tensor batch = reader_.read(picks, size, repeat, pin);
  const auto warp_all = [&]<class T>(T* labels) {
    const auto outside = static_cast<T>(options_->padding(StoreKind::kMask));
    for (size_t i = 0; i < picks.size(); ++i, labels += size.height * size.width) {
      for (const PictureWarp& warp : plans[i].warps) {
        warp_labels(labels, filled_size(picks[i], size, repeat), size.width, warp, outside);
      }
    }
  };
  if (reader_.dtype() == at::kLong) {
    warp_all(batch.mutable_data_ptr<int64_t>());
  } else {
    warp_all(batch.mutable_data_ptr<float>());
  }
  return batch;
}

/// Gives the pick's window of the item as played at `speed`, tiled to `length`. Only the stored
/// samples under the window are read.
at::Tensor Augmenter::read_at_speed(const Pick& pick, SizeRatio speed, int64_t length) const {
  at::Tensor played = at::empty({channels_, length}, at::kFloat);
  const PixelWindow& window = pick.crop.window;
  if (window.width == 0) return played;
  const SpeedFilter filter(speed.numerator, speed.denominator);
  const int64_t first = filter.first_input(window.left);
  const int64_t end = filter.end_input(window.left + window.width - 1);
  const PixelSize extent = reader_.extent(pick.item);
  const int64_t start = std::clamp<int64_t>(first, 0, extent.width);
  const int64_t count = std::min(end, extent.width) - start;
  const Pick stored{pick.item, extent, {extent, {0, start, 1, count}}};
  const Sound sound{reader_.read({&stored, 1}, {1, count}, false, false)};
  std::vector<float> input(end - first);  // It is silent before and after the item.
  for (int64_t c = 0; c < channels_; ++c) {
    std::ranges::copy(sound.channel(c), input.begin() + (start - first));
    float* out = played.mutable_data_ptr<float>() + (c * length);
    filter.run(input.data(), window.left, {out, out + window.width});
    for (int64_t t = window.width; t < length; ++t) out[t] = out[t - window.width];
  }
  return played;
}

}  // namespace lockstep
