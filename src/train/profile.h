#pragma once

#include <optional>
#include <string>

#include "comm/communicator.h"
#include "core/files.h"

namespace lockstep {

/// Steps `first` to `last`, both included, counted from 1 as the log does.
struct ProfiledSteps {
  /// Parses "A:B" or "A". Throws `InputError`, also if a run of `steps` has no step A.
  static ProfiledSteps parse(const std::string& text, int64_t steps);

  int64_t first = 0;
  int64_t last = 0;
};

/// Records LibTorch's profile of some steps, as RUN/profile/steps-A-B-rank-R.json for Perfetto.
/// Nothing here is collective.
class Profile {
 public:
  Profile(ProfiledSteps steps, fs::path run, const Communicator& comm);
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  /// Drops a recording that is under way.
  ~Profile();

  /// Call it before every step, with the number of steps done.
  void between_steps(int64_t done);
  /// Writes what has been recorded, if anything. A failure to write is only a warning.
  void finish(int64_t done);

 private:
  ProfiledSteps steps_;
  fs::path run_;
  const Communicator& comm_;
  std::optional<int64_t> recording_from_;
};

}  // namespace lockstep
