#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/files.h"
#include "media/format.h"

namespace lockstep::fuzz {

/// One parser, or a family of them, under test. docs/robustness.md lists them.
struct Target {
  std::string_view name;
  /// Whether the input was accepted. Any exception is a finding: refusals are caught inside.
  bool (*run)(std::string_view input);
  /// Small inputs, all of which are accepted.
  std::vector<std::string> (*seeds)();
  std::vector<std::string_view> dictionary;
};

const std::vector<Target>& all_targets();

Target safetensors_target();
Target manifests_target();
Target shard_index_target();
Target npy_target();
Target idx_target();
Target exif_target();
Target labels_target();
Target metadata_target();
Target json_lines_target();
Target transcripts_target();
Target tar_target();
Target set_target();
Target audio_target();
Target rasters_target();
Target containers_target();

/// Small, so that an input which only asks for much memory is refused quickly.
inline constexpr DecodeLimits kSmallLimits{.max_pixels = 1 << 14, .max_bytes = 1 << 17};

/// Throws `std::logic_error`, which no parser catches, unless the rule holds.
void require(bool holds, std::string_view rule);

/// False if `parse` throws an `InputError`, the only way in which a parser may refuse.
template <class Parse>
bool accepts(const Parse& parse) {
  try {
    parse();
    return true;
  } catch (const InputError& error) {
    require(*error.what() != '\0', "a refusal gives a reason");
    return false;
  }
}

/// For parsers that need a path: a folder of this process, removed at its exit.
const fs::path& scratch_folder();
fs::path scratch_file(const std::string& name, std::string_view bytes);

/// The numbers end to end, each in `size` bytes.
std::string little(size_t size, std::initializer_list<uint64_t> numbers);
std::string big(size_t size, std::initializer_list<uint64_t> numbers);

/// `text` as often as asked.
std::string repeated(std::string_view text, size_t times);

}  // namespace lockstep::fuzz
