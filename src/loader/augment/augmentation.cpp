#include "loader/augment/augmentation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/checksum.h"
#include "store/manifest.h"

namespace lockstep {

const Registry<Augmentation>& Augmentation::registry() {
  static const Registry<Augmentation> registry = [] {
    Registry<Augmentation> all("augmentation");
    LOCKSTEP_REGISTER(all, register_affine_augmentation);
    LOCKSTEP_REGISTER(all, register_color_jitter_augmentation);
    LOCKSTEP_REGISTER(all, register_erasing_augmentation);
    LOCKSTEP_REGISTER(all, register_gain_augmentation);
    LOCKSTEP_REGISTER(all, register_noise_augmentation);
    LOCKSTEP_REGISTER(all, register_rand_augment_augmentation);
    LOCKSTEP_REGISTER(all, register_random_resized_crop_augmentation);
    LOCKSTEP_REGISTER(all, register_reverb_augmentation);
    LOCKSTEP_REGISTER(all, register_speed_augmentation);
    return all;
  }();
  return registry;
}

void Augmentation::declare(Options& options) {
  declare_own(options);
  options.add("p", p_, "The probability that it acts on a sample.").at_least(0).at_most(1);
}

void AugmentationSpec::read(Node& node, const Place& place) {
  augmentation = Augmentation::registry().read(node, place);
  type = *node.find("type")->as<std::string>();
}

DrawRange draw_range(const std::string& key, const std::vector<double>& given) {
  if (given.empty() || given.size() > 2 || given.front() > given.back()) {
    fail_option(key, "must be one number or [least, most], but is [{}]", fmt::join(given, ", "));
  }
  return {given.front(), given.back()};
}

DrawRange draw_range_around(const std::string& key, const std::vector<double>& given,
                            double centre) {
  if (given.size() != 1) return draw_range(key, given);
  if (given.front() < 0) {
    fail_option(key, "as one number is a distance either way, and cannot be negative, but is {}",
                given.front());
  }
  return {centre - given.front(), centre + given.front()};
}

PixelSize AugmentDraws::box(PixelSize picture, DrawRange share, DrawRange ratio) {
  const double area = between(share) * static_cast<double>(picture.height * picture.width);
  const double aspect = std::exp(between({std::log(ratio.least), std::log(ratio.most)}));
  return {std::llround(std::sqrt(area / aspect)), std::llround(std::sqrt(area * aspect))};
}

void check_channel_values(const std::string& key, const std::vector<double>& values,
                          int64_t channels) {
  if (values.size() == 1 || std::ssize(values) == channels) return;
  fail_option(key, "needs one number, or one for each of the {} channels, but has {}", channels,
              values.size());
}

void check_augmentations(const DataOptions& options) {
  const AugmentationSpec* framing = nullptr;
  for (const AugmentationSpec& spec : options.augment) {
    const Augmentation::Traits& traits = spec.augmentation->traits();
    if (traits.moves && !options.paired_with.empty() && options.share_crop) {
      fail_option("augment",
                  "{} changes the geometry, which follows from data.{}; list it there, or say "
                  "share_crop = false",
                  spec.type, options.paired_with);
    }
    if (traits.fills_crop && options.crop.empty()) {
      fail_option("augment", "{} resizes to the table's `crop`; set one, such as crop = 224",
                  spec.type);
    }
    if (traits.stage != Augmentation::Stage::kFrame) continue;
    if (framing != nullptr) {
      fail_option("augment", "{} and {} both choose what is read of an item; keep one",
                  framing->type, spec.type);
    }
    framing = &spec;
  }
  if (const auto kind = options.implied_kind()) check_augmentations_apply(options, *kind);
}

void check_augmentations_apply(const DataOptions& options, StoreKind kind) {
  for (const AugmentationSpec& spec : options.augment) {
    if (std::ranges::count(spec.augmentation->traits().kinds, kind) > 0) continue;
    fail_option("augment", "{} does not apply to a store of kind \"{}\"", spec.type, name_of(kind));
  }
}

const AugmentationSpec* moving_augmentation(const DataOptions& options) {
  const auto found = std::ranges::find_if(options.augment, [](const AugmentationSpec& spec) {
    return spec.augmentation->traits().moves;
  });
  return found == options.augment.end() ? nullptr : &*found;
}

std::string augmentation_identity(const DataOptions& options) {
  std::string identities;
  for (const AugmentationSpec& spec : options.augment) {
    const fs::path folder = spec.augmentation->sound_store();
    if (!folder.empty()) identities += read_manifest(folder).identity;
  }
  return identities.empty() ? "" : to_hex(checksum(identities.data(), identities.size()));
}

}  // namespace lockstep
