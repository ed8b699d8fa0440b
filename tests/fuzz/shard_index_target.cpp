// HDF5 is shown a shard only once its seal has been verified, so random damage never gets as far as
// the index. An input therefore describes a store, which is written and sealed: its kind and count
// of items, a byte each, and for each column of the index a type, a length, a width and the data.
// Four more bytes, if there are any, choose a byte of the sealed shard to damage. That is
// format 1. An input that starts with `kOwnIndex` is the count of items, axes and fields, a byte
// each, and then the index of format 2.
#include <array>
#include <cmath>
#include <cstring>
#include <memory>

#include "core/checksum.h"
#include "core/shape_limits.h"
#include "fuzz/target.h"
#include "media/bytes.h"
#include "store/hdf5.h"
#include "store/records.h"
#include "store/shard.h"
#include "store/store.h"

namespace lockstep::fuzz {
namespace {

constexpr ShardLayout kFuzzedLayout{24};
constexpr char kOwnIndex = '2';
constexpr std::array kIndexColumns = {"name",  "encoding", "offset", "size",
                                      "shape", "label",    "peak"};
enum ColumnType : uint8_t { kText, kUnsigned, kSigned, kFloat, kByte, kLooseText, kColumnTypes };

// Past its end, an input reads as zeros.
std::string take_bytes(std::string_view& input, size_t size) {
  std::string bytes(input.substr(0, size));
  input.remove_prefix(bytes.size());
  bytes.resize(size);
  return bytes;
}

hsize_t take_number(std::string_view& input, size_t size = 1) {
  return little_at(take_bytes(input, size), 0, size);
}

void write_fuzzed_column(hid_t group, const char* name, std::string_view& input) {
  const hsize_t kind = take_number(input) % kColumnTypes;
  const std::array<hsize_t, 2> shape = {take_number(input) % 8, take_number(input) % 40};
  const std::array<hid_t, kColumnTypes> types = {H5T_C_S1,       H5T_STD_U64LE, H5T_STD_I64LE,
                                                 H5T_IEEE_F32LE, H5T_STD_U8LE,  H5T_C_S1};
  const Hdf5Id type(H5Tcopy(types.at(kind)));
  if (kind == kText) hdf5_checked(H5Tset_size(type, std::max<size_t>(shape[1], 1)));
  if (kind == kLooseText) hdf5_checked(H5Tset_size(type, H5T_VARIABLE));
  const Hdf5Id space(H5Screate_simple(kind == kText ? 1 : 2, shape.data(), nullptr));
  const Hdf5Id dataset(H5Dcreate2(group, name, type, space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
  const auto elements = static_cast<size_t>(H5Sget_simple_extent_npoints(space));
  if (elements == 0) return;
  const std::vector<const char*> pointers(elements, "uint8");
  const std::string data =
      kind == kLooseText ? "" : take_bytes(input, elements * H5Tget_size(type));
  const void* values = kind == kLooseText ? static_cast<const void*>(pointers.data()) : data.data();
  hdf5_checked(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values));
}

// HDF5 leaves a file's user block alone, so there the seal and the items' bytes can go.
std::string unsealed_shard(std::string_view& input) {
  const fs::path path = scratch_folder() / "unsealed.h5";
  fs::remove(path);
  {
    const Hdf5Lock lock;
    const Hdf5Id creation(H5Pcreate(H5P_FILE_CREATE));
    hdf5_checked(H5Pset_userblock(creation, 2 * ShardLayout::kBytesStart));
    const Hdf5Id file(H5Fcreate(path.c_str(), H5F_ACC_EXCL, creation, hdf5_unlocked_access()));
    const Hdf5Id group(H5Gcreate2(file, "index", H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
    for (const char* name : kIndexColumns) write_fuzzed_column(group, name, input);
  }
  std::string bytes = read_file(path);
  const uint64_t sum = checksum(&bytes[ShardLayout::kBytesStart], kFuzzedLayout.bytes);
  bytes.replace(kFuzzedLayout.checksums_start(), sizeof sum, little(8, {sum}));
  bytes.replace(ShardLayout::kSealStart, 24,
                little(8, {ShardLayout::kMagic, 1, kFuzzedLayout.bytes}));
  return bytes;
}

void check_store_items(const Store& store) {
  std::vector<uint8_t> buffer;
  for (int64_t item = 0; item < store.size(); ++item) {
    require(store.fields(item).size() == store.settings().fields.size(), "no field is missing");
    require(store.label(item) >= kNoLabel, "labels count from 0");
    require(std::isfinite(store.peak(item)) && store.peak(item) >= 0, "a peak is a magnitude");
    require(store.shape(item).size() <= kMaxAxes, "axes are limited");
    double elements = 1;
    for (const int64_t side : store.shape(item)) elements *= static_cast<double>(side);
    const auto width = static_cast<double>(element_size(store.encoding(item)));
    const auto bytes = static_cast<double>(store.read(item, buffer).size());
    require(width == 0 ? elements > 0 : elements * width == bytes, "an item's bytes fit its shape");
  }
}

// Not by `write_manifest`, which waits for the disk.
void write_fuzzed_manifest(StoreKind kind, uint64_t items, uint64_t bytes, size_t file_size,
                           uint64_t seal, std::string_view fields = "",
                           std::string_view facts = "") {
  scratch_file(
      std::string(kManifestName),
      fmt::format(
          R"({{"format":"lockstep-store","version":2,"kind":"{0}","items":{1},"fields":[{6}],)"
          R"("sample_rate":8000,"label_names":[],"options":{{}},"tallies":{{}},)"
          R"("moments":[],"rejected":[],"identity":"","shards":[{{"file":"{2}",{7})"
          R"("fingerprint":"","items":{1},"bytes":{3},"file_size":{4},"checksum":"{5}"}}]}})",
          name_of(kind), items, shard_name(0), bytes, file_size, to_hex(seal), fields, facts));
}

bool run_own_index(std::string_view input) {
  const uint64_t items = 1 + (take_number(input) % 8);
  const uint64_t axes = take_number(input) % (kMaxAxes + 1);
  const bool has_field = take_number(input) % 2 == 1;
  const std::string bytes = std::string(kFuzzedLayout.bytes, 'x').append(input.substr(0, 4000));
  const std::string file = std::string(ShardLayout::kSealStart, '\0') +
                           little(8, {ShardLayout::kMagic, 2, bytes.size(), 0}) + bytes +
                           little(8, {checksum(bytes.data(), bytes.size())});
  scratch_file(shard_name(0), file);
  write_fuzzed_manifest(
      StoreKind::kArray, items, bytes.size(), file.size(), 0, has_field ? R"("f")" : "",
      fmt::format(R"("item_bytes":{},"axes":{},"are_numbers":[{}],"extremes":["0 uint8 0"],)",
                  kFuzzedLayout.bytes, axes, has_field ? "false" : ""));
  return accepts([] {
    const Store store(scratch_folder());
    check_store_items(store);
    store.for_each_record(ItemSet::all(store.size()), [](int64_t, const ItemRecord&) {});
    store.for_each_hashes(std::array{kContentHash}, [](int64_t, std::span<const uint64_t>) {});
  });
}

std::string own_index_seed() {
  const ShardIndex index{
      {"a", "b.npy"}, {0, 12},       {12, 12}, {Encoding::kInt16, Encoding::kFloat32},
      {{2, 3}, {3}},  {3, kNoLabel}, {1, 0},   {5, 6},
      {{"", "text"}}};
  IndexFacts facts;
  return kOwnIndex + little(1, {1, 2, 1}) + encode_records(index, facts);
}

bool run_shard_index(std::string_view input) {
  if (input.starts_with(kOwnIndex)) return run_own_index(input.substr(1));
  const auto kind = static_cast<StoreKind>(take_number(input) % 3);
  const auto items = static_cast<int64_t>(take_number(input) % 8);
  std::string bytes = unsealed_shard(input);
  const uint64_t seal = kFuzzedLayout.checksum_of(InputFile(scratch_file(shard_name(0), bytes)));
  bytes.replace(ShardLayout::kBytesStart - sizeof seal, sizeof seal, little(8, {seal}));
  const size_t place = take_number(input, 3) % bytes.size();
  const auto damage = static_cast<char>(take_number(input));
  bytes[place] = static_cast<char>(bytes[place] ^ damage);
  scratch_file(shard_name(0), bytes);

  write_fuzzed_manifest(kind, items, kFuzzedLayout.bytes, bytes.size(), seal);
  std::unique_ptr<Store> store;
  if (!accepts([&] { store = std::make_unique<Store>(scratch_folder()); })) return false;
  if (damage != 0) {
    require(!accepts([&] { verify_shard(store->folder(), store->manifest().shards[0]); }),
            "every damaged byte is noticed");
    return false;
  }
  require(store->size() == items, "the index has the manifest's count of items");
  check_store_items(*store);
  return true;
}

// Two items of twelve bytes.
std::string shard_seed(StoreKind kind, const std::string& encoding, const std::string& shape) {
  return little(1, {static_cast<uint64_t>(kind), 2}) +  //
         little(1, {kText, 2, 1}) + "ab" +              //
         little(1, {kText, 2, 8}) + repeated(encoding + std::string(8 - encoding.size(), '\0'), 2) +
         little(1, {kUnsigned, 2, 1}) + little(8, {0, 12}) +          //
         little(1, {kUnsigned, 2, 1}) + little(8, {12, 12}) +         //
         little(1, {kSigned, 2, shape.size() / 8}) + shape + shape +  //
         little(1, {kSigned, 2, 1}) + little(8, {3, UINT64_MAX}) +    //
         little(1, {kFloat, 2, 1}) + little(4, {0x3f800000, 0}) + little(4, {0});
}

std::vector<std::string> shard_index_seeds() {
  return {shard_seed(StoreKind::kAudio, "int16", little(8, {1, 6})),
          shard_seed(StoreKind::kImage, "uint8", little(8, {3, 2, 2})),
          shard_seed(StoreKind::kImage, "jpeg", little(8, {3, 40, 30})),
          shard_seed(StoreKind::kArray, "float32", little(8, {3, UINT64_MAX})), own_index_seed()};
}

}  // namespace

Target shard_index_target() {
  using namespace std::string_view_literals;
  return {
      "shard_index",
      run_shard_index,
      shard_index_seeds,
      {"bool\0"sv, "int64\0"sv, "float16\0"sv, "png\0"sv, "\0\0\0\0\0\0\0\0"sv,
       "\xff\xff\xff\xff\xff\xff\xff\xff", "\xff\xff\xff\xff\xff\xff\xff\x7f", "\0\0\xc0\x7f"sv}};
}

}  // namespace lockstep::fuzz
