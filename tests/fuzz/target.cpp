#include "fuzz/target.h"

#include <algorithm>
#include <stdexcept>

#include "support/files.h"

namespace lockstep::fuzz {

const std::vector<Target>& all_targets() {
  static const std::vector<Target> kTargets = {
      safetensors_target(), manifests_target(), shard_index_target(), npy_target(),
      idx_target(),         exif_target(),      labels_target(),      set_target(),
      audio_target(),       metadata_target(),  json_lines_target(),  transcripts_target(),
      tar_target(),         rasters_target(),   containers_target()};
  return kTargets;
}

void require(bool holds, std::string_view rule) {
  if (!holds) throw std::logic_error(fmt::format("broken rule: {}", rule));
}

const fs::path& scratch_folder() {
  static const testing::TemporaryFolder kFolder;
  return kFolder.path();
}

// A new file each time, since file systems send a truncated or renamed one to the disk at once.
fs::path scratch_file(const std::string& name, std::string_view bytes) {
  fs::path file = scratch_folder() / name;
  fs::remove(file);
  append_to_file(file, bytes);
  return file;
}

std::string little(size_t size, std::initializer_list<uint64_t> numbers) {
  std::string bytes;
  for (const uint64_t number : numbers) {
    for (size_t i = 0; i < size; ++i) bytes += static_cast<char>(number >> (8 * i));
  }
  return bytes;
}

std::string big(size_t size, std::initializer_list<uint64_t> numbers) {
  std::string bytes;
  for (const uint64_t number : numbers) {
    for (size_t i = size; i-- > 0;) bytes += static_cast<char>(number >> (8 * i));
  }
  return bytes;
}

std::string repeated(std::string_view text, size_t times) {
  std::string all;
  for (size_t i = 0; i < times; ++i) all += text;
  return all;
}

}  // namespace lockstep::fuzz
