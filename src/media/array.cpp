#include "media/array.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.h"
#include "core/shape_limits.h"
#include "core/text.h"

namespace lockstep {
namespace {

struct ElementFacts {
  std::string_view name;
  std::string_view npy_code;
};

constexpr std::array<ElementFacts, 12> kElementFacts = {{
    {"bool", "b1"},
    {"uint8", "u1"},
    {"int8", "i1"},
    {"uint16", "u2"},
    {"int16", "i2"},
    {"uint32", "u4"},
    {"int32", "i4"},
    {"uint64", "u8"},
    {"int64", "i8"},
    {"float16", "f2"},
    {"float32", "f4"},
    {"float64", "f8"},
}};

template <class T>
std::vector<double> elements_as(std::string_view bytes) {
  std::vector<double> values(bytes.size() / sizeof(T));
  for (size_t i = 0; i < values.size(); ++i) {
    T value;
    std::memcpy(&value, &bytes[i * sizeof(T)], sizeof(T));
    values[i] = static_cast<double>(value);
  }
  return values;
}

Array allocate_array(ElementType type, std::vector<int64_t> shape, const DecodeLimits& limits) {
  const int64_t bytes = array_bytes(type, shape);
  check_byte_limit("its numbers take", static_cast<double>(bytes), limits);
  return {type, std::move(shape), std::string(bytes, '\0')};
}

}  // namespace

std::string_view npy_code(ElementType type) {
  return kElementFacts[static_cast<size_t>(type)].npy_code;
}

std::optional<ElementType> element_type_coded(std::string_view code) {
  const auto* found = std::ranges::find(kElementFacts, code, &ElementFacts::npy_code);
  if (found == kElementFacts.end()) return std::nullopt;
  return static_cast<ElementType>(found - kElementFacts.begin());
}

int64_t element_size(ElementType type) {
  return npy_code(type)[1] - '0';
}

std::string_view element_name(ElementType type) {
  return kElementFacts[static_cast<size_t>(type)].name;
}

std::vector<double> Array::values() const {
  constexpr std::array kReaders = {
      elements_as<uint8_t>, elements_as<uint8_t>,  elements_as<int8_t>,  elements_as<uint16_t>,
      elements_as<int16_t>, elements_as<uint32_t>, elements_as<int32_t>, elements_as<uint64_t>,
      elements_as<int64_t>, elements_as<_Float16>, elements_as<float>,   elements_as<double>};
  return kReaders[static_cast<size_t>(type)](bytes);
}

int64_t array_bytes(ElementType type, const std::vector<int64_t>& shape) {
  const auto bytes = bytes_of_shape(element_size(type), shape);
  if (!bytes) fail_input("too large: no array has the shape [{}]", fmt::join(shape, ", "));
  return *bytes;
}

Array ArrayReader::read(const DecodeLimits& limits) {
  Array array = allocate_array(type_, shape_, limits);
  if (!array.bytes.empty()) fill(0, shape_.empty() ? 1 : shape_[0], array.bytes.data(), limits);
  return array;
}

Array ArrayReader::read_rows(int64_t first, int64_t count, const DecodeLimits& limits) {
  if (shape_.empty() || first < 0 || count < 0 || count > shape_[0] - first) {
    fail("an array of shape [{}] has no {} rows from row {}", fmt::join(shape_, ", "), count,
         first);
  }
  std::vector<int64_t> shape = shape_;
  shape[0] = count;
  Array array = allocate_array(type_, std::move(shape), limits);
  if (!array.bytes.empty()) fill(first, count, array.bytes.data(), limits);
  return array;
}

size_t choose_array(const std::vector<std::string>& keys, const std::string& key) {
  if (keys.empty()) fail_input("empty: it holds no array");
  if (key.empty() && keys.size() > 1) {
    constexpr size_t kShown = 12;
    fail_input("it holds {} arrays ({}{}), so choose one with --key or --label-key", keys.size(),
               fmt::join(keys.begin(), keys.begin() + std::min(kShown, keys.size()), ", "),
               keys.size() > kShown ? ", ..." : "");
  }
  const auto found = key.empty() ? keys.begin() : std::ranges::find(keys, key);
  if (found == keys.end()) fail_input("it has no array '{}'; {}", key, suggest(key, keys));
  return found - keys.begin();
}

Array read_array(const fs::path& file, const std::string& key, const DecodeLimits& limits) {
  return decode_file(file, [&](const InputFile&) { return open_array(file, key)->read(limits); });
}

std::string encode_npy(const Array& array) {
  constexpr size_t kPreamble = 10;
  constexpr size_t kAlignment = 64;
  std::string header =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                  element_size(array.type) == 1 ? '|' : '<', npy_code(array.type),
                  fmt::join(array.shape, ", "), array.shape.size() == 1 ? "," : "");
  header.append(kAlignment - 1 - ((kPreamble + header.size()) % kAlignment), ' ');
  header += '\n';
  std::string out = "\x93NUMPY";
  out += {1, 0, static_cast<char>(header.size() % 256), static_cast<char>(header.size() / 256)};
  return out + header + array.bytes;
}

}  // namespace lockstep
