#include "store/pack/append.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/file_system.h"
#include "core/log.h"
#include "core/text.h"
#include "store/pack/additions.h"
#include "store/pack/overlap.h"
#include "store/pack/shard_maker.h"
#include "store/shard.h"

namespace lockstep {
namespace {

class Appender {
 public:
  Appender(const PackOptions& options, const PackGroup& group)
      : options_(options), group_(group), work_(options), before_(read_manifest(options.store)) {
    work_.store /= ".append";
  }

  void run(Source source) {
    for (int64_t shard = 0; shard < std::ssize(before_.shards); ++shard) {
      if (before_.shards[shard].file == shard_name(shard)) continue;
      fail_input("the last --overwrite of {} was interrupted; run it again before adding to it",
                 options_.store.string());
    }
    const std::vector<int64_t> damaged = find_damage();
    if (!damaged.empty()) return repair(source, damaged);

    const Store store(options_.store);
    if (source.labels.empty() && is_labelled_by_folders(store)) label_by_folders(source);
    if (source.labels.empty() == store.has_labels()) {
      fail_input("the items of {} have {}labels, but the new ones have {}{}",
                 options_.store.string(), store.has_labels() ? "" : "no ",
                 store.has_labels() ? "none" : "some",
                 source.is_spool() || !store.has_labels() ? "" : "; give --labels");
    }
    adopt_labels_and_fields(options_, before_.settings, source);
    const std::vector<int64_t> stored = find_stored_items(options_, store, source);
    known_ = std::ranges::count_if(stored, [](int64_t item) { return item >= 0; });
    if (known_ > 0) {
      log::info("names that the store has already: {}; their items are compared",
                format_count(known_));
    }
    compare_stored_items(options_, store, source, stored, group_);
    group_.barrier();

    const std::vector<bool> not_in_table = source.left_out;
    source.left_out.resize(stored.size());
    for (size_t i = 0; i < stored.size(); ++i)
      source.left_out[i] = source.left_out[i] || stored[i] >= 0;
    const PackPlan plan = plan_addition(source, before_.identity);
    if (plan.shards.empty()) return finish_without_items();
    try {
      ShardMaker maker(work_, group_, source, plan);
      maker.make();
      const auto summaries = group_.leads() ? maker.summaries() : std::nullopt;
      if (!summaries) return;
      if (group_.independent && known_ > 0) {
        // A task that found a difference cannot tell the others, so the last one compares all.
        const std::vector<bool> left_out = std::exchange(source.left_out, not_in_table);
        compare_stored_items(options_, store, source, stored, {});
        source.left_out = left_out;
      }
      publish(source, *summaries);
    } catch (const std::exception&) {
      // Another task of the array may have finished first, and removed the shards' first names.
      if (!group_.independent || !has_shards_of(plan)) throw;
    }
  }

 private:
  std::vector<int64_t> find_damage() const {
    std::string signs(before_.shards.size(), '0');
    if (group_.leads()) {
      for (const int64_t shard : damaged_shards(options_.store, before_)) signs[shard] = '1';
    }
    signs = group_.broadcast(signs);
    std::vector<int64_t> damaged;
    for (int64_t shard = 0; shard < std::ssize(signs); ++shard) {
      if (signs[shard] == '1') damaged.push_back(shard);
    }
    return damaged;
  }

  void label_by_folders(Source& source) {
    if (source.is_spool()) return;
    work_.labels = kLabelsFromFolders;
    attach_labels(work_, source);
  }

  PackPlan plan_addition(const Source& source, const std::string& identity) const {
    PackPlan plan = plan_store(options_, source, identity);
    plan.settings.options = before_.settings.options;
    plan.settings.sample_rate = before_.settings.sample_rate;
    return plan;
  }

  static bool lists_shards(const Manifest& manifest, int64_t first, const PackPlan& plan) {
    const auto count = std::ssize(plan.fingerprints);
    return first + count <= std::ssize(manifest.shards) &&
           std::ranges::equal(std::span(manifest.shards).subspan(first, count), plan.fingerprints,
                              {}, &Manifest::Shard::fingerprint);
  }

  bool has_shards_of(const PackPlan& plan) const {
    return lists_shards(read_manifest(options_.store), std::ssize(before_.shards), plan);
  }

  // The manifest does not list what may lie under that name, or lists a shard that is damaged.
  void place(const ShardSummary& shard, int64_t number) const {
    const fs::path file = options_.store / shard_name(number);
    if (path_exists(file)) {
      if (number >= std::ssize(before_.shards) && !has_shard_seal(file)) {
        fail_input("{} is in the way, and is not a store's; remove it", file.string());
      }
      try {
        if (read_shard_summary(file).checksum == shard.checksum) return;
      } catch (const InputError&) {
        log::info("{} is damaged, and is replaced", file.string());
      }
      remove_file(file);
    }
    link_or_copy(work_.store / shard.file, file);
  }

  void remove_work() const {
    std::error_code taken_by_another_task;
    fs::remove_all(work_.store, taken_by_another_task);
  }

  void finish_without_items() const {
    if (!group_.leads()) return;
    if (!group_.independent) remove_work();
    log::info("nothing is added: no item is new");
    report_store(options_, before_);
  }

  void publish(const Source& source, std::vector<ShardSummary> summaries) const {
    Manifest added = make_manifest(summaries);
    if (added.items == 0 && known_ == 0) {
      if (!group_.independent) remove_work();
      refuse_no_items(options_, source, added);
    }
    // The rejects that the store lists were allowed when it was packed.
    std::set<std::string> listed;
    for (const Reject& reject : before_.rejected) listed.insert(reject.name);
    std::erase_if(added.rejected,
                  [&](const Reject& reject) { return listed.contains(reject.name); });
    check_reject_count(options_, added);
    if (added.items == 0) {
      report_rejects(added.rejected);
      return finish_without_items();
    }
    if (read_manifest(options_.store).identity != before_.identity) {
      fail("{} was changed by another pack meanwhile; run this one again", options_.store.string());
    }
    const auto first = std::ssize(before_.shards);
    for (int64_t i = 0; i < std::ssize(summaries); ++i) {
      place(summaries[i], first + i);
      summaries[i].file = shard_name(first + i);
    }
    Manifest manifest = with_addition(before_, summaries);
    drop_mended_rejects(source, summaries, manifest);
    for (const auto& [what, count] : source.tallies) manifest.tallies[what] += count;
    sync_path(options_.store);
    note_addition(options_.store, first,
                  {std::ssize(summaries), source.left_out, source.number_prefix});
    write_manifest(options_.store, manifest);
    remove_work();
    log::info("items added: {}", format_count(added.items));
    report_store(options_, manifest);
  }

  // A file that was rejected before may have become an item now.
  static void drop_mended_rejects(const Source& source, const std::vector<ShardSummary>& added,
                                  Manifest& manifest) {
    std::set<std::string> unmended;
    for (const Reject& reject : manifest.rejected) unmended.insert(reject.name);
    for (int64_t entry = 0; entry < source.entries && !unmended.empty(); ++entry) {
      if (!source.is_left_out(entry)) unmended.erase(printable(source.name_of(entry)));
    }
    for (const ShardSummary& shard : added) {
      for (const Reject& reject : shard.origin.rejected) unmended.insert(reject.name);
    }
    std::erase_if(manifest.rejected,
                  [&](const Reject& reject) { return !unmended.contains(reject.name); });
  }

  // Returns the plan of the append that followed this edition, if `source` was its source.
  std::optional<PackPlan> plan_as_before(const Manifest::Edition& edition, const Addition& addition,
                                         Source& source) {
    if (std::ssize(addition.left_out) != source.entries) return std::nullopt;
    StoreSettings settings = before_.settings;
    settings.label_names.resize(edition.classes);
    try {
      if (source.labels.empty() && edition.classes > 0) label_by_folders(source);
      adopt_labels_and_fields(options_, settings, source);
    } catch (const InputError&) {
      return std::nullopt;
    }
    source.left_out = addition.left_out;
    source.number_prefix = addition.number_prefix;
    PackPlan plan = plan_addition(source, edition.identity);
    if (!lists_shards(before_, edition.shards, plan)) return std::nullopt;
    return plan;
  }

  void repair(const Source& given, std::vector<int64_t> damaged) {
    if (group_.independent) refuse_damaged_shard(options_.store, before_, damaged[0]);
    const std::map<int64_t, Addition> notes = noted_additions(options_.store);
    for (const Manifest::Edition& edition : before_.editions) {
      const auto note = notes.find(edition.shards);
      if (note == notes.end()) continue;
      const auto is_among = [&](int64_t shard) {
        return shard >= edition.shards && shard < edition.shards + note->second.shards;
      };
      if (std::ranges::none_of(damaged, is_among)) continue;
      Source source = given;
      const std::optional<PackPlan> plan = plan_as_before(edition, note->second, source);
      if (!plan || std::ssize(plan->shards) != note->second.shards) continue;
      std::vector<int64_t> wanted;
      for (const int64_t shard : damaged) {
        if (is_among(shard)) wanted.push_back(shard - edition.shards);
      }
      ShardMaker maker(work_, group_, source, *plan);
      maker.make(wanted);
      if (group_.leads()) replace_shards(maker, wanted, edition.shards);
      group_.barrier();
      std::erase_if(damaged, is_among);
    }
    if (!damaged.empty()) refuse_damaged_shard(options_.store, before_, damaged[0]);
    if (group_.leads()) report_store(options_, before_);
  }

  void replace_shards(const ShardMaker& maker, std::span<const int64_t> shards,
                      int64_t first) const {
    for (const int64_t shard : shards) {
      const ShardSummary summary = maker.summary_of(shard);
      if (summary.checksum != before_.shards[first + shard].checksum) {
        remove_work();
        refuse_damaged_shard(options_.store, before_, first + shard);
      }
      place(summary, first + shard);
      log::info("{} is made again", (options_.store / shard_name(first + shard)).string());
    }
    sync_path(options_.store);
    remove_work();
  }

  const PackOptions& options_;
  const PackGroup& group_;
  PackOptions work_;  ///< The same options, for the hidden folder that the shards are made in.
  Manifest before_;
  int64_t known_ = 0;  ///< The entries whose names the store has.
};

}  // namespace

void append_to_store(const PackOptions& options, const PackGroup& group, Source source) {
  Appender(options, group).run(std::move(source));
}

}  // namespace lockstep
