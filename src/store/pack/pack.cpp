#include "store/pack/pack.h"

#include <algorithm>

#include "core/file_system.h"
#include "core/log.h"
#include "core/text.h"
#include "store/pack/converter.h"
#include "store/pack/folder.h"
#include "store/pack/report.h"
#include "store/shard.h"
#include "store/shard_writer.h"

namespace lockstep {
namespace {

// A batch is large enough to hide the hand-over between threads, yet keeps them all busy.
constexpr ShardSize kBatchSize = {.bytes = 1'000'000, .entries = 64};

class Packer {
 public:
  Packer(const PackOptions& options, const PackGroup& group, Source source)
      : options_(options),
        group_(group),
        source_(std::move(source)),
        plan_(plan_store(options, source_)),
        folder_(options, group, source_, plan_) {}

  void run() {
    // A shard whose writing met a passing fault is begun again, and the finished ones are kept.
    std::vector<int64_t> missing = missing_shards();
    while (!missing.empty()) with_retries([&] { make_shards(missing); });
    group_.barrier();
    if (group_.leads()) finish();
  }

 private:
  fs::path path_of(int64_t shard) const {
    return folder_.find(shard).value_or(folder_.destination(shard));
  }

  ShardSummary summary_of(int64_t shard) const {
    ShardSummary summary = read_shard_summary(path_of(shard));
    if (summary.origin.fingerprint != plan_.fingerprints[shard]) {
      fail_input("{} was made from other files or settings", path_of(shard).string());
    }
    return summary;
  }

  // A mended permission changes neither a file's size nor its time, so only reading it tells.
  bool deserves_retry(const ShardSummary& summary) const {
    const bool had_unreadable_file = std::ranges::any_of(
        summary.origin.rejected,
        [](const Reject& reject) { return reject.reason.starts_with("cannot read the file"); });
    return had_unreadable_file && !group_.independent &&
           (options_.overwrite || !folder_.was_finished());
  }

  bool is_made(int64_t shard) const {
    if (!folder_.find(shard)) return false;
    try {
      return !deserves_retry(summary_of(shard));
    } catch (const InputError&) {
      log::warning("{} is damaged or of another store, and is made again", path_of(shard).string());
      return false;
    }
  }

  std::vector<int64_t> missing_shards() const {
    std::vector<int64_t> missing;
    int64_t kept = 0;
    for (int64_t shard = group_.rank; shard < std::ssize(plan_.shards); shard += group_.size) {
      if (is_made(shard)) {
        ++kept;
      } else {
        missing.push_back(shard);
      }
    }
    if (kept > 0) {
      log::info("shards already made: {} of {}{}", format_count(kept),
                format_count(kept + std::ssize(missing)),
                group_.size > 1 ? " in this process's part" : "");
    }
    return missing;
  }

  // Takes the shards that it has made off the list. A transient fault is thrown only if there are
  // none, so that each shard has its own attempts.
  void make_shards(std::vector<int64_t>& shards) {
    std::vector<EntryRange> batches;
    int64_t entries = 0;
    for (const int64_t shard : shards) {
      std::ranges::copy(cut_entries(source_, plan_.shards[shard], kBatchSize),
                        std::back_inserter(batches));
      entries += plan_.shards[shard].count;
    }
    ConvertedBatches prefetcher = prefetch_batches(options_, source_, batches);
    PackProgress progress(entries, options_.rows ? "row" : source_.noun(), group_);
    auto next = shards.begin();
    try {
      for (; next != shards.end(); ++next) make_shard(*next, prefetcher, progress);
    } catch (const TransientError&) {
      if (next == shards.begin()) throw;
    }
    shards.erase(shards.begin(), next);
  }

  void make_shard(int64_t shard, ConvertedBatches& prefetcher, PackProgress& progress) {
    ShardWriter writer(folder_.destination(shard));
    ShardOrigin origin{plan_.settings, plan_.fingerprints[shard]};
    origin.settings.sample_rate = 0;
    for (int64_t entry = plan_.shards[shard].first; entry < plan_.shards[shard].end();) {
      const std::vector<Converted> batch = prefetcher.next();
      for (const Converted& converted : batch) {
        for (const std::string& tally : converted.tallies) ++origin.tallies[tally];
        if (const auto* item = std::get_if<PackedItem>(&converted.result)) {
          note_rate(converted.sample_rate, {entry, 1});
          origin.settings.sample_rate = converted.sample_rate;
          writer.add(*item);
        } else if (const auto* reject = std::get_if<Reject>(&converted.result)) {
          origin.rejected.push_back(*reject);
        }
        ++entry;
      }
      progress.advance(std::ssize(batch));
      group_.check_interrupt();
    }
    writer.commit(std::move(origin));
  }

  void note_rate(int64_t sample_rate, EntryRange where) {
    if (!first_rate_) first_rate_ = {sample_rate, where};
    if (first_rate_->first == sample_rate) return;
    refuse_mixed_rates(options_, source_, {first_rate_->second, where});
  }

  // In a job array, whichever task finds every shard there does this. Two may: both write the same.
  void finish() {
    const auto count = std::ssize(plan_.shards);
    int64_t awaited = 0;
    for (int64_t shard = 0; group_.independent && shard < count; ++shard) {
      awaited += folder_.find(shard) ? 0 : 1;
    }
    if (awaited > 0) {
      return log::info("this task is done; other tasks have {} of the {} shards still to make",
                       format_count(awaited), format_count(count));
    }
    std::vector<ShardSummary> summaries;
    for (int64_t shard = 0; shard < count; ++shard) {
      const ShardSummary& summary = summaries.emplace_back(summary_of(shard));
      if (summary.items > 0) note_rate(summary.origin.settings.sample_rate, plan_.shards[shard]);
    }
    Manifest manifest = make_manifest(summaries);
    if (source_.skipped > 0) manifest.tallies["stray files"] += source_.skipped;
    if (manifest.items == 0) {
      if (!group_.independent) folder_.discard();
      refuse_no_items(options_, source_, manifest);
    }
    folder_.adopt_shards(manifest);
    check_reject_count(options_, manifest);
    folder_.publish(manifest);
    report_store(options_, manifest);
  }

  const PackOptions& options_;
  const PackGroup& group_;
  Source source_;
  PackPlan plan_;
  StoreFolder folder_;
  std::optional<std::pair<int64_t, EntryRange>> first_rate_;
};

}  // namespace

void pack_store(const PackOptions& options, const PackGroup& group) {
  pack_store(options, group, find_source(options, group));
}

void pack_store(const PackOptions& options, const PackGroup& group, Source source) {
  Packer(options, group, std::move(source)).run();
}

}  // namespace lockstep
