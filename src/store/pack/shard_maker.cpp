#include "store/pack/shard_maker.h"

#include <algorithm>
#include <numeric>

#include "core/file_system.h"
#include "core/log.h"
#include "core/text.h"
#include "media/ffmpeg.h"
#include "store/shard.h"
#include "store/shard_writer.h"

namespace lockstep {

ShardMaker::ShardMaker(const PackOptions& options, const PackGroup& group, const Source& source,
                       const PackPlan& plan)
    : options_(options),
      group_(group),
      source_(source),
      plan_(plan),
      folder_(options, group, source, plan) {}

void ShardMaker::make() {
  std::vector<int64_t> all(plan_.shards.size());
  std::iota(all.begin(), all.end(), 0);
  make(all);
}

void ShardMaker::make(std::span<const int64_t> wanted) {
  std::vector<int64_t> missing;
  int64_t kept = 0;
  for (int64_t i = group_.rank; i < std::ssize(wanted); i += group_.size) {
    if (is_made(wanted[i])) {
      ++kept;
    } else {
      missing.push_back(wanted[i]);
    }
  }
  if (kept > 0) {
    log::info("shards already made: {} of {}{}", format_count(kept),
              format_count(kept + std::ssize(missing)),
              group_.size > 1 ? " in this process's part" : "");
  }
  // A shard whose writing met a passing fault is begun again, and the finished ones are kept.
  while (!missing.empty()) with_retries([&] { make_shards(missing); });
  group_.barrier();
}

fs::path ShardMaker::path_of(int64_t shard) const {
  return folder_.find(shard).value_or(folder_.destination(shard));
}

ShardSummary ShardMaker::summary_of(int64_t shard) const {
  ShardSummary summary = read_shard_summary(path_of(shard));
  if (summary.origin.fingerprint != plan_.fingerprints[shard]) {
    fail_input("{} was made from other files or settings", path_of(shard).string());
  }
  return summary;
}

// A mended permission, or a newly installed ffmpeg, changes neither a file's size nor its time.
bool ShardMaker::deserves_retry(const ShardSummary& summary) const {
  const bool may_fare_better =
      std::ranges::any_of(summary.origin.rejected, [](const Reject& reject) {
        return reject.reason.starts_with("cannot read the file") ||
               (reject.reason.starts_with(kNeedsFfmpeg) && has_ffmpeg());
      });
  if (!may_fare_better || group_.independent) return false;
  if (!folder_.has_additions() && (options_.overwrite || !folder_.was_finished())) return true;
  log::warning("{} lacks files that could not be read then; {} tries them again",
               options_.store.string(), folder_.has_additions() ? "--append" : "--overwrite");
  return false;
}

bool ShardMaker::is_made(int64_t shard) const {
  if (!folder_.find(shard)) return false;
  try {
    return !deserves_retry(summary_of(shard));
  } catch (const InputError&) {
    log::warning("{} is damaged or of another store, and is made again", path_of(shard).string());
    return false;
  }
}

// Takes the shards that it has made off the list. A transient fault is thrown only if there are
// none, so that each shard has its own attempts.
void ShardMaker::make_shards(std::vector<int64_t>& shards) {
  std::vector<EntryRange> batches;
  int64_t entries = 0;
  for (const int64_t shard : shards) {
    std::ranges::copy(cut_entries(source_, plan_.shards[shard], kBatchSize),
                      std::back_inserter(batches));
    for (int64_t entry = plan_.shards[shard].first; entry < plan_.shards[shard].end(); ++entry) {
      entries += source_.is_left_out(entry) ? 0 : 1;
    }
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

void ShardMaker::make_shard(int64_t shard, ConvertedBatches& prefetcher, PackProgress& progress) {
  ShardWriter writer(folder_.destination(shard));
  ShardOrigin origin{plan_.settings, plan_.fingerprints[shard]};
  origin.settings.sample_rate = 0;
  for (int64_t entry = plan_.shards[shard].first; entry < plan_.shards[shard].end();) {
    const std::vector<Converted> batch = prefetcher.next();
    for (const Converted& converted : batch) {
      while (source_.is_left_out(entry)) ++entry;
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

void ShardMaker::note_rate(int64_t sample_rate, EntryRange where) {
  // Only an append plans a rate without resampling to it.
  if (const int64_t planned = plan_.settings.sample_rate; planned > 0 && sample_rate != planned) {
    fail_input("{0} is at {1} Hz, but the store at {2} Hz; give --sample-rate {2} to resample",
               source_.describe_item(where.first), sample_rate, planned);
  }
  if (!first_rate_) first_rate_ = {sample_rate, where};
  if (first_rate_->first == sample_rate) return;
  refuse_mixed_rates(options_, source_, {first_rate_->second, where});
}

std::optional<std::vector<ShardSummary>> ShardMaker::summaries() {
  const auto count = std::ssize(plan_.shards);
  int64_t awaited = 0;
  for (int64_t shard = 0; group_.independent && shard < count; ++shard) {
    awaited += folder_.find(shard) ? 0 : 1;
  }
  if (awaited > 0) {
    log::info("this task is done; other tasks have {} of the {} shards still to make",
              format_count(awaited), format_count(count));
    return std::nullopt;
  }
  std::vector<ShardSummary> all;
  for (int64_t shard = 0; shard < count; ++shard) {
    const ShardSummary& summary = all.emplace_back(summary_of(shard));
    if (summary.items > 0) note_rate(summary.origin.settings.sample_rate, plan_.shards[shard]);
  }
  return all;
}

}  // namespace lockstep
