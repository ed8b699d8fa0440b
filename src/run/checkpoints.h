#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/files.h"
#include "loader/table_record.h"
#include "optim/plateau.h"

namespace lockstep {

inline constexpr int kCheckpointVersion = 1;

/// A running mean.
struct Mean {
  double sum = 0;
  double count = 0;
  double value() const { return sum / count; }
};

/// The state of a run that a checkpoint holds beside its tensors.
struct Progress {
  struct Best {
    std::string metric;
    std::string mode;
    int64_t step = 0;
    double value = 0;
  };

  /// What `run.early_stop` has seen. The recipe's patience decides whether that ends the run.
  struct EarlyStop {
    std::string metric;
    std::string mode;
    std::optional<double> best;  ///< The value of the last gain.
    int64_t stale = 0;           ///< Validations since the last gain.
  };

  int64_t step = 0;  ///< Steps done, skipped ones included.
  /// Networks whose data-dependent initialisation is still to come, each with its loaded keys.
  std::map<std::string, std::vector<std::string>> uninitialized;
  /// For each phase, how many of its latest updates in a row were skipped.
  std::map<std::string, int64_t> skips_in_a_row;
  std::map<std::string, std::string> stores;  ///< Each data table's identity.
  std::map<std::string, Mean> unlogged;       ///< Training metrics since the last line.
  std::map<std::string, double> validation;   ///< The metrics of this step, if it was validated.
  std::optional<Best> best;
  std::map<std::string, PlateauState> plateaus;  ///< Each phase's plateau schedule.
  std::string platform;                          ///< The kind of device, the build and the threads.
  bool exact = false;  ///< Every step so far ran in exact mode, on this platform.
  double save_seconds = 0;
  double validation_seconds = 0;

  // The first release wrote none of the following; recipe/record.h finds what can still be known.
  TableRecords tables;
  /// For each network that has an average, whether validation uses the average.
  std::map<std::string, bool> validates_average;
  /// Steps that are kept for good: the best by another metric or on other items, and the last
  /// before a cooldown.
  std::set<int64_t> kept_steps;
  bool validation_pending = false;  ///< This step's validation failed, so a resume does it first.
  std::optional<EarlyStop> early_stop;
  /// A survivor saved this step before it was logged, so a resume logs it.
  bool unreported = false;
  std::optional<int64_t>
      audited;  ///< The last step that an audit vouches for, if there are audits.
  std::set<std::string> bad_blocks;  ///< The damaged blocks of stores that the run has met.

  /// The last step whose lines in the logs stand.
  int64_t last_reported() const { return unreported ? step - 1 : step; }
};

struct CheckpointFile {
  uint64_t bytes = 0;
  uint64_t checksum = 0;
};

/// A checkpoint's folder, and what its manifest says.
struct Checkpoint {
  fs::path folder;
  Progress progress;
  std::map<std::string, CheckpointFile> files;

  fs::path recipe_file() const { return folder / "recipe.toml"; }
  bool has(const std::string& file) const { return files.contains(file); }
  std::vector<std::string> networks() const;
  /// Returns `wanted` if it is given, else the only network, else `fallback`. Throws `InputError`.
  std::string choose_network(const std::string& wanted, const std::string& fallback = "") const;
  /// Returns the file of the network's averaged (EMA) or raw weights.
  fs::path weights_file(const std::string& network, bool ema) const;

  std::string manifest() const;
  /// Throws an `InputError` that says why the text is no sound manifest.
  static Checkpoint from_manifest(const std::string& text, const fs::path& folder);
};

/// Runs `operation`, which calls std::filesystem and may be repeated, under `with_retries`. A
/// lasting failure is never an `InputError`, which would pass for damage; its exit code is 2 only
/// if permission is denied.
void retry_in_run_folder(const std::function<void()>& operation);

std::string network_file_name(const std::string& network);
std::string ema_file_name(const std::string& network);
std::string optimizer_file_name(const std::string& phase);
inline constexpr const char* kEngineFileName = "engine.safetensors";

/// Refuses a checkpoint of a later format or random order, which must not be skipped as damaged.
class NewerCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

enum class Verify : uint8_t { kManifest, kAllFiles };

/// Throws an `InputError` that says what is damaged. A file that is there but cannot be read proves
/// no damage, so that is a plain `Error`.
Checkpoint open_checkpoint(const fs::path& folder, Verify verify);

/// Returns the step that `text` spells, or nothing unless all of it is an integer.
std::optional<int64_t> parse_step(std::string_view text);
std::string step_name(int64_t step);  // step-000000100
fs::path checkpoint_folder(const fs::path& run, int64_t step);
/// Lists the steps of the run's checkpoints in ascending order, damaged ones included.
std::vector<int64_t> checkpoint_steps(const fs::path& run);

/// Finds the newest intact checkpoint of at most `latest` steps, and warns of each damaged one that
/// it skips. It returns nothing if the run has none, and throws an `InputError` if all are damaged.
std::optional<Checkpoint> newest_checkpoint(const fs::path& run, Verify verify,
                                            int64_t latest = INT64_MAX);

/// Finds the newest checkpoint whose manifest is intact, with no warning and no other file read.
std::optional<Checkpoint> peek_at_checkpoint(const fs::path& run);

/// Splits RUN@WHICH into the folder and what follows the '@', if anything.
std::pair<fs::path, std::string> split_reference(const fs::path& reference);
/// Whether `reference` is a folder, or one followed by "@...", rather than a file.
bool names_a_run(const fs::path& reference);
/// Resolves RUN, RUN@best, RUN@STEP or a checkpoint's folder. Throws `InputError`.
Checkpoint find_checkpoint(const fs::path& reference, Verify verify = Verify::kAllFiles);

}  // namespace lockstep
