#include "store/pack/tar_files.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/log.h"
#include "core/ordered_prefetcher.h"
#include "core/text.h"
#include "core/utf8.h"
#include "store/pack/tar.h"
#include "store/table/json_object.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxTextMemberBytes = 16'000'000;

bool is_tar_name(const ListedFile& file) {
  constexpr std::array kEndings = {".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst"};
  return std::ranges::any_of(kEndings, [&](auto ending) { return file.name.ends_with(ending); });
}

std::string_view extension_of_member(const TarMember& member) {
  return std::string_view(member.suffix).substr(member.suffix.rfind('.') + 1);
}

struct OpenedTar {
  std::vector<FilePart> parts;
  FieldTable records;
  int64_t strays = 0;
};

// Reads the text members of a sample. An `InputError` is the reason to reject it.
JsonMembers fields_of_sample(const InputFile& tar, const TarSample& sample) {
  JsonMembers fields;
  JsonMembers of_json;
  for (const TarMember& member : sample.members) {
    const std::string_view extension = extension_of_member(member);
    if (extension != "cls" && extension != "txt" && extension != "json") continue;
    try {
      if (!member.problem.empty()) throw InputError(member.problem);
      if (member.size > kMaxTextMemberBytes) {
        fail_input("it has more than {}", format_bytes(kMaxTextMemberBytes));
      }
      std::string bytes(member.size, '\0');
      tar.read(member.start, bytes.data(), bytes.size());
      if (!is_utf8(bytes) || !is_utf8(member.suffix)) fail_input("it is not UTF-8");
      std::string_view text = bytes;
      if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
      text = text.substr(0, text.find_last_not_of(extension == "txt" ? "\r\n" : " \t\r\n") + 1);
      const size_t first = text.find_first_not_of(" \t\r\n");
      if (member.suffix == "json" && first < text.size() && text[first] == '{') {
        of_json = take_json_object(text);
        if (!text.empty()) fail_input("it holds more than one object");
      } else {
        fields.emplace_back(member.suffix, text);
        std::ranges::replace(fields.back().first, '.', '_');
      }
    } catch (const InputError& error) {
      fail_input("damaged: its member .{}: {}", member.suffix, error.what());
    }
  }
  // These names belong to the members in every sample, so that a column has one meaning.
  for (auto& [key, value] : of_json) {
    const bool is_taken = key == "cls" || key == "txt" || key == "json";
    fields.emplace_back(is_taken ? "json_" + key : to_nfc(key), std::move(value));
  }
  return fields;
}

const TarMember* choose_member(const InputFile& tar, const TarSample& sample,
                               const PackOptions& options) {
  const TarMember* chosen = nullptr;
  for (const TarMember& member : sample.members) {
    const bool fits = options.member.empty()
                          ? kind_by_extension('.' + member.suffix) == media_kind_of(options.kind)
                          : member.suffix == options.member;
    if (fits && chosen != nullptr) {
      fail_input("{}: the sample {} has both .{} and .{}; choose one, as in --member {}",
                 tar.path().string(), sample.key, chosen->suffix, member.suffix, chosen->suffix);
    }
    if (fits) chosen = &member;
  }
  return chosen;
}

OpenedTar open_tar(const fs::path& path, const std::string& name, const PackOptions& options) {
  const InputFile tar(path);
  const TarContents contents = read_tar_contents(tar);
  OpenedTar opened{.strays = contents.hidden};
  for (const TarSample& sample : contents.samples) {
    const TarMember* member = choose_member(tar, sample, options);
    const bool has_label = std::ranges::count(sample.members, "cls", &TarMember::suffix) > 0;
    if (member == nullptr && sample.members.size() == 1 && !has_label) {
      ++opened.strays;
      continue;
    }
    FilePart& part = opened.parts.emplace_back(FilePart{.name = name + '/' + sample.key});
    opened.records.add_row();
    if (member == nullptr) {
      part.problem = "missing: its sample has no member of this kind";
      continue;
    }
    // Only the last extension is kept, so that a sample's members are each other's partners.
    part.name.append(".").append(extension_of_member(*member));
    part.start = member->start;
    part.size = member->size;
    part.problem = member->problem;
    JsonMembers fields;
    try {
      fields = fields_of_sample(tar, sample);
    } catch (const InputError& error) {
      part.problem = error.what();
    }
    for (const auto& [title, text] : fields) {
      if (opened.records.add_cell(opened.records.add_column(title), text)) continue;
      part.problem = fmt::format("damaged: it has the field '{}' twice", title);
    }
  }
  return opened;
}

// An archive that was left beside what it unpacked to is no source.
bool is_source_of_tars(const PackOptions& options, const Source& source) {
  const auto tar = std::ranges::find_if(source.files, is_tar_name);
  if (tar == source.files.end() || options.kind == StoreKind::kArray) return false;
  if (!options.member.empty()) return true;
  const int64_t tars = std::ranges::count_if(source.files, is_tar_name);
  const auto is_loose = [&](const SourceFile& file) {
    const bool has_extension = fs::path(file.name).has_extension();
    return has_extension ? kind_by_extension(file.name) == media_kind_of(options.kind)
                         : is_meant_as_item(source.path_of(file), options.kind);
  };
  const int64_t loose = std::ranges::count_if(source.files, is_loose);
  if (loose == 0) return true;
  if (tars > loose) {
    fail_input(
        "{} has both tars, such as {}, and loose files, such as {}. To pack the tars, name the "
        "items' ending, as in --member jpg; to pack the files, list them with --files",
        options.source.string(), tar->name, std::ranges::find_if(source.files, is_loose)->name);
  }
  log::warning(
      "tars among loose files are not opened: {}, such as {}; --member jpg or the like "
      "packs them instead",
      format_count(tars), printable(tar->name));
  return false;
}

}  // namespace

void open_tars(const PackOptions& options, Source& source) {
  if (!is_source_of_tars(options, source)) {
    if (!options.member.empty()) fail_input("--member needs a source of tars");
    return;
  }
  std::vector<SourceFile> tars = std::exchange(source.files, {});
  int64_t strays = static_cast<int64_t>(
      std::erase_if(tars, [](const SourceFile& file) { return !is_tar_name(file); }));
  OrderedPrefetcher<OpenedTar> prefetcher(
      {.count = std::ssize(tars), .threads = options.threads, .depth = 2 * options.threads},
      [&](int64_t i) { return open_tar(source.path_of(tars[i]), tars[i].name, options); });
  for (const SourceFile& tar : tars) {
    OpenedTar opened = prefetcher.next();
    strays += opened.strays;
    if (opened.parts.empty()) continue;
    for (const std::string& title : opened.records.columns()) source.records.add_column(title);
    for (int64_t row = 0; row < opened.records.rows(); ++row) {
      source.records.add_row(opened.records, row);
    }
    SourceFile& file = source.files.emplace_back(tar);
    file.is_tar = true;
    file.parts = std::move(opened.parts);
  }
  if (strays > 0) source.tallies["stray files"] += strays;
  if (source.files.empty()) {
    fail_input("no items: {} has no member {}", tars[0].name,
               options.member.empty() ? "of this kind" : "that ends with ." + options.member);
  }
}

}  // namespace lockstep
