#include "core/checksum.h"

#include <xxhash.h>

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/files.h"

namespace lockstep {

uint64_t checksum(const void* data, size_t size) {
  return XXH3_64bits(data, size);
}

Checksum::Checksum()
    : state_(XXH3_createState(), [](XXH3_state_s* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

void Checksum::add(const void* data, size_t size) {
  XXH3_64bits_update(state_.get(), data, size);
}

uint64_t Checksum::value() const {
  return XXH3_64bits_digest(state_.get());
}

uint64_t checksum_of_file(const std::filesystem::path& file) {
  const InputFile input(file);
  std::vector<char> buffer(size_t{1} << 20U);
  Checksum sum;
  for (uint64_t offset = 0; offset < input.size(); offset += buffer.size()) {
    const size_t size = std::min<uint64_t>(buffer.size(), input.size() - offset);
    input.read(offset, buffer.data(), size);
    sum.add(buffer.data(), size);
  }
  return sum.value();
}

std::string to_hex(uint64_t value) {
  return fmt::format("{:016x}", value);
}

}  // namespace lockstep
