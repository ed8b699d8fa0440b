#include "run/lineage.h"

#include "core/checksum.h"
#include "core/log.h"
#include "core/text.h"
#include "run/history.h"

namespace lockstep {
namespace {

std::string event_text(const MetricLine& line, const char* key) {
  const auto found = line.fields.find(key);
  return found != line.fields.end() && found->is_string() ? found->get<std::string>() : "";
}

// Gives the same path for every way of writing one folder.
fs::path plain_folder(const fs::path& path) {
  const fs::path whole = fs::weakly_canonical(fs::absolute(path));
  return whole.has_filename() ? whole : whole.parent_path();
}

std::string plain_reference(const fs::path& reference) {
  const auto [folder, which] = split_reference(reference);
  return printable(plain_folder(folder).string() + (which.empty() ? "" : '@' + which));
}

std::string checksum_of_contents(const Checkpoint& checkpoint) {
  Checksum sum;
  for (const auto& [name, file] : checkpoint.files) sum.add(name + to_hex(file.checksum));
  return to_hex(sum.value());
}

bool names_origin(const fs::path& from, const MetricLine& first) {
  const std::string reference = event_text(first, "from_reference");
  if (reference.empty()) {  // The first release noted only the checkpoint's folder.
    const fs::path origin = plain_folder(event_text(first, "from"));
    const auto [folder, which] = split_reference(from);
    return plain_folder(folder) == origin ||
           (plain_folder(folder) == origin.parent_path().parent_path() &&
            (which.empty() || which == "best" || which == std::to_string(first.step)));
  }
  if (reference == plain_reference(from)) return true;
  try {  // The other run may have moved.
    return checksum_of_contents(find_checkpoint(from, Verify::kManifest)) ==
           event_text(first, "from_checksum");
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

MetricFields describe_origin(const fs::path& reference, const Checkpoint& checkpoint) {
  return {{"from_reference", plain_reference(reference)},
          {"from_checksum", checksum_of_contents(checkpoint)}};
}

void check_began_from(const fs::path& run, const fs::path& from) {
  std::optional<MetricLine> first;
  read_metrics(run, [&](const MetricLine& line) {
    if (line.kind == "event") first = line;
    return !first;
  });
  const std::string origin = first ? event_text(*first, "from") : "";
  if (!origin.empty() && names_origin(from, *first)) return;
  fail_input(
      "--from {} starts a new run, but {} has checkpoints of its own{}. Leave out --from to resume "
      "it, or name another --run",
      from.string(), run.string(), origin.empty() ? "" : ", and began from " + origin);
}

void check_for_lost_checkpoints(const fs::path& run, bool has_from) {
  std::optional<int64_t> saved;
  std::string origin;
  const std::vector<int64_t> steps = checkpoint_steps(run);
  read_metrics_backward(run, [&](const MetricLine& line) {
    const std::string event = event_text(line, "event");
    if (event == "resume" && origin.empty()) origin = event_text(line, "from");
    if (const auto step = line.fields.find("of_step");
        event == "checkpoint" && step != line.fields.end() && step->is_number_integer())
      saved = step->get<int64_t>();
    // No line before the newest checkpoint can tell of a later one.
    return !saved && (steps.empty() || line.step > steps.back());
  });
  if (steps.empty() && saved) {
    fail_input(
        "{} saved step {}, but {} holds no checkpoint now, and nothing was changed. Restore them, "
        "or name another --run to start over",
        run.string(), *saved, (run / "checkpoints").string());
  }
  if (steps.empty() && !origin.empty() && !has_from) {
    fail_input("{} went on from {}, and has no checkpoint; name that with --from", run.string(),
               origin);
  }
  if (saved && *saved > steps.back()) {
    log::warning("the checkpoint of step {} is gone; later metrics move to metrics.discarded.jsonl",
                 *saved);
  }
}

}  // namespace lockstep
