#include "store/table/name_index.h"

#include <algorithm>
#include <string>
#include <unordered_set>

#include "core/utf8.h"
#include "store/table/spelling.h"

namespace lockstep {
namespace {

std::string_view extension_of_name(std::string_view name) {
  const size_t dot = name.find_last_of("./");
  return dot != std::string_view::npos && name[dot] == '.' ? name.substr(dot) : std::string_view();
}

bool is_less_backwards(std::string_view a, std::string_view b) {
  return std::lexicographical_compare(a.rbegin(), a.rend(), b.rbegin(), b.rend());
}

}  // namespace

NameIndex::NameIndex(std::vector<std::string_view> names, MediaKind kind)
    : names_(std::move(names)), kind_(kind) {
  compose_accents();
  stems_.reserve(names_.size());
  for (const std::string_view name : keys_.empty() ? names_ : keys_) {
    const std::string_view stem = name.substr(0, name.size() - extension_of_name(name).size());
    stems_.push_back({stem, std::ssize(stems_)});
    const std::string_view base = stem.substr(stem.rfind('/') + 1);
    if (base.starts_with('0') && is_all_digits(base)) digit_counts_.insert(base.size());
  }
  std::ranges::sort(stems_, is_less_backwards, &Stem::text);
  numbers_rows_ = std::ranges::all_of(names_, is_all_digits) && find_stem("0", "", true);
}

// Where two files differ only in the form of their accents, each keeps its own.
void NameIndex::compose_accents() {
  std::unordered_set<std::string_view> taken;
  for (size_t i = 0; i < names_.size(); ++i) {
    std::string key = to_nfc(names_[i]);
    if (key == names_[i]) continue;
    if (keys_.empty()) {
      keys_ = names_;
      composed_ = std::make_shared<std::deque<std::string>>();
      taken.insert(names_.begin(), names_.end());
    }
    if (!taken.contains(key)) keys_[i] = composed_->emplace_back(std::move(key));
  }
}

bool NameIndex::may_be_item(int64_t position) const {
  const std::string_view name = names_[position];
  return kind_ == MediaKind::kOther || kind_by_extension(name) == kind_ ||
         extension_of_name(name).empty() || name.ends_with(".gz");
}

// An empty `extension` fits any.
std::optional<int64_t> NameIndex::find_stem(std::string_view stem, std::string_view extension,
                                            bool whole) const {
  std::optional<int64_t> found;
  std::optional<int64_t> preferred;
  for (auto at = std::ranges::lower_bound(stems_, stem, is_less_backwards, &Stem::text);
       at != stems_.end() && (whole ? at->text == stem : at->text.ends_with(stem)); ++at) {
    const std::string_view name = (keys_.empty() ? names_ : keys_)[at->position];
    if (!extension.empty() && name.substr(at->text.size()) != extension) continue;
    if (whole && extension.empty() && name == stem) return at->position;
    found = found ? kAmbiguous : at->position;
    if (kind_ != MediaKind::kOther && kind_by_extension(name) != kind_) continue;
    if (preferred) return kAmbiguous;
    preferred = at->position;
  }
  return preferred ? preferred : found;
}

std::optional<int64_t> NameIndex::find_ending(std::string_view written, bool whole) const {
  const std::string_view extension = extension_of_name(written);
  const auto found =
      find_stem(written.substr(0, written.size() - extension.size()), extension, whole);
  return found || extension.empty() ? found : find_stem(written, "", whole);
}

std::optional<int64_t> NameIndex::find_whole(std::string_view written) const {
  if (written.empty()) return std::nullopt;
  if (const auto found = find_ending(written, true)) return found;
  const std::string composed = to_nfc(written);
  return composed == written ? std::nullopt : find_ending(composed, true);
}

std::optional<int64_t> NameIndex::find(std::string_view written) const {
  if (written.empty()) return std::nullopt;
  if (const auto found = find_whole(written)) return found;
  return find_composed(to_nfc(written));
}

std::optional<int64_t> NameIndex::find_composed(std::string_view written) const {
  // What follows takes quadratic time, and no path is this long.
  constexpr size_t kLongestPath = 4096;
  if (written.size() > kLongestPath) return std::nullopt;
  std::string path(written);
  std::ranges::replace(path, '\\', '/');
  if (const auto found = find_ending('/' + path, false)) return found;
  if (path.starts_with('#')) return std::nullopt;  // A comment's end must not pass for a name.
  // What is left of a longer path must be a whole name: dogs/1.jpg is not cats/1.jpg.
  for (std::string_view rest = path; !rest.empty();) {
    if (const auto found = find_ending(rest, true)) return found;
    rest.remove_prefix(std::min(rest.find('/'), rest.size() - 1) + 1);
  }
  for (const size_t digits : digit_counts_) {
    if (digits <= path.size() || !is_all_digits(path)) continue;
    if (const auto found = find(std::string(digits - path.size(), '0') + path)) return found;
  }
  const auto number = is_all_digits(path) ? std::nullopt : as_whole_number(path);
  return number ? find(std::to_string(*number)) : std::nullopt;
}

std::string_view base_of_name(std::string_view name) {
  name.remove_prefix(name.find_last_of("/\\") + 1);
  return name.substr(0, name.size() - extension_of_name(name).size());
}

}  // namespace lockstep
