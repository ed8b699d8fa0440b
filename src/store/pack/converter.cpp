#include "store/pack/converter.h"

#include <algorithm>

#include "core/file_system.h"
#include "media/audio.h"
#include "store/pack/spool.h"

namespace lockstep {
namespace {

void require_unchanged(const fs::path& path, const SourceFile& listed) {
  const ListedFile now = describe_file(path);
  if (now.size == listed.size && now.modified == listed.modified) return;
  fail_input("{} changed while it was being packed; pack again once nothing writes to the source",
             path.string());
}

// A reason is kept in the shard, whose bytes must not depend on where the source lies.
std::string without_path(std::string reason, const fs::path& path) {
  const size_t at = path.has_parent_path() ? reason.find(path.native()) : std::string::npos;
  return at == std::string::npos ? reason : reason.replace(at, path.native().size(), "the file");
}

std::string read_member(const InputFile& tar, const FilePart& member, const DecodeLimits& limits) {
  check_byte_limit("the file has", static_cast<double>(member.size), limits);
  std::string bytes(member.size, '\0');
  tar.read(member.start, bytes.data(), bytes.size());
  return bytes;
}

std::string why_unlabelled(int64_t entry, const PackOptions& options, const Source& source) {
  if (const auto mark = source.missing_marks.find(entry); mark != source.missing_marks.end()) {
    return fmt::format("no label: '{}' marks a missing one", mark->second);
  }
  if (source.is_spool()) return "no label: the data set gives it none";
  if (options.labels.empty()) return "no label: its sample has no .cls member";
  return options.labels == kLabelsFromFolders ? "no label: it is not inside a class's folder"
                                              : "no label: the table gives it none";
}

}  // namespace

std::vector<Converted> Converter::convert(EntryRange range) {
  std::vector<Converted> out;
  for (int64_t entry = range.first; entry < range.end();) {
    if (source_.is_left_out(entry)) {
      ++entry;
      continue;
    }
    const SourceFile& file = source_.file_of(entry);
    const int64_t row = entry - file.first_entry;
    const EntryRange within{row, std::min(file.entries() - row, range.end() - entry)};
    if (source_.is_spool()) {
      finish(file, 0, out.emplace_back(convert_spooled(entry)));
    } else if (file.rows > 0) {
      convert_rows(file, within, out);
    } else if (!file.parts.empty()) {
      convert_parts(file, within, out);
    } else {
      finish(file, 0, out.emplace_back(convert_file(file)));
    }
    if (!source_.is_spool() && file.problem.empty()) require_unchanged(source_.path_of(file), file);
    entry += within.count;
  }
  return out;
}

Converted Converter::convert_file(const SourceFile& file) const {
  const fs::path path = source_.path_of(file);
  // Even a file that cannot be opened is a stray if it is called notes.txt.
  const bool is_stray =
      !source_.is_one_file && !file.is_chosen && !is_meant_as_item(path, options_.kind);
  if (is_stray && (file.problem.empty() || type_of_path(path) != fs::file_type::directory)) {
    return {.tallies = {"stray files"}};
  }
  if (!file.problem.empty()) return {Reject{.reason = without_path(file.problem, path)}};
  try {
    if (options_.kind != StoreKind::kArray) return convert_media_file(path, options_);
    return convert_array(open_source_array(path, options_.key)->read(options_.limits));
  } catch (const InputError& error) {
    return {Reject{.reason = without_path(error.what(), path)}};
  }
}

void Converter::convert_parts(const SourceFile& file, EntryRange parts,
                              std::vector<Converted>& out) const {
  const fs::path path = source_.path_of(file);
  std::string problem = file.problem;
  std::optional<InputFile> tar;
  Audio recording;
  if (file.is_tar) tar.emplace(path);
  try {
    if (!file.is_tar && problem.empty()) recording = decode_for_packing(path, options_);
  } catch (const InputError& error) {
    problem = error.what();
  }
  for (int64_t row = parts.first; row < parts.end(); ++row) {
    if (source_.is_left_out(file.first_entry + row)) continue;
    const FilePart& part = file.parts[row];
    Converted& entry = out.emplace_back();
    try {
      if (!problem.empty() || !part.problem.empty()) throw InputError(problem + part.problem);
      entry = tar ? convert_encoded(read_member(*tar, part, options_.limits), options_)
                  : convert_segment(recording, part.offset, part.duration, options_);
    } catch (const InputError& error) {
      entry = {Reject{.reason = without_path(error.what(), path)}};
    }
    finish(file, row, entry);
  }
}

Converted Converter::convert_spooled(int64_t entry) const {
  const auto reject = [&path =
                           source_.spooled[entry].path](const std::string& reason) -> Converted {
    return {Reject{.reason = path.empty()
                                 ? reason
                                 : fmt::format("{} ({})", without_path(reason, path), path)}};
  };
  if (!source_.files[entry].problem.empty()) return reject(source_.files[entry].problem);
  std::string bytes = read_spooled(source_, entry);
  try {
    if (options_.kind == StoreKind::kArray) return convert_array(spooled_array(std::move(bytes)));
    return convert_encoded(std::move(bytes), options_);
  } catch (const InputError& error) {
    return reject(error.what());
  }
}

// A checksum covers all of a compressed array, so damage cannot be pinned on some rows.
void Converter::convert_rows(const SourceFile& file, EntryRange rows, std::vector<Converted>& out) {
  const fs::path path = source_.folder / file.name;
  Array block;
  try {
    if (open_file_ != &file) open_array_ = open_source_array(path, options_.key);
    open_file_ = &file;
    DecodeLimits limits = options_.limits;  // Each row is known to be within them.
    limits.max_bytes = std::max(limits.max_bytes, rows.count * file.row_bytes);
    block = open_array_->read_rows(rows.first, rows.count, limits);
  } catch (const InputError& error) {
    fail_input("{}: {}", path.string(), without_path(error.what(), path));
  }
  const std::vector<int64_t> shape(block.shape.begin() + 1, block.shape.end());
  for (int64_t i = 0; i < rows.count; ++i) {
    if (source_.is_left_out(file.first_entry + rows.first + i)) continue;
    Array row{block.type, shape, block.bytes.substr(i * file.row_bytes, file.row_bytes)};
    finish(file, rows.first + i, out.emplace_back(convert_array(std::move(row))));
  }
}

// Gives the entry its name, fields and label.
void Converter::finish(const SourceFile& file, int64_t row, Converted& entry) const {
  if (auto* item = std::get_if<PackedItem>(&entry.result)) {
    item->name = source_.name_of(file, row);
    item->fields = source_.records.texts(file.first_entry + row, source_.fields);
    if (source_.labels.empty()) return;
    item->label = source_.labels[file.first_entry + row];
    if (item->label != kNoLabel) return;
    entry = {Reject{.reason = why_unlabelled(file.first_entry + row, options_, source_)}};
  }
  if (auto* reject = std::get_if<Reject>(&entry.result)) reject->name = source_.name_of(file, row);
}

ConvertedBatches prefetch_batches(const PackOptions& options, const Source& source,
                                  std::span<const EntryRange> batches) {
  // Rows are only copied, and every further reader of a compressed file would unpack all of it.
  return {{.count = std::ssize(batches),
           .threads = options.rows ? 1 : options.threads,
           .depth = 3 * options.threads},
          [batches, converter = Converter(options, source)](int64_t index) mutable {
            return converter.convert(batches[index]);
          }};
}

}  // namespace lockstep
