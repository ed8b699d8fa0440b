#include "loader/selection.h"

#include <algorithm>
#include <numeric>

#include "core/file_system.h"
#include "store/order.h"
#include "store/table/table.h"

namespace lockstep {
namespace {

std::vector<int64_t> listed_items(const fs::path& file, const Store& store, const char* option) {
  try {
    return read_name_list(file, NameIndex(store.names()));
  } catch (const InputError& error) {
    fail_option(option, "{}", error.what());
  }
}

}  // namespace

bool validates_on_store(const DataOptions& options) {
  return type_of_path(options.validation.path) == fs::file_type::directory;
}

Split split_store(const Store& store, const DataOptions& options) {
  enum Use : uint8_t { kTraining, kValidation, kExcluded };
  std::vector<Use> uses(store.size(), kTraining);
  const auto mark = [&](const std::vector<int64_t>& items, Use use) {
    for (const int64_t item : items) uses[item] = use;
  };
  // The share is drawn from all the items, so that excluding one moves no other.
  if (options.validation.share > 0) {
    mark(held_out(store.names(), options.validation.share, options.split_seed), kValidation);
  } else if (options.validation.is_set() && !validates_on_store(options)) {
    mark(listed_items(options.validation.path, store, "validation"), kValidation);
  }
  if (!options.exclude.empty()) mark(listed_items(options.exclude, store, "exclude"), kExcluded);

  Split split;
  for (int64_t item = 0; item < store.size(); ++item) {
    if (uses[item] == kTraining) split.training.push_back(item);
    if (uses[item] == kValidation) split.validation.push_back(item);
    if (uses[item] == kExcluded) ++split.excluded;
  }
  if (split.training.empty()) {
    fail_input(
        "nothing is left to train on: of the {} items of {}, {} are held out and {} excluded",
        store.size(), store.folder().string(), split.validation.size(), split.excluded);
  }
  if (split.validation.empty() && options.validation.is_set() && !validates_on_store(options)) {
    fail_option("validation", "holds out no item{}",
                split.excluded > 0 ? " that is not excluded" : "");
  }
  return split;
}

std::vector<int64_t> find_partners(const Store& leader, std::span<const int64_t> items,
                                   const Store& partner) {
  const auto stem = [&](int64_t item) { return stem_of(partner.name(item)); };
  std::vector<int64_t> by_stem(partner.size());
  std::iota(by_stem.begin(), by_stem.end(), 0);
  std::ranges::stable_sort(by_stem, {}, stem);

  std::vector<int64_t> partners;
  std::vector<int64_t> unpaired;
  for (const int64_t item : items) {
    const std::string_view name = leader.name(item);
    const auto found = std::ranges::equal_range(by_stem, stem_of(name), {}, stem);
    const auto same = std::ranges::find(found, name, [&](int64_t i) { return partner.name(i); });
    if (found.empty()) {
      unpaired.push_back(item);
    } else if (found.size() == 1 || same != found.end()) {
      partners.push_back(same != found.end() ? *same : found.front());
    } else {
      fail_input("{} has two partners in {}: {} and {}; pack the store without one of them", name,
                 partner.folder().string(), partner.name(found[0]), partner.name(found[1]));
    }
  }
  if (unpaired.empty()) return partners;
  fail_input(
      "{} of {} has no partner: {} holds no item named {} with any extension{}; add it, or list "
      "the item in the other table's `exclude`",
      leader.name(unpaired.front()), leader.folder().string(), partner.folder().string(),
      stem_of(leader.name(unpaired.front())),
      unpaired.size() > 1 ? fmt::format(" (nor have {} more)", unpaired.size() - 1) : "");
}

std::vector<int64_t> match_labels(const Store& store, const std::vector<std::string>& classes,
                                  const char* option, const std::string& owner) {
  std::map<std::string_view, int64_t> numbers;
  for (int64_t number = 0; number < std::ssize(classes); ++number)
    numbers[classes[number]] = number;
  std::vector<int64_t> labels;
  for (const std::string& name : store.manifest().settings.label_names) {
    const auto found = numbers.find(name);
    if (found == numbers.end()) {
      fail_option(option, "{} has the label '{}', which {} lacks", store.folder().string(), name,
                  owner);
    }
    labels.push_back(found->second);
  }
  return labels;
}

}  // namespace lockstep
