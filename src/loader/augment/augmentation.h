#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "config/registry.h"
#include "core/random.h"
#include "loader/augment/sample.h"
#include "loader/data_options.h"
#include "store/order.h"

namespace lockstep {

class SoundStore;

struct DrawRange {
  double least = 0;
  double most = 0;
};

/// Reads an option that is one number or [least, most]; throws an `OptionError` for `key`.
DrawRange draw_range(const std::string& key, const std::vector<double>& given);
/// The same, but one number n means `centre` - n to `centre` + n, as in torchvision.
DrawRange draw_range_around(const std::string& key, const std::vector<double>& given,
                            double centre);

/// The randomness of one augmentation of one sample.
class AugmentDraws : public Random {
 public:
  AugmentDraws(Key key, const SoundStore* sounds) : Random(key), sounds_(sounds) {}

  double between(DrawRange range) { return range.least + (uniform() * (range.most - range.least)); }
  /// Draws a box that covers `share` of the picture. Its width over its height lies in `ratio`,
  /// uniformly in the logarithm. It may not fit.
  PixelSize box(PixelSize picture, DrawRange share, DrawRange ratio);
  /// The store that the augmentation names in `sound_store`.
  const SoundStore& sounds() const { return *sounds_; }

 private:
  const SoundStore* sounds_;
};

/// What is read of an item: `source` is resized to `crop.size`, and `crop.window` is the sample.
struct SampleFrame {
  const CropRule& rule;
  bool may_be_short;  ///< Whether the table pads or tiles a sample that is smaller than its crop.
  PixelWindow source;
  Crop crop;
  SizeRatio speed;  ///< For audio, the stored samples to each new one.
};

/// One entry of a table's `augment`. It keeps no state, and any thread may use it.
class Augmentation : public Component {
 public:
  enum class Stage : uint8_t {
    kFrame,       ///< It chooses what is read, in `reframe`. A table may have one such.
    kValues,      ///< `apply` comes before `scale` and `normalize`.
    kNormalised,  ///< `apply` comes after them.
  };
  struct Traits {
    std::vector<StoreKind> kinds;  ///< Arrays count as pictures, by their last two axes.
    Stage stage = Stage::kValues;
    bool moves = false;       ///< It changes the geometry, which partners must follow.
    bool fills_crop = false;  ///< It gives the table's `crop` from an item of any size.
    double p = 1;             ///< The default probability.
  };

  static const Registry<Augmentation>& registry();

  explicit Augmentation(Traits traits) : traits_(std::move(traits)), p_(traits_.p) {}
  void declare(Options& options) final;
  const Traits& traits() const { return traits_; }
  double probability() const { return p_; }

  /// Throws an `OptionError` unless its options suit samples of this kind and so many channels.
  virtual void check(StoreKind /*kind*/, int64_t /*channels*/) const {}
  /// The store of audio that it draws from, if any. A resume requires the same contents.
  virtual fs::path sound_store() const { return {}; }

  /// `frame` comes as the table's own options drew it, with all of the item as its source.
  virtual void reframe(SampleFrame& /*frame*/, AugmentDraws& /*draws*/) const {}
  /// Changes a sample, which is never empty, in place. Pictures are in [0, 1] at `kValues`.
  virtual void apply(FloatSample& /*sample*/, AugmentDraws& /*draws*/) const {}

 protected:
  /// Declares every option but `p`.
  virtual void declare_own(Options& options) = 0;

 private:
  Traits traits_;
  double p_;
};

/// Throws an `OptionError` for `key` unless it has one number, or one for each channel.
void check_channel_values(const std::string& key, const std::vector<double>& values,
                          int64_t channels);

/// Checks what a table's `augment` demands of its other options; throws an `OptionError`.
void check_augmentations(const DataOptions& options);
/// Throws an `OptionError` if one of the table's augmentations does not apply to that kind.
void check_augmentations_apply(const DataOptions& options, StoreKind kind);
/// The first of a table's augmentations that changes the geometry, or null.
const AugmentationSpec* moving_augmentation(const DataOptions& options);
/// A hash of the contents of the stores that a table's augmentations draw from; empty if there are
/// none. It reads their manifests, and throws `InputError`.
std::string augmentation_identity(const DataOptions& options);

}  // namespace lockstep
