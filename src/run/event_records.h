#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/files.h"

/// TensorBoard's file format: checksummed records, each an `Event` of its event.proto. The few
/// fields used are encoded here, which spares a link to protobuf.
namespace lockstep::events {

struct Stamp {
  double time = 0;  ///< Unix seconds.
  int64_t step = 0;
};

using Scalars = std::vector<std::pair<std::string, double>>;

/// The records that begin a file. A reader forgets what it holds of `first.step` and later.
std::string opening_records(Stamp first);
std::string scalars_record(Stamp stamp, const Scalars& scalars);
/// A picture from a PNG file's bytes, or audio from a WAV file's; none from anything else.
std::optional<std::string> media_record(Stamp stamp, std::string_view tag, std::string_view file);

/// Reads a file of the records above, up to the first that is torn, damaged or a summary of a step
/// after `last_step`, and returns that one's offset. `visit` gets each summary's step and first
/// tag.
uint64_t read_until(const fs::path& file, int64_t last_step,
                    const std::function<void(int64_t, std::string_view)>& visit);

}  // namespace lockstep::events
