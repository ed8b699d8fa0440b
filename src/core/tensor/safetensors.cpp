#include "core/tensor/safetensors.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>

#include "core/checksum.h"
#include "core/error.h"
#include "core/file_system.h"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr std::pair<const char*, at::ScalarType> kSafetensorsTypes[] = {
    {"F64", at::kDouble}, {"I64", at::kLong},      {"F32", at::kFloat}, {"I32", at::kInt},
    {"F16", at::kHalf},   {"BF16", at::kBFloat16}, {"I16", at::kShort}, {"I8", at::kChar},
    {"U8", at::kByte},    {"BOOL", at::kBool}};

at::ScalarType type_named(const std::string& dtype) {
  for (const auto& [name, type] : kSafetensorsTypes) {
    if (dtype == name) return type;
  }
  fail_input("safetensors type {} is not supported", dtype);
}

const char* name_of_type(at::ScalarType scalar_type) {
  for (const auto& [name, type] : kSafetensorsTypes) {
    if (scalar_type == type) return name;
  }
  fail("safetensors cannot hold a tensor of type {}", c10::toString(scalar_type));
}

}  // namespace

SafetensorsFile::SafetensorsFile(const fs::path& path) : file_(path) {
  try {
    uint64_t length = 0;
    if (file_.size() < sizeof length) fail_input("it has only {} bytes", file_.size());
    file_.read(0, &length, sizeof length);
    if (length > std::min(SafetensorsHeader::kMaxBytes, file_.size() - sizeof length)) {
      const bool pickled = (length & 0xffffU) == 0x4b50 || (length & 0xffU) == 0x80;
      fail_input("{}", pickled ? "it looks like torch.save's; use safetensors.torch.save_file"
                               : "its header is longer than the file or than 100 MB");
    }
    std::string json(length, '\0');
    file_.read(sizeof length, json.data(), length);
    data_start_ = sizeof length + length;
    header_ = SafetensorsHeader::parse(json, file_.size() - data_start_);
  } catch (const InputError& error) {
    fail_input("{} is not a valid safetensors file: {}", path.string(), error.what());
  }
}

const SafetensorsHeader::Entry& SafetensorsFile::entry(const std::string& name) const {
  if (!has(name)) fail_input("{} has no tensor '{}'", path().string(), name);
  return header_.tensors.at(name);
}

at::Tensor SafetensorsFile::read(const std::string& name) const {
  at::Tensor tensor = at::empty(entry(name).shape, type_named(entry(name).dtype));
  read_into(name, tensor);
  return tensor;
}

void SafetensorsFile::read_into(const std::string& name, const at::Tensor& target) const {
  const auto& stored = entry(name);
  if (target.sizes() != at::IntArrayRef(stored.shape)) {
    fail_input("'{}' in {} has the shape {}, but must have {}", name, path().string(),
               format_shape(stored.shape), format_shape(target.sizes()));
  }
  if (target.is_cpu() && target.is_contiguous() && target.dtype() == type_named(stored.dtype)) {
    file_.read(data_start_ + stored.begin, target.data_ptr(), stored.end - stored.begin);
  } else {
    target.detach().copy_(read(name));
  }
}

WrittenFile write_safetensors(const fs::path& path, NamedTensors tensors,
                              const std::map<std::string, std::string>& metadata,
                              const std::function<at::Tensor(const std::string&)>& fetch) {
  // Wider types first keeps every tensor aligned for readers that map the file.
  std::ranges::sort(tensors, [](const NamedTensor& a, const NamedTensor& b) {
    const auto a_width = a.tensor.element_size();
    const auto b_width = b.tensor.element_size();
    return a_width != b_width ? a_width > b_width : a.name < b.name;
  });
  SafetensorsHeader header{{}, metadata};
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const SafetensorsHeader::Entry entry{name_of_type(tensor.scalar_type()), tensor.sizes().vec(),
                                         offset, offset + tensor.nbytes()};
    if (!header.tensors.emplace(name, entry).second) fail("two tensors are named '{}'", name);
    offset = entry.end;
  }

  const auto write = [&]() -> WrittenFile {
    AtomicFile file(path);
    Checksum sum;
    const auto put = [&](const void* data, size_t size) {
      sum.add(data, size);
      file.write(data, size);
    };
    const std::string json = header.to_json();
    const uint64_t length = json.size();
    put(&length, sizeof length);
    put(json.data(), length);
    for (const auto& [name, tensor] : tensors) {
      const at::Tensor host = (fetch ? fetch(name) : tensor).detach().cpu().contiguous();
      put(host.const_data_ptr(), host.nbytes());
    }
    file.commit();
    return {sizeof length + length + offset, sum.value()};
  };
  // `fetch` may give each tensor only once, so its caller does the retrying.
  return fetch ? write() : with_retries(write);
}

}  // namespace lockstep
