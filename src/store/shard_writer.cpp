#include "store/shard_writer.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <random>

#include "core/checksum.h"
#include "core/file_system.h"
#include "store/hdf5.h"
#include "store/records.h"
#include "store/shard.h"

// A contiguous HDF5 dataset must be given its size when it is made, which a stream does not know
// until it ends. So the bytes are written straight to the place where HDF5 will put the first
// datasets of an empty file, and the datasets are declared over them at the end.

namespace lockstep {
namespace {

constexpr size_t kFlushAt = size_t{1} << 20U;

/// With times left out, equal contents give equal files.
Hdf5Id timeless(hid_t property_class) {
  Hdf5Id properties(H5Pcreate(property_class));
  hdf5_checked(H5Pset_obj_track_times(properties, false));
  return properties;
}

Hdf5Id create_shard_file(const fs::path& path) {
  const Hdf5Id access = hdf5_unlocked_access();
  hdf5_checked(H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18));
  hdf5_checked(H5Pset_meta_block_size(access, ShardLayout::kSealStart));
  hdf5_checked(H5Pset_small_data_block_size(access, 0));
  return Hdf5Id(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, timeless(H5P_FILE_CREATE), access));
}

Hdf5Id create_dataset(hid_t parent, const char* name, hid_t type,
                      const std::vector<hsize_t>& shape) {
  const Hdf5Id properties = timeless(H5P_DATASET_CREATE);
  hdf5_checked(H5Pset_alloc_time(properties, H5D_ALLOC_TIME_EARLY));
  hdf5_checked(H5Pset_fill_time(properties, H5D_FILL_TIME_NEVER));
  const Hdf5Id space(H5Screate_simple(static_cast<int>(shape.size()), shape.data(), nullptr));
  return Hdf5Id(H5Dcreate2(parent, name, type, space, H5P_DEFAULT, properties, H5P_DEFAULT));
}

void declare_at(hid_t file, const char* name, hid_t type, hsize_t count, uint64_t offset) {
  const Hdf5Id dataset = create_dataset(file, name, type, {count});
  if (count > 0 && H5Dget_offset(dataset) != offset) {
    fail("this HDF5 library puts the dataset '{}' at byte {}, not {}; build with HDF5 1.14", name,
         H5Dget_offset(dataset), offset);
  }
}

void write_dataset(hid_t parent, const char* name, hid_t type, const std::vector<hsize_t>& shape,
                   const void* data) {
  Hdf5Id dataset = create_dataset(parent, name, type, shape);
  if (shape.empty() || shape[0] > 0) {
    hdf5_checked(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, data));
  }
  dataset.close();
}

Hdf5Id string_type(size_t width) {
  Hdf5Id type(H5Tcopy(H5T_C_S1));
  hdf5_checked(H5Tset_size(type, width));
  hdf5_checked(H5Tset_strpad(type, H5T_STR_NULLPAD));
  hdf5_checked(H5Tset_cset(type, H5T_CSET_UTF8));
  return type;
}

/// Returns the rows end to end, each padded to the longest, and that width.
template <class Row, class Element>
std::pair<std::vector<Element>, size_t> padded_rows(const std::vector<Row>& rows, Element filler) {
  size_t width = 1;
  for (const Row& row : rows) width = std::max(width, row.size());
  std::vector<Element> table(rows.size() * width, filler);
  for (size_t i = 0; i < rows.size(); ++i) std::ranges::copy(rows[i], &table[i * width]);
  return {std::move(table), width};
}

Hdf5Id create_group(hid_t parent, const std::string& name) {
  return Hdf5Id(
      H5Gcreate2(parent, name.c_str(), H5P_DEFAULT, timeless(H5P_GROUP_CREATE), H5P_DEFAULT));
}

// Groups are named by number, since a column's name may be any text.
void write_fields(hid_t parent, const std::vector<std::vector<std::string>>& fields) {
  const Hdf5Id all = create_group(parent, "fields");
  for (size_t i = 0; i < fields.size(); ++i) {
    std::string text;
    std::vector<uint64_t> ends;
    for (const std::string& cell : fields[i]) ends.push_back((text += cell).size());
    const Hdf5Id group = create_group(all, std::to_string(i));
    write_dataset(group, "text", H5T_STD_U8LE, {text.size()}, text.data());
    write_dataset(group, "end", H5T_STD_U64LE, {ends.size()}, ends.data());
  }
}

void write_index(hid_t file, const ShardIndex& index) {
  const Hdf5Id group = create_group(file, "index");
  const hsize_t items = index.names.size();
  std::vector<std::string_view> encoding_names;
  for (const Encoding encoding : index.encodings) encoding_names.push_back(name_of(encoding));
  const auto [names, name_width] = padded_rows(index.names, '\0');
  const auto [encodings, encoding_width] = padded_rows(encoding_names, '\0');
  const auto [shapes, axes] = padded_rows(index.shapes, int64_t{-1});
  write_dataset(group, "name", string_type(name_width), {items}, names.data());
  write_dataset(group, "offset", H5T_STD_U64LE, {items}, index.offsets.data());
  write_dataset(group, "size", H5T_STD_U64LE, {items}, index.sizes.data());
  write_dataset(group, "encoding", string_type(encoding_width), {items}, encodings.data());
  write_dataset(group, "shape", H5T_STD_I64LE, {items, axes}, shapes.data());
  write_dataset(group, "label", H5T_STD_I64LE, {items}, index.labels.data());
  write_dataset(group, "peak", H5T_IEEE_F32LE, {items}, index.peaks.data());
  if (!index.fields.empty()) write_fields(group, index.fields);
}

uint64_t content_of(const PackedItem& item) {
  Checksum sum;
  sum.add(item.name);
  sum.add(fmt::format("{}{} {} [{}]", '\0', name_of(item.encoding), item.label,
                      fmt::join(item.shape, ",")));
  sum.add(item.bytes);
  for (const std::string& text : item.fields)
    sum.add(fmt::format("{}{} {}", '\0', text.size(), text));
  return sum.value();
}

}  // namespace

struct ShardWriter::State {
  fs::path path;
  fs::path aside;
  int descriptor = -1;
  std::optional<Hdf5Id> file;

  ShardSummary summary;
  ShardIndex index;
  std::vector<uint64_t> block_checksums;
  std::string pending;  ///< The bytes after the last checksummed block.

  ~State() {
    if (file) {
      const Hdf5Lock lock;
      file.reset();
    }
    if (descriptor >= 0) ::close(descriptor);
    if (!aside.empty()) ::unlink(aside.c_str());
  }

  [[noreturn]] void fail_to_write(std::string_view reason) const {
    fail("cannot write {}: {}", path.string(), reason);
  }

  template <class Action>
  void with_hdf5(Action action) const {
    try {
      const Hdf5Lock lock;
      action();
    } catch (const TransientError& error) {
      throw TransientError(fmt::format("cannot write {}: {}", path.string(), error.what()));
    } catch (const Error& error) {
      fail_to_write(error.what());
    }
  }

  void write_at(uint64_t offset, const void* data, size_t size) const {
    for (size_t done = 0; done < size;) {
      const ssize_t written = ::pwrite(descriptor, static_cast<const char*>(data) + done,
                                       size - done, static_cast<off_t>(offset + done));
      if (written < 0 && errno != EINTR) fail_on_path("write", path);
      done += static_cast<size_t>(std::max<ssize_t>(written, 0));
    }
  }

  void flush() {
    write_at(ShardLayout::kBytesStart + (block_checksums.size() * ShardLayout::kBlock),
             pending.data(), pending.size());
    for (size_t at = 0; at < pending.size(); at += ShardLayout::kBlock) {
      const size_t size = std::min<size_t>(ShardLayout::kBlock, pending.size() - at);
      block_checksums.push_back(checksum(&pending[at], size));
    }
    pending.clear();
  }

  void append(std::string_view bytes) {
    summary.bytes += bytes.size();
    while (!bytes.empty()) {
      const std::string_view part = bytes.substr(0, kFlushAt - pending.size());
      pending += part;
      bytes.remove_prefix(part.size());
      if (pending.size() == kFlushAt) flush();
    }
  }

  void finish_hdf5(const ShardLayout& layout, const std::string& json) {
    declare_at(*file, "seal", H5T_STD_U64LE, sizeof(ShardLayout::Seal) / sizeof(uint64_t),
               ShardLayout::kSealStart);
    declare_at(*file, "bytes", H5T_STD_U8LE, layout.bytes, ShardLayout::kBytesStart);
    declare_at(*file, "checksums", H5T_STD_U64LE, layout.blocks(), layout.checksums_start());
    write_index(*file, index);
    write_dataset(*file, "summary", string_type(json.size()), {}, json.data());
    file->close();
  }
};

ShardWriter::ShardWriter(fs::path file) : state_(std::make_unique<State>()) {
  State& state = *state_;
  state.path = std::move(file);
  fs::path aside;
  state.descriptor = retried_call("write", state.path, [&] {
    // The name is random, since process ids repeat between the hosts that share a disk.
    aside = state.path.parent_path() / fmt::format(".writing-{}-{:08x}{:08x}",
                                                   state.path.stem().string(),
                                                   std::random_device()(), std::random_device()());
    return ::open(aside.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  });
  if (state.descriptor < 0) fail_on_path("write", state.path);
  state.aside = aside;
  with_retries([&] { state.with_hdf5([&] { state.file.emplace(create_shard_file(aside)); }); });
}

ShardWriter::~ShardWriter() = default;

void ShardWriter::add(const PackedItem& item) {
  State& state = *state_;
  if (state.index.names.empty()) state.index.fields.resize(item.fields.size());
  if (item.fields.size() != state.index.fields.size())
    state.fail_to_write("its items' fields differ");
  for (size_t i = 0; i < item.fields.size(); ++i) state.index.fields[i].push_back(item.fields[i]);
  state.index.contents.push_back(content_hash(item.encoding, item.shape, item.bytes));
  state.index.names.push_back(item.name);
  state.index.offsets.push_back(state.summary.bytes);
  state.index.sizes.push_back(item.bytes.size());
  state.index.encodings.push_back(item.encoding);
  state.index.shapes.push_back(item.shape);
  state.index.labels.push_back(item.label);
  state.index.peaks.push_back(item.peak);

  state.summary.items += 1;
  state.summary.content = join_contents(state.summary.content, content_of(item), 1);
  merge_moments(state.summary.moments, item.moments);
  state.append(item.bytes);
}

ShardSummary ShardWriter::commit(ShardOrigin origin) {
  State& state = *state_;
  const size_t fields = origin.settings.fields.size();
  if (state.index.names.empty()) state.index.fields.resize(fields);
  if (state.index.fields.size() != fields) state.fail_to_write("its items lack the store's fields");
  state.summary.origin = std::move(origin);
  check_items(state.index, state.summary.bytes);
  state.append(encode_records(state.index, state.summary.index.emplace()));
  const ShardLayout layout{state.summary.bytes};
  const std::string json = to_json(state.summary);
  state.flush();
  state.write_at(layout.checksums_start(), state.block_checksums.data(),
                 layout.blocks() * sizeof(uint64_t));
  state.with_hdf5([&] { state.finish_hdf5(layout, json); });

  ShardLayout::Seal seal{ShardLayout::kMagic, kStoreVersion, layout.bytes, 0};
  state.write_at(ShardLayout::kSealStart, &seal, sizeof seal);
  const InputFile written(state.aside);
  seal.checksum = layout.checksum_of(written);
  state.write_at(ShardLayout::kSealStart, &seal, sizeof seal);

  // Network file systems report a full disk as late as the close.
  if (::fsync(state.descriptor) != 0 || ::close(std::exchange(state.descriptor, -1)) != 0) {
    fail_on_path("write", state.path);
  }
  rename_file(state.aside, state.path);
  state.aside.clear();
  sync_path(fs::absolute(state.path).parent_path());

  // The summary is parsed from its text, so that a fresh shard and a kept one give one manifest.
  ShardSummary summary = parse_shard_summary(json);
  summary.file = state.path.filename().string();
  summary.file_size = written.size();
  summary.checksum = seal.checksum;
  return summary;
}

}  // namespace lockstep
