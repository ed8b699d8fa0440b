#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "loader/sampler.h"
#include "loader/table_record.h"

namespace lockstep {

/// Opens the stores of a recipe's tables. Tables that name the same share one index, and its cache
/// if any of them asks for one.
class OpenStores {
 public:
  explicit OpenStores(const DataTables& tables) : tables_(tables) {}

  /// Opens `folders` as the run that `options` may resume knew them. Throws `InputError`.
  std::shared_ptr<const Store> open(const std::vector<fs::path>& folders,
                                    const DataOptions& options);
  void load_into_memory() const;

 private:
  using Editions = std::optional<std::vector<std::string>>;

  const DataTables& tables_;
  std::map<std::pair<std::vector<fs::path>, Editions>, std::shared_ptr<const Store>> stores_;
};

/// A table that is paired with no other, and those that are paired with it: opened, split, paired
/// and checked. It is thread-safe.
struct TableGroup {
  /// `tables` must outlive it. Throws `InputError`.
  TableGroup(const DataTables& tables, const std::string& leader, OpenStores& stores);

  /// Describes each table's samples and items in a line.
  std::vector<std::string> describe() const;

  std::optional<Sampler> training;
  std::optional<Sampler> validation;
  std::map<std::string, std::string> identities;
  TableRecords records;
  int64_t excluded = 0;
  int64_t copies = 0;
};

/// What a record can say from the settings of a table's stores, and of those that validate it.
TableRecord record_of_stores(const DataOptions& options, const StoreSettings& training,
                             const StoreSettings& validated);

}  // namespace lockstep
