#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "loader/augment/augmentation.h"
#include "loader/augment/sound_store.h"

namespace lockstep {

/// How one training sample is augmented.
struct SamplePlan {
  Key key;  ///< The sample's key in its own table.
  SizeRatio speed;
  std::vector<PictureWarp> warps;

  /// The plan of a partner at `ratio` times the size, once this sample has been read.
  SamplePlan for_partner(Key own, SizeRatio ratio) const;
};

/// Reads the training samples of a table that has augmentations, or that follows the geometry of
/// one that has. It is thread-safe.
class Augmenter {
 public:
  /// `options` must outlive it. `items` and `axes` are as for the table's `SampleReader`. Opens the
  /// stores that augmentations draw from, and throws `InputError`.
  Augmenter(const DataOptions& options, const std::shared_ptr<const Store>& store,
            std::span<const int64_t> items, CropAxes axes);

  /// Whether every sample is resized to the crop, so that no item is too small.
  bool fills_crop() const;
  /// Lets an augmentation choose what is read, and notes the speed in `plan`. It reads nothing.
  void reframe(const CropRule& rule, Pick& pick, SamplePlan& plan) const;
  /// Does what `SampleReader::read` does, with augmentation. Each sample first gets its plan's
  /// warps, and those that it draws are added to the plan. Shifts are multiples of `unit`.
  at::Tensor read(std::span<const Pick> picks, std::span<SamplePlan> plans, PixelSize size,
                  int64_t unit, bool repeat, bool pin) const;

 private:
  /// Calls `action` with each augmentation of `stage` that acts on the sample, and with its draws.
  template <class Action>
  void for_each_drawn(Augmentation::Stage stage, Key key, const Action& action) const;
  at::Tensor read_masks(std::span<const Pick> picks, std::span<const SamplePlan> plans,
                        PixelSize size, bool repeat, bool pin) const;
  at::Tensor read_at_speed(const Pick& pick, SizeRatio speed, int64_t length) const;
  void write(FloatSample& sample, Key key, PixelSize size, float* out) const;

  const DataOptions* options_;
  SampleReader reader_;  ///< It leaves out `scale` and `normalize`, except for masks.
  ValueRule values_;     ///< It has only those two.
  int64_t channels_;
  std::vector<std::optional<SoundStore>> sounds_;  ///< One for each augmentation.
  TensorPool tensors_;
};

}  // namespace lockstep
