#include "infer/task_files.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "core/checksum.h"
#include "core/file_system.h"
#include "media/format.h"
#include "media/listing.h"

namespace lockstep {
namespace {

MediaKind media_kind_named(const std::string& name) {
  if (name == "audio") return MediaKind::kAudio;
  return name == "array" ? MediaKind::kArray : MediaKind::kImage;
}

// A file that claims the kind but cannot be read is kept, so that its failure is reported.
bool holds_kind(const fs::path& path, const ListedFile& file, MediaKind kind) {
  if (kind_by_extension(file.name) == kind) return true;
  try {
    return file.problem.empty() && kind_of(sniff_format(InputFile(path))) == kind;
  } catch (const InputError&) {
    return false;
  }
}

// Data sets bring manifests of their own, and a store that is still being packed has only shards.
bool is_store_folder(const fs::path& folder) {
  const fs::path manifest = folder / kManifestName;
  if (type_of_path(manifest) == fs::file_type::regular)
    return read_file(manifest).find("\"lockstep-store\"") != std::string::npos;
  return std::ranges::any_of(names_in_folder(folder), [](const std::string& name) {
    return name.starts_with("shard-") && name.ends_with(".h5");
  });
}

// Drops each name's extension, but not where a.wav and a.flac would then share a result.
void drop_extensions(std::vector<TaskFile>& files) {
  const auto stem_of = [](const TaskFile& file) -> std::string {
    // An item's name need not be a file's, and "speaker.7" has no extension.
    if (file.store && kind_by_extension(file.name) == MediaKind::kOther) return file.name;
    return fs::path(file.name).replace_extension();
  };
  std::unordered_map<std::string, int> uses;
  for (const TaskFile& file : files) ++uses[stem_of(file)];
  for (TaskFile& file : files) {
    if (std::string stem = stem_of(file); uses[stem] == 1) file.name = std::move(stem);
  }
}

std::vector<TaskFile> items_of_store(const fs::path& folder, const InputSpec& input) {
  const auto store = std::make_shared<const Store>(folder);
  if (name_of(store->kind()) != input.kind) {
    fail_input(R"(the store {} is of kind "{}", but the task's input is of kind "{}")",
               folder.string(), name_of(store->kind()), input.kind);
  }
  std::vector<TaskFile> files;
  files.reserve(store->size());
  for (int64_t item = 0; item < store->size(); ++item)
    files.push_back({{}, std::string(store->name(item)), store, item});
  drop_extensions(files);
  for (TaskFile& file : files) file.name = safe_result_name(file.name);
  return files;
}

std::string safe_name_part(std::string_view part) {
  // File systems allow 255 bytes, of which an ending and a sample's number take some.
  constexpr size_t kMostBytes = 240;
  std::string safe;
  for (const char c : part) {
    const auto byte = static_cast<unsigned char>(c);
    const bool is_unsafe = byte < 0x20 || byte == 0x7f || (c == '.' && safe.empty());
    safe += is_unsafe ? fmt::format("%{:02X}", byte) : std::string(1, c);
  }
  if (safe.empty()) return "%2F";
  if (safe.size() <= kMostBytes) return safe;
  const std::string tail = '~' + to_hex(checksum(part.data(), part.size()));
  size_t end = kMostBytes - tail.size();
  while (end > 0 && (static_cast<unsigned char>(safe[end]) & 0xC0U) == 0x80)
    --end;  // Inside UTF-8.
  return safe.substr(0, end) + tail;
}

}  // namespace

std::string safe_result_name(std::string_view name) {
  std::string safe;
  for (size_t start = 0; start <= name.size();) {
    const size_t end = std::min(name.find('/', start), name.size());
    safe += (start == 0 ? "" : "/") + safe_name_part(name.substr(start, end - start));
    start = end + 1;
  }
  return safe;
}

std::string TaskFile::describe() const {
  return store ? fmt::format("{} in {}", store->name(item), store->folder().string())
               : path.string();
}

uint64_t TaskFile::hash_contents() const {
  if (!store) return checksum_of_file(path);
  constexpr uint64_t kBlockBytes = 1 << 20;
  const ItemRecord record = store->record(item);
  Checksum hash;
  hash.add(fmt::format("{} {}", name_of(record.encoding), store->settings().sample_rate));
  for (const int64_t length : record.shape()) hash.add(&length, sizeof length);
  std::vector<uint8_t> buffer;
  for (uint64_t at = 0; at < record.size; at += kBlockBytes) {
    const auto bytes =
        store->read(item, record, at, std::min(kBlockBytes, record.size - at), buffer);
    hash.add(bytes.data(), bytes.size());
  }
  return hash.value();
}

std::vector<TaskFile> list_task_files(const fs::path& path, const InputSpec& input,
                                      const std::function<bool(const fs::path&)>& is_left_out) {
  if (!fs::exists(path)) fail_input("there is no file or folder {}", path.string());
  if (!fs::is_directory(path)) return {{path, path.stem()}};
  if (is_store_folder(path)) return items_of_store(path, input);
  const MediaKind kind = media_kind_named(input.kind);
  std::vector<TaskFile> files;
  for (const ListedFile& file : list_folder(path).files) {
    if (holds_kind(path / file.name, file, kind) && !is_left_out(file.name))
      files.push_back({path / file.name, file.name});
  }
  if (files.empty()) fail_input("{} holds no {} files", path.string(), input.kind);
  drop_extensions(files);
  return files;
}

}  // namespace lockstep
