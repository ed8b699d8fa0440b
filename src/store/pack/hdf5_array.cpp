#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "core/file_system.h"
#include "store/hdf5.h"
#include "store/pack/source.h"

namespace lockstep {
namespace {

std::vector<std::string> datasets_of(hid_t file) {
  std::vector<std::string> names;
  const auto note = [](hid_t group, const char* name, const H5L_info_t* /*link*/, void* out) {
    const hid_t object = H5Oopen(group, name, H5P_DEFAULT);
    if (object < 0) return hdf5_machine_fault() != 0 ? -1 : 0;  // A dangling link is skipped.
    if (H5Iget_type(object) == H5I_DATASET) {
      static_cast<std::vector<std::string>*>(out)->emplace_back(name);
    }
    return H5Oclose(object);
  };
  hdf5_checked(H5Lvisit(file, H5_INDEX_NAME, H5_ITER_INC, note, &names));
  return names;
}

std::optional<ElementType> hdf5_element_type(hid_t type) {
  const size_t size = H5Tget_size(type);
  switch (H5Tget_class(type)) {
    case H5T_INTEGER:
      return element_type_coded(
          fmt::format("{}{}", H5Tget_sign(type) == H5T_SGN_NONE ? 'u' : 'i', size));
    case H5T_FLOAT:
      // Two bytes with another exponent are bfloat16, which float32 holds exactly.
      return element_type_coded(
          fmt::format("f{}", size == 2 && H5Tget_ebias(type) != 15 ? 4 : size));
    case H5T_ENUM:  // h5py writes booleans as an enum.
      if (size == 1 && H5Tget_nmembers(type) == 2 && H5Tget_member_index(type, "TRUE") >= 0) {
        return ElementType::kBool;
      }
      return std::nullopt;
    default:
      return std::nullopt;
  }
}

// What was never written reads as zeros, so a tiny file can claim any size.
void require_written(hid_t dataset, hid_t space, const std::vector<int64_t>& shape) {
  const Hdf5Id layout(H5Dget_create_plist(dataset));
  if (H5Pget_layout(layout) == H5D_CONTIGUOUS && H5Dget_storage_size(dataset) == 0) {
    fail_input("empty: its dataset of shape [{}] was never written", fmt::join(shape, ", "));
  }
  if (H5Pget_layout(layout) != H5D_CHUNKED) return;
  std::vector<hsize_t> chunk(shape.size());
  hdf5_checked(H5Pget_chunk(layout, static_cast<int>(chunk.size()), chunk.data()));
  hsize_t needed = 1;
  for (size_t d = 0; d < shape.size(); ++d) needed *= (shape[d] + chunk[d] - 1) / chunk[d];
  hsize_t written = 0;
  hdf5_checked(H5Dget_num_chunks(dataset, space, &written));
  if (written >= needed) return;
  fail_input("truncated: only {} of the {} chunks of its dataset of shape [{}] were written",
             written, needed, fmt::join(shape, ", "));
}

class Hdf5ArrayReader : public ArrayReader {
 public:
  Hdf5ArrayReader(fs::path path, const std::string& key)
      : path_(std::move(path)), key_(key.starts_with('/') ? key.substr(1) : key) {
    with_dataset([] {});
  }
  Hdf5ArrayReader(const Hdf5ArrayReader&) = delete;
  Hdf5ArrayReader& operator=(const Hdf5ArrayReader&) = delete;
  ~Hdf5ArrayReader() override {
    const Hdf5Lock lock;
    dataset_.reset();
  }

 private:
  // After a fault of the machine the file is opened again. Any other failure is the file's fault.
  template <class Step>
  void with_dataset(const Step& step) {
    with_retries([&] {
      const Hdf5Lock lock;
      try {
        if (!dataset_) open();
        step();
      } catch (const TransientError& error) {
        dataset_.reset();
        throw TransientError(fmt::format("cannot read {}: {}", path_.string(), error.what()));
      } catch (const FileSystemError& error) {
        throw FileSystemError(fmt::format("cannot read {}: {}", path_.string(), error.what()));
      } catch (const InputError&) {
        throw;
      } catch (const Error& error) {
        fail_input("damaged or unsupported: {}", error.what());
      }
    });
  }

  void open() {
    // The cache holds a row's chunks, or each would be unpacked again for every read.
    constexpr size_t kCacheSlots = 10'007;
    constexpr size_t kCacheBytes = 256U << 20U;
    const Hdf5Id access = hdf5_unlocked_access();
    hdf5_checked(H5Pset_cache(access, 0, kCacheSlots, kCacheBytes, 1));
    const Hdf5Id file(H5Fopen(path_.c_str(), H5F_ACC_RDONLY, access));
    const std::vector<std::string> names = datasets_of(file);
    Hdf5Id dataset(H5Dopen2(file, names[choose_array(names, key_)].c_str(), H5P_DEFAULT));

    const auto type = hdf5_element_type(Hdf5Id(H5Dget_type(dataset)));
    if (!type) fail_input("unsupported: it holds no booleans, integers or floats of up to 64 bits");
    const Hdf5Id space(H5Dget_space(dataset));
    if (H5Sget_simple_extent_type(space) == H5S_NULL) fail_input("empty: its dataset has no shape");
    std::vector<hsize_t> sizes(hdf5_checked(H5Sget_simple_extent_ndims(space)));
    hdf5_checked(H5Sget_simple_extent_dims(space, sizes.data(), nullptr));
    if (!shape_.empty() &&
        (type_ != *type || !std::ranges::equal(shape_, sizes, [](int64_t a, hsize_t b) {
           return std::cmp_equal(a, b);
         }))) {
      throw FileSystemError("it was replaced while it was being read");
    }
    type_ = *type;
    shape_.assign(sizes.begin(), sizes.end());
    if (array_bytes(type_, shape_) > 0) require_written(dataset, space, shape_);
    dataset_.emplace(std::move(dataset));  // It keeps the file open.
  }

  Hdf5Id memory_type() const {
    Hdf5Id stored(H5Dget_type(*dataset_));
    if (type_ == ElementType::kBool) return stored;
    if (type_ == ElementType::kFloat16) {
      Hdf5Id little_endian(H5Tcopy(stored));
      hdf5_checked(H5Tset_order(little_endian, H5T_ORDER_LE));
      return little_endian;
    }
    // The table is in the order of `ElementType`; its entries for bool and float16 are unused.
    const std::array<hid_t, 12> types = {
        H5T_STD_U8LE,  H5T_STD_U8LE,  H5T_STD_I8LE,  H5T_STD_U16LE, H5T_STD_I16LE,  H5T_STD_U32LE,
        H5T_STD_I32LE, H5T_STD_U64LE, H5T_STD_I64LE, H5T_STD_U16LE, H5T_IEEE_F32LE, H5T_IEEE_F64LE};
    return Hdf5Id(H5Tcopy(types[static_cast<size_t>(type_)]));
  }

  void fill(int64_t first, int64_t count, char* out, const DecodeLimits& /*limits*/) override {
    with_dataset([&] {
      const Hdf5Id selection(H5Dget_space(*dataset_));
      std::vector<hsize_t> start(shape_.size());
      std::vector<hsize_t> sizes(shape_.begin(), shape_.end());
      if (!shape_.empty()) {
        start[0] = first;
        sizes[0] = count;
        hdf5_checked(H5Sselect_hyperslab(selection, H5S_SELECT_SET, start.data(), nullptr,
                                         sizes.data(), nullptr));
      }
      const Hdf5Id memory(H5Screate_simple(static_cast<int>(sizes.size()), sizes.data(), nullptr));
      hdf5_checked(H5Dread(*dataset_, memory_type(), memory, selection, H5P_DEFAULT, out));
    });
  }

  fs::path path_;
  std::string key_;
  std::optional<Hdf5Id> dataset_;
};

}  // namespace

std::unique_ptr<ArrayReader> open_source_array(const fs::path& file, const std::string& key) {
  const InputFile input(file);
  const Format format = sniff_format(input);
  if (format == Format::kHdf5) return std::make_unique<Hdf5ArrayReader>(file, key);
  if (input.size() > 0 && kind_of(format) != MediaKind::kArray) {
    fail_input("unsupported: its format is {}, and an array must be NPY, NPZ, HDF5 or IDX",
               format_name(format));
  }
  return open_array(file, key);
}

}  // namespace lockstep
