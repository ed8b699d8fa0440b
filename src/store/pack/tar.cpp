#include "store/pack/tar.h"

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <array>
#include <exception>
#include <memory>
#include <unordered_map>

#include "core/error.h"
#include "core/text.h"
#include "core/utf8.h"

namespace lockstep {
namespace {

constexpr uint64_t kTarBlock = 512;
constexpr size_t kMostSampleMembers = 1000;

// libarchive reads through an `InputFile`, which retries passing faults and tells them from damage.
struct TarInput {
  const InputFile& file;
  uint64_t position = 0;
  std::exception_ptr error;
  std::array<char, 4096> buffer{};

  static la_ssize_t read(archive* /*unused*/, void* self, const void** bytes) {
    auto& input = *static_cast<TarInput*>(self);
    const size_t size = std::min<uint64_t>(input.buffer.size(), input.file.size() - input.position);
    try {
      input.file.read(input.position, input.buffer.data(), size);
    } catch (...) {
      input.error = std::current_exception();
      return ARCHIVE_FATAL;
    }
    input.position += size;
    *bytes = input.buffer.data();
    return static_cast<la_ssize_t>(size);
  }

  static la_int64_t skip(archive* /*unused*/, void* self, la_int64_t wanted) {
    auto& input = *static_cast<TarInput*>(self);
    const uint64_t size = std::min<uint64_t>(wanted, input.file.size() - input.position);
    input.position += size;
    return static_cast<la_int64_t>(size);
  }
};

void refuse_compressed_tar(const InputFile& tar) {
  std::string start(std::min<uint64_t>(tar.size(), 10), '\0');
  tar.read(0, start.data(), start.size());
  const bool is_bzip2 = start.starts_with("BZh") && start.ends_with("1AY&SY");
  if (!is_bzip2 && !start.starts_with("\x1f\x8b") && !start.starts_with("\xfd\x37zXZ") &&
      !start.starts_with("\x28\xb5\x2f\xfd")) {
    return;
  }
  fail_input(
      "{} is compressed, so its members cannot be read in parallel; decompress it to a plain .tar, "
      "as with gunzip, or unpack it",
      tar.path().string());
}

// Returns the name without "." and "..", or nothing for a hidden member.
std::string plain_member_name(const char* written) {
  std::string name;
  for (std::string_view rest = written == nullptr ? "" : written; !rest.empty();) {
    const std::string_view part = rest.substr(0, rest.find('/'));
    rest.remove_prefix(std::min(part.size() + 1, rest.size()));
    if (part.empty() || part == "." || part == "..") continue;
    if (part.starts_with('.')) return "";
    name.append(name.empty() ? "" : "/").append(part);
  }
  return to_nfc(name);
}

class SampleGrouper {
 public:
  explicit SampleGrouper(const fs::path& tar) : tar_(tar) {}

  void add(archive_entry* entry, uint64_t start) {
    if (archive_entry_filetype(entry) == AE_IFDIR) return;
    const std::string name = plain_member_name(archive_entry_pathname(entry));
    if (name.empty()) {
      ++contents_.hidden;
      return;
    }
    TarMember member = member_of(entry, start);
    by_name_[name] = member;
    const size_t dot = std::min(name.find('.', name.rfind('/') + 1), name.size());
    member.suffix = name.substr(std::min(dot + 1, name.size()));
    if (name.substr(0, dot) != run_.key || has_suffix(run_, member.suffix)) end_run();
    run_.key = name.substr(0, dot);
    add_to(run_, std::move(member));
  }

  TarContents finish() && {
    end_run();
    return std::move(contents_);
  }

 private:
  static bool has_suffix(const TarSample& sample, const std::string& suffix) {
    return std::ranges::find(sample.members, suffix, &TarMember::suffix) != sample.members.end();
  }

  // tar stores the second name of a file as a link to its first.
  TarMember member_of(archive_entry* entry, uint64_t start) const {
    if (const char* target = archive_entry_hardlink(entry)) {
      const auto found = by_name_.find(plain_member_name(target));
      if (found != by_name_.end()) return found->second;
      return {.problem = "broken link: the tar lacks the member that it names"};
    }
    if (archive_entry_filetype(entry) != AE_IFREG || archive_entry_sparse_count(entry) > 0) {
      return {.problem = "unsupported: it is a link, a device or a sparse file in the tar"};
    }
    return {.start = start, .size = archive_entry_size(entry)};
  }

  void add_to(TarSample& sample, TarMember member) const {
    if (sample.members.size() == kMostSampleMembers) {
      fail_input(
          "{}: more than {} members share the name '{}' before their first dot, as one sample's "
          "do; unpack it, and pack the folder",
          tar_.string(), format_count(kMostSampleMembers), printable(sample.key));
    }
    sample.members.push_back(std::move(member));
  }

  // A tar that was made from a folder may have a sample's members apart.
  void end_run() {
    if (run_.members.empty()) return;
    std::vector<TarSample>& samples = contents_.samples;
    const auto [known, is_new] = by_key_.try_emplace(run_.key, samples.size(), 1);
    auto& [last, count] = known->second;
    const auto is_taken = [&, at = last](const TarMember& member) {
      return has_suffix(samples[at], member.suffix);
    };
    if (!is_new && std::ranges::none_of(run_.members, is_taken)) {
      for (TarMember& member : run_.members) add_to(samples[last], std::move(member));
    } else {
      // No key has a dot in its last part, so no member can have this one.
      if (!is_new) run_.key += fmt::format(".{}", ++count);
      last = samples.size();
      samples.push_back(std::move(run_));
    }
    run_ = {};
  }

  const fs::path& tar_;
  TarContents contents_;
  TarSample run_;  ///< The neighbours that are being gathered.
  /// Each key's last sample, and how many samples have had it.
  std::unordered_map<std::string, std::pair<size_t, int64_t>> by_key_;
  std::unordered_map<std::string, TarMember> by_name_;
};

[[noreturn]] void refuse_damaged_tar(const InputFile& tar, std::string_view cause) {
  fail_input("{} is truncated or damaged ({}); fetch it again, or leave it out",
             tar.path().string(), printable(cause));
}

}  // namespace

TarContents read_tar_contents(const InputFile& tar) {
  refuse_compressed_tar(tar);
  TarInput input{tar};
  const std::unique_ptr<archive, int (*)(archive*)> reader(archive_read_new(), archive_read_free);
  if (!reader) throw std::bad_alloc();
  archive_read_support_format_tar(reader.get());
  // Joined tars are read to their end, and the "._" members of macOS stay members.
  archive_read_set_options(reader.get(), "tar:read_concatenated_archives,tar:!mac-ext");
  int status =
      archive_read_open2(reader.get(), &input, nullptr, TarInput::read, TarInput::skip, nullptr);
  SampleGrouper grouper(tar.path());
  uint64_t end = 0;
  // A warning says that a name has no form in the locale. Its bytes are then kept.
  while (status == ARCHIVE_OK) {
    archive_entry* entry = nullptr;
    status = archive_read_next_header(reader.get(), &entry);
    if (status != ARCHIVE_OK && status != ARCHIVE_WARN) break;
    const auto start = static_cast<uint64_t>(archive_filter_bytes(reader.get(), 0));
    const bool is_whole = archive_entry_sparse_count(entry) == 0;
    if (is_whole && static_cast<uint64_t>(archive_entry_size(entry)) > tar.size() - start) {
      refuse_damaged_tar(tar, "it ends within " + plain_member_name(archive_entry_pathname(entry)));
    }
    grouper.add(entry, start);
    status = archive_read_data_skip(reader.get());
    end = static_cast<uint64_t>(archive_filter_bytes(reader.get(), 0));
  }
  if (input.error) std::rethrow_exception(input.error);
  if (status != ARCHIVE_EOF) {
    const char* cause = archive_error_string(reader.get());
    refuse_damaged_tar(tar, cause == nullptr ? "it is no tar" : cause);
  }
  // libarchive takes a file that was cut between two members for a whole one.
  if (end + kTarBlock > tar.size()) refuse_damaged_tar(tar, "it lacks the zeros that end a tar");
  return std::move(grouper).finish();
}

}  // namespace lockstep
