#pragma once

#include <cstdint>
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

/// All that a run must remember beside its tensors.
struct Progress {
  struct Best {
    std::string metric;
    std::string mode;
    int64_t step = 0;
    double value = 0;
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
  std::map<std::string, PlateauState> plateaus;  ///< By phase.
  std::string platform;                          ///< The kind of device, the build and the threads.
  bool exact = false;  ///< Every step so far ran in exact mode, on this platform.
  double save_seconds = 0;
  double validation_seconds = 0;

  // The first release wrote none of the following; recipe/record.h finds what can still be known.
  TableRecords tables;
  /// For each network that has an average, whether validation takes that or the raw weights.
  std::map<std::string, bool> validates_average;
  std::set<int64_t> former_bests;   ///< Steps that were best by another metric or on other items.
  bool validation_pending = false;  ///< This step's validation failed, so a resume does it first.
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
  /// `wanted`; or with none wanted, the only network, or else `fallback`. Throws `InputError`.
  std::string choose_network(const std::string& wanted, const std::string& fallback = "") const;
  /// The network's averaged or raw weights.
  fs::path weights_file(const std::string& network, bool ema) const;

  std::string manifest() const;
  /// Throws an `InputError` that says why the text is no sound manifest.
  static Checkpoint from_manifest(const std::string& text, const fs::path& folder);
};

std::string network_file_name(const std::string& network);
std::string ema_file_name(const std::string& network);
std::string optimizer_file_name(const std::string& phase);
inline constexpr const char* kEngineFileName = "engine.safetensors";

/// A checkpoint of a later format or order. It is refused, and never passed over as damaged.
class NewerCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

enum class Verify : uint8_t { kManifest, kAllFiles };

/// Throws an `InputError` that says what is damaged. A file that is there but cannot be read proves
/// no damage, so that is a plain `Error`.
Checkpoint open_checkpoint(const fs::path& folder, Verify verify);

std::string step_name(int64_t step);  // step-000000100
fs::path checkpoint_folder(const fs::path& run, int64_t step);
/// The steps of the run's checkpoints, rising, sound or not.
std::vector<int64_t> checkpoint_steps(const fs::path& run);

/// The newest sound checkpoint of at most `latest` steps, with a warning for each one passed over.
/// None if there is none at all; an `InputError` if there are some and all are damaged.
std::optional<Checkpoint> newest_checkpoint(const fs::path& run, Verify verify,
                                            int64_t latest = INT64_MAX);

/// The newest checkpoint whose manifest is sound. It warns of nothing, and verifies no other file.
std::optional<Checkpoint> peek_at_checkpoint(const fs::path& run);

/// The folder of RUN@WHICH, and what follows the '@', if anything.
std::pair<fs::path, std::string> split_reference(const fs::path& reference);
/// Whether `reference` is a folder, or one followed by "@...", rather than a file.
bool names_a_run(const fs::path& reference);
/// Resolves RUN, RUN@best, RUN@STEP or a checkpoint's folder. Throws `InputError`.
Checkpoint find_checkpoint(const fs::path& reference, Verify verify = Verify::kAllFiles);

}  // namespace lockstep
