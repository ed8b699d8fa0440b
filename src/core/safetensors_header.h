#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// The JSON header of a safetensors file: what follows its eight-byte length.
struct SafetensorsHeader {
  static constexpr uint64_t kMaxBytes = 100'000'000;

  struct Entry {
    std::string dtype;  ///< The type's name, such as "F32" or "I64".
    std::vector<int64_t> shape;
    uint64_t begin = 0;  ///< Offsets count from the end of the header.
    uint64_t end = 0;
  };
  std::map<std::string, Entry> tensors;
  std::map<std::string, std::string> metadata;

  /// Checks that the tensors exactly fill `data_bytes`. Throws `InputError`, naming the tensor.
  static SafetensorsHeader parse(std::string_view json, uint64_t data_bytes);
  /// Returns the JSON with sorted keys, padded to a multiple of eight bytes.
  std::string to_json() const;
};

}  // namespace lockstep
