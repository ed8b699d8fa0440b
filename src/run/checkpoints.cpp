#include "run/checkpoints.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <ranges>

#include "core/checksum.h"
#include "core/file_system.h"
#include "core/log.h"
#include "core/text.h"

namespace lockstep {
namespace {

// Runs `read`, and lets an `InputError` stand for damage only if the file is gone.
template <class Read>
auto read_unless_gone(const fs::path& file, const Read& read) {
  try {
    return read();
  } catch (const InputError& error) {
    std::error_code cause;
    const fs::file_type type = fs::status(file, cause).type();
    if (type == fs::file_type::not_found || (!cause && type != fs::file_type::regular)) throw;
    const bool forbidden = ::access(file.c_str(), R_OK) != 0 && errno == EACCES;
    throw Error(error.what(), forbidden ? ExitCode::kBadInput : ExitCode::kFailed);
  }
}

Checkpoint read_checkpoint(const fs::path& folder, Verify verify) {
  const fs::path manifest = folder / "manifest.json";
  Checkpoint checkpoint = Checkpoint::from_manifest(
      read_unless_gone(manifest, [&] { return read_file(manifest); }), folder);
  if (verify == Verify::kManifest) return checkpoint;
  for (const auto& [name, file] : checkpoint.files) {
    const fs::path path = folder / name;
    const uint64_t bytes = read_unless_gone(path, [&] { return InputFile(path).size(); });
    if (bytes != file.bytes) fail_input("{} has {} bytes, not {}", name, bytes, file.bytes);
    if (read_unless_gone(path, [&] { return checksum_of_file(path); }) != file.checksum)
      fail_input("{} does not match its checksum", name);
  }
  return checkpoint;
}

Checkpoint open_or_explain(const fs::path& folder, Verify verify) {
  try {
    return open_checkpoint(folder, verify);
  } catch (const NewerCheckpoint&) {
    throw;
  } catch (const InputError& error) {
    fail_input("the checkpoint {} cannot be used: {}", folder.string(), error.what());
  }
}

int64_t best_step(const fs::path& run) {
  const auto newest = newest_checkpoint(run, Verify::kManifest);
  if (newest && newest->progress.best) return newest->progress.best->step;
  fail_input(
      "{} has no best checkpoint: that needs a validation, and a recipe with "
      "checkpoint.best = {{ metric = \"validation/loss\", mode = \"min\" }}",
      run.string());
}

}  // namespace

void retry_in_run_folder(const std::function<void()>& operation) {
  with_retries([&] {
    try {
      operation();
    } catch (const fs::filesystem_error& error) {
      const int cause = error.code().value();
      const std::string what = "cannot use " + error.path1().string();
      if (!errno_blames_input(cause)) fail_with_errno(cause, what);
      throw Error(what + ": " + error.code().message(),
                  cause == EACCES ? ExitCode::kBadInput : ExitCode::kFailed);
    }
  });
}

std::string network_file_name(const std::string& network) {
  return "network." + network + ".safetensors";
}
std::string ema_file_name(const std::string& network) {
  return "ema." + network + ".safetensors";
}
std::string optimizer_file_name(const std::string& phase) {
  return "optimizer." + phase + ".safetensors";
}

std::vector<std::string> Checkpoint::networks() const {
  std::vector<std::string> names;
  for (const auto& [file, sum] : files) {
    if (file.starts_with("network."))
      names.push_back(fs::path(file).stem().extension().string().substr(1));
  }
  return names;
}

std::string Checkpoint::choose_network(const std::string& wanted,
                                       const std::string& fallback) const {
  const std::vector<std::string> names = networks();
  if (wanted.empty() && names.size() == 1) return names[0];
  const std::string& name = wanted.empty() ? fallback : wanted;
  if (has(network_file_name(name))) return name;
  if (wanted.empty())
    fail_input("{} has the networks {}; name one", folder.string(), fmt::join(names, ", "));
  fail_input("{} has no network '{}'; {}", folder.string(), name, suggest(name, names));
}

fs::path Checkpoint::weights_file(const std::string& network, bool ema) const {
  if (ema && !has(ema_file_name(network))) {
    fail_input("{} has no averaged (EMA) weights of '{}': the run did not set networks.{}.ema",
               folder.string(), network, network);
  }
  return folder / (ema ? ema_file_name(network) : network_file_name(network));
}

Checkpoint open_checkpoint(const fs::path& folder, Verify verify) {
  try {
    return read_checkpoint(folder, verify);
  } catch (const Error&) {
    // A network file system can miss a file, or give wrong bytes, just once.
    return read_checkpoint(folder, verify);
  }
}

std::optional<int64_t> parse_step(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value)
                                                                  : std::nullopt;
}

std::string step_name(int64_t step) {
  return fmt::format("step-{:09}", step);
}

fs::path checkpoint_folder(const fs::path& run, int64_t step) {
  return run / "checkpoints" / step_name(step);
}

std::vector<int64_t> checkpoint_steps(const fs::path& run) {
  std::vector<int64_t> steps;
  // Taking an unreadable folder for an empty one would start the run over.
  retry_in_run_folder([&] {
    steps.clear();
    if (!fs::is_directory(run / "checkpoints")) return;
    for (const auto& entry : fs::directory_iterator(run / "checkpoints")) {
      const std::string name = entry.path().filename();
      const auto step = parse_step(std::string_view(name).substr(name.find('-') + 1));
      if (step && name == step_name(*step)) steps.push_back(*step);
    }
  });
  std::ranges::sort(steps);
  return steps;
}

std::optional<Checkpoint> newest_checkpoint(const fs::path& run, Verify verify, int64_t latest) {
  std::vector<std::string> damaged;
  const std::vector<int64_t> steps = checkpoint_steps(run);
  for (const int64_t step : steps | std::views::reverse) {
    if (step > latest) continue;
    try {
      Checkpoint checkpoint = open_checkpoint(checkpoint_folder(run, step), verify);
      for (const auto& reason : damaged)
        log::warning("passed over the damaged checkpoint {}", reason);
      return checkpoint;
    } catch (const NewerCheckpoint&) {
      throw;
    } catch (const InputError& error) {
      damaged.push_back(fmt::format("{}: {}", step_name(step), error.what()));
    }
  }
  if (damaged.empty()) return std::nullopt;
  fail_input(
      "every checkpoint of {} is damaged, and nothing was changed. Restore one, or use another "
      "folder.\n  {}",
      run.string(), fmt::join(damaged, "\n  "));
}

std::optional<Checkpoint> peek_at_checkpoint(const fs::path& run) {
  const std::vector<int64_t> steps = checkpoint_steps(run);
  for (const int64_t step : steps | std::views::reverse) {
    try {
      return open_checkpoint(checkpoint_folder(run, step), Verify::kManifest);
    } catch (const InputError&) {
      continue;
    }
  }
  return std::nullopt;
}

// A folder whose own name holds an '@' is taken as it is.
std::pair<fs::path, std::string> split_reference(const fs::path& reference) {
  const std::string text = reference.string();
  const size_t at = text.rfind('@');
  if (at == std::string::npos || path_exists(reference)) return {reference, ""};
  return {text.substr(0, at), text.substr(at + 1)};
}

bool names_a_run(const fs::path& reference) {
  return type_of_path(split_reference(reference).first) == fs::file_type::directory;
}

Checkpoint find_checkpoint(const fs::path& reference, Verify verify) {
  const auto [run, which] = split_reference(reference);
  if (!names_a_run(reference)) fail_input("there is no run folder {}", run.string());
  if (which.empty()) {
    if (fs::exists(run / "manifest.json")) return open_or_explain(run, verify);
    if (auto newest = newest_checkpoint(run, verify)) return *newest;
    fail_input("{} has no checkpoint", run.string());
  }
  const auto step = which == "best" ? best_step(run) : parse_step(which);
  if (!step) fail_input("'@{}' must be @best or a step such as @1000", which);
  if (!fs::exists(checkpoint_folder(run, *step))) {
    fail_input("{} has no checkpoint of step {}; it has [{}]", run.string(), *step,
               fmt::join(checkpoint_steps(run), ", "));
  }
  return open_or_explain(checkpoint_folder(run, *step), verify);
}

}  // namespace lockstep
