#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/files.h"

/// A TensorBoard file is a run of checksummed records, each an `Event` of its event.proto. The few
/// fields used are encoded here, which spares a second protobuf beside PyTorch's.
namespace lockstep::events {

struct Stamp {
  double time = 0;  ///< The wall time, in Unix seconds.
  int64_t step = 0;
};

using Scalars = std::vector<std::pair<std::string, double>>;

/// Returns the records that begin a file. They make a reader forget `first.step` and later steps.
std::string opening_records(Stamp first);
std::string scalars_record(Stamp stamp, const Scalars& scalars);
/// Returns an image record for a PNG file's bytes, an audio record for a WAV file's, or else none.
std::optional<std::string> media_record(Stamp stamp, std::string_view tag, std::string_view file);

/// Reads an event file from the record at `offset` up to the first that is torn, damaged or a
/// summary of a step after `last_step`, and returns that record's offset. `visit` gets each
/// summary's step and first tag.
uint64_t read_until(const fs::path& file, int64_t last_step,
                    const std::function<void(int64_t, std::string_view)>& visit,
                    uint64_t offset = 0);

/// Returns the offset of a record from which `read_until` visits at least two steps, or else 0. It
/// reads a few times as much as lies after that record.
uint64_t find_last_steps(const fs::path& file, int64_t last_step);

}  // namespace lockstep::events
