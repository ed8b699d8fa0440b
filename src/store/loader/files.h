#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "store/loader/data_options.h"

namespace lockstep {

struct LoadedFile {
  at::Tensor tensor;        ///< Audio [1, 1, T]; an image [1, 3, H, W]; an array [1, ...].
  int64_t sample_rate = 0;  ///< Of audio.
};

/// Decodes one file as a sample of a table with these options would be, but whole: `peak`, `scale`,
/// `normalize`, `reshape` and `dtype` apply; `crop`, `resize` and `flip` do not. Audio is resampled
/// to `sample_rate`, if given. Throws an `InputError` that names the file. Any thread.
LoadedFile load_file(const fs::path& file, StoreKind kind, const DataOptions& options = {},
                     std::optional<int64_t> sample_rate = std::nullopt);

/// Undoes `scale` and `normalize` on [B, C, ...], to show a result as the store would hold it.
at::Tensor restore_values(const at::Tensor& tensor, const DataOptions& options);

}  // namespace lockstep
