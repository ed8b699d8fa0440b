#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace lockstep {

/// Returns the 64-bit XXH3 hash, which is the checksum of every lockstep format.
uint64_t checksum(const void* data, size_t size);

/// Computes the XXH3 checksum of bytes that come in pieces.
class Checksum {
 public:
  Checksum();
  void add(const void* data, size_t size);
  void add(std::string_view text) { add(text.data(), text.size()); }
  uint64_t value() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

uint64_t checksum_of_file(const std::filesystem::path& file);

/// Returns sixteen lower-case hexadecimal digits, as manifests hold a checksum.
std::string to_hex(uint64_t value);

}  // namespace lockstep
