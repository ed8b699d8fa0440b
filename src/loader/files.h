#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "loader/data_options.h"

namespace lockstep {

class Store;

struct LoadedFile {
  /// Audio is [1, C, T], an image [1, 3, H, W], a mask [1, H, W] and an array [1, ...].
  at::Tensor tensor;
  int64_t sample_rate = 0;  ///< The rate of audio; otherwise 0.
};

/// How validation resizes and crops the pictures of one table. Arrays count as pictures where the
/// crop has two lengths.
struct PictureCrop {
  /// `stored_short_side` is what `pack` shrank the table's pictures to, or 0.
  PictureCrop(const DataTables& tables, const std::string& key, int64_t stored_short_side);

  DataOptions leader;    ///< The table's own options, or those of the one whose crop it shares.
  SizeRatio ratio;       ///< The table's sizes over the leader's.
  int64_t multiple = 1;  ///< The leader's partners need its sizes to be multiples of this.
  int64_t short_side;
};

/// Decodes one file as a sample of a table with these options would be: `peak`, `scale`,
/// `normalize`, `reshape` and `dtype` apply. It stays whole unless it is a picture or mask and
/// `crop` is given. Audio gets `channels` as in `pack`, and is resampled to `sample_rate`, if
/// given. Throws an `InputError` that names the file. It is thread-safe.
LoadedFile load_file(const fs::path& file, StoreKind kind, const DataOptions& options = {},
                     std::optional<int64_t> sample_rate = std::nullopt,
                     const std::optional<PictureCrop>& crop = std::nullopt, int64_t channels = 1);

/// Does the same for an item of a store.
LoadedFile load_item(const Store& store, int64_t item, const DataOptions& options = {},
                     std::optional<int64_t> sample_rate = std::nullopt,
                     const std::optional<PictureCrop>& crop = std::nullopt, int64_t channels = 1);

/// Undoes `scale` and `normalize` on [B, C, ...], to show a result as the store would hold it.
at::Tensor restore_values(const at::Tensor& tensor, const DataOptions& options);

}  // namespace lockstep
