#include "loader/partners.h"

#include <algorithm>
#include <array>
#include <optional>

#include "config/options.h"
#include "core/checksum.h"
#include "core/text_hash.h"
#include "core/utf8.h"
#include "store/order.h"

namespace lockstep {
namespace {

// Neighbours that share a stem could be paired in two ways, so they give no hash.
std::optional<uint64_t> hash_of_stems(const Store& store) {
  Checksum sum;
  std::optional<uint64_t> last;
  bool repeats = false;
  store.for_each_hashes(std::array{kStemHash}, [&](int64_t, std::span<const uint64_t> stems) {
    repeats = repeats || last == stems.front() || std::ranges::adjacent_find(stems) != stems.end();
    last = stems.back();
    sum.add(stems.data(), stems.size_bytes());
  });
  for (const Store::Part& part : store.parts()) sum.add(&part.first, sizeof part.first);
  return repeats ? std::nullopt : std::optional(sum.value());
}

// Patterns act on the last part of a name, and leave its folders alone.
std::string partner_stem(const std::string& name, const std::vector<std::string>& patterns) {
  const std::string_view stem = stem_of(name);
  const size_t start = stem.rfind('/') + 1;
  std::string_view base = stem.substr(start);
  if (patterns.size() == 2) {
    const std::string_view own = patterns.front();
    const size_t hole = own.find("{}");
    if (base.size() + 2 < own.size() || !base.starts_with(own.substr(0, hole)) ||
        !base.ends_with(own.substr(hole + 2))) {
      fail_option("partner", "expects names like \"{}\", but there is {}", own, name);
    }
    base = base.substr(hole, base.size() + 2 - own.size());
  }
  std::string wanted = patterns.back();
  wanted.replace(wanted.find("{}"), 2, base);
  return to_nfc(wanted.insert(0, stem.substr(0, start)));
}

/// Finds the items of one store by part and stem.
class StemIndex {
 public:
  explicit StemIndex(const Store& store) : store_(store) {
    hashes_.reserve(store.size());
    for (int64_t item = 0; item < store.size(); ++item)
      hashes_.emplace_back(text_hash(to_nfc(stem_of(store.name(item)))), item);
    std::ranges::sort(hashes_);
  }

  /// `name` decides between items that differ only in their extensions.
  std::optional<int64_t> find(size_t part, const std::string& stem, const std::string& name) const {
    std::vector<int64_t> found;
    for (const auto& [hash, item] :
         std::ranges::equal_range(hashes_, text_hash(stem), {}, &Hashed::first)) {
      const std::string own = to_nfc(store_.name(item));
      if (store_.part_of(item) != part || stem_of(own) != stem) continue;
      if (own == name) return item;
      found.push_back(item);
    }
    if (found.size() < 2) return found.empty() ? std::nullopt : std::optional(found.front());
    fail_input("{} has two partners in {}: {} and {}; pack the store without one of them", name,
               store_.folder_of(found[0]).string(), store_.name(found[0]), store_.name(found[1]));
  }

 private:
  using Hashed = std::pair<uint64_t, int64_t>;

  const Store& store_;
  std::vector<Hashed> hashes_;
};

}  // namespace

Partners::Partners(const Store& leader, const ItemSet& items, const Store& partner,
                   const std::vector<std::string>& patterns) {
  if (leader.parts().size() != partner.parts().size()) {
    fail_option("store",
                "must name one store for each of the {} that it is paired with, but has {}",
                leader.parts().size(), partner.parts().size());
  }
  if (patterns == std::vector<std::string>{"{}"} && leader.size() == partner.size()) {
    if (&leader == &partner) return;
    if (const auto stems = hash_of_stems(leader); stems && stems == hash_of_stems(partner)) return;
  }
  const StemIndex index(partner);
  items_.resize(leader.size(), -1);
  std::vector<int64_t> unpaired;
  items.for_each([&](int64_t item) {
    const std::string name = to_nfc(leader.name(item));
    const std::string stem = partner_stem(name, patterns);
    std::optional<int64_t> found = index.find(leader.part_of(item), stem, name);
    // A pattern may end in the partner's extension, as "{}_mask.png" does.
    if (!found && patterns.back().find('.', patterns.back().find("{}")) != std::string::npos)
      found = index.find(leader.part_of(item), std::string(stem_of(stem)), stem);
    if (!found) unpaired.push_back(item);
    items_[item] = found.value_or(-1);
  });
  if (unpaired.empty()) return;
  const int64_t first = unpaired.front();
  const Store::Part& part = partner.parts()[leader.part_of(first)];
  fail_input(
      "{} of {} has no partner: {} holds no item named {} with any extension{}; add it, or list "
      "the item in the other table's `exclude`. Where names differ, as {} does, say how in "
      "`partner`",
      leader.name(first), leader.folder_of(first).string(), part.folder.string(),
      partner_stem(leader.name(first), patterns),
      unpaired.size() > 1 ? fmt::format(" (nor have {} more)", unpaired.size() - 1) : "",
      partner.name(part.first));
}

ItemSet Partners::of(const ItemSet& items, int64_t total) const {
  if (items_.empty()) return items;
  std::vector<int64_t> partners;
  items.for_each([&](int64_t item) { partners.push_back(items_[item]); });
  return ItemSet::of(total, partners);
}

}  // namespace lockstep
