#pragma once

#include "loader/dataset.h"
#include "store/made_stores.h"
#include "support/files.h"

namespace lockstep::testing {

/// Stores in a temporary folder, and data tables whose paths are relative to it.
class DataFixture : public ::testing::Test {
 protected:
  DataTables tables(std::string_view toml) const {
    Node node = parse_toml(toml, "recipe.toml", folder_.path());
    Problems problems;
    DataTables result;
    read_option(node, Place{problems, "data"}, result);
    problems.throw_if_any();
    return result;
  }
  Dataset open(std::string_view toml) const { return Dataset(tables(toml)); }

  /// Clips named "0.wav" and on. Sample t of clip i is 1000 * i + t.
  void write_clips(const std::string& store, const std::vector<int64_t>& lengths,
                   size_t per_shard = 1000) const {
    std::vector<PackedItem> clips;
    for (int64_t i = 0; i < std::ssize(lengths); ++i) {
      clips.push_back(ramp_clip(fmt::format("{}.wav", i), lengths[i], 1000 * i));
    }
    write_store(folder_ / store, StoreKind::kAudio, clips, per_shard);
  }

  static at::Tensor tensor(const MicroBatch& batch, std::string_view key) {
    const auto found = std::ranges::find(batch.tensors, key, &NamedTensor::name);
    if (found == batch.tensors.end()) fail("the batch has no {}", key);
    return found->tensor;
  }
  static std::vector<int64_t> integers(const at::Tensor& values) {
    const at::Tensor flat = values.round().to(at::kLong).flatten().contiguous();
    return {flat.data_ptr<int64_t>(), flat.data_ptr<int64_t>() + flat.numel()};
  }
  /// The first stored value of each audio sample.
  static std::vector<int64_t> starts(const MicroBatch& batch, std::string_view key) {
    return integers(tensor(batch, key).select(2, 0) * 32768);
  }

  TemporaryFolder folder_;
};

}  // namespace lockstep::testing
