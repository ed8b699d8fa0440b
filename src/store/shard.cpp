#include "store/shard.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/checksum.h"
#include "core/file_system.h"
#include "core/shape_limits.h"
#include "store/hdf5.h"

namespace lockstep {
namespace {

std::string describe_damage(const fs::path& file, std::string_view reason) {
  return fmt::format(
      "the shard {} is damaged: {}; restore it from a copy, or delete it and run the same "
      "`lockstep pack` again",
      file.string(), reason);
}

ShardLayout::Seal read_seal(const InputFile& file) {
  if (file.size() < ShardLayout::kBytesStart) fail_damaged(file.path(), "it is truncated");
  ShardLayout::Seal seal{};
  file.read(ShardLayout::kSealStart, &seal, sizeof seal);
  if (seal.magic != ShardLayout::kMagic) fail_damaged(file.path(), "it lacks lockstep's seal");
  if (seal.version > kStoreVersion) {
    fail_input("the shard {} has format version {}, but this lockstep reads up to {}; upgrade it",
               file.path().string(), seal.version, kStoreVersion);
  }
  if (seal.bytes > file.size() || ShardLayout{seal.bytes}.index_start() > file.size()) {
    fail_damaged(file.path(), "it is truncated");
  }
  return seal;
}

void verify_seal(const InputFile& file, const ShardLayout::Seal& seal) {
  if (ShardLayout{seal.bytes}.checksum_of(file) != seal.checksum) {
    fail_damaged(file.path(), "its index does not match its checksum");
  }
}

/// A two-dimensional dataset, or a one-dimensional one of width 1. A string counts as its bytes.
template <class T>
struct Column {
  std::vector<T> values;
  size_t width = 1;

  std::span<const T> row(size_t index) const {
    return std::span(values).subspan(index * width, width);
  }
};

// HDF5 would convert any number to any other, follow a dataset into other files, and hand over
// strings of variable length as pointers.
void check_column_type(hid_t dataset, hid_t stored, hid_t wanted, const char* name) {
  const Hdf5Id properties(H5Dget_create_plist(dataset));
  const bool fits = H5Tget_class(wanted) == H5T_STRING
                        ? H5Tget_class(stored) == H5T_STRING && H5Tis_variable_str(stored) == 0
                        : H5Tequal(stored, wanted) > 0;
  if (!fits || H5Pget_layout(properties) != H5D_CONTIGUOUS ||
      H5Pget_external_count(properties) != 0) {
    fail("its dataset {} has the wrong type or layout", name);
  }
}

template <class T>
Column<T> read_column(hid_t file, const char* name, hid_t wanted, size_t rows, size_t widest = 1) {
  const Hdf5Id dataset(H5Dopen2(file, name, H5P_DEFAULT));
  const Hdf5Id space(H5Dget_space(dataset));
  const Hdf5Id type(H5Dget_type(dataset));
  check_column_type(dataset, type, wanted, name);
  const auto elements = static_cast<size_t>(hdf5_checked(H5Sget_simple_extent_npoints(space)));
  hsize_t file_size = 0;
  hdf5_checked(H5Fget_filesize(file, &file_size));
  if (elements > file_size / H5Tget_size(type) || (rows == 0 ? elements : elements % rows) != 0 ||
      elements < rows || elements > rows * widest) {
    fail("its dataset {} has the wrong size", name);
  }
  Column<T> column;
  if (rows == 0) return column;
  column.values.resize(elements * H5Tget_size(type) / sizeof(T));
  column.width = column.values.size() / rows;
  hdf5_checked(H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, column.values.data()));
  return column;
}

std::string_view text_of(std::span<const char> padded) {
  return {padded.data(), strnlen(padded.data(), padded.size())};
}

ShardIndex read_index(hid_t file, size_t items) {
  ShardIndex index;
  index.offsets = read_column<uint64_t>(file, "index/offset", H5T_NATIVE_UINT64, items).values;
  index.sizes = read_column<uint64_t>(file, "index/size", H5T_NATIVE_UINT64, items).values;
  index.labels = read_column<int64_t>(file, "index/label", H5T_NATIVE_INT64, items).values;
  index.peaks = read_column<float>(file, "index/peak", H5T_NATIVE_FLOAT, items).values;
  const auto names = read_column<char>(file, "index/name", H5T_C_S1, items);
  const auto encodings = read_column<char>(file, "index/encoding", H5T_C_S1, items);
  const auto shapes = read_column<int64_t>(file, "index/shape", H5T_NATIVE_INT64, items, kMaxAxes);
  for (size_t item = 0; item < items; ++item) {
    index.names.emplace_back(text_of(names.row(item)));
    const auto encoding = encoding_named(text_of(encodings.row(item)));
    if (!encoding) fail("\"{}\" is no encoding", text_of(encodings.row(item)));
    index.encodings.push_back(*encoding);
    const auto shape = shapes.row(item);
    index.shapes.emplace_back(shape.begin(), std::ranges::find(shape, -1));
  }
  return index;
}

/// Calls `read` with the open HDF5 file, whose seal has been verified.
template <class Read>
auto with_hdf5(const fs::path& path, Read read) {
  try {
    return with_retries([&] {
      const Hdf5Lock lock;
      const Hdf5Id file(H5Fopen(path.c_str(), H5F_ACC_RDONLY, hdf5_unlocked_access()));
      return read(file);
    });
  } catch (const FileSystemError& error) {
    throw FileSystemError(fmt::format("cannot read {}: {}", path.string(), error.what()));
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    fail_damaged(path, error.what());
  }
}

}  // namespace

void fail_damaged(const fs::path& file, std::string_view reason) {
  throw InputError(describe_damage(file, reason));
}

void check_items(const ShardIndex& index, uint64_t bytes) {
  for (size_t item = 0; item < index.names.size(); ++item) {
    // Items lie end to end.
    const uint64_t start = item == 0 ? 0 : index.offsets[item - 1] + index.sizes[item - 1];
    if (index.offsets[item] != start || index.sizes[item] > bytes - start ||
        !fits_bytes(index.encodings[item], index.shapes[item], index.sizes[item])) {
      fail_input("the place or shape of {} does not fit its bytes", index.names[item]);
    }
    if (index.labels[item] < kNoLabel || !std::isfinite(index.peaks[item]) ||
        index.peaks[item] < 0) {
      fail_input("{} cannot have the label {} and the peak {}", index.names[item],
                 index.labels[item], index.peaks[item]);
    }
  }
}

uint64_t ShardLayout::checksum_of(const InputFile& file) const {
  Checksum sum;
  std::vector<char> buffer(size_t{1} << 16U);
  const auto add = [&](uint64_t start, uint64_t end) {
    for (; start < end; start += buffer.size()) {
      const size_t size = std::min<uint64_t>(buffer.size(), end - start);
      file.read(start, buffer.data(), size);
      sum.add(buffer.data(), size);
    }
  };
  add(0, kSealStart + offsetof(Seal, checksum));
  add(index_start(), file.size());
  return sum.value();
}

std::unique_ptr<InputFile> open_shard(const fs::path& store, const Manifest::Shard& shard) {
  const fs::path path = store / shard.file;
  if (type_of_path(path) == fs::file_type::not_found) {
    fail_input("the shard {} is missing; restore it, or run the same `lockstep pack` again",
               path.string());
  }
  auto file = std::make_unique<InputFile>(path);
  if (file->size() != shard.file_size) {
    fail_damaged(path, fmt::format("it has {} bytes, but the manifest says {}", file->size(),
                                   shard.file_size));
  }
  const ShardLayout::Seal seal = read_seal(*file);
  if (seal.checksum != shard.checksum || seal.bytes != shard.bytes) {
    fail_damaged(path, "its checksum is not the one in the manifest");
  }
  return file;
}

bool has_shard_seal(const fs::path& file) {
  if (type_of_path(file) != fs::file_type::regular) return false;
  const InputFile input(file);
  uint64_t magic = 0;
  if (input.size() >= ShardLayout::kBytesStart) {
    input.read(ShardLayout::kSealStart, &magic, sizeof magic);
  }
  return magic == ShardLayout::kMagic;
}

ShardSummary read_shard_summary(const fs::path& file) {
  const InputFile input(file);
  const ShardLayout::Seal seal = read_seal(input);
  verify_seal(input, seal);
  ShardSummary summary = with_hdf5(file, [](hid_t opened) {
    return parse_shard_summary(text_of(read_column<char>(opened, "summary", H5T_C_S1, 1).values));
  });
  summary.file = file.filename().string();
  summary.file_size = input.size();
  summary.checksum = seal.checksum;
  return summary;
}

ShardIndex read_shard_index(const fs::path& store, const Manifest::Shard& shard) {
  const auto file = open_shard(store, shard);
  verify_seal(*file, read_seal(*file));
  return with_hdf5(file->path(), [&](hid_t opened) {
    ShardIndex index = read_index(opened, static_cast<size_t>(shard.items));
    check_items(index, shard.bytes);
    return index;
  });
}

void verify_shard(const fs::path& store, const Manifest::Shard& shard) {
  constexpr uint64_t kBlocksAtOnce = 1024;
  read_shard_index(store, shard);
  const auto file = open_shard(store, shard);
  const ShardLayout layout{shard.bytes};
  std::vector<uint8_t> blocks(kBlocksAtOnce * ShardLayout::kBlock);
  std::vector<uint64_t> checksums(kBlocksAtOnce);
  for (uint64_t first = 0; first < layout.blocks(); first += kBlocksAtOnce) {
    const uint64_t start = first * ShardLayout::kBlock;
    const uint64_t size = std::min<uint64_t>(blocks.size(), layout.bytes - start);
    file->read(ShardLayout::kBytesStart + start, blocks.data(), size);
    file->read(layout.checksums_start() + (first * sizeof(uint64_t)), checksums.data(),
               ShardLayout{size}.blocks() * sizeof(uint64_t));
    verify_blocks(file->path(), first, {blocks.data(), size}, checksums.data());
  }
}

void verify_blocks(const fs::path& file, uint64_t first_block, std::span<const uint8_t> blocks,
                   const void* checksums) {
  for (uint64_t block = 0; block < ShardLayout{blocks.size()}.blocks(); ++block) {
    const auto rest = blocks.subspan(block * ShardLayout::kBlock);
    uint64_t expected = 0;
    std::memcpy(&expected, static_cast<const char*>(checksums) + (block * sizeof expected),
                sizeof expected);
    if (checksum(rest.data(), std::min<uint64_t>(rest.size(), ShardLayout::kBlock)) != expected) {
      const std::string name = fmt::format("block {}", first_block + block);
      throw DamagedBlock(describe_damage(file, name + " does not match its checksum"),
                         fmt::format("{} of {}", name, file.string()));
    }
  }
}

}  // namespace lockstep
