#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "media/format.h"

/// An array file that cannot be read is an `InputError` whose message is the reason
/// alone, unless a function says otherwise.
namespace lockstep {

enum class ElementType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kFloat16,
  kFloat32,
  kFloat64,
};

int64_t element_size(ElementType type);
std::string_view element_name(ElementType type);  ///< NumPy's name, such as "float32".
std::string_view npy_code(ElementType type);      ///< NumPy's code, such as "f4".
std::optional<ElementType> element_type_coded(std::string_view code);

struct Array {
  ElementType type = ElementType::kFloat32;
  std::vector<int64_t> shape;
  std::string bytes;  ///< The elements, always row-major and little-endian.

  int64_t size() const { return static_cast<int64_t>(bytes.size()) / element_size(type); }
  std::vector<double> values() const;
};

/// Returns the bytes that an array of this shape takes. Overflow is an `InputError`.
int64_t array_bytes(ElementType type, const std::vector<int64_t>& shape);

/// One array in a file, read whole or some rows at a time. One thread at a time may use it.
class ArrayReader {
 public:
  virtual ~ArrayReader() = default;

  ElementType type() const { return type_; }
  const std::vector<int64_t>& shape() const { return shape_; }

  Array read(const DecodeLimits& limits = {});
  /// Reads `count` rows of the first axis. Compressed files are best read in order.
  Array read_rows(int64_t first, int64_t count, const DecodeLimits& limits = {});

 protected:
  /// Fills `out` with `count` rows, row-major and little-endian. A scalar is one row.
  virtual void fill(int64_t first, int64_t count, char* out, const DecodeLimits& limits) = 0;

  ElementType type_ = ElementType::kFloat32;
  std::vector<int64_t> shape_;
};

/// Returns the index of `key` in `keys`. The key may be empty if the file has just one array.
size_t choose_array(const std::vector<std::string>& keys, const std::string& key);

/// Opens an NPY, NPZ or IDX file, reading only its header. `key` chooses within an NPZ file.
std::unique_ptr<ArrayReader> open_array(const fs::path& file, const std::string& key = "");

/// Reads a whole array from an NPY, NPZ or IDX file, whose name starts any error.
Array read_array(const fs::path& file, const std::string& key = "",
                 const DecodeLimits& limits = {});

/// Returns the bytes of an NPY file of version 1.0.
std::string encode_npy(const Array& array);

}  // namespace lockstep
