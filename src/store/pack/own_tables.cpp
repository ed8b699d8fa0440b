#include "store/pack/own_tables.h"

#include <algorithm>

#include "core/log.h"
#include "store/table/metadata.h"

namespace lockstep {
namespace {

// Other programs' tables have these names too, so only a table with the right title is read.
bool is_hugging_face_table(const fs::path& file) {
  if (file.filename() != "metadata.csv" && file.filename() != "metadata.jsonl") return false;
  const InputFile input(file);
  std::string start(std::min<uint64_t>(input.size(), 1U << 20U), '\0');
  input.read(0, start.data(), start.size());
  std::erase(start, '\0');  // UTF-16 has one beside each letter.
  if (start.find("file_name") != std::string::npos) return true;
  log::info("{} has no column file_name, and is not read; --metadata would read it", file.string());
  return false;
}

}  // namespace

std::vector<fs::path> find_own_tables(const PackOptions& options, const Listing& listing) {
  std::vector<fs::path> tables;
  for (const ListedFile& file : listing.files) {
    const bool is_transcript = options.kind == StoreKind::kAudio && is_transcript_name(file.name);
    if (!file.problem.empty() || file.size == 0) continue;
    if (!is_transcript && file.name.find("metadata.") == std::string::npos) continue;
    fs::path path = options.source / file.name;
    if (is_transcript || is_hugging_face_table(path)) tables.push_back(std::move(path));
  }
  return tables;
}

}  // namespace lockstep
