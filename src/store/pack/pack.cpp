#include "store/pack/pack.h"

#include "store/pack/additions.h"
#include "store/pack/append.h"
#include "store/pack/shard_maker.h"

namespace lockstep {

void pack_store(const PackOptions& options, const PackGroup& group) {
  pack_store(options, group, find_source(options, group));
}

void pack_store(const PackOptions& options, const PackGroup& group, Source source) {
  if (options.append) return append_to_store(options, group, std::move(source));
  const PackPlan plan = plan_store(options, source);
  ShardMaker maker(options, group, source, plan);
  maker.make();
  const auto summaries = group.leads() ? maker.summaries() : std::nullopt;
  if (!summaries) return;
  Manifest manifest = make_manifest(*summaries);
  for (const auto& [what, count] : source.tallies) manifest.tallies[what] += count;
  if (maker.folder().has_additions()) {
    return report_store(options, restore_additions(options.store, manifest));
  }
  if (manifest.items == 0) {
    if (!group.independent) maker.folder().discard();
    refuse_no_items(options, source, manifest);
  }
  maker.folder().adopt_shards(manifest);
  check_reject_count(options, manifest);
  maker.folder().publish(manifest);
  report_store(options, manifest);
}

}  // namespace lockstep
