#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

/// The FNV-1a hash, which `Key::fold` folds for a text. Stores hold it, so it can never change.
constexpr uint64_t text_hash(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325ULL;
  for (const char byte : text) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3ULL;
  return hash;
}

}  // namespace lockstep
